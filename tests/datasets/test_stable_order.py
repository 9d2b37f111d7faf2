"""The promises of the stable order, checked on the tokens that come out."""

import hashlib
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import trainio
from support import corpora


def train(kind, paths, **options):
    return trainio.build_datasets(kind, paths, split="1", **options)[0]


def everything(dataset, start=0, stop=None):
    return dataset.batch(range(start, len(dataset) if stop is None else stop))


def assert_same_batch(one, other):
    assert one.keys() == other.keys()
    for key in one:
        assert np.array_equal(one[key], other[key]), key


def assert_uniform(counts):
    """Chi-squared is within five standard deviations of its mean."""
    counts = np.ravel(counts)
    score, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert score < freedom + 5 * (2 * freedom) ** 0.5


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """A source of several groups in which each token's id is its place, and its documents."""
    documents = corpora.numbered_documents(3000)
    prefix = corpora.write_corpus(tmp_path_factory.mktemp("numbered") / "a", documents)
    return prefix, [document[0] for document in documents]


@pytest.mark.parametrize("kind", ["gpt", "bert", "t5"])
def test_a_sample_does_not_depend_on_the_length_of_the_run(kind, prose, tokenizer):
    paths = [3, prose[0], 1, prose[1]]
    options = {"seq_length": 64, "tokenizer": tokenizer}
    short, one_epoch, long = (
        train(kind, paths, num_samples=n, **options) for n in (70, None, 10**15)
    )
    assert_same_batch(everything(short), everything(long, stop=70))
    assert_same_batch(everything(one_epoch), everything(long, stop=len(one_epoch)))
    assert len(long) == 10**15
    assert_same_batch(long[10**15 - 1], long[-1])
    reseeded = train(kind, paths, num_samples=70, seed=1235, **options)
    rows = [{row.tobytes() for row in everything(d)["labels"]} for d in (short, reseeded)]
    assert not rows[0] & rows[1]


@pytest.mark.parametrize(("num_documents", "seq_length"), [(1200, 97), (40, 16), (2, 200)])
def test_no_token_repeats_before_all_are_read(tmp_path, num_documents, seq_length):
    documents = corpora.numbered_documents(num_documents)
    num_tokens = documents[-1][0].stop
    prefix = corpora.write_corpus(tmp_path / "a", documents)
    dataset = train(
        "gpt", prefix, seq_length=seq_length, num_samples=4 * num_tokens // seq_length + 9
    )
    stream = everything(dataset)["tokens"].ravel()
    for epoch in range(4):
        read = stream[epoch * num_tokens : (epoch + 1) * num_tokens]
        assert np.array_equal(np.sort(read), np.arange(num_tokens))


def test_windows_hold_whole_runs_of_documents_and_every_token_is_a_label_once(numbered):
    prefix, documents = numbered
    dataset = train("gpt", prefix, seq_length=50)
    batch = everything(dataset)
    assert np.array_equal(batch["tokens"][:, 1:], batch["labels"][:, :-1])
    jumps = batch["labels"] != batch["tokens"] + 1
    assert set(batch["tokens"][jumps]) <= {document[-1] for document in documents}
    assert set(batch["labels"][jumps]) <= {document[0] for document in documents}
    assert len(np.unique(batch["labels"])) == batch["labels"].size

    (summary,) = dataset.summary()
    (tail,) = summary.left_out
    num_seen = len(np.union1d(batch["tokens"], batch["labels"]))
    assert num_seen + tail["num_tokens"] == summary.num_stored_tokens == documents[-1].stop


def test_each_epoch_has_new_neighbours_new_cuts_and_a_new_order(numbered):
    prefix, documents = numbered
    length = len(train("gpt", prefix, seq_length=50))
    dataset = train("gpt", prefix, seq_length=50, num_samples=3 * length)
    epochs = [everything(dataset, start, start + length - 3) for start in (0, length + 2)]

    def neighbours(batch):
        jumps = batch["labels"] != batch["tokens"] + 1
        return set(zip(batch["tokens"][jumps], batch["labels"][jumps], strict=True))

    def places(batch):
        found = np.full(documents[-1].stop, np.nan)
        found[batch["tokens"]] = np.arange(len(batch["tokens"]))[:, None]
        return found[[document[0] for document in documents]]

    first, second = map(neighbours, epochs)
    assert len(first) > 2900 and len(first & second) < 25
    first, second = (set(batch["tokens"][:, 0]) for batch in epochs)
    assert len(first & second) < length / 20
    first, second = map(places, epochs)
    both = ~np.isnan(first + second)
    assert abs(np.corrcoef(first[both], second[both])[0, 1]) < 0.08


def test_a_place_in_the_run_says_nothing_of_the_place_in_the_file(numbered):
    prefix, documents = numbered
    dataset = train("gpt", prefix, seq_length=50, num_samples=20_000)
    batch, per_epoch = everything(dataset), documents[-1].stop / 50
    in_file = batch["tokens"][:, 0] / documents[-1].stop
    in_epoch = np.arange(len(dataset)) / per_epoch % 1
    unit_square = {"bins": 10, "range": [[0, 1], [0, 1]]}
    assert_uniform(np.histogram2d(in_epoch, in_file, **unit_square)[0])
    assert_uniform(np.histogram2d(in_file[:-1], in_file[1:], **unit_square)[0])


def test_every_order_of_a_few_documents_is_equally_likely(tmp_path):
    prefix = corpora.write_corpus(tmp_path / "a", [[[id]] for id in range(4)])
    dataset = train("gpt", prefix, seq_length=4, num_samples=12_000)
    orders = Counter(map(tuple, everything(dataset)["tokens"]))
    assert len(orders) == 24
    assert_uniform(list(orders.values()))


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_shards_and_token_types_do_not_change_the_stream(kind, tmp_path, tokenizer):
    documents = corpora.prose(120)
    merged = corpora.write_corpus(tmp_path / "merged", documents)
    for number, (start, stop) in enumerate(pairwise([0, 0, 1, 50, 50, 119, 120, 120])):
        corpora.write_corpus(tmp_path / f"shard{number}", documents[start:stop], np.uint16)
    options = {"seq_length": 64, "split": "2,1,1", "num_samples": (900, None, None)}
    whole, sharded = (
        trainio.build_datasets(kind, paths, tokenizer=tokenizer, **options)
        for paths in (merged, tmp_path / "shard*")
    )
    for one, other in zip(whole, sharded, strict=True):
        assert_same_batch(everything(one), everything(other))


def test_no_document_is_in_two_splits(tmp_path):
    sentences = [document[0] for document in corpora.numbered_documents(70)]
    documents = [sentences[start : start + 7] for start in range(0, 70, 7)]
    prefix = corpora.write_corpus(tmp_path / "a", documents)
    datasets = trainio.build_datasets(
        "gpt", prefix, seq_length=8, split="11,5,4", num_samples=[400] * 3
    )
    ids = [np.unique(everything(dataset)["tokens"]) for dataset in datasets]
    assert np.array_equal(np.concatenate(ids), np.arange(sentences[-1].stop))
    assert {part[0] for part in ids} <= {document[0][0] for document in documents}


def test_validation_can_end_in_a_padded_window(numbered):
    prefix, documents = numbered
    options = {"seq_length": 1000, "split": "0,1", "drop_last_partial_validation_sequence": False}
    _, once, _ = trainio.build_datasets("gpt", prefix, **options)
    _, twice, _ = trainio.build_datasets(
        "gpt", prefix, num_samples=(0, 2 * len(once), 0), **options
    )
    assert_same_batch(everything(once), everything(twice, stop=len(once)))
    for batch in (everything(once), everything(twice, start=len(once))):
        trained = batch["labels"][batch["loss_mask"] == 1]
        assert len(np.unique(trained)) == len(trained) == documents[-1].stop - 1
    assert once.summary()[0].left_out == []


def test_shares_hold_in_every_window(tmp_path):
    weights = np.array([0.5, 0.2, 0.11, 0.1, 0.05, 0.03, 0.009, 0.001])
    paths = []
    for seed, weight in enumerate(weights):
        documents = corpora.numbered_documents(9, seed=seed, first_id=1000 * seed)
        paths += [weight, corpora.write_corpus(tmp_path / f"s{seed}", documents)]
    dataset = train("gpt", paths, seq_length=4, num_samples=10**13)
    for start in (0, 10**13 - 5000):
        batch = everything(dataset, start, start + 5000)
        sources = batch["tokens"][:, 0] // 1000
        assert np.array_equal(sources, batch["dataset_id"])
        # The error of a window is the difference of two running errors.
        errors = np.cumsum(np.eye(8)[sources] - weights, axis=0)
        assert np.ptp(np.vstack([np.zeros(8), errors]), axis=0).max() < 3.36
        counts = [source.num_samples for source in dataset.summary(start, start + 5000)]
        assert counts == np.bincount(sources).tolist() == (5000 * weights).round().tolist()


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_an_unweighted_blend_is_one_epoch_of_each_source(kind, prose, tokenizer):
    options = {"seq_length": 64, "tokenizer": tokenizer}
    _, weighted, _ = trainio.build_datasets(
        kind, [9, prose[0], 1, prose[1]], split="0,1", full_validation=True, **options
    )
    for blend in (train(kind, prose[:2], **options), weighted):
        batch = everything(blend)
        ids = batch.pop("dataset_id")
        for number, path in enumerate(prose[:2]):
            own = {key: array[ids == number] for key, array in batch.items()}
            assert_same_batch(own, everything(train(kind, path, **options)))


def test_a_source_listed_twice_has_two_orders(numbered):
    batch = everything(train("gpt", [numbered[0]] * 2, seq_length=50, num_samples=200))
    assert np.bincount(batch["dataset_id"]).tolist() == [100, 100]
    assert len(np.unique(batch["tokens"], axis=0)) == 200


def test_a_source_too_short_for_its_blend_is_reported(tmp_path, caplog):
    sizes = {"long": 500, "short": 30}
    paths = [corpora.write_corpus(tmp_path / name, [[range(n)]]) for name, n in sizes.items()]
    dataset = train("gpt", paths, seq_length=50)
    assert [source.left_out[0]["num_tokens"] for source in dataset.summary()] == [49, 30]
    assert "leaves out 30 tokens (5.66%): sources shorter than one sample" in caplog.text


def test_document_boundaries(numbered):
    prefix, documents = numbered
    starts = [document[0] for document in documents]
    batch = everything(train("gpt", prefix, seq_length=64, inter_document_masking=True))
    for tokens, edges, longest, positions in zip(
        *(batch[key] for key in ("tokens", "cu_seqlens", "max_seqlen", "position_ids")), strict=True
    ):
        expected = np.union1d(np.flatnonzero(np.isin(tokens, starts)), [0, 64]).tolist()
        assert edges.tolist() == expected + [64] * (65 - len(expected))
        assert longest == np.diff(expected).max()
        assert positions.tolist() == [at for a, b in pairwise(expected) for at in range(b - a)]


def test_stored_ids_are_never_taken_for_padding(texts, tokenizer):
    with_tokenizer = everything(train("gpt", texts[0], seq_length=64, tokenizer=tokenizer))
    assert (with_tokenizer["labels"] == corpora.PAD).any() and with_tokenizer["loss_mask"].all()
    assert_same_batch(with_tokenizer, everything(train("gpt", texts[0], seq_length=64)))


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_origin_names_the_stored_text(kind, tmp_path, tokenizer):
    shards = {str(tmp_path / f"s{seed}"): corpora.prose(15, seed=seed) for seed in range(3)}
    for prefix, documents in shards.items():
        corpora.write_corpus(prefix, documents)
    dataset = train(kind, tmp_path / "s*", seq_length=64, tokenizer=tokenizer, num_samples=400)
    per_epoch = dataset.summary()[0].num_samples_per_epoch
    assert [dataset.origin(index).epoch for index in (0, per_epoch - 1, per_epoch + 1)] == [0, 0, 1]
    for index in range(len(dataset)):
        ids = []
        for span in dataset.origin(index).spans:
            stored = np.concatenate(shards[span["prefix"]][span["document"]]).tolist()
            assert span["ids"] == stored[span["tokens"]["start"] : span["tokens"]["end"]]
            ids += span["ids"]
        sample = dataset[index]
        if kind == "gpt":
            assert ids == [*sample["tokens"], sample["labels"][-1]]
        else:
            shown = np.where(sample["loss_mask"], sample["labels"], sample["text"])
            assert sorted(ids) == sorted(shown[shown >= corpora.WORDS.start])


GOLDEN = [
    ("gpt", {}, "2a4fa6a25c4c5c32"),
    ("gpt", {"reset_position_ids": True, "eod_mask_loss": True}, "560087e45d7954c4"),
    ("bert", {}, "d2acd43fa871213e"),
    ("bert", {"classification_head": False, "masking_use_longer_ngrams": True}, "81a86428f9c677d0"),
    ("bert", {"masking_do_full_word": False, "masking_do_permutation": True}, "372c840e00fc145e"),
    ("t5", {}, "fc321342a2934d33"),
]


@pytest.mark.parametrize(("kind", "options", "expected"), GOLDEN)
def test_the_stream_is_frozen(kind, options, expected, prose, texts, tokenizer):
    """Runs resume by sample number. If this fails, undo the change: never edit the hashes."""
    a, b, c = texts if kind == "gpt" else prose
    datasets = trainio.build_datasets(
        kind,
        [0.7, a, 0.3, b],
        stages=[{"start": 1000, "paths": [c, a, a]}],
        seq_length=96,
        tokenizer=tokenizer,
        split="90,5,5",
        num_samples=(10**12, None, 50),
        **options,
    )
    digest = hashlib.sha256()
    for dataset in datasets:
        batch = dataset.batch([*range(min(3000, len(dataset))), *range(-9, 0)])
        for key in sorted(batch):
            digest.update(batch[key].astype("<i8").tobytes())
    assert digest.hexdigest()[:16] == expected
