"""Importing DeepSeek-V3 from FP8: its real widths, and then its real number of tensors."""

import argparse
import functools
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import make_deepseek

import harness
from harness import ROOT, in_child

Rows = list[list[object]]


def write_model(folder: str, gigabytes: float | None) -> int:
    """Without a size, the model is narrow and has all its layers and experts."""
    config = make_deepseek.NARROW if gigabytes is None else make_deepseek.of_size(gigabytes)
    return make_deepseek.write_model(Path(folder), config)


def run_fresh(folder: Path, read: Path, *command: object) -> harness.Run:
    """Run a command that reads `read` and writes `folder/output`."""
    for old in ("output", "cache"):
        shutil.rmtree(folder / old, ignore_errors=True)
    harness.sync_and_cache(read)
    return harness.run(command, env={"TRAINIO_CACHE": str(folder / "cache")})


def measure_widths(folder: Path, gigabytes: float, args: argparse.Namespace) -> Rows:
    source, imported, output = folder / "source", folder / "imported", folder / "output"
    in_child(write_model, str(source), gigabytes)
    fresh = functools.partial(run_fresh, folder)
    ours = [args.binary, "import", source, "--to", "bridge", "-o"]
    fresh(source, *ours, imported)
    size = sum(file.stat().st_size for file in imported.rglob("*") if file.is_file()) / 1e9
    (step,) = imported.glob("iter_*")
    contenders: dict[str, Callable[[], harness.Run]] = {
        "`cp` + `sync` of the output": lambda: fresh(step, *harness.COPY_FOLDER, step, output),
        "`import`": lambda: fresh(source, *ours, output),
    }
    if gigabytes <= args.bridge_up_to:
        peer = [args.bridge, ROOT / "benchmarks/peer_bridge.py", source, output]
        contenders["Bridge"] = lambda: fresh(source, *peer)
    runs = harness.take_turns(contenders, args.repeats)
    seconds = {name: harness.median_seconds(some) for name, some in runs.items()}
    if "Bridge" in runs:
        later = "The same, after its imports"
        runs[later] = runs["Bridge"]
        seconds[later] = statistics.median(run.timed_seconds for run in runs[later])
    copying = next(iter(seconds.values()))
    return [
        [f"{size:.1f}", name, f"{taken:.2f}", f"{taken / copying:.2f}", peak_mb(runs[name])]
        for name, taken in seconds.items()
    ]


def measure_count(folder: Path, args: argparse.Namespace) -> Rows:
    source, imported, output = folder / "source", folder / "imported", folder / "output"
    num_tensors = in_child(write_model, str(source), None).report
    fresh = functools.partial(run_fresh, folder)
    ours = [args.binary, "import", source, "--to", "bridge", "-o"]
    fresh(source, *ours, imported)
    contenders: dict[str, Callable[[], harness.Run]] = {
        "`import`": lambda: fresh(source, *ours, output),
        "`export`": lambda: fresh(imported, args.binary, "export", imported, "-o", output),
    }
    rows: Rows = []
    for name, runs in harness.take_turns(contenders, args.repeats).items():
        cpu = statistics.median(run.cpu_seconds for run in runs)
        seconds = harness.median_seconds(runs)
        rows.append([f"{num_tensors:,}", name, f"{cpu:.2f}", f"{seconds:.2f}", peak_mb(runs)])
    return rows


def peak_mb(runs: list[harness.Run]) -> str:
    return f"{max(run.peak_mb for run in runs):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", help="on the disk to measure; needs 2.5 times the largest size")
    add("--sizes", nargs="*", type=float, default=[3, 10], help="GB of output, from 2")
    add("--repeats", type=int, default=3)
    add("--binary", type=Path, default=harness.TRAINIO, help="the trainio command")
    add("--bridge", default=ROOT / ".venvs/bridge/bin/python", help="a Python that has Bridge")
    add("--bridge-up-to", type=float, default=3, help="the largest size to give Bridge, in GB")
    args, rows = parser.parse_args(), []
    method = f"Each run is a fresh process. Median of {args.repeats}, in turns."
    for gigabytes in args.sizes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            rows += measure_widths(Path(folder), gigabytes, args)
    header = ["GB written", "job", "seconds", "of `cp` + `sync`", "peak MB"]
    harness.print_table("FP8 at DeepSeek-V3's widths, to Bridge in bfloat16", method, header, rows)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        rows = measure_count(Path(folder), args)
    header = ["source tensors", "job", "CPU seconds", "seconds", "peak MB"]
    harness.print_table("61 layers of 256 experts, at a width of 32", method, header, rows)


if __name__ == "__main__":
    harness.start(main)
