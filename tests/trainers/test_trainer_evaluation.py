"""Evaluation gives each sample once, and exact means."""

import numpy as np
import pytest

import trainio
from support import oracle
from support.trainers import make, mean_loss, pack, run, samples_in, tiny, tokenizer, transformers
from trainio.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("size", [1, 4, 64])
def test_the_loss_is_the_mean_over_all_tokens(kind, packs, samples, tmp_path, size):
    trainer = make(kind, tiny(), packs, tmp_path, per_device_eval_batch_size=size)
    expected = pytest.approx(mean_loss(tiny(), samples), abs=1e-5)
    assert [trainer.evaluate(packs)["eval_loss"] for _ in range(2)] == [expected] * 2


def test_trls_metrics_are_those_of_one_batch_of_everything(packs, samples, tmp_path):
    model = tiny()
    run(make("Trainer", model, packs, tmp_path, learning_rate=0.05, optim="adamw_torch"))
    stock = make(
        "SFTTrainer", model, samples, tmp_path, is_stock=True, per_device_eval_batch_size=30
    )
    expected = stock.evaluate(stock.train_dataset)
    found = make("SFTTrainer", model, packs, tmp_path, per_device_eval_batch_size=3).evaluate(packs)
    assert expected["eval_mean_token_accuracy"] > 0 and found.keys() == expected.keys()
    for name in ("eval_loss", "eval_entropy", "eval_mean_token_accuracy"):
        assert found[name] == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize("trains_on_ours", [True, False])
def test_several_sets_of_either_kind(kind, packs, samples, tmp_path, trains_on_ours):
    few = trainio.PackedDataset(pack(samples[:5], tmp_path / "few.npy"))
    sets = {"all": packs, "few": few, "other": oracle("datasets").Dataset.from_list(samples[:3])}
    parts = {"eval_dataset": sets}
    if kind == "Trainer":
        parts["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer())
    dataset = packs if trains_on_ours else samples
    options = {"max_steps": 2, "eval_strategy": "steps", "eval_on_start": True}
    trainer = make(kind, tiny(), dataset, tmp_path, parts=parts, **options)
    unevaluated = run(make(kind, tiny(), dataset, tmp_path, max_steps=2))
    evaluated = run(trainer)
    assert evaluated.weights.equal(unevaluated.weights) and evaluated.logs == unevaluated.logs
    for metrics in (trainer.evaluate(), trainer.evaluate(sets)):
        for name, count in {"all": 30, "few": 5, "other": 3}.items():
            expected = mean_loss(trainer.model, samples[:count])
            assert metrics[f"eval_{name}_loss"] == pytest.approx(expected, abs=1e-4)


def test_predictions_have_a_row_for_each_sample(kind, packs, samples, tmp_path):
    parts = {
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        "compute_metrics": lambda it: {"rows": len(it.inputs), "n": (it.label_ids >= 0).sum()},
    }
    options = {"per_device_eval_batch_size": 4, "include_for_metrics": ["inputs"]}
    trainer = make(kind, tiny(), packs, tmp_path, parts=parts, **options)
    output, metrics = trainer.predict(packs), trainer.evaluate(packs)
    count = sum(label >= 0 for it in samples for label in it["labels"])
    assert (metrics["eval_rows"], metrics["eval_n"]) == (30, count)
    assert output.metrics["test_loss"] == pytest.approx(mean_loss(tiny(), samples), abs=1e-5)
    for sample, ids, labels in zip(samples_in(packs), *output[:2], strict=True):
        length = len(sample["labels"])
        alone = trainer.model(trainer.model.dummy_inputs["input_ids"].new([sample["input_ids"]]))
        assert np.array_equal(ids[:length], alone.logits[0].argmax(-1))
        assert labels[:length].tolist() == sample["labels"]


@pytest.mark.parametrize(
    "option", [{"batch_eval_metrics": True}, {"include_for_metrics": ["loss"]}]
)
def test_metrics_that_cannot_be_served_are_refused_before_training(packs, tmp_path, option):
    parts = {"eval_dataset": packs, "compute_metrics": lambda it, compute_result=True: {}}
    with pytest.raises(UnsupportedError, match=next(iter(option))):
        make("Trainer", tiny(), packs, tmp_path, parts=parts, **option)
