"""Two ranks save stacked, tensor-parallel layers with megatron-core's own writer."""

import argparse
import sys
from pathlib import Path

from support import oracle
from support.ranks import run_ranks

torch = oracle("torch")
saving = oracle("megatron.core.dist_checkpointing")
WHOLE = {
    "layers.rows": torch.arange(3 * 6 * 4.0).reshape(3, 6, 4),
    "layers.columns": torch.arange(3 * 4 * 6).reshape(3, 4, 6).bfloat16(),
}


def save(folder):
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    rank = torch.distributed.get_rank()
    state = {"iteration": 12, "args": argparse.Namespace(hidden_size=4)}
    for axis, (key, whole) in enumerate(WHOLE.items()):
        for layer in range(3):
            shard = whole[layer].chunk(2, axis)[rank].clone()
            places = (0, layer, 3), (axis + 1, rank, 2)
            state[f"{key}.{layer}"] = saving.ShardedTensor.from_rank_offsets(
                key, shard, *places, prepend_axis_num=1
            )
    state["extra"] = saving.mapping.ShardedObject("layers._extra_state", None, (2,), (rank,))
    saving.save(state, str(folder))
    return "saved"


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "saved").mkdir()
    assert run_ranks(2, save, folder / "saved") == ["saved"] * 2
    torch.save(WHOLE, folder / "whole.pt")
