"""The files are those of megatron-core's builder, and each side reads the other's."""

import json
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, SMOLLM2, cli_report, hub_folder, oracle, write_jsonl
from support.pretraining import (
    UNUSUAL_TEXTS,
    documents_of,
    encoder_of,
    indexed_dataset,
    jsonl,
    manual,
    pair,
    reference_tokenizer,
    write_with_megatron,
)

TEXTS = [*manual()[:150], *UNUSUAL_TEXTS]
DTYPES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]
NUMBERS = [["1 2 3", "4"], [], ["127"], ["5 6", "7 8 9 0"], []]


def numbers(text):
    return list(map(int, text.split()))


def write_with_modes(prefix, documents):
    """Documents are lists of (ids, modality)."""
    builder = indexed_dataset().IndexedDatasetBuilder(f"{prefix}.bin", multimodal=True)
    for document in documents:
        for ids, mode in document:
            builder.add_item(oracle("torch").tensor(ids), mode)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


@pytest.mark.parametrize("add_special_tokens", [False, True])
@pytest.mark.parametrize(
    ("name", "eod_token", "dtype"),
    [
        ("openai-community/gpt2", "<|endoftext|>", "uint16"),
        (SMOLLM2, "<|im_end|>", "uint16"),
        ("google-bert/bert-base-uncased", "[SEP]", "uint16"),
        ("google-t5/t5-small", "</s>", "uint16"),
        ("FacebookAI/xlm-roberta-base", "</s>", "int32"),
    ],
)
def test_bytes_are_megatrons(tokenize, tmp_path, name, eod_token, dtype, add_special_tokens):
    folder = hub_folder(name)
    reference = reference_tokenizer(folder)

    def encode(text):
        return reference.encode(text, add_special_tokens=add_special_tokens).ids

    eod, vocab_size = reference.token_to_id(eod_token), reference.get_vocab_size()
    theirs = write_with_megatron(tmp_path / "theirs", TEXTS, encode, eod=eod, vocab_size=vocab_size)
    options = {"tokenizer": folder, "append_eod": True, "add_special_tokens": add_special_tokens}
    report = tokenize(jsonl(TEXTS), **options)

    assert pair(report.prefixes[0]) == pair(theirs)
    dataset = indexed_dataset().IndexedDataset(report.prefixes[0])
    assert (report.dtype, report.eod_id, report.num_documents) == (dtype, eod, len(TEXTS))
    assert (report.num_sequences, report.num_tokens) == (len(dataset), sum(map(len, dataset[:])))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_is_written_and_read_both_ways(tokenize, tmp_path, dtype):
    theirs = write_with_megatron(tmp_path / "theirs", NUMBERS, numbers, dtype=np.dtype(dtype).type)
    null = {"tokenizer": "", "tokenizer_type": "NullTokenizer", "vocab_size": 127}
    ours = tokenize(jsonl(NUMBERS), dtype=dtype, **null).prefixes[0]
    expected = [list(map(numbers, document)) for document in NUMBERS]

    assert pair(ours) == pair(theirs)
    assert (documents_of(theirs), trainio.TokenFile(theirs).dtype) == (expected, dtype)
    dataset = indexed_dataset().IndexedDataset(ours)
    assert [ids.tolist() for ids in dataset[:]] == [ids for lists in expected for ids in lists]
    assert dataset.document_indices.tolist() == [0, 2, 2, 3, 5, 5]


def test_every_key_gets_its_files_and_lists_are_sentences(tokenize, tmp_path):
    rows = [
        {"title": "First", "body": ["One sentence.", "", " And another."]},
        {"title": "", "body": []},
        {"title": ["A list", " here"], "body": ["The last one is empty.", ""]},
    ]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    report = tokenize(source, json_keys=["title", "body"], append_eod=True)

    names = [Path(prefix).name for prefix in report.prefixes]
    assert names == ["corpus_title_document", "corpus_body_document"]
    for key, ours in zip(["title", "body"], report.prefixes, strict=True):
        values, encode = [row[key] for row in rows], encoder_of(EXAMPLE_TOKENIZER)
        theirs = write_with_megatron(
            tmp_path / key, values, encode, eod=report.eod_id, vocab_size=9
        )
        assert pair(ours) == pair(theirs)


def test_merging_foreign_files_is_megatrons_add_index(tmp_path):
    parts = [
        write_with_modes(tmp_path / "b", [[([1, 2], 0), ([3], 1)], []]),
        write_with_modes(tmp_path / "a", [[([70_000], 2)], [([4, 5, 6], 0)]]),
    ]
    builder = indexed_dataset().IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", multimodal=True)
    for part in parts:
        builder.add_index(str(part))
    builder.finalize(f"{tmp_path}/theirs.idx")
    report = trainio.merge(parts, tmp_path / "ours")

    assert pair(tmp_path / "ours") == pair(tmp_path / "theirs")
    assert trainio.TokenFile(tmp_path / "theirs").sequence_modes.tolist() == [0, 1, 2, 0]
    dataset = indexed_dataset().IndexedDataset(str(tmp_path / "ours"), multimodal=True)
    assert (dataset[2][0].tolist(), dataset[2][1]) == ([70_000], 2)
    assert "no tokenizer is recorded" in report.notes[0]


def test_the_sidecar_records_the_job(tokenize):
    report = tokenize(jsonl(TEXTS), append_eod=True)
    prefix = report.prefixes[0]
    record = json.loads(Path(f"{prefix}.trainio.json").read_text())

    assert (record["format"], record["version"]) == ("trainio.tokens", 1)
    assert (record["num_documents"], record["num_tokens"]) == (len(TEXTS), report.num_tokens)
    assert record["tokenizer"]["name"] == str(EXAMPLE_TOKENIZER)
    assert record["job"]["options"]["eod_id"] == report.eod_id
    for name, content in zip(["bin", "idx"], pair(prefix), strict=True):
        checksum = oracle("xxhash").xxh3_128_hexdigest(content)
        assert record[name] == {"num_bytes": len(content), "checksum": checksum}

    Path(f"{prefix}.trainio.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(trainio.UnsupportedError, match="upgrade trainio"):
        trainio.TokenFile(prefix)


def test_the_command_and_the_function_agree(tokenize, tmp_path):
    report = tokenize(jsonl(TEXTS), append_eod=True, eod_token="<|im_start|>")
    options = ["--tokenizer", EXAMPLE_TOKENIZER, "--append-eod", "--eod-token", "<|im_start|>"]
    printed = cli_report("tokenize", tmp_path / "input.jsonl", *options, "-o", tmp_path / "c")

    assert pair(tmp_path / "c_text_document") == pair(report.prefixes[0])
    assert printed | {"outputs": None} == report | {"outputs": None}
    assert report.eod_id == reference_tokenizer(EXAMPLE_TOKENIZER).token_to_id("<|im_start|>")
    assert report.engine == trainio.Tokenizer.load(EXAMPLE_TOKENIZER).engine


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": ""}, "no tokenizer is given"),
        ({"json_keys": ["text", "text"]}, "twice"),
        ({"json_keys": "../text"}, "cannot be part of a file name"),
        ({"eod_token": "x"}, "without `append_eod=True`"),
        ({"append_eod": True, "eod_token": "<none>"}, "has no token `<none>`"),
        ({"dtype": "uint32"}, "not a token type"),
        ({"shard": (2, 2)}, "count from 0"),
        ({"workers": 0}, "at least 1"),
        ({"split_sentences": True, "lang": "elvish"}, "no sentence rules"),
        ({"apend_eod": True}, "apend_eod"),
    ],
)
def test_wrong_options_are_named(tokenize, options, message):
    with pytest.raises(trainio.UsageError, match=message):
        tokenize(jsonl(["text"]), **options)
