"""What a `Loader` needs inside torch's and Accelerate's data loaders. It imports neither."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from trainio._native import loader as native
from trainio.errors import UsageError

# The modules that only pass calls on between a training loop and a loader.
_RELAYS = (
    "trainio._loader",
    "trainio._wrapping",
    "torch.utils.data.",
    "torchdata.",
    "accelerate.data_loader",
)
_PREPARED = ("DataLoaderShard", "DataLoaderDispatcher", "IterableDatasetShard")


def refuse_worker(loader: object) -> None:
    """Refuses a `DataLoader` worker's copy of a loader, unless code of the user's iterates it.

    A worker reads ahead, and nothing tells it or the loader how many of its batches were used.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or (worker := data.get_worker_info()) is None:
        return
    is_chain = type(worker.dataset) is data.ChainDataset
    if any(it is loader for it in (worker.dataset.datasets if is_chain else [worker.dataset])):
        raise UsageError(
            "a `Loader` cannot run in a `DataLoader` worker, where its position would be lost",
            hint="give the `DataLoader` `num_workers=0`; a `Loader` has threads of its own",
        )


def accelerate_place(world_size: int) -> tuple[int, int] | None:
    """The rank and size under an `Accelerator`, if each of its processes has data of its own."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    state = module.AcceleratorState()
    # Accelerate does not know every launcher: each task of `srun` takes itself for the only one.
    if state.num_processes != world_size:
        return None
    parallelism = getattr(state, "parallelism_config", None)
    # These two may split a model among processes by settings of their own.
    if state.distributed_type in ("DEEPSPEED", "MEGATRON_LM"):
        return None
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        return None
    return state.process_index, state.num_processes


def sharded_twice() -> UsageError:
    return UsageError(
        "Accelerate would deal this loader's batches to the ranks again, and read ahead of its "
        "position: a `Loader` already serves one rank",
        hint="give `accelerator.prepare` the `Loader` itself or nothing, not a `DataLoader` of it; "
        "for a `Trainer`, give the loader's dataset to `trainio.transformers.Trainer`",
    )


def skipped_twice() -> UsageError:
    return UsageError(
        "the loader is at its saved position, so skipping batches would lose them",
        hint="leave out `skip_first_batches`; in a `Trainer`, set `ignore_data_skip`",
    )


def _callers() -> Iterator[tuple[str, FrameType]]:
    """The module and frame of each call in progress, the latest first.

    Nothing else tells an iterable that Accelerate shards it, or which epoch a `Trainer` is in.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back


def refuse_prepared_caller(is_sharded: bool) -> None:
    """Refuses a call from a data loader that Accelerate has prepared.

    A dataset of the user's may stand between the two, unless the loader already `is_sharded`.
    """
    for module, frame in _callers():
        if module == "accelerate.data_loader":
            if type(frame.f_locals.get("self")).__name__ in _PREPARED:
                raise sharded_twice()
        elif not is_sharded and not module.startswith(_RELAYS):
            return


def refuse_skipping_caller() -> None:
    """Refuses a call from what `skip_first_batches` makes of a `DataLoader` of a loader."""
    for module, frame in _callers():
        if module == "accelerate.data_loader":
            if getattr(frame.f_locals.get("self"), "skip_batches", 0):
                raise skipped_twice()
        elif not module.startswith(_RELAYS):
            return


def is_called_by_trainer() -> bool:
    """Whether a stock `Trainer` is the caller, itself or through a `DataLoader`."""
    modules = (module for module, _ in _callers() if not module.startswith(_RELAYS))
    return next(modules, None) == "transformers.trainer"


def trainer_epoch() -> int | None:
    """The epoch of the stock `Trainer` that is the caller, if it is fetching batches to train."""
    for module, frame in _callers() if is_called_by_trainer() else ():
        if module == "transformers.trainer":
            if frame.f_code.co_name == "evaluation_loop":
                break
            if isinstance(epoch := frame.f_locals.get("epoch"), int):
                return epoch
    return None


class Loop(Iterator[dict[str, Any]]):
    """One loop over a loader. Unlike a generator, it still works after an error or Ctrl-C.

    A `StatefulDataLoader` saves its state. If that happens at the last batch, the resumed loop is
    empty, as it is for any dataset, and does not run on into the next epoch.
    """

    def __init__(self, loader: native.Loader, wrap: Callable[[Any], Any] | None) -> None:
        self._loader = loader
        self._batches: Iterator[dict[str, Any]] | None = iter(partial(loader.next, wrap), None)

    def __next__(self) -> dict[str, Any]:
        if self._batches is None:
            raise StopIteration
        return next(self._batches)

    def state_dict(self) -> dict[str, bool]:
        return {"is_over": self._batches is None or self._loader.is_pass_over}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        if state["is_over"]:
            self._batches = None


class Turns:
    """The batch sampler from which `skip_first_batches` builds a `DataLoader`.

    It names no samples. For each turn that is taken, `Loader.collate_fn` serves the next batch, so
    batches are still built ahead. A turn that is dropped moves the loader past a batch, unbuilt.
    """

    def __init__(self, loader: Any) -> None:
        self._owner = loader
        self._loader: native.Loader = loader._loader

    def set_epoch(self, epoch: int) -> None:
        self._owner.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._owner)

    def __iter__(self) -> Iterator[list[int]]:
        self._loader.begin_pass()
        has_served = False
        for _ in range(self._loader.len_of_pass()):
            before = self._loader.cursor
            yield []
            if self._loader.cursor != before:
                has_served = True
            elif has_served:
                raise sharded_twice()
            elif self._owner._is_placed:
                raise skipped_twice()
            else:
                self._loader.skip(1)
