"""Made-up token files and a WordPiece vocabulary for them, written without trainio's help."""

import json
import random
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[BOS]", "[EOS]"]
PAD, UNK, CLS, SEP, MASK, BOS, EOS = range(7)
SENTINELS = range(7, 107)
WORDS = range(107, 807)
PIECES = range(807, 1007)
TOKENS = [
    *SPECIALS,
    *(f"<extra_id_{number}>" for number in range(len(SENTINELS))),
    *(f"w{id}" for id in WORDS),
    *(f"##p{id}" for id in PIECES),
]


def write_tokenizer(folder, tokens=TOKENS, **special_tokens):
    """A folder that transformers loads too. The first 107 tokens are the special ones."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {token: id for id, token in enumerate(tokens)},
    }
    pipeline = {
        "version": "1.0",
        **dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"]),
        "added_tokens": [
            {"id": id, "content": tokens[id], "special": True, **flags} for id in range(WORDS.start)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{token[1:-1].lower()}_token": token for token in SPECIALS},
        "additional_special_tokens": [tokens[id] for id in SENTINELS],
        **special_tokens,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def write_corpus(prefix, documents, dtype=np.int32):
    """Megatron's two files, from documents that are lists of sequences of ids."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    starts = np.array([0, *accumulate(map(len, documents))], "<i8")
    code = {np.int32: 4, np.uint16: 8}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(starts))
    arrays = b"".join(array.tobytes() for array in (lengths, offsets, starts))
    Path(f"{prefix}.idx").write_bytes(header + arrays)
    ids = [id for sequence in sequences for id in sequence]
    Path(f"{prefix}.bin").write_bytes(np.array(ids, dtype).tobytes())
    return str(prefix)


def _draws(seed):
    """`below(n)`, from the one method of `random` whose stream Python promises to keep."""
    source = random.Random(seed)
    return lambda end: int(source.random() * end)


def numbered_documents(num_documents, *, seed=0, first_id=0, max_length=60):
    """Documents of one sequence each, in which every token has an id of its own."""
    below = _draws(seed)
    ends = list(accumulate((1 + below(max_length) for _ in range(num_documents)), initial=first_id))
    return [[range(ends[at], ends[at + 1])] for at in range(num_documents)]


def texts(num_documents, *, seed=0):
    """Documents of one sequence each that end in EOS, with a few pad ids and empty documents."""
    below = _draws(seed)

    def text():
        ids = [PAD if below(300) == 0 else WORDS[below(len(WORDS))] for _ in range(below(120))]
        return [[*ids, EOS]] if ids else []

    return [text() for _ in range(num_documents)]


def prose(num_documents, *, seed=0, has_separators=False):
    """Documents of sentences of words. Some are empty, some one sentence, some have a huge one."""
    below = _draws(seed)

    def token():
        if has_separators and below(150) == 0:
            return (SEP, PAD)[below(2)]
        return PIECES[below(len(PIECES))] if below(4) == 0 else WORDS[below(len(WORDS))]

    def sentence():
        length = 500 + below(200) if below(150) == 0 else 1 + below(30)
        return [WORDS[below(len(WORDS))], *(token() for _ in range(length - 1))]

    return [[sentence() for _ in range(below(24))] for _ in range(num_documents)]
