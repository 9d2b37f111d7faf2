"""Runs the batch size search: times steps, survives running out of memory, and restores state."""

import gc
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from functools import partial
from typing import Any

from trainio._native import backend as native
from trainio._values import logger
from trainio.backend import _ranks
from trainio.backend._frames import check_count

# Allocators other than torch's for CUDA raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_ALLOC_FAILED", "std::bad_alloc")


class BatchSizeEvaluator:
    """One step of the work whose batch size is tuned. A subclass writes `step`.

    Among several ranks a step must not communicate: one that runs out of memory would leave the
    others waiting.
    """

    def step(self, batch_size: int) -> None:
        """Does the work once, on a batch as costly as any real one."""
        raise NotImplementedError(f"{type(self).__name__} has no `step`")

    def reset(self) -> None:
        """Drops what a step leaves, such as gradients. Called before each, and after a failure."""

    def evaluate(self, batch_size: int, total_steps: int = 5) -> float:
        """Samples per second. Taking the median discounts the first step, which is always slow."""
        durations = []
        for _ in range(total_steps):
            self.reset()
            _wait_for_device()
            start = time.perf_counter()
            self.step(batch_size)
            _wait_for_device()
            durations.append(time.perf_counter() - start)
        median = statistics.median(durations)
        return batch_size / median if median else math.inf


class Steps(BatchSizeEvaluator):
    """Adapts any object with `step`, and optionally `reset`, to this evaluator's timing."""

    def __init__(self, evaluator: Any, **step_options: Any) -> None:
        self._evaluator, self._options = evaluator, step_options

    def step(self, batch_size: int) -> None:
        self._evaluator.step(batch_size, **self._options)

    def reset(self) -> None:
        getattr(self._evaluator, "reset", lambda: None)()


def tune(
    make_evaluator: Callable[[], Any],
    num_rows: int,
    max_batch_size: int | None = None,
    max_trials: int = 20,
    preserve: Sequence[Any] = (),
) -> int:
    """The best batch size. In a process group every rank must call this, and all get one answer."""
    limits = (
        check_count("dataset_len", num_rows, least=0),
        None if max_batch_size is None else check_count("max_batch_size", max_batch_size),
        check_count("max_trials", max_trials),
    )
    # Shards may differ in length, and ranks with different limits would try different sizes.
    rows, caps, trials = zip(*_ranks.gather(lambda: limits), strict=True)
    search = native.BatchSizeSearch(min(rows), min(filter(None, caps), default=None), min(trials))
    held: list[Any] = []
    with _leaving_no_trace(preserve):
        try:
            _ranks.gather(lambda: held.append(make_evaluator()))
            while (size := search.next_size()) is not None:
                rates = _ranks.gather(partial(_try_size, held, size))
                rate = None if None in rates else min(it for it in rates if it is not None)
                outcome = "out of memory" if rate is None else f"{rate:.1f} samples a second"
                logger.info("batch size %d: %s", size, outcome)
                search.record(size, rate)
        finally:
            held.clear()
    return search.best()


def _try_size(held: list[Any], size: int) -> float | None:
    evaluator = held[0] if hasattr(held[0], "evaluate") else Steps(held[0])
    rate = None
    try:
        rate = float(evaluator.evaluate(size))
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
    # Only here, past the handler, has the traceback let go of the step's tensors.
    Steps(evaluator).reset()
    _release_memory()
    return rate


def _is_out_of_memory(error: Exception) -> bool:
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(text in str(error) for text in _OUT_OF_MEMORY)


def _cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch is not None and torch.cuda.is_initialized() else None


def _wait_for_device() -> None:
    if cuda := _cuda():
        cuda.synchronize()


def _release_memory() -> None:
    gc.collect()
    if cuda := _cuda():
        cuda.empty_cache()


@contextmanager
def _leaving_no_trace(things: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(_release_memory)
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
            undo.enter_context(torch.random.fork_rng(devices))
        for thing in things:
            undo.callback(_restore, thing, _copy_to_host(thing.state_dict()))
        yield


def _copy_to_host(state: Any) -> Any:
    """Copies state to the CPU, since a device copy would use memory that the search measures."""
    if isinstance(state, dict):
        copied = copy(state)
        for key, value in state.items():
            copied[key] = _copy_to_host(value)
        return copied
    return state.detach().to("cpu", copy=True) if hasattr(state, "detach") else deepcopy(state)


def _restore(thing: Any, state: Any) -> None:
    thing.load_state_dict(state)
    getattr(thing, "zero_grad", lambda: None)()
