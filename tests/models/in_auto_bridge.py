"""Runs Megatron-Bridge's own import on the CPU, and saves with its `save_megatron_model`.

Each job has a Hugging Face folder, and may override fields of the config that Bridge makes for it.
The logits go to `logits.pt` beside the saved step.
"""

import copy
import functools
import json
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

from in_bridge import import_bridge
from without_gpu import logits_of, patch_megatron_core, start_rank

BRIDGES = [
    "llama.llama",
    "mistral.mistral",
    "qwen.qwen2",
    "qwen.qwen3",
    "qwen.qwen3_moe",
    "bert.bert",
]
# These choose kernels that a CPU has. The saved config keeps Bridge's own choices.
ON_CPU = {
    "transformer_impl": "local",
    "moe_token_dispatcher_type": "allgather",
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "persist_layer_norm": False,
    "masked_softmax_fusion": False,
    "apply_rope_fusion": False,
    "gradient_accumulation_fusion": False,
}


def import_auto_bridge():
    """Two of Bridge's modules import packages for GPUs that a plain model never calls."""
    import torch

    import_bridge()
    for name in ("training.config", "peft.adapter_wrapper", "peft.lora_merge"):
        import_module(f"megatron.bridge.{name}")
    absent = MagicMock()
    absent.pytorch.Linear = absent.pytorch.ops.Sequential = type("Absent", (torch.nn.Module,), {})
    for user, names in [
        ("peft.lora_layers", ["transformer_engine", "transformer_engine.pytorch"]),
        ("training.checkpointing", ["modelopt.torch.opt.plugins"]),
    ]:
        sys.modules.update(dict.fromkeys(names, absent))
        import_module(f"megatron.bridge.{user}")
        for name in names:
            del sys.modules[name]
    for name in BRIDGES:
        import_module(f"megatron.bridge.models.{name}_bridge")
    return import_module("megatron.bridge.models.conversion.auto_bridge").AutoBridge


def build(config, is_bert):
    from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
    from megatron.core.process_groups_config import ProcessGroupCollection

    config, groups = copy.deepcopy(config), ProcessGroupCollection.use_mpu_process_groups()
    for name, value in ON_CPU.items():
        setattr(config, name, value)
    config.finalize()
    if not is_bert:
        return config.get_builder_cls()(config).build_model(groups)
    config.transformer_layer_spec, config._pg_collection = bert_layer_local_spec, groups
    return config.provide()


def layer_spec(kind, model_config):
    """One of the ways in which a user can ask for the ordinary layer."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    partial = functools.partial(get_gpt_decoder_block_spec, use_transformer_engine=False)
    config = copy.deepcopy(model_config.transformer)
    config.moe_grouped_gemm = False
    modules = partial(config, normalization="RMSNorm").layer_specs[0]
    return {"modules": modules, "partial": partial, "lambda": lambda it: partial(it)}[kind]


def run(auto_bridge, job, tokens):
    import torch

    bridge, is_bert = auto_bridge.from_hf_pretrained(job["source"]), job.get("is_bert", False)
    config = (
        bridge.to_megatron_provider(load_weights=False) if is_bert else bridge.get_model_config()
    )
    config.use_cpu_initialization = True
    imported = build(config, is_bert)
    bridge.load_hf_weights([imported])

    # A training run overrides fields, which may pad the embedding, and then loads the import.
    fields = job.get("fields", {})
    kind = fields.pop("transformer_layer_spec", None)
    for name, value in fields.items():
        setattr(config, name, value)
    model = build(config, is_bert)
    for parameter, loaded in zip(model.parameters(), imported.parameters(), strict=True):
        parameter.data[: len(loaded)] = loaded.data
    if kind:
        config.transformer_layer_spec = layer_spec(kind, config)
    model.model_config = config
    bridge.save_megatron_model([model], job["save"], hf_tokenizer_path=job["source"])
    torch.save(logits_of(model, tokens, is_bert), Path(job["save"], "logits.pt"))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    tokens, jobs = json.loads(file.read_text())
    patch_megatron_core()
    auto_bridge = import_auto_bridge()
    start_rank(file.parent)
    for job in jobs:
        print(job, flush=True)
        run(auto_bridge, job, tokens)
