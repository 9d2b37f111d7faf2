"""What all data modules share: loaders, state, and the members that NeMo's strategy reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from inspect import signature
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import lightning.pytorch as pl
import torch

from trainio._loader import Loader
from trainio._native.loader import Schedule
from trainio._values import with_private_names
from trainio.errors import UsageError
from trainio.lightning._nemo import DataSampler
from trainio.lightning._trainer import (
    Coupling,
    accumulates,
    data_parallel_place,
    is_fitting,
    pulls_whole_steps,
)
from trainio.lightning._training import Training

if TYPE_CHECKING:
    from trainio._datasets import Dataset
    from trainio._packed import PackedDataset

Mode = Literal["train", "validation", "test"]
LIMITS: dict[Mode, str] = {
    "train": "limit_train_batches",
    "validation": "limit_val_batches",
    "test": "limit_test_batches",
}


class Batches:
    """What the `*_dataloader` methods return: micro batches of tensors."""

    def __init__(self, loader: Loader, mode: Mode, pin_memory: bool) -> None:
        self.loader = loader
        self.dataset = loader.dataset
        self.mode = mode
        self._pins = pin_memory and torch.cuda.is_available()

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(_pinned, self._batches()) if self._pins else self._batches()

    def _batches(self) -> Iterator[dict[str, Any]]:
        return iter(self.loader)


class _LooseBatches(Batches):
    """Batches outside a fit. Lightning asks for their state only if `fit` was given them."""

    def state_dict(self) -> NoReturn:
        raise UsageError(
            "a fit on these batches cannot keep its position or its global batch size",
            hint="call `trainer.fit(model, datamodule=module)`",
        )

    def load_state_dict(self, state: object) -> NoReturn:
        self.state_dict()


class _EpochBatches(Batches):
    """One epoch of a running fit. Its length includes the batches before a resume."""

    def __init__(self, training: Training, trainer: pl.Trainer, pin_memory: bool) -> None:
        self._end, self._length = training.plan_epoch(trainer)
        has_epochs = (trainer.max_epochs or 0) > 0
        if has_epochs and accumulates(trainer) and not Coupling.of(trainer).has_fit_started:
            # Learning rate schedules are sized from this, so a resume must not change it.
            self._length = training.mean_steps_per_epoch(trainer) * training.last_num_micro_batches
        super().__init__(training.loader, "train", pin_memory)
        self._training, self._trainer = training, trainer
        # With these, Lightning knows that the loader resumes, and does not warn.
        self.state_dict = training.state_dict
        self.load_state_dict = training.load_state_dict

    def __len__(self) -> int:
        return self._length

    def _batches(self) -> Iterator[dict[str, Any]]:
        return self._training.batches(self._trainer, self._end)


def _pinned(batch: dict[str, Any]) -> dict[str, Any]:
    return {key: v.pin_memory() if torch.is_tensor(v) else v for key, v in batch.items()}


class DataModule(pl.LightningDataModule):
    """The base of trainio's data modules. A subclass says which datasets there are."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module._arguments = (args, kwargs)
        return module

    def __init__(
        self,
        *,
        seq_length: int | None,
        micro_batch_size: int,
        global_batch_size: int,
        rampup_batch_size: Sequence[int] | None,
        step_batch_size_schedule: str | None,
        num_workers: int,
        pin_memory: bool,
    ) -> None:
        super().__init__()
        self.seq_length = seq_length
        self.micro_batch_size = micro_batch_size
        self.global_batch_size = global_batch_size
        self.rampup_batch_size = rampup_batch_size
        self.step_batch_size_schedule = step_batch_size_schedule
        self.num_workers = num_workers
        self.pin_memory = pin_memory
        self.data_sampler = DataSampler(self)
        self._training: Training | None = None
        self._trained_by: pl.Trainer | None = None
        self._evaluation: dict[Mode, Dataset | PackedDataset | None] = {}
        self._pending_state: Mapping[str, Any] | None = None
        self._schedule()

    def _open_training(self) -> Training:
        raise NotImplementedError

    def _open_evaluation(self, mode: Mode) -> Dataset | PackedDataset | None:
        raise NotImplementedError

    def _batch_sizes(self) -> dict[str, Any]:
        names = ("global_batch_size", "rampup_batch_size", "step_batch_size_schedule")
        return {name: getattr(self, name) for name in names}

    def _schedule(self) -> Schedule:
        return Schedule(self._batch_sizes(), self.seq_length)

    def _loader(self, dataset: Dataset | PackedDataset, **options: Any) -> Loader:
        return Loader(
            dataset,
            micro_batch_size=self.micro_batch_size,
            num_workers=self.num_workers,
            tensors=True,
            **data_parallel_place(self.trainer),
            **options,
        )

    def _limit(self, mode: Mode) -> int | float:
        if self.trainer is None:
            return 1.0
        limit: int | float = Coupling.of(self.trainer).setting(self.trainer, LIMITS[mode])
        return limit

    def setup(self, stage: str | None = "") -> None:
        """Opens the datasets that `stage` reads. No process waits for another."""
        self._evaluation.clear()
        if not stage or stage == "fit":
            self._restart_training()
        modes: dict[str | None, list[Mode]] = {
            "fit": ["validation"],
            "validate": ["validation"],
            "test": ["test"],
            "predict": [],
        }
        both: list[Mode] = ["validation", "test"]
        for mode in modes.get(stage, both):
            self._evaluation_dataset(mode)

    def _restart_training(self) -> Training:
        """Opens the training data anew, since the trainer or its run length may have changed."""
        # Iterating over the batches before a fit must not move the fit's start.
        is_new_fit = is_fitting(self.trainer) and self.trainer is not self._trained_by
        goes_on = self._training is not None and not is_new_fit
        state = self._pending_state or (self.state_dict() if goes_on else None)
        training = self._open_training()
        if state is not None and (self._pending_state or state["consumed_samples"]):
            training.load_state_dict(state)
        if self.trainer is not None and is_fitting(self.trainer):
            Coupling.of(self.trainer).attach(self.trainer, training)
            self._pending_state, self._trained_by = None, self.trainer
        self._training = training
        return training

    def _evaluation_dataset(self, mode: Mode) -> Dataset | PackedDataset | None:
        if mode not in self._evaluation:
            self._evaluation[mode] = self._open_evaluation(mode) if self._limit(mode) else None
        return self._evaluation[mode]

    def train_dataloader(self) -> Batches:
        """The training batches from the current position. Asking for them changes nothing."""
        training, trainer = self._training or self._restart_training(), self.trainer
        if trainer is None or not is_fitting(trainer):
            loader = training.look() if self._trained_by else training.loader
            return _LooseBatches(loader, "train", self.pin_memory)
        batches = _EpochBatches(training, trainer, self.pin_memory)
        if trainer.limit_train_batches != 1.0 or isinstance(trainer.limit_train_batches, int):
            # The length already includes the limit, rounded to whole steps.
            Coupling.of(trainer).override(trainer, "limit_train_batches", max(len(batches), 1))
        interval = Coupling.of(trainer).setting(trainer, "val_check_interval")
        if isinstance(interval, int) and trainer.check_val_every_n_epoch and trainer.current_epoch:
            # An epoch may be a step shorter than the first, and Lightning would refuse it.
            Coupling.of(trainer).override(
                trainer, "val_check_interval", min(interval, max(len(batches), 1))
            )
        return batches

    def val_dataloader(self) -> Batches | list[Batches]:
        """The validation batches, or an empty list if a fit has no validation data."""
        has_data = self._evaluation_dataset("validation") is not None
        is_wanted = self.trainer is not None and self.trainer.state.fn == "validate"
        return self._evaluation_batches("validation") if has_data or is_wanted else []

    def test_dataloader(self) -> Batches:
        """The test batches."""
        return self._evaluation_batches("test")

    def _evaluation_batches(self, mode: Mode) -> Batches:
        dataset, trainer = self._evaluation_dataset(mode), self.trainer
        if dataset is None:
            raise UsageError(
                f"there is no {mode} data",
                hint=f"give it a path or a share of `split`, and a `{LIMITS[mode]}` above 0",
            )
        # Pad to a whole global batch only if a step pulls whole global batches.
        in_steps = trainer is not None and (
            pulls_whole_steps(trainer) or Coupling.of(trainer).limits_count_steps
        )
        size = self.global_batch_size if in_steps else None
        loader = self._loader(dataset, global_batch_size=size, evaluation=True)
        return Batches(loader, mode, self.pin_memory)

    def teardown(self, stage: str) -> None:
        """Stops the threads that build batches ahead."""
        if self._training is not None:
            self._training.loader.close()

    def state_dict(self) -> dict[str, Any]:
        """The position after the last finished optimiser step, as plain JSON values."""
        if self._training is not None:
            return self._training.state_dict()
        return dict(self._pending_state or self._restart_training().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes from a saved position. A state of another stream of samples is refused."""
        trainer = self.trainer
        if trainer is not None and trainer.state.status == "running" and not is_fitting(trainer):
            return  # Evaluating a checkpoint has no use for its place in the training data.
        if self._training is not None:
            self._training.load_state_dict(state_dict)
        if not is_fitting(trainer):
            self._pending_state = state_dict

    def reconfigure_limit_batches(self) -> None:
        """Makes the trainer's batch limits and sanity steps count global batches.

        NeMo's strategy calls this. Calling it again changes nothing.
        """
        trainer = self.trainer
        if trainer is None:
            raise UsageError("`reconfigure_limit_batches` needs the data module's trainer")
        if not isinstance(self.data_sampler, DataSampler):
            raise UsageError(
                "the strategy has a `data_sampler` of its own, which would keep a second position",
                hint="remove it, and give the batch sizes to the data module",
            )
        coupling = Coupling.of(trainer)
        coupling.limits_count_steps = True
        per_step = self.data_sampler.last_num_microbatches
        num_sanity_steps = coupling.setting(trainer, "num_sanity_val_steps")
        coupling.override(trainer, "num_sanity_val_steps", num_sanity_steps * per_step)
        for mode, name in LIMITS.items():
            limit = self._limit(mode)
            if isinstance(limit, int):
                coupling.override(trainer, name, limit * per_step)
            elif num_batches := self._num_open_batches(mode):
                num_steps = max(int(num_batches // per_step * limit), 1)
                coupling.override(trainer, name, num_steps * per_step if limit else 0)

    def _num_open_batches(self, mode: Mode) -> int:
        if mode == "train":
            return self._training.num_micro_batches if self._training else 0
        is_open = self._evaluation.get(mode) is not None
        return len(self._evaluation_batches(mode)) if is_open else 0

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out open data, so that a copy, such as `ddp_spawn` makes, opens it again."""
        state = self.state_dict() if self._trained_by else self._pending_state
        closed: dict[str, Any] = {"_training": None, "_trained_by": None, "_evaluation": {}}
        attributes: dict[str, Any] = with_private_names(vars(self) | closed)
        return attributes | {"_pending_state": state}

    @cached_property
    def __io__(self) -> Any:
        """The constructor's arguments, which NeMo saves with each checkpoint."""
        try:
            import fiddle  # type: ignore[import-not-found, unused-ignore]
        except ImportError:
            raise AttributeError("`__io__` is there only where NeMo is installed") from None
        args, kwargs = self._arguments
        names = list(signature(type(self).__init__).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        return fiddle.Config(type(self), **{k: getattr(v, "__io__", v) for k, v in given.items()})
