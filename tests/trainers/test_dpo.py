"""`DPOTrainer` on packs against TRL's, which gets each step as one padded batch."""

import re

import pytest

from support import preferences
from support.preferences import (
    Case,
    assert_same_metrics,
    compare,
    pack,
    stock_evaluation,
    token_rows,
    torch,
    train,
    trl,
)

_HELP = trl.DPOConfig.__dataclass_fields__["loss_type"].metadata["help"]
LOSS_TYPES = re.findall(r"'(\w+)'", _HELP)
# Small enough that no loss type is saturated by the two random models.
BETA = {"beta": 0.02}


def test_the_loss_types_were_found():
    assert {"sigmoid", "aot", "sft", "udpo"} < set(LOSS_TYPES)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_type(loss_type, tmp_path):
    options = {"loss_type": loss_type, "label_smoothing": 0.1, "learning_rate": 1e-4} | BETA
    run = compare(Case("DPO", options), tmp_path)
    assert len(run.packs) == 2 and run.logs[0]["rewards/margins"] != 0


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.5]},
        {"loss_type": ["aot", "sft", "hinge"], "loss_weights": [2.0, 0.5, 1.0], "ld_alpha": 0.5},
        {"use_weighting": True},
        {"use_weighting": True, "loss_type": ["sigmoid", "sft"]},
        {"ld_alpha": 0.3},
        {"f_divergence_type": "js_divergence"},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.9},
        {"activation_checkpointing": True},
        {"pad_to_multiple_of": 64, "padding_free": True},
        {"sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
    ids=str,
)
def test_options(options, tmp_path):
    compare(Case("DPO", options), tmp_path)


@pytest.mark.parametrize("reference", ["default", "peft_config", "adapter"])
def test_each_kind_of_reference(reference, tmp_path):
    options = {"activation_checkpointing": True, "learning_rate": 0.1}
    run = compare(Case("DPO", options, reference=reference), tmp_path)
    assert abs(run.logs[-1]["rewards/chosen"]) > 1e-4


@pytest.mark.parametrize(("size", "num_micro_batches"), [(1, 4), (4, 1), (1, 1)])
def test_other_splits(size, num_micro_batches, tmp_path):
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": num_micro_batches}
    compare(Case("DPO", {"loss_type": ["aot_unpaired", "sft"]}), tmp_path, **split)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 7}),
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {}),
    ],
)
def test_other_attention(family, config, tmp_path):
    dropout = {"attn_pdrop": 0.0} if family == "gpt2" else {}
    compare(Case("DPO", family=family, config=config | dropout), tmp_path)


def long_rows():
    """Two sequences of 300 tokens, and eight of 140 or 160 that share rows as wide."""
    return [
        row | {it: (row[it] * 150)[:length] for it, length in zip(row, lengths, strict=False)}
        for row, lengths in zip(
            token_rows("DPO", 5), [(280, 20, 20), *[(130, 10, 30)] * 4], strict=True
        )
    ]


@pytest.mark.parametrize("window", [None, 150])
def test_long_sequences_in_blocks_of_their_own(window, tmp_path):
    case = Case("DPO", family="mistral", config={"sliding_window": window})
    compare(case, tmp_path, long_rows(), packing={"pack_size": 640})


def test_attention_skips_the_blocks_between_sequences(tmp_path, monkeypatch):
    widths, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, *args, **kwargs):
        widths.append(query.shape[2])
        return sdpa(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    dataset = pack("DPO", long_rows(), tmp_path / "packs.parquet", pack_size=4096)
    Case("DPO", {"activation_checkpointing": True}).ours(dataset, tmp_path).train()
    assert {it for it in widths if it > 8} == {140, 160, 300}


def test_the_load_balancing_loss_is_that_of_a_micro_batch_without_its_padding(tmp_path):
    case = Case(
        "DPO",
        {"router_aux_loss_coef": 0.5, "pad_to_multiple_of": 64},
        "mixtral",
        {"num_local_experts": 4},
    )
    run = compare(case, tmp_path, per_device_train_batch_size=8, gradient_accumulation_steps=1)
    assert run.logs[0]["aux_loss"] > 0


def test_both_passes_of_a_sorted_loss_draw_the_same_dropout(tmp_path):
    options = {"disable_dropout": False, "loss_type": "aot", "gradient_accumulation_steps": 2}
    case = Case("DPO", options, config={"attention_dropout": 0.5})
    dataset = pack("DPO", token_rows("DPO"), tmp_path / "packs.parquet")
    trainer, scores = case.ours(dataset, tmp_path, max_steps=1), []
    trainer.model.register_forward_hook(lambda *call: scores.append(call[2].get("log_probs")))
    trainer.train()
    first, second, first_again, second_again = (it for it in scores if it is not None)
    assert torch.allclose(first, first_again) and torch.allclose(second, second_again)


@pytest.mark.parametrize("loss_type", ["sigmoid", "sft", "aot"])
def test_evaluation_is_that_of_one_batch(loss_type, tmp_path):
    case, rows = Case("DPO", {"loss_type": loss_type}), token_rows("DPO")
    dataset = pack("DPO", rows, tmp_path / "packs.parquet")
    metrics = case.ours(dataset, tmp_path, per_device_eval_batch_size=3).evaluate(dataset)
    assert_same_metrics(metrics, stock_evaluation(case, dataset, rows, tmp_path))


def test_metrics_of_several_steps_are_means_over_their_pairs(tmp_path):
    case, rows = Case("DPO", {"learning_rate": 0}), token_rows("DPO")
    dataset = pack("DPO", rows, tmp_path / "packs.parquet")
    settings = {"per_device_train_batch_size": 1, "logging_steps": len(dataset)}
    [logs] = train(case.ours(dataset, tmp_path, **settings)).logs
    [expected] = train(case.stock([rows], tmp_path)).logs
    of_steps = dict.fromkeys(["loss", "grad_norm"], 0)
    assert_same_metrics(logs | of_steps, expected | of_steps)


def test_a_model_that_leaks_trains_on_unpacked_pairs(tmp_path):
    case = Case("DPO", family="bloom")
    with pytest.raises(preferences.trainio.errors.UnsupportedError, match="--unpacked"):
        compare(case, tmp_path)
    compare(case, tmp_path, packing={"unpacked": True})
