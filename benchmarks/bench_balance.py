"""How long ranks wait for the slowest, with and without `balance`, and what it costs the loader.

The packs and the loader are real. The time of a model is simulated from the sequences in each
batch, so no GPU is needed.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import trainio
from harness import ROOT, print_table

MAX_SLOWEST = 1.05
EOS_ID = 2


def samples(num_tokens: int, pack_size: int) -> Iterator[dict[str, Any]]:
    """Log-normal lengths with median 1,500 and sigma 1.3. One over the pack size is cut to it."""
    random = np.random.default_rng(0)
    while num_tokens > 0:
        length = int(np.clip(random.lognormal(np.log(1500), 1.3), 2, pack_size))
        ids = [*random.integers(10, 1000, length - 1).tolist(), EOS_ID]
        num_tokens -= length
        yield {"input_ids": ids, "labels": ids}


def steps_of(loader: trainio.Loader, num_steps: int) -> Iterator[list[dict[str, Any]]]:
    return islice(chain.from_iterable(map(trainio.Loader.steps, repeat(loader))), num_steps)


def sums_of_powers(loader: trainio.Loader, num_steps: int) -> NDArray[np.float64]:
    """For each step and micro batch, the sums of its sequences' lengths and of their squares."""

    def sums(batch: dict[str, Any]) -> list[float]:
        lengths = np.diff(batch["cu_seq_lens_q"]).astype(float)
        return [lengths.sum(), (lengths**2).sum()]

    return np.array([list(map(sums, step)) for step in steps_of(loader, num_steps)])


def milliseconds_per_step(loader: trainio.Loader, num_steps: int, *, counts: bool) -> float:
    started = time.perf_counter()
    for _ in steps_of(loader, num_steps):
        _ = counts and loader.step_counts
    return (time.perf_counter() - started) / num_steps * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--pack-size", type=int, default=32_768)
    parser.add_argument("--packs-per-rank", type=int, default=4)
    parser.add_argument("--packs", type=int, default=1000, help="about how many the file has")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path, tokenizer = Path(folder, "packs.parquet"), ROOT / "examples" / "tokenizer"
        rows = samples(args.packs * args.pack_size, args.pack_size)
        trainio.pack(rows, path, tokenizer=tokenizer, pack_size=args.pack_size)
        dataset = trainio.PackedDataset(path)

        def loader(rank: int, balance: bool) -> trainio.Loader:
            return trainio.Loader(
                dataset,
                micro_batch_size=1,
                global_batch_size=args.ranks * args.packs_per_rank,
                dp_rank=rank,
                dp_size=args.ranks,
                balance=balance,
            )

        sums = {
            balance: np.array(
                [sums_of_powers(loader(rank, balance), args.steps) for rank in range(args.ranks)]
            )
            for balance in (False, True)
        }
        uses = {"Batches alone": (0, 0), "`step_counts`": (0, 1), "`balance` as well": (1, 1)}
        times = {
            name: milliseconds_per_step(loader(0, bool(balance)), args.steps, counts=bool(counts))
            for name, (balance, counts) in uses.items()
        }

    table, slowest = [], {}
    for hidden_size in (1024, 4096, 8192):
        for balance, found in sums.items():
            costs = found @ [6 * hidden_size, 1]
            mean = costs.sum(2).mean(0)
            by_step, by_batch = costs.sum(2).max(0) / mean, costs.max(0).sum(1) / mean
            slowest[hidden_size, balance] = by_step.mean()
            ratios = [by_step.mean(), by_step.max(), by_batch.mean()]
            table.append([f"{hidden_size:,}", balance, *(f"{it:.3f}" for it in ratios)])
    method = (
        f"{args.ranks} ranks with {args.packs_per_rank} packs of {args.pack_size:,} tokens each, "
        f"{args.steps} steps over {len(dataset):,} packs. A sequence of n tokens costs "
        "n * (n + 6 * hidden size). Figures are the slowest rank over the mean."
    )
    header = ["Hidden size", "`balance`", "Mean of steps", "Worst step", "Waiting at each batch"]
    print_table("Balancing ranks", method, header, table)
    print_table(
        "The loader's time",
        "One rank takes its steps as fast as it can. A trainer hides this time behind its own.",
        ["Use", "Milliseconds for each step"],
        [[name, f"{it:.1f}"] for name, it in times.items()],
    )
    verdict = "met" if slowest[4096, True] <= MAX_SLOWEST else "missed"
    print(f"\nThe target of {MAX_SLOWEST} at a hidden size of 4,096 is {verdict}.")


if __name__ == "__main__":
    main()
