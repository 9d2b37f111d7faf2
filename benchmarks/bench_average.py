"""Averaging four checkpoints, beside mergekit's linear merge."""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from bench_merge import write_inputs

import harness
from harness import ROOT, TRAINIO, in_child

NUM_INPUTS = 4


def compare(folder: Path, gigabytes: float, args: argparse.Namespace) -> list[list[object]]:
    inputs, output = folder / "inputs", folder / "output"
    sources = [inputs / str(number) / "base" for number in range(NUM_INPUTS)]
    for source in sources:
        source.parent.mkdir(parents=True)
        in_child(write_inputs, str(source.parent), gigabytes, 1)
    ours = [args.binary, "average", *sources, "-o", output]
    peer = [args.mergekit, ROOT / "benchmarks/peer_mergekit.py", output, *sources]

    def once(command: list[object]) -> harness.Run:
        shutil.rmtree(output, ignore_errors=True)
        harness.sync_and_cache(inputs)
        return harness.run(command)

    runs = harness.take_turns(
        {
            "`cp` + `sync` of one input": lambda: once([*harness.COPY_FOLDER, sources[0], output]),
            "`trainio average`": lambda: once(ours),
            "mergekit": lambda: once(peer),
        },
        args.repeats,
    )
    # mergekit ran last, so `output` holds its result.
    if gigabytes <= 1:
        harness.run([*ours[:-1], folder / "ours"])
        harness.run([args.binary, "diff", folder / "ours", output, "--weights-only"])
    timed = [replace(it, seconds=it.timed_seconds) for it in runs["mergekit"]]
    runs["mergekit, after its imports"] = timed
    base = harness.median_seconds(runs["`trainio average`"])
    rows: list[list[object]] = []
    for name, some in runs.items():
        taken, peak = harness.median_seconds(some), max(it.peak_mb for it in some)
        rows.append([gigabytes, name, f"{taken:.2f}", f"{taken / base:.1f}", f"{peak:,.0f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[1], help="of one input, in GB")
    parser.add_argument("--folder", help="where to write; it needs room for five times an input")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--binary", type=Path, default=TRAINIO)
    parser.add_argument(
        "--mergekit",
        type=Path,
        default=ROOT / ".venvs/mergekit/bin/python",
        help="a Python that has mergekit",
    )
    args, rows = parser.parse_args(), []
    for gigabytes in args.sizes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            rows += compare(Path(folder), gigabytes, args)
    harness.print_table(
        "Averaging checkpoints",
        f"{NUM_INPUTS} bfloat16 Llamas with equal weights. mergekit runs `linear` in float32 and "
        "writes bfloat16, and up to 1 GB the two results are checked to be equal bit for bit. Each "
        "run is a fresh process that ends with its output synced, and has the inputs in the page "
        f"cache as far as they fit. Median of {args.repeats}, in turns. Peak memory counts mapped "
        "pages.",
        ["GB of one input", "program", "seconds", "times trainio's", "peak MB"],
        rows,
    )


if __name__ == "__main__":
    harness.start(main)
