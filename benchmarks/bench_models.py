"""Importing and exporting a model, beside `cp` and `sync` of the same folder."""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench_merge import write_inputs

import harness
from harness import TRAINIO, in_child


def measure(folder: Path, gigabytes: float, repeats: int) -> list[list[object]]:
    in_child(write_inputs, str(folder), gigabytes, 1)
    source, imported, output = folder / "base", folder / "imported", folder / "output"
    cache = folder / "cache"

    def fresh(read: Path, *command: object) -> harness.Run:
        for old in (output, cache):
            shutil.rmtree(old, ignore_errors=True)
        harness.sync_and_cache(read)
        return harness.run(command, env={"TRAINIO_CACHE": str(cache)})

    fresh(source, TRAINIO, "import", source, "-o", imported)
    contenders: dict[str, Callable[[], harness.Run]] = {
        "`cp` + `sync`": lambda: fresh(source, *harness.COPY_FOLDER, source, output),
        "`import -o`": lambda: fresh(source, TRAINIO, "import", source, "-o", output),
        "`import` into the cache": lambda: fresh(source, TRAINIO, "import", source),
        "The same again": lambda: harness.run(
            [TRAINIO, "import", source], env={"TRAINIO_CACHE": str(cache)}
        ),
        "`export`": lambda: fresh(imported, TRAINIO, "export", imported, "-o", output),
    }
    runs = harness.take_turns(contenders, repeats).values()
    seconds = [harness.median_seconds(some) for some in runs]
    peaks = [max(run.peak_mb for run in some) for some in runs]
    return [
        [gigabytes, name, f"{taken:.2f}", f"{taken / seconds[0]:.2f}", f"{peak:.0f}"]
        for name, taken, peak in zip(contenders, seconds, peaks, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; needs 3 times the largest size")
    parser.add_argument("--sizes", nargs="*", type=float, default=[1, 10], help="in GB")
    parser.add_argument("--repeats", type=int, default=3)
    args, rows = parser.parse_args(), []
    for gigabytes in args.sizes:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            rows += measure(Path(folder), gigabytes, args.repeats)
    harness.print_table(
        "A bfloat16 Llama to NeMo and back",
        "Each run is a fresh process. An import also hashes its source, and an export checks the "
        f"CRCs. Median of {args.repeats}, in turns.",
        ["GB", "job", "seconds", "of `cp` + `sync`", "peak MB"],
        rows,
    )


if __name__ == "__main__":
    harness.start(main)
