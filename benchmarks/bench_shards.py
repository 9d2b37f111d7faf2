"""Planning and merging as the number of shards grows, with few file descriptors to spare."""

import argparse
import json
import resource
import shutil
import tempfile
from pathlib import Path

from harness import ROOT, TRAINIO, Run, print_table, run

NUM_DESCRIPTORS = 64
NUM_ROWS = 8


def plan_and_run_one(program: Path, folder: Path, num_shards: int) -> Run:
    """Plans a job of one file for each shard, and runs its first shard, which takes no time."""
    (folder / "in").mkdir()
    for index in range(num_shards):
        # The files differ in their ids alone, because `tokenize` refuses copies of one file.
        rows = ({"id": f"{index:06}", "text": f"Row {n} of a shard."} for n in range(NUM_ROWS))
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / "in" / f"{index:06}.jsonl").write_text(text)
    options = ["--tokenizer", ROOT / "examples/tokenizer", "--shard", f"0/{num_shards}", "--json"]
    return run([program, "tokenize", folder / "in", "-o", folder / "first", *options])


def simulate_and_merge(program: Path, folder: Path, num_shards: int) -> Run:
    """All files have the same text, so each shard is a copy of the first with another number."""
    (folder / "shards").mkdir()
    first = folder / "first_text_document"
    record = json.loads(Path(f"{first}.trainio.json").read_text())
    for index in range(num_shards):
        prefix = folder / "shards" / f"{index}_text_document"
        for suffix in (".bin", ".idx"):
            shutil.copyfile(f"{first}{suffix}", f"{prefix}{suffix}")
        record["job"]["shard"]["place"] = f"{index}/{num_shards}"
        Path(f"{prefix}.trainio.json").write_text(json.dumps(record))
    merged = run([program, "merge", folder / "shards", "-o", folder / "merged", "--json"])
    assert merged.report["num_documents"] == num_shards * NUM_ROWS
    return merged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--program", type=Path, default=TRAINIO)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (NUM_DESCRIPTORS, NUM_DESCRIPTORS))

    rows = []
    for count in args.shards:
        row = [f"{count:,}"]
        with tempfile.TemporaryDirectory() as folder:
            for step in (plan_and_run_one, simulate_and_merge):
                done = step(args.program, Path(folder), count)
                each = done.seconds / count * 1e6
                row += [f"{done.seconds:.2f}", f"{each:.0f}", f"{done.peak_mb:.0f}"]
        rows.append(row)
    print_table(
        "Many shards",
        f"One input file for each shard, one fresh process, {NUM_DESCRIPTORS} descriptors.",
        ["Shards", "Planning, s", "µs each", "Peak MB", "Merging, s", "µs each", "Peak MB"],
        rows,
    )


if __name__ == "__main__":
    main()
