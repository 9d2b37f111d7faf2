"""The batch size search, on made-up rates and on real steps."""

import gc
import os
import random
import weakref

import pytest

import trainio
from trainio.backend import BatchSizeEvaluator, LocalBackend

tune = LocalBackend().tune_batch_size


@pytest.fixture(autouse=True)
def quick_collections():
    """The search collects garbage after each size, which is slow with many modules loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


def evaluator(rate=float, memory=None, error=MemoryError, ran=None):
    class Evaluator(BatchSizeEvaluator):
        def evaluate(self, batch_size):
            if memory is not None and batch_size > memory:
                raise error
            (set() if ran is None else ran).add(batch_size)
            return rate(batch_size)

    return Evaluator


def test_the_search_bisects_where_training_would_run(backend):
    here, is_distributed = os.getpid(), backend.capabilities.distributed

    def rate(size):
        assert (os.getpid() != here) == is_distributed
        return size

    assert backend.tune_batch_size(evaluator(rate, memory=100), 10_000) == 95


def test_it_fails_if_one_does_not_fit(backend):
    with pytest.raises(trainio.UnsupportedError, match="even a batch of 1"):
        backend.tune_batch_size(evaluator(memory=0), 10_000)


@pytest.mark.parametrize("seed", range(10))
def test_noise_does_not_end_it_early(seed):
    noise = random.Random(seed)

    def rate(size):
        return (size if size <= 256 else 128) ** 0.3 * noise.uniform(0.96, 1.04)

    assert tune(evaluator(rate), 10**6) == 256


def test_a_dip_at_the_start_does_not_end_it():
    assert tune(evaluator(lambda size: 0.99 if size == 2 else size), 640) == 128


@pytest.mark.parametrize(
    ("limits", "memory", "expected"),
    [
        ({"max_trials": 4}, None, 8),
        ({"max_batch_size": 100}, None, 64),
        ({"dataset_len": 0}, None, 1),
        ({"dataset_len": 100}, None, 16),
        ({}, 1, 1),
        ({}, 13, 13),
    ],
)
def test_only_a_size_that_ran_is_returned(limits, memory, expected):
    ran = set()
    assert tune(evaluator(memory=memory, ran=ran), **{"dataset_len": 10**6} | limits) == expected
    assert max(ran) == expected


def test_real_allocation_failures_count_and_other_errors_do_not():
    import torch

    for allocate in (bytearray, torch.empty):
        rate = evaluator(lambda size, allocate=allocate: len(allocate(size << 57 * (size > 5))))
        assert tune(rate, 1000) == 5
    with pytest.raises(RuntimeError, match="shapes differ"):
        tune(evaluator(memory=4, error=RuntimeError("shapes differ")), 1000)


def test_probing_leaves_no_memory_or_state_behind():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(2), torch.nn.Dropout())
    optimizer, alive = torch.optim.Adam(model.parameters()), weakref.WeakSet()

    class Steps:
        def __init__(self):
            self.itself = self
            alive.add(self)

        def step(self, batch_size):
            # A failed size must have been freed before the next, or it would take its memory.
            assert len(alive) == 1
            batch = torch.randn(batch_size, 2, 4) + random.random()
            alive.add(batch)
            model(batch).square().mean().backward()
            optimizer.step()
            if batch_size > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")

    def state():
        return repr((model.state_dict(), torch.get_rng_state().tolist(), random.getstate()))

    before = state()
    assert tune(Steps, 1000, preserve=[model, optimizer]) in (1, 2)
    assert state() == before and not alive and not optimizer.state
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_backend_that_cannot_tune_says_so():
    class Fixed(LocalBackend):
        def supports_batch_size_tuning(self):
            return False

    with pytest.raises(trainio.UsageError, match="cannot tune"):
        Fixed().tune_batch_size(evaluator(), 100)
