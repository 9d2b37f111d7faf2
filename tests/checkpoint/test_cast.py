"""What `--dtype` leaves alone, against transformers and torch."""

import json
import re
from pathlib import Path
from typing import Any

import pytest

from support import cli, float32, oracle
from support.adapters import peft, save_model, shake, torch, transformers
from trainio import checkpoint

safetensors = oracle("safetensors.torch")
CASTS = ["bfloat16", "float16"]
# The defaults of these configs do not make a model.
FIELDS: dict[str, dict[str, Any]] = {
    "deepseek_ocr2": {"text_config": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}},
    "deepseek_ocr2_text": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
}
ROUTER = [f"model.layers.1.mlp.gate.{it}" for it in ("e_score_correction_bias", "weight")]


def kept_by_trainio(folder: Path, names: list[str], config: str, dtype: str) -> set[str]:
    """Casts a checkpoint of these names, and gives those that are still float32."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config)
    safetensors.save_file({it: torch.ones(2) for it in names}, folder / "model.safetensors")
    output = folder.with_suffix(".safetensors")
    report = checkpoint.convert(folder, output, dtype=dtype, overwrite=True)
    kept = {name for name, it in checkpoint.open(output).items() if it.dtype == "float32"}
    assert kept == {name for name, _ in report.kept}
    return kept


def disagreements(model_type: str, folder: Path) -> list[str] | None:
    """`None` if transformers cannot build the model here."""
    classes = float32.classes_of(model_type)
    with_head = [it for it in classes if re.search("CausalLM|Generation", it.__name__)]
    try:
        model = float32.build((with_head or classes)[0], **FIELDS.get(model_type, {}))
        tensors = list(float32.tensors_of(model))
    except Exception:
        return None
    own = {name: escapes for name, _, escapes in tensors}
    stored = {name: escapes for _, names, escapes in tensors for name in names}
    # In every model, trainio keeps quantisation scales, and a router that has a bias.
    optional = "weight_(scale|amax)$"
    if any(re.search("e_score_correction_bias|expert_bias", name) for name in own):
        optional += r"|e_score_correction_bias|expert_bias|\.gate\.weight$"
    found = []
    for expected in filter(None, (own, stored) if own != stored else (own,)):
        for dtype in CASTS:
            kept = kept_by_trainio(folder, [*expected], model.config.to_json_string(), dtype)
            for name, escapes in expected.items():
                if dtype in escapes and name not in kept:
                    found.append(f"{model_type}: {dtype} must keep {name}")
                elif dtype not in escapes and name in kept and not re.search(optional, name):
                    found.append(f"{model_type}: {dtype} must cast {name}")
    return found


@pytest.mark.parametrize("model_type", ["deepseek_v4", "gpt_oss", "lfm2_moe", "qwen3_moe", "t5"])
def test_a_cast_keeps_what_transformers_keeps(model_type: str, tmp_path: Path) -> None:
    assert disagreements(model_type, tmp_path / "model") == []


@pytest.mark.full("checkpoint")
@pytest.mark.timeout(3000)
def test_that_holds_for_every_architecture(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    # The default configs of some vision models would be fetched.
    monkeypatch.setattr(oracle("huggingface_hub.constants"), "HF_HUB_OFFLINE", True)
    found, unbuilt = [], []
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118
        if (wrong := disagreements(model_type, tmp_path / "model")) is not None:
            found += wrong
        elif any(
            it._keep_in_fp32_modules or it._keep_in_fp32_modules_strict
            for it in float32.classes_of(model_type)
        ):
            unbuilt.append(model_type)
    assert not found, "\n".join(found)
    assert not unbuilt


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder: Path = tmp_path_factory.mktemp("deepseek")
    save_model(folder, "DeepseekV3ForCausalLM", **DEEPSEEK)
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    tensors[ROUTER[0]] = torch.linspace(6.9, 7.0, 4)
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_the_cast_model_is_the_one_that_transformers_loads(deepseek: Path, tmp_path: Path) -> None:
    done = cli("convert", deepseek, tmp_path / "out", "--dtype", "bf16")
    assert all(f"`{name}`" in done.stdout for name in ROUTER), done.stdout + done.stderr
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected, found = load(deepseek, dtype=torch.bfloat16), load(tmp_path / "out")
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("config", [None, {"model_type": "kimi_k2"}, {"model_type": "llama"}])
def test_a_router_is_known_without_the_table(deepseek: Path, tmp_path: Path, config: Any) -> None:
    torch.save({"state_dict": checkpoint.open(deepseek).load()}, tmp_path / "a.ckpt")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    report = checkpoint.convert(tmp_path / "a.ckpt", tmp_path / "b.pt", dtype="fp16")
    assert sorted(report.kept) == [[f"state_dict.{name}", "float32"] for name in ROUTER]


def test_selecting_and_renaming_do_not_hide_a_router(deepseek: Path, tmp_path: Path) -> None:
    options: Any = {"select": "model.layers.1.mlp", "rename": {"gate": "x"}, "dtype": "bf16"}
    report = checkpoint.convert(deepseek, tmp_path / "a.pt", **options)
    assert sorted(name for name, _ in report.kept) == ["x.e_score_correction_bias", "x.weight"]
    assert torch.load(tmp_path / "a.pt")["x.weight"].dtype == torch.float32
    assert report.num_cast == report.num_tensors - 2


def test_a_merge_rounds_a_kept_tensor_to_its_own_type(tmp_path: Path) -> None:
    config = transformers.T5Config(
        vocab_size=32, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2
    )
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["wi", "wo"]))
    shake((it for it in tuned.parameters() if it.requires_grad), 0.1)
    tuned.save_pretrained(tmp_path / "adapter")
    checkpoint.convert(
        tmp_path / "base", tmp_path / "out", merge_adapter=tmp_path / "adapter", dtype="fp16"
    )
    found, name = checkpoint.open(tmp_path / "out"), "encoder.block.0.layer.1.DenseReluDense"
    expected = tuned.merge_and_unload().state_dict()[f"{name}.wo.weight"]
    torch.testing.assert_close(found[f"{name}.wo.weight"].torch(), expected, rtol=0, atol=1e-6)
    assert found[f"{name}.wi.weight"].dtype == "float16"


def test_a_config_keeps_its_infinity(tmp_path: Path) -> None:
    config = {"model_type": "mamba2", "time_step_limit": [0.0, float("inf")], "note": "NaN"}
    assert not kept_by_trainio(tmp_path / "a", ["w"], json.dumps(config), "bf16")
    checkpoint.convert(tmp_path / "a", tmp_path / "b", dtype="bf16")
    assert json.loads((tmp_path / "b/config.json").read_text()) == config | {"dtype": "bfloat16"}


F8, F16, F32, I32, U8 = "float8_e4m3fn", "float16", "float32", "int32", "uint8"
# The tensors of one quantised layer.
QUANTISED = {
    "fp8": {"weight": F8, "weight_scale_inv": F32, "activation_scale": F32},
    "fp8 with a plain name": {"weight": F8, "scale": F32},
    "fp8 experts": {"gate_up_proj": F8, "gate_up_proj_scale_inv": F32},
    "gptq": {"qweight": I32, "qzeros": I32, "scales": F16},
    "bitsandbytes 8": {"weight": "int8", "SCB": F32},
    "bitsandbytes 4": {"weight": U8, "weight.absmax": U8, "weight.nested_absmax": F32},
    "bitsandbytes for FSDP": {"weight": F32, "weight.absmax": F32, "weight.quant_map": F32},
    "compressed-tensors": {"weight_packed": I32, "weight_scale": F16, "weight_zero_point": F16},
    "nvfp4": {"weight_packed": U8, "weight_scale": F8, "weight_global_scale": F32},
    "modelopt": {"weight": U8, "weight_scale_2": F32, "input_quantizer._amax": F32},
    "mxfp4": {"down_proj_blocks": U8, "down_proj_scales": U8},
    "quanto": {"weight._data": "int8", "weight._scale": F32, "output_scale": F32},
}


@pytest.mark.parametrize("method", QUANTISED)
def test_quantised_weights_keep_their_scales(method: str, tmp_path: Path) -> None:
    kept = {f"layer.{name}": dtype for name, dtype in QUANTISED[method].items()}
    kept["attention.k_scale"] = F32
    cast = dict.fromkeys(["layer.bias", "norm.weight", "norm.scale", "logit_scale"], F32)
    tensors = {name: torch.ones(2, 2).to(getattr(torch, it)) for name, it in (kept | cast).items()}
    safetensors.save_file(tensors, tmp_path / "a.safetensors")
    report = checkpoint.convert(tmp_path / "a.safetensors", tmp_path / "b.pt", dtype="bf16")
    found = {name: it.dtype for name, it in checkpoint.open(tmp_path / "b.pt").items()}
    assert found == kept | dict.fromkeys(cast, "bfloat16")
    assert dict(report.kept) == dict.fromkeys(kept, "quantised")


@pytest.mark.parametrize("kind", ["AdamW", "NAdam", "ASGD", "Adagrad"])
@pytest.mark.parametrize("output", ["b.pt", "dcp"])
@pytest.mark.parametrize("select", [None, "opt"])
def test_counters_and_settings_keep_their_values(
    kind: str, output: str, select: str | None, tmp_path: Path
) -> None:
    model = torch.nn.Linear(3, 2)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=torch.tensor(1.234567e-3))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for _ in range(3):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        scheduler.step()
    state = {
        "model": model.state_dict(),
        "opt": optimizer.state_dict(),
        "schedule": scheduler.state_dict(),
        **{it: torch.tensor(4097.0) for it in ("iter_num", "global_steps", "tokens_seen")},
        "model_ema": {"decay": torch.tensor(0.9999)},
        "grad_scaler": {"scale": torch.tensor([65536.0])},
        "callbacks": {"ModelCheckpoint": {"current_score": torch.tensor(2.345678)}},
    }
    torch.save(state, tmp_path / "a.pt")
    to: Any = "dcp" if output == "dcp" else None
    report = checkpoint.convert(
        tmp_path / "a.pt", tmp_path / output, to=to, dtype="fp16", select=select
    )
    old, new = checkpoint.open(tmp_path / "a.pt", select=select), checkpoint.open(tmp_path / output)
    single = {name for name, it in old.items() if it.torch().numel() == 1}
    assert dict(report.kept) == dict.fromkeys(single, "training_state")
    for name, tensor in old.items():
        expected = tensor.torch() if name in single else tensor.torch().half()
        torch.testing.assert_close(new[name].torch(), expected, rtol=0, atol=0)
