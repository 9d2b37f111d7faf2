"""What the stock training and evaluation loops iterate over in place of a `DataLoader`.

A feed is already one rank's, so Accelerate never prepares it. Its steps depend only on the
dataset, the seed and the global batch size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trainio._loader import Loader
from trainio._packed import PackedDataset
from trainio.errors import UnsupportedError, UsageError
from trainio.transformers._batches import (
    Batch,
    Served,
    as_rows,
    indexable,
    is_endless,
    is_masked,
    is_unpacked,
)

if TYPE_CHECKING:
    from trainio._loader import StepCounts


@dataclass(frozen=True)
class Step:
    """One global batch: the counts and the sample numbers of all ranks, without padding."""

    counts: "StepCounts"
    samples: Sequence[int]


class Feed:
    """One rank's micro batches. This base class gives each sample once, in order.

    Attributes:
        dataset: What is served, in the `hf` style.
        step: The global batch of the micro batch that was served last. In an evaluation it is one
            micro batch on each rank.
        last_samples: The sample numbers in that micro batch, without padding.
        in_rows: Whether the model must get each sequence in a row of its own, with an attention
            mask. Batches of the task `sft` come that way; those of other tasks stay one row.
        is_masked: Whether the labels are BERT's, which are not shifted.
        begin: Called before the first batch of each loop, when the model is ready to run.
        finish: Applied to each batch.
    """

    step: Step
    last_samples: list[int]
    begin: Callable[[], None]
    finish: Callable[[Batch], Batch]

    def __init__(self, dataset: Served, micro_batch_size: int, dp_rank: int, dp_size: int) -> None:
        self.dataset = dataset
        self.in_rows, self.is_masked = is_unpacked(dataset), is_masked(dataset)
        self.micro_batch_size, self.dp_rank, self.dp_size = micro_batch_size, dp_rank, dp_size

    def __len__(self) -> int:
        return -(-len(self.dataset) // (self.micro_batch_size * self.dp_size))

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        yield from self._served(self._loader(evaluation=True), len(self))

    def use_rows(self) -> None:
        """Gives each sample a row of its own, so that predictions can be told apart."""
        if not isinstance(self.dataset, PackedDataset) and self.dataset._native.is_flattened:
            raise UnsupportedError(
                "`compute_metrics` and `predict` need a row for each sample, but a dataset that "
                "keeps its documents apart joins its samples in one",
                hint="use `evaluate` and its loss, or build this split without those options",
            )
        self.in_rows = True

    @cached_property
    def _reader(self) -> Served:
        return indexable(self.dataset)

    def _loader(self, **options: Any) -> Loader:
        place: dict[str, Any] = {"dp_rank": self.dp_rank, "dp_size": self.dp_size}
        return Loader(self.dataset, micro_batch_size=self.micro_batch_size, **place, **options)

    def _served(self, loader: Loader, num_batches: int) -> Iterator[Batch]:
        with closing(loader):
            for batch in islice(loader, num_batches):
                self.step = Step(loader.step_counts, loader.step_samples)
                yield self._finished(batch, [at for at in loader.last_samples if at is not None])

    def _finished(self, batch: Batch, numbers: list[int]) -> Batch:
        self.last_samples = numbers
        if (
            self.in_rows
            and isinstance(packs := self._reader, PackedDataset)
            and packs.task == "sft"
        ):
            batch = as_rows(packs, numbers)
        arrays = {key: it for key, it in batch.items() if isinstance(it, np.ndarray)}
        return self.finish(batch | {key: torch.from_numpy(it) for key, it in arrays.items()})


class TrainingFeed(Feed):
    """Epochs that hold each sample once, as the stock trainer's do: the last step may be short.

    Attributes:
        epoch, offset: Where the next loop starts: the epoch, and the samples of it already trained.
        step_ends: The samples of the epoch before and after the step that was served last.
    """

    def __init__(
        self,
        dataset: Served,
        micro_batch_size: int,
        dp_rank: int,
        dp_size: int,
        *,
        num_micro_batches: int,
        seed: int | None,
        balance: bool,
        drop_last: bool,
    ) -> None:
        super().__init__(dataset, micro_batch_size, dp_rank, dp_size)
        self.num_micro_batches, self._balance = num_micro_batches, balance
        self.global_batch_size = micro_batch_size * dp_size * num_micro_batches
        self._drop_last = drop_last
        self._order: dict[str, Any] = {"evaluation": False}
        if not has_own_order(dataset):
            self._order |= {"shuffle": seed is not None, "seed": seed}
        # Other datasets end, so each of their epochs starts at sample 0.
        self._epoch_stride = len(dataset) if is_endless(dataset) else 0
        self.epoch = self.offset = 0
        self.step_ends = (0, 0)
        self._is_off_grid = False
        if not self.num_steps():
            raise UsageError(
                f"`dataloader_drop_last` would drop all {len(dataset):,} samples, "
                f"since a step takes {self.global_batch_size:,}",
                hint="turn it off, or lower the batch size",
            )

    def num_steps(self, offset: int = 0, batch_size: int | None = None) -> int:
        """The steps in an epoch after `offset` samples, at this or another global batch size."""
        num_full, rest = divmod(len(self.dataset) - offset, batch_size or self.global_batch_size)
        return num_full + bool(rest and not self._drop_last)

    @property
    def num_steps_done(self) -> int:
        """The steps of its epoch that the next loop leaves out."""
        return self.num_steps() - self.num_steps(self.offset)

    def __len__(self) -> int:
        # The stock loop expects a last step of one length, but a resume with another global batch
        # size gives one epoch another. It takes a step that is shorter than it expects.
        if self._drop_last or self._is_off_grid:
            return self.num_steps() * self.num_micro_batches
        return super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of `epoch`, unless the position is within it."""
        if epoch != self.epoch:
            self.epoch, self.offset = epoch, 0

    def __iter__(self) -> Iterator[Batch]:
        self.begin()
        size, first = self.global_batch_size, self.epoch * self._epoch_stride
        offset = self.offset
        num_full, rest = divmod(len(self.dataset) - offset, size)
        if num_full:
            loader = self._loader(global_batch_size=size, balance=self._balance, **self._order)
            loader.seek(first + offset)
            batches = self._served(loader, num_full * self.num_micro_batches)
            for number, batch in enumerate(batches):
                start = offset + number // self.num_micro_batches * size
                self.step_ends = start, start + size
                yield batch
        if rest and not self._drop_last:
            self.step_ends = len(self.dataset) - rest, len(self.dataset)
            yield from self._short_step(first + len(self.dataset) - rest, rest)

    def _short_step(self, start: int, size: int) -> Iterator[Batch]:
        """As few micro batches as hold `size` samples. A rank that gets none runs padding."""
        whole = self._undivided(size)
        whole.seek(start)
        self.step = Step(whole.step_counts, whole.step_samples)
        num_batches = -(-size // (self.micro_batch_size * self.dp_size)) * self.dp_size
        padding: Any = [-1] if isinstance(self.dataset, PackedDataset) else [None]
        for number in range(self.dp_rank, num_batches, self.dp_size):
            numbers = list(self.step.samples[number::num_batches])
            yield self._finished(self._reader.batch(numbers or padding), numbers)

    def _undivided(self, size: int = 1) -> Loader:
        return Loader(self.dataset, micro_batch_size=size, dp_size=1, num_workers=0, **self._order)

    def state(self, epoch: int, offset: int) -> dict[str, Any]:
        """The position after `offset` samples of `epoch`, as plain JSON values."""
        loader = self._undivided()
        loader.seek(epoch * self._epoch_stride + offset)
        return {"epoch": epoch, "loader": loader.state_dict()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Goes to a saved position. One in other data is refused."""
        loader = self._undivided()
        loader.load_state_dict(state["loader"])
        self.dataset, self.epoch = loader.dataset, state["epoch"]
        self.offset = loader.consumed_samples - self.epoch * self._epoch_stride
        if not self.num_steps(self.offset):
            self.set_epoch(self.epoch + 1)
        self._is_off_grid = self.offset % self.global_batch_size != 0


def has_own_order(dataset: Served) -> bool:
    """Whether the dataset shuffles itself, by the seed that it was built with."""
    if not isinstance(dataset, PackedDataset):
        return True
    return dataset._native.is_blend or dataset._native.options["max_num_samples"] is not None
