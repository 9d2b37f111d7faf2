"""The datasets and the loader of a `RUN.toml`."""

from functools import cached_property
from typing import Any

from trainio._datasets import Dataset
from trainio._loader import Loader, _world_size, megatron_place
from trainio._native import datasets, packed
from trainio._native import loader as native
from trainio._packed import PackedDataset
from trainio._values import StrPath, keywords, name_of
from trainio.errors import UsageError

_SPLITS = ("train", "validation", "test")


class RunFile:
    """Opens the file that `trainio plan` and `explain` read, so training matches their reports."""

    def __init__(self, path: StrPath) -> None:
        self.path = name_of(path)
        self._run = native.RunFile(self.path)

    @cached_property
    def datasets(self) -> tuple[Dataset | PackedDataset | None, ...]:
        """The training, validation and test datasets. A split without data is None."""
        return tuple(None if it is None else _wrapped(it) for it in self._run.open())

    def loader(self, split: str = "train", **overrides: Any) -> Loader:
        """The loader of `train`, `validation` or `test`. Keywords replace the file's."""
        dataset = dict(zip(_SPLITS, self.datasets, strict=True)).get(split)
        if dataset is None:
            raise UsageError(f"`{self.path}` has no data for the split `{split}`")
        options = keywords(self._run.loader_options(split == "train")) | overrides
        if "dp_rank" in options and "dp_size" not in overrides:
            self._check_size(options.get("dp_size") or 1)
        # One file serves all ranks, so it may give the size and leave the rank to be found.
        planned_size = None if "dp_rank" in options else options.pop("dp_size", None)
        loader = Loader(dataset, **options)
        if planned_size not in (None, loader.dp_size):
            raise UsageError(
                f"`dp_size` is {planned_size} for `{self.path}`, but the data-parallel group has "
                f"{loader.dp_size}",
                hint="give `dp_rank`, or change `dp_size`",
            )
        return loader

    def _check_size(self, dp_size: int) -> None:
        """Refuses a `dp_size` from a larger job, which would leave absent ranks' samples unread."""
        place, num_processes = megatron_place(), _world_size()
        if place[1] != dp_size if place else num_processes > 1 and num_processes % dp_size:
            found = f"the data-parallel group has {place[1]}" if place else None
            raise UsageError(
                f"`dp_size` is {dp_size} for `{self.path}`, but "
                f"{found or f'there are {num_processes} processes'}",
                hint="change `dp_size`",
            )


def _wrapped(opened: datasets.Pretraining | packed.PackedDataset) -> Dataset | PackedDataset:
    return (
        Dataset(opened) if isinstance(opened, datasets.Pretraining) else PackedDataset._of(opened)
    )
