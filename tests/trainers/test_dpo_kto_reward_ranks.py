"""The preference trainers on gloo ranks, against TRL's with each step as one batch."""

import pickle
from pathlib import Path

import pytest
from trainers.preference_ranks import CASES, SPLITS

import trainio
from support.preferences import (
    assert_same_metrics,
    assert_same_run,
    pack,
    stock_evaluation,
    stock_run,
    token_rows,
)
from support.ranks import run_script


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.full("loader"))])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind in ("DPO", "KTO", "Reward"):
        pack(kind, token_rows(kind, 15), folder / f"{kind}.parquet")
    run_script(Path(__file__).with_name("preference_ranks.py"), request.param, folder)
    return folder, pickle.loads((folder / "results").read_bytes())


@pytest.mark.parametrize("name", CASES)
def test_steps_and_evaluations_equal_trls(name, ranks, tmp_path):
    (folder, results), case = ranks, CASES[name]
    dataset = trainio.PackedDataset(folder / f"{case.kind}.parquet")
    rows, (first, _) = token_rows(case.kind, 15), results[0][name, SPLITS[0]]
    # So in the last step and in the last batch of an evaluation, all ranks but one get padding.
    assert len(dataset) == 7 and len(first.packs[-1]) == 1
    steps = stock_run(case, first, dataset, rows, tmp_path)
    evaluation = stock_evaluation(case, dataset, rows, tmp_path)
    for of_rank in results:
        for split in SPLITS:
            run, metrics = of_rank[name, split]
            assert_same_run(run, steps)
            assert_same_metrics(metrics, evaluation)
        if case.reference == "model":
            for got, expected in zip(of_rank[name, "sharded"], steps.logs, strict=True):
                assert_same_metrics({it: got[it] for it in expected}, expected)
    if case.kind == "KTO":
        assert min(it["kl"] for it in steps.logs) > 0.1
