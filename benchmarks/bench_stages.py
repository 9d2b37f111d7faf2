"""How busy `tokenize` keeps its workers, and which stages would limit it on many cores."""

import argparse
import resource
import shutil
import sys
import tempfile
from pathlib import Path

from harness import NUM_CORES, ROOT, TRAINIO, in_child, print_table, run, start

SERIAL_STAGES = ROOT / "target/release/examples/serial_stages"
FORMS = ["corpus.jsonl", "corpus.jsonl.zst", "corpus.jsonl.gz", "corpus.parquet"]


def write_forms(corpus: str, folder: str) -> None:
    """Stores the corpus in each form, with pyarrow's defaults."""
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet

    for name in FORMS[:-1]:
        with pa.output_stream(f"{folder}/{name}") as stream:
            stream.write(Path(corpus).read_bytes())
    pyarrow.parquet.write_table(pyarrow.json.read_json(corpus), f"{folder}/{FORMS[-1]}")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_job(file: Path, args: argparse.Namespace, out: Path) -> tuple[float, float]:
    """The seconds of the fastest run, and those that it took of all cores together."""
    runs = []
    for _ in range(args.repeats):
        shutil.rmtree(out, ignore_errors=True)
        before = cpu_seconds()
        job = run([TRAINIO, "tokenize", file, "--tokenizer", args.tokenizer, "-o", out / "ids"])
        runs.append((job.seconds, cpu_seconds() - before))
    return min(runs)


def time_stages(file: Path, args: argparse.Namespace, out: Path) -> dict[str, float]:
    """The least seconds of each stage."""
    runs = []
    for _ in range(args.repeats):
        shutil.rmtree(out, ignore_errors=True)
        runs.append(run([SERIAL_STAGES, file, args.tokenizer, out / "ids"]).report)
    return {stage: min(it[stage] for it in runs) for stage in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON lines of distinct text, under `text`")
    parser.add_argument("tokenizer", type=Path, help="a folder with a large vocabulary")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not SERIAL_STAGES.exists():
        sys.exit("run this through scripts/benchmark, which builds the `serial_stages` example")
    megabytes, rows = args.corpus.stat().st_size / 1e6, []
    with tempfile.TemporaryDirectory() as name:
        folder, out = Path(name), Path(name) / "out"
        in_child(write_forms, str(args.corpus), name)
        (folder / "line.jsonl").write_text('{"text": "a"}\n')
        start_up, start_up_cpu = time_job(folder / "line.jsonl", args, out)
        for form in FORMS:
            seconds, cpu = time_job(folder / form, args, out)
            stages = time_stages(folder / form, args, out)
            total, slowest = sum(stages.values()), max(stages["reading"], stages["writing"])
            rows.append(
                [
                    f"`{form.removeprefix('corpus')}`",
                    f"{megabytes / (seconds - start_up):.0f}",
                    f"{(cpu - start_up_cpu) / (seconds - start_up):.2f}",
                    *(f"{it / total:.1%}" for it in stages.values()),
                    f"{megabytes / stages['reading']:,.0f}",
                    f"{megabytes / stages['writing']:,.0f}",
                    f"{total / slowest:.0f}",
                ]
            )
    method = (
        f"The first two figures are of the whole job on {NUM_CORES} cores, less its start-up of "
        f"{start_up:.2f} s. The others are of the same stages on one thread. Speeds are in MB of "
        f"JSON lines a second, and each is the best of {args.repeats} runs."
    )
    header = ["Input", "MB/s", "Busy cores", *(stage.capitalize() for stage in stages)]
    header += ["Reading's MB/s", "Writing's MB/s", "Cores that can be kept busy"]
    print_table("The stages of tokenizing", method, header, rows)


if __name__ == "__main__":
    start(main)
