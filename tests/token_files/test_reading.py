"""`inspect`, `show`, `verify` and `TokenFile`."""

import gc
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, hub_folder
from support.corpora import prose, write_corpus
from support.pretraining import documents_of, jsonl, manual

DOCUMENTS = prose(300)


@pytest.fixture
def foreign(tmp_path):
    return write_corpus(tmp_path / "foreign", DOCUMENTS)


@pytest.fixture
def ours(tokenize):
    texts = ["Plain \x1b[2J text.", ["One.", " Two."], "", *manual()[:400]]
    return tokenize(jsonl(texts), append_eod=True).prefixes[0]


def failed(*args):
    """The report of a check that ran and found faults."""
    done = cli(*args, "--json")
    assert done.returncode == 1
    report = json.loads(done.stdout)
    return report, " ".join(fault["message"] for fault in report["faults"])


def distribution(lengths):
    shares = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
    found = np.percentile(lengths, list(shares.values()), method="inverted_cdf")
    return dict(zip(shares, found, strict=True)) | {"mean": pytest.approx(np.mean(lengths))}


def test_inspect_gives_exact_counts_and_distributions(foreign):
    report = cli_report("inspect", f"{foreign}.idx")
    lengths = [list(map(len, document)) for document in DOCUMENTS]

    assert (report["num_documents"], report["dtype"], report["record"]) == (300, "int32", None)
    assert report["num_tokens"] == sum(map(sum, lengths))
    assert report["num_empty_documents"] == lengths.count([]) > 0
    assert report["num_one_sequence_documents"] == list(map(len, lengths)).count(1) > 0
    assert report["document_lengths"] == distribution(list(map(sum, lengths)))
    assert report["sequence_lengths"] == distribution([n for some in lengths for n in some])
    assert f"300, {lengths.count([])} empty" in cli("inspect", foreign).stdout


def test_the_prefix_of_a_job_leads_to_that_of_its_files(ours):
    done = cli("inspect", ours.removesuffix("_text_document"))
    assert (done.returncode, "`corpus_text_document`" in done.stderr) == (1, True)


def test_show_decodes_with_the_recorded_tokenizer(ours):
    eos = trainio.Tokenizer.load(EXAMPLE_TOKENIZER).token(documents_of(ours)[1][-1][-1])
    report = cli_report("show", ours, "--index", 1)

    assert [sequence["text"] for sequence in report["sequences"]] == ["One.", f" Two.{eos}"]
    assert [sequence["ids"] for sequence in report["sequences"]] == documents_of(ours)[1]
    assert "Plain \\u{1b}[2J text." in cli("show", ours).stdout
    assert "0 tokens" in cli("show", ours, "--index", 2).stdout
    assert "has 403 documents" in cli("show", ours, "--index", 403).stderr


def test_show_needs_a_tokenizer_only_for_the_text(ours):
    Path(f"{ours}.trainio.json").unlink()
    assert cli_report("show", ours)["text"].split() == list(map(str, documents_of(ours)[0][0]))
    assert cli_report("show", ours, "--tokenizer", EXAMPLE_TOKENIZER)["text"].startswith("Plain")


def test_verify_finds_ids_outside_the_vocabulary(tmp_path):
    prefix = write_corpus(tmp_path / "a", [[[1, 2]], [], [[3], [50_257, -1, 50_256]]])
    report, faults = failed("verify", prefix, "--tokenizer", hub_folder("openai-community/gpt2"))
    assert (report["num_ids_outside_vocabulary"], report["id_range"]) == (2, [-1, 50_257])
    assert "the first is 50257, in document 2" in faults


def test_verify_finds_another_tokenizer_and_one_changed_token(ours):
    assert cli_report("verify", ours, "--tokenizer", EXAMPLE_TOKENIZER)["ok"]
    gpt2 = hub_folder("openai-community/gpt2")
    assert "made with another tokenizer" in failed("verify", ours, "--tokenizer", gpt2)[1]
    with Path(f"{ours}.bin").open("r+b") as file:
        file.seek(5000)
        file.write(b"\0\0")
    assert "has checksum" in failed("verify", ours)[1]


@pytest.mark.parametrize("kind", ["ours", "foreign"])
def test_a_cut_off_bin_is_named_by_every_reader(request, kind):
    prefix = request.getfixturevalue(kind)
    os.truncate(f"{prefix}.bin", 1001)
    for command in ("inspect", "verify"):
        assert "is cut off: it has 1,001 bytes" in failed(command, prefix)[1]
    assert "is cut off" in cli("show", prefix).stderr
    with pytest.raises(trainio.DataError, match="is cut off"):
        trainio.TokenFile(prefix)


def test_verify_finds_a_surplus_and_a_damaged_index(foreign):
    assert cli_report("verify", foreign)["ok"]
    with Path(f"{foreign}.bin").open("ab") as file:
        file.write(bytes(8))
    assert "8 bytes beyond" in failed("verify", foreign)[1]
    with Path(f"{foreign}.idx").open("r+b") as file:
        file.seek(34 + 4 * 7)
        file.write((10**6).to_bytes(4, "little"))
    assert "sequence 7 has length 1000000" in failed("verify", foreign)[1]
    with pytest.raises(trainio.DataError, match="sequence 7"):
        trainio.TokenFile(foreign)[7]


def test_a_token_file_is_a_list_of_sequences(foreign):
    file = trainio.TokenFile(f"{foreign}.bin")
    sequences = [ids for document in DOCUMENTS for ids in document]

    assert [ids.tolist() for ids in file] == sequences
    assert file[np.int64(-1)].tolist() == sequences[-1]
    for index, document in enumerate(DOCUMENTS):
        assert file.document(index).tolist() == [id for ids in document for id in ids]
    assert pickle.loads(pickle.dumps(file)).fingerprint == file.fingerprint
    with pytest.raises(IndexError, match="no document 300"):
        file.document(300)


def test_arrays_are_views_of_the_file_and_outlive_it(foreign):
    first = trainio.TokenFile(foreign)[0]
    gc.collect()
    with Path(f"{foreign}.bin").open("r+b") as file:
        file.write((123_456).to_bytes(4, "little"))
    assert first[0] == 123_456
    with pytest.raises(ValueError, match="WRITEABLE"):
        first.flags.writeable = True


def test_a_file_with_no_tokens_opens(tokenize):
    prefix = tokenize(jsonl(["", ""])).prefixes[0]
    assert (documents_of(prefix), trainio.TokenFile(prefix).record.num_tokens) == ([[], []], 0)
    assert cli_report("inspect", prefix)["sequence_lengths"] is None
    assert cli_report("verify", prefix)["ok"]
