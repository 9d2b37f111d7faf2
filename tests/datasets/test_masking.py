"""What BERT and T5 samples hold in the stable order."""

from collections import Counter
from itertools import chain, groupby, pairwise

import numpy as np
import pytest

import trainio
from support import corpora
from support.corpora import BOS, CLS, EOS, MASK, PIECES, SENTINELS, SEP, UNK, WORDS

DOCUMENTS = corpora.prose(200)


@pytest.fixture
def build(prose, tokenizer):
    def run(kind, paths=prose[0], **options):
        options = {"seq_length": 128, "split": "1", "tokenizer": tokenizer} | options
        dataset = trainio.build_datasets(kind, paths, **options)[0]
        return dataset, dataset.batch(range(len(dataset)))

    return run


def unmasked(batch):
    return np.where(batch["loss_mask"] == 1, batch["labels"], batch["text"])


def bert_rows(batch):
    """Each sample's two segments, as they are in the corpus."""
    for ids, is_swapped in zip(unmasked(batch).tolist(), batch["is_random"], strict=True):
        assert ids[0] == CLS
        middle = ids.index(SEP)
        end = ids.index(SEP, middle + 1) if ids.count(SEP) > 1 else middle
        first, second = ids[1:middle], ids[middle + 1 : end]
        yield (second, first) if is_swapped else (first, second)


def t5_rows(batch):
    """Each sample's text with its spans put back, and those spans."""
    for row in range(len(batch["labels"])):
        labels = batch["labels"][row][batch["loss_mask"][row] == 1].tolist()
        assert batch["text_dec"][row][batch["dec_mask"][row] == 1].tolist() == [BOS, *labels[:-1]]
        assert labels.pop() == EOS
        runs = [list(run) for _, run in groupby(labels, lambda id: id in SENTINELS)]
        assert runs[::2] == [[id] for id in SENTINELS[: len(runs) // 2]]
        spans = dict(zip(SENTINELS, runs[1::2], strict=False))
        shown = batch["text_enc"][row][batch["enc_mask"][row] == 1].tolist()
        assert not any(a in spans and b in spans for a, b in pairwise(shown))
        yield [id for token in shown for id in spans.get(token, [token])], list(spans.values())


def as_text(ids):
    return "".join(map(chr, ids))


@pytest.mark.parametrize(
    ("kind", "options", "min_sentences"),
    [("bert", {}, 2), ("bert", {"classification_head": False}, 1), ("t5", {}, 1)],
)
def test_an_epoch_holds_every_token_once_or_counts_it(build, kind, options, min_sentences):
    dataset, batch = build(kind, **options)
    rows = (
        [a + b for a, b in bert_rows(batch)] if kind == "bert" else [r for r, _ in t5_rows(batch)]
    )
    usable = [[*chain(*document)] for document in DOCUMENTS if len(document) >= min_sentences]
    assert max(len(sentence) for document in DOCUMENTS for sentence in document) > 512
    whole = "\0".join(map(as_text, usable))
    assert all(as_text(row) in whole for row in rows)

    served, wanted = (Counter(id for ids in part for id in ids) for part in (rows, usable))
    left_out = {part["cause"][:9]: part for part in dataset.summary()[0].left_out}
    assert served <= wanted and not batch["truncated"].any()
    assert (
        (wanted - served).total() == left_out.get("rows of o", {"num_tokens": 0})["num_tokens"] < 5
    )
    assert left_out["empty doc"]["num_documents"] == DOCUMENTS.count([])
    num_left_out = sum(part["num_tokens"] for part in left_out.values())
    assert served.total() + num_left_out == sum(len(s) for d in DOCUMENTS for s in d)


def test_every_epoch_has_the_same_rows_in_a_new_order_with_new_masks(build):
    length = len(build("t5")[0])
    rows = list(t5_rows(build("t5", num_samples=2 * length)[1]))
    first, second = (
        {as_text(row): spans for row, spans in part} for part in (rows[:length], rows[length:])
    )
    assert first.keys() == second.keys()
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 8
    assert not any(first[row] == second[row] for row in first if len(row) > 100)


def test_bert_rates(build):
    _, batch = build("bert", num_samples=12_000)
    is_masked, original = batch["loss_mask"] == 1, unmasked(batch)
    assert is_masked.sum() / (original >= WORDS.start).sum() == pytest.approx(0.15, abs=0.002)
    assert is_masked.any(axis=1).all() and (batch["labels"][~is_masked] == -1).all()
    shown, hidden = batch["text"][is_masked], original[is_masked]
    assert (hidden >= WORDS.start).all()
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.005)
    assert (shown == hidden).mean() == pytest.approx(0.1, abs=0.004)
    replacements = shown[(shown != MASK) & (shown != hidden)]
    assert set(replacements) == {*WORDS, *PIECES}
    assert batch["is_random"].mean() == pytest.approx(0.5, abs=0.02)
    # No stretch of a full row is spared.
    is_full = batch["padding_mask"].sum(axis=1) > 105
    by_stretch = is_masked[is_full, 4:100].reshape(-1, 6, 16).mean(axis=(0, 2))
    assert by_stretch == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize("is_whole", [True, False])
def test_words_are_masked_whole(build, is_whole):
    _, batch = build("bert", masking_do_full_word=is_whole, classification_head=False)
    original, is_masked = unmasked(batch), batch["loss_mask"] == 1
    is_inside_word = (original[:, 1:] >= PIECES.start) & (original[:, :-1] >= WORDS.start)
    is_split = is_inside_word & (is_masked[:, 1:] != is_masked[:, :-1])
    # Only a row whose every word is over its budget has a lone piece masked.
    assert is_split[is_masked.sum(axis=1) > 1].any() != is_whole


@pytest.mark.parametrize("marker", ["▁", "Ġ"])
def test_words_of_other_vocabularies_are_masked_whole(build, tmp_path, marker):
    tokens = [*corpora.TOKENS[: WORDS.start], *(f"{marker}w{id}" for id in WORDS)]
    other = corpora.write_tokenizer(tmp_path, tokens + [f"p{id}" for id in PIECES])
    assert np.array_equal(build("bert", tokenizer=other)[1]["text"], build("bert")[1]["text"])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"masking_use_geometric_distribution": False}, [1, 1 / 2, 1 / 3, 1 / 4]),
        ({"masking_use_longer_ngrams": True}, [1 / 4, 1 / 3, 1 / 2, 1]),
        ({}, [0.2, 0.16, 0.128, 0.512]),
    ],
)
def test_span_lengths(build, tmp_path, options, weights):
    # Spans are sparse here, so few touch, and only the last ones are cut to the budget.
    prefix = corpora.write_corpus(tmp_path / "a", [[[WORDS[0]] * 20_000]])
    sizes = {"seq_length": 20_002, "seq_length_decoder": 400, "num_samples": 150}
    masking = {
        "masking_probability": 0.008,
        "masking_max_ngram": 4,
        "short_sequence_probability": 0,
    }
    _, batch = build("t5", prefix, **sizes, **masking, **options)
    counts = np.bincount([len(span) for _, spans in t5_rows(batch) for span in spans])
    assert counts[1:5] / counts.sum() == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)


def test_t5_rate(build):
    rows = list(t5_rows(build("t5", seq_length=512, num_samples=2000)[1]))
    num_masked = sum(len(span) for _, spans in rows for span in spans)
    assert num_masked / sum(len(row) for row, _ in rows) == pytest.approx(0.15, abs=0.002)


def test_t5_keeps_separators_and_stays_within_a_tight_decoder(build, prose):
    dataset, batch = build("t5", prose[2], seq_length_decoder=25)
    assert sum(len(row) for row, _ in t5_rows(batch)) == dataset.summary()[0].num_stored_tokens
    assert batch["dec_mask"].all(axis=1).any() and not (batch["labels"] == SEP).any()


def test_short_rows(build, tmp_path):
    prefix = corpora.write_corpus(tmp_path / "a", [[[WORDS[0]] * 300_000]])
    _, batch = build("t5", prefix, seq_length=23, short_sequence_probability=0.2)
    counts = np.bincount([len(row) for row, _ in t5_rows(batch)])
    # 10 and 20 share a factor, which in Megatron makes most short lengths impossible.
    assert counts[2:] / counts.sum() == pytest.approx([0.01] * 19 + [0.81], abs=0.008)
    assert counts[2:].all()


def test_segments_part_between_sentences(build, tmp_path):
    documents = [[[WORDS[0]] + [WORDS[1]] * length for length in range(3, 20)]] * 40
    _, batch = build("bert", corpora.write_corpus(tmp_path / "a", documents))
    assert all(first[0] == second[0] == WORDS[0] for first, second in bert_rows(batch))


def test_masks_are_right_for_any_pad_id(build):
    _, batch = build("bert", special_tokens={"pad": UNK})
    separators = np.cumsum(unmasked(batch)[:, ::-1] == SEP, axis=1)[:, ::-1]
    assert np.array_equal(batch["padding_mask"], separators > 0)
    assert np.array_equal(batch["types"], separators == 1)
    assert np.array_equal(batch["text"] == UNK, separators == 0)


@pytest.mark.parametrize("order", ["stable", "megatron"])
def test_permutation_moves_further_tokens_and_asks_for_them(build, order):
    (_, plain), (_, permuted) = (
        build("bert", order=order, masking_do_permutation=on) for on in (False, True)
    )
    assert np.array_equal(unmasked(plain), unmasked(permuted))
    is_moved = permuted["loss_mask"] > plain["loss_mask"]
    assert np.array_equal(plain["text"][~is_moved], permuted["text"][~is_moved])
    assert np.array_equal(np.sort(plain["text"]), np.sort(permuted["text"]))
    assert is_moved.sum() / plain["loss_mask"].sum() == pytest.approx(1, abs=0.03)
    assert (plain["text"] != permuted["text"])[is_moved].mean() > 0.85


@pytest.mark.parametrize("kind", ["gpt", "bert", "t5"])
def test_a_filler_has_no_loss_and_leaves_no_trace(build, kind):
    """Megatron-LM issue 1269 and pull 6981: padding leaked into later loss masks."""
    dataset, alone = build(kind, num_samples=2)
    batch = dataset.batch([None, 1, None])
    assert not batch["loss_mask"][[0, 2]].any()
    assert all(np.array_equal(batch[key][1], alone[key][1]) for key in alone)
    if kind == "bert":
        assert batch["is_random"][0] == -1
