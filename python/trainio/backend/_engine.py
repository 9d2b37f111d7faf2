"""The frame engine interface, and its pandas implementation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from trainio._values import StrPath
from trainio.backend import _batches, _frames, _parquet
from trainio.backend._credentials import StorageRoles
from trainio.backend._frames import Column, Frame
from trainio.errors import UsageError


class FrameEngine(ABC):
    """Operations on frames and columns, all of which keep the order of rows.

    Each takes pandas, Arrow or Ray Data, and gives the engine's own kind.

    Attributes:
        partitioned: Whether frames are partitioned across workers.
    """

    partitioned = False

    def __init__(self, roles: StorageRoles | None = None) -> None:
        self._roles = roles or StorageRoles()

    @abstractmethod
    def parallelize(self, data: Frame) -> Frame:
        """`data` as this engine's kind of frame."""

    @abstractmethod
    def map_partitions(self, frame: Frame, map_fn: Callable[[Frame], Frame]) -> Frame:
        """Calls `map_fn` on each part as a pandas frame. It may change the number of rows."""

    @abstractmethod
    def map_objects(self, column: Column, map_fn: Callable[[Any], Any]) -> Column:
        """Calls `map_fn` on each cell, nulls included."""

    @abstractmethod
    def apply_objects(self, frame: Frame, apply_fn: Callable[[dict[str, Any]], Any]) -> Column:
        """The column, named `value`, of what `apply_fn` makes of each row."""

    @abstractmethod
    def reduce_objects(self, column: Column, reduce_fn: Callable[[Column], Any]) -> Any:
        """Calls `reduce_fn` on each part as a Series, then on the results, as for a sum or max."""

    @abstractmethod
    def concat(self, frames: Sequence[Frame]) -> Frame:
        """The rows of all frames, one frame after another."""

    @abstractmethod
    def num_rows(self, frame: Frame) -> int:
        """How many rows there are."""

    @abstractmethod
    def _cut(self, frame: Frame, places: list[int]) -> list[Frame]: ...

    @abstractmethod
    def _sort_by(self, frame: Frame, keys: Any) -> Frame: ...

    @abstractmethod
    def _write(self, frame: Frame, path: Any) -> None: ...

    @abstractmethod
    def _read(self, files: list[Any]) -> Frame: ...

    def map_batches(
        self, frame: Frame, map_fn: Callable[[Frame], Frame], batch_size: int = 1024
    ) -> Frame:
        """As `map_partitions`, on at most `batch_size` rows at a time."""
        size = _frames.check_count("batch_size", batch_size)

        def in_batches(part: Frame) -> Frame:
            transform = _batches.BatchTransform(lambda: map_fn, size, "`map_fn`")
            return _batches.join(transform(part)) if len(part) else part

        return self.map_partitions(frame, in_batches)

    def shuffle(self, frame: Frame, seed: int) -> Frame:
        """The rows in an order that depends only on their number and the seed."""
        import numpy as np

        frame = self.persist(frame)
        # Unlike `default_rng`, this generator gives the same draws in every version of NumPy.
        return self._sort_by(frame, np.random.RandomState(seed).permutation(self.num_rows(frame)))

    def split(
        self, frame: Frame, fractions: Sequence[float], seed: int | None = None
    ) -> list[Frame]:
        """Splits into consecutive parts, to the nearest row. With a `seed`, it shuffles first."""
        if not math.isclose(sum(fractions), 1) or min(fractions) < 0:
            raise UsageError(f"the fractions {list(fractions)} must be from 0, and add up to 1")
        frame = self.persist(frame if seed is None else self.shuffle(frame, seed))
        num_rows = self.num_rows(frame)
        return self._cut(frame, [round(end * num_rows) for end in accumulate(fractions[:-1])])

    def persist(self, frame: Frame) -> Frame:
        """The frame with its pending work done, so that using it twice does not repeat that."""
        return self.parallelize(frame)

    def repartition(self, frame: Frame, num_partitions: int) -> Frame:
        """The same rows in `num_partitions` parts."""
        _frames.check_count("num_partitions", num_partitions)
        return self.parallelize(frame)

    def remove_empty_partitions(self, frame: Frame) -> Frame:
        """The same rows, without empty parts."""
        return self.parallelize(frame)

    def reset_index(self, frame: Frame) -> Frame:
        """The rows numbered from 0. Only pandas has an index."""
        return self.parallelize(frame)

    def compute(self, data: Frame) -> Frame:
        """All of a frame in this process, as pandas."""
        return _frames.to_pandas(data)

    def to_arrow(self, data: Frame) -> Frame:
        """All of a frame in this process, as an Arrow table."""
        return _frames.to_arrow(data)

    def from_pandas(self, frame: Frame) -> Frame:
        """The same as `parallelize`."""
        return self.parallelize(frame)

    def from_ray_dataset(self, dataset: Frame) -> Frame:
        """The same as `parallelize`."""
        return self.parallelize(dataset)

    def to_ray_dataset(self, frame: Frame) -> Frame:
        """The frame on the Ray cluster that this process has joined."""
        from trainio.backend._ray import RayBackend

        return RayBackend().df_engine.to_ray_dataset(frame)

    def to_parquet(self, frame: Frame, path: StrPath) -> None:
        """Writes the frame to a path that does not exist yet, with the `datasets` credentials.

        A pandas index is stored too, unless it only counts the rows from 0.
        """
        self._write(_frames.with_index(frame), self._roles.datasets.path(path))

    def read_parquet(self, path: StrPath) -> Frame:
        """Reads a Parquet file, or a folder's in name order, with the `datasets` credentials."""
        return self._read(_parquet.files_at(self._roles.datasets.path(path)))

    def write_predictions(self, frame: Frame, path: StrPath) -> None:
        """As `to_parquet`, with the `artifacts` credentials."""
        self._write(_frames.with_index(frame), self._roles.artifacts.path(path))

    def read_predictions(self, path: StrPath) -> Frame:
        """As `read_parquet`, with the `artifacts` credentials."""
        return self._read(_parquet.files_at(self._roles.artifacts.path(path)))


class PandasEngine(FrameEngine):
    """Frames in this process. Rows keep their index."""

    def parallelize(self, data: Frame) -> Frame:
        return data if _frames.is_series(data) else _frames.to_pandas(data)

    def map_partitions(self, frame: Frame, map_fn: Callable[[Frame], Frame]) -> Frame:
        return map_fn(_frames.to_pandas(frame).copy())

    def map_objects(self, column: Column, map_fn: Callable[[Any], Any]) -> Column:
        return map_cells(as_series(column), map_fn)

    def apply_objects(self, frame: Frame, apply_fn: Callable[[dict[str, Any]], Any]) -> Column:
        return map_rows(_frames.to_pandas(frame), apply_fn)

    def reduce_objects(self, column: Column, reduce_fn: Callable[[Column], Any]) -> Any:
        return reduce_fn(as_series(column))

    def concat(self, frames: Sequence[Frame]) -> Frame:
        return _frames.pandas().concat([self.parallelize(frame) for frame in frames])

    def num_rows(self, frame: Frame) -> int:
        return int(frame.count()) if _frames.is_ray(frame) else len(frame)

    def reset_index(self, frame: Frame) -> Frame:
        return self.parallelize(frame).reset_index(drop=True)

    def _cut(self, frame: Frame, places: list[int]) -> list[Frame]:
        return [frame.iloc[start:end] for start, end in pairwise([0, *places, len(frame)])]

    def _sort_by(self, frame: Frame, keys: Any) -> Frame:
        return frame.iloc[keys.argsort()]

    def _write(self, frame: Frame, path: Any) -> None:
        _parquet.refuse_existing(path)
        _parquet.write_table(_frames.to_arrow(frame), path)

    def _read(self, files: list[Any]) -> Frame:
        tables = list(map(_parquet.read_table, files))
        # If a frame was written in chunks, every chunk but the first stores its index.
        if len({_frames.index_columns(table) for table in tables}) > 1:
            return self.concat(tables)
        return _frames.to_pandas(_frames.concat_tables(tables))


def as_series(column: Column) -> Column:
    if _frames.is_series(column):
        return column
    if isinstance(column, list):
        return _frames.inferred(_frames.object_series(column, name="value"))
    table = _frames.to_arrow(column)
    return _frames.to_pandas(table)[_frames.only_column(table)]


def map_cells(series: Column, map_fn: Callable[[Any], Any]) -> Column:
    values = list(map(map_fn, _frames.values_of(series)))
    return _frames.inferred(_frames.column_like(series, values))


def map_rows(frame: Frame, apply_fn: Callable[[dict[str, Any]], Any]) -> Column:
    values = list(map(apply_fn, frame.to_dict("records")))
    return _frames.inferred(_frames.object_series(values, index=frame.index, name="value"))
