"""Real NeMo on the CPU: loads and exports our imports, and makes imports and adapters of its own.

It takes a JSON list of jobs, and writes each job's failure, if any, beside it.
"""

import builtins
import contextlib
import copy
import json
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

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


def run_without_transformer_engine():
    """BERT, adapters and windows insist on it, though the local layers can do their work."""
    plain_import = builtins.__import__

    def pretend_for_bert(name, scope=None, *more, **options):
        is_bert = (scope or {}).get("__name__", "").endswith("bert.model.base")
        is_engine = is_bert and name == "transformer_engine"
        return None if is_engine else plain_import(name, scope, *more, **options)

    builtins.__import__ = pretend_for_bert
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from nemo.collections.llm.bert.model import base, bert
    from nemo.collections.llm.peft import lora, utils

    builtins.__import__ = plain_import
    base.get_bert_layer_with_transformer_engine_spec_postln = base.get_bert_layer_local_spec_postln
    specs = base.bert_layer_specs
    specs.bert_layer_with_transformer_engine_spec = specs.bert_layer_local_spec
    # Its own constructor fails on Python 3.11.
    bert.HuggingFaceBertImporter.__init__ = lambda self, *_, **__: None
    bert.HuggingFaceBertImporter.type = "pretraining"
    utils.HAVE_TE, lora.te = False, SimpleNamespace(Linear=None)

    start = DotProductAttention.__init__

    def start_without_window(attention, config, *more, **options):
        config = copy.copy(config)
        config.window_size = None
        start(attention, config, *more, **options)

    DotProductAttention.__init__ = start_without_window


def save_logits(model, job):
    import torch

    tokens = torch.tensor(job["tokens"])
    with torch.no_grad():
        if job.get("is_bert"):
            found = model.eval()(tokens, torch.ones_like(tokens), torch.zeros_like(tokens))
            # NeMo's forward pass leaves this bias out.
            logits = found["logits"] + model.module.output_layer.bias
        else:
            places = torch.arange(tokens.shape[1])
            distances = places[:, None] - places
            reach = (model.config.window_size or [len(places)])[0]
            hidden = ((distances < 0) | (distances > reach))[None, None]
            logits = model.eval()(tokens, places.expand_as(tokens), hidden)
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
    model_class.importer(f"hf://{job['source']}")(Path(job["output"]))


def adapt(job):
    """Gives a base random adapters, and saves them with NeMo's own adapter writer."""
    import torch
    from nemo.collections.llm import peft
    from nemo.lightning import io
    from nemo.lightning.pytorch.callbacks.peft import WrappedAdapterIO

    model, trainer = io.ModelConnector().nemo_load(Path(job["source"]))
    transform = getattr(peft, job["class"])(dim=4, alpha=6)
    model.model_transform, model.__io__.model_transform = transform, transform.__io__
    model.trainer = trainer
    transform(model)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".adapter." in name:
                parameter.copy_(0.1 * torch.randn_like(parameter) + ("magnitude" in name))
    save_logits(model, job)

    transform.set_params_to_save(trainer)
    writer = WrappedAdapterIO(trainer.strategy.checkpoint_io, transform)
    writer.model_ckpt_path = job["source"]
    trainer.strategy._checkpoint_io = writer
    trainer.save_checkpoint(Path(job["output"]))
    writer.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
    context = io.pl.TrainerContext.from_trainer(trainer)
    context.io_dump(Path(job["output"], "context"), yaml_attrs=["model"])


if __name__ == "__main__":
    run_without_gpu()
    run_without_transformer_engine()
    file, failures = Path(sys.argv[1]), {}
    for name, job in json.loads(file.read_text()).items():
        try:
            globals()[job["do"]](job)
        except Exception:
            failures[name] = traceback.format_exc()
    file.with_name("failures.json").write_text(json.dumps(failures, indent=1))
