"""Everything that depends on how Lightning's loops count.

Lightning counts batches, which mean nothing after a resize, and accumulates a fixed number of them.
The data module counts samples, and the callback here keeps Lightning's counters in line with it.
"""

from __future__ import annotations

from inspect import signature
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from trainio._loader import megatron_place
from trainio.errors import UsageError

if TYPE_CHECKING:
    from trainio.lightning._training import Training


def data_parallel_place(trainer: pl.Trainer | None) -> dict[str, Any]:
    """`dp_rank` and `dp_size`, from Megatron's group or else from the trainer's strategy."""
    if trainer is None or megatron_place():
        return {}
    group = trainer.distributed_sampler_kwargs or {}
    return {"dp_rank": group.get("rank", 0), "dp_size": group.get("num_replicas", 1)}


def is_fitting(trainer: pl.Trainer | None) -> bool:
    """Whether `trainer.fit` is running now."""
    return trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running"


def pulls_whole_steps(trainer: pl.Trainer) -> bool:
    """Whether one of Lightning's batches is a global batch, which the step pulls by itself."""
    if any(base.__name__ == "MegatronStrategy" for base in type(trainer.strategy).__mro__):
        return True
    module = trainer.lightning_module
    return module is not None and "dataloader_iter" in signature(module.training_step).parameters


def accumulates(trainer: pl.Trainer) -> bool:
    """Whether Lightning itself adds up the micro batches of a step."""
    module = trainer.lightning_module
    return (module is None or module.automatic_optimization) and not pulls_whole_steps(trainer)


class _Accumulation(int):
    """A number of batches to accumulate, counted from `first_batch` instead of from batch 0.

    Lightning steps when `batch count % accumulate_grad_batches == 0`. Once the batch size has
    changed, steps no longer start on such a multiple.
    """

    first_batch = 0

    def __rmod__(self, batch_count: int) -> int:
        return (batch_count - self.first_batch) % int(self)


class Coupling(pl.Callback):
    """Couples a trainer to its data module. It adds nothing of its own to checkpoints."""

    def __init__(self) -> None:
        self.training: Training | None = None
        self.limits_count_steps = False
        self.has_fit_started = False
        self._was_interrupted = False
        self._overrides: dict[str, tuple[Any, Any]] = {}

    @classmethod
    def of(cls, trainer: Any) -> Coupling:
        """The trainer's coupling, added on first use."""
        coupling: Coupling | None = getattr(trainer, "_trainio_coupling", None)
        if coupling is None:
            coupling = trainer._trainio_coupling = cls()
            trainer.callbacks.insert(0, coupling)
        elif coupling not in trainer.callbacks:
            # Lightning's tuner swaps the callbacks for its own, and expects that one to stay first.
            trainer.callbacks.append(coupling)
        return coupling

    def setting(self, trainer: pl.Trainer, name: str) -> Any:
        """A setting of the trainer as the user gave it, so that conversions never compound."""
        value = getattr(trainer, name)
        given, assigned = self._overrides.get(name, (value, value))
        return given if value is assigned else value

    def override(self, trainer: pl.Trainer, name: str, value: object) -> None:
        """Changes a setting of the trainer, and remembers the user's."""
        self._overrides[name] = (self.setting(trainer, name), value)
        setattr(trainer, name, value)

    def attach(self, trainer: pl.Trainer, training: Training) -> None:
        """Prepares the trainer for a fit."""
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            raise UsageError("`overfit_batches` cannot work: this data module never rewinds")
        self.training, self.has_fit_started = training, False
        # Each epoch ends on a step, so each has a length of its own.
        self.override(trainer, "reload_dataloaders_every_n_epochs", 1)
        if not accumulates(trainer):
            return
        needed = training.last_num_micro_batches
        given = self.setting(trainer, "accumulate_grad_batches")
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, GradientAccumulationScheduler) for callback in callbacks):
            given = "set by a GradientAccumulationScheduler"
        if given not in (1, needed):
            raise UsageError(
                f"`accumulate_grad_batches` is {given}, but `global_batch_size` takes {needed} "
                "micro batches on each rank",
                hint="leave it unset, and the data module sets it",
            )
        self.override(trainer, "accumulate_grad_batches", needed)

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Rewrites the loops' progress, before Lightning restores it, from the samples consumed."""
        if self.training is None or not is_fitting(trainer) or "loops" not in checkpoint:
            return
        self._was_interrupted = False
        progress = self.training.resume(trainer, checkpoint)
        loop = checkpoint["loops"]["fit_loop"]
        loop.pop("combined_loader", None)
        loop.get("state_dict", {}).pop("combined_loader", None)
        epochs = _counts(progress.epoch, num_unfinished=int(progress.num_batches_in_epoch > 0))
        loop["epoch_progress"] = {"total": epochs, "current": epochs}
        loop["epoch_loop.batch_progress"] = {
            "total": _counts(progress.num_batches),
            "current": _counts(progress.num_batches_in_epoch),
            "is_last_batch": False,
        }
        # Lightning would finish a cut-off validation with its first batches instead of its last.
        nothing = {"total": _counts(0), "current": _counts(0), "is_last_batch": False}
        loop["epoch_loop.val_loop.batch_progress"] = nothing
        _reload_batches(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Drops a loader that was asked for earlier, as by `estimated_stepping_batches`."""
        self.has_fit_started = True
        if self._was_interrupted:
            # The interrupted step is served again from its start, so drop its partial gradients.
            pl_module.zero_grad()
            counts = {"global_step": trainer.global_step, "epoch": trainer.current_epoch}
            loop = trainer.fit_loop.state_dict()
            self.on_load_checkpoint(trainer, pl_module, counts | {"loops": {"fit_loop": loop}})
            trainer.fit_loop.load_state_dict(loop)
        if self.training is not None:
            _reload_batches(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Makes Lightning accumulate exactly the micro batches of this global batch."""
        step = self.training and self.training.step
        if not step or not step.is_new or not accumulates(trainer):
            return
        count = step.num_micro_batches
        if count != trainer.accumulate_grad_batches and (
            trainer.strategy.handles_gradient_accumulation
        ):
            raise UsageError(
                f"{type(trainer.strategy).__name__} accumulates by itself, so the global batch "
                "size cannot change",
                hint="remove the batch size schedule",
            )
        if batch_idx % count:
            count = _Accumulation(count)
            count.first_batch = batch_idx
        self.override(trainer, "accumulate_grad_batches", count)
        # This is the loggers' x axis, which Lightning derives from batch counters on a resume.
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        """Notes that the iterator in use is the trainer's own."""
        if self.training is not None:
            self.training.is_serving = True
            if self.training.step:
                self.training.step.is_done = self.training.loader.at_step_boundary

    def on_exception(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        """Notes that the fit may have stopped inside a step."""
        self._was_interrupted |= self.training is not None

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Restores the trainer's settings, so that it can be used with other data."""
        if self.training is not None:
            for name in list(self._overrides):
                setattr(trainer, name, self.setting(trainer, name))
                del self._overrides[name]
        self.training = None


def _reload_batches(trainer: pl.Trainer) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = float("-inf")


def _counts(num_finished: int, num_unfinished: int = 0) -> dict[str, int]:
    begun = num_finished + num_unfinished
    return {"ready": begun, "started": begun, "processed": num_finished, "completed": num_finished}
