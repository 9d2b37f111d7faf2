"""Real NeMo on the CPU: loads and exports our imports, and makes imports and adapters of its own.

It takes a JSON list of jobs, and writes each job's failure, if any, beside it.
"""

import contextlib
import json
import sys
import traceback
from pathlib import Path

from without_gpu import patch_megatron_core

LOCAL_NAMES = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
    "mlp.experts.linear_fc1.weight*": "mlp.experts.local_experts.*.linear_fc1.weight",
    "mlp.experts.linear_fc2.weight*": "mlp.experts.local_experts.*.linear_fc2.weight",
}


def local_name(name):
    """NeMo's mappings name the modules of Transformer Engine, which needs a GPU."""
    for fused, local in LOCAL_NAMES.items():
        name = name.replace(fused, local) if isinstance(name, str) else name
    return name


def run_without_gpu():
    patch_megatron_core()
    import torch
    from megatron.core.transformer.transformer_config import TransformerConfig
    from nemo.lightning import io

    check, transform = TransformerConfig.__post_init__, io.apply_transforms

    def check_unfused(config):
        config.apply_rope_fusion = config.persist_layer_norm = config.moe_permute_fusion = False
        config.moe_grouped_gemm, config.moe_token_dispatcher_type = False, "allgather"
        config.use_cpu_initialization = True
        check(config)

    def transform_local(source, target, mapping, transforms=(), **options):
        for it in transforms:
            it.source_key, it.target_key = local_name(it.source_key), local_name(it.target_key)
        mapping = {local_name(old): local_name(new) for old, new in mapping.items()}
        return transform(source, target, mapping=mapping, transforms=transforms, **options)

    TransformerConfig.__post_init__, io.apply_transforms = check_unfused, transform_local
    torch.cuda.Stream, torch.cuda.stream = lambda: None, lambda _: contextlib.nullcontext()
    io.pl._fix_tensors_device = lambda state: state


def save_logits(model, job):
    import torch

    tokens = torch.tensor(job["tokens"])
    with torch.no_grad():
        if job.get("is_bert"):
            found = model.eval()(tokens, torch.ones_like(tokens), torch.zeros_like(tokens))
            # NeMo's forward pass leaves this bias out.
            logits = found["logits"] + model.module.output_layer.bias
        else:
            logits = model.eval()(tokens, torch.arange(tokens.shape[1]).expand_as(tokens))
    torch.save(logits, job["logits"])


def load(job):
    from nemo.lightning import io

    save_logits(io.ModelConnector().nemo_load(Path(job["source"]))[0], job)


def export(job):
    from nemo.collections import llm

    llm.export_ckpt(Path(job["source"]), "hf", Path(job["output"]))


def import_(job):
    from nemo.collections import llm

    model_class = getattr(llm, job["class"])
    importer = model_class.importer(f"hf://{job['source']}")
    if job.get("is_bert"):
        importer.type = "pretraining"
    importer(Path(job["output"]))


def adapt(job):
    """Gives a base random adapters, and saves them with NeMo's own adapter writer."""
    import torch
    from nemo.collections.llm import peft
    from nemo.lightning import io
    from nemo.lightning.pytorch.callbacks.peft import WrappedAdapterIO

    connector = io.ModelConnector()
    model, trainer = connector.nemo_load(Path(job["source"]))
    transform = getattr(peft, job["class"])(dim=4, alpha=6)
    model.model_transform, model.__io__.model_transform = transform, transform.__io__
    model.trainer = trainer
    transform(model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".adapter." in name:
                parameter.add_(0.1 * torch.randn_like(parameter))
    save_logits(model, job)

    transform.set_params_to_save(trainer)
    writer = WrappedAdapterIO(trainer.strategy.checkpoint_io, transform)
    writer.model_ckpt_path = job["source"]
    trainer.strategy._checkpoint_io = writer
    connector.nemo_save(Path(job["output"]), trainer)


if __name__ == "__main__":
    run_without_gpu()
    file, failures = Path(sys.argv[1]), {}
    for name, job in json.loads(file.read_text()).items():
        try:
            globals()[job["do"]](job)
        except Exception:
            failures[name] = traceback.format_exc()
    file.with_name("failures.json").write_text(json.dumps(failures, indent=1))
