"""Opening the index of a large distributed checkpoint, beside torch."""

import argparse
import math
import pickle
import tempfile
import time
from importlib import import_module
from pathlib import Path

import harness
from harness import TRAINIO, in_child

WIDTH, MLP_WIDTH, KV_WIDTH, VOCAB_SIZE, NUM_LAYERS = 8192, 28_672, 1024, 128_256, 80
LAYER = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KV_WIDTH, WIDTH),
    "self_attn.v_proj": (KV_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
STATES = ("model.{}.weight", "optim.state.{}.weight.exp_avg", "optim.state.{}.weight.exp_avg_sq")


def shapes() -> dict[str, tuple[int, ...]]:
    """The tensors of Llama 3 70B and of its Adam."""
    weights: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (VOCAB_SIZE, WIDTH),
        "model.norm": (WIDTH,),
        "lm_head": (VOCAB_SIZE, WIDTH),
    }
    for layer in range(NUM_LAYERS):
        weights |= {f"model.layers.{layer}.{name}": shape for name, shape in LAYER.items()}
    return {state.format(name): shape for state in STATES for name, shape in weights.items()}


def write_index(folder: str, num_ranks: int) -> int:
    """Write the index as FSDP's ranks would, beside sparse data files. Return its chunk count."""
    import_module("gc").disable()
    torch, classes = import_module("torch"), import_module("torch.distributed.checkpoint.metadata")
    place = import_module("torch.distributed.checkpoint.filesystem")._StorageInfo
    properties, places = classes.TensorProperties(torch.float32), {}
    tensors = {
        name: classes.TensorStorageMetadata(properties, torch.Size(shape), [])
        for name, shape in shapes().items()
    }
    for rank in range(num_ranks):
        file, end = f"__{rank}_0.distcp", 0
        # Each rank sends its own copy of every name.
        for name, (num_rows, *rest) in shapes().items():
            share = math.ceil(num_rows / num_ranks)
            start = min(rank * share, num_rows)
            offsets, sizes = [start] + [0] * len(rest), [min(share, num_rows - start), *rest]
            chunk = classes.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            tensors[name].chunks.append(chunk)
            length = 4 * math.prod(sizes) + 1577
            places[classes.MetadataIndex(name, offsets, rank)] = place(file, end, length)
            end += length
        with Path(folder, file).open("wb") as data:
            data.truncate(end)
    with Path(folder, ".metadata").open("wb") as index:
        pickle.dump(classes.Metadata(tensors, storage_data=places), index)
    return num_ranks * len(tensors)


def open_with_torch(folder: str) -> dict[str, float]:
    reader = import_module("torch.distributed.checkpoint").FileSystemReader(folder)
    started = time.perf_counter()
    metadata = reader.read_metadata()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "num_tensors": len(metadata.state_dict_metadata)}


def compare(folder: str, num_ranks: int, args: argparse.Namespace) -> list[list[object]]:
    num_chunks = in_child(write_index, folder, num_ranks).report
    contenders = {
        "`trainio inspect`": lambda: harness.run([args.binary, "inspect", folder, "--json"]),
        "torch's `read_metadata`, after its imports": lambda: in_child(open_with_torch, folder),
    }
    size, rows = Path(folder, ".metadata").stat().st_size, []
    for name, runs in harness.take_turns(contenders, args.repeats).items():
        run = harness.median_of(runs, lambda it: it.timed_seconds)
        assert run.report["num_tensors"] == len(shapes()), name
        sizes = [num_ranks, f"{num_chunks:,}", f"{size / 1e6:,.0f}"]
        rows.append([*sizes, name, f"{run.timed_seconds:.1f}", f"{run.peak_mb:,.0f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[512])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--binary", type=Path, default=TRAINIO)
    args, rows = parser.parse_args(), []
    for num_ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(folder, num_ranks, args)
    harness.print_table(
        "Opening a large distributed checkpoint",
        "The index of Llama 3 70B with Adam under FSDP, built from torch's classes, with a chunk "
        "of each tensor on each rank. The data files are sparse, and neither program reads them. "
        "trainio's time is that of the whole command, which also checks that the chunks cover each "
        f"tensor and lie inside their files. Median of {args.repeats}, in turns.",
        ["ranks", "chunks", "index MB", "program", "seconds", "peak MB"],
        rows,
    )


if __name__ == "__main__":
    harness.start(main)
