import gc
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import oracle
from support.ranks import run_script
from support.runs import gpt, group, rows


def test_batches_are_the_datasets_samples_in_order(web):
    dataset = gpt(web, 70)
    loader = trainio.Loader(dataset, micro_batch_size=4, global_batch_size=16, dp_rank=1, dp_size=2)
    assert len(loader) == 8
    firsts = []
    for batch in loader:
        expected = dataset.batch(loader.last_samples)
        assert batch.keys() == expected.keys()
        assert all(np.array_equal(batch[key], expected[key]) for key in batch)
        firsts.append((loader.last_samples[0], loader.at_step_boundary, len(loader)))
    assert firsts == [(4 + 8 * at, at % 2 == 1, 7 - at) for at in range(8)]


def test_a_finished_loader_says_so(web):
    loader = trainio.Loader(gpt(web, 10), micro_batch_size=4)
    assert len(list(loader)) == 2
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="served all 8 samples.*larger `num_samples`"):
        assert list(loader) == []


def test_tensors_share_the_memory_that_rust_filled(web):
    torch = oracle("torch")
    dataset = gpt(web)
    array = next(iter(trainio.Loader(dataset, micro_batch_size=2)))["tokens"]
    assert (
        not array.flags.owndata and not isinstance(array.base, np.ndarray) and array.flags.writeable
    )
    tensor = next(iter(trainio.Loader(dataset, micro_batch_size=2, tensors=True)))["tokens"]
    gc.collect()
    assert torch.equal(tensor, torch.from_numpy(array))
    assert not tensor.untyped_storage().resizable(), "torch does not own it"


@pytest.mark.parametrize("order", ["stable", "megatron"])
@pytest.mark.parametrize("dp_size", [1, 3, 7])
def test_validation_gives_each_sample_once_in_equal_steps(web, books, order, dp_size):
    _, valid, _ = trainio.build_datasets(
        "gpt", [9, web, 1, books], seq_length=8, order=order, num_samples=8, full_validation=True
    )
    seen, lengths = [], set()
    for loader in group(valid, dp_size, micro_batch_size=4):
        next(iter(loader))
        num_batches = 0
        for batch in loader:
            num_batches += 1
            assert batch["loss_mask"].any(), "a mean over this batch would be NaN"
            for sample, mask in zip(loader.last_samples, batch["loss_mask"], strict=True):
                assert mask.any() == (sample is not None)
                seen += [] if sample is None else [sample]
        lengths |= {num_batches, len(loader)}
    assert sorted(seen) == list(range(len(valid)))
    assert lengths == {-(-len(valid) // (4 * dp_size))}


def test_packs_are_reshuffled_each_epoch_and_none_is_dropped(packs):
    loader = trainio.Loader(trainio.PackedDataset(packs), micro_batch_size=2, global_batch_size=4)
    passes = [[id - 200 for batch in loader for (id,) in rows(batch)] for _ in range(2)]
    assert [len(ids) for ids in passes] == [24, 20]
    stream = passes[0] + passes[1]
    assert sorted(stream[:22]) == sorted(stream[22:]) == list(range(22))
    assert len({tuple(stream[:22]), tuple(stream[22:]), tuple(range(22))}) == 3


def test_packs_in_evaluation_end_in_fillers_without_labels(packs):
    loader = trainio.Loader(trainio.PackedDataset(packs), micro_batch_size=4, evaluation=True)
    assert sum((batch["labels"] != -100).sum() for batch in loader) == 22 * 3
    assert loader.last_samples == [20, 21, None, None]


def test_packs_with_epochs_of_their_own_are_not_shuffled_again(packs):
    dataset = trainio.PackedDataset(packs, max_num_samples=30, seed=5)
    served = [row for batch in trainio.Loader(dataset, micro_batch_size=3) for row in rows(batch)]
    assert served == rows(dataset.batch(range(30)))
    other = trainio.Loader(trainio.PackedDataset(packs, max_num_samples=30), micro_batch_size=3)
    with pytest.raises(trainio.DataError, match="`seed` was 5 when saved, and is 1234"):
        other.load_state_dict(trainio.Loader(dataset, micro_batch_size=3).state_dict())


@pytest.mark.parametrize("dp_size", [2, 3, 5])
def test_cyclic_ranks_take_equal_steps(web, dp_size):
    """Megatron-LM pull 7299."""
    loaders = group(gpt(web, 47), dp_size, micro_batch_size=2, sampler="cyclic")
    assert {len(list(loader)) for loader in loaders} == {47 // (2 * dp_size)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 6}, "`global_batch_size` 6 is not divisible by .* 4 x `dp_size` 1"),
        ({"micro_batch_size": 0}, "`micro_batch_size` gives 0"),
        ({"micro_batch_size": -1}, "`micro_batch_size` is wrong.*-1"),
        ({"global_batch_size": 400}, "has 100 samples, too few for one batch of 400"),
        ({"dp_rank": 2, "dp_size": 2}, "`dp_rank` is 2, but must be below `dp_size` 2"),
        ({"dp_size": 2}, "both `dp_rank` and `dp_size`"),
        ({"global_batch_size": 16, "rampup_batch_size": [4, 8, 9]}, "never lands on"),
        ({"global_batch_size": 16, "rampup_batch_size": [4, 6, 40]}, "size 10, due at sample 20,"),
        ({"rampup_batch_size": [4, 4, 9]}, "needs a `global_batch_size`"),
        ({"global_batch_size": 4, "step_batch_size_schedule": "0:4 1K:8"}, "ends on 8"),
        ({"seed": 1}, "shuffles itself"),
        ({"sampler": "random"}, "random"),
        ({"sampler": "cyclic", "evaluation": True}, "cannot shuffle"),
    ],
)
def test_wrong_options_fail_before_the_first_batch(web, options, message):
    with pytest.raises(ValueError, match=message):
        iter(trainio.Loader(gpt(web, 100), **{"micro_batch_size": 4} | options))


def test_the_place_is_not_guessed_among_several_processes(web, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    for name in ("torch.distributed", "megatron.core.parallel_state"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(trainio.UsageError, match="required: this is one of 4 processes"):
        trainio.Loader(gpt(web), micro_batch_size=1)


def test_a_pickled_loader_goes_on_from_its_step(web):
    loader = trainio.Loader(gpt(web), micro_batch_size=2, global_batch_size=4)
    next(loader.steps())
    copy = pickle.loads(pickle.dumps(loader))
    assert rows(next(iter(copy))) == rows(next(iter(loader)))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
def test_threads_survive_fork_collection_signals_and_exit(web):
    assert run_script(Path(__file__).with_name("stress_threads.py"), web) == "done\n"


def test_heavy_packages_are_loaded_only_on_request_and_named_if_missing():
    script = """
import sys, trainio, trainio.megatron
trainio.Loader, trainio.RunFile
assert not {"torch", "lightning", "megatron"} & set(sys.modules)
sys.modules["lightning"] = None
try:
    import trainio.lightning
except ModuleNotFoundError as error:
    print(error)
"""
    assert "pip install 'trainio[lightning]'" in run_script("-c", script)
