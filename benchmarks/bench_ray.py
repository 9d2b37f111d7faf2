"""`tokenize` on a running Ray cluster of two one-CPU nodes, beside two threads of one process."""

import argparse
import importlib
import math
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness import ROOT, Run, download_tokenizers, print_table, run, shifted_lines

sys.path.append(str(ROOT / "tests"))
cluster = importlib.import_module("support.cluster")


def grow(corpus: Path, folder: Path, copies: range) -> None:
    """Adds copies of the corpus, each with its letters rotated so that it has other words."""
    for copy in copies:
        with (folder / f"{copy:03}.jsonl").open("w") as file:
            file.writelines(shifted_lines(corpus, copy))


def tokenize(folder: Path, tokenizer: str, *flags: object) -> tuple[Run, str]:
    """One whole job in a fresh process, and its sidecar, which holds the files' checksums."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    command = [sys.executable, "-m", "trainio", "tokenize", folder / "in", "-o", folder / "out/all"]
    done = run([*command, "--tokenizer", tokenizer, "--json", *flags])
    return done, (folder / "out/all_text_document.trainio.json").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON lines with a `text` key")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seconds", type=float, default=32, help="the least local time")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    download_tokenizers(args.tokenizer)

    with tempfile.TemporaryDirectory() as name:
        folder, num_copies, num_wanted = Path(name), 0, 3
        (folder / "in").mkdir()
        while True:
            grow(args.corpus, folder / "in", range(num_copies, num_wanted))
            num_copies = num_wanted
            # No cluster is running, so its idle processes do not slow this side.
            first, expected = tokenize(folder, args.tokenizer)
            if first.seconds >= args.seconds:
                break
            num_wanted = math.ceil(num_copies * 1.15 * args.seconds / first.seconds)
        local = [first, *(tokenize(folder, args.tokenizer)[0] for _ in range(args.repeats - 1))]
        megabytes = sum(file.stat().st_size for file in (folder / "in").iterdir()) / 1e6

        on_ray = []
        with cluster.private_environment(), cluster.Cluster() as running:
            # Ray's own services are still starting when the nodes first answer.
            time.sleep(5)
            for _ in range(args.repeats):
                done, sidecar = tokenize(folder, args.tokenizer, "--ray", running.address)
                assert sidecar == expected
                on_ray.append(done)

    here, there = (sorted(it.seconds for it in runs)[len(runs) // 2] for runs in (local, on_ray))
    print_table(
        "Tokenizing on Ray",
        f"{megabytes:,.0f} MB with {args.tokenizer}, median of {args.repeats}. A run is the whole"
        " command, joining the cluster included. Both sides share the same 2 cores.",
        ["Where", "Seconds", "MB/s", "Times as long"],
        [
            [where, f"{seconds:.1f}", f"{megabytes / seconds:.1f}", f"{seconds / here:.2f}"]
            for where, seconds in [("One process, 2 threads", here), ("Ray, 2 nodes", there)]
        ],
    )


if __name__ == "__main__":
    main()
