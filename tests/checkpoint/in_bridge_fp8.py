"""Dequantises each FP8 weight of a folder with Megatron-Bridge, into one file of float32."""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path
from runpy import run_path

from safetensors.torch import load_file, save_file

# Bridge's package imports Transformer Engine, which needs a GPU. This module does not.
MODULE = "megatron/bridge/models/conversion/quantization_utils.py"

if __name__ == "__main__":
    bridge = run_path(str(distribution("megatron-bridge").locate_file(MODULE)))
    for folder in map(Path, sys.argv[1:]):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        stored = load_file(folder / "model.safetensors")
        weights = {
            name: bridge["dequantize_fp8_scale_inv"](
                codes, stored[f"{name}_scale_inv"], block_size=settings["weight_block_size"]
            )
            for name, codes in stored.items()
            if bridge["is_fp8_tensor"](codes)
        }
        save_file(weights, folder.with_suffix(".safetensors"))
