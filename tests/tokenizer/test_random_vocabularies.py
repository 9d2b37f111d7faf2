"""Byte-level vocabularies that no trainer would write, against tokenizers 0.23.

Their tokens cut characters anywhere, their merges come in any order, and some tokens cannot be
reached by merging. So they try each reason for which a long word may or may not be cut.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from trainio import Tokenizer, TrainioError

CHARACTERS = "中丮文字のは。aé \x04😀"
TO_LETTERS = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def letters(text):
    return TO_LETTERS.pre_tokenize_str(text)[0][0]


def random_text(draws, length):
    return "".join(draws.choices(CHARACTERS, weights=[6] * 6 + [1] * 6, k=length))


def random_pair(seed):
    draws = random.Random(seed)
    dropped = draws.choice(["", "", letters("\x04"), letters("😀")[0], letters("丮")[2]])
    tokens = sorted(set(TO_LETTERS.alphabet()) - {dropped})
    merges = []
    pieces = [letter for letter in letters(random_text(draws, 3000)) if letter != dropped]
    for _ in range(draws.randrange(5, 90)):
        at = draws.randrange(len(pieces) - 1)
        pair = (pieces[at], pieces[at + 1])
        merges.append(pair)
        tokens.append("".join(pair))
        spaced = f" {' '.join(pieces)} ".replace(f" {' '.join(pair)} ", f" {''.join(pair)} ")
        pieces = spaced.split(" ")[1:-1]
    if seed % 3 == 0:
        draws.shuffle(merges)
    tokens += [letters(random_text(draws, draws.randrange(1, 7))) for _ in range(seed % 5)]
    ids = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    model = tokenizers.models.BPE(ids, list(dict.fromkeys(merges)), ignore_merges=seed % 2 == 0)
    theirs = tokenizers.Tokenizer(model)
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=seed % 7 < 4)
    ours = Tokenizer("random", {"tokenizer.json": theirs.to_str().encode()})
    assert ours.engine == "trainio byte-level BPE"
    return ours, theirs


@pytest.mark.parametrize("first_seed", range(0, 210, 30))
def test_the_ids_are_the_same(first_seed):
    for seed in range(first_seed, first_seed + 30):
        ours, theirs = random_pair(seed)
        draws = random.Random(seed)
        decoder = tokenizers.decoders.ByteLevel()
        texts = [decoder.decode([token]) for token in sorted(theirs.get_vocab()) if len(token) > 1]
        texts += [random_text(draws, draws.choice([2, 6, 12, 40, 300])) for _ in range(80)]
        # The second time, the words come from the cache.
        for text, expected in [*zip(texts, theirs.encode_batch_fast(texts), strict=True)] * 2:
            assert ours.encode(text) == expected.ids, (seed, text)


def test_threads_that_fill_the_shared_cache_get_the_same_ids():
    ours, theirs = random_pair(1)
    assert json.loads(theirs.to_str())["pre_tokenizer"]["use_regex"]
    draws = random.Random(0)
    words = [random_text(draws, draws.randrange(1, 14)) for _ in range(30_000)]
    texts = [" ".join(draws.choices(words, k=600)) for _ in range(100)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(ours.encode, texts))
    assert found == [encoding.ids for encoding in theirs.encode_batch_fast(texts)]


def test_a_text_that_the_pattern_gives_up_on_is_an_error():
    _, theirs = random_pair(1)
    stages = tokenizers.pre_tokenizers
    split = stages.Split(tokenizers.Regex(r"(?<!x)(a+)+\1b|c"), "isolated")
    theirs.pre_tokenizer = stages.Sequence([split, TO_LETTERS])
    ours = Tokenizer("random", {"tokenizer.json": theirs.to_str().encode()})
    with pytest.raises(TrainioError, match="cannot encode this text"):
        ours.encode("c c " + "a" * 40 + " b")
    assert ours.encode("a c") == theirs.encode("a c").ids
