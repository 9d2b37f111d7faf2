"""Cutting a frame into batches, transforming them, and joining the results in order."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from trainio.backend import _frames
from trainio.backend._frames import Frame
from trainio.errors import UsageError

TransformFactory: TypeAlias = Callable[[], Callable[[Frame], Frame]]
# Marks a batch whose rows cannot be matched with those that it was made from.
_RENUMBER = "trainio.renumber"


def slices(frame: Frame, size: int) -> Iterator[Frame]:
    for start in range(0, len(frame), size):
        yield (
            frame.slice(start, size)
            if _frames.is_table(frame)
            else frame.iloc[start : start + size]
        )


class BatchTransform:
    """A user's transform, built once. It gets copies, with rows numbered from 0."""

    def __init__(self, factory: TransformFactory, batch_size: int, name: str | None) -> None:
        self._transform, self._batch_size = factory(), batch_size
        self._name = name or "the batch transform"
        if not callable(self._transform):
            raise UsageError("`transform_fn` is a factory: it must return the function to apply")

    def __call__(self, frame: Frame) -> list[Frame]:
        return [self._apply(batch) for batch in slices(frame, self._batch_size)]

    def _apply(self, batch: Frame) -> Frame:
        is_table = _frames.is_table(batch)
        try:
            result = self._transform(batch if is_table else batch.reset_index(drop=True).copy())
        except Exception as error:
            error.add_note(f"This is from {self._name}.")
            raise
        if not (_frames.is_pandas(result) or _frames.is_table(result)):
            raise UsageError(f"{self._name} returned a {type(result).__name__}, not a frame")
        return _frames.to_arrow(result) if is_table else _relabel(_frames.to_pandas(result), batch)


def _relabel(result: Frame, batch: Frame) -> Frame:
    """Restores index labels, even on reordered rows. If the count changed, `join` renumbers."""
    if len(result) != len(batch):
        result = result.reset_index(drop=True)
        result.attrs[_RENUMBER] = True
        return result
    is_reordered = result.index.dtype.kind in "iu" and set(result.index) == set(range(len(batch)))
    return result.set_axis(batch.index.take(result.index) if is_reordered else batch.index)


def join(batches: Iterable[Frame]) -> Frame:
    """Concatenates batches. If any gained or lost rows, the result is renumbered from 0."""
    parts: list[Any] = list(batches)
    if _frames.is_table(parts[0]):
        return _frames.concat_tables(parts)
    marks = [part.attrs.pop(_RENUMBER, False) for part in parts]
    return _frames.pandas().concat(parts, ignore_index=any(marks))
