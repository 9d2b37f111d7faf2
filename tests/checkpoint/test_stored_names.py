"""The table of stored names, and `load_into`, against transformers' own conversions."""

import re
from pathlib import Path
from typing import Any

import pytest

from support import float32, oracle
from support.adapters import EXPERTS, VISION, load_model, save_model, torch, transformers
from trainio import checkpoint
from trainio._native import checkpoint as native
from trainio.checkpoint import _memory
from trainio.errors import DataError

loading, safetensors = oracle("transformers.core_model_loading"), oracle("safetensors.torch")
mapping_of = oracle("transformers.conversion_mapping").get_model_conversion_mapping
# These follow the row of their language model.
NESTED = ["qwen3_5", "qwen3_5_moe"]
QUICK = ["llava", "mixtral", "nomic_bert", "qwen2_5_vl"]
# The defaults of these configs do not make a model, or make one without experts.
FIELDS: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}


def through(convert: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    made = convert([(name, _memory.wrap(it)._native) for name, it in tensors.items()])
    return {name: checkpoint.Tensor(it).torch() for name, it in made}


def assert_same(found: dict[str, Any], expected: dict[str, Any]) -> None:
    assert sorted(found.keys() - expected.keys()) == sorted(expected.keys() - found.keys())
    assert [name for name, it in expected.items() if not torch.equal(found[name], it)] == []


def shrunk(model: Any) -> dict[str, Any]:
    """Small random tensors for the model's first layers. Twelve experts sort wrongly as text."""
    return {
        name: torch.randn([min(size, 12) for size in it.shape])
        for name, it in model.state_dict().items()
        if all(int(number) < 5 for number in re.findall(r"\.(\d+)\.", name))
    }


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(it, marks=[] if it in QUICK else pytest.mark.full("checkpoint"))
        for it in [*native.StoredNames.model_types(), *NESTED]
        if it != "qwen3_vl_moe"  # Its rule reads the real sizes, so it has a test of its own.
    ],
)
def test_the_table_agrees_with_transformers(model_type: str) -> None:
    classes = float32.classes_of(model_type)
    with_head = [it for it in classes if re.search("CausalLM|Generation|MaskedLM", it.__name__)]
    model = float32.build((with_head or classes)[0], **FIELDS.get(model_type, {}))
    config = model.config.to_dict()
    table = native.StoredNames(
        {key: config.get(key) for key in ("model_type", "text_config")}
        | {"architectures": [type(model).__name__]}
    )
    memory = shrunk(model)
    stored = loading.revert_weight_conversion(model, memory)
    for spelling in (memory, stored):
        assert_same(through(table.to_memory, spelling), memory)
        assert_same(through(table.to_stored, spelling), stored)

    # A merge relies on this order to tell PEFT's nested wrappers apart.
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            stacks = [key for key, it in module.named_parameters(recurse=False) if it.ndim == 3]
            assert stacks in ([], ["gate_up_proj", "down_proj"], ["up_proj", "down_proj"])


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llava", "vision_tower.vision_model.post_layernorm.weight"),
        ("llava", "model.vision_tower.vision_model.post_layernorm.weight"),
        ("llava", "language_model.model.model.norm.weight"),
        ("llava", "language_model.norm.weight"),
        ("bert", "bert.embeddings.LayerNorm.gamma"),
        *(
            pytest.param(*it, marks=pytest.mark.full("checkpoint"))
            for it in [
                ("qwen3_5_text", "model.language_model.norm.weight"),
                ("deepseek_v4", "embed.weight"),
                ("deepseek_v4", "norm.weight"),
                ("deepseek_v4", "hc_head_fn"),
                ("deepseek_v4", "layers.0.attn.kv_norm.weight"),
                ("deepseek_v4", "layers.0.attn.wq_b.weight"),
            ]
        ),
    ],
)
def test_spellings_that_are_only_read(model_type: str, name: str) -> None:
    classes = float32.classes_of(model_type)
    kind = next(it for it in classes if re.search("CausalLM|Generation|MaskedLM", it.__name__))
    model = float32.build(kind)
    renamings = [it for it in mapping_of(model) if isinstance(it, loading.WeightRenaming)]
    state = model.state_dict()
    expected, _ = loading.rename_source_key(name, renamings, [], model.base_model_prefix, state)
    table = native.StoredNames({"model_type": model_type})
    assert expected in state
    assert [*through(table.to_memory, {name: torch.ones(1)})] == [expected]


def test_experts_that_are_stored_transposed(tmp_path: Path) -> None:
    """The published Qwen3-VL mixtures are."""
    architecture = "Qwen3VLMoeForConditionalGeneration"
    model = load_model(save_model(tmp_path, architecture, **VISION[architecture]), architecture)
    memory = model.state_dict()
    stored = {n: it.mT.contiguous() if ".experts." in n else it for n, it in memory.items()}
    safetensors.save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same(load_model(tmp_path, architecture).state_dict(), memory)
    table = native.StoredNames(model.config.to_dict())
    assert_same(through(table.to_memory, stored), memory)
    assert_same(through(table.to_stored, stored), loading.revert_weight_conversion(model, memory))
    fresh = type(model)(model.config)
    checkpoint.load_into(fresh, tmp_path)
    assert_same(fresh.state_dict(), memory)


def test_parts_that_do_not_fit_together_are_named() -> None:
    table = native.StoredNames({"model_type": "mixtral"})
    parts = {f"a.mlp.experts.{e}.w{i}.weight": torch.ones(2, 3) for e in (0, 1) for i in (1, 3)}
    with pytest.raises(DataError, match="gate_up_proj`: `w3` of expert 0 is missing"):
        through(table.to_memory, {n: it for n, it in parts.items() if "0.w3" not in n})
    with pytest.raises(DataError, match=r"1\.w1\.weight` is float32 \[1, 3\]"):
        through(table.to_memory, parts | {"a.mlp.experts.1.w1.weight": torch.ones(1, 3)})
    with pytest.raises(DataError, match="two spellings"):
        through(table.to_memory, parts | {"a.block_sparse_moe.experts.gate_up_proj": torch.ones(1)})
    assert_same(through(native.StoredNames({"model_type": "new"}).to_memory, parts), parts)


LOADED = {
    "MixtralForCausalLM": EXPERTS["MixtralForCausalLM"],
    **VISION,
    # The table lacks this one, which cuts `qkv_proj` in three.
    "GteForMaskedLM": {},
}


@pytest.mark.parametrize("architecture", LOADED)
def test_load_into_takes_what_save_pretrained_wrote(architecture: str, tmp_path: Path) -> None:
    model = load_model(save_model(tmp_path, architecture, **LOADED[architecture]), architecture)
    fresh = type(model)(model.config)
    assert not checkpoint.load_into(torch.nn.DataParallel(fresh), tmp_path).faults
    assert_same(fresh.state_dict(), model.state_dict())

    holder = torch.nn.ModuleDict({"net": type(model)(model.config)})
    checkpoint.load_into(holder, {"net": checkpoint.open(tmp_path).load()})
    assert_same(holder["net"].state_dict(), model.state_dict())


def test_load_into_knows_a_class_that_fsdp_has_renamed(tmp_path: Path) -> None:
    architecture = "Qwen2_5_VLForConditionalGeneration"
    model = load_model(save_model(tmp_path, architecture, **VISION[architecture]), architecture)
    fresh = getattr(transformers, architecture)(model.config)
    fresh.__class__ = type(f"FSDP{architecture}", (type(fresh),), {})
    checkpoint.load_into(fresh, tmp_path)
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("lost", ["experts.1.w1", "experts.3."])
def test_load_into_refuses_a_lost_expert(lost: str, tmp_path: Path) -> None:
    architecture = "MixtralForCausalLM"
    model = load_model(save_model(tmp_path, architecture, **EXPERTS[architecture]), architecture)
    saved = {name: it for name, it in checkpoint.open(tmp_path).load().items() if lost not in name}
    with pytest.raises(DataError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        checkpoint.load_into(model, saved)
    assert "lm_head.weight" in checkpoint.load_into(model, saved, strict=False).loaded
