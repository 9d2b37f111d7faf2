"""The rows that the preference trainers give a model."""

import random

import pytest

from support.preferences import (
    Case,
    compare,
    pack,
    tiny_model,
    token_rows,
    torch,
    train,
    transformers,
)
from trainio.trl._layouts import narrow_rows

KINDS = ["DPO", "KTO", "Reward"]
ONE_BATCH = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}


def given_rows(case, dataset, folder):
    """The keywords of the pass that trains on the first micro batch."""
    trainer, calls = case.ours(dataset, folder, max_steps=1, **ONE_BATCH), []
    trainer.model.register_forward_pre_hook(lambda *call: calls.append(call[2]), with_kwargs=True)
    trainer.train()
    return calls[-1]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_several_packs_become_narrow_rows_of_real_tokens(kind, attention, tmp_path):
    dataset = pack(kind, token_rows(kind, 32), tmp_path / "packs.parquet", pack_size=512)
    case = Case(kind, config={"attn_implementation": attention})
    ids = given_rows(case, dataset, tmp_path)["input_ids"]
    num_real = sum(len(it["input_ids"]) for it in map(dataset.__getitem__, range(len(dataset))))
    assert 3 < len(dataset) <= 8 and ids.shape[1] <= 128
    assert 0.97 <= num_real / ids.numel() <= 1


@pytest.mark.parametrize("count", [4, 12, 100])
def test_rows_are_real_tokens_and_stay_narrow(count):
    draw, num_real, size = random.Random(0), 0, 0
    for _ in range(100):
        lengths = [int(draw.lognormvariate(6, 0.6)) for _ in range(count)]
        rows = narrow_rows(lengths, None)
        width = max(sum(lengths[at] for at in row) for row in rows)
        assert sorted(at for row in rows for at in row) == list(range(count))
        assert width <= 4 * max(lengths)
        num_real, size = num_real + sum(lengths), size + width * len(rows)
    assert num_real / size >= 0.97


@pytest.mark.parametrize("kind", KINDS)
def test_attention_without_a_square_mask_gets_one_row(kind, tmp_path):
    for interface in (transformers.AttentionInterface, transformers.AttentionMaskInterface):
        interface.register("other", interface()["sdpa"])
    case = Case(kind, {"pad_to_multiple_of": 64}, config={"attn_implementation": "other"})
    compare(case, tmp_path)
    given = given_rows(case, pack(kind, token_rows(kind), tmp_path / "packs.parquet"), tmp_path)
    assert given["input_ids"].shape == (1, given["cu_seq_lens_q"][-1])


def test_a_model_that_needs_more_than_positions_gets_padded_rows(tmp_path, monkeypatch):
    # The real ones need kernels that run only on a GPU.
    monkeypatch.setattr("trainio.trl._preferences.positions_suffice", lambda *_, **__: False)
    case = Case("DPO")
    compare(case, tmp_path)
    dataset = pack("DPO", token_rows("DPO", 4), tmp_path / "packs.parquet")
    assert len(given_rows(case, dataset, tmp_path)["attention_mask"]) == 8


def lopsided_rows():
    """Every sample has 105 tokens, and half of the mismatched ones have 200."""
    draw = random.Random(0)

    def ids(length):
        return [draw.randrange(10, 200) for _ in range(length)]

    return [
        {"prompt_ids": ids(it), "completion_ids": ids(105 - it), "label": at % 3 > 0}
        for at, it in enumerate([100, 5] * 4)
    ]


@pytest.mark.parametrize("packing", [{"pack_size": 256}, {"unpacked": True}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "gpt_neo"])
def test_mismatched_samples_are_cut_at_the_models_last_position(family, packing, tmp_path):
    layers = {"attention_types": [[["global"], 2]]} if family == "gpt_neo" else {"attn_pdrop": 0.0}
    config = {"max_position_embeddings": 128} | layers
    case = Case("KTO", {"max_length": 128}, family, config)
    compare(case, tmp_path, lopsided_rows(), packing=packing, max_length=None, **ONE_BATCH)


def test_no_sample_is_moved_past_llama_4s_floor_scale(tmp_path, monkeypatch):
    # Otherwise TRL's head does not find the backbone of the text model.
    monkeypatch.setattr(transformers.Llama4ForCausalLM, "base_model_prefix", "model")
    sizes = {"head_dim": 8, "intermediate_size_mlp": 32, "moe_layers": []}
    config = sizes | {"floor_scale": 32, "attn_scale": 5.0, "no_rope_layers": [0, 0]}
    compare(Case("KTO", {"router_aux_loss_coef": 0.0}, "llama4_text", config), tmp_path)


def test_unscored_tokens_in_the_middle_of_a_side(tmp_path):
    def side(*texts):
        roles = ["assistant", "user", "assistant"]
        return [{"role": role, "content": it} for role, it in zip(roles, texts, strict=True)]

    rows = [
        {
            "prompt": [{"role": "user", "content": "Count. " * at}],
            "chosen": side("One", "Go on. " * at, "Two"),
            "rejected": side("No " * at, "Why?", "Because"),
        }
        for at in range(1, 5)
    ]
    dataset = pack("DPO", rows, tmp_path / "packs.parquet", pack_size=400)
    size = {"vocab_size": dataset.record["vocab_size"]}
    [logs] = train(Case("DPO", config=size).ours(dataset, tmp_path, **ONE_BATCH)).logs
    batch, model = dataset.batch(range(len(dataset))), tiny_model("DPO", **size)
    for name in ("chosen", "rejected"):
        sums = []
        for at in batch[f"{name}_seq"]:
            part = slice(*batch["cu_seq_lens_q"][at : at + 2])
            ids, mask = (
                torch.tensor(batch[it][0, part]) for it in ("input_ids", "completion_mask")
            )
            assert (mask.diff() == 1).sum() == 2
            scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            sums.append((scores[:, 0] * mask[1:]).sum().item())
        assert logs[f"logps/{name}"] == pytest.approx(sum(sums) / len(sums), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_is_close_to_float32(kind, tmp_path):
    dataset = pack(kind, token_rows(kind, 8), tmp_path / "packs.parquet")
    half, full = (
        train(Case(kind).ours(dataset, tmp_path, bf16=it, **ONE_BATCH)) for it in (True, False)
    )
    [got], [expected] = half.gradients, full.gradients
    assert 1e-4 < (got - expected).norm() / expected.norm() < 0.1
    assert half.logs[0]["loss"] == pytest.approx(full.logs[0]["loss"], rel=0.02)
