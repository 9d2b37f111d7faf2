"""Runs jobs in megatron-core on the CPU: builds a model, loads it, takes its logits, saves it.

A model is built from Megatron-LM's flags: those that the checkpoint has, or the job's own.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from without_gpu import patch_megatron_core

from support import oracle
from support.models import TOKENS, randomise
from support.ranks import run_ranks

DEFAULT_FLAGS = {
    "swiglu": False,
    "bias_gelu_fusion": True,
    "group_query_attention": False,
    "untie_embeddings_and_output_weights": False,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "rotary_seq_len_interpolation_factor": None,
    "num_experts": None,
    "norm_epsilon": 1e-5,
    "apply_layernorm_1p": False,
    "bert_binary_head": False,
}


def core(module):
    return oracle(f"megatron.core.{module}")


def run_without_gpu():
    patch_megatron_core()
    # Of its two norms, only the fused one can be zero-centred.
    fused, plain = core("fusions.fused_layer_norm"), core("transformer.torch_norm").WrappedTorchNorm
    make_plain = plain.__new__
    plain.__new__ = lambda cls, config, hidden_size, eps=1e-5, **_: (
        fused.FusedLayerNorm(config, hidden_size, eps)
        if config.layernorm_zero_centered_gamma
        else make_plain(cls, config, hidden_size, eps)
    )


def build(args, is_bert, stage):
    torch, state = oracle("torch"), core("parallel_state")
    config_class = core("transformer.transformer_config").TransformerConfig
    names = {field.name for field in dataclasses.fields(config_class)}
    fields = {name: value for name, value in vars(args).items() if name in names}
    fields |= {
        "activation_func": torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu,
        "gated_linear_unit": args.swiglu,
        "bias_activation_fusion": args.bias_gelu_fusion and not args.swiglu,
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "num_moe_experts": args.num_experts,
        "layernorm_epsilon": args.norm_epsilon,
        "layernorm_zero_centered_gamma": args.apply_layernorm_1p,
        "use_cpu_initialization": True,
        "moe_token_dispatcher_type": "allgather",
        "params_dtype": torch.float32,
        "pipeline_dtype": torch.float32,
        "bf16": False,
    }
    config = config_class(**fields)
    virtual = {} if stage is None else {"ignore_virtual": False, "vp_stage": stage}
    shared = {
        "config": config,
        "vocab_size": args.padded_vocab_size,
        "max_sequence_length": args.max_position_embeddings,
        "pre_process": state.is_pipeline_first_stage(**virtual),
        "post_process": state.is_pipeline_last_stage(**virtual),
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "parallel_output": False,
        "vp_stage": stage,
    }
    if is_bert:
        return core("models.bert.bert_model").BertModel(
            transformer_layer_spec=core("models.bert.bert_layer_specs").bert_layer_local_spec,
            num_tokentypes=2 if args.bert_binary_head else 0,
            add_binary_head=args.bert_binary_head,
            **shared,
        )
    layers = core("models.gpt.gpt_layer_specs").get_gpt_decoder_block_spec(
        config, use_transformer_engine=False, normalization=config.normalization, vp_stage=stage
    )
    return core("models.gpt").GPTModel(
        transformer_layer_spec=layers,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        **shared,
    )


def forward(model, is_bert):
    torch = oracle("torch")
    tokens = torch.tensor(TOKENS)
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    with torch.no_grad():
        if is_bert:
            types = torch.zeros_like(tokens) if model.add_binary_head else None
            return model.eval()(tokens, torch.ones_like(tokens), types)[0]
        # Given no mask, each layer makes its own, with its window if it has one.
        return model.eval()(tokens, positions, None)


def parallel_sizes(job):
    return {
        f"{kind}_model_parallel_size": job.get(short, 1)
        for kind, short in [("tensor", "tp"), ("pipeline", "pp"), ("expert", "ep")]
    } | {"virtual_pipeline_model_parallel_size": job.get("vp")}


def run_job(job):
    torch, state, saving = oracle("torch"), core("parallel_state"), core("dist_checkpointing")
    flags = job.get("flags") or vars(saving.load_common_state_dict(job["load"])["args"])
    args = argparse.Namespace(**DEFAULT_FLAGS | flags | parallel_sizes(job))
    is_bert = job.get("is_bert", False)
    stages = {f"model{stage}": stage for stage in range(job.get("vp", 0))} or {"model": None}
    models = {key: build(args, is_bert, stage) for key, stage in stages.items()}

    def sharded(**layout):
        return {key: it.sharded_state_dict(metadata=dict(layout)) for key, it in models.items()}

    if "load" in job:
        for key, loaded in saving.load(sharded(), job["load"]).items():
            if key in models:
                models[key].load_state_dict(loaded)
    else:
        randomise(models["model"])
    if "logits" in job:
        logits = forward(models["model"], is_bert)
        if torch.distributed.get_rank() == 0:
            torch.save(logits, job["logits"])
    if "save" not in job:
        return

    root = Path(job["save"])
    step = root / "iter_0000012"
    common = {"args": args, "iteration": 12, "checkpoint_version": 3.0}
    (root / "legacy" / step.name).mkdir(parents=True, exist_ok=True)
    step.mkdir(exist_ok=True)
    torch.distributed.barrier()
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    moment = saving.ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.embedding.word_embeddings.weight", torch.ones(4), (0, rank, size)
    )
    saving.save(sharded(**job.get("layout", {})) | common | {"optimizer": moment}, str(step))

    name = f"mp_rank_{state.get_tensor_model_parallel_rank():02}"
    name += f"_{state.get_pipeline_model_parallel_rank():03}" * ("pp" in job)
    name += f"_{state.get_expert_model_parallel_rank():03}" * ("ep" in job)
    (root / "legacy" / step.name / name).mkdir()
    own = {key: model.state_dict_for_save_checkpoint() for key, model in models.items()}
    own["optimizer"] = {"state": [torch.ones(4)]}
    torch.save(own | common, root / "legacy" / step.name / name / "model_optim_rng.pt")
    for folder in (root, root / "legacy"):
        (folder / "latest_checkpointed_iteration.txt").write_text("12")


def run_jobs(jobs):
    state, sizes = core("parallel_state"), None
    # Each new set of groups leaves its threads behind, so jobs share them.
    for job in sorted(jobs, key=lambda job: str(parallel_sizes(job))):
        if sizes != (sizes := parallel_sizes(job)):
            state.destroy_model_parallel()
            state.initialize_model_parallel(**sizes)
        try:
            run_job(job)
        except Exception as error:
            raise RuntimeError(job) from error
    return "done"


if __name__ == "__main__":
    run_without_gpu()
    core("models.gpt"), core("models.bert.bert_model")
    all_jobs = json.loads(Path(sys.argv[1]).read_text())
    for size in (1, 2):
        jobs = [it for it in all_jobs if max(it.get(k, 1) for k in ("tp", "pp", "ep")) == size]
        assert not jobs or run_ranks(size, run_jobs, jobs) == ["done"] * size
