"""Each fault is named at once, and nothing hangs."""

import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import corpora, oracle, write_jsonl
from trainio import DataError, NotFoundError, UnsupportedError, UsageError

ORDERS = pytest.mark.parametrize("order", ["stable", "megatron"])


@ORDERS
@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_an_empty_split(kind, order, prose, tokenizer):
    options = {"tokenizer": tokenizer, "seq_length": 32, "split": "99999,1", "order": order}
    with pytest.raises(DataError, match=r"the validation split of `.*prose0`: it is empty"):
        trainio.build_datasets(kind, prose[0], num_samples=(10, 10, 10), **options)
    train, valid, test = trainio.build_datasets(kind, prose[0], num_samples=(10, 0, 10), **options)
    assert len(train) >= 10 and valid is None and test is None


@ORDERS
@pytest.mark.parametrize(
    ("documents", "message"),
    [([], "it is empty"), ([[], [[]]], "it is empty"), ([[[1] * 8]], "8 tokens, too few")],
)
def test_a_corpus_without_one_window(order, tmp_path, documents, message):
    prefix = corpora.write_corpus(tmp_path / "a", documents)
    with pytest.raises(DataError, match=message):
        trainio.build_datasets("gpt", prefix, seq_length=8, split="1", order=order)


@ORDERS
def test_documents_of_one_sentence(order, tmp_path, tokenizer, caplog):
    """Megatron-LM issues 70 and 122: BERT's indexing never ended."""
    options = {"tokenizer": tokenizer, "seq_length": 32, "split": "1", "order": order}
    single = [[[200] * 9]] * 50
    with pytest.raises(DataError, match=r"usable \(documents of one sentence: 50\)"):
        prefix = corpora.write_corpus(tmp_path / "a", single)
        trainio.build_datasets("bert", prefix, num_samples=10**6, **options)

    prefix = corpora.write_corpus(tmp_path / "b", [*single, [[200] * 9] * 2])
    train, _, _ = trainio.build_datasets("bert", prefix, short_sequence_probability=0, **options)
    assert train.summary()[0].left_out == [
        {"cause": "documents of one sentence", "num_documents": 50, "num_tokens": 450}
    ]
    assert "leaves out 450 tokens (96.15%): documents of one sentence" in caplog.text


@ORDERS
@pytest.mark.parametrize("kind", ["gpt", "bert", "t5"])
def test_empty_documents(kind, order, tmp_path, tokenizer):
    """Megatron-LM issue 62: one crashed the run."""
    prefix = corpora.write_corpus(tmp_path / "a", [[], [[200] * 9] * 2, [], [[201] * 9] * 2, []])
    options = {"tokenizer": tokenizer, "seq_length": 32, "split": "1", "order": order}
    train, _, _ = trainio.build_datasets(kind, prefix, **options)
    assert train.batch(range(len(train)))["loss_mask"].any()
    counted = {"cause": "empty documents", "num_documents": 3, "num_tokens": 0}
    assert counted in train.summary()[0].left_out


def test_a_blend_that_is_shorter_than_asked_says_so(texts, caplog):
    options = {"seq_length": 64, "split": "1", "order": "megatron", "num_samples": 5000}
    train, _, _ = trainio.build_datasets("gpt", texts, **options)
    assert f"the train split has {len(train):,} samples, not 5,000" in caplog.text


def test_what_megatrons_order_drops_is_counted(prose, tokenizer):
    options = {"tokenizer": tokenizer, "seq_length": 64, "split": "1", "order": "megatron"}
    train, _, _ = trainio.build_datasets("bert", prose[0], **options)
    (summary,) = train.summary()
    num_served = train.batch(range(len(train)))["padding_mask"].sum() - 3 * len(train)
    num_left_out = sum(part["num_tokens"] for part in summary.left_out)
    # A random replacement may be the pad id, which Megatron takes for padding.
    assert 0 <= summary.num_stored_tokens - num_left_out - num_served < 5
    assert len(summary.left_out) == 4


@pytest.mark.parametrize(
    ("paths", "error", "message"),
    [
        (lambda a: [0, a, 1, a], UsageError, "the weight of `.*` is 0"),
        (lambda a: ["-1", a], UsageError, "is -1"),
        (lambda a: ["nan", a], UsageError, "is NaN"),
        (lambda a: [1, a, a], UsageError, "has `1` where a path should be"),
        (lambda a: ["1", a, a, a], NotFoundError, "a weight before each path"),
        (lambda a: [], UsageError, "names no source"),
        (lambda a: {}, UsageError, "names no source"),
        (lambda a: {"dev": a}, UsageError, "has the key `dev`"),
        (lambda a: a + "x", NotFoundError, "text0x.idx` does not exist"),
        (lambda a: a + "x*", NotFoundError, "matches no token file"),
    ],
)
def test_wrong_paths(texts, paths, error, message):
    with pytest.raises(error, match=message):
        trainio.build_datasets("gpt", paths(texts[0]), seq_length=8)


def test_paths_that_nemo_trips_over(texts):
    paths = {"train": Path(texts[0]), "test": texts[1] + ".bin"}
    train, valid, test = trainio.build_datasets("gpt", paths, seq_length=8)
    assert [part.summary()[0].num_documents for part in (train, test)] == [700, 300]
    assert valid is None
    with pytest.raises(UsageError, match="`split` has no effect"):
        trainio.build_datasets("gpt", paths, seq_length=8, split="9,1")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt2", {}, "unknown variant `gpt2`"),
        ("gpt", {"eod_mask_los": True}, "`eod_mask_los` is unknown"),
        ("gpt", {"seq_length": 0}, "`seq_length` is 0"),
        ("gpt", {"split": "1e3,1"}, "`split` is `1e3,1`"),
        ("gpt", {"num_samples": (1, 2)}, "one for each of the three splits"),
        ("gpt", {"num_samples": 2**62}, "at most"),
        ("gpt", {"masking_probability": 0.2}, "no effect on `gpt`"),
        ("gpt", {"eod_mask_loss": True, "tokenizer": None}, "needs a tokenizer"),
        ("gpt", {"stages": [{"start": 0, "paths": "a"}]}, "a stage starts at 0"),
        ("gpt", {"stages": [{"start": 9, "paths": "a"}], "order": "megatron"}, "stable order"),
        ("gpt", {"seed": 2**32, "order": "megatron"}, "`seed` is 4294967296"),
        ("bert", {"tokenizer": None}, "needs a tokenizer, and the corpus records none"),
        ("bert", {"eod_mask_loss": True}, "no effect on `bert`"),
        ("bert", {"masking_probability": 1}, "above 0 and below 1"),
        ("bert", {"masking_max_ngram": 0}, "at least 1"),
        ("t5", {"seq_length": 2048}, "`seq_length_decoder` is 128"),
        ("t5", {"special_tokens": {"sentinels": [7]}}, "there are 1 sentinels"),
        ("t5", {"special_tokens": {"sentinels": []}}, "has no `sentinels`"),
        ("t5", {"seq_length_decoder": 3, "order": "megatron"}, "`seq_length_decoder` is 3"),
    ],
)
def test_wrong_options(prose, tokenizer, kind, options, message):
    with pytest.raises(UsageError, match=message):
        trainio.build_datasets(
            kind, prose[0], **{"seq_length": 64, "tokenizer": tokenizer} | options
        )


def test_what_megatrons_order_cannot_do(texts):
    options = {"seq_length": 8, "order": "megatron"}
    with pytest.raises(UsageError, match="a weighted blend needs `num_samples`"):
        trainio.build_datasets("gpt", [1, texts[0], 1, texts[1]], **options)
    with pytest.raises(UnsupportedError, match="use the stable order"):
        trainio.build_datasets("gpt", texts[0], num_samples=10**12, **options)


@ORDERS
@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_damaged_files(kind, order, tmp_path, tokenizer):
    prefix = corpora.write_corpus(tmp_path / "a", corpora.prose(30))
    tokens, index = Path(prefix + ".bin"), Path(prefix + ".idx")
    for file, damage, message in [
        (tokens, lambda data: data[:-4], "cut off"),
        (tokens, lambda data: b"\x7f" * len(data), "holds the id 2139062143"),
        (tokens, lambda data: b"\xff" * len(data), "holds the id -1"),
        (index, lambda data: data[:-9], "a.idx"),
        (index, lambda data: data[:234] + b"\xff" + data[235:], "sequence 50 has length"),
        (index, lambda data: data[:-80] + b"\x7f" * 8 + data[-72:], "runs from sequence"),
    ]:
        intact = file.read_bytes()
        file.write_bytes(damage(intact))
        with pytest.raises(DataError, match=message):
            options = {"seq_length": 32, "split": "1", "order": order}
            trainio.build_datasets(kind, prefix, tokenizer=tokenizer, **options)
        file.write_bytes(intact)


def test_a_cache_that_cannot_be_written(texts):
    with pytest.raises(OSError, match="set `cache_dir`"):
        trainio.build_datasets("gpt", texts[0], seq_length=8, cache_dir=texts[0] + ".bin")


def test_ctrl_c_stops_indexing_and_leaves_no_file(texts, tmp_path):
    options = {"seq_length": 2, "split": "1", "order": "megatron", "cache_dir": tmp_path}
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        trainio.build_datasets("gpt", [1, texts[0], 2, texts[1]], num_samples=10**10, **options)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def tokenized(tmp_path):
    """Makes a corpus that records its tokenizer."""

    def run(name, tokenizer):
        text = [" ".join(f"w{id}" for id in range(start, start + 9)) for start in (200, 300, 400)]
        rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": text}] * 40)
        trainio.tokenize([rows], tmp_path / name, tokenizer=tokenizer, append_eod=True)
        return str(next(tmp_path.glob(f"{name}_*.idx")))

    return run


def test_the_recorded_tokenizer_is_the_default(tokenized, tokenizer):
    prefix = tokenized("a", tokenizer)
    loaded = oracle("transformers").AutoTokenizer.from_pretrained(tokenizer)
    for kind, options in [("bert", {}), ("t5", {}), ("gpt", {"eod_mask_loss": True})]:
        datasets = [
            trainio.build_datasets(kind, prefix, tokenizer=given, seq_length=32, **options)[0]
            for given in (None, tokenizer, Path(tokenizer), loaded)
        ]
        assert all(dataset.identity() == datasets[0].identity() for dataset in datasets)
    batch = datasets[0].batch(range(9))
    assert np.array_equal(batch["loss_mask"] == 0, batch["tokens"] == corpora.EOS)
    assert not batch["loss_mask"].all()


def test_a_bare_vocabulary_is_read_as_it_was_for_the_corpus(tmp_path):
    vocabulary = tmp_path / "vocab.txt"
    vocabulary.write_text("\n".join([*corpora.SPECIALS, "Up", "down"]))
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": ["Up down"] * 9}])
    for kind, expected in [("BertWordPieceCase", 7), ("BertWordPieceLowerCase", corpora.UNK)]:
        made = trainio.tokenize(rows, tmp_path / kind, tokenizer=vocabulary, tokenizer_type=kind)
        for given in (None, vocabulary):
            options = {"tokenizer": given, "seq_length": 32, "split": "1"}
            train, _, _ = trainio.build_datasets("bert", made.prefixes, **options)
            assert train[0]["text"][0] == corpora.CLS and expected in train[0]["text"]


def test_megatrons_order_takes_the_recorded_tokenizers_pad_id(tokenized, tokenizer):
    train, _, _ = trainio.build_datasets(
        "gpt", tokenized("a", tokenizer), seq_length=8, order="megatron"
    )
    assert train.identity()["pad"] == corpora.PAD


@ORDERS
def test_a_corpus_of_megatrons_null_tokenizer(order, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "1 2 3"}] * 9)
    null = {"tokenizer_type": "NullTokenizer", "vocab_size": 10, "append_eod": True}
    (prefix,) = trainio.tokenize(rows, tmp_path / "a", **null).prefixes
    options = {"seq_length": 4, "split": "1", "order": order, "eod_mask_loss": True}
    assert trainio.build_datasets("gpt", prefix, **options)[0][0]["loss_mask"].tolist() == [
        1,
        1,
        1,
        0,
    ]


@ORDERS
def test_damage_after_indexing(order, tmp_path):
    """The sidecar spares a start from reading the `.idx`, so the old index is still used."""
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "1 2 3"}] * 5000)
    null = {"tokenizer_type": "NullTokenizer", "vocab_size": 10}
    (prefix,) = trainio.tokenize(rows, tmp_path / "a", **null).prefixes
    options = {"seq_length": 8, "split": "1", "order": order}
    trainio.build_datasets("gpt", prefix, **options)
    index = Path(f"{prefix}.idx")
    intact = index.read_bytes()
    length, document_start = 34 + 4 * 2000, 34 + 12 * 5000 + 8 * 2000
    for at in [length, document_start] if order == "stable" else [length]:
        index.write_bytes(intact[:at] + bytes([intact[at] - 1]) + intact[at + 1 :])
        train, _, _ = trainio.build_datasets("gpt", prefix, **options)
        with pytest.raises(
            DataError, match=r"a_text_document\.idx.*(sequence|document) (1999|2000)"
        ):
            train.batch(range(len(train)))


def test_another_tokenizer_is_refused(tokenized, tokenizer, tmp_path):
    other = corpora.write_tokenizer(tmp_path / "other", [*corpora.TOKENS[:-2], "x", "y"])
    first, second = tokenized("a", tokenizer), tokenized("b", other)
    with pytest.raises(DataError, match=r"`.*other` .* differs from the one that made the corpus"):
        trainio.build_datasets("gpt", first, tokenizer=other, seq_length=8)
    with pytest.raises(DataError, match="with a different one"):
        trainio.build_datasets("gpt", [first, second], seq_length=8)
    corpora.write_tokenizer(Path(other))
    with pytest.raises(DataError, match="differs from the one that made the corpus"):
        trainio.build_datasets("bert", second, seq_length=32)
