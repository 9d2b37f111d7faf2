"""Saves a sharded model on 4 ranks in each way that gives every rank its own file.

`whole.pt` has the weights. The names of the files are those of verl's checkpoint manager.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp, get_rank
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from support.ranks import run_ranks


def build():
    """On 4 ranks, 11 rows are uneven, and 5 rows and 1 row leave ranks with none."""
    torch.manual_seed(0)
    model = nn.Module()
    model.embedding, model.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
    model.head.weight = model.embedding.weight
    model.up, model.down, model.value = nn.Linear(6, 16), nn.Linear(16, 5), nn.Linear(6, 1)
    model.register_buffer("scalar", torch.tensor(3.0))
    model.register_buffer("counts", torch.arange(4.0))
    model.forward = lambda: None
    return model


def save(state, folder, step=1):
    folder.mkdir(parents=True, exist_ok=True)
    ending = f"world_size_4_rank_{get_rank()}.pt"
    torch.save(state, folder / f"model_{ending}")
    torch.save({"lr_scheduler": {"last_epoch": step}}, folder / f"extra_state_{ending}")


def work(folder):
    flat = init_device_mesh("cpu", (4,), mesh_dim_names=("fsdp",))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    save(fsdp.fully_shard(build(), mesh=square).state_dict(), folder / "fsdp2-hybrid")
    state = fsdp.fully_shard(build(), mesh=flat).state_dict()
    save(state, folder / "fsdp2")
    for step in (9, 10):
        actor = folder / f"run/global_step_{step}/actor"
        save(state | {"counts": state["counts"] + step - 9}, actor, step)
        moments = {"state": {0: {"exp_avg": state["up.weight"] * 3}}}
        torch.save(moments, actor / f"optim_world_size_4_rank_{get_rank()}.pt")

    hybrid = fsdp.ShardingStrategy.HYBRID_SHARD
    for name, options in {
        "fsdp1": {"device_mesh": flat},
        "fsdp1-hybrid": {"device_mesh": square, "sharding_strategy": hybrid},
        "fsdp1-no-mesh": {},
    }.items():
        model = fsdp.FullyShardedDataParallel(build(), device_id=torch.device("cpu"), **options)
        with model.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
            save(model.state_dict(), folder / name)

    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    model = parallelize_module(build(), square["fsdp"], plan)
    save(fsdp.fully_shard(model, mesh=square["ddp"]).state_dict(), folder / "fsdp2-tp")
    shuffled = torch.distributed.DeviceMesh("cpu", [[0, 2], [1, 3]])
    plain = build().state_dict()
    cut = {
        name: distribute_tensor(it, shuffled, [Shard(0), Shard(it.ndim - 1)], src_data_rank=None)
        for name, it in plain.items()
        if it.ndim
    }
    save(plain | cut, folder / "two-axes")
    save({"sum": DTensor.from_local(torch.ones(3), flat, [Partial()])}, folder / "partial")

    # The writer refuses tied tensors.
    state = {name: it.clone() for name, it in state.items()}
    files = {name: 1 + ("up." in name) for name in state}
    for name, options in {
        "writer-shards": {},
        "writer-two-files": {"fqn_to_index_mapping": files},
        "writer-consolidated": {"enable_consolidation": True},
    }.items():
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True, **options)
        dcp.save(state, storage_writer=writer)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "writer-overwritten"))
    dcp.save({"up.weight": state["up.weight"]}, storage_writer=writer)
    if get_rank() == 0:
        torch.save(plain, folder / "whole.pt")
        writer = dcp.HuggingFaceStorageWriter(str(folder / "writer-default"))
        untied = {name: it.clone() for name, it in plain.items()}
        dcp.save(untied, storage_writer=writer, no_dist=True)
    return "done"


if __name__ == "__main__":
    assert run_ranks(4, work, Path(sys.argv[1])) == ["done"] * 4
