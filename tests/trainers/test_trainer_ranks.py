"""The trainers on two gloo ranks."""

import pickle
import signal
from pathlib import Path

import pytest

from support.ranks import run_script
from support.trainers import (
    ADAM,
    SPLITS,
    assert_same_step,
    make,
    mean_loss,
    run,
    samples_in,
    stock_step,
    tiny,
    torch,
)


@pytest.fixture(scope="module")
def folder(packs_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_script(Path(__file__).with_name("trainer_ranks.py"), packs_file, folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return pickle.loads((folder / "results").read_bytes())[0]


def test_a_step_equals_the_stock_trainers(kind, ranks, samples, tmp_path):
    stock = stock_step(kind, tiny(), samples, tmp_path)
    for results in ranks:
        for split in SPLITS:
            step = results[kind, split][0]
            assert_same_step(step, stock)
            [by_source] = (it for key, it in step.logs[0].items() if key.startswith("loss/"))
            assert by_source == pytest.approx(stock.logs[0]["loss"], abs=1e-4)


def test_an_evaluation_has_each_sample_once(kind, ranks, packs, samples):
    trained = [[id for id in it["labels"] if id >= 0] for it in samples_in(packs)]
    for results in ranks:
        for split in SPLITS:
            _, metrics, labels = results[kind, split]
            assert metrics["eval_loss"] == pytest.approx(mean_loss(tiny(), samples), abs=1e-5)
            assert [row[row >= 0].tolist() for row in labels] == trained


def test_a_fully_sharded_model(kind, ranks, packs, tmp_path):
    options = {"per_device_train_batch_size": 12, "max_steps": 2}
    alone = run(make(kind, tiny(), packs, tmp_path, **options)).logs
    for found, expected in zip(ranks[1][kind, "sharded"], alone, strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_balancing_moves_packs_but_leaves_the_step(ranks):
    assert ranks[0]["batch_rebalance"].steps != ranks[0]["random"].steps
    assert_same_step(ranks[0]["batch_rebalance"], ranks[0]["random"])


def test_every_rank_refuses(ranks):
    for results in ranks:
        assert "--unpacked" in results["leaky"]
        assert "average_tokens_across_devices" in results["local"]
        assert "wrapping the model in DDP" in results["unwrapped"]


def test_a_killed_run_resumes_on_one_rank(folder, packs, tmp_path):
    assert pickle.loads((folder / "results").read_bytes())[1] == [-signal.SIGKILL] * 2
    whole = run(make("Trainer", tiny(), packs, tmp_path, per_device_train_batch_size=4, **ADAM))
    options = ADAM | {"gradient_accumulation_steps": 4}
    rest = run(make("Trainer", tiny(), packs, folder / "killed", **options), resume=True)
    assert rest.steps == whole.steps[4:]
    torch.testing.assert_close(rest.weights, whole.weights, atol=2e-5, rtol=0)
