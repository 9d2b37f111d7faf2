"""Turns the rows that a program holds into chunks that the extension reads.

A chunk is JSON lines, or an object with Arrow's stream interface. No library is imported here: an
object can be a `datasets.Dataset` only if its owner has imported `datasets`.
"""

import contextlib
import datetime
import decimal
import io
import json
import math
import os
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol, TypeAlias

from trainio.errors import DataError, UsageError

_CHUNK_BYTES = 1 << 20
_SLICE_ROWS = 1024


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Rows: TypeAlias = ArrowStream | Iterable[Mapping[str, Any]]
"""A `datasets.Dataset`, a data frame, an Arrow table or stream, or any iterable of dicts."""

Chunks: TypeAlias = Iterator[bytes | ArrowStream]


def _is_a(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def has_splits(value: object) -> bool:
    return _is_a(value, "datasets", "DatasetDict", "IterableDatasetDict")


def is_table(value: object) -> bool:
    """Whether `value` is known to hold rows, without a look at its items."""
    return (
        hasattr(value, "__arrow_c_stream__")
        or _is_a(value, "datasets", "Dataset", "IterableDataset")
        or _is_a(value, "pandas", "DataFrame")
        or _is_a(value, "polars", "LazyFrame")
        or has_splits(value)
    )


def is_plain_column(value: Any) -> bool:
    """Whether `value` is a frame's column that holds no dicts, such as one of paths."""
    is_column = _is_a(value, "pandas", "Series") or _is_a(value, "polars", "Series")
    return is_column and not isinstance(next(iter(value), None), Mapping)


def split_of(splits: Mapping[str, Any], name: str | None, *defaults: str) -> Any:
    """The split `name` of a `DatasetDict`, or else the first of `defaults` or its only split."""
    only = [it for it in splits if len(splits) == 1 and it not in ("test", "validation")]
    wanted = [name] if name else [*defaults, *only]
    for split in wanted:
        if split in splits:
            return splits[split]
    cause = f"has no split `{name}`" if name else "has several splits, or only a held-out one"
    raise UsageError(
        f"the data set {cause}", hint=f"pass `split` with one of {', '.join(map(str, splits))}"
    )


def chunks_of(rows: Any, name: str) -> Chunks:
    """Nothing is read until the first chunk is asked for."""
    if _is_a(rows, "datasets", "Dataset") and rows.format["type"] != "custom":
        shown = rows.format["columns"]
        if shown and not rows.format["output_all_columns"]:
            rows = rows.select_columns(shown)
        yield from map(_combined, rows.with_format("arrow").iter(batch_size=_SLICE_ROWS))
    elif _is_a(rows, "datasets", "Dataset", "IterableDataset"):
        plain = rows if _is_a(rows, "datasets", "Dataset") else rows.with_format(None)
        yield from _json_lines(_datasets_rows(plain), name)
    elif _is_a(rows, "pandas", "DataFrame"):
        yield from _json_lines(_pandas_rows(rows, name), name)
    elif _is_a(rows, "polars", "LazyFrame"):
        yield from map(_exportable, rows.collect_batches())
    elif _is_a(rows, "polars", "DataFrame"):
        yield from map(_exportable, rows.iter_slices())
    elif hasattr(rows, "__arrow_c_stream__") and not _is_a(rows, "pandas", "Series"):
        yield rows
    else:
        yield from _json_lines(rows, name)


def _combined(table: Any) -> Any:
    """A shuffled `Dataset` gives a batch for each row, which is several times slower to read.

    A column that has more than 2 GiB in these rows cannot be combined.
    """
    with contextlib.suppress(sys.modules["pyarrow"].ArrowException):
        return table.combine_chunks()
    return table


def _without_nulls(value: Any, feature: Any = None, *, restores_integers: bool = False) -> Any:
    """Arrow gives all dicts of a column the same keys, and the added ones must not be trained on.

    `feature` is the value's type in `datasets`, if it is known. A null under `Json` is a real one.
    """
    if _is_a(feature, "datasets", "Json"):
        return value
    inner = partial(_without_nulls, restores_integers=restores_integers)
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: inner(it, fields.get(key)) for key, it in value.items() if it is not None}
    if isinstance(value, list) or getattr(value, "dtype", None) == "object":
        return [inner(item, getattr(feature, "feature", None)) for item in value]
    is_whole = restores_integers and isinstance(value, float) and value.is_integer()
    return int(value) if is_whole else value


def _datasets_rows(rows: Any) -> Iterator[dict[str, Any]]:
    features = rows.features or {}
    for row in rows:
        yield {key: _without_nulls(value, features.get(key)) for key, value in row.items()}


def _exportable(frame: Any) -> Any:
    """Polars exports nulls and 128-bit integers in ways that Arrow's readers refuse."""
    polars = sys.modules["polars"]

    def exportable(dtype: Any) -> Any:
        if isinstance(dtype, polars.Struct):
            return polars.Struct({field.name: exportable(field.dtype) for field in dtype.fields})
        if isinstance(dtype, polars.List | polars.Array):
            return polars.List(exportable(dtype.inner))
        return polars.String if str(dtype) in ("Null", "Int128", "UInt128") else dtype

    return frame.cast({name: exportable(dtype) for name, dtype in frame.schema.items()})


def _pandas_rows(frame: Any, name: str) -> Iterator[dict[str, Any]]:
    """Arrow would refuse a column of mixed values, and would give all its dicts the same keys."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{name}: two columns are called `{repeated}`", hint="rename one")
    names = list(map(str, frame.columns))
    for start in range(0, len(frame), _SLICE_ROWS):
        columns = [_pandas_values(it) for _, it in frame.iloc[start : start + _SLICE_ROWS].items()]
        for values in zip(*columns, strict=True):
            yield dict(zip(names, values, strict=True))


def _pandas_values(column: Any) -> list[Any]:
    values = zip(column.tolist(), column.isna().tolist(), strict=True)
    present = [None if is_missing else value for value, is_missing in values]
    is_arrow = _is_a(column.dtype, "pandas", "ArrowDtype")
    return list(map(_without_nulls, present)) if is_arrow else present


def _json_lines(rows: Iterable[Any], name: str) -> Iterator[bytes]:
    encode, lines = json.JSONEncoder(default=_plain, separators=(",", ":")).encode, io.StringIO()
    for number, row in enumerate(rows, 1):
        try:
            lines.write(encode(row) + "\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise DataError(f"{name}:{number}: {error}", hint="give rows as plain dicts") from None
        if lines.tell() >= _CHUNK_BYTES:
            yield lines.getvalue().encode()
            lines = io.StringIO()
    yield lines.getvalue().encode()


def _plain(value: Any) -> object:
    """What has no text becomes NaN, which makes a bad row only if the job needs its column."""
    if isinstance(value, Mapping):
        return dict(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    if getattr(value, "dtype", None) == "object":
        # pandas makes such arrays of Arrow's lists, and floats of integers that are ever missing.
        return _without_nulls(value, restores_integers=True)
    return value.tolist() if hasattr(value, "tolist") else math.nan
