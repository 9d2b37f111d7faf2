"""Chats to packs: trainio beside datasets + TRL and NeMo, then memory and time against size."""

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from harness import NUM_CORES, ROOT, Run, download_tokenizers, median_of, print_table, run, run_pack

PACK_SIZE = 2048
SCALING_SIZES = (100_000, 1_000_000)


def pack_with_trl(chats: Path, tokenizer_name: str, folder: Path) -> dict[str, float]:
    """What `SFTTrainer` does to prepare packs, batched. Imports and loading are not timed."""
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl.data_utils import pack_dataset

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)

    def tokenize(batch: dict[str, list[object]]) -> dict[str, object]:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]}

    started = time.perf_counter()
    rows = load_dataset("json", data_files=str(chats), split="train", cache_dir=str(folder))
    rows = rows.map(tokenize, batched=True, num_proc=NUM_CORES, remove_columns=rows.column_names)
    packs = pack_dataset(rows, PACK_SIZE, "bfd", map_kwargs={"num_proc": NUM_CORES})
    packs.to_parquet(folder / "trl.parquet")
    seconds = time.perf_counter() - started
    num_tokens = sum(map(sum, packs["seq_lengths"]))
    return {"seconds": seconds, "num_packs": len(packs), "num_tokens": num_tokens}


def pack_with_nemo(chats: Path, tokenizer_name: str, folder: Path) -> dict[str, float]:
    """NeMo's packing, in its own environment. Imports and loading are not timed."""
    import numpy as np
    from nemo.collections.common.tokenizers.huggingface.auto_tokenizer import AutoTokenizer
    from nemo.collections.llm.gpt.data.packed_sequence import prepare_packed_sequence_data

    tokenizer = AutoTokenizer(tokenizer_name)
    output = folder / "nemo.npy"
    options = {"chat": True, "use_hf_tokenizer_chat_template": True}
    started = time.perf_counter()
    prepare_packed_sequence_data(
        *(chats, output, None, PACK_SIZE, tokenizer, PACK_SIZE),
        dataset_kwargs={**options, "index_mapping_dir": str(folder)},
    )
    seconds = time.perf_counter() - started
    packs = np.load(output, allow_pickle=True)
    num_tokens = sum(len(pack["input_ids"]) for pack in packs)
    return {"seconds": seconds, "num_packs": len(packs), "num_tokens": num_tokens}


PEERS = {"trl": pack_with_trl, "nemo": pack_with_nemo}


def run_peer(name: str, python: object, args: argparse.Namespace) -> Run:
    return run([python, __file__, args.chats, "--tokenizer", args.tokenizer, "--peer", name])


def compare(args: argparse.Namespace, folder: Path) -> None:
    # The programs take turns, so that a busy minute slows all alike.
    outputs = {"trainio, to Parquet": "out.parquet", "trainio, to `.npy`": "out.npy"}
    runs: dict[str, list[Run]] = {name: [] for name in [*outputs, "datasets + TRL"]}
    for _ in range(args.repeats):
        for name, output in [*outputs.items()] * 3:
            runs[name].append(run_pack(args.chats, args.tokenizer, PACK_SIZE, folder / output))
        runs["datasets + TRL"].append(run_peer("trl", sys.executable, args))
    results = {name: median_of(some, lambda it: it.timed_seconds) for name, some in runs.items()}
    nemo = ROOT / ".venvs" / "nemo" / "bin" / "python"
    if nemo.exists():
        results["NeMo"] = run_peer("nemo", nemo, args)
    baseline = results["trainio, to Parquet"].timed_seconds
    print_table(
        f"Packing `{args.chats.name}`",
        f"Pack size {PACK_SIZE}, `{args.tokenizer}`, {NUM_CORES} cores. trainio is a fresh process "
        "that also derives masks and syncs its output. The peers derive no masks, and their "
        f"imports and tokenizer loading are not timed. Medians of {3 * args.repeats} runs of "
        f"trainio and {args.repeats} of TRL, in turns; one run of NeMo.",
        ["program", "seconds", "ratio", "peak MB", "tokens", "packs"],
        [
            [
                *(name, f"{result.timed_seconds:.2f}", f"{result.timed_seconds / baseline:.1f}"),
                f"{result.peak_mb:.0f}",
                *(f"{result.report[key]:,}" for key in ("num_tokens", "num_packs")),
            ]
            for name, result in results.items()
        ],
    )


def write_rotated(source: Path, target: Path, num_samples: int) -> None:
    """More chats than `source` has: each pass rotates every text, so that no chat repeats."""
    with target.open("w", encoding="utf-8") as file:
        passes = (
            (shift, line) for shift in itertools.count() for line in source.open(encoding="utf-8")
        )
        for shift, line in itertools.islice(passes, num_samples):
            row = json.loads(line)
            for message in row["messages"]:
                message["content"] = message["content"][shift:] + message["content"][:shift]
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


def scale(args: argparse.Namespace, folder: Path) -> None:
    rows = []
    chats = folder / "many.jsonl"
    for num_samples in SCALING_SIZES:
        write_rotated(args.chats, chats, num_samples)
        for name in ("out.parquet", "out.npy"):
            result = run_pack(chats, args.tokenizer, PACK_SIZE, folder / name)
            rows.append(
                [
                    *(f"{num_samples:,}", f"`{Path(name).suffix}`", f"{result.seconds:.2f}"),
                    f"{result.seconds / num_samples * 1e6:.1f}",
                    *(f"{result.peak_mb:.0f}", f"{300 + 40 * num_samples / 1e6:.0f}"),
                ]
            )
    print_table(
        "Packing against size",
        "One run each. The chats are the same texts rotated, so words repeat: the table shows "
        "growth, not tokenizer speed. The limit is 300 MB plus 40 bytes a sample.",
        ["samples", "output", "seconds", "µs a sample", "peak MB", "limit MB"],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help="JSONL of `messages` rows with distinct text")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3, help="runs of datasets + TRL")
    parser.add_argument("--peer", choices=PEERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.peer:
            print(json.dumps(PEERS[args.peer](args.chats, args.tokenizer, Path(folder))))
        else:
            download_tokenizers(args.tokenizer)
            compare(args, Path(folder))
            scale(args, Path(folder))


if __name__ == "__main__":
    main()
