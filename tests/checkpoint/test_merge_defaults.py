"""Adapters of experts, vision-language models, new heads and single tokens, against PEFT."""

import json
import shutil
from pathlib import Path
from typing import Any

import pytest

from support import oracle
from support.adapters import (
    EXPERTS,
    VISION,
    load_model,
    outputs,
    peft,
    save_adapter,
    save_model,
    shake,
    torch,
    transformers,
)
from trainio import checkpoint
from trainio.errors import DataError, UsageError

safetensors = oracle("safetensors.torch")
LLAMA, MIXTRAL, QWEN_MOE = "LlamaForCausalLM", "MixtralForCausalLM", "Qwen3MoeForCausalLM"
QWEN_VL, LLAVA = "Qwen2_5_VLForConditionalGeneration", "LlavaForConditionalGeneration"
QWEN_VL_MOE, OSS = "Qwen3VLMoeForConditionalGeneration", "GptOssForCausalLM"
ALL, TIED = {"target_modules": "all-linear"}, {"tie_word_embeddings": True}
QUERY, ENDS = {"target_modules": ["q_proj"]}, ["embed_tokens", "lm_head"]
STACKS = {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}
SQUARE = {"intermediate_size": 32, "moe_intermediate_size": 32}
DOWN = STACKS | {"target_parameters": ["down_proj"]}


def tokens(ids: Any, **more: Any) -> dict[str, Any]:
    return QUERY | {"trainable_token_indices": ids} | more


# The architecture, changes to its config, and the adapter's config.
CASES: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "experts": (QWEN_MOE, {}, ALL),
    "renamed experts, rslora": (MIXTRAL, {}, ALL | {"use_rslora": True}),
    "square experts": (QWEN_MOE, SQUARE, DOWN),
    "transposed experts": (OSS, {}, STACKS | {"rank_pattern": {"experts.down_proj": 3}}),
    "square transposed experts": (OSS, SQUARE, DOWN),
    "saved router": (MIXTRAL, {}, QUERY | {"modules_to_save": ["gate"]}),
    "saved experts": (MIXTRAL, {}, QUERY | {"modules_to_save": ["experts"]}),
    "vision": (QWEN_VL, {}, {"target_modules": ["q_proj", "qkv"]}),
    "vision and experts": (QWEN_VL_MOE, {}, STACKS),
    "vision tower": (LLAVA, {}, ALL),
    "vision, tied": (LLAVA, TIED, QUERY | {"modules_to_save": ENDS, "vocab_size": 70}),
    "tokens": (LLAMA, {}, tokens([9, 4])),
    "tokens, tied": (LLAMA, TIED, tokens([9, 4])),
    "new tokens, tied": (LLAMA, TIED, tokens([61, 5, 62], vocab_size=64)),
    "tokens of each end": (LLAMA, TIED, tokens({"embed_tokens": [4], "lm_head": [7, 5]})),
    "tokens of the head": (LLAMA, TIED, tokens({"lm_head": [7]})),
    "tokens, vision, tied": (QWEN_VL, TIED, tokens([9, 4])),
}


def base_in(folder: Path, architecture: str, **config: Any) -> Any:
    config = (EXPERTS | VISION).get(architecture, {}) | config
    return save_model(folder / "base", architecture, **config)


def merge(folder: Path, adapter: str = "adapter") -> Any:
    return checkpoint.convert(folder / "base", folder / "merged", merge_adapter=folder / adapter)


def assert_merged(folder: Path, expected: Any, architecture: str) -> None:
    assert (outputs(load_model(folder / "merged", architecture)) - expected).abs().max() < 1e-4


def edit_tensors(path: Path, edit: Any) -> None:
    tensors = {name: it.clone() for name, it in safetensors.load_file(path).items()}
    safetensors.save_file(edit(tensors), path, {"format": "pt"})


@pytest.mark.parametrize(("architecture", "config", "lora"), CASES.values(), ids=CASES)
def test_merged_weights_give_pefts_logits(
    architecture: str, config: Any, lora: Any, tmp_path: Path
) -> None:
    base = base_in(tmp_path, architecture, **config)
    expected = save_adapter(tmp_path / "adapter", base, architecture, **lora)
    before = outputs(load_model(base, architecture))
    assert (expected[..., : before.shape[-1]] - before).abs().max() > 1e-2
    assert "has nothing for" not in str(merge(tmp_path).notes)
    assert_merged(tmp_path, expected, architecture)
    added = checkpoint.open(tmp_path / "merged").keys() ^ checkpoint.open(base).keys()
    assert all(it.endswith("lm_head.weight") for it in added)


@pytest.mark.parametrize("architecture", [QWEN_MOE, QWEN_VL_MOE])
def test_the_result_keeps_the_bases_stacked_experts(architecture: str, tmp_path: Path) -> None:
    base = base_in(tmp_path, architecture)
    is_turned = architecture == QWEN_VL_MOE
    stacked = {
        name: (it.mT if is_turned and ".experts." in name else it).clone().contiguous()
        for name, it in load_model(base, architecture).state_dict().items()
    }
    safetensors.save_file(stacked, base / "model.safetensors", {"format": "pt"})
    expected = save_adapter(tmp_path / "adapter", base, architecture, **STACKS)
    merge(tmp_path)
    assert_merged(tmp_path, expected, architecture)
    shapes = {name: it.shape for name, it in checkpoint.open(tmp_path / "merged").items()}
    assert shapes == {name: it.shape for name, it in stacked.items()}


def test_an_adapter_of_single_experts_from_before_transformers_5(tmp_path: Path) -> None:
    base, module = base_in(tmp_path, MIXTRAL), "model.layers.1.block_sparse_moe.experts.2.w3"
    a, b = torch.randn(4, 32), torch.randn(48, 4)
    peft.LoraConfig(r=4, lora_alpha=8, target_modules=["w3"]).save_pretrained(tmp_path / "adapter")
    factors = {f"base_model.model.{module}.lora_{n}.weight": it for n, it in [("A", a), ("B", b)]}
    safetensors.save_file(factors, tmp_path / "adapter/adapter_model.safetensors")
    merge(tmp_path)
    expected = checkpoint.open(base).load()
    expected[f"{module}.weight"] += 2 * b @ a
    torch.testing.assert_close(checkpoint.open(tmp_path / "merged").load(), expected)


def test_a_part_of_a_stored_tensor_with_a_cast(tmp_path: Path) -> None:
    """Nomic BERT stores query, key and value as one matrix."""
    architecture = "NomicBertModel"
    base, adapter = base_in(tmp_path, architecture), tmp_path / "adapter"
    expected = save_adapter(adapter, base, architecture, target_modules=["k_proj"])
    merge(tmp_path)
    assert_merged(tmp_path, expected, architecture)
    checkpoint.convert(base, tmp_path / "half", merge_adapter=adapter, dtype="bf16")
    rounded = {n: it.bfloat16() for n, it in checkpoint.open(tmp_path / "merged").load().items()}
    torch.testing.assert_close(checkpoint.open(tmp_path / "half").load(), rounded, rtol=0, atol=0)


def test_an_adapter_of_the_language_model_alone(tmp_path: Path) -> None:
    base = base_in(tmp_path, LLAVA)
    model = load_model(base, LLAVA)
    text = transformers.LlamaForCausalLM(model.config.text_config)
    text.model, text.lm_head = model.model.language_model, model.lm_head
    tuned = peft.get_peft_model(text, peft.LoraConfig(**QUERY))
    shake((it for it in tuned.parameters() if it.requires_grad), 0.1)
    tuned.save_pretrained(tmp_path / "adapter")
    assert "has nothing for" not in str(merge(tmp_path).notes)
    assert_merged(tmp_path, outputs(tuned), LLAVA)


def save_classifier(folder: Path, architecture: str, task: str, labels: int, **lora: Any) -> Any:
    model = getattr(transformers, architecture).from_pretrained(folder / "base", num_labels=labels)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type=task, **lora))
    shake((it for it in tuned.parameters() if it.requires_grad), 0.1)
    tuned.save_pretrained(folder / "adapter")
    return outputs(tuned)


@pytest.mark.parametrize(
    ("base", "architecture", "task", "labels", "lora"),
    [
        (LLAMA, "LlamaForSequenceClassification", "SEQ_CLS", 1, ALL),
        (LLAMA, "LlamaForTokenClassification", "TOKEN_CLS", 5, {}),
        ("GPT2LMHeadModel", "GPT2ForSequenceClassification", "SEQ_CLS", 3, {}),
        ("RobertaForMaskedLM", "RobertaForSequenceClassification", "SEQ_CLS", 3, {}),
        ("BertModel", "BertForSequenceClassification", "SEQ_CLS", 3, {}),
        ("BertForMaskedLM", "BertForQuestionAnswering", "QUESTION_ANS", 2, {}),
        (
            "BertForMaskedLM",
            "BertForSequenceClassification",
            "SEQ_CLS",
            3,
            {"modules_to_save": ["pooler"]},
        ),
    ],
)
def test_a_new_head(
    base: str, architecture: str, task: str, labels: int, lora: Any, tmp_path: Path
) -> None:
    base_in(tmp_path, base)
    expected = save_classifier(tmp_path, architecture, task, labels, **lora)
    assert architecture in str(merge(tmp_path).notes)
    assert_merged(tmp_path, expected, architecture)
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert (config["architectures"], len(config["id2label"])) == ([architecture], labels)


def test_a_head_on_a_pooler_that_nobody_saved_is_refused(tmp_path: Path) -> None:
    base_in(tmp_path, "BertForMaskedLM")
    save_classifier(tmp_path, "BertForSequenceClassification", "SEQ_CLS", 3)
    with pytest.raises(DataError, match="random `pooler`"):
        merge(tmp_path)


@pytest.mark.parametrize("ids", [[62, 61], [62]])
def test_new_tokens_without_the_resized_embedding(ids: list[int], tmp_path: Path) -> None:
    base = base_in(tmp_path, LLAMA, **TIED)
    expected = save_adapter(tmp_path / "adapter", base, **tokens(ids, vocab_size=63))
    edit_tensors(
        tmp_path / "adapter/adapter_model.safetensors",
        lambda all: {name: it for name, it in all.items() if len(it) != 63},
    )
    if 61 in ids:
        merge(tmp_path)
        assert_merged(tmp_path, expected, LLAMA)
        assert "lm_head.weight" not in checkpoint.open(tmp_path / "merged")
    else:
        with pytest.raises(DataError, match="nothing holds row 61"):
            merge(tmp_path)


def test_a_quantised_base_is_dequantised(tmp_path: Path) -> None:
    base = base_in(tmp_path, QWEN_MOE)

    def quantise(tensors: dict[str, Any]) -> dict[str, Any]:
        for name in [it for it in tensors if it.endswith("_proj.weight")]:
            tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 0.25)
        return tensors

    edit_tensors(base / "model.safetensors", quantise)
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (base / "config.json").write_text(json.dumps(config))
    checkpoint.convert(base, tmp_path / "plain", dequantize=True)
    expected = save_adapter(tmp_path / "adapter", tmp_path / "plain", QWEN_MOE, **ALL)
    assert "dequantised" in str(merge(tmp_path).notes)
    assert_merged(tmp_path, expected, QWEN_MOE)


def test_a_trainers_folder_gives_its_newest_whole_adapter(tmp_path: Path) -> None:
    base, run = base_in(tmp_path, LLAMA), tmp_path / "run"
    save_adapter(run / "checkpoint-9", base, r=2)
    expected = save_adapter(run / "checkpoint-10", base)
    cut = shutil.copytree(run / "checkpoint-9", run / "checkpoint-11")
    (cut / "adapter_config.json").unlink()
    assert "passed over `checkpoint-11`" in merge(tmp_path, "run").notes[0]
    assert_merged(tmp_path, expected, LLAMA)
    (cut / "trainer_state.json").write_text("{}")
    with pytest.raises(DataError, match="checkpoint-11` is no PEFT adapter"):
        merge(tmp_path, "run")


def test_the_output_cannot_be_the_run_that_holds_the_adapter(tmp_path: Path) -> None:
    base, root = base_in(tmp_path, LLAMA), tmp_path / "run"
    with checkpoint.Run(root) as run:
        run.save(1, {"model": peft.get_peft_model(load_model(base), peft.LoraConfig(**QUERY))})
    step = root / "step-000000001"
    for adapter, output in [(root, root), (root, step), (step, step)]:
        with pytest.raises(UsageError, match="holds an adapter"):
            checkpoint.convert(base, output, merge_adapter=adapter, overwrite=True)
    assert checkpoint.convert(base, root / "merged", merge_adapter=root).num_merged


@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model", "qwen.tiktoken", "source.spm"])
def test_any_kind_of_tokenizer_replaces_the_bases(name: str, tmp_path: Path) -> None:
    base, adapter = base_in(tmp_path, LLAMA), tmp_path / "adapter"
    save_adapter(adapter, base)
    for stale in ("tekken.json", "tokenizer.model.v3"):
        (base / stale).write_text("the base's")
    (adapter / name).write_text("the adapter's")
    merge(tmp_path)
    contents = {it.name: it.read_bytes() for it in (tmp_path / "merged").iterdir()}
    assert contents[name] == b"the adapter's" and b"the base's" not in contents.values()
