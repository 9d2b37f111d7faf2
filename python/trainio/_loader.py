"""Micro batches for one data-parallel rank, resumable on any number of ranks."""

import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from trainio._extras import require
from trainio._native import loader as native
from trainio._native.datasets import Dataset as NativeDataset
from trainio._wrapping import (
    Loop,
    Turns,
    accelerate_place,
    is_called_by_trainer,
    refuse_prepared_caller,
    refuse_skipping_caller,
    refuse_worker,
    trainer_epoch,
)
from trainio.errors import UsageError

if TYPE_CHECKING:
    from trainio._datasets import Dataset
    from trainio._packed import PackedDataset

os.register_at_fork(
    before=native.before_fork,
    after_in_parent=native.after_fork_in_parent,
    after_in_child=native.after_fork_in_child,
)

# What torchrun, srun and mpirun tell each process before any process group exists.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


@dataclass(frozen=True, slots=True)
class StepCounts:
    """What one optimiser step holds, on all ranks together. Padding is not counted.

    Attributes:
        num_trained_tokens: The terms of the loss, after any shift of the labels.
        num_tokens: The tokens that the model reads.
        num_samples: The chats, pairs or labelled replies in its packs, or its windows or rows.
        num_pairs: The preference pairs among those.
    """

    num_trained_tokens: int
    num_tokens: int
    num_samples: int
    num_pairs: int


class Loader:
    """Serves a dataset of `build_datasets`, or a `PackedDataset`, in micro batches.

    A `for` loop continues from the current position to the end of the dataset, or of the epoch for
    packs. Over a validation or test split, or a validation file that `pack` wrote, every loop
    starts over and gives each sample once.

    It is also a torch `IterableDataset` of batches, for a `DataLoader` with `batch_size=None` and
    no workers.

    Args:
        dataset: What to serve.
        micro_batch_size: The samples in each batch.
        global_batch_size: The samples in one optimiser step, on all ranks together. The default
            is one micro batch on each rank.
        dp_rank: The rank in the data-parallel group.
        dp_size: The size of that group. Both default to Megatron's group if it is set up, to
            Accelerate's processes under plain data parallelism, and to 0 and 1 in a single process.
        rampup_batch_size: The first global batch size, its increment, and the samples to ramp over.
        step_batch_size_schedule: `TOKENS:GLOBAL_BATCH_SIZE` pairs, such as `"0:768 250B:1536"`.
        sampler: How a step is divided among the ranks; Megatron's `dataloader_type`.
        balance: Deals each step's packs to the ranks by their attention cost. The steps and the
            state stay the same. Every rank must be given the same value.
        evaluation: Whether every loop gives each sample once, filling the last step with padding
            samples, which have no loss. The default is true for validation and test splits, and
            for a validation file that `pack` wrote.
        shuffle: Whether packs are reshuffled each epoch. The default is true in training.
        seed: The seed for shuffling packs, or for the cyclic sampler.
        tensors: Gives torch tensors over the same memory, instead of NumPy arrays.
        num_workers: The threads that build batches ahead.
        prefetch: The most micro batches that are built ahead.
    """

    # Accelerate's `skip_first_batches` passes this on to a `DataLoader` that has no workers.
    prefetch_factor = None

    def __init__(
        self,
        dataset: "Dataset | PackedDataset",
        *,
        micro_batch_size: int,
        global_batch_size: int | None = None,
        dp_rank: int | None = None,
        dp_size: int | None = None,
        rampup_batch_size: Sequence[int] | None = None,
        step_batch_size_schedule: str | None = None,
        sampler: Literal["single", "cyclic", "batch"] = "single",
        balance: bool = False,
        evaluation: bool | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        tensors: bool = False,
        num_workers: int = 2,
        prefetch: int = 32,
    ) -> None:
        if not isinstance(getattr(dataset, "_native", None), NativeDataset):
            raise UsageError(
                "a Loader serves a dataset of `build_datasets` or a `PackedDataset`, "
                f"not a {type(dataset).__name__}"
            )
        self.dataset = self._given_dataset = dataset
        self.micro_batch_size = micro_batch_size
        self.sampler = sampler
        self.dp_rank, self.dp_size = _data_parallel_place(dp_rank, dp_size)
        self._options: dict[str, Any] = {
            "micro_batch_size": micro_batch_size,
            "global_batch_size": global_batch_size,
            "dp_rank": self.dp_rank,
            "dp_size": self.dp_size,
            "rampup_batch_size": rampup_batch_size,
            "step_batch_size_schedule": step_batch_size_schedule,
            "sampler": sampler,
            "balance": balance,
            "evaluation": evaluation,
            "shuffle": shuffle,
            "seed": seed,
            "num_workers": num_workers,
            "prefetch": prefetch,
        }
        self._loader = native.Loader(dataset._native, self._options)
        self._schedule = self._loader.schedule
        self._torch = None
        if tensors or getattr(dataset, "_return_tensors", None) == "pt":
            self._torch = require("torch", needed_by="`tensors=True`", install="trainio[torch]")
        # Whether the caller has chosen the position, which a trainer's counting must not change.
        self._is_placed = False
        self._has_epochs_set = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this first, as when a `DataLoader` is made. So a loader becomes an
        # `IterableDataset` in time, whether torch was imported before it or after.
        if iterable := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            iterable.register(Loader)
        return type(self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        refuse_worker(self)
        self._refuse_prepared_caller()
        if self._is_placed:
            refuse_skipping_caller()
        # A `DataLoader` between a `Trainer` and its loader does not pass the epoch on.
        if (epoch := trainer_epoch()) is not None:
            self.set_epoch(epoch)
        self._loader.begin_pass()
        if self._loader.is_pass_over:
            warnings.warn(
                f"the loader has served all {self.consumed_samples:,} samples that fill a step; "
                "build the dataset with a larger `num_samples` to go on",
                stacklevel=2,
            )
        return Loop(self._loader, self._wrap)

    def _refuse_prepared_caller(self) -> None:
        refuse_prepared_caller(is_sharded=self.dp_size > 1 and _world_size() > 1)

    @property
    def _wrap(self) -> Callable[[Any], Any] | None:
        return self._torch.from_numpy if self._torch else None

    def __len__(self) -> int:
        """The number of micro batches in a loop that starts now. It is the same on every rank."""
        # A stock `Trainer` takes this for the length of every epoch, wherever the loader stands.
        if is_called_by_trainer():
            return self._loader.len_of_first_pass()
        return self._loader.len_of_pass()

    @property
    def consumed_samples(self) -> int:
        """The samples in the global batches that were fully consumed."""
        return self._loader.cursor[0]

    @property
    def at_step_boundary(self) -> bool:
        """Whether the last micro batch ended a global batch, so that the optimiser should step."""
        return self._loader.cursor[1] == 0

    @property
    def global_batch_size(self) -> int:
        """The size of the step that the next micro batch belongs to."""
        return self._schedule.size_at(self.consumed_samples)

    @property
    def num_micro_batches(self) -> int:
        """This rank's micro batches in the step that the next one belongs to."""
        return self.global_batch_size // (self.micro_batch_size * self.dp_size)

    @property
    def last_samples(self) -> list[int | None]:
        """The number of each sample in the last micro batch. `None` is padding."""
        return self._loader.samples

    @property
    def step_counts(self) -> StepCounts:
        """The counts of the whole step, on all ranks, that the last micro batch belongs to.

        Before any batch, and after `seek` or `load_state_dict`, they are those of the next step.
        No other rank takes part. From the first use on, the coming steps are counted ahead.
        """
        return StepCounts(*self._loader.step_counts())

    @property
    def step_samples(self) -> list[int]:
        """The numbers of the samples in that step, in the order of the stream, without padding."""
        return self._loader.step_samples()

    def steps(self) -> Iterator[list[dict[str, Any]]]:
        """Loops by optimiser step: each item is this rank's micro batches of one global batch."""
        if not self.at_step_boundary and not self._loader.is_evaluation:
            self._loader.seek(self.consumed_samples)
        step = []
        for batch in self:
            step.append(batch)
            if self.at_step_boundary:
                yield step
                step = []

    def state_dict(self) -> dict[str, Any]:
        """The position as plain JSON values. It is the same on every rank."""
        return self._loader.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes from a saved position, even one saved with other ranks and batch sizes.

        A state of another stream of samples is refused, with the field that differs.
        """
        self._loader.restore(state)
        self._is_placed = self.consumed_samples > 0
        self._schedule = self._loader.schedule
        # The state may bring stages that the given dataset does not list.
        resumed = getattr(self._given_dataset, "resumed", None)
        if resumed and "dataset" in state:
            self.dataset = resumed(state["dataset"], state["consumed_samples"])

    def seek(self, consumed_samples: int) -> None:
        """Goes to the step that starts after `consumed_samples`, to skip or repeat samples."""
        self._loader.seek(consumed_samples)
        self._is_placed = self.consumed_samples > 0

    def set_epoch(self, epoch: int) -> None:
        """Goes forward to that epoch, for a trainer that counts epochs and saves no state.

        Such a trainer takes the length once, so from now on every loop is as long as the first.
        The samples and their order stay the same. After `load_state_dict` or `seek`, the loader
        stays where it is. A loop of your own does not need this.
        """
        if not hasattr(epoch, "__index__") or not 0 <= operator.index(epoch) < 2**64:
            raise UsageError(f"`epoch` is {epoch!r}, but must be a whole number from 0 on")
        self._refuse_prepared_caller()
        if is_called_by_trainer() and not self._loader.is_evaluation:
            self._prepare_for_trainer(epoch)
        self._loader.set_epoch(0 if self._is_placed else epoch)
        self._has_epochs_set = True

    def _prepare_for_trainer(self, epoch: int) -> None:
        """A stock `Trainer` counts steps of one size from sample 0, also on a used loader."""
        if self._options["rampup_batch_size"] or self._options["step_batch_size_schedule"]:
            raise UsageError(
                "a `Trainer` takes steps of one size, and this loader has a batch size schedule",
                hint="leave the schedule out, or loop over `loader.steps()` yourself",
            )
        epoch_size = self._loader.len_of_first_pass() * self.micro_batch_size * self.dp_size
        if not self._is_placed and self._loader.cursor > (epoch * epoch_size, 0):
            self._loader.seek(0)

    @property
    def batch_sampler(self) -> Any:
        """What Accelerate's `skip_first_batches` takes the batches from, with `collate_fn`."""
        return vars(self).get("batch_sampler", Turns(self))

    @batch_sampler.setter
    def batch_sampler(self, value: Any) -> None:
        vars(self)["batch_sampler"] = value

    def collate_fn(self, items: Sequence[Any]) -> dict[str, Any] | None:
        """Serves the next batch for a turn of `batch_sampler`, which has no items."""
        if len(items):
            raise UsageError(
                "a `Loader` makes its own batches", hint="join items with `dataset.collate_fn`"
            )
        return self._loader.next(self._wrap)

    def close(self) -> None:
        """Stops the threads and frees what they have built. The next batch starts them again."""
        self._loader.stop_threads()

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), tensors=self._torch is not None, **self._options)
        marks = {"is_placed": self._is_placed, "has_epochs_set": self._has_epochs_set}
        return make, (self.dataset,), self.state_dict() | marks

    def __setstate__(self, state: dict[str, Any]) -> None:
        is_placed, has_epochs_set = state.pop("is_placed", None), state.pop("has_epochs_set", False)
        self.load_state_dict(state)
        if is_placed is not None:
            self._is_placed = is_placed
        if has_epochs_set:
            self._loader.set_epoch(0)
            self._has_epochs_set = True

    def __repr__(self) -> str:
        return (
            f"<Loader: rank {self.dp_rank} of {self.dp_size}, "
            f"at sample {self._loader.cursor[0]:,} of {self.dataset!r}>"
        )


def megatron_place() -> tuple[int, int] | None:
    """The rank and size in Megatron's data-parallel group, if that is set up."""
    groups = sys.modules.get("megatron.core.parallel_state")
    if groups is None or not groups.is_initialized():
        return None
    return groups.get_data_parallel_rank(), groups.get_data_parallel_world_size()


def _data_parallel_place(dp_rank: int | None, dp_size: int | None) -> tuple[int, int]:
    if dp_rank is not None and dp_size is not None:
        return dp_rank, dp_size
    if dp_size == 1:
        return 0, 1
    if dp_rank is not None or dp_size is not None:
        raise UsageError("give both `dp_rank` and `dp_size`, or neither")
    if place := megatron_place():
        return place
    if (world_size := _world_size()) > 1:
        if place := accelerate_place(world_size):
            return place
        raise UsageError(
            f"`dp_rank` and `dp_size` are required: this is one of {world_size} processes, and "
            "Megatron's groups are not set up",
            hint="with plain data parallelism, give the global rank and the world size",
        )
    return 0, 1


def _world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    sizes = (os.environ.get(name, "") for name in _WORLD_SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)
