"""What a `Loader` needs inside torch's and Accelerate's data loaders. It imports neither."""

import sys
from collections.abc import Iterator
from multiprocessing.sharedctypes import RawArray
from typing import Any

from trainio._native import loader as native
from trainio.errors import UsageError


def worker_info() -> Any:
    """What torch knows about this process, if it is a worker of a `DataLoader`."""
    data = sys.modules.get("torch.utils.data")
    return None if data is None else data.get_worker_info()


def accelerate_place() -> tuple[int, int] | None:
    """The rank and size under an `Accelerator`, if each of its processes has data of its own."""
    module = sys.modules.get("accelerate.state")
    if module is None or not module.is_initialized():
        return None
    state = module.AcceleratorState()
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
        hint="give `accelerator.prepare` the `Loader` itself or nothing, not a `DataLoader` of it",
    )


def refuse_prepared_caller() -> None:
    """Refuses a call of a loader's method from a data loader that Accelerate has prepared.

    Nothing else tells an iterable that it is being sharded.
    """
    if sys._getframe(2).f_globals.get("__name__") == "accelerate.data_loader":
        raise sharded_twice()


class SharedPosition:
    """The position of a loader, in memory that it shares with its copy in a `DataLoader` worker.

    Each loop starts a worker from the main process's loader, which has not moved. This tells the
    worker where the last loop ended, and tells the main process that its own position is stale.
    """

    _UNKNOWN = -1

    def __init__(self) -> None:
        self._cells = RawArray("q", 3)

    @property
    def is_with_worker(self) -> bool:
        return bool(self._cells[0])

    @property
    def cursor(self) -> tuple[int, int] | None:
        """Where the next loop starts. It is None during a loop, and after one was left early."""
        _, consumed, micro_batch = self._cells
        return None if consumed == self._UNKNOWN else (consumed, micro_batch)

    def set(self, cursor: tuple[int, int] | None, *, is_with_worker: bool) -> None:
        self._cells[:] = [is_with_worker, *(cursor or (self._UNKNOWN, 0))]


class WorkerLoop(Iterator[dict[str, Any]]):
    """One loop in a `DataLoader` worker, which shares where it ends.

    To resume after a finished loop, a `StatefulDataLoader` starts workers and discards them. This
    iterator's state keeps those from beginning the next loop.
    """

    def __init__(
        self, batches: Iterator[dict[str, Any]], loader: native.Loader, shared: SharedPosition
    ) -> None:
        self._batches, self._loader, self._shared = batches, loader, shared
        self._num_left = loader.len_of_pass()

    def __next__(self) -> dict[str, Any]:
        if not self._num_left:
            raise StopIteration
        batch = next(self._batches)
        self._num_left -= 1
        self._shared.set(None if self._num_left else self._loader.cursor, is_with_worker=True)
        return batch

    def state_dict(self) -> dict[str, bool]:
        return {"is_done": not self._num_left}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._num_left = 0 if state["is_done"] else self._num_left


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
        for _ in range(len(self)):
            before = self._loader.cursor
            yield []
            if self._loader.cursor != before:
                has_served = True
            elif has_served:
                raise sharded_twice()
            elif self._owner._is_placed:
                raise UsageError(
                    "the loader is at its saved position, so skipping batches would lose them",
                    hint="leave out `skip_first_batches`; in a `Trainer`, set `ignore_data_skip`",
                )
            else:
                self._loader.skip(1)
