"""Saving and restoring a training run."""

import math
import operator
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from trainio import storage
from trainio._native import checkpoint as native
from trainio._values import StrPath, logger
from trainio.checkpoint import _state
from trainio.checkpoint._capture import Capture
from trainio.checkpoint._files import Checkpoint
from trainio.checkpoint._ranks import Piece, Ranks, assign_writers
from trainio.checkpoint._restore import Restore
from trainio.errors import DataError, NotFoundError, UsageError

# After an exception, rank 0 waits so long for the others to finish a save.
_GRACE_SECONDS = 120


@dataclass
class _Pending:
    step: int
    ranks: Ranks
    save: native.Save | None
    written: Future[None]
    published: Future[None] | None


class Run:
    """The checkpoints of a training run, as one PyTorch distributed checkpoint for each step.

    With a process group, every rank must call `save`, `wait` and `restore`, and see the folder.
    A step stays if any `keep_` rule wants it. With no rule all stay, and the newest always does.

    Args:
        folder: Where the steps are: a local folder, or one in an object store.
        keep_last: Keep so many of the newest steps.
        keep_every: Keep the multiples of this step.
        keep_best: Keep so many of the best steps by `metric`.
        metric: A key of the `metrics` that `save` is given.
        mode: Which end of the metric is best.
        per_rank: The entries of the state that differ between ranks by design.
        rng: Save and restore the global generators of Python, NumPy and torch.
        group: The ranks that save together. By default all do.
        alone: Ignore the process group, as when only one rank saves.

    Attributes:
        passed_over: The damaged steps that the last `restore` did not take, each with the cause.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        per_rank: Collection[str] = (),
        rng: bool = True,
        group: Any = None,
        alone: bool = False,
    ) -> None:
        self.folder = storage.as_path(folder)
        self.passed_over: dict[int, str] = {}
        self._retention = {
            "keep_last": keep_last,
            "keep_every": keep_every,
            "keep_best": keep_best,
            "metric": metric,
            "mode": mode,
        }
        native.check_retention(self._retention)
        self._per_rank = {per_rank} if isinstance(per_rank, str) else set(per_rank)
        self._keeps_rng, self._ranks = rng, partial(Ranks, group, alone=alone)
        self._snapshots = _state.Snapshots()
        self._writer = ThreadPoolExecutor(1, "trainio-save")
        self._pending: _Pending | None = None
        self._last_step: int | None = None

    @property
    def steps(self) -> list[int]:
        """The published steps whose files are all there, from the oldest."""
        return native.survey_steps(os.fspath(self.folder), self._retention)[0]

    @property
    def best_step(self) -> int | None:
        """The best of them by `metric`."""
        return next(iter(native.survey_steps(os.fspath(self.folder), self._retention)[1]), None)

    def path(self, step: int) -> Path | storage.Path:
        """The folder of a step."""
        return storage.as_path(native.step_folder(os.fspath(self.folder), _as_step(step)))

    def save(
        self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Copy the state, and return while the copy is written. Waits for the last save first.

        `state` names models, optimizers, anything else with a `state_dict()`, generators, tensors
        and plain values. The step counts as saved once `wait` or the next `save` returns.
        """
        self.wait()
        ranks, capture = self._ranks(), Capture(self._per_rank)
        scores: dict[str, float | None] = {}

        def describe() -> tuple[int, dict[str, Piece]]:
            for name, value in (metrics or {}).items():
                scores[name] = float(value) if math.isfinite(value) else None
            if self._retention["metric"] not in (None, *scores):
                logger.warning("step %s has no `%s` to rank it by", step, self._retention["metric"])
            return _as_step(step), capture.describe(state, ranks, keeps_rng=self._keeps_rng)

        steps, pieces = zip(*ranks.gather(describe), strict=True)
        if len(set(steps)) > 1:
            raise UsageError(f"the ranks save different steps: {sorted(set(steps))}")
        writers, differing = assign_writers(list(pieces), capture.buffers)
        others = pieces[0].keys() - writers[ranks.rank]
        saves: list[native.Save] = []
        trees: list[Any] = []

        def begin() -> str | None:
            trees.append(capture.snapshot(self._snapshots, ranks.rank, others, differing))
            saves.extend([native.Save(os.fspath(self.folder), steps[0])] if ranks.rank == 0 else [])
            return saves[0].folder if saves else None

        try:
            folder = ranks.gather(begin)[0]
        except BaseException:
            for save in saves:
                save.cancel()
            raise
        if isinstance(self.folder, storage.Path):
            # Each rank reaches the folder with its own options.
            folder = os.fspath(self.folder / str(folder).rpartition("/")[2])
        part = folder or "", ranks.rank, trees[0], others, capture.shares
        written = self._in_background(steps[0], partial(native.write_part, *part))
        published = None
        for save in saves:
            replaces = steps[0] == self._last_step
            commit = partial(save.commit, ranks.size, scores, self._retention, replaces)
            published = self._in_background(steps[0], partial(_publish, save, written, commit))
        self._pending = _Pending(steps[0], ranks, saves[0] if saves else None, written, published)

    def _in_background(self, step: int, work: Callable[[], None]) -> Future[None]:
        def logged() -> None:
            try:
                work()
            except Exception as error:
                # The process may end before the next call could raise it.
                logger.error("saving step %d to %s failed: %s", step, self.folder, error)
                error.add_note(f"This is from the background save of step {step}.")
                raise

        return self._writer.submit(logged)

    def wait(self) -> None:
        """Return once the last save is published, or raise what made it fail, on every rank."""
        pending = self._pending
        if pending is None:
            return
        finish = pending.published.result if pending.published else lambda: None
        try:
            pending.ranks.gather(pending.written.result)
            pending.ranks.gather(finish)
        except Exception:
            if pending.save and pending.published:
                pending.save.cancel()
                wait([pending.published])
            self._pending = None
            raise
        self._pending, self._last_step = None, pending.step

    def restore(
        self, state: Mapping[str, Any], step: int | None = None, *, strict: bool = True
    ) -> int | None:
        """Restore the newest whole step, or the given one, and return it. `None` if there is none.

        Every byte is checked against its hash, and models and optimizers against their shapes,
        before anything changes. If there are steps and all are damaged, that is an error.
        `state` may name fewer things than were saved. `strict` is as in `load_into`.
        """
        self.wait()
        ranks, self.passed_over = self._ranks(), {}
        numbers = ranks.from_first(partial(native.step_numbers, os.fspath(self.folder)))
        if step is not None and _as_step(step) not in numbers:
            raise NotFoundError(f"`{self.folder}` has no step {step}; it has {numbers or 'none'}")
        for number in reversed(numbers) if step is None else [_as_step(step)]:
            opened: list[tuple[native.Checkpoint, int]] = []
            faults = ranks.gather(partial(self._open, number, ranks, opened))
            if fault := next(filter(None, faults), None):
                self.passed_over[number] = fault
                logger.warning("passed over step %d: %s", number, fault)
                continue
            restore = Restore(Checkpoint(opened[0][0]), opened[0][1], ranks)
            ranks.gather(partial(restore.plan, state, strict=strict, keeps_rng=self._keeps_rng))
            ranks.gather(restore.apply)
            self._last_step = number
            return number
        if self.passed_over:
            causes = "; ".join(self.passed_over.values())
            raise DataError(f"`{self.folder}` has no whole step to restore: {causes}")
        if (aside := self.folder / "superseded").is_dir() and any(aside.iterdir()):
            raise DataError(
                f"`{self.folder}` has steps only in `superseded`",
                hint="move one back to resume from it, or delete them to start over",
            )
        return None

    def _open(self, step: int, ranks: Ranks, opened: list[Any]) -> str | None:
        """Adds the step to `opened`, or gives its damage."""
        try:
            opened.append(native.open_step(os.fspath(self.folder), step, ranks.rank, ranks.size))
        except (DataError, NotFoundError) as error:
            return error.message
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # After an exception the other ranks may never come to a collective call.
        if kind is None:
            self.wait()
        elif (pending := self._pending) and pending.save and pending.published:
            wait([pending.written])
            wait([pending.published], _GRACE_SECONDS)
            pending.save.cancel()

    def __repr__(self) -> str:
        return f"Run({os.fspath(self.folder)!r})"


def _as_step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= step < 2**63:
        raise UsageError(f"a step is a whole number from 0, not {step!r}")
    return operator.index(step)


def _publish(save: native.Save, written: Future[None], commit: Callable[[], Any]) -> None:
    if written.exception() is not None:
        save.cancel()
        return
    for folder in commit()["superseded"]:
        logger.warning("an earlier attempt's step was moved to %s", folder)
