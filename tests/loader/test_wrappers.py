"""A `Loader` in torch's and torchdata's data loaders, under Accelerate, and in a stock Trainer."""

import pickle
import subprocess
import sys
from contextlib import suppress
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


@pytest.mark.parametrize("evaluation", [False, True])
def test_a_data_loader_gives_the_loaders_own_loops(packs, evaluation):
    place = {"dp_rank": 1, "dp_size": 2, "evaluation": evaluation}
    loader = loader_of(packs, **place)
    wrapped, expected = DataLoader(loader, None), loops(loader_of(packs, **place), 3)
    assert loops(wrapped, 3) == expected
    loader.seek(0)
    assert loops(wrapped, 1) == expected[:1]


@pytest.mark.parametrize("num_batches", [0, 4, 5, 10, None])
def test_a_stateful_data_loader_resumes_and_goes_on_to_later_epochs(packs, num_batches):
    expected = loops(loader_of(packs), 4)
    assert len(expected[1]) == 10
    first = stateful(loader_of(packs))
    loops(first, 1)
    list(islice(first, num_batches))
    second = stateful(loader_of(packs))
    second.load_state_dict(first.state_dict())
    # A step that was begun is served again. After the last batch, the loop is empty.
    rest = (
        expected[2:] if num_batches is None else [expected[1][num_batches // 2 * 2 :], expected[2]]
    )
    assert loops(second, 2) == rest


def test_a_stateful_data_loader_resumes_a_blend_on_other_ranks(web, books):
    dataset, sizes = gpt([1, web, 2, books], 24), {"micro_batch_size": 2, "global_batch_size": 4}
    first = stateful(trainio.Loader(dataset, **sizes))
    list(islice(first, 4))
    second = stateful(trainio.Loader(dataset, dp_rank=1, dp_size=2, **sizes))
    second.load_state_dict(first.state_dict())
    assert loops(second, 1) == [[rows(dataset.batch([at, at + 1])) for at in range(10, 24, 4)]]


@pytest.mark.parametrize("evaluation", [False, True])
def test_workers_are_refused(packs, evaluation):
    loader = loader_of(packs, evaluation=evaluation)
    for wrapped in [
        DataLoader(loader, None, num_workers=1),
        DataLoader(torch.utils.data.ChainDataset([loader]), None, num_workers=2),
        stateful(loader, num_workers=2),
    ]:
        with pytest.raises(trainio.UsageError, match="`num_workers=0`"):
            next(iter(wrapped))


@pytest.mark.full("loader")
def test_spawned_workers_are_refused(packs):
    wrapped = DataLoader(loader_of(packs), None, num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(trainio.UsageError, match="`num_workers=0`"):
        next(iter(wrapped))


def test_a_dataset_of_your_own_may_give_each_worker_a_loader(packs):
    loaders = [loader_of(packs, dp_rank=rank, dp_size=2) for rank in range(2)]

    class Divided(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(loaders[torch.utils.data.get_worker_info().id])

    assert loops(DataLoader(Divided(), None, num_workers=2), 1) == loops(loader_of(packs), 1)


def test_set_epoch_makes_equal_loops_of_the_same_stream(packs):
    stream = [batch for loop in loops(loader_of(packs), 6) for batch in loop]
    loader = loader_of(packs)
    for epoch in (1, 2, 4):
        loader.set_epoch(epoch)
        assert loops(loader, 1) == [stream[12 * epoch :][:12]]
    loader.seek(8)
    loader.set_epoch(3)
    assert loops(loader, 1) == [stream[4:12]]


@pytest.mark.parametrize(("start", "ramp"), [(4, None), (0, [2, 2, 12])])
def test_set_epoch_ends_no_loop_inside_a_step(packs, start, ramp):
    options = {"global_batch_size": 8, "rampup_batch_size": ramp}
    plain, counted = loader_of(packs, **options), loader_of(packs, **options)
    plain.seek(start)
    counted.seek(start)
    expected = [list(map(rows, step)) for _ in range(8) for step in plain.steps()]
    epochs = []
    for epoch in range(6):
        counted.set_epoch(epoch)
        epochs.append([list(map(rows, step)) for step in counted.steps()])
    steps = [step for epoch in epochs for step in epoch]
    assert min(map(len, epochs)) >= 2 and steps == expected[: len(steps)]
    if not start:
        late = loader_of(packs, **options)
        late.set_epoch(4)
        assert late.at_step_boundary
        assert [list(map(rows, step)) for step in late.steps()] == epochs[4]


@pytest.mark.parametrize(("start", "expected"), [(0, 72), (28, 28)])
def test_set_epoch_does_the_same_after_pickling(packs, start, expected):
    loader = loader_of(packs)
    loader.seek(start)
    loader.set_epoch(1)
    for each in (pickle.loads(pickle.dumps(loader)), loader):
        each.set_epoch(3)
        assert each.consumed_samples == expected


@pytest.mark.parametrize("epoch", [-1, 1.5, None, 2**64])
def test_a_wrong_epoch_is_named(packs, epoch):
    with pytest.raises(trainio.UsageError, match="`epoch` is"):
        loader_of(packs).set_epoch(epoch)


def test_batch_sampler_can_be_assigned(packs):
    loader = loader_of(packs)
    loader.batch_sampler = None
    assert loader.batch_sampler is None


def test_an_accelerator_that_sees_one_of_two_tasks_gives_no_rank(packs, monkeypatch):
    accelerate.Accelerator(cpu=True)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(trainio.UsageError, match="one of 2 processes"):
        loader_of(packs)


def test_skip_first_batches_moves_the_loader(packs):
    expected, loader = loops(loader_of(packs), 2), loader_of(packs)
    skipping = accelerate.skip_first_batches(loader, 3)
    assert len(skipping) == 9
    seen = [(rows(batch), loader.last_samples) for batch in skipping]
    assert [batch for batch, _ in seen] == expected[0][3:]
    assert all(batch == [(200 + at,) for at in samples] for batch, samples in seen)
    assert loops(loader, 1) == expected[1:]

    loader.load_state_dict(loader.state_dict())
    for placed in (loader, DataLoader(loader, None)):
        with pytest.raises(trainio.UsageError, match="at its saved position"):
            list(accelerate.skip_first_batches(placed, 3))


def train(loader, folder, *, resume=None, stop=None, accumulation=2):
    """The batches of each step of a stock Trainer that is fed by `loader`."""
    seen = {}

    class Fed(transformers.Trainer):
        def get_train_dataloader(self):
            return loader

        def training_step(self, model, inputs, *args):
            if self.state.global_step == stop:
                raise InterruptedError
            seen.setdefault(self.state.global_step, []).append(rows(inputs))
            return torch.tensor(0.0)

    steps = {"save_steps": 1e9 if resume else 2, "gradient_accumulation_steps": accumulation}
    args = transformers.TrainingArguments(folder, num_train_epochs=3, **steps, **QUIET)
    with suppress(InterruptedError):
        Fed(tiny(num_hidden_layers=1), args).train(resume and str(folder / f"checkpoint-{resume}"))
    return seen


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("accumulation", "global_batch_size"), [(2, 4), (3, None)])
def test_a_stock_trainer_resumes_at_the_next_sample_in_any_epoch(
    packs, tmp_path, accumulation, global_batch_size, is_wrapped
):
    def fresh():
        loader = loader_of(packs, global_batch_size=global_batch_size)
        return DataLoader(loader, None) if is_wrapped else loader

    unbroken = train(fresh(), tmp_path, accumulation=accumulation)
    stream = [batch for loop in loops(loader_of(packs), 4) for batch in loop]
    trained = [batch for step in unbroken.values() for batch in step]
    assert trained == stream[: len(trained)] and len(trained) >= 33
    per_epoch = len(unbroken) // 3
    for step in (2, 2 * per_epoch, 2 * per_epoch + 2):
        rest = {at: batches for at, batches in unbroken.items() if at >= step}
        assert train(fresh(), tmp_path, resume=step, accumulation=accumulation) == rest
        # The same object, interrupted after it had run further.
        used = fresh()
        train(used, tmp_path, resume=2, stop=step + 1, accumulation=accumulation)
        assert train(used, tmp_path, resume=step, accumulation=accumulation) == rest


def test_a_stock_trainer_refuses_a_schedule_and_a_loader_as_its_dataset(packs, tmp_path):
    with pytest.raises(trainio.UsageError, match="steps of one size"):
        train(loader_of(packs, rampup_batch_size=[2, 2, 8]), tmp_path)
    args = transformers.TrainingArguments(tmp_path, max_steps=1, **QUIET)
    with pytest.raises(trainio.UsageError, match=r"trainio\.transformers\.Trainer"):
        transformers.Trainer(tiny(), args, train_dataset=loader_of(packs)).train()


def test_two_ranks_under_accelerate(tmp_path):
    run_script(Path(__file__).with_name("accelerate_ranks.py"), tmp_path)
