"""Large vocabularies on five kinds of text: trainio's whole job beside others' encoding alone."""

import argparse
import json
import math
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from harness import (
    NUM_CORES,
    TRAINIO,
    Run,
    add_tokenizers_1_option,
    print_table,
    run_peer_encoder,
    run_tokenize,
)

TOKENIZERS = {
    "llama3": "Llama 3",
    "qwen3": "Qwen3",
    "qwen35": "Qwen3.5's pattern",
    "deepseek": "DeepSeek's pattern",
    "tekken": "Tekken",
}
CORPORA = {
    "english": "English",
    "code": "Code",
    "european": "European",
    "cyrillic": "Cyrillic",
    "cjk": "CJK",
}
PEERS = {"gigatoken": "gigatoken", "fastokens": "fastokens", "tokenizers-1": "tokenizers 1.0"}
TABLES = ["peers", "unknown-pattern"]
# It cuts where the case changes and after two digits, which no published model does.
UNKNOWN_PATTERN = r" ?\p{Lu}?\p{Ll}+| ?\p{Lu}+| ?\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
RUNS_PER_TURN = 2


@dataclass(frozen=True)
class Cell:
    """One tokenizer on one corpus. Speeds are in MB of input a second."""

    ours: float
    peers: dict[str, float]
    # trainio's start-up, and what each peer took to load the tokenizer, in every run.
    load_seconds: dict[str, list[float]]
    other_ids: list[str]

    @property
    def best_peer(self) -> str:
        return max(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.ours / self.peers[self.best_peer]


@dataclass(frozen=True)
class Bench:
    args: argparse.Namespace
    scratch: Path

    def run_trainio(self, tokenizer: Path, corpus: Path) -> Run:
        return run_tokenize(corpus, tokenizer, self.scratch / "out/ids", binary=self.args.binary)

    def run_peer(
        self, peer: str, tokenizer: Path, corpus: Path, max_bytes: float, compares: bool
    ) -> Any:
        python = self.args.tokenizers_1 if peer == "tokenizers-1" else sys.executable
        engine, file = peer.partition("-")[0], tokenizer / "tokenizer.json"
        ours = [self.scratch / "out/ids_text_document.bin", "I"] if compares else []
        return run_peer_encoder(python, engine, file, corpus, max_bytes, *ours).report

    def measure(
        self, tokenizer: Path, name: str, peers: list[str], max_bytes: float = math.inf
    ) -> Cell:
        """Takes turns, so that a busy moment hurts both sides. Only the best peer runs again."""
        corpus, line = self.args.inputs / f"{name}.jsonl", self.scratch / "line.jsonl"
        line.write_text('{"text": "a"}\n')
        start_ups, seconds, other_ids = [], [], []
        speeds: dict[str, list[float]] = {peer: [] for peer in peers}
        loads: dict[str, list[float]] = {peer: [] for peer in peers}
        for turn in range(self.args.repeats):
            for _ in range(RUNS_PER_TURN):
                start_ups.append(self.run_trainio(tokenizer, line).seconds)
                seconds.append(self.run_trainio(tokenizer, corpus).seconds - start_ups[-1])
            for peer in [max(peers, key=lambda it: median(speeds[it]))] if turn else peers:
                report = self.run_peer(peer, tokenizer, corpus, max_bytes, compares=turn == 0)
                speeds[peer].append(report["num_bytes"] / 1e6 / report["seconds"])
                loads[peer].append(report["load_seconds"])
                if report["is_same"] is False:
                    other_ids.append(peer)
        if median(seconds) <= 0:
            sys.exit(f"`{corpus}` took no longer than one line: it is too small, or cores are busy")
        ours = corpus.stat().st_size / 1e6 / median(seconds)
        theirs = {peer: median(some) for peer, some in speeds.items()}
        others = ", ".join(f"{peer} {speed:.0f}" for peer, speed in theirs.items())
        print(f"{tokenizer.name}, {name}: trainio {ours:.0f}, {others}", file=sys.stderr)
        return Cell(ours, theirs, {"trainio": start_ups, **loads}, other_ids)


def print_speeds(cells: dict[tuple[str, str], Cell], args: argparse.Namespace) -> None:
    rows = [
        [
            TOKENIZERS[tokenizer],
            CORPORA[corpus],
            *(f"{speed:.0f}" for speed in [cell.ours, *cell.peers.values()]),
            PEERS[cell.best_peer],
            f"{cell.ratio:.2f}",
            ", ".join(PEERS[peer] for peer in cell.other_ids) or "none",
        ]
        for (tokenizer, corpus), cell in cells.items()
    ]
    method = (
        f"MB of input a second on {NUM_CORES} cores, each run in a fresh process. trainio's time "
        "is its whole job (reading JSON, encoding, hashing, writing and syncing) less its "
        "start-up, which is timed just before it. A peer's is one batch call on texts in memory. "
        f"Medians of {RUNS_PER_TURN * args.repeats} runs of trainio. Every peer runs once, and "
        f"whichever is then the best runs in each of {args.repeats - 1} more turns."
    )
    engines = ["trainio", *(PEERS[peer] for peer in args.peers)]
    header = ["Tokenizer", "Text", *engines, "Best peer", "Ratio", "Peers with other ids"]
    print_table("Large tokenizers", method, header, rows)
    ratios = [cell.ratio for cell in cells.values()]
    print(
        f"\nThe ratios' geometric mean is {geometric_mean(ratios):.2f}, and the lowest "
        f"is {min(ratios):.2f}. trainio is behind in {sum(it < 1 for it in ratios)} of "
        f"{len(ratios)}."
    )


def compare_with_peers(bench: Bench) -> None:
    args, load_rows = bench.args, []
    cells: dict[tuple[str, str], Cell] = {}
    for name in args.tokenizers:
        row = {(name, it): bench.measure(args.inputs / name, it, args.peers) for it in args.corpora}
        loads = (
            median(it for cell in row.values() for it in cell.load_seconds[program])
            for program in ["trainio", *args.peers]
        )
        load_rows.append([TOKENIZERS[name], *(f"{it:.2f}" for it in loads)])
        cells |= row
    print_speeds(cells, args)
    method = (
        "Median seconds. trainio's start-up is the whole command on a file of one "
        "line. A peer's is loading the file and encoding one letter, without starting Python or "
        "importing the package."
    )
    header = ["Tokenizer", "trainio", *(PEERS[peer] for peer in args.peers)]
    print_table("Loading a tokenizer", method, header, load_rows)


def compare_unknown_pattern(bench: Bench) -> None:
    args, folder = bench.args, bench.scratch / "unknown-pattern"
    shutil.copytree(args.inputs / "llama3", folder)
    file = json.loads((folder / "tokenizer.json").read_bytes())
    file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = args.pattern
    (folder / "tokenizer.json").write_text(json.dumps(file, ensure_ascii=False), "utf-8")
    rows = []
    for corpus in args.corpora:
        cell = bench.measure(folder, corpus, ["tokenizers"], args.prefix_mb * 1e6)
        figures = (f"{it:.1f}" for it in [cell.ours, cell.peers["tokenizers"], cell.ratio])
        rows.append([CORPORA[corpus], *figures, "NO" if cell.other_ids else "yes"])
    method = (
        f"MB of input a second on {NUM_CORES} cores, the median of {args.repeats} turns, for "
        f"Llama 3's vocabulary with the pattern `{args.pattern}`. trainio's time is its whole job "
        "less its start-up. tokenizers 0.23 gets one batch call on the first "
        f"{args.prefix_mb:g} MB."
    )
    header = ["Text", "trainio", "tokenizers 0.23", "Ratio", "Same ids"]
    print_table("A pattern without a splitter of its own", method, header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "inputs", type=Path, help="the folder that make_inputs.py and make_tokenizers.py filled"
    )
    parser.add_argument("--binary", type=Path, default=TRAINIO, help="the `trainio` to time")
    parser.add_argument("--tokenizers", nargs="+", choices=TOKENIZERS, default=list(TOKENIZERS))
    parser.add_argument("--corpora", nargs="+", choices=CORPORA, default=list(CORPORA))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pattern", default=UNKNOWN_PATTERN, help="the unknown pattern")
    parser.add_argument("--prefix-mb", type=float, default=2, help="what tokenizers 0.23 gets")
    add_tokenizers_1_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(args, Path(name))
        if "peers" in args.tables:
            compare_with_peers(bench)
        if "unknown-pattern" in args.tables:
            compare_unknown_pattern(bench)


if __name__ == "__main__":
    main()
