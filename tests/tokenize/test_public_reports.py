"""Faults that people have reported against other programs."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, hub_folder, oracle
from support.corpora import write_corpus
from support.pretraining import documents_of, encoder_of, indexed_dataset, jsonl

LONGEST = 2**31 - 1


def write_sparse(prefix, lengths):
    """A `uint16` file of zeros that takes no disk space, with one sequence in each document."""
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = [np.array(lengths, "<i4"), offsets, np.arange(len(lengths) + 1, dtype="<i8")]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    Path(f"{prefix}.bin").touch()
    os.truncate(f"{prefix}.bin", 2 * sum(lengths))
    return prefix


def test_forty_billion_tokens_are_counted_and_reached(tmp_path):
    """https://github.com/NVIDIA/Megatron-LM/issues/1672"""
    prefix = write_sparse(tmp_path / "large", [LONGEST] * 20 + [2])
    with Path(f"{prefix}.bin").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(struct.pack("<2H", 7, 8))

    assert cli_report("inspect", prefix)["num_tokens"] == 20 * LONGEST + 2
    assert trainio.TokenFile(prefix)[20].tolist() == [7, 8]


@pytest.mark.full("tokenize")
def test_a_merge_passes_32_bit_offsets(tmp_path):
    """https://github.com/NVIDIA/Megatron-LM/issues/1672"""
    large = write_sparse(tmp_path / "large", [LONGEST, 5])
    small = write_corpus(tmp_path / "small", [[[7, 8]]], np.uint16)
    try:
        trainio.merge([large, small], tmp_path / "all")
        dataset = indexed_dataset().IndexedDataset(str(tmp_path / "all"))
        assert dataset.index.sequence_pointers.tolist() == [0, 2 * LONGEST, 2 * LONGEST + 10]
        assert dataset[2].tolist() == [7, 8]
    finally:
        (tmp_path / "all.bin").unlink(missing_ok=True)


def test_more_documents_than_32_bits_count(tmp_path):
    """https://github.com/NVIDIA/Megatron-LM/issues/1056. All but the last document are empty."""
    count = 2**32 + 5
    with (tmp_path / "many.idx").open("wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQiq", 1, 8, 1, count + 1, 2, 0))
        file.seek(8 * count, os.SEEK_CUR)
        file.write(struct.pack("<q", 1))
    (tmp_path / "many.bin").write_bytes(struct.pack("<2H", 7, 8))

    file = trainio.TokenFile(tmp_path / "many")
    assert (file.num_documents, file.document(count - 1).tolist()) == (count, [7, 8])
    assert cli_report("show", tmp_path / "many", "--index", count - 1)["text"] == "7 8"


def test_a_multilingual_vocabulary_does_not_wrap(tokenize):
    """https://github.com/huggingface/transformers/issues/2825"""
    folder, text = hub_folder("google-bert/bert-base-multilingual-cased"), "გამარჯობა мир 世界"
    ids = encoder_of(folder)(text)
    assert max(ids) > 2**16
    assert documents_of(tokenize(jsonl([text]), tokenizer=folder).prefixes[0]) == [[ids]]
    with pytest.raises(trainio.UsageError, match="do not fit in `uint16`"):
        tokenize(jsonl([text]), tokenizer=folder, dtype="uint16")


def test_the_type_follows_the_largest_id_and_not_the_count(tokenize):
    """https://github.com/huggingface/transformers/issues/2825"""
    tokenizers = oracle("tokenizers")
    sparse = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "far": 70_000}, "?"))
    report = tokenize(jsonl(["far"]), tokenizer=sparse)
    assert (report.dtype, documents_of(report.prefixes[0])) == ("int32", [[[70_000]]])


@pytest.mark.parametrize("split_sentences", [False, True])
def test_empty_documents_are_kept_and_counted(tokenize, split_sentences):
    """https://github.com/NVIDIA/Megatron-LM/issues/62"""
    report = tokenize(jsonl(["", "a", [], [""]]), append_eod=True, split_sentences=split_sentences)
    ids = [*encoder_of(EXAMPLE_TOKENIZER)("a"), report.eod_id]
    assert documents_of(report.prefixes[0]) == [[], [ids], [], []]
    assert (report.num_empty_documents, report.notes) == (3, ["`text`: 3 documents had no tokens"])


def test_sentence_splitting_writes_the_corpus_in_one_run(tmp_path):
    """https://github.com/NVIDIA/Megatron-LM/issues/1052"""
    (tmp_path / "a.jsonl").write_bytes(jsonl(["One is here. Two is here."]))
    options = ["--tokenizer", EXAMPLE_TOKENIZER, "--split-sentences"]
    assert cli("tokenize", "a.jsonl", "-o", "b", *options, cwd=tmp_path).returncode == 0

    written = [f"b_text_sentence.{suffix}" for suffix in ("bin", "idx", "trainio.json")]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", *written]
    assert len(indexed_dataset().IndexedDataset(str(tmp_path / "b_text_sentence"))) == 2
