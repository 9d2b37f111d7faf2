"""Saving and restoring a run in one process."""

import contextlib
import json
import random
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import cli, oracle
from support.checkpoints import Net, flip_a_byte, frozen, nn, torch
from support.ranks import run_script
from support.runs import numbered_corpus
from trainio import checkpoint


def train(corpus, folder, num_steps, seed):
    model = Net(seed)
    random.seed(seed)
    np.random.seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 8], 0.5)
    dataset = trainio.build_datasets("gpt", corpus, seq_length=8, split="1", num_samples=200)[0]
    loader = trainio.Loader(dataset, micro_batch_size=2, tensors=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    with checkpoint.Run(folder, keep_last=2) as run:
        steps = range((run.restore(state) or 0) + 1, num_steps + 1)
        for step, batch in zip(steps, loader, strict=False):
            (model(batch["tokens"].flatten() % 7) * random.random() * np.random.rand()).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.save(step, state)
    return frozen({name: thing.state_dict() for name, thing in state.items()})


def test_training_that_is_stopped_and_restored_ends_bit_for_bit_the_same(tmp_path):
    corpus = numbered_corpus(tmp_path)
    train(corpus, tmp_path / "broken", 2, seed=0)
    train(corpus, tmp_path / "broken", 5, seed=1)
    unbroken = train(corpus, tmp_path / "unbroken", 12, seed=0)
    assert train(corpus, tmp_path / "broken", 12, seed=2) == unbroken
    assert train(corpus, tmp_path / "other", 12, seed=2) != unbroken


def test_changing_the_state_right_after_save_changes_nothing_saved(tmp_path):
    weights, history, run = torch.zeros(2**23), [0], checkpoint.Run(tmp_path)
    for step in range(3):
        run.save(step, {"weights": weights, "extra": {"history": history}})
        weights += 1
        history.append(step + 1)
    run.wait()
    for step in (0, 2, 1):
        assert run.restore({"weights": weights, "extra": (extra := {})}, step) == step
        assert weights.unique().tolist() == [step] and extra == {"history": [*range(step + 1)]}


def test_plain_values_and_generators_come_back_as_they_were(tmp_path):
    values = {
        "tuple": (1, torch.ones(2), (torch.zeros(0),)),
        "numpy": [np.arange(3, dtype="u4"), np.float32(0.1), np.float64(0.2), np.bool_(True)],
        "odd": {1: {}, (1, 2): [], "big": -(2**100), "set": {"a"}, "type": torch.int8, "b": b"\0"},
    }
    generators = {"torch": torch.Generator().manual_seed(3), "numpy": np.random.default_rng(3)}

    def draw():
        return torch.rand(1, generator=generators["torch"]).item(), generators["numpy"].random()

    with checkpoint.Run(tmp_path) as run:
        run.save(0, {"values": values, "epoch": 4, **generators})
    expected, found = draw(), {"stale": 1}
    assert run.restore({"values": found, **generators}) == 0
    assert frozen(found) == frozen(values) and draw() == expected
    assert checkpoint.open(tmp_path).tree()["epoch"] == 4


def test_torch_reads_a_step(tmp_path, dcp):
    with checkpoint.Run(tmp_path) as run:
        run.save(3, {"model": Net(1)})
    state = {"model": Net(2).state_dict()}
    dcp.load(state, checkpoint_id=run.path(3))
    assert frozen(state["model"]) == frozen(Net(1).state_dict())
    whole = oracle("torch.distributed.checkpoint.format_utils").dcp_to_torch_save
    whole(run.path(3), tmp_path / "a.pt")
    assert frozen(torch.load(tmp_path / "a.pt")["model"]) == frozen(state["model"])
    assert checkpoint.load_into(Net(), tmp_path, select="model").missing == []


def saved_steps(folder, steps, **options):
    with checkpoint.Run(folder, rng=False, **options) as run:
        run.restore({})
        for step in steps:
            run.save(step, {"w": torch.full([500], step)}, metrics={"loss": abs(step - 3)})
    return run


DAMAGE = {
    "a changed byte": lambda step: flip_a_byte(step / "__0_0.distcp"),
    "a changed index": lambda step: flip_a_byte(step / ".metadata"),
    "a cut file": lambda step: (step / "__0_0.distcp").write_bytes(b"PK"),
    "a missing file": lambda step: (step / "__0_0.distcp").unlink(),
    "a half-copied folder": lambda step: (step / "trainio.json").unlink(),
    "a cut manifest": lambda step: (step / "trainio.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_steps_are_passed_over_and_named(tmp_path, damage, caplog):
    run, state = saved_steps(tmp_path, [0, 1, 2]), {"w": torch.full([500], -1)}
    for step in (1, 2):
        DAMAGE[damage](run.path(step))
    with pytest.raises(trainio.DataError, match="step-000000002"):
        run.restore(state, 2)
    assert state["w"][0] == -1 and cli("verify", tmp_path).returncode == 1
    assert run.restore(state) == 0 and state["w"].unique().tolist() == [0]
    assert list(run.passed_over) == [2, 1] and "passed over step 1" in caplog.text
    DAMAGE[damage](run.path(0))
    with pytest.raises(trainio.DataError, match="no whole step"):
        run.restore(state)


def test_an_empty_run_a_missing_step_and_a_later_version(tmp_path):
    assert checkpoint.Run(tmp_path / "none").restore({}) is None
    run = saved_steps(tmp_path, [4, 5])
    with pytest.raises(trainio.NotFoundError, match=r"no step 0; it has \[4, 5\]"):
        run.restore({}, 0)
    with pytest.raises(trainio.DataError, match="no `model`; it has w"):
        run.restore({"model": Net()})
    manifest = run.path(5) / "trainio.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(trainio.UnsupportedError, match="upgrade trainio"):
        run.restore({})


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [0, 3, 6, 7]),
        ({"keep_best": 2, "metric": "loss"}, [3, 4, 7]),
        ({"keep_best": 1, "metric": "loss", "mode": "max", "keep_last": 2}, [6, 7]),
    ],
)
def test_retention_also_across_restarts(tmp_path, options, kept):
    saved_steps(tmp_path, range(5), **options)
    run = saved_steps(tmp_path, range(5, 8), **options)
    assert run.steps == kept and len(list(tmp_path.iterdir())) == len(kept)
    assert (
        run.best_step == {"min": 3, "max": 7}[options.get("mode", "min")] or "metric" not in options
    )


def test_a_nan_is_never_the_best(tmp_path):
    with checkpoint.Run(tmp_path, keep_best=1, metric="loss") as run:
        for step, loss in enumerate([float("nan"), torch.tensor(2.0), float("nan"), 3]):
            run.save(step, {}, metrics={"loss": loss})
    assert (run.steps, run.best_step) == ([1, 3], 1)


def test_saving_after_a_rollback_sets_the_later_steps_aside(tmp_path):
    run = saved_steps(tmp_path, [10, 20, 30], keep_last=3)
    run.restore({}, 10)
    for value in (1, 2):
        run.save(20, {"w": torch.full([1], value)})
    assert run.restore({"w": (found := torch.zeros(1, dtype=int))}) == 20 and found == 2
    assert run.steps == [10, 20]
    aside = sorted((tmp_path / "superseded").iterdir())
    assert [checkpoint.open(it)["w"].numpy()[0] for it in aside] == [20, 30]


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_background_error_surfaces_at_the_next_call_and_costs_no_step(tmp_path):
    run = saved_steps(tmp_path, [1], keep_last=1)
    with full_disk():
        run.save(2, {"w": torch.ones(10**7)})
        with pytest.raises(trainio.StorageError, match="distcp"):
            run.save(3, {"w": torch.ones(1)})
    assert [entry.name for entry in tmp_path.iterdir()] == ["step-000000001"]
    run.save(4, {"w": torch.ones(1)})
    assert run.restore({}) == 4


class WithShards(nn.Linear):
    def sharded_state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"model": nn.Sequential(WithShards(1, 1))}, r"`WithShards`.*sharded_state_dict"),
        ({"config": {"path": Path()}}, r"`config\.path` is a `pathlib"),
        ({"model": nn.Linear(1, 1, device="meta")}, r"`model\.weight` is on the meta device"),
        ({"a": {"b": 1}, "a.b": 2}, r"both be named `a\.b`"),
    ],
)
def test_what_could_not_be_restored_is_refused_at_once(tmp_path, state, cause):
    with pytest.raises(trainio.TrainioError, match=cause):
        checkpoint.Run(tmp_path).save(0, state)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("num_kills", [12, pytest.param(100, marks=pytest.mark.full("checkpoint"))])
def test_kills_at_random_moments(tmp_path, num_kills):
    output = run_script(Path(__file__).with_name("faulty_saves.py"), "kill", tmp_path, num_kills)
    assert json.loads(output)["num_interrupted_saves"] >= num_kills // 4


@pytest.mark.full("checkpoint")
def test_a_disk_that_really_fills(tmp_path):
    output = run_script(Path(__file__).with_name("faulty_saves.py"), "fill", tmp_path, 40)
    assert 10 < json.loads(output)["num_failed_saves"] < 40


def test_a_step_of_the_first_release_restores(tmp_path):
    shutil.copytree(Path(__file__).with_name("run_v1"), tmp_path, dirs_exist_ok=True)
    model, extra = nn.Linear(2, 1), {}
    assert checkpoint.Run(tmp_path).restore({"model": model, "extra": extra}) == 7
    assert (model.weight.tolist(), extra) == ([[1.0, 2.0]], {3: (1, "a"), "empty": {}})


def test_what_others_point_at_is_restored_in_place(tmp_path):
    def build(value):
        scale, model = nn.Parameter(torch.tensor(value)), Net(int(value))
        extra = {"scale": scale, "ema": model.state_dict(), "log": [value], np.int64(1): "a"}
        return scale, model, {"extra": extra, "epoch": value}

    with checkpoint.Run(tmp_path) as run:
        run.save(0, build(5.0)[2])
    scale, model, state = build(1.0)
    log = state["extra"]["log"]
    run.restore(state)
    assert (scale.item(), log, state["epoch"]) == (5, [5], 5) and state["extra"]["scale"] is scale
    assert frozen(model.state_dict()) == frozen(Net(5).state_dict())


def test_saving_a_step_again_keeps_its_metric(tmp_path):
    with checkpoint.Run(tmp_path, keep_best=1, metric="loss") as run:
        for step, metrics in [(1, {"loss": 0.1}), (1, None), (2, {"loss": 9})]:
            run.save(step, {}, metrics=metrics)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == [
        run.path(it).name for it in (1, 2)
    ]


def test_a_step_that_a_kill_left_aside_is_no_fresh_start(tmp_path):
    run = saved_steps(tmp_path, [1])
    (tmp_path / "superseded").mkdir()
    run.path(1).rename(tmp_path / "superseded" / run.path(1).name)
    with pytest.raises(trainio.DataError, match="only in `superseded`"):
        run.restore({})
