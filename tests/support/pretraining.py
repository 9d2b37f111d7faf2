"""Text to tokenize, and the files that Megatron's own code writes for it."""

import functools
import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import trainio
from support import oracle

UNUSUAL_TEXTS = [
    "Größe, naïve café. Ελληνικά и русский текст.",
    "",
    "数据要先分词。然后写入文件！日本語のテキスト。",
    "  spaces first,\ttabs\r\nand line ends last\n\n",
    "one line\u2028and one paragraph\u2029and a next line\x85in one string",
    'a "quote", a back\\slash, a joint }{" and 🦀👩‍🔬',
    "special tokens in the text: <|endoftext|> [SEP] </s> <|im_end|>",
    " ",
]


@functools.cache
def manual():
    """The paragraphs of Python's language reference, which every installation holds."""
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph.strip()]


def text_rows(texts):
    return [{"text": text} for text in texts]


def jsonl(texts):
    rows = (json.dumps(row, ensure_ascii=False) + "\n" for row in text_rows(texts))
    return "".join(rows).encode()


def reference_tokenizer(folder):
    return oracle("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))


def encoder_of(folder, *, add_special_tokens=False):
    """The function from text to ids of tokenizers 0.23."""
    tokenizer = reference_tokenizer(folder)
    tokenizer.no_truncation()
    return lambda text: tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


def indexed_dataset():
    return oracle("megatron.core.datasets.indexed_dataset")


def write_with_megatron(prefix, values, encode, *, eod=None, vocab_size=None, dtype=None):
    """Each value is a text or a list of sentences, and is stored as `preprocess_data.py` would."""
    megatron = indexed_dataset()
    dtype = dtype or megatron.DType.optimal_dtype(vocab_size)
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for value in values:
        sequences = [
            ids for ids in map(encode, [value] if isinstance(value, str) else value) if ids
        ]
        if sequences and eod is not None:
            sequences[-1] = [*sequences[-1], eod]
        builder.add_document([id for ids in sequences for id in ids], list(map(len, sequences)))
    builder.finalize(f"{prefix}.idx")
    return prefix


def pair(prefix):
    """The content of the `.bin` and the `.idx`."""
    return [Path(f"{prefix}{suffix}").read_bytes() for suffix in (".bin", ".idx")]


def folder_content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()} if folder.exists() else {}


def documents_of(prefix):
    """The ids of each sequence of each document."""
    file = trainio.TokenFile(prefix)
    starts = np.asarray(file.document_indices).tolist()
    return [[file[n].tolist() for n in range(*starts[d : d + 2])] for d in range(len(starts) - 1)]
