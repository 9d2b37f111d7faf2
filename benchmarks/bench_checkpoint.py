"""Converting, inspecting, loading and saving checkpoints, beside `cp` and torch."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import harness
from harness import TRAINIO, in_child, memory_mb

WIDTH = 1024
LAYER_BYTES = 2 * WIDTH * 2 * WIDTH


def build_model(gigabytes: float) -> Any:
    """bfloat16 weights, half of them in one tensor and the rest in tensors of 4 MiB."""
    torch = import_module("torch")
    num_layers = round(gigabytes * 1e9 / 2 / LAYER_BYTES)
    # No two pages are alike, in case the disk compresses or deduplicates.
    noise = torch.randn(2 * WIDTH, WIDTH).bfloat16()
    embedding = torch.empty(num_layers, 2 * WIDTH, WIDTH, dtype=torch.bfloat16)
    for index in range(num_layers):
        torch.mul(noise, 1 + index / 7, out=embedding[index])
    tensors = [embedding.view(-1, WIDTH), *(-layer for layer in embedding)]
    return torch.nn.ParameterList(tensors)


def write_file(gigabytes: float, path: str) -> None:
    import_module("torch").save(build_model(gigabytes).state_dict(), path)
    os.sync()


def show_files(args: argparse.Namespace, folder: Path) -> None:
    source, copy, converted = folder / "a.pt", folder / "b.pt", folder / "b.safetensors"
    listing = (
        "import sys, torch; state = torch.load(sys.argv[1], mmap=True);"
        "[print(name, it.shape, it.dtype) for name, it in state.items()]"
    )

    def fresh(*command: object) -> harness.Run:
        for output in (copy, converted):
            output.unlink(missing_ok=True)
        os.sync()
        return harness.run(command)

    rows = []
    for gigabytes in args.file_sizes:
        in_child(write_file, gigabytes, str(source))
        contenders = {
            "`cp` + `sync`": lambda: fresh(
                "sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', source, copy
            ),
            "`trainio convert`": lambda: fresh(TRAINIO, "convert", source, converted),
            "Python with torch": lambda: harness.run([sys.executable, "-c", listing, source]),
            "`trainio inspect`": lambda: harness.run([TRAINIO, "inspect", source]),
        }
        runs = harness.take_turns(contenders, args.repeats)
        seconds = [harness.median_seconds(some) for some in runs.values()]
        ratios = ["", f"{seconds[1] / seconds[0]:.2f} of the time"]
        ratios += ["", f"{seconds[2] / seconds[3]:,.0f}x faster"]
        for (name, some), time_taken, ratio in zip(runs.items(), seconds, ratios, strict=True):
            peak = max(run.peak_mb for run in some)
            rows.append([gigabytes, name, f"{time_taken:.3f}", ratio, f"{peak:.0f}"])
    harness.print_table(
        "A `.pt` file to safetensors, and listing it",
        "One tensor is half the file. Each run is a fresh process, with the source in the page "
        "cache as far as it fits. Only trainio checks the CRCs. Torch lists with `mmap=True`. "
        f"Median of {args.repeats}, in turns. Peak memory counts mapped pages.",
        ["GB", "program", "seconds", "ratio", "peak MB"],
        rows,
    )


def time_loads(gigabytes: float, path: str, repeats: int) -> dict[str, list[float]]:
    torch, model = import_module("torch"), build_model(gigabytes)
    load_into = import_module("trainio.checkpoint").load_into
    ways: dict[str, Callable[[], object]] = {
        "`load_into`": lambda: load_into(model, path),
        "`torch.load` + `load_state_dict`": lambda: model.load_state_dict(torch.load(path)),
        "The same with `mmap=True`": lambda: model.load_state_dict(torch.load(path, mmap=True)),
    }
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
    for name, load in [*ways.items()] * repeats:
        harness.forget_peak_memory()
        before, started = memory_mb("VmRSS"), time.perf_counter()
        load()
        found[name].append((time.perf_counter() - started, memory_mb("VmHWM") - before))
    return {
        name: [statistics.median(it[0] for it in some), max(it[1] for it in some)]
        for name, some in found.items()
    }


def time_saves(gigabytes: float, folder: str, way: str, repeats: int) -> list[list[float]]:
    """For each save, how long the call takes and how long until it is on disk."""
    model, dcp = build_model(gigabytes), import_module("torch.distributed.checkpoint")
    run = import_module("trainio.checkpoint").Run(folder)
    writer = dcp.FileSystemWriter(folder, cache_staged_state_dict=True) if way == "cached" else None
    torch, times = import_module("torch"), []
    if not torch.cuda.is_available():
        # The cached buffers ask to be pinned, which takes a GPU.
        torch.Tensor.pin_memory = lambda tensor: tensor
    for step in range(1 + repeats):
        started = time.perf_counter()
        if way == "trainio":
            run.save(step, {"model": model})
            finish = run.wait
        else:
            state = {"model": model.state_dict()}
            finish = dcp.async_save(state, checkpoint_id=folder, storage_writer=writer).result
        stall = time.perf_counter() - started
        finish()
        times.append([stall, time.perf_counter() - started])
        shutil.rmtree(folder)
        os.sync()
    return times


def show_models(args: argparse.Namespace, folder: Path) -> None:
    loads, saves, path = [], [], str(folder / "a.pt")
    ways = {"`Run.save`": "trainio", "`dcp.async_save`": "default", "With cached buffers": "cached"}
    for gigabytes in args.model_sizes:
        in_child(write_file, gigabytes, path)
        found = in_child(time_loads, gigabytes, path, args.repeats).report
        for name, (seconds, added) in found.items():
            ratio = seconds / found["`load_into`"][0]
            loads.append([gigabytes, name, f"{seconds:.2f}", f"{ratio:.1f}", f"{added:,.0f}"])
        Path(path).unlink()
        stalls = []
        for name, way in ways.items():
            first, *later = in_child(time_saves, gigabytes, f"{path}.d", way, args.repeats).report
            stall, total = (statistics.median(column) for column in zip(*later, strict=True))
            stalls.append(stall)
            times = (f"{seconds:.2f}" for seconds in (first[0], stall, total))
            saves.append([gigabytes, name, *times, f"{stall / stalls[0]:.1f}"])
    harness.print_table(
        "Loading into a model",
        f"The file is in the page cache. Median of {args.repeats}, in turns in one process.",
        ["GB", "way", "seconds", "ratio", "MB beyond the model"],
        loads,
    )
    harness.print_table(
        "Saving in the background",
        "A stall is the time until the call returns. The first save also allocates its buffers; "
        f"the other columns are medians of the next {args.repeats}. Without a GPU, torch's "
        "cached buffers are not pinned.",
        ["GB", "way", "first stall", "stall", "until written", "stall ratio"],
        saves,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; needs twice the largest size")
    parser.add_argument("--file-sizes", nargs="*", type=float, default=[1, 10], help="in GB")
    parser.add_argument("--model-sizes", nargs="*", type=float, default=[1, 4], help="in GB")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for show, sizes in ((show_files, args.file_sizes), (show_models, args.model_sizes)):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            if sizes:
                show(args, Path(folder))


if __name__ == "__main__":
    harness.start(main)
