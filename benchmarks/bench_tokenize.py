"""Text to Megatron files: trainio's whole job beside other engines' encoding alone."""

import argparse
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from harness import (
    NUM_CORES,
    Run,
    add_tokenizers_1_option,
    median_of,
    print_table,
    run_peer_encoder,
    run_tokenize,
    shifted_lines,
    take_turns,
)

TOKENIZERS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "BERT": "google-bert/bert-base-uncased",
    "T5": "google-t5/t5-small",
}
# A run this long is steady enough, and too dear to repeat.
LONG_RUN_SECONDS = 3


@dataclass(frozen=True)
class Peer:
    engine: str
    python: Path
    max_bytes: float = math.inf


@cache
def tokenizer_file(name: str) -> str:
    """Downloads in another process, because our runs inherit this one's peak memory."""
    code = (
        "import sys, huggingface_hub as hub;"
        "print(hub.snapshot_download(sys.argv[1], allow_patterns='*.json', ignore_patterns='*/*'))"
    )
    folder = subprocess.check_output([sys.executable, "-c", code, TOKENIZERS[name]], text=True)
    return f"{folder.strip()}/tokenizer.json"


def run_trainio(corpus: Path, name: str, folder: Path, workers: int = NUM_CORES) -> Run:
    tokenizer_file(name)
    return run_tokenize(corpus, TOKENIZERS[name], folder / "out/corpus", workers)


def run_peer(peer: Peer, corpus: Path, name: str, folder: Path) -> Run:
    file, ours = tokenizer_file(name), folder / "out/corpus_text_document.bin"
    return run_peer_encoder(peer.python, peer.engine, file, corpus, peer.max_bytes, ours)


def median_runs(contenders: Mapping[str, Callable[[], Run]], repeats: int) -> dict[str, Run]:
    runs = take_turns(contenders, repeats, lambda it: it.timed_seconds >= LONG_RUN_SECONDS)
    return {name: median_of(some, lambda it: it.timed_seconds) for name, some in runs.items()}


def compare(corpus: Path, args: argparse.Namespace, folder: Path, prefix_mb: float) -> None:
    num_bytes, python, rows = corpus.stat().st_size, Path(sys.executable), []
    for name in args.tokenizers:
        # 1.0 is slow for WordPiece and Unigram. A prefix would be unfair to its cache for BPE.
        is_bpe = name in ("GPT-2", "SmolLM2")
        peers = {
            "tokenizers 0.23": Peer("tokenizers", python, prefix_mb * 1e6),
            "tokenizers 1.0": Peer(
                "tokenizers", args.tokenizers_1, math.inf if is_bpe else 2e6 * prefix_mb
            ),
        }
        if name == "GPT-2":
            peers |= {engine: Peer(engine, python) for engine in ("gigatoken", "fastokens")}
        contenders = {"trainio": partial(run_trainio, corpus, name, folder)} | {
            label: partial(run_peer, peer, corpus, name, folder)
            for label, peer in peers.items()
            if label not in args.skip
        }
        results = median_runs(contenders, args.repeats)
        our_speed = num_bytes / results["trainio"].seconds
        for label, result in results.items():
            num_read = result.report.get("num_bytes", num_bytes)
            speed = num_read / result.timed_seconds
            sizes = [f"{num_read / 1e6:.1f}", f"{result.timed_seconds:.2f}", f"{speed / 1e6:.1f}"]
            same = {True: "yes", False: "NO", None: ""}[result.report.get("is_same")]
            ratio = f"{our_speed / speed:.2f}"
            rows.append([name, label, *sizes, ratio, f"{result.peak_mb:.0f}", same])
    method = (
        f"Both sides on {NUM_CORES} cores, each run in a fresh process. trainio's time is its "
        "whole job: starting, loading the tokenizer, reading JSON, writing and syncing. A peer's "
        "is one batch call on texts in memory; slow peers get the start of the file. Median of "
        f"{args.repeats} runs, or one run if it takes over {LONG_RUN_SECONDS} s."
    )
    header = ["Tokenizer", "Engine", "MB", "Seconds", "MB/s", "trainio's speed over it"]
    print_table(f"Tokenizing `{corpus.name}`", method, [*header, "Peak MB", "Same ids"], rows)


def scale_workers(args: argparse.Namespace, folder: Path) -> None:
    rows = []
    for name in args.tokenizers:
        once = partial(run_trainio, args.corpus, name, folder)
        results = median_runs({str(n): partial(once, n) for n in (1, 2)}, args.repeats)
        one, two = (result.seconds for result in results.values())
        rows.append([name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"])
    method = f"Seconds for the whole job on `{args.corpus.name}`, median of {args.repeats} runs."
    print_table("Workers", method, ["Tokenizer", "1 worker", "2 workers", "Ratio"], rows)


def write_tenfold(corpus: Path, target: Path) -> Path:
    """Ten copies, each with the alphabet shifted, so that new words keep filling the caches."""
    with target.open("w") as file:
        for shift in range(10):
            file.writelines(shifted_lines(corpus, shift))
    return target


def scale_input(args: argparse.Namespace, folder: Path) -> None:
    corpora = [args.corpus, write_tenfold(args.corpus, folder / "tenfold.jsonl")]
    rows = [
        [name, *(f"{run_trainio(corpus, name, folder).peak_mb:.0f}" for corpus in corpora)]
        for name in args.tokenizers
    ]
    method = (
        f"Peak MB on {NUM_CORES} workers. The larger input is ten copies with the alphabet shifted "
        "in each, so it also has ten times the distinct words."
    )
    header = [f"{corpus.stat().st_size / 1e6:.0f} MB of input" for corpus in corpora]
    print_table("Memory", method, ["Tokenizer", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON lines of distinct text, under `text`")
    parser.add_argument("--chinese", type=Path, help="the same, in Chinese")
    parser.add_argument("--tokenizers", nargs="+", choices=TOKENIZERS, default=list(TOKENIZERS))
    parser.add_argument("--prefix-mb", type=float, default=12, help="what tokenizers 0.23 gets")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--skip", nargs="+", default=[], help="peers, `workers` or `memory`")
    add_tokenizers_1_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        compare(args.corpus, args, Path(name), args.prefix_mb)
        if args.chinese:
            fewer = argparse.Namespace(**vars(args) | {"repeats": min(args.repeats, 3)})
            compare(args.chinese, fewer, Path(name), args.prefix_mb / 4)
        if "workers" not in args.skip:
            scale_workers(args, Path(name))
        if "memory" not in args.skip:
            scale_input(args, Path(name))


if __name__ == "__main__":
    main()
