"""Very long documents and words. Quadratic work would take hours, and so meet the time limit."""

import json
import random

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, SMOLLM2, hub_folder
from support.pretraining import encoder_of, jsonl, manual

pytestmark = pytest.mark.timeout(300)
FULL = pytest.mark.full("tokenize")
WORDS = {
    "one letter": lambda size: "a" * size,
    "letters": lambda size: "".join(random.Random(0).choices("etaoinshrdlu", k=size)),
    "Chinese": lambda size: "".join(random.Random(0).choices("数据要先分词文件", k=size // 3)),
    "stops": lambda size: "." * size,
}


def tokens(report):
    return trainio.TokenFile(report.prefixes[0]).tokens


@pytest.mark.parametrize("kind", WORDS)
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        pytest.param(SMOLLM2, marks=FULL),
        pytest.param("google-bert/bert-base-uncased", marks=FULL),
        pytest.param("google-t5/t5-small", marks=FULL),
    ],
)
def test_a_megabyte_with_no_space(tokenize, name, kind):
    folder, text = hub_folder(name), WORDS[kind](1 << 20)
    assert tokens(tokenize(jsonl([text]), tokenizer=folder)).tolist() == encoder_of(folder)(text)


@pytest.mark.parametrize("unit", ["a", ".", "Mr. ", '"', "(", "A. (b “", "1. ", "\n", " ", "。"])
def test_sentences_in_a_long_run(tokenize, unit):
    text = unit * (200_000 // len(unit))
    ids = tokens(tokenize(jsonl([text]), split_sentences=True)).tolist()
    assert trainio.Tokenizer.load(EXAMPLE_TOKENIZER).decode(ids) == text


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt"])
@pytest.mark.parametrize("size", [2_000_000, pytest.param(100_000_000, marks=FULL)])
def test_one_huge_document(tokenize, name, size):
    piece = " " + "\n".join(manual()[:500]).strip()
    count = size // len(piece) + 1
    contents = {
        "a.jsonl": lambda text: jsonl([text]),
        "a.json": lambda text: json.dumps([{"text": text}], indent=1).encode(),
        "a.txt": str.encode,
    }
    report = tokenize(contents[name](piece * count), name, text_rows="file")
    assert report.num_sequences == 1
    assert np.array_equal(tokens(report), np.tile(encoder_of(EXAMPLE_TOKENIZER)(piece), count))
