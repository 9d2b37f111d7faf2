"""`plan_packs` beside seqpacker: speed on many lengths, and the number of packs on real ones."""

import argparse
import json
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import harness

PACK_SIZES = [384, 400, 448, 512, 576, 640, 704, 768, 1024, 1536, 2048, 4096, 8192]
PLANNERS = ["seqpacker", "tight", "first_fit_shuffle", "first_fit_decreasing"]


def write_lengths(chats: str, tokenizer_name: str, path: str) -> None:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(tokenizer_name)
    with Path(chats).open(encoding="utf-8") as lines:
        rows = [json.loads(line)["messages"] for line in lines]
    ids = tokenizer.apply_chat_template(rows, return_dict=False)
    Path(path).write_text(json.dumps([len(sample) for sample in ids]))


def load_lengths(path: str, num_rows: int | None, pack_size: int) -> Any:
    lengths = import_module("numpy").array(json.loads(Path(path).read_text())[:num_rows])
    return lengths[lengths <= pack_size]


def plan(planner: str, lengths: Any, pack_size: int) -> dict[str, float]:
    """Time one call. seqpacker runs best-fit decreasing through its fastest interface."""
    if planner == "seqpacker":
        packer = import_module("seqpacker").Packer(capacity=pack_size, strategy="obfd")
        started = time.perf_counter()
        _, boundaries = packer.pack_flat(lengths)
        return {"seconds": time.perf_counter() - started, "packs": len(boundaries) + 1}
    plan_packs = import_module("trainio").plan_packs
    started = time.perf_counter()
    ours = plan_packs(lengths, pack_size, algorithm=planner)
    return {"seconds": time.perf_counter() - started, "packs": len(ours), "bound": ours.lower_bound}


def time_planner(path: str, planner: str, num_samples: int, pack_size: int) -> object:
    random = import_module("numpy").random.default_rng(0)
    return plan(planner, random.choice(load_lengths(path, None, pack_size), num_samples), pack_size)


def count_packs(path: str, num_rows: int | None, pack_size: int) -> object:
    lengths = load_lengths(path, num_rows, pack_size)
    return {planner: plan(planner, lengths, pack_size) for planner in PLANNERS}


def show_speed(path: str, num_samples: int, repeats: int) -> None:
    def measure(planner: str, pack_size: int) -> harness.Run:
        return harness.median_run(
            lambda: harness.in_child(time_planner, path, planner, num_samples, pack_size),
            repeats,
            key=lambda run: float(run.report["seconds"]),
        )

    rows = []
    for pack_size in (512, 2048, 8192):
        runs = {planner: measure(planner, pack_size) for planner in PLANNERS}
        for planner, run in runs.items():
            seconds, packs = run.report["seconds"], run.report["packs"]
            ratio = runs["seqpacker"].report["seconds"] / seconds
            rows.append(
                [
                    pack_size,
                    planner,
                    f"{seconds:.3f}",
                    f"{ratio:.1f}x",
                    f"{run.peak_mb:.0f}",
                    f"{packs:,}",
                ]
            )
    harness.print_table(
        f"Planning {num_samples:,} lengths",
        f"Lengths drawn from the chats, as int64. One call in a fresh process, median of {repeats}."
        " seqpacker is `obfd` through `pack_flat`. Memory is the whole process's.",
        ["pack size", "planner", "seconds", "speed", "peak MB", "packs"],
        rows,
    )


def show_quality(path: str, num_rows: int | None, pack_sizes: list[int]) -> None:
    rows = []
    for pack_size in pack_sizes:
        report = harness.in_child(count_packs, path, num_rows, pack_size).report
        tight, best_fit = report["tight"], report["seqpacker"]["packs"]
        is_met = tight["packs"] <= min(best_fit, tight["bound"] + max(1, tight["bound"] // 500))
        counts = [tight["bound"], tight["packs"], best_fit, report["first_fit_shuffle"]["packs"]]
        rows.append(
            [pack_size, *counts, f"{tight['seconds'] * 1e3:.0f}", "yes" if is_met else "NO"]
        )
    harness.print_table(
        f"Packs for {f'the first {num_rows:,}' if num_rows else 'all'} chats",
        "Overlong chats are left out. The target: no more packs than best-fit decreasing"
        " (seqpacker's), and within 0.2% or one pack of the proven bound.",
        ["pack size", "bound", "tight", "best fit", "first_fit_shuffle", "tight, ms", "target met"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", help="a JSONL file of `messages`")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--first", type=int, help="also pack only this many of the first chats")
    parser.add_argument("--pack-sizes", type=int, nargs="+", default=PACK_SIZES)
    parser.add_argument("--num-samples", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    harness.download_tokenizers(options.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "lengths.json"))
        harness.in_child(write_lengths, options.chats, options.tokenizer, path)
        show_speed(path, options.num_samples, options.repeats)
        for num_rows in dict.fromkeys([options.first, None]):
            show_quality(path, num_rows, options.pack_sizes)


if __name__ == "__main__":
    harness.start(main)
