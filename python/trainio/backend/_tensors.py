"""Arrow columns whose cells are NumPy arrays of two or more axes.

Numbers of one shape are Arrow's fixed-shape tensor. The rest are ragged: a struct of flat `data`
and `shape`, which is also how Ray stores them. This module needs pyarrow, so import it late.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainio.backend._frames import arrow

pa, pc = arrow(), arrow("pyarrow.compute")

_RAYS_RAGGED = "ray.data.arrow_variable_shaped_tensor"
_SHAPE = pa.list_(pa.int64())


def column_of(cells: Sequence[Any]) -> Any:
    """A column of arrays and `None`."""
    arrays = [None if cell is None else np.asarray(cell) for cell in cells]
    present = [array for array in arrays if array is not None]
    if not all(array.dtype.kind in "biuf" for array in present):
        return pa.array([None if array is None else array.tolist() for array in arrays])
    first = present[0]
    if first.dtype.kind == "b" or not first.size or any(it.shape != first.shape for it in present):
        return _ragged(arrays)
    # Not `from_numpy_ndarray`, which scrambles arrays that are transposed in memory.
    gap = np.zeros_like(first)
    data = _flat([gap if array is None else array for array in arrays])
    mask = _nulls(arrays) if len(present) < len(arrays) else None
    storage = pa.FixedSizeListArray.from_arrays(data, first.size, mask=mask)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(data.type, first.shape), storage)


def cells_of(column: Any) -> list[Any] | None:
    """The arrays and nulls of a chunked column, or `None` if it is of another kind."""
    if _is_fixed(column.type):
        present = column.drop_null()
        arrays = iter(present.combine_chunks().to_numpy_ndarray() if len(present) else ())
        return [next(arrays) if is_valid else None for is_valid in column.is_valid().to_pylist()]
    if not _is_ragged(column := _unwrapped(column)):
        return None
    cells: list[Any] = []
    for chunk in column.chunks:
        data, shapes = chunk.flatten()
        values, starts = data.values.to_numpy(zero_copy_only=False), data.offsets.to_pylist()
        for row, shape in enumerate(shapes.to_pylist()):
            flat = values[starts[row] : starts[row + 1]]
            cells.append(None if shape is None else flat.reshape(shape))
    return cells


def alike(tables: Sequence[Any]) -> list[Any]:
    """The tables, with a column ragged in all of them if its shape differs between them."""
    kinds: dict[str, set[str]] = {}
    for field in (field for table in tables for field in table.schema):
        if not pa.types.is_null(field.type):
            kinds.setdefault(field.name, set()).add(str(field.type))

    def change(name: str, column: Any) -> Any:
        is_mixed = _is_fixed(column.type) and len(kinds[name]) > 1
        return _as_ragged(column) if is_mixed else _unwrapped(column)

    return [_changed(table, change) for table in tables]


def for_parquet(table: Any) -> Any:
    """Makes fixed-shape columns with nulls ragged: many pyarrow versions cannot read them back."""

    def change(_: str, column: Any) -> Any:
        has_gaps = _is_fixed(column.type) and column.null_count
        return _as_ragged(column) if has_gaps else _unwrapped(column)

    return _changed(table, change)


def for_ray(table: Any) -> Any:
    """Gives ragged columns Ray's own type, so that Ray can join blocks of any shapes."""
    from ray.data.extensions import ArrowVariableShapedTensorType

    def change(_: str, column: Any) -> Any:
        if not _is_ragged(column):
            return column
        num_axes = pc.max(pc.list_value_length(pc.struct_field(column, "shape"))).as_py() or 2
        kind = ArrowVariableShapedTensorType(column.type["data"].type.value_type, num_axes)
        return kind.wrap_array(column.cast(kind.storage_type))

    return _changed(table, change)


def _changed(table: Any, change: Any) -> Any:
    metadata = table.schema.metadata
    for place, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if (changed := change(name, column)) is not column:
            table = table.set_column(place, name, changed).replace_schema_metadata(metadata)
    return table


def _is_fixed(kind: Any) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def _is_ragged(column: Any) -> bool:
    kind = column.type
    if not pa.types.is_struct(kind) or [field.name for field in kind] != ["data", "shape"]:
        return False
    if not (pa.types.is_large_list(kind["data"].type) and kind["shape"].type == _SHAPE):
        return False
    # A struct of the user's may have these names and types too.
    sizes: list[int | None] = pc.list_value_length(pc.struct_field(column, "data")).to_pylist()
    shapes = pc.struct_field(column, "shape").to_pylist()
    return sizes == [None if it is None or None in it else math.prod(it) for it in shapes]


def _unwrapped(column: Any) -> Any:
    if getattr(column.type, "extension_name", None) != _RAYS_RAGGED:
        return column
    return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)


def _as_ragged(column: Any) -> Any:
    return _ragged(cells_of(column) or [], column.type.value_type)


def _ragged(arrays: Sequence[Any], value_type: Any = None) -> Any:
    present = [array for array in arrays if array is not None]
    ends = np.cumsum([0, *(0 if array is None else array.size for array in arrays)])
    data = pa.LargeListArray.from_arrays(
        ends, _flat(present) if present else pa.array([], value_type)
    )
    shapes = pa.array([None if array is None else array.shape for array in arrays], _SHAPE)
    return pa.StructArray.from_arrays([data, shapes], ["data", "shape"], mask=_nulls(arrays))


def _flat(arrays: Sequence[Any]) -> Any:
    flat = np.concatenate([array.ravel() for array in arrays])
    return pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))


def _nulls(arrays: Sequence[Any]) -> Any:
    return pa.array([array is None for array in arrays], pa.bool_())
