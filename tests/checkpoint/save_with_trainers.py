"""Trains a tiny Llama on 3 ranks with DeepSpeed, `Trainer` and FSDP.

Beside each run NAME, NAME.pt has the weights of the live model.
"""

import copy
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from support import ROOT
from support.ranks import run_ranks

os.environ["DS_ACCELERATOR"] = "cpu"
sys.path.append(str(ROOT / ".venvs/deepspeed"))

import deepspeed
import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import save_fsdp_model
from deepspeed.utils import safe_get_full_fp32_param
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

# It would start a compiler.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
# DeepSpeed allows float16 only on CPUs with instructions for it, but torch computes it on any.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 1}}
BUCKETS = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
RUNS = {
    "stage0": ({"stage": 0}, {}),
    "stage1": ({"stage": 1}, BF16),
    "stage1-fp32-gradients": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2-fp32": ({"stage": 2}, {}),
    "stage2-fp16": ({"stage": 2}, FP16),
    "stage2-aligned": ({"stage": 2, "parameter_alignment": True}, BF16),
    "stage2-round-robin": ({"stage": 2, "round_robin_gradients": True}, {}),
    "stage3": ({"stage": 3, "sub_group_size": 1000}, BF16),
    "stage3-fp32": ({"stage": 3}, {}),
}


def build():
    """A tied head, a frozen tensor, and sizes that neither 3 nor 8 divides."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=101,
        hidden_size=20,
        intermediate_size=23,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
    )
    model = LlamaForCausalLM(config)
    model.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    return model


def live_weights(model):
    weights = {name: buffer.clone() for name, buffer in model.state_dict().items()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # In float32 the parameter itself is compared. DeepSpeed's function gives the wrong
        # elements with `round_robin_gradients`.
        has_master = parameter.requires_grad and parameter.dtype != torch.float32
        master = safe_get_full_fp32_param(parameter) if has_master else None
        with deepspeed.zero.GatheredParameters([parameter]):
            weights[name] = (parameter if master is None else master).detach().clone()
    return weights


def train(folder, zero, others):
    model, rank = build(), torch.distributed.get_rank()
    if zero["stage"] != 2:
        model.register_buffer("counter", torch.arange(5))
    trained = [it for it in model.parameters() if it.requires_grad]
    groups = [{"params": [it for it in trained if it.ndim == ndim]} for ndim in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero | BUCKETS, **others}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups, lr=1e-2), config=copy.deepcopy(config)
    )
    torch.manual_seed(rank)
    for _ in range(2):
        ids = torch.randint(101, (2, 8))
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        engine.save_checkpoint(str(folder))
    if folder.name == "stage3":
        engine.save_checkpoint(f"{folder}-unfrozen", "best", exclude_frozen_parameters=True)
    weights = live_weights(model)
    if rank == 0:
        torch.save(weights, f"{folder}.pt")
        model.config.save_pretrained(folder)


def train_with_trainer(folder):
    config = {
        "zero_optimization": {"stage": 3, **BUCKETS},
        "train_micro_batch_size_per_gpu": "auto",
    }
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], MASTER_PORT="29500")
    model = build()
    arguments = TrainingArguments(
        folder, max_steps=2, optim="adamw_torch", deepspeed=config, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(101, (48, 8))]
    Trainer(model, arguments, train_dataset=rows).train()
    weights = live_weights(model)
    if torch.distributed.get_rank() == 0:
        torch.save(weights, f"{folder}.pt")


def train_with_fsdp(folder):
    model, rank = build(), torch.distributed.get_rank()
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    ids = torch.randint(101, (2, 8))
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=1e-2).step()
    actor = folder / "verl/global_step_1/actor"
    actor.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), actor / f"model_world_size_3_rank_{rank}.pt")
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    # An `Accelerator` refuses FSDP without a GPU, and the function needs only these of it.
    accelerator = SimpleNamespace(num_processes=3, process_index=rank, is_fsdp2=True)
    save_fsdp_model(plugin, accelerator, model, str(folder / "accelerate"))
    (folder / "accelerate-ranks").mkdir(exist_ok=True)
    save_fsdp_model(plugin, accelerator, model, str(folder / "accelerate-ranks"), use_dcp=False)
    weights = {name: it.full_tensor() for name, it in model.state_dict().items()}
    if rank == 0:
        for place in (actor / "huggingface", folder / "accelerate", folder / "accelerate-ranks"):
            model.config.save_pretrained(place)
        for name in ("verl", "accelerate", "accelerate-ranks"):
            torch.save(weights, folder / f"{name}.pt")


def work(folder):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    for name, (zero, others) in RUNS.items():
        train(folder / name, zero, others)
    train_with_trainer(folder / "trainer")
    train_with_fsdp(folder)
    return "done"


if __name__ == "__main__":
    assert run_ranks(3, work, Path(sys.argv[1])) == ["done"] * 3
