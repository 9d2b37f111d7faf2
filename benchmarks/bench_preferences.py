"""Preference pairs beside TRL: preparing them, the share of real tokens, and a step of DPO."""

import argparse
import json
import math
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from harness import (
    NUM_CORES,
    TRAINIO,
    Run,
    download_tokenizers,
    in_child,
    median_of,
    print_table,
    run,
    shifted_lines,
    start,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACK_SIZE = 8192
# The mean characters of a prompt and of a reply, and the spread of their logarithms.
PROMPT_CHARS, REPLY_CHARS, SPREAD = 1350, 1030, 0.8
MAX_CHARS = 6000
TRL_BATCH_SIZES, PACKS_IN_A_BATCH = (1, 4, 8), (1, 2, 8)
# A step is timed on this many of SmolLM2's 30 layers, with a vocabulary cut in about that ratio.
NUM_LAYERS, VOCAB_SIZE = 1, 1536


def pairs(corpus: Path) -> Iterator[dict[str, Any]]:
    """Pairs with long-tailed lengths. No stretch of the corpus is used twice."""
    documents = (json.loads(line)["text"] for it in count() for line in shifted_lines(corpus, it))
    draw, rest = random.Random(0).lognormvariate, ""

    def turn(role: str, mean: int) -> list[dict[str, str]]:
        nonlocal rest
        length = min(20 + int(draw(math.log(mean) - SPREAD**2 / 2, SPREAD)), MAX_CHARS)
        while len(rest) < length:
            rest += " ".join(next(documents).split())
        text, rest = rest[:length], rest[length:]
        return [{"role": role, "content": text.strip()}]

    while True:
        prompt = turn("user", PROMPT_CHARS)
        chosen, rejected = turn("assistant", REPLY_CHARS), turn("assistant", REPLY_CHARS)
        yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def run_pack(rows: Path, output: Path) -> Run:
    output.unlink(missing_ok=True)
    options = ["--pack-size", PACK_SIZE, "--overflow", "drop", "-o", output, "--json"]
    return run([TRAINIO, "pack", rows, "--task", "preference", "--tokenizer", MODEL, *options])


def small_model() -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(MODEL, num_hidden_layers=NUM_LAYERS, vocab_size=VOCAB_SIZE)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def make_trainer(kind: Any, data: Any, folder: str, **settings: Any) -> Any:
    from transformers import AutoTokenizer
    from trl import DPOConfig

    args = DPOConfig(folder, use_cpu=True, bf16=False, max_length=None, report_to=[], **settings)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return kind(small_model(), small_model(), args, None, data, processing_class=tokenizer)


def prepare_with_trl(rows: str, num_proc: int | None) -> dict[str, Any]:
    """Times `load_dataset` and what `DPOTrainer` does to the rows. Imports are not timed."""
    import numpy as np
    from datasets import load_dataset
    from trl import DPOTrainer

    times = []

    class Timed(DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, *arguments: Any) -> Any:
            started = time.perf_counter()
            prepared = super()._prepare_dataset(*arguments)
            times.append(time.perf_counter() - started)
            return prepared

    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        data = load_dataset("json", data_files=rows, split="train", cache_dir=folder)
        times.append(time.perf_counter() - started)
        table = make_trainer(Timed, data, folder, dataset_num_proc=num_proc).train_dataset.data
        prompt, *sides = (
            table[f"{it}_ids"].combine_chunks().value_lengths().to_numpy()
            for it in ("prompt", "chosen", "rejected")
        )
    # The rows are in random order already, and TRL pads a batch to its longest sequence.
    lengths = np.stack([prompt + side for side in sides], axis=1)
    batches = {it: lengths[: len(lengths) // it * it].reshape(-1, 2 * it) for it in TRL_BATCH_SIZES}
    return {
        "seconds": sum(times),
        "means": [prompt.mean(), np.mean(sides)],
        "shares": [it.mean() / it.max(axis=1).mean() for it in batches.values()],
    }


def packed_shares(packs: str) -> list[float]:
    """The share of real tokens in the rows that a model under `sdpa` is given."""
    import torch

    import trainio
    from trainio.trl._layouts import narrow_rows
    from trainio.trl._sequences import Sequences

    shares = []
    for size in PACKS_IN_A_BATCH:
        num_real = num_positions = 0
        dataset = trainio.PackedDataset(packs)
        order = random.Random(0).sample(range(len(dataset)), len(dataset))
        for first in range(0, len(order), size):
            batch = dataset.batch(order[first : first + size])
            lengths = Sequences.of(batch, torch.device("cpu")).lengths
            rows = narrow_rows(lengths, None)
            num_real += sum(lengths)
            num_positions += len(rows) * max(sum(lengths[at] for at in row) for row in rows)
        shares.append(num_real / num_positions)
    return shares


def pairs_of_a_step(packs: str) -> list[dict[str, list[int]]]:
    """The pairs of two packs as ids, folded into the small model's vocabulary."""
    import trainio

    dataset = trainio.PackedDataset(packs)
    batch = dataset.batch(random.Random(0).sample(range(len(dataset)), 2))
    ids, mask = (batch["input_ids"][0] % VOCAB_SIZE).tolist(), batch["completion_mask"][0].tolist()
    offsets, rows = batch["cu_seq_lens_q"].tolist(), []
    for numbers in zip(batch["chosen_seq"], batch["rejected_seq"], strict=True):
        chosen, rejected = (ids[offsets[it] : offsets[it + 1]] for it in numbers)
        fork = mask.index(1, offsets[numbers[0]]) - offsets[numbers[0]]
        sides = {"chosen_ids": chosen[fork:], "rejected_ids": rejected[fork:]}
        rows.append({"prompt_ids": chosen[:fork], **sides})
    return rows


def time_step(path: str, is_packed: bool, batch_size: int | None) -> dict[str, float]:
    """Times a step on all pairs of a file. With no `batch_size`, it is one micro batch."""
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    import trainio.trl

    rows, times = json.loads(Path(path).read_text()), []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter() - self.started)

    class Tokenized(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
            return dataset

    # A step on the start of each pair warms the process up, at a small part of the cost.
    for step in ([{key: ids[:32] for key, ids in row.items()} for row in rows], rows):
        with tempfile.TemporaryDirectory() as folder:
            kind: Any = Tokenized
            data = Dataset.from_list(step)
            if is_packed:
                output = f"{folder}/step.parquet"
                trainio.pack(step, output, tokenizer=MODEL, pack_size=PACK_SIZE, task="preference")
                kind, data = trainio.trl.DPOTrainer, trainio.PackedDataset(output)
            size = batch_size or len(data)
            trainer = make_trainer(
                kind,
                data,
                folder,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=math.ceil(len(data) / size),
                max_steps=1,
                save_strategy="no",
            )
            trainer.add_callback(Clock())
            trainer.train()
    return {"seconds": times[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON lines with a `text` column")
    parser.add_argument("--num-pairs", type=int, default=20_000)
    arguments = parser.parse_args()
    num_pairs = arguments.num_pairs
    download_tokenizers(MODEL)

    with tempfile.TemporaryDirectory() as folder:
        rows, few, packs = (Path(folder, it) for it in ("all.jsonl", "few.jsonl", "all.parquet"))
        for path, size in ((rows, num_pairs), (few, num_pairs // 10)):
            with path.open("w", encoding="utf-8") as file:
                lines = map(json.dumps, islice(pairs(arguments.corpus), size))
                file.writelines(line + "\n" for line in lines)

        prepare = partial(in_child, prepare_with_trl)
        num_proc = min((None, NUM_CORES), key=lambda it: prepare(str(few), it).timed_seconds)
        theirs = prepare(str(rows), num_proc)
        ours = median_of([run_pack(rows, packs) for _ in range(3)], lambda it: it.seconds)
        prompt, reply = theirs.report["means"]
        print_table(
            "Preparing preference pairs",
            f"{num_pairs:,} pairs with means of {prompt:.0f} prompt and {reply:.0f} reply tokens,"
            f" on {NUM_CORES} cores; trainio keeps {ours.report['num_samples']:,}, which fit a"
            f" pack of {PACK_SIZE:,}. trainio's time is the whole command's, and TRL's leaves out"
            " imports. TRL has the `dataset_num_proc` that was faster on a tenth of the pairs.",
            ["Program", "Seconds", "Pairs a second", "Peak MB", "Times TRL's speed"],
            [
                [
                    name,
                    f"{seconds:.2f}",
                    f"{num_pairs / seconds:,.0f}",
                    f"{it.peak_mb:.0f}",
                    f"{theirs.timed_seconds / seconds:.1f}",
                ]
                for name, it, seconds in (
                    ("`trainio pack --task preference`", ours, ours.seconds),
                    (f"TRL, `dataset_num_proc={num_proc}`", theirs, theirs.timed_seconds),
                )
            ],
        )

        names = [f"TRL, pairs in a micro batch: {it}" for it in TRL_BATCH_SIZES]
        shares = in_child(packed_shares, str(packs)).report + theirs.report["shares"]
        labels = [f"trainio, packs in a micro batch: {it}" for it in PACKS_IN_A_BATCH] + names
        print_table(
            "Real tokens in a DPO batch",
            "The same pairs, with nothing cut, in the rows that the model is given under `sdpa` or"
            " `eager`. Under flash or flex attention, trainio gives it one row with no padding.",
            ["Batches", "Real tokens"],
            [[label, f"{it:.1%}"] for label, it in zip(labels, shares, strict=True)],
        )

        step = Path(folder, "step.json")
        step.write_text(json.dumps(step_rows := in_child(pairs_of_a_step, str(packs)).report))
        sizes = {
            "trainio, packs in a micro batch: 1": (True, 1),
            "trainio, packs in a micro batch: all": (True, None),
            **{name: (False, it) for name, it in zip(names, TRL_BATCH_SIZES, strict=True)},
        }
        steps = {name: in_child(time_step, str(step), *size) for name, size in sizes.items()}
        print_table(
            "A step of DPO",
            f"The same {len(step_rows)} pairs in one step, with a reference model, activation"
            f" checkpointing, float32 and `sdpa`, on {NUM_CORES} cores. The model is SmolLM2-135M"
            f" cut to {NUM_LAYERS} layer and {VOCAB_SIZE:,} ids. A short step comes first, and"
            " making batches is not timed. Only on a CPU does trainio skip the attention between"
            " the sequences of a row; under `sdpa`, a GPU pays for the whole of each row.",
            ["Trainer", "Seconds", "Peak MB"],
            [[name, f"{it.timed_seconds:.2f}", f"{it.peak_mb:.0f}"] for name, it in steps.items()],
        )


if __name__ == "__main__":
    start(main)
