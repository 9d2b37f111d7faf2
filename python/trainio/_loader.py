"""Micro batches for one data-parallel rank, resumable on any number of ranks."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from trainio._extras import require
from trainio._native import loader as native
from trainio._native.datasets import Dataset as NativeDataset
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

    Args:
        dataset: What to serve.
        micro_batch_size: The samples in each batch.
        global_batch_size: The samples in one optimiser step, on all ranks together. The default
            is one micro batch on each rank.
        dp_rank: The rank in the data-parallel group.
        dp_size: The size of that group. Both default to Megatron's group if it is set up, and to
            0 and 1 in a single process.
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

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._loader.begin_pass()
        if not len(self):
            warnings.warn(
                f"the loader has served all {self.consumed_samples:,} samples that fill a step; "
                "build the dataset with a larger `num_samples` to go on",
                stacklevel=2,
            )
        # Unlike a generator, this iterator still works after an error or Ctrl-C.
        wrap = self._torch.from_numpy if self._torch else None
        return iter(partial(self._loader.next, wrap), None)

    def __len__(self) -> int:
        """The number of micro batches in a loop that starts now. It is the same on every rank."""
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
            self.seek(self.consumed_samples)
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
        self._schedule = self._loader.schedule
        # The state may bring stages that the given dataset does not list.
        resumed = getattr(self._given_dataset, "resumed", None)
        if resumed and "dataset" in state:
            self.dataset = resumed(state["dataset"], state["consumed_samples"])

    def seek(self, consumed_samples: int) -> None:
        """Goes to the step that starts after `consumed_samples`, to skip or repeat samples."""
        self._loader.seek(consumed_samples)

    def close(self) -> None:
        """Stops the threads and frees what they have built. The next batch starts them again."""
        self._loader.stop_threads()

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), tensors=self._torch is not None, **self._options)
        return make, (self.dataset,), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return (
            f"<Loader: rank {self.dp_rank} of {self.dp_size}, "
            f"at sample {self.consumed_samples:,} of {self.dataset!r}>"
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
