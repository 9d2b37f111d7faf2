"""Long agent traces to packs: trainio beside datasets + TRL, with the templates of Qwen."""

import argparse
import importlib.util
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import NUM_CORES, Run, in_child, median_seconds, print_table, run_pack, start

PACK_SIZE = 32_768
RUNS_PER_TURN = 5
# The tokenizer's folder, and the template among those that TRL ships.
MODELS = {"Qwen3": ("qwen3", "qwen3.jinja"), "Qwen3.5": ("qwen35", "qwen3_5_think.jinja")}
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>"]
TAGS = [
    f"<{slash}{name}>" for name in ("tool_call", "tool_response", "think") for slash in ("", "/")
]


def write_chat_tokenizer(source: str, template: str, folder: str) -> None:
    """A copy of the tokenizer in `source`, with Qwen's chat tokens and one of TRL's templates."""
    tokenizer = json.loads(Path(source, "tokenizer.json").read_bytes())
    added = tokenizer["added_tokens"]
    known = {token["content"] for token in added}
    next_id = 1 + max(*tokenizer["model"]["vocab"].values(), *(token["id"] for token in added))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    missing = [text for text in [*SPECIAL_TOKENS, *TAGS] if text not in known]
    for number, text in enumerate(missing, next_id):
        added.append({"id": number, "content": text, **flags, "special": text in SPECIAL_TOKENS})
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    target = Path(folder)
    target.mkdir()
    (target / "tokenizer.json").write_text(json.dumps(tokenizer, ensure_ascii=False), "utf-8")
    (target / "tokenizer_config.json").write_text(json.dumps(config), "utf-8")
    trl = importlib.util.find_spec("trl")
    if trl is None or trl.origin is None:
        raise SystemExit("TRL is not installed; run this through `scripts/benchmark`")
    templates = Path(trl.origin).parent / "chat_templates"
    shutil.copyfile(templates / template, target / "chat_template.jinja")


def pack_with_trl(traces: str, tokenizer_folder: str, output: str) -> dict[str, float]:
    """What `SFTTrainer` does to prepare packs, except that it encodes a batch in one call."""
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from trl.data_utils import pack_dataset

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)

    def tokenize(batch: dict[str, list[Any]]) -> dict[str, object]:
        texts = [
            tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
            for messages, tools in zip(batch["messages"], batch["tools"], strict=True)
        ]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
        return {"input_ids": encoded["input_ids"]}

    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        rows = load_dataset("json", data_files=traces, split="train", cache_dir=cache)
        rows = rows.map(
            tokenize,
            batched=True,
            batch_size=16,
            num_proc=NUM_CORES,
            remove_columns=rows.column_names,
        )
        packs = pack_dataset(rows, PACK_SIZE, "bfd", map_kwargs={"num_proc": NUM_CORES})
        packs.to_parquet(output)
        seconds = time.perf_counter() - started
        num_tokens = sum(map(sum, packs["seq_lengths"]))
        return {"seconds": seconds, "num_packs": len(packs), "num_tokens": num_tokens}


def have_equal_samples(first: str, second: str) -> bool:
    """Whether two packed files hold the same samples, id for id, in whatever packs."""
    import numpy as np
    import pyarrow.parquet as pq

    def samples(path: str) -> list[bytes]:
        table = pq.read_table(path, columns=["input_ids", "seq_lengths"])
        ids, lengths = (column.combine_chunks().flatten().to_numpy() for column in table.columns)
        return sorted(it.tobytes() for it in np.split(ids.astype("i4"), lengths.cumsum()[:-1]))

    return samples(first) == samples(second)


def compare(model: str, args: argparse.Namespace, folder: Path) -> list[list[object]]:
    """One row for each program."""
    name, template = MODELS[model]
    tokenizer, first_trace = folder / name, folder / "first.jsonl"
    our_file, their_file = folder / "trainio.parquet", folder / "trl.parquet"
    in_child(write_chat_tokenizer, str(args.tokenizers / name), template, str(tokenizer))
    with args.traces.open("rb") as file:
        first_trace.write_bytes(file.readline())

    # The programs take turns, so that a busy minute slows both alike.
    ours, start_ups, theirs = [], [], []
    for turn in range(args.repeats + 1):
        for _ in range(RUNS_PER_TURN):
            start_ups.append(run_pack(first_trace, tokenizer, PACK_SIZE, our_file))
            ours.append(run_pack(args.traces, tokenizer, PACK_SIZE, our_file))
        if turn < args.repeats:
            theirs.append(in_child(pack_with_trl, *map(str, (args.traces, tokenizer, their_file))))
    if not in_child(have_equal_samples, str(our_file), str(their_file)).report:
        raise SystemExit(f"with {model}'s template, the two programs give different ids")

    whole, start_up = median_seconds(ours), median_seconds(start_ups)
    our_work = whole - start_up
    their_work = statistics.median(it.report["seconds"] for it in theirs)
    their_start_up = median_seconds(theirs) - their_work

    def row(program: str, runs: list[Run], start_up: float, work: float) -> list[object]:
        return [
            *(model, program, f"{start_up:.2f}", f"{work:.2f}"),
            f"{work / our_work:.1f}",
            f"{work / whole:.1f}" if runs is theirs else "",
            f"{max(it.peak_mb for it in runs):.0f}",
            *(f"{runs[0].report[key]:,}" for key in ("num_tokens", "num_packs")),
        ]

    return [
        row("trainio", ours, start_up, our_work),
        row("datasets + TRL", theirs, their_start_up, their_work),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="what make_traces.py writes")
    parser.add_argument("tokenizers", type=Path, help="what make_tokenizers.py writes")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=1, help="runs of datasets + TRL")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for model in args.models for row in compare(model, args, Path(folder))]
    print_table(
        f"Packing `{args.traces.name}`",
        f"Pack size {PACK_SIZE:,}, {NUM_CORES} cores. Both programs write Parquet, and their "
        "samples were found equal, id for id. trainio also writes labels and positions, and syncs "
        "its output; the peer writes no labels. trainio's start-up is a whole run on one trace, "
        "and the peer's is its imports and the loading of its tokenizer. Medians of "
        f"{RUNS_PER_TURN * (args.repeats + 1)} runs of trainio and {args.repeats} of the peer, in "
        "turns.",
        [
            *("template", "program", "start-up, s", "work, s", "times trainio's work"),
            *("times trainio's whole run", "peak MB", "tokens", "packs"),
        ],
        rows,
    )


if __name__ == "__main__":
    start(main)
