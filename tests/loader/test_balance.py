"""`balance=True` changes who gets which pack of a step, and nothing else."""

import pickle

import numpy as np
import pytest

import trainio
from support import cli_report, corpora
from support.packs import mixed_packs
from support.runs import gpt, group, through_json
from support.web import WebServer

SIZES = {"micro_batch_size": 1, "global_batch_size": 16, "prefetch": 2}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balance")
    return mixed_packs(folder / "a.npy", 500, median=1500, pack_size=32768)[0]


def deal(loaders):
    """The samples of the next step, by rank and micro batch."""

    def step_of(loader):
        count = loader.num_micro_batches
        return [loader.last_samples for _ in zip(range(count), loader, strict=False)]

    return list(map(step_of, loaders))


def members(dealt):
    return sorted(np.ravel(dealt).tolist())


def costs_of(dataset, dealt):
    def cost(samples):
        batch = dataset.batch(samples)
        lengths = np.diff(batch.get("cu_seq_lens_q", batch.get("cu_seqlens"))).astype(float)
        return (lengths * (lengths + 6 * 4096)).sum()

    return np.array([[cost(samples) for samples in rank] for rank in dealt])


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_ranks_wait_less_for_the_same_steps(path, micro_batch_size):
    dataset, sizes = (
        trainio.PackedDataset(path, style="hf"),
        SIZES | {"micro_batch_size": micro_batch_size},
    )
    plain, balanced = (group(dataset, 4, balance=it, **sizes) for it in (False, True))
    by_step, by_micro_batch = np.zeros(2), np.zeros(2)
    for _ in range(8):
        deals = deal(plain), deal(balanced)
        assert np.shape(deals[0]) == np.shape(deals[1]) and members(deals[0]) == members(deals[1])
        assert balanced[3].state_dict() == plain[0].state_dict()
        for side, costs in enumerate(costs_of(dataset, dealt) for dealt in deals):
            by_step[side] += costs.sum(1).max() / costs.sum(1).mean() / 8
            by_micro_batch[side] += costs.max(0).sum() / costs.sum(1).mean() / 8
    assert by_step[1] < 1.03 and by_step[0] > 1.07
    assert by_micro_batch[1] < by_micro_batch[0] - 0.05


def test_batches_are_those_of_last_samples_with_any_threads(path):
    dataset, runs = trainio.PackedDataset(path, style="hf"), []
    for options in [{"num_workers": 0}, {"prefetch": 1}, {"prefetch": 100}]:
        loader = trainio.Loader(dataset, dp_rank=1, dp_size=4, balance=True, **SIZES | options)
        runs.append([])
        for batch in loader:
            assert np.array_equal(batch["labels"], dataset.batch(loader.last_samples)["labels"])
            runs[-1].append(loader.last_samples)
    assert runs[0] == runs[1] == runs[2]


def test_a_run_resumes_with_and_without_it_also_within_a_step(path):
    dataset = trainio.PackedDataset(path, style="hf")
    unbroken = group(dataset, 4, balance=True, **SIZES)
    steps = [deal(unbroken) for _ in range(3)]
    broken = group(dataset, 4, balance=True, **SIZES)
    deal(broken)
    next(iter(broken[0]))
    state = through_json(broken[0].state_dict())
    for dp_size, balance in [(4, True), (4, False), (2, True)]:
        loaders = group(dataset, dp_size, balance=balance, **SIZES)
        for loader in loaders:
            loader.load_state_dict(state)
        resumed = [deal(loaders) for _ in range(2)]
        assert list(map(members, resumed)) == list(map(members, steps[1:]))
        assert (resumed == steps[1:]) == ((dp_size, balance) == (4, True))
    broken[0].close()
    assert deal([pickle.loads(pickle.dumps(broken[0]))]) == steps[1][:1]
    assert (next(iter(broken[0])), broken[0].last_samples)[1] == steps[1][0][1]


@pytest.mark.parametrize(("dp_size", "micro_batch_size"), [(1, 4), (2, 2), (8, 1)])
def test_a_run_resumed_on_other_ranks_deals_as_an_unbroken_one(path, dp_size, micro_batch_size):
    dataset = trainio.PackedDataset(path, style="hf")
    sizes = SIZES | {"micro_batch_size": micro_batch_size, "balance": True}
    before = group(dataset, 4, balance=True, **SIZES)
    unbroken, resumed = group(dataset, dp_size, **sizes), group(dataset, dp_size, **sizes)
    assert members(deal(before)) == members(deal(unbroken))
    for loader in resumed:
        loader.load_state_dict(through_json(before[3].state_dict()))
    for _ in range(len(dataset) // 16 + 1):
        dealt = deal(resumed)
        assert dealt == deal(unbroken) and members(dealt) == members(deal(before))


def test_an_evaluation_keeps_a_real_pack_in_every_micro_batch(path):
    dataset, seen = trainio.PackedDataset(path, style="hf"), []
    assert len(dataset) % 16
    sizes = {"micro_batch_size": 2, "global_batch_size": 16}
    for loader in group(dataset, 4, balance=True, evaluation=True, **sizes):
        for _ in loader:
            assert loader.last_samples[0] is not None
            seen += [sample for sample in loader.last_samples if sample is not None]
    assert sorted(seen) == list(range(len(dataset)))


def test_windows_are_dealt_only_if_their_costs_differ(tmp_path):
    prefix = corpora.write_corpus(tmp_path / "a", corpora.numbered_documents(60, max_length=9000))
    same, differing = (
        gpt(prefix, seq_length=8192, inter_document_masking=it) for it in (False, True)
    )
    assert deal(group(same, 4, balance=True, **SIZES)) == deal(group(same, 4, **SIZES))
    totals = [
        costs_of(differing, deal(group(differing, 4, balance=it, **SIZES))).sum(1).max()
        for it in (True, False)
    ]
    assert totals[0] < totals[1]


def test_remote_packs_are_dealt_as_local_ones(tmp_path):
    path, _ = mixed_packs(tmp_path / "a.parquet", 200)
    with WebServer() as server:
        url = server.add("/a.parquet", path.read_bytes())
        local, remote = (
            group(trainio.PackedDataset(it), 2, balance=True, **SIZES) for it in (path, url)
        )
        assert [deal(remote) for _ in range(4)] == [deal(local) for _ in range(4)]
        for loader in remote:
            loader.close()


def test_explain_gives_the_ranks_of_a_balanced_run(path):
    run = path.with_name("run.toml")
    run.write_text(
        'kind = "packed"\npaths = "a.npy"\nbalance = true\n'
        "micro_batch_size = 1\nglobal_batch_size = 8\ndp_size = 2"
    )
    loaders = [trainio.RunFile(run).loader(dp_rank=rank) for rank in range(2)]
    plain = [trainio.RunFile(run).loader(dp_rank=rank, balance=False) for rank in range(2)]
    dealt = [deal(loaders) for _ in range(2)][1]
    assert dealt != [deal(plain) for _ in range(2)][1]
    samples = cli_report("explain", run, "--step", 1)["samples"]
    assert len(samples) == 8
    assert all(dealt[it["dp_rank"]][it["micro_batch"]] == [it["sample"]] for it in samples)
