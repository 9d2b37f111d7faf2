"""Converting ZeRO-3 and verl folders, beside zero_to_fp32.py and a script that joins the shards."""

import argparse
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import harness
from harness import ROOT, in_child

WIDTH, MLP_WIDTH, VOCAB_SIZE = 1024, 3072, 32_000
LAYER = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (MLP_WIDTH, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
    **{f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")},
}
DEEPSPEED = ROOT / ".venvs/deepspeed"
Shapes = dict[str, tuple[int, ...]]


def write_config(folder: Path, gigabytes: float) -> Shapes:
    """Write the config of a Llama of that size in float32, and give the shapes of its weights."""
    layer_bytes = 4 * sum(map(math.prod, LAYER.values()))
    num_layers = max(1, round((gigabytes * 1e9 - 8 * VOCAB_SIZE * WIDTH) / layer_bytes))
    import_module("transformers").LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=VOCAB_SIZE,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=num_layers,
        num_attention_heads=8,
    ).save_pretrained(folder)
    shapes: Shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, WIDTH)}
    for layer in range(num_layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": it for name, it in LAYER.items()}
    return shapes | {"model.norm.weight": (WIDTH,), "lm_head.weight": (VOCAB_SIZE, WIDTH)}


def write_zero(folder: str, gigabytes: float, num_ranks: int) -> None:
    """The files of ZeRO-3 without Adam's moments, which neither program reads."""
    torch, step = import_module("torch"), Path(folder, "global_step1")
    shapes = write_config(Path(folder), gigabytes)
    step.mkdir()
    Path(folder, "latest").write_text(step.name)
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes},
        "param_shapes": [{name: torch.Size(shape) for name, shape in shapes.items()}],
        "buffer_names": [],
        "shared_params": {},
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "dp_world_size": num_ranks,
        "global_steps": 1,
    }
    share = sum(math.ceil(math.prod(shape) / num_ranks) for shape in shapes.values())
    for rank in range(num_ranks):
        name = f"zero_pp_rank_{rank}_mp_rank_00"
        state = {"zero_stage": 3, "partition_count": num_ranks}
        optimizer = {"optimizer_state_dict": {**state, "fp32_flat_groups": [torch.rand(share)]}}
        torch.save(optimizer, step / f"bf16_{name}_optim_states.pt")
        torch.save(model, step / f"{name}_model_states.pt")


def write_verl(folder: str, gigabytes: float, num_ranks: int) -> None:
    """Each rank's `DTensor`s. One process plays the ranks in turn, on torch's fake backend."""
    torch, tensors = import_module("torch"), import_module("torch.distributed.tensor")
    store = import_module("torch.testing._internal.distributed.fake_pg").FakeStore
    shapes = write_config(Path(folder, "huggingface"), gigabytes)
    for rank in range(num_ranks):
        torch.distributed.init_process_group("fake", store=store(), rank=rank, world_size=num_ranks)
        mesh = tensors.init_device_mesh("cpu", (num_ranks,), mesh_dim_names=("fsdp",))
        state = {
            name: tensors.empty(shape, device_mesh=mesh, placements=[tensors.Shard(0)])
            for name, shape in shapes.items()
        }
        for tensor in state.values():
            tensor.to_local().uniform_()
        torch.save(state, Path(folder, f"model_world_size_{num_ranks}_rank_{rank}.pt"))
        torch.distributed.destroy_process_group()


def sync(folder: str) -> None:
    for file in Path(folder).iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def zero_to_fp32(source: str, output: str, _num_ranks: int) -> float:
    """The seconds after the imports, until the result is on disk as trainio's is."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.append(str(DEEPSPEED))
    script = import_module("deepspeed.utils.zero_to_fp32")
    started = time.perf_counter()
    script.convert_zero_checkpoint_to_fp32_state_dict(source, output, safe_serialization=True)
    sync(output)
    return time.perf_counter() - started


def load_and_join(source: str, output: str, num_ranks: int) -> float:
    """What verl's merger does, without its cast and its model. It gives the seconds as above."""
    torch, save = import_module("torch"), import_module("safetensors.torch").save_file
    import_module("torch.distributed.tensor")
    started = time.perf_counter()
    files = [Path(source, f"model_world_size_{num_ranks}_rank_{it}.pt") for it in range(num_ranks)]
    ranks: list[dict[str, Any]] = [torch.load(file, weights_only=False) for file in files]
    whole = {name: torch.cat([it.pop(name).to_local() for it in ranks]) for name in list(ranks[0])}
    Path(output).mkdir()
    save(whole, Path(output, "model.safetensors"))
    sync(output)
    return time.perf_counter() - started


LAYOUTS = {
    "ZeRO-3": (write_zero, "`zero_to_fp32.py`", zero_to_fp32),
    "verl": (write_verl, "load and join", load_and_join),
}


def compare(
    folder: Path, layout: str, gigabytes: float, args: argparse.Namespace
) -> list[list[object]]:
    source, ours, other = folder / "source", folder / "ours", folder / "other"
    write, peer_name, peer = LAYOUTS[layout]
    in_child(write, str(source), gigabytes, args.ranks)
    # Each has the folder that it reads, the folder that it writes, and the call.
    contenders: dict[str, tuple[Path, Path, Callable[[], harness.Run]]] = {
        "`trainio convert`": (
            source,
            ours,
            lambda: harness.run([args.binary, "convert", source, ours]),
        ),
        "`cp` + `sync` of the output": (
            ours,
            other,
            lambda: harness.run([*harness.COPY_FOLDER, ours, other]),
        ),
        peer_name: (source, other, lambda: in_child(peer, str(source), str(other), args.ranks)),
    }
    runs: dict[str, list[harness.Run]] = {name: [] for name in contenders}
    for name, (read, written, once) in [*contenders.items()] * args.repeats:
        for old in (written, other):
            shutil.rmtree(old, ignore_errors=True)
        harness.sync_and_cache(read)
        runs[name].append(once())
    # This fails unless the peer's weights equal ours.
    harness.run([args.binary, "diff", ours, other, "--weights-only"])
    timed = [replace(it, seconds=it.report) for it in runs[peer_name]]
    runs[f"{peer_name}, after its imports"] = timed
    seconds = {name: harness.median_seconds(some) for name, some in runs.items()}
    peaks = {name: max(it.peak_mb for it in some) for name, some in runs.items()}
    base = next(iter(seconds.values()))
    return [
        [layout, gigabytes, name, f"{taken:.2f}", f"{taken / base:.1f}", f"{peaks[name]:,.0f}"]
        for name, taken in seconds.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1], help="of the model, in GB")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--folder", help="where to write; it needs room for three times the model")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--binary", type=Path, default=harness.TRAINIO)
    args, rows = parser.parse_args(), []
    for gigabytes in args.sizes:
        for layout in args.layouts:
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                rows += compare(Path(folder), layout, gigabytes, args)
    harness.print_table(
        "Converting a trainer's folder",
        f"A float32 Llama on {args.ranks} ranks, to a Hugging Face folder. The inputs are random "
        "weights in each trainer's layout, with no Adam moments, and the outputs are checked to be "
        "equal. Each run is a fresh process that ends with its output synced, and has its input in "
        f"the page cache as far as it fits. Median of {args.repeats}, in turns. Peak memory counts "
        "mapped pages.",
        ["layout", "GB", "program", "seconds", "times trainio's", "peak MB"],
        rows,
    )


if __name__ == "__main__":
    harness.start(main)
