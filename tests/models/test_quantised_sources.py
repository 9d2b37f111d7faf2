"""`import` dequantises as `convert --dequantize` does, which other tests hold to the oracles."""

import json
import re
import shutil

import pytest

from support import oracle
from support.models import assert_same_tensors, edit_json, save_model, save_tensors, tensors_in
from trainio import checkpoint
from trainio.connectors import export_checkpoint, import_checkpoint

torch = oracle("torch")


def in_fp8(name, weight):
    """Tiles of 16 by 20 do not divide the models' widths, so the last ones are partial."""
    if not re.search(r"(_proj\w*|\.w\d)\.weight$", name) or "visual" in name:
        return {name: weight}
    scales = torch.rand(-(-len(weight) // 16), -(-weight.shape[1] // 20))
    return {name: (20 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def in_mxfp4(name, weight):
    if not name.endswith(("gate_up_proj", "down_proj")):
        return {name: weight}
    num_experts, num_inputs, num_outputs = weight.shape
    shape = (num_experts, num_outputs, num_inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*shape, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(120, 128, shape, dtype=torch.uint8),
    }


FP8 = ({"quant_method": "fp8", "weight_block_size": [16, 20]}, in_fp8)
CASES = {
    "deepseek_v3-mtp": FP8,
    "deepseek_v3-halves": FP8,
    "qwen3_next": FP8,
    "qwen3_5_moe": FP8,
    "minimax_m2": FP8,
    "gpt_oss": ({"quant_method": "mxfp4"}, in_mxfp4),
}


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_a_quantised_model_imports_as_its_dequantised_folder(original, tmp_path, name, dtype):
    (settings, quantise), source = CASES[name], tmp_path / "source"
    if name == "gpt_oss":
        save_model(name, source, hidden_size=64, intermediate_size=32)
    else:
        shutil.copytree(original(name), source)
    weights = tensors_in(source).items()
    save_tensors({key: it for item in weights for key, it in quantise(*item).items()}, source)
    edit_json(source / "config.json", quantization_config=settings)

    imported = import_checkpoint(source, tmp_path / "imported", to="bridge", dtype=dtype)
    out = export_checkpoint(imported.path, tmp_path / "out").path
    checkpoint.convert(source, tmp_path / "expected", dequantize=True, dtype=dtype)
    assert "were dequantised" in str(imported.notes)
    assert_same_tensors(out, tmp_path / "expected")
    for folder in (out, imported.path / "iter_0000000" / "tokenizer"):
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
