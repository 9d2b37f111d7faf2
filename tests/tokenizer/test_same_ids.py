"""Every kind of tokenizer against tokenizers 0.23."""

import itertools
import random
import string

import pytest
import regex

from support import known_ids, texts
from support import tokenizer_kinds as kinds
from trainio import Tokenizer


class Pair:
    def __init__(self, kind):
        self.source = source = kinds.source(kind)
        self.kind = kind
        self.ours = Tokenizer(kind, {"tokenizer.json": source.encode()})
        self.theirs = kinds.tokenizers.Tokenizer.from_str(source)
        self.theirs.post_processor = None  # Some trim the offsets.
        self.added = [token.content for token in self.theirs.get_added_tokens_decoder().values()]

    def differs(self, text):
        return self.ours.encode(text) != self.theirs.encode(text).ids

    def assert_same_ids(self, documents):
        for text, expected in zip(documents, self.theirs.encode_batch_fast(documents), strict=True):
            if self.ours.encode(text) != expected.ids:
                pytest.fail(f"other ids for {self.shortened(text)!a}")

    def assert_known_ids(self, documents):
        """The same check, for so much text that the reference's side is kept between runs."""
        for text, known in zip(documents, known_ids.digests(self.source, documents), strict=True):
            if known_ids.digest(self.ours.encode(text)) != known:
                pytest.fail(f"other ids for {self.shortened(text)!a}")

    def shortened(self, text):
        for size in [len(text) >> shift for shift in range(1, len(text).bit_length())]:
            while self.differs(text[size:]):
                text = text[size:]
            while self.differs(text[:-size]):
                text = text[:-size]
        return text


@pytest.fixture(scope="module", params=kinds.ENGINES)
def pair(request):
    return Pair(request.param)


def test_the_reference_is_the_promised_version():
    assert kinds.tokenizers.__version__.startswith("0.23.")


def test_engine(pair):
    assert pair.ours.engine == kinds.ENGINES[pair.kind]


def test_real_text(pair):
    pair.assert_same_ids(texts.real(60_000))


def test_hard_mixes(pair):
    pair.assert_same_ids(["", *texts.mixes(1000)])


def test_added_tokens_in_text(pair):
    halves = [token[:-1] for token in pair.added[-2:]]
    pair.assert_same_ids(texts.mixes(600, extra=pair.added[-10:] + halves, seed=2))


def test_a_sample_of_unicode(pair):
    pair.assert_same_ids(texts.in_contexts(texts.scalars(step=1201)))


def test_long_words(pair):
    letters = "".join(random.Random(0).choices(string.ascii_lowercase, k=3000))
    units = ["a", " ", "\n", "7", "=", "中", "\u0301", letters]
    lengths = [15, 16, 17, 63, 64, 65, 100, 101, 128, 129, 3000]
    pair.assert_same_ids([(unit * length)[:length] for unit in units for length in lengths] * 2)


def ends_of_rewritten_graphemes(normalizer, text):
    """Maps each place inside a grapheme that `normalizer` rewrites to that grapheme's end.

    The reference says that `é` comes from the `e` of `e` + U+0301 alone. We give it both.
    """
    return {
        inside: grapheme.end()
        for grapheme in regex.finditer(r"\X", text)
        for inside in range(grapheme.start() + 1, grapheme.end())
        if normalizer and normalizer.normalize_str(grapheme[0]) != grapheme[0]
    }


@pytest.mark.parametrize("text", ["e\u0301", "E\u0323", "a\u0323"])
def test_a_token_holds_the_whole_grapheme_that_it_comes_from(text):
    ours = Pair("t5").ours
    assert ours.encode_with_ends(text)[1][-1] == len(text.encode())


def test_ends_are_those_of_the_offsets(pair):
    for text in texts.real(10_000) + texts.mixes(400, extra=pair.added[-10:], seed=3):
        expected = pair.theirs.encode(text)
        ids, ends = pair.ours.encode_with_ends(text)
        assert ids == expected.ids
        assert ends == sorted(ends)
        assert len(ends) == len(ids)
        drops_tab = "\v" in text and pair.ours.encode("a\vb") == pair.ours.encode("ab")
        if drops_tab or pair.ours.losses(text).num_dropped_chars:
            continue  # The reference's offsets slip after what it drops.
        at = [0, *itertools.accumulate(len(c.encode()) for c in text)]
        spans = [*expected.offsets, (len(text), len(text))]
        limits = ends_of_rewritten_graphemes(pair.theirs.normalizer, text)
        held = {index for span in expected.offsets for index in range(*span)}
        shown = b"".join(
            c.encode() if index in held else b" " * len(c.encode()) for index, c in enumerate(text)
        )
        for end, ((_, last), (next_first, _)) in zip(ends, itertools.pairwise(spans), strict=True):
            # A token that shares a character with the next ends inside that character.
            # White space, and text that no token holds, go with the token after them.
            assert end <= at[limits.get(last, last)], ascii(text)
            assert not shown[end : at[min(last, next_first)]].decode().strip(), ascii(text)


@pytest.mark.full("tokenize")
def test_much_text(pair):
    pair.assert_known_ids(texts.real(500_000) + texts.mixes(5000, extra=pair.added[-10:], seed=4))


@pytest.mark.full("tokenize")
def test_every_scalar_value(pair):
    pair.assert_known_ids(texts.every_scalar())


@pytest.mark.parametrize("kind", ["t5", "xlm-roberta"])
def test_ties_fall_as_in_the_reference_for_a_file_and_for_an_object(kind):
    pair = Pair(kind)
    runs = [unit * length for unit in "-=.*_#0al" for length in range(1, 40)]
    pair.assert_same_ids(runs)
    pair.ours = Tokenizer.load(pair.theirs)
    pair.assert_same_ids(runs)


def test_special_tokens_in_plain_ranges_are_ordinary_text(pair):
    added = pair.theirs.get_added_tokens_decoder()
    specials = {id: token.content for id, token in added.items() if token.special}
    unknown = pair.ours.special_tokens.get("unk_token")
    splitting = kinds.tokenizers.Tokenizer.from_str(pair.theirs.to_str())
    splitting.encode_special_tokens = True
    encode = pair.ours._native.encode_with_plain_ranges
    for id, token in [it for it in specials.items() if it[1] != unknown][-5:]:
        for before, after in [("", ""), ("Größe ", " now"), ("a.", ".b")]:
            text, start = before + token + after, len(before.encode())
            plain = [(start, start + len(token.encode()))]
            ids, ends = encode(text, plain)
            assert id not in ids
            assert ends == sorted(ends)
            assert len(ends) == len(ids)
            expected = splitting.encode(text).ids
            # The reference still gives other added tokens, and those of the model's own vocabulary.
            if added.keys().isdisjoint(expected):
                assert ids == expected
            # The same token outside the range is still found.
            whole = f"{text} {token} end"
            assert encode(whole, plain)[0].count(id) == pair.ours.encode(f"x {token} end").count(id)
            assert encode(f"{whole} x", [(len(whole.encode()) + 1, 10**6)]) == (
                pair.ours.encode_with_ends(f"{whole} x")
            )
