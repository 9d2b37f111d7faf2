"""Saving and restoring a training run."""

import math
import operator
import os
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from torch import nn

from trainio import storage
from trainio._native import checkpoint as native
from trainio._values import StrPath, logger
from trainio.checkpoint import _parts, _stages, _state
from trainio.checkpoint._capture import Capture, Survey
from trainio.checkpoint._files import Checkpoint
from trainio.checkpoint._ranks import Ranks, assign_writers
from trainio.checkpoint._restore import Restore
from trainio.errors import DataError, NotFoundError, UsageError

# After an exception, rank 0 waits this long for the other ranks to finish a save.
_GRACE_SECONDS = 120

_SPARED = {
    "other_history": "the steps that this `Run` neither saved nor restored from",
    "no_metric": "the steps that lack its metric, until `add_metrics` gives them one",
    "changed": "the steps whose files were changed or moved after they were saved",
}


@dataclass
class _Pending:
    step: int
    names: set[str]
    ranks: Ranks
    save: native.Save | None
    written: Future[None]
    published: Future[None] | None


class Run:
    """The checkpoints of a training run, as one PyTorch distributed checkpoint for each step.

    With a process group, every rank must call `save`, `wait` and `restore`, and see the folder.
    A step stays if any `keep_` rule wants it. With no rule all stay, and the newest always does.
    The rules apply only to this run's history: the steps that it saved, the step that it restored,
    and the steps that led to that one.

    Args:
        folder: Where the steps are: a local folder, or one in an object store.
        keep_last: Keep this many of the newest steps.
        keep_every: Keep the multiples of this step.
        keep_best: Keep this many of the best steps by `metric`.
        metric: A key of the steps' metrics. A step that lacks it is never deleted.
        mode: Which end of the metric is best.
        per_rank: The entries of the state that differ between ranks by design.
        rng: Save and restore the global generators of Python, NumPy and torch.
        group: The ranks that save together. By default all do.
        alone: Ignore the process group, as when only one rank saves.

    Attributes:
        passed_over: The damaged steps that the last `restore` skipped, each with the cause.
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
        # Only rank 0 publishes and deletes steps, so only its history is ever consulted.
        self._history = native.History()
        self._modules: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        # The step that was last saved or restored, and the names in its state.
        self._last: tuple[int | None, set[str]] = None, set()
        self._logged: set[str] = set()

    @property
    def steps(self) -> list[int]:
        """The published steps that have all their files, oldest first."""
        return native.survey_steps(os.fspath(self.folder), self._retention)[0]

    @property
    def best_step(self) -> int | None:
        """The best of `steps` by `metric`."""
        return next(iter(native.survey_steps(os.fspath(self.folder), self._retention)[1]), None)

    def path(self, step: int) -> Path | storage.Path:
        """The folder of a step."""
        return storage.as_path(native.step_folder(os.fspath(self.folder), _as_step(step)))

    def save(
        self, step: int, state: Mapping[str, Any], *, metrics: Mapping[str, Any] | None = None
    ) -> None:
        """Copy the state, and return while the copy is written. Waits for the last save first.

        `state` names models, optimizers, anything else with a `state_dict()`, generators, tensors
        and plain values, alone or in dicts and lists. The step counts as saved once `wait` or the
        next `save` returns.

        Saving the step that was last saved or restored replaces it, so `state` must then name all
        that the step holds. To attach a metric, use `add_metrics`.
        """
        self.wait()
        ranks, capture = self._ranks(), Capture(self._per_rank)
        scores: dict[str, float | None] = {}

        def survey() -> tuple[int, Survey]:
            self._check_drops_nothing(_as_step(step), state)
            scores.update(_as_scores(metrics or {}))
            return _as_step(step), capture.survey(state)

        steps, surveys = zip(*ranks.gather(survey), strict=True)
        if len(set(steps)) > 1:
            raise UsageError(f"the ranks save different steps: {sorted(set(steps))}")
        describe = partial(capture.describe, state, ranks, list(surveys), keeps_rng=self._keeps_rng)
        pieces = ranks.gather(describe)
        buffers = set().union(*(it.buffers for it in surveys))
        writers, differing = assign_writers(pieces, buffers)
        others = pieces[ranks.rank].keys() - writers[ranks.rank]
        saves: list[native.Save] = []
        trees: list[Any] = []

        def begin() -> str | None:
            trees.append(capture.snapshot(self._snapshots, ranks.rank, others, differing))
            if ranks.rank == 0:
                saves.append(native.Save(os.fspath(self.folder), steps[0], self._history))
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
            commit = partial(save.commit, ranks.size, scores, self._retention)
            published = self._in_background(steps[0], partial(self._publish, save, written, commit))
        self._pending = _Pending(
            steps[0], _parts.names_in(state), ranks, saves[0] if saves else None, written, published
        )
        self._modules.update(capture.modules)

    def _check_drops_nothing(self, step: int, state: Mapping[str, Any]) -> None:
        last_step, names = self._last
        if step == last_step and (dropped := sorted(names - _parts.names_in(state))):
            raise UsageError(
                f"saving step {step} again would drop its `{'`, `'.join(dropped)}`",
                hint="to attach a metric, call `add_metrics`; otherwise save the whole state, or "
                "give this save another step",
            )

    def _publish(self, save: native.Save, written: Future[None], commit: Callable[[], Any]) -> None:
        if written.exception() is not None:
            save.cancel()
            return
        saved = commit()
        for folder in saved["superseded"]:
            logger.warning("an earlier attempt's step was moved to %s", folder)
        for reason, steps in saved["spared"].items():
            if reason not in self._logged:
                self._logged.add(reason)
                shown = ", ".join(map(str, steps[:8])) + (", ..." if len(steps) > 8 else "")
                logger.warning("retention keeps %s in %s: %s", _SPARED[reason], self.folder, shown)

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Add metrics to a published step, or update them. No tensor is read or written.

        Any job may do this, such as one that evaluates the steps of another. With a process group
        every rank calls it, and rank 0's values count.
        """
        self.wait()

        def add() -> None:
            native.add_metrics(os.fspath(self.folder), _as_step(step), _as_scores(metrics))

        self._ranks().from_first(add)

    def metrics(self, step: int) -> dict[str, float]:
        """The metrics of a published step. A value that was not finite comes back as NaN."""
        saved = native.step_metrics(os.fspath(self.folder), _as_step(step))
        return {name: math.nan if value is None else value for name, value in saved.items()}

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
        self._pending, self._last = None, (pending.step, pending.names)

    def restore(
        self, state: Mapping[str, Any], step: int | None = None, *, strict: bool = True
    ) -> int | None:
        """Restore the newest intact step, or `step`, and return its number. `None` if none exists.

        Every byte is checked against its hash, and models and optimizers against their names and
        shapes, before a model changes. It is an error if all steps are damaged, if the folder
        cannot be read, or if it holds only checkpoints that are not a run's steps.
        `state` may name fewer things than were saved. `strict` is as in `load_into`.
        """
        self.wait()
        ranks, self.passed_over = self._ranks(), {}
        list_steps = partial(native.step_numbers, os.fspath(self.folder))
        numbers = ranks.from_first(list_steps)
        if not numbers:
            ranks.from_first(partial(native.check_is_new_run, os.fspath(self.folder)))
        if step is not None and _as_step(step) not in numbers:
            raise NotFoundError(f"`{self.folder}` has no step {step}; it has {numbers or 'none'}")
        untried = list(numbers) if step is None else [_as_step(step)]
        faults: dict[int, str] = {}
        while untried:
            number = untried.pop()
            opened: list[native.Step] = []
            found = ranks.gather(partial(self._open, number, ranks, opened))
            if not any(found):
                self._restore(number, opened[0], state, ranks, strict=strict)
                return number
            # Another job may have deleted or replaced the step while it was read, so a step counts
            # as damaged only when a second look finds the same.
            fault = next(filter(None, found))
            if faults.get(number) == fault:
                self.passed_over[number] = fault
                logger.warning("passed over step %d: %s", number, fault)
                continue
            faults[number] = fault
            listed = ranks.from_first(list_steps)
            untried = [it for it in listed if it not in self.passed_over and step in (None, it)]
        if faults:
            causes = "; ".join(faults.values())
            raise DataError(f"`{self.folder}` has no whole step to restore: {causes}")
        return None

    def _open(self, step: int, ranks: Ranks, opened: list[native.Step]) -> str | None:
        """Adds the step to `opened`, or returns a message if it is damaged."""
        try:
            opened.append(native.Step(os.fspath(self.folder), step, ranks.rank, ranks.size))
        except (DataError, NotFoundError) as error:
            return error.message
        return None

    def _restore(
        self,
        number: int,
        step: native.Step,
        state: Mapping[str, Any],
        ranks: Ranks,
        *,
        strict: bool,
    ) -> None:
        restores: list[Restore] = []
        held = ranks.gather(lambda: _stages.names_held(state) if ranks.size > 1 else set())
        elsewhere = set().union(*held) - held[ranks.rank]

        def plan() -> str:
            restores.append(Restore(Checkpoint(step.open()), step.world_size, ranks, elsewhere))
            restores[0].plan(state, dict(self._modules), strict=strict, keeps_rng=self._keeps_rng)
            return step.identity

        if len(set(ranks.gather(plan))) > 1:
            raise DataError(
                f"another job replaced step {number} of `{self.folder}` while the ranks opened it",
                hint="restore again",
            )
        try:
            ranks.gather(restores[0].offer)
        except Exception:
            restores[0].take_back()
            raise
        ranks.gather(restores[0].apply)
        self._history.continue_from(step)
        self._last = number, (restores[0].saved_names | restores[0].saved_members) - elsewhere
        self._modules.update((n, it) for n, it in _parts.walk(state) if isinstance(it, nn.Module))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # After an exception the other ranks may never reach a collective call.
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


def _as_scores(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """JSON has no NaN or infinity, so those are stored as `None`."""
    scores: dict[str, float | None] = {}
    for name, value in metrics.items():
        try:
            scores[name] = float(value) if math.isfinite(value) else None
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"the metric `{name}` must be one number, not {value!r}") from None
    return scores
