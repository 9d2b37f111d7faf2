"""Distinct rows for tests of mixes, duplicates and leaks, and a way to read a rejects file."""

import json
import random
import re
from functools import cache

from support import texts
from support.packs import chat


@cache
def _words():
    return sorted(set(re.findall(r"[a-z]{3,9}", "".join(texts.real(300_000)))))


def sentence(draw, least, most):
    return " ".join(draw.choices(_words(), k=draw.randint(least, most)))


def chats(name, count, reply_words=(3, 30)):
    """Chats whose prompts start with `name` and their line in a JSON lines file."""
    draw = random.Random(name)
    return [
        chat(f"{name} {line}: {sentence(draw, 3, 12)}", sentence(draw, *reply_words))
        for line in range(1, count + 1)
    ]


def name_and_line(text):
    """Of the chat whose decoded text this is."""
    name, line = re.search(r"(\w+) (\d+):", text).groups()
    return name, int(line)


def questions(count, seed=0):
    draw = random.Random(seed)
    return [
        f"{sentence(draw, 6, 14).capitalize()} {draw.randint(2, 99)} {sentence(draw, 6, 14)}. "
        f"How many {sentence(draw, 2, 4)} are there?"
        for _ in range(count)
    ]


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
