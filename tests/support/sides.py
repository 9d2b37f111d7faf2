"""Rows of preference data, and readers of their packed files that rely on pyarrow alone."""

from itertools import accumulate, pairwise

from support import oracle
from support.packs import marked


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def system(text):
    return {"role": "system", "content": text}


def turn(role, text):
    """A message as the example tokenizer's template prints it, when it is not scored."""
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def scored(text):
    return f"<|im_start|>assistant\n«{text}<|im_end|>»\n"


def numbered_pairs(count):
    """Pairs of many lengths. Each has its line number in all of its texts."""
    return [
        {
            "prompt": [user(f"question {line}")],
            "chosen": [reply(f"good {line}" + " yes" * (line % 7))],
            "rejected": [reply(f"bad {line}" + " no" * (line % 11))],
            "margin": line / 4,
        }
        for line in range(1, count + 1)
    ]


def rows_of(path):
    return oracle("pyarrow.parquet").read_table(path).to_pylist()


def sequences(row):
    """The ids and the mask of each sequence in a pack."""
    spans = pairwise([0, *accumulate(row["seq_lengths"])])
    return [(row["token_ids"][a:b], list(map(bool, row["completion_mask"][a:b]))) for a, b in spans]


def read_sides(path):
    each = [side for row in rows_of(path) for side in sequences(row)]
    return list(zip(each[::2], each[1::2], strict=True))


def read_pairs(path):
    return sorted((marked(chosen), marked(rejected)) for chosen, rejected in read_sides(path))


def read_labelled(path):
    packs = [zip(sequences(row), row["desirable"], strict=True) for row in rows_of(path)]
    return sorted((marked(sample), bool(label)) for pack in packs for sample, label in pack)
