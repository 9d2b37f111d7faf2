"""Reruns, stale outputs, and the validation split."""

import json
import os
import shutil

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report, write_jsonl
from support.packs import chat, read_samples

ROWS = [chat(f"question {n}", f"answer {n}") for n in range(200)]
OUTPUTS = pytest.mark.parametrize("output", ["out.npy", "out.parquet"])


@OUTPUTS
def test_the_same_job_is_a_quick_success_with_the_same_totals(pack, tmp_path, output):
    first, _ = pack(ROWS, output, overwrite=False)
    inode = (tmp_path / output).stat().st_ino
    again, _ = pack(ROWS, output, overwrite=False, workers=1)
    assert (first.cached, again) == (False, first | {"cached": True})
    assert (tmp_path / output).stat().st_ino == inode


@OUTPUTS
def test_a_changed_input_is_noticed_even_with_the_same_size_and_date(tmp_path, output):
    source = write_jsonl(tmp_path / "rows.jsonl", [chat("a", "b")])
    options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 64}
    trainio.pack(source, tmp_path / output, **options)
    old, status = read_samples(tmp_path / output), source.stat()
    write_jsonl(source, [chat("a", "c")])
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(FileExistsError, match=r"(?s)made from other input.*overwrite=True"):
        trainio.pack(source, tmp_path / output, **options)
    assert read_samples(tmp_path / output) == old
    trainio.pack(source, tmp_path / output, overwrite=True, **options)
    assert read_samples(tmp_path / output) != old


def test_changed_options_and_a_changed_template_are_named(pack, tmp_path):
    tokenizer = shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "tokenizer")
    pack(ROWS)
    assert pack(ROWS, tokenizer=tokenizer, overwrite=False)[0].cached
    with pytest.raises(FileExistsError, match="`seed`"):
        pack(ROWS, seed=1, overwrite=False)
    (tokenizer / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(FileExistsError, match="`tokenizer_config`"):
        pack(ROWS, tokenizer=tokenizer, overwrite=False)


@OUTPUTS
def test_a_damaged_output_is_not_taken_for_finished(pack, tmp_path, output):
    pack(ROWS, output)
    content = bytearray((tmp_path / output).read_bytes())
    content[400] ^= 1
    (tmp_path / output).write_bytes(content)
    with pytest.raises(FileExistsError, match="damaged"):
        pack(ROWS, output, overwrite=False)


def test_an_input_is_never_overwritten(pack, tmp_path):
    pack(ROWS)
    output = tmp_path / "out.parquet"
    with pytest.raises(trainio.UsageError, match="both an input and an output"):
        trainio.pack(output, output, tokenizer=EXAMPLE_TOKENIZER, pack_size=64, overwrite=True)
    with pytest.raises(trainio.UsageError, match="two outputs"):
        pack(ROWS, "a.npy", valid_fraction=0.5, valid_output=tmp_path / "." / "a.npy")


@OUTPUTS
def test_bytes_do_not_depend_on_where_the_files_are(tmp_path, output, monkeypatch):
    """Only the input's name is recorded, as it was given."""
    options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 1024, "on_bad_row": "skip"}
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        source = write_jsonl(tmp_path / name / "rows.jsonl", [*ROWS, {}])
        trainio.pack(source.name, tmp_path / name / f"{name}{output}", **options)
    assert (tmp_path / f"a/a{output}").read_bytes() == (tmp_path / f"b/b{output}").read_bytes()
    trainio.pack(source, tmp_path / f"c{output}", **options)
    packs = [trainio.PackedDataset(tmp_path / f"{name}{output}") for name in ("a/a", "c")]
    assert packs[0].fingerprint == packs[1].fingerprint


def test_standard_input_gives_the_packs_of_the_file(tmp_path):
    options = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 1024, "-o"]
    cli_report("pack", EXAMPLE_CHATS, *options, tmp_path / "a.npy")
    cli_report("pack", "-", *options, tmp_path / "b.npy", input=EXAMPLE_CHATS.read_text())
    assert (tmp_path / "a.npy").read_bytes() == (tmp_path / "b.npy").read_bytes()


def test_duplicates_land_on_one_side_of_the_split(pack, tmp_path):
    rows = [row | {"id": copy} for copy in range(3) for row in ROWS]
    report, train = pack(rows, valid_fraction=0.2, valid_output=tmp_path / "valid.parquet")
    valid = read_samples(tmp_path / "valid.parquet")
    assert (report.num_samples, report.valid.num_samples) == (len(train), len(valid))
    assert len(train) + len(valid) == 600 and 75 <= len(valid) <= 165
    assert not {tuple(ids) for ids, _ in train} & {tuple(ids) for ids, _ in valid}

    pack(ROWS[::-1], seed=5, valid_fraction=0.2, valid_output=tmp_path / "valid.parquet")
    assert sorted(read_samples(tmp_path / "valid.parquet") * 3) == sorted(valid)


def test_an_empty_side_of_the_split_is_an_error(pack, tmp_path):
    with pytest.raises(trainio.DataError, match="no sample falls in the validation"):
        pack(ROWS[:2], valid_fraction=1e-9, valid_output=tmp_path / "valid.parquet")


def test_reruns_replace_their_own_metadata_entries(pack, tmp_path):
    metadata = tmp_path / "metadata.jsonl"
    metadata.write_text('[{"pack_size": 7, "max_samples_per_bin": 1}]')
    options = {"valid_fraction": 0.2, "valid_output": tmp_path / "v.npy", "metadata": metadata}
    for pack_size in (128, 256):
        pack(ROWS, "t.npy", pack_size=pack_size, **options)
        sizes = [entry["pack_size"] for entry in json.loads(metadata.read_text())]
        assert sizes == [7, pack_size, pack_size]


def test_a_finished_job_restores_its_missing_metadata(pack, tmp_path):
    pack(ROWS, "out.npy")
    metadata = tmp_path / "out_metadata.jsonl"
    content = metadata.read_text()
    metadata.unlink()
    assert pack(ROWS, "out.npy", overwrite=False)[0].cached
    assert metadata.read_text() == content


def test_the_metadata_file_is_neither_other_data_nor_taken_for_it(tmp_path):
    options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 64}
    other = tmp_path / "other.json"
    other.write_text('[{"text": "Words."}]')
    for metadata in (other, tmp_path / "out.npy.trainio.json"):
        with pytest.raises(trainio.TrainioError, match=metadata.name):
            source = write_jsonl(tmp_path / "rows.jsonl", [{"text": "More."}])
            trainio.pack([source], tmp_path / "out.npy", metadata=metadata, **options)
    assert other.read_text() == '[{"text": "Words."}]'
    runs = [trainio.pack([tmp_path], tmp_path / "out.npy", **options) for _ in range(2)]
    assert [(run.num_samples, run.cached) for run in runs] == [(2, False), (2, True)]


def test_a_relative_tokenizer_is_found_from_another_folder(tmp_path):
    source, output = write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hello"}]), tmp_path / "a.npy"
    flags = ["--tokenizer", EXAMPLE_TOKENIZER.name, "--pack-size", 64, "-o", output]
    report = cli_report("pack", source, *flags, cwd=EXAMPLE_TOKENIZER.parent)
    assert report["tokenizer"] == EXAMPLE_TOKENIZER.name
    assert "ello" in cli("show", output, "--index", 0, cwd=tmp_path).stdout
