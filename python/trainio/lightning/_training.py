"""The position of a training run, and how it is cut into Lightning's epochs.

The stream of samples never restarts. An epoch is only a range of it that ends on a step.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import lightning.pytorch as pl

from trainio._loader import Loader
from trainio.errors import DataError, UsageError
from trainio.lightning._trainer import Coupling, pulls_whole_steps

_MAX_EPOCHS_AVERAGED = 1000


@dataclass(frozen=True)
class Epoch:
    """Where one of Lightning's epochs began."""

    number: int = 0
    first_sample: int = 0
    first_step: int = 0


@dataclass
class Step:
    """The global batch that the trainer is working on."""

    trainer: pl.Trainer
    number: int
    first_sample: int
    num_micro_batches: int
    is_new: bool = True
    is_done: bool = False


class Progress(NamedTuple):
    """A position in Lightning's terms, for the present ranks and batch sizes."""

    epoch: int
    num_batches_in_epoch: int
    num_batches: int


class Training:
    """Owns the position. Lightning's counters follow from it, never the other way round.

    Args:
        loader: A loader at the start of the run.
        epoch_size: The samples in an epoch. `None` makes all of `max_steps` one epoch.
        lengthen: Gives a loader of the same stream with at least a given length. Packs need none.
    """

    def __init__(
        self, loader: Loader, epoch_size: int | None, lengthen: Callable[[int], Loader] | None
    ) -> None:
        self.loader = loader
        self.step: Step | None = None
        self._epoch_size = epoch_size
        self._lengthen = lengthen
        self._schedule = loader._schedule
        self._round_size = loader.micro_batch_size * loader.dp_size
        self._epoch: Epoch | None = Epoch()
        self._is_restored = False
        # The trainer's own count is restored last, after it may have asked for a loader.
        self._restored_step: int | None = None
        # Until the trainer finishes a batch of this epoch, an iterator may be a user's preview.
        self.is_serving = False
        self._first_step: Step | None = None

    @property
    def last_num_micro_batches(self) -> int:
        """Each rank's micro batches in a step, once the batch size has stopped changing."""
        return self._schedule.last_size // self._round_size

    @property
    def num_micro_batches(self) -> int:
        """Each rank's micro batches in the whole dataset, whatever the batch sizes are."""
        return len(self.loader.dataset) // self._round_size

    @property
    def consumed_samples(self) -> int:
        """The samples that the weights were trained on, without batches that are only fetched."""
        step = self.step
        if step is None:
            return self.loader.consumed_samples
        first, number = self._first_step, step.trainer.global_step
        if first and not self.is_serving and number == first.number:
            return first.first_sample
        is_automatic = step.trainer.lightning_module.automatic_optimization
        if number == step.number and (is_automatic or not step.is_done):
            return step.first_sample
        return self.loader.consumed_samples

    def state_dict(self) -> dict[str, Any]:
        """The loader's state, and where the epoch began."""
        epoch = self._epoch and asdict(self._epoch)
        return self.loader.state_dict() | {
            "consumed_samples": self.consumed_samples,
            "epoch": epoch,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes its own state, a `Loader`'s, or NeMo's."""
        if isinstance(consumed := state.get("consumed_samples"), int):
            self._reach(consumed, is_required=False, state=state)
        self.loader.load_state_dict(state)
        self.step, self._is_restored, self.is_serving = None, True, False
        self._epoch = Epoch(**state["epoch"]) if state.get("epoch") else None

    def resume(self, trainer: pl.Trainer, checkpoint: Mapping[str, Any]) -> Progress:
        """Says how far the run in `checkpoint` is."""
        num_steps = self._restored_step = checkpoint["global_step"]
        if not self._is_restored and num_steps > 0:
            self.load_state_dict(_state_of_another_class(checkpoint))
        consumed = self.consumed_samples
        if self._epoch is None and checkpoint["epoch"] > 0:
            self._epoch = Epoch(checkpoint["epoch"], consumed, num_steps)
        epoch = self._epoch = self._epoch or Epoch()
        if (
            self._end_of_epoch(trainer, epoch, consumed, num_steps) <= consumed
            and not 0 < trainer.max_steps <= num_steps
        ):
            epoch = self._epoch = Epoch(epoch.number + 1, consumed, num_steps)
        return Progress(
            epoch.number,
            self._num_batches_since(trainer, epoch),
            self._num_batches_since(trainer, Epoch()),
        )

    def plan_epoch(self, trainer: pl.Trainer) -> tuple[int, int]:
        """The sample that ends the trainer's epoch, and the epoch's length for Lightning."""
        consumed, num_steps = self.consumed_samples, self._num_steps(trainer)
        epoch = self._epoch
        is_placed_by_hand = self._is_restored and self._restored_step is None
        if epoch is None or is_placed_by_hand or trainer.current_epoch > epoch.number:
            epoch = self._epoch = Epoch(trainer.current_epoch, consumed, num_steps)
            self.step, self.is_serving = None, False
            self.loader.seek(consumed)
        end = self._end_of_epoch(trainer, epoch, consumed, num_steps)
        end_of_run = self._end_of_run(trainer, consumed, num_steps)
        self._reach(min(end, end_of_run or end), is_required=True)
        num_left = (end - consumed) // self._round_size
        return end, self._num_batches_since(trainer, epoch) + num_left

    def mean_steps_per_epoch(self, trainer: pl.Trainer) -> int:
        """The mean over the whole run, at any position. Lightning estimates its steps from it."""
        epoch = Epoch()
        while epoch.number < min(trainer.max_epochs or 1, _MAX_EPOCHS_AVERAGED):
            end = self._end_of_epoch(trainer, epoch, epoch.first_sample, epoch.first_step)
            epoch = Epoch(epoch.number + 1, end, self._schedule.num_steps_within(end))
            if 0 < trainer.max_steps <= epoch.first_step:
                return trainer.max_steps
        return -(-epoch.first_step // epoch.number)

    def look(self) -> Loader:
        """A copy of the loader at the current position, for previewing batches."""
        loader = copy.copy(self.loader)
        loader.seek(self.consumed_samples)
        return loader

    def batches(self, trainer: pl.Trainer, end: int) -> Iterator[dict[str, Any]]:
        """The micro batches up to sample `end`, starting with a whole step."""
        if self.is_serving:
            yield from self.look()
            return
        loader = self.loader
        loader.seek(self.consumed_samples)
        self.step, self._is_restored, self._restored_step = None, False, None
        step = None
        while loader.consumed_samples < end:
            if not len(loader):
                raise DataError(f"the training data ends at sample {loader.consumed_samples:,}")
            batches = iter(loader)
            for _ in range(min(len(loader), (end - loader.consumed_samples) // self._round_size)):
                if step is not self.step or loader is not self.loader:
                    raise UsageError(
                        "the training batches were iterated or restored in the middle of a step",
                        hint="look at them before an epoch, or after its first batch",
                    )
                if step and not loader.at_step_boundary:
                    step.is_new = False
                else:
                    step = self.step = self._next_step(trainer)
                yield next(batches)

    def _next_step(self, trainer: pl.Trainer) -> Step:
        last, loader = self.step, self.loader
        step = Step(trainer, trainer.global_step, loader.consumed_samples, loader.num_micro_batches)
        is_checked = self.is_serving and trainer.lightning_module.automatic_optimization
        if last is None:
            self._first_step = step
        elif is_checked and step.number != last.number + 1:
            raise UsageError(
                f"the trainer took {step.number - last.number} optimiser steps on one global batch "
                f"of {last.num_micro_batches} micro batches, so the position cannot be kept",
                hint="let the data module alone decide gradient accumulation",
            )
        return step

    def _reach(
        self, num_samples: int, *, is_required: bool, state: Mapping[str, Any] | None = None
    ) -> None:
        if self._lengthen is None or num_samples <= len(self.loader.dataset):
            return
        longer = self._lengthen(num_samples)
        if is_required and len(longer.dataset) < num_samples:
            raise DataError(
                f"the run needs {num_samples:,} samples, but Megatron's order gives "
                f"{len(longer.dataset):,}",
                hint="lower `max_steps`, or weight the sources, so that they repeat",
            )
        longer.load_state_dict(state or self.loader.state_dict())
        self.loader = longer

    def _num_steps(self, trainer: pl.Trainer) -> int:
        return trainer.global_step if self._restored_step is None else self._restored_step

    def _num_batches_since(self, trainer: pl.Trainer, epoch: Epoch) -> int:
        if pulls_whole_steps(trainer):
            return self._num_steps(trainer) - epoch.first_step
        return -((epoch.first_sample - self.consumed_samples) // self._round_size)

    def _end_of_run(self, trainer: pl.Trainer, consumed: int, num_steps: int) -> int | None:
        if trainer.max_steps < 0:
            return None
        return self._schedule.after_steps(consumed, max(trainer.max_steps - num_steps, 0))

    def _end_of_epoch(
        self, trainer: pl.Trainer, epoch: Epoch, consumed: int, num_steps: int
    ) -> int:
        schedule, start = self._schedule, epoch.first_sample
        if self._epoch_size is None:
            whole = end = self._end_of_run(trainer, consumed, num_steps) or 0
        else:
            whole = self._epoch_size
            end = schedule.round_up(consumed, (start // whole + 1) * whole)

        coupling = Coupling.of(trainer)
        limit = coupling.setting(trainer, "limit_train_batches")
        if isinstance(limit, float):
            if limit == 1.0:
                return end
            limited = schedule.round_down(consumed, start + int(limit * whole))
        elif coupling.limits_count_steps:
            num_left = max(epoch.first_step + limit - num_steps, 0)
            limited = schedule.after_steps(consumed, num_left)
        else:
            limited = schedule.round_down(consumed, start + limit * self._round_size)
        if limited == start:
            limited = schedule.after_steps(start, 1)
        return limited if limited - start < whole else end


def _state_of_another_class(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Finds a state saved under another data module's class name, such as one of NeMo's."""
    values = checkpoint.values()
    states = [value for value in values if isinstance(value, dict) and "consumed_samples" in value]
    if len(states) != 1:
        raise DataError(
            f"cannot resume: the checkpoint is at step {checkpoint['global_step']}, but has no "
            "position in the data",
            hint="load only the weights, or call the data module's `load_state_dict` first",
        )
    return states[0]
