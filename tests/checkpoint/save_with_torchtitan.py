"""Saves torchtitan's debug models, and what its own converter makes of them.

Usage: save_with_torchtitan.py FOLDER. Each model gets `NAME/step-10` and `NAME/expected.pt`.
"""

import importlib
import importlib.metadata
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

RELEASE = importlib.metadata.version("torchtitan")
# For each: the family, the flavour, and how many layers to keep of it.
MODELS = {
    "llama": ("llama3", "debugmodel", 2),
    "qwen3": ("qwen3", "debugmodel", 2),
    "qwen3_moe": ("qwen3", "debugmodel_moe", 1),
}


def build(family, flavor, num_layers):
    """The model and its settings. Each release has another way to make them."""
    package = importlib.import_module(f"torchtitan.models.{family}")
    if RELEASE == "0.2.0":
        spec = package.get_train_spec()
        settings = spec.model_args[flavor]
        settings.n_layers = num_layers
        return spec.model_cls(settings), spec.state_dict_adapter(settings, None)
    if RELEASE == "0.3.0":
        settings = package.model_registry(flavor).model
    else:
        parallelism = importlib.import_module("torchtitan.config.parallelism").ParallelismConfig()
        settings = package.build_model_config(flavor, parallelism=parallelism, attn_backend="flex")
    del settings.layers[num_layers:]
    adapters = importlib.import_module(f"torchtitan.models.{family}.state_dict_adapter")
    return settings.build(), getattr(adapters, f"{family.title()}StateDictAdapter")(settings, None)


for name, recipe in MODELS.items():
    model, adapter = build(*recipe)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1)
    state, folder = model.state_dict(), Path(sys.argv[1], name)
    # Its checkpoint manager puts the weights at the top, beside the rest of the state.
    others = {
        "optimizer": {"state.norm.weight.exp_avg": torch.ones(256)},
        "train_state": {"step": 10},
    }
    dcp.save(state | others, checkpoint_id=folder / "step-10", no_dist=True)
    torch.save(adapter.to_hf(state), folder / "expected.pt")
