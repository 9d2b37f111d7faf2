"""`KTOTrainer` on packs against TRL's, which gets each step as one padded batch."""

import pytest

import trainio
from support.preferences import (
    Case,
    assert_same_metrics,
    assert_same_run,
    compare,
    pack,
    stock_evaluation,
    stock_run,
    token_rows,
    train,
)
from trainio.errors import UnsupportedError


@pytest.mark.parametrize(("size", "num_micro_batches"), [(2, 2), (1, 4), (4, 1), (1, 1)])
def test_the_kl_term_is_that_of_the_whole_step(size, num_micro_batches, tmp_path):
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": num_micro_batches}
    run = compare(Case("KTO"), tmp_path, **split)
    assert max(it["kl"] for it in run.logs) > 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "apo_zero_unpaired"},
        {"desirable_weight": 0.7, "undesirable_weight": 1.9, "beta": 0.3},
        {"activation_checkpointing": True, "pad_to_multiple_of": 64},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=str,
)
def test_options(options, tmp_path):
    compare(Case("KTO", options), tmp_path)


@pytest.mark.parametrize("reference", ["default", "peft_config", "adapter"])
def test_each_kind_of_reference(reference, tmp_path):
    run = compare(Case("KTO", {"learning_rate": 0.3}, reference=reference), tmp_path)
    assert abs(run.logs[-1]["rewards/chosen"]) > 1e-4


def test_max_length_cuts_only_the_mismatched_replies(tmp_path):
    rows = [it for it in token_rows("KTO") if len(it["prompt_ids"] + it["completion_ids"]) <= 40]
    cut, whole = (compare(Case("KTO", {"max_length": it}), tmp_path, rows) for it in (40, None))
    assert abs(cut.logs[0]["kl"] - whole.logs[0]["kl"]) > 0.01


def test_steps_with_one_label(tmp_path):
    run = compare(Case("KTO"), tmp_path, [it | {"label": False} for it in token_rows("KTO")])
    assert "rewards/chosen" not in run.logs[0]


def test_evaluation_is_that_of_one_batch(tmp_path):
    case, rows = Case("KTO"), token_rows("KTO")
    dataset = pack("KTO", rows, tmp_path / "packs.parquet")
    metrics = case.ours(dataset, tmp_path, per_device_eval_batch_size=3).evaluate(dataset)
    assert_same_metrics(metrics, stock_evaluation(case, dataset, rows, tmp_path))
    assert metrics["eval_kl"] > 0.1


def test_a_blend_beyond_its_first_epoch(tmp_path):
    case, rows = Case("KTO"), token_rows("KTO", 8)
    paths = [1, tmp_path / "a.parquet", 2, tmp_path / "b.parquet"]
    pack("KTO", rows[:6], paths[1]), pack("KTO", rows[6:], paths[3])
    blend = trainio.PackedDataset(paths)
    run = train(case.ours(blend, tmp_path, num_train_epochs=2))
    assert max(run.packs[-1]) >= len(blend)
    longer = trainio.PackedDataset(paths, max_num_samples=2 * len(blend))
    assert_same_run(run, stock_run(case, run, longer, rows, tmp_path))


def test_rows_sorted_by_label_are_shuffled(tmp_path):
    rows = sorted(token_rows("KTO"), key=lambda row: row["label"])
    run = compare(Case("KTO"), tmp_path, rows, packing={"unpacked": True})
    assert "rewards/margins" in run.logs[0]


def test_a_step_of_one_sample_is_refused(tmp_path):
    dataset = pack("KTO", token_rows("KTO", 2), tmp_path / "rows.parquet", unpacked=True)
    trainer = Case("KTO").ours(dataset, tmp_path, per_device_train_batch_size=1)
    assert trainer.args.per_device_train_batch_size == 1
    with pytest.raises(UnsupportedError, match="several samples in a step"):
        trainer.train()


@pytest.mark.parametrize(("weight", "is_noted"), [(1.0, True), (3.5, False)])
def test_unbalanced_labels_are_noted(weight, is_noted, tmp_path, caplog):
    rows = [it | {"label": at < 2} for at, it in enumerate(token_rows("KTO", 4))]
    dataset = pack("KTO", rows, tmp_path / "packs.parquet")
    train(Case("KTO", {"desirable_weight": weight}).ours(dataset, tmp_path))
    assert ("2 desirable and 6 undesirable" in caplog.text) == is_noted
