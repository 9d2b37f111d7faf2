"""Telling pandas, Arrow and Ray Data apart without importing them, and converting between them."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, TypeAlias

from trainio._extras import require
from trainio.errors import UsageError

# A pandas DataFrame, an Arrow table or a Ray dataset.
Frame: TypeAlias = Any
# A pandas Series, an Arrow array, a list, or a Ray dataset of one column.
Column: TypeAlias = Any


def pandas() -> Any:
    return require("pandas", needed_by="working on frames", install="trainio[pandas]")


def arrow(module: str = "pyarrow") -> Any:
    return require(module, needed_by="working on frames", install="trainio[pandas]")


def tensors() -> Any:
    return import_module("trainio.backend._tensors")


def _is_a(value: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, it) for it in names))


def is_series(value: object) -> bool:
    return _is_a(value, "pandas", "Series")


def is_pandas(value: object) -> bool:
    return _is_a(value, "pandas", "DataFrame")


def is_table(value: object) -> bool:
    return _is_a(value, "pyarrow", "Table")


def is_arrow_column(value: object) -> bool:
    return _is_a(value, "pyarrow", "Array", "ChunkedArray")


def is_ray(value: object) -> bool:
    return _is_a(value, "ray.data", "Dataset")


def is_numpy(value: object) -> bool:
    return _is_a(value, "numpy", "ndarray", "generic")


def is_torch(value: object) -> bool:
    return _is_a(value, "torch", "Tensor")


def is_frame(value: object) -> bool:
    return is_pandas(value) or is_table(value) or is_ray(value)


def is_column(value: object) -> bool:
    return is_series(value) or is_arrow_column(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"`{name}` is a whole number from {least}, not {value!r}")
    return int(value)


def ordered(dataset: Frame) -> Frame:
    """A Ray dataset whose rows keep their order, which by default they do not."""
    dataset.context.execution_options.preserve_order = True
    return dataset


def blocks_of(dataset: Frame) -> Iterator[Frame]:
    """The parts of a Ray dataset as Arrow tables, in order and one at a time."""
    blocks: Iterable[Frame] = ordered(dataset).iter_batches(batch_size=None, batch_format="pyarrow")
    return iter(blocks)


def object_series(values: Sequence[Any], **labels: Any) -> Column:
    """One cell for each value. Left to itself, pandas would unpack arrays and turn None to NaN."""
    import numpy as np

    cells = np.fromiter(values, object, len(values))
    return pandas().Series(cells, dtype=object, copy=False, **labels)


def to_pandas(frame: Frame) -> Frame:
    if is_pandas(frame):
        return frame
    if is_series(frame):
        return frame.to_frame()
    table, converted = to_arrow(frame), {}
    pandas()
    index = index_columns(table)
    places = [place for place, name in enumerate(table.column_names) if name not in index]
    for number, place in enumerate(places):
        if (cells := _exact_cells(table.column(place))) is not None:
            converted[number] = cells
            stand_in = arrow().repeat(False, len(table))
            table = table.set_column(place, table.field(place).name, stand_in)
    result = table.to_pandas(integer_object_nulls=True)
    for number, cells in converted.items():
        result.isetitem(number, cells.set_axis(result.index))
    return result


def index_columns(table: Frame) -> tuple[str, ...]:
    """The columns in which a table holds a pandas index."""
    described = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return tuple(name for name in described if isinstance(name, str))


def _exact_cells(column: Column) -> Column | None:
    """Converts a column that Arrow would flatten, or turn from integers to floats. Else `None`."""
    if arrow().types.is_integer(column.type) and column.null_count:
        arrays = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
        return pandas().Series(pandas().arrays.IntegerArray(*arrays, copy=True))
    cells = tensors().cells_of(column)
    return None if cells is None else object_series(cells)


def inferred(series: Column) -> Column:
    """Infers the dtype of an object Series. Integers stay integers even if there are nulls."""
    is_null = series.isna().to_numpy()
    if not is_null.any() or pandas().api.types.infer_dtype(series[~is_null]) != "integer":
        return series.infer_objects()
    filled = object_series([0 if gap else it for it, gap in zip(series, is_null, strict=True)])
    if (numbers := filled.infer_objects().to_numpy()).dtype.kind not in "iu":
        return series
    cells = pandas().arrays.IntegerArray(numbers, is_null, copy=True)
    return pandas().Series(cells, index=series.index, name=series.name)


def to_arrow(frame: Frame) -> Frame:
    """The columns of a frame, without its index. Cells that are matrices keep their shape."""
    if is_table(frame):
        return frame
    if is_ray(frame):
        tables = list(blocks_of(frame))
        return concat_tables(tables) if tables else arrow().table({})
    if is_arrow_column(frame):
        return arrow().table({"value": frame})
    if is_series(frame):
        frame = frame.to_frame("value" if frame.name is None else frame.name)
    if not is_pandas(frame):
        raise UsageError(
            "a frame is a pandas DataFrame, an Arrow table or a Ray dataset, "
            f"not a {type(frame).__name__}"
        )
    columns = [arrow_column(column) for _, column in frame.items()]
    return arrow().table(columns, names=[str(name) for name in frame.columns])


def with_index(frame: Frame) -> Frame:
    """A pandas frame as a table that also holds its index, in the way that pandas stores one.

    A frame whose index only counts its rows from 0, or that has no index, is returned as it is.
    """
    if not (is_pandas(frame) or is_series(frame)):
        return frame
    index = frame.index
    is_count = index.dtype.kind in "iu" and index.equals(pandas().RangeIndex(len(index)))
    if is_count and index.name is None:
        return frame
    table = to_arrow(frame)
    # Placeholder columns make Arrow choose index names that do not clash with the real ones.
    names = list(dict.fromkeys(table.column_names))
    stand_in = pandas().DataFrame(False, index=index, columns=pandas().Index(names, dtype=object))
    try:
        labels = arrow().Table.from_pandas(stand_in, preserve_index=True)
    except arrow().ArrowException as error:
        raise UsageError(
            f"Parquet cannot hold the frame's index: {error.args[0]}",
            hint="give its labels one type, or drop it with `reset_index(drop=True)`",
        ) from None
    for name in labels.column_names[len(names) :]:
        table = table.append_column(name, labels[name]) if names else labels
    metadata = labels.schema.pandas_metadata
    metadata["columns"] = metadata["columns"][len(names) :]
    return table.replace_schema_metadata({"pandas": json.dumps(metadata)})


def arrow_column(values: Column) -> Column:
    if not is_series(values) or values.dtype == object:
        cells = list(map(none_if_null, values))
        if any(getattr(cell, "ndim", 0) > 1 for cell in cells):
            return tensors().column_of(cells)
    return arrow().array(values)


def concat_tables(tables: Sequence[Frame]) -> Frame:
    # A part in which a column is all null has no type for it.
    return arrow().concat_tables(tensors().alike(tables), promote_options="permissive")


def values_of(column: Column) -> list[Any]:
    """The cells of a column in memory, with `None` for every kind of null."""
    if is_series(column):
        cells: list[Any] = column.to_numpy(dtype=object, na_value=None).tolist()
        return cells
    if is_arrow_column(column):
        return list(column.to_pylist())
    return list(map(none_if_null, iter_column(column)))


def iter_column(column: Column) -> Any:
    if isinstance(column, str | bytes) or is_frame(column) or not hasattr(column, "__iter__"):
        raise UsageError(
            f"a column is a Series, an Arrow array or a list, not a {type(column).__name__}"
        )
    return iter(column)


def none_if_null(value: Any) -> Any:
    if isinstance(value, str):
        return value
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or value is getattr(sys.modules.get("pandas"), "NA", None) else value


def column_like(column: Column, values: list[Any]) -> Column:
    """`values` as the kind of column that `column` is, with its index and name."""
    if is_series(column):
        return object_series(values, index=column.index, name=column.name)
    return arrow_column(values) if is_arrow_column(column) else values


def only_column(table: Frame) -> str:
    if table.num_columns != 1:
        raise UsageError(
            f"a column on Ray is a dataset of one column, and this has {table.column_names}",
            hint="give `dataset.select_columns([name])`",
        )
    return str(table.column_names[0])
