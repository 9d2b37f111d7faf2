"""Small packed files, and readers that use NumPy and pyarrow, so that no test relies on ours."""

import random
from functools import cache
from itertools import accumulate, groupby, pairwise

import numpy as np

import trainio
from support import EXAMPLE_TOKENIZER, oracle


def read_packs(path):
    """Each pack as a list of samples, and each sample as (ids, whether each id is a target)."""
    if path.suffix == ".npy":
        rows = np.load(path, allow_pickle=True)
    else:
        rows = oracle("pyarrow.parquet").read_table(path).to_pylist()
    return [list(_samples(row)) for row in rows]


def read_samples(path):
    return [sample for pack in read_packs(path) for sample in pack]


def _samples(row):
    ids = row["input_ids"]
    if "labels" in row:
        starts = [0, *accumulate(row.get("seq_lengths", [len(ids)]))]
        trained = [label != -100 for label in row["labels"]]
    else:
        starts = [*row["seq_start_id"], len(ids)]
        trained = [False, *map(bool, row["loss_mask"][:-1])]
    for start, end in pairwise(starts):
        yield ids[start:end], trained[start:end]


@cache
def example_tokenizer():
    return oracle("tokenizers").Tokenizer.from_file(str(EXAMPLE_TOKENIZER / "tokenizer.json"))


def marked(sample, tokenizer=None):
    """The sample's text, with «» around each trained run."""
    decode = (tokenizer or example_tokenizer()).decode
    runs = groupby(zip(*sample, strict=True), key=lambda token: token[1])
    return "".join(
        ("«{}»" if is_trained else "{}").format(
            decode([id_ for id_, _ in run], skip_special_tokens=False)
        )
        for is_trained, run in runs
    )


def chat(*texts):
    """A row of alternating user and assistant messages."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]}


def mixed_packs(path, num_samples, *, seed=0, median=12, pack_size=64, **options):
    """Packs of samples with log-normal lengths and prompts of any length. Gives path and rows."""
    draw, samples = random.Random(seed), []
    for number in range(num_samples):
        length = min(3 + int(median * draw.lognormvariate(0, 1.3)), pack_size)
        ids, start = [100 + number, *draw.choices(range(100, 1500), k=length - 1)], draw.random()
        start = 1 + int(start * (length - 1))
        samples.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    trainio.pack(samples, path, tokenizer=EXAMPLE_TOKENIZER, pack_size=pack_size, **options)
    return path, samples
