"""`pack` and `tokenize` on two real Ray nodes give what they give on one machine."""

import gzip
import os
import shutil
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report
from support.faults import contents
from support.jobs import PACK, TOKENIZE, content, totals
from trainio.backend import resolve_backend


def test_the_command_gives_the_same_files_and_report(job, rows, ray_cluster, tmp_path):
    results = []
    for name, flags in [("here", []), ("ray", ["--ray", ray_cluster.address])]:
        folder = tmp_path / name
        folder.mkdir()
        shutil.copy(rows, folder)
        # The workers have another working folder, and skipped rows are recorded by name.
        report = cli_report(*job.arguments(rows.name, "out"), *flags, cwd=folder)
        results.append((report, content(folder / "out")))
    assert results[0][0]["num_skipped_rows"] > 5
    assert results[1] == results[0]


def test_a_finished_job_is_known_and_another_is_refused(job, rows, on_ray, tmp_path):
    first = job.run(rows, tmp_path)
    before = content(tmp_path)
    again = job.run(rows, tmp_path, backend=on_ray)
    assert totals(again) == totals(first) | {"cached": True}
    with pytest.raises(trainio.ExistsError, match="on_bad_row"):
        job.run(rows, tmp_path, backend=on_ray, on_bad_row="error")
    assert content(tmp_path) == before


def test_chats_with_a_validation_file(on_ray, tmp_path):
    for name, backend in [("here", "local"), ("ray", resolve_backend(on_ray))]:
        folder = tmp_path / name
        trainio.pack(
            [EXAMPLE_CHATS] * 4,
            folder / "train.parquet",
            tokenizer=EXAMPLE_TOKENIZER,
            pack_size=1024,
            valid_fraction=0.3,
            valid_output=folder / "valid.parquet",
            backend=backend,
        )
    assert content(tmp_path / "ray") == content(tmp_path / "here")


def test_one_shard_of_archives_by_sentence(rows, on_ray, tmp_path):
    lines = rows.read_bytes().splitlines(keepends=True)
    for index in range(5):
        (tmp_path / f"{index}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[index::20])))
    options = {"shard": "1/2", "split_sentences": True, "append_eod": True}
    here = TOKENIZE.run(tmp_path / "*.gz", tmp_path / "here", **options)
    spread = TOKENIZE.run(tmp_path / "*.gz", tmp_path / "ray", **options, backend=on_ray)
    assert totals(spread) == totals(here)
    assert content(tmp_path / "ray") == content(tmp_path / "here")


def test_a_bad_row_is_named_and_skipping_it_keeps_the_work_before(rows, on_ray, tmp_path):
    num_lines = len(rows.read_bytes().splitlines())
    with pytest.raises(trainio.DataError, match=r"rows.jsonl:\d+: (?s:.*)a rerun goes on"):
        TOKENIZE.run(rows, tmp_path / "ray", backend=on_ray, on_bad_row="error")
    assert list(content(tmp_path / "ray")) == [".out.shards"]

    spread = TOKENIZE.run(rows, tmp_path / "ray", backend=on_ray)
    assert num_lines // 4 < spread.num_resumed_rows < num_lines
    assert totals(spread) == totals(TOKENIZE.run(rows, tmp_path / "here"))
    assert content(tmp_path / "ray") == content(tmp_path / "here")


@pytest.mark.parametrize("unshared", ["input", "output"])
def test_a_path_that_the_nodes_do_not_share(unshared, rows, on_ray, tmp_path, monkeypatch):
    # This absolute path is another folder for the workers than for the driver.
    private = "/proc/self/cwd"
    monkeypatch.chdir(tmp_path)
    shutil.copy(rows, tmp_path)
    folders = {"input": tmp_path, "output": tmp_path} | {unshared: private}
    with pytest.raises(trainio.ClusterError, match=f"do not all share .*the {unshared} `{private}"):
        trainio.tokenize(
            f"{folders['input']}/{rows.name}",
            f"{folders['output']}/out",
            tokenizer=EXAMPLE_TOKENIZER,
            backend=on_ray,
        )
    assert list(content(tmp_path)) == [rows.name]


def test_workers_need_not_see_the_tokenizer(rows, on_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE_TOKENIZER.parent)
    report = PACK.run(rows, tmp_path, tokenizer="/proc/self/cwd/tokenizer", backend=on_ray)
    assert report.num_packs > 0


def test_what_no_node_can_run_is_refused(rows, on_ray, tmp_path):
    with pytest.raises(trainio.ClusterError, match=r"needs 2 of a node's CPUs.* has 1"):
        TOKENIZE.run(rows, tmp_path, backend=on_ray, workers=2)
    reader, writer = os.pipe()
    os.write(writer, b'{"text": "a"}\n')
    os.close(writer)
    with pytest.raises(trainio.UsageError, match="pipes cannot be read by a cluster"):
        TOKENIZE.run(f"/dev/fd/{reader}", tmp_path, backend=on_ray)
    os.close(reader)
    assert content(tmp_path) == {}


@pytest.mark.full("backend")
def test_a_cluster_of_its_own(rows, ray_environment, tmp_path):
    sessions = Path(os.environ["RAY_TMPDIR"], "ray")
    before = set(sessions.glob("session_2*"))
    done = cli(*TOKENIZE.arguments(rows, tmp_path / "ray"), "--ray", "local")
    assert done.returncode == 0, done.stderr
    (session,) = set(sessions.glob("session_2*")) - before
    logs = {file.name for file in (session / "logs").iterdir()}
    # The process that keeps that log is the one that asks cloud metadata addresses.
    assert "raylet.out" in logs and "dashboard.log" not in logs
    TOKENIZE.run(rows, tmp_path / "here")
    assert content(tmp_path / "ray") == content(tmp_path / "here")


def test_a_job_deletes_only_its_own_shards_and_keeps_them_private(job, rows, on_ray, tmp_path):
    job.run(rows, tmp_path)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    shards = job.shards(tmp_path)
    theirs = dict.fromkeys(["notes.txt", "0-of-2.txt", "kept/0-of-2.json"], b"mine")
    (shards / "kept").mkdir(parents=True)
    for name, text in theirs.items():
        (shards / name).write_bytes(text)
    job.run(rows, tmp_path, backend=on_ray, overwrite=True)
    assert contents(shards, hidden=True) == theirs
    assert shards.stat().st_mode & 0o777 == 0o700
