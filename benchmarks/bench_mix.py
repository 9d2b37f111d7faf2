"""A mix without duplicates and test questions: its time and memory, and rows from memory."""

import argparse
import json
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench_pack import PACK_SIZE, SCALING_SIZES, write_rotated

from harness import (
    NUM_CORES,
    ROOT,
    TRAINIO,
    Run,
    download_tokenizers,
    in_child,
    median_of,
    print_table,
    run,
    run_pack,
    start,
    take_turns,
)

# The sources get the lines in these proportions too, so the mix uses nearly all of them.
SHARES = (0.5, 0.3, 0.2)
NUM_QUESTIONS, NUM_PLANTED, DUPLICATE_EVERY = 1319, 100, 50
NGRAM_WORDS = 8


def write_rows(path: Path, rows: Iterable[object]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return path


def read_rows(path: Path) -> Iterator[Any]:
    with path.open("rb") as lines:
        yield from map(json.loads, lines)


def make_questions(corpus: Path) -> Iterator[dict[str, str]]:
    """The corpus's last documents with their words in reverse order, which no other row holds."""
    with corpus.open("rb") as file:
        file.seek(-min(corpus.stat().st_size, 10_000 * NUM_QUESTIONS), 2)
        for line in file.readlines()[-NUM_QUESTIONS:]:
            words = list(dict.fromkeys(re.findall(r"[A-Za-z]+", json.loads(line)["text"])))[::-1]
            yield {"question": " ".join(words[:40]) + "?", "answer": " ".join(words[40:80])}


def write_mix(chats: Path, questions: Path, folder: Path) -> Path:
    """Deals the chats to three sources, with some duplicates and some test questions."""
    planted = [item["question"].upper() for item in read_rows(questions)][:NUM_PLANTED]
    owners = [number for number, share in enumerate(SHARES) for _ in range(round(10 * share))]
    files = [(folder / f"{number}.jsonl").open("wb") for number in range(len(SHARES))]
    with chats.open("rb") as lines:
        before = b""
        for number, line in enumerate(lines, 1):
            if number % 401 == 0 and planted:
                row = json.loads(line)
                row["messages"][0]["content"] = planted.pop()
                line = json.dumps(row).encode() + b"\n"
            before = before if number % (DUPLICATE_EVERY + 1) == 0 else line
            files[owners[number % 10]].write(before)
    for file in files:
        file.close()
    source = '[[sources]]\npath = "{}.jsonl"\nshare = {}\n'
    (folder / "mix.toml").write_text("".join(source.format(*it) for it in enumerate(SHARES)))
    return folder / "mix.toml"


def run_mix(mix: Path, questions: Path, tokenizer: str) -> Run:
    output = mix.with_name("mix.parquet")
    output.unlink(missing_ok=True)
    options = ["--dedup", "--decontaminate", questions, "--pack-size", PACK_SIZE, "-o", output]
    return run([TRAINIO, "pack", "--mix", mix, "--tokenizer", tokenizer, *options, "--json"])


def ngrams(text: str) -> set[str]:
    words = re.findall(r"\w+", text.lower())
    return {" ".join(words[at : at + NGRAM_WORDS]) for at in range(len(words) - NGRAM_WORDS + 1)}


def mix_with_trl(sources: str, questions: str, tokenizer_name: str) -> dict[str, float]:
    """The script that `pack --mix` replaces, batched. Imports and loading are not timed."""
    import numpy as np
    from datasets import concatenate_datasets, load_dataset
    from transformers import AutoTokenizer
    from trl.data_utils import pack_dataset

    render = AutoTokenizer.from_pretrained(tokenizer_name).apply_chat_template
    seen: dict[str, object] = {}
    started, parts = time.perf_counter(), []
    tested = set().union(*(ngrams(item["question"]) for item in read_rows(Path(questions))))

    def is_clean(chats: list[Any]) -> list[bool]:
        return [all(tested.isdisjoint(ngrams(it["content"])) for it in chat) for chat in chats]

    def is_new(chats: list[Any]) -> list[bool]:
        return [seen.setdefault(str(chat), chat) is chat for chat in chats]

    def tokenize(chats: list[Any]) -> dict[str, Any]:
        """As in `SFTTrainer`, the prompt's length tells where the trained tokens start."""
        whole = render(chats)["input_ids"]
        prompts = render([it[:-1] for it in chats], add_generation_prompt=True)["input_ids"]
        masks = [
            [0] * len(a) + [1] * (len(b) - len(a)) for a, b in zip(prompts, whole, strict=True)
        ]
        return {"input_ids": whole, "completion_mask": masks, "num_trained": list(map(sum, masks))}

    with tempfile.TemporaryDirectory() as cache:
        batched = {"batched": True, "input_columns": "messages"}
        for number in range(len(SHARES)):
            file = f"{sources}/{number}.jsonl"
            rows = load_dataset("json", data_files=file, split="train", cache_dir=cache)
            rows = rows.filter(is_clean, num_proc=NUM_CORES, **batched).filter(is_new, **batched)
            rows = rows.map(tokenize, num_proc=NUM_CORES, remove_columns="messages", **batched)
            parts.append(rows.shuffle(seed=0))
        sums = [np.cumsum(part["num_trained"][:]) for part in parts]
        total = min(it[-1] / share for it, share in zip(sums, SHARES, strict=True))
        counts = [
            np.searchsorted(it, total * share) for it, share in zip(sums, SHARES, strict=True)
        ]
        mixed = concatenate_datasets([it.take(n) for it, n in zip(parts, counts, strict=True)])
        mixed = mixed.remove_columns("num_trained").shuffle(seed=0)
        packs = pack_dataset(mixed, PACK_SIZE, "bfd", map_kwargs={"num_proc": NUM_CORES})
        packs.to_parquet(f"{cache}/trl.parquet")
        return {"seconds": time.perf_counter() - started, "num_samples": len(mixed)}


def compare_mixes(args: argparse.Namespace, questions: Path, folder: Path) -> None:
    mix = write_mix(args.chats, questions, folder)
    contenders = {
        "trainio, a plain `pack`": partial(
            run_pack, args.chats, args.tokenizer, PACK_SIZE, folder / "plain.parquet"
        ),
        "trainio, the mix": partial(run_mix, mix, questions, args.tokenizer),
        "datasets + TRL, the mix": partial(
            in_child, mix_with_trl, str(folder), str(questions), args.tokenizer
        ),
    }
    runs = take_turns(contenders, 3 * args.repeats, is_enough=lambda it: it.seconds > 10)
    results = {name: median_of(some, lambda it: it.timed_seconds) for name, some in runs.items()}
    ours = results["trainio, the mix"]
    print_table(
        "A mix without duplicates and test questions",
        f"Three sources, {NUM_QUESTIONS:,} test questions, {NUM_CORES} cores. trainio dropped "
        f"{ours.report['num_duplicates']:,} duplicates, and {ours.report['num_contaminated']} rows "
        f"for the {NUM_PLANTED} planted questions. Medians of {3 * args.repeats} runs of trainio, "
        "in turns, and one run of the peer.",
        ["program", "seconds", "ratio to the mix", "peak MB", "samples"],
        [
            [
                name,
                f"{it.timed_seconds:.2f}",
                f"{it.timed_seconds / ours.seconds:.2f}",
                f"{it.peak_mb:.0f}",
                f"{it.report['num_samples']:,}",
            ]
            for name, it in results.items()
        ],
    )


def compare_searches(args: argparse.Namespace, questions: Path, folder: Path) -> None:
    def tokenize(*flags: object) -> Run:
        shutil.rmtree(folder / "tokens", ignore_errors=True)
        options = ["--tokenizer", args.tokenizer, "-o", folder / "tokens" / "a", "--json"]
        return run([TRAINIO, "tokenize", args.corpus, *options, *flags], num_cores=1)

    contenders: dict[str, Callable[[], Run]] = {
        "plain": tokenize,
        "search": partial(tokenize, "--decontaminate", questions),
    }
    runs = take_turns(contenders, 3 * args.repeats)
    plain, whole = (median_of(some, lambda it: it.seconds) for some in runs.values())
    size, num_flagged = args.corpus.stat().st_size / 1e6, whole.report["num_contaminated"]
    results = [
        (
            "trainio, what `--decontaminate` adds",
            size / (whole.seconds - plain.seconds),
            num_flagged,
        ),
        ("trainio, all of `tokenize --decontaminate`", size / whole.seconds, num_flagged),
    ]
    for peer in ("decon", "datatrove"):
        (folder / peer).mkdir()
        script = ROOT / "benchmarks" / "peer_decontaminators.py"
        python = ROOT / ".venvs" / "decontaminators" / "bin" / "python"
        found = run(
            [python, script, peer, args.corpus, questions, folder / peer], num_cores=1
        ).report
        results.append((peer, found["num_bytes"] / 1e6 / found["seconds"], found["num_flagged"]))
    best = max(speed for _, speed, _ in results[2:])
    print_table(
        f"Searching `{args.corpus.name}` for test questions",
        "One core. The peers' indexing is not timed, and datatrove gets only the first rows.",
        ["program", "MB/s", "ratio to the faster peer", "rows flagged"],
        [[name, f"{speed:.1f}", f"{speed / best:.2f}", count] for name, speed, count in results],
    )


def time_holders(chats: str, tokenizer: str, folder: str, repeats: int) -> dict[str, float]:
    import datasets

    import trainio

    dataset = datasets.Dataset.from_list(list(read_rows(Path(chats))))
    dataset.to_parquet(f"{folder}/rows.parquet")
    holders = {
        "Its Parquet file": f"{folder}/rows.parquet",
        "A `Dataset`": dataset,
        "A shuffled `Dataset`": dataset.shuffle(seed=0),
        "A pandas frame": dataset.to_pandas(),
        "A list of dicts": dataset.to_list(),
    }
    seconds: dict[str, list[float]] = {name: [] for name in holders}
    for name, rows in [*holders.items()] * repeats:
        (output := Path(folder, "held.parquet")).unlink(missing_ok=True)
        started = time.perf_counter()
        trainio.pack(rows, output, tokenizer=tokenizer, pack_size=PACK_SIZE)
        seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(some) for name, some in seconds.items()}


def compare_holders(args: argparse.Namespace, _: Path, folder: Path) -> None:
    repeats = 5 * args.repeats
    seconds = in_child(time_holders, str(args.chats), args.tokenizer, str(folder), repeats).report
    print_table(
        "Rows in memory",
        f"`trainio.pack` in one process on {NUM_CORES} cores. Medians of {repeats}, in turns.",
        ["input", "seconds", "ratio"],
        [
            [name, f"{it:.3f}", f"{it / seconds['Its Parquet file']:.2f}"]
            for name, it in seconds.items()
        ],
    )


def scale(args: argparse.Namespace, questions: Path, folder: Path) -> None:
    rows = []
    for count in SCALING_SIZES:
        write_rotated(args.chats, folder / "many.jsonl", count)
        done = run_mix(
            write_mix(folder / "many.jsonl", questions, folder), questions, args.tokenizer
        )
        limit = 300 + 64 * count / 1e6
        rows.append([f"{count:,}", f"{done.seconds:.2f}", f"{done.peak_mb:.0f}", f"{limit:.0f}"])
    method = "One run each. The limit is 300 MB plus 64 bytes a sample."
    print_table("The mix against size", method, ["rows", "seconds", "peak MB", "limit MB"], rows)


PARTS = {"mix": compare_mixes, "search": compare_searches, "memory": compare_holders, "size": scale}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSONL of `messages` rows with distinct text")
    parser.add_argument("corpus", type=Path, help="JSONL of `text` rows")
    parser.add_argument("--questions", type=Path, help="JSONL of `question` and `answer` rows")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    args = parser.parse_args()
    download_tokenizers(args.tokenizer)
    with tempfile.TemporaryDirectory() as name:
        items = read_rows(args.questions) if args.questions else make_questions(args.corpus)
        questions = write_rows(Path(name, "questions.jsonl"), list(items)[:NUM_QUESTIONS])
        for part in args.only:
            PARTS[part](args, questions, Path(name))


if __name__ == "__main__":
    start(main)
