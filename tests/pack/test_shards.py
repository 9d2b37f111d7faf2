"""Shards with `merge`, and a job that was stopped, give the bytes of a single run."""

import gzip
import json
import signal
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, oracle, write_jsonl
from support.faults import run_until_file_size
from support.pretraining import folder_content

PLACES = {"output", "valid_output", "metadata", "trainer_settings"}
USUAL = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512, "on_bad_row": "skip"}
FLAGS = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 512, "--on-bad-row", "skip"]


def rows(count, first=0):
    def row(number):
        if number % 97 == 5:
            return {"unknown": number}
        question = {"role": "user", "content": f"What is {number} times 3?"}
        reply = {"role": "assistant", "content": f"It is {3 * number}. " * (1 + number % 9)}
        return {"messages": [question, reply]}

    return [row(number) for number in range(first, first + count)]


@pytest.fixture
def data(tmp_path):
    """A file that can be cut anywhere, one that cannot be cut, and Parquet in row groups."""
    folder = tmp_path / "data"
    folder.mkdir()
    write_jsonl(folder / "a.jsonl", rows(900))
    lines = "".join(json.dumps(row) + "\n" for row in rows(200, 900))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    table = oracle("pyarrow").Table.from_pylist([it for it in rows(600, 1100) if "messages" in it])
    oracle("pyarrow.parquet").write_table(table, folder / "c.parquet", row_group_size=50)
    return folder


def pack_shards(data, folder, count, suffix=".parquet", **options):
    names = [folder / f"{index}{suffix}" for index in range(count)]
    for index, name in enumerate(names):
        trainio.pack(data, name, shard=(index, count), **USUAL | options)
    return names


def without_places(report):
    return {key: it for key, it in report.items() if key not in PLACES}


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train.parquet", {}),
        ("train.parquet", {"format": "bridge", "pad_multiple": 8, "seed": 3}),
        ("train.npy", {"max_length": 40, "overflow": "split", "valid_fraction": 0.2}),
        (
            "train.npy",
            {
                "compat": "nemo",
                "dataset_kwargs": {"chat": True, "use_hf_tokenizer_chat_template": True},
            },
        ),
    ],
)
def test_merged_shards_are_a_single_run(data, tmp_path, count, name, options):
    whole, merged, suffix = tmp_path / "whole", tmp_path / "merged", Path(name).suffix

    def valid(folder):
        return {"valid_output": folder / f"valid{suffix}"} if "valid_fraction" in options else {}

    expected = trainio.pack(data, whole / name, **USUAL | options | valid(whole))
    shards = pack_shards(data, tmp_path / "shards", count, suffix, **options)
    data.rename(tmp_path / "gone")
    report = trainio.merge(shards[::-1], merged / name, **valid(merged))

    assert folder_content(merged) == folder_content(whole)
    assert without_places(report) == without_places(expected)
    assert expected.num_skipped_rows > 0
    assert trainio.merge(tmp_path / "shards", merged / name, **valid(merged)).cached


def test_the_command_packs_shards_and_merges_a_glob(data, tmp_path):
    whole = cli_report("pack", data, *FLAGS, "-o", tmp_path / "whole.parquet")
    shard = ["pack", data, *FLAGS, "--format", "hf", "--shard"]
    reports = [cli_report(*shard, f"{it}/2", "-o", tmp_path / f"part{it}") for it in range(2)]
    assert [report["shard"] for report in reports] == ["0/2", "1/2"]
    for count in ("num_rows", "num_samples", "num_tokens", "num_trained_tokens"):
        assert sum(report[count] for report in reports) == whole[count]
    assert "trainio merge" in cli(*shard, "0/2", "-o", tmp_path / "part0").stdout

    cli_report("merge", tmp_path / "part*", "-o", tmp_path / "merged.parquet")
    assert (tmp_path / "merged.parquet").read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    assert cli_report("pack", data, *FLAGS, "-o", tmp_path / "merged.parquet")["cached"]


def test_a_finished_shard_is_kept_and_any_other_file_is_not_replaced(data, tmp_path):
    [first, _] = pack_shards(data, tmp_path, 2)
    assert trainio.pack(data, first, shard="0/2", **USUAL).cached
    for options, cause in [
        ({"shard": "1/2"}, "is shard 0/2"),
        ({"shard": "0/2", "seed": 1}, "`seed` changed"),
        ({}, "damaged or was not written"),
    ]:
        with pytest.raises(trainio.ExistsError, match=cause):
            trainio.pack(data, first, **USUAL | options)
    text = (data / "a.jsonl").read_text()
    (data / "a.jsonl").write_text(text.replace("What is 7 ", "What is 8 "))
    with pytest.raises(trainio.ExistsError, match="other input"):
        trainio.pack(data, first, shard="0/2", **USUAL)


def test_only_a_whole_set_of_one_job_is_merged(data, tmp_path):
    shards, output = pack_shards(data, tmp_path / "a", 3), tmp_path / "out" / "train.parquet"
    other_seed = pack_shards(data, tmp_path / "b", 3, seed=1)
    other_count = pack_shards(data, tmp_path / "c", 2)
    other_input = pack_shards(data / "a.jsonl", tmp_path / "d", 3)
    content = bytearray(shards[1].read_bytes())
    (cut := tmp_path / "cut.parquet").write_bytes(content[:-1])
    content[len(content) // 2] ^= 1
    (flipped := tmp_path / "flipped.parquet").write_bytes(content)
    for second, cause in [
        ([], "missing 1 shard: `1/3`"),
        ([shards[1], shards[1]], "both are shard 1/3"),
        ([other_seed[1]], "`seed` changed"),
        ([other_count[1]], "they are shards 1/2 and 2/3"),
        ([other_input[1]], "different inputs"),
        ([cut], "cut off or damaged"),
        ([flipped], "cut off or damaged"),
        ([shards[1], data / "c.parquet"], "is not a shard"),
    ]:
        with pytest.raises(trainio.DataError, match=cause):
            trainio.merge([shards[0], *second, shards[2]], output)
    with pytest.raises(trainio.UsageError, match=r"must end in \.parquet for the format `hf`"):
        trainio.merge(shards, output.with_suffix(".npy"))
    with pytest.raises(trainio.UsageError, match="`valid_output` goes with"):
        trainio.merge(shards, output, valid_output=output.with_name("valid.parquet"))
    assert folder_content(output.parent) == {}


def test_shards_of_a_file_that_changed_between_them_are_refused(tmp_path):
    """The file is so large that the change lies between the blocks which every shard compares."""
    row = json.dumps({"text": "yes", "id": "x" * 100_000}) + "\n"
    (source := tmp_path / "rows.jsonl").write_text(row * 400)
    late = trainio.pack(source, tmp_path / "1.npy", shard="1/2", **USUAL).output
    with source.open("r+b") as file:
        file.seek(len(row) * 400 * 401 // 512 // len(row) * len(row) + 10)
        file.write(b"Y")
    early = trainio.pack(source, tmp_path / "0.npy", shard="0/2", **USUAL).output
    with pytest.raises(trainio.DataError, match="changed between two of these shards"):
        trainio.merge([early, late], tmp_path / "train.npy")


def test_shards_whose_tools_differ_only_in_key_order_are_refused(data, tmp_path):
    def shard(index, function):
        options = USUAL | {"tools": [{"type": "function", "function": function}]}
        return trainio.pack(
            data, tmp_path / f"{index}.npy", shard=(index, 2), accept_omissions=True, **options
        ).output

    shards = [
        shard(0, {"name": "f", "description": "g"}),
        shard(1, {"description": "g", "name": "f"}),
    ]
    with pytest.raises(trainio.DataError, match="differ in their settings"):
        trainio.merge(shards, tmp_path / "train.npy")


def test_a_merge_does_not_replace_the_input(data, tmp_path):
    with pytest.raises(trainio.UsageError, match="both an input and an output"):
        trainio.merge(pack_shards(data, tmp_path, 2), data / "c.parquet", overwrite=True)


def test_a_shard_is_not_taken_for_packs(data, tmp_path):
    with pytest.raises(trainio.DataError, match="is a shard") as raised:
        trainio.PackedDataset(pack_shards(data, tmp_path, 1))
    assert "trainio merge" in raised.value.hint


def test_a_shard_refuses_long_samples_at_once(data, tmp_path):
    with pytest.raises(trainio.DataError, match="longer than 30 tokens"):
        trainio.pack(data, tmp_path / "out" / "0.npy", shard="0/2", max_length=30, **USUAL)
    assert folder_content(tmp_path / "out") == {}


class Job:
    """One input, packed both into a folder where it is killed and into a fresh one."""

    def __init__(self, folder):
        self.source = write_jsonl(folder / "rows.jsonl", rows(12_000))
        self.out, self.fresh, self.flags = folder / "out", folder / "fresh", [*FLAGS]

    def arguments(self, folder):
        return ["pack", self.source, *self.flags, "-o", folder / "train.parquet"]

    def kill_at(self, num_bytes):
        done = run_until_file_size([*self.arguments(self.out), "--save-every", 0], num_bytes)
        assert done.returncode == -signal.SIGXFSZ
        assert all(name.startswith(".") for name in folder_content(self.out))

    def finish(self):
        report, fresh = (cli_report(*self.arguments(it)) for it in (self.out, self.fresh))
        assert folder_content(self.out) == folder_content(self.fresh)
        assert report["skipped"] == fresh["skipped"]
        return report


@pytest.mark.parametrize("flags", [[], ["--workers", 1], ["--shard", "1/2"]])
def test_a_job_killed_twice_goes_on(tmp_path, flags):
    job = Job(tmp_path)
    job.flags += flags
    job.kill_at(700_000)
    job.kill_at(1_200_000)
    assert 1000 < job.finish()["num_resumed_rows"] < 12_000


@pytest.mark.parametrize("change", ["input", "options", "saved tokens"])
def test_saved_progress_that_no_longer_fits_is_not_used(tmp_path, change):
    job = Job(tmp_path)
    job.kill_at(1_200_000)
    if change == "input":
        job.source.write_text(job.source.read_text().replace("What is 7 ", "What is 8 "))
    elif change == "options":
        job.flags += ["--train-on", "all"]
    else:
        spill = max(job.out.iterdir(), key=lambda file: file.stat().st_size)
        spill.write_bytes(spill.read_bytes()[:1000] + b"\xff" + spill.read_bytes()[1001:])
    report = job.finish()
    assert report["num_resumed_rows"] == 0
    assert any(note.startswith("started over") for note in report["notes"])


def test_a_job_that_a_bad_row_stopped_goes_on_when_told_to_skip_it(tmp_path):
    good = [row for row in rows(9000) if "messages" in row]
    source = write_jsonl(tmp_path / "rows.jsonl", [*good, {"unknown": 1}, *good[:9]])
    output = tmp_path / "out" / "train.parquet"
    with pytest.raises(trainio.DataError, match="a rerun goes on"):
        trainio.pack(source, output, save_every=0, **USUAL | {"on_bad_row": "error"})
    assert trainio.pack(source, output, **USUAL).num_resumed_rows > 0
    trainio.pack(source, tmp_path / "fresh" / "train.parquet", **USUAL)
    assert folder_content(output.parent) == folder_content(tmp_path / "fresh")


def test_saved_progress_is_as_private_as_the_validation_file(tmp_path):
    job = Job(tmp_path)
    job.out.mkdir()
    (valid := job.out / "valid.parquet").touch(0o600)
    flags = ["--valid-fraction", 0.5, "--valid-output", valid, "--overwrite", "--save-every", 0]
    run_until_file_size([*job.arguments(job.out), *flags], 1_200_000)
    spill = max(job.out.iterdir(), key=lambda file: file.stat().st_size)
    for file in (spill, job.out / ".train.parquet.progress"):
        assert file.stat().st_mode & 0o077 == 0


def test_an_output_may_have_the_longest_name(tmp_path):
    output = tmp_path / ("a" * 247 + ".parquet")
    assert trainio.pack(
        write_jsonl(tmp_path / "a.jsonl", rows(9)), output, save_every=0, **USUAL
    ).num_packs
