"""Saves a model and its optimizer from two ranks, with Accelerate's own functions for FSDP."""

import sys
from types import SimpleNamespace

import torch
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model, save_fsdp_optimizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support.ranks import run_ranks


def save(folder: str) -> str:
    PartialState(cpu=True)
    model = torch.nn.Linear(8, 8)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    # An `Accelerator` refuses FSDP without a GPU, and the functions need only these of it.
    rank = torch.distributed.get_rank()
    accelerator = SimpleNamespace(num_processes=2, process_index=rank, is_fsdp2=True)
    save_fsdp_model(plugin, accelerator, model, folder)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)
    return "saved"


if __name__ == "__main__":
    assert run_ranks(2, save, sys.argv[1]) == ["saved"] * 2
