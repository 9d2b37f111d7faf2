import random

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, write_jsonl

WORDS = [
    "the",
    "river",
    "turns",
    "past",
    "a",
    "mill",
    "and",
    "café",
    "where",
    "42",
    "boats",
    "wait",
]


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Chats of one to three exchanges, in which EOS ends every turn."""
    draw = random.Random(0)

    def chat():
        roles = ["user", "assistant"] * draw.randint(1, 3)
        texts = (" ".join(draw.choices(WORDS, k=draw.randint(1, 20))) for _ in roles)
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]

    rows = [{"messages": chat()} for _ in range(80)]
    return write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", rows)


@pytest.fixture
def pack(chats, tmp_path):
    """Packs the chats into a file of the given format, and returns the report."""

    def pack(format, name="train", rows=chats, **options):
        path = tmp_path / f"{name}.{'npy' if format == 'nemo' else 'parquet'}"
        options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 768, "format": format} | options
        return trainio.pack([rows], path, **options)

    return pack
