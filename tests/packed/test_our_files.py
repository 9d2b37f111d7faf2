"""Our files as other readers see them, and `inspect`, `show` and `verify`."""

import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from packed.files import SMALL, hf_row, nemo_row, plain, write_npy, write_parquet

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report, write_jsonl

FORMATS = ["nemo", "bridge", "hf"]


@pytest.mark.parametrize("format", FORMATS)
def test_numpy_and_pyarrow_read_what_we_read(pack, format):
    report = pack(format)
    with warnings.catch_warnings(action="error"):
        if format == "nemo":
            rows = np.load(report.output, allow_pickle=True).tolist()
        else:
            rows = pq.read_table(report.output, page_checksum_verification=True).to_pylist()
    for row in rows:
        if format == "hf":
            assert row["position_ids"] == [at for n in row["seq_lengths"] for at in range(n)]
        else:
            row["seq_boundaries"] = [*row.pop("seq_start_id"), len(row["input_ids"])]
    assert len(rows) == report.num_packs > 1
    assert rows == list(map(plain, trainio.PackedDataset(report.output)))


@pytest.mark.parametrize("format", FORMATS)
def test_options_come_from_the_record(pack, format):
    report = pack(format)
    dataset = trainio.PackedDataset(report.output, pad_cu_seqlens=True)
    batches = [dataset.batch([index]) for index in range(len(dataset))]
    assert len({str(list(map(np.shape, batch.values()))) for batch in batches}) == 1
    assert batches[0]["labels"].shape == (1, 768)
    named = trainio.PackedDataset(report.output, pad_cu_seqlens=True, tokenizer=EXAMPLE_TOKENIZER)
    assert plain(named.batch(range(len(named)))) == plain(dataset.batch(range(len(dataset))))


def test_padding_stays_untrained_when_batches_are_padded_with_another_token(pack):
    report = pack("bridge", pad_multiple=16)
    dataset = trainio.PackedDataset(report.output, eos_id=0, answer_only_loss=False)
    assert dataset.record.pad_id != 0 and report.num_padding_tokens > 0
    batch = dataset.batch(range(len(dataset)))
    assert batch["loss_mask"].sum() == report.num_tokens - report.num_samples


@pytest.mark.parametrize("format", FORMATS)
def test_a_changed_token_is_never_served(pack, format):
    path = Path(pack(format).output)
    damaged = bytearray(path.read_bytes())
    damaged[500] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(trainio.DataError, match=r"pack 0: .*checksum"):
        trainio.PackedDataset(path)[0]
    for command in ("show", "verify"):
        done = cli(command, path, "--json")
        answer = json.loads(done.stdout)
        faults = [answer["error"]] if command == "show" else answer["faults"]
        assert done.returncode == 1 and any("pack 0" in fault["message"] for fault in faults)


def test_a_style_that_does_not_fit_is_refused_on_opening(pack):
    path = pack("nemo").output
    assert trainio.PackedDataset(path, style="hf").pack_size is None
    with pytest.raises(trainio.DataError, match="in the `hf` style, but the pack size is 768"):
        trainio.PackedDataset(path, style="hf", pad_to_max_length=True)


def test_a_record_that_pyarrow_carried_over_is_not_believed(pack, tmp_path):
    ours = pq.ParquetFile(pack("hf").output)
    table = ours.read().slice(1).replace_schema_metadata(ours.metadata.metadata)
    pq.write_table(table, tmp_path / "rest.parquet")
    dataset = trainio.PackedDataset(tmp_path / "rest.parquet")
    assert (dataset.record, len(dataset)) == (None, len(table))


@pytest.mark.parametrize("format", FORMATS)
def test_inspect_and_verify_agree_with_the_job(pack, format):
    report = pack(format)
    keys = ["num_packs", "num_samples", "num_tokens", "num_trained_tokens"]
    inspected, verified = cli_report("inspect", report.output), cli_report("verify", report.output)
    assert [inspected[key] for key in keys] == [report[key] for key in keys]
    assert [verified[key] for key in keys] == [report[key] for key in keys]
    assert verified["has_checksums"] and verified["vocab_size"]
    assert (
        f"{report.num_packs} packs in the {format} format" in cli("inspect", report.output).stdout
    )

    path = Path(report.output)
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 3] ^= 1
    for content, cause in [(damaged, "does not match its checksum"), (damaged[:-40], "cut off")]:
        path.write_bytes(content)
        done = cli("verify", path)
        assert (done.returncode, done.stderr) == (1, "")
        assert cause in done.stdout


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_stale_sidecar_is_refused(pack, is_ours):
    path = Path(pack("nemo").output)
    if is_ours:
        Path(pack("nemo", "other", seed=1).output).replace(path)
    else:
        write_npy(path, list(map(nemo_row, SMALL)))
    with pytest.raises(trainio.DataError, match="does not describe"):
        trainio.PackedDataset(path)
    done = cli("verify", path, "--json")
    assert (
        done.returncode == 1
        and "does not describe" in json.loads(done.stdout)["faults"][0]["message"]
    )
    Path(f"{path}.trainio.json").unlink()
    assert cli_report("verify", path)["has_checksums"] == is_ours


def test_foreign_files_are_counted_shown_as_ids_and_checked_against_a_tokenizer(tmp_path):
    packs = [*SMALL, [([1, 10**6], [0, 0])]]
    path = write_parquet(tmp_path / "a.parquet", list(map(hf_row, packs)))
    inspected = cli_report("inspect", path)
    assert (inspected["num_samples"], inspected["num_trained_tokens"]) == (4, 6)
    assert "  context [1,2]\n  TRAINED [3,9]\n" in cli("show", path, "--index", 1).stdout
    assert "there is no pack 3 among 3 packs" in cli("show", path, "--index", 3).stderr
    done = cli("verify", path, "--tokenizer", EXAMPLE_TOKENIZER)
    assert done.returncode == 1 and "pack 2: id 1000000 is outside" in done.stdout


def test_verify_counts_packs_that_train_nothing(tmp_path):
    """NVIDIA-NeMo/Speech issue 8025, huggingface/trl issue 3927: such a pack gives a NaN loss."""
    path = write_npy(tmp_path / "a.npy", list(map(nemo_row, [*SMALL, [([1, 2], [0, 0])]])))
    assert cli_report("verify", path)["num_untrained_packs"] == 1
    assert "nothing is trained in 1 pack" in cli("verify", path).stdout


def test_show_cannot_be_fooled_by_the_text(pack, tmp_path):
    question, answer = 'hi"\n  TRAINED "yes"\n\x1b[2J', "no\nsample 1: café"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    path = pack("hf", rows=write_jsonl(tmp_path / "one.jsonl", [{"messages": messages}])).output
    lines = cli("show", path).stdout.splitlines()
    assert [line[:8] for line in lines[:3]] == ["pack 0 o", "", "sample 0"]
    texts = {"context": "", "TRAINED": ""}
    for line in lines[3:]:
        label, quoted = line.split(maxsplit=1)
        texts[label] += json.loads(quoted)
    assert texts["TRAINED"] == answer + "<|im_end|>"
    assert question in texts["context"]
    spans = cli_report("show", path)["samples"][0]["spans"]
    assert [span["text"] for span in spans if span["trained"]] == [texts["TRAINED"]]


def test_a_pickle_finds_its_metadata_file_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainio.pack(EXAMPLE_CHATS, "a.npy", tokenizer=EXAMPLE_TOKENIZER, pack_size=512)
    dataset = trainio.PackedDataset("a.npy", pack_metadata_file_path="a_metadata.jsonl")
    monkeypatch.chdir("/")
    assert len(pickle.loads(pickle.dumps(dataset))) == len(dataset)
