"""Datasets that iterate over a frame in batches."""

from collections.abc import Iterator
from typing import Any

from trainio.backend import _batches, _frames
from trainio.backend._engine import FrameEngine
from trainio.backend._frames import Frame


class FrameDataset:
    """Rows that give the same batches on every backend."""

    def __init__(self, frame: Frame, engine: FrameEngine) -> None:
        self._frame, self._engine = engine.persist(frame), engine

    def __len__(self) -> int:
        return self._engine.num_rows(self._frame)

    @property
    def size_bytes(self) -> int:
        """The memory that the rows take."""
        if _frames.is_ray(self._frame):
            return int(self._frame.size_bytes() or 0)
        return int(self._frame.memory_usage(deep=True).sum())

    def to_df(self) -> Frame:
        """The rows as the engine's kind of frame."""
        return self._frame

    def batches(
        self, batch_size: int, *, shuffle: bool = False, seed: int = 0, drop_last: bool = False
    ) -> Iterator[dict[str, Any]]:
        """One pass, as dicts of NumPy arrays. Give each epoch its own `seed`."""
        size = _frames.check_count("batch_size", batch_size)
        frame = self._engine.shuffle(self._frame, seed) if shuffle else self._frame
        if _frames.is_ray(frame):
            tables = frame.iter_batches(batch_size=size, batch_format="pyarrow")
            parts: Iterator[Frame] = map(_frames.to_pandas, tables)
        else:
            parts = _batches.slices(frame, size)
        return (as_arrays(part) for part in parts if len(part) == size or not drop_last)


class DatasetManager:
    """Makes datasets of one engine's frames."""

    def __init__(self, engine: FrameEngine) -> None:
        self.engine = engine

    def create(self, frame: Frame) -> FrameDataset:
        """A dataset of the rows of `frame`."""
        return FrameDataset(frame, self.engine)


def as_arrays(frame: Frame) -> dict[str, Any]:
    """Each column of a pandas frame as an array. Cells of one shape become a further axis."""
    import numpy as np

    arrays = {}
    for name, column in frame.items():
        array = column.to_numpy(copy=True)
        if column.dtype.kind in "iu" and array.dtype.kind == "f" and (abs(array) >= 2**53).any():
            # A null turned the integers into floats, which cannot hold these values exactly.
            array = column.to_numpy(dtype=object, na_value=None)
        if array.dtype == object and all(isinstance(it, np.ndarray | list) for it in array):
            cells = [np.asarray(cell) for cell in array]
            array = np.stack(cells) if len({cell.shape for cell in cells}) == 1 else array
        arrays[name] = array
    return arrays
