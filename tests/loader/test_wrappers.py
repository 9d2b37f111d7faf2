"""A `Loader` in torch's and torchdata's data loaders, under Accelerate, and in a stock Trainer."""

import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import trainio
from support import oracle
from support.ranks import run_script
from support.runs import gpt, rows
from support.trainers import QUIET, tiny

torch, accelerate, transformers = map(oracle, ["torch", "accelerate", "transformers"])
DataLoader = torch.utils.data.DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|multi-threaded|worker processes)")

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def loader_of(packs, **options):
    options = {"micro_batch_size": 2, "global_batch_size": 4, "tensors": True} | options
    return trainio.Loader(trainio.PackedDataset(packs), **options)


def loops(loader, count):
    return [list(map(rows, loader)) for _ in range(count)]


def stateful(loader, **options):
    return oracle("torchdata.stateful_dataloader").StatefulDataLoader(loader, None, **options)


def test_torch_may_be_imported_after_the_loader_is_made(packs):
    script = f"""
import sys, trainio
loader = trainio.Loader(trainio.PackedDataset({packs!r}), micro_batch_size=2)
assert not isinstance(loader, dict) and loader.step_counts and "torch" not in sys.modules
from torch.utils.data import DataLoader
assert len(list(DataLoader(loader, batch_size=None))) == 11
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "options",
    [
        *WORKERS,
        pytest.param(
            {"num_workers": 2, "multiprocessing_context": "spawn"}, marks=pytest.mark.full("loader")
        ),
    ],
)
@pytest.mark.parametrize("evaluation", [False, True])
def test_a_data_loader_gives_the_loaders_own_loops(packs, options, evaluation):
    place = {"dp_rank": 1, "dp_size": 2, "evaluation": evaluation}
    loader = loader_of(packs, **place)
    wrapped, expected = DataLoader(loader, None, **options), loops(loader_of(packs, **place), 3)
    assert loops(wrapped, 3) == expected
    loader.seek(0)
    assert loops(wrapped, 1) == expected[:1]


@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("num_batches", [0, 4, 5, None])
def test_a_stateful_data_loader_resumes_and_goes_on_to_later_epochs(packs, options, num_batches):
    expected = loops(loader_of(packs), 4)
    first = stateful(loader_of(packs), **options)
    loops(first, 1)
    list(islice(first, num_batches))
    second = stateful(loader_of(packs), **options)
    second.load_state_dict(first.state_dict())
    # A step that was begun is served again.
    rest = (
        expected[2:] if num_batches is None else [expected[1][num_batches // 2 * 2 :], expected[2]]
    )
    assert loops(second, 2) == rest


@pytest.mark.parametrize("options", WORKERS[:2])
def test_a_stateful_data_loader_resumes_a_blend_on_other_ranks(web, books, options):
    dataset, sizes = gpt([1, web, 2, books], 24), {"micro_batch_size": 2, "global_batch_size": 4}
    first = stateful(trainio.Loader(dataset, **sizes), **options)
    list(islice(first, 4))
    second = stateful(trainio.Loader(dataset, dp_rank=1, dp_size=2, **sizes), **options)
    second.load_state_dict(first.state_dict())
    assert loops(second, 1) == [[rows(dataset.batch([at, at + 1])) for at in range(10, 24, 4)]]


def test_what_workers_cannot_get_right_is_refused(packs):
    loader = loader_of(packs)
    wrapped = DataLoader(loader, None, num_workers=1)
    next(iter(wrapped))
    for use in (loader.state_dict, lambda: loader.step_counts, lambda: iter(loader)):
        with pytest.raises(trainio.UsageError, match="position is with its copy"):
            use()
    with pytest.raises(trainio.UsageError, match="left early"):
        next(iter(wrapped))

    chained = torch.utils.data.ChainDataset([loader_of(packs)])
    with pytest.raises(trainio.UsageError, match="2 `DataLoader` workers would serve the same"):
        list(DataLoader(chained, None, num_workers=2))


def test_a_worker_refuses_a_state_that_brings_a_stage(web, books):
    staged = gpt(web, 24, stages=[{"start": 4, "paths": [web, books]}])
    first = stateful(trainio.Loader(staged, micro_batch_size=2), num_workers=1)
    list(islice(first, 3))
    later = gpt(web, 24, stages=[{"start": 6, "paths": [web, books]}])
    second = stateful(trainio.Loader(later, micro_batch_size=2), num_workers=1)
    second.load_state_dict(first.state_dict())
    with pytest.raises(trainio.UsageError, match="brings stages"):
        next(iter(second))


def test_a_loader_that_a_worker_makes_is_that_workers_own(packs):
    class Divided(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(loader_of(packs, dp_rank=torch.utils.data.get_worker_info().id, dp_size=2))

    assert loops(DataLoader(Divided(), None, num_workers=2), 1) == loops(loader_of(packs), 1)


@pytest.mark.parametrize("options", WORKERS)
def test_set_epoch_makes_equal_loops_of_the_same_stream(packs, options):
    stream = [batch for loop in loops(loader_of(packs), 6) for batch in loop]
    loader = loader_of(packs)
    wrapped = DataLoader(loader, None, **options)
    for epoch in (1, 2, 4):
        loader.set_epoch(epoch)
        assert loops(wrapped, 1) == [stream[12 * epoch :][:12]]
    loader.seek(8)
    loader.set_epoch(3)
    assert loops(wrapped, 1) == [stream[4:12]]


def test_skip_first_batches_moves_the_loader(packs):
    expected, loader = loops(loader_of(packs), 2), loader_of(packs)
    skipping = accelerate.skip_first_batches(loader, 3)
    assert len(skipping) == 9
    seen = [(rows(batch), loader.last_samples) for batch in skipping]
    assert [batch for batch, _ in seen] == expected[0][3:]
    assert all(batch == [(200 + at,) for at in samples] for batch, samples in seen)
    assert loops(loader, 1) == expected[1:]

    loader.load_state_dict(loader.state_dict())
    with pytest.raises(trainio.UsageError, match="at its saved position"):
        list(accelerate.skip_first_batches(loader, 3))


@pytest.mark.parametrize(("accumulation", "global_batch_size"), [(2, 4), (3, None)])
def test_a_stock_trainer_resumes_at_the_next_sample_in_any_epoch(
    packs, tmp_path, accumulation, global_batch_size
):
    def train(resume=None):
        seen = {}

        class Fed(transformers.Trainer):
            def get_train_dataloader(self):
                return loader_of(packs, global_batch_size=global_batch_size)

            def training_step(self, model, inputs, *args):
                seen.setdefault(self.state.global_step, []).append(rows(inputs))
                return super().training_step(model, inputs, *args)

        steps = {"save_steps": 1e9 if resume else 2, "gradient_accumulation_steps": accumulation}
        args = transformers.TrainingArguments(tmp_path, num_train_epochs=3, **steps, **QUIET)
        Fed(tiny(num_hidden_layers=1), args).train(resume and str(tmp_path / resume))
        return seen

    unbroken = train()
    stream = [batch for loop in loops(loader_of(packs), 4) for batch in loop]
    trained = [batch for step in unbroken.values() for batch in step]
    assert trained == stream[: len(trained)] and len(trained) >= 33
    per_epoch = len(unbroken) // 3
    for step in (2, 2 * per_epoch, 2 * per_epoch + 2):
        rest = {at: batches for at, batches in unbroken.items() if at >= step}
        assert train(f"checkpoint-{step}") == rest


def test_two_ranks_under_accelerate(tmp_path):
    run_script(Path(__file__).with_name("accelerate_ranks.py"), tmp_path)
