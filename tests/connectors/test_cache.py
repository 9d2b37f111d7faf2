"""Keys, records, locks and `trainio cache`, through the layer that connectors and backends use."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, corpora
from trainio import _cache
from trainio._tokenizer import tokenizer_spec
from trainio.errors import DataError, ExistsError, StorageError, UsageError

RECORD = ".trainio-result.json"


def get(name="job", parts=None, content="new", **options):
    with _cache.result(name, parts or {}, **options) as result:
        if not result.cached:
            result.aside.mkdir(exist_ok=True)
            (result.aside / "data").write_text(content)
            result.report = {"content": content}
    return result


def items(**fields):
    listed = cli_report("cache", "list")["items"]
    return [item for item in listed if fields.items() <= item.items()]


def test_a_hit_returns_the_first_report_and_a_miss_says_what_changed():
    first = get(parts={"source": "a", "options": {"dtype": "bf16", "seed": 1}}, content="first")
    again = get(parts={"options": {"seed": 1, "dtype": "bf16"}, "source": "a"})
    assert (first.cached, first.miss) == (False, "the cache has no entry named `job`")
    assert (again.cached, again.path, again.report) == (True, first.path, {"content": "first"})

    get(parts={"source": "b", "options": {"dtype": "fp16", "seed": 2}})
    changed = get(parts={"source": "a", "options": {"dtype": "fp32", "seed": 1}})
    assert changed.miss == '`options.dtype` changed from "bf16" to "fp32"'
    assert (first.path / "data").read_text() == "first"


@pytest.mark.parametrize("name", ["../../up", "/etc/x", "..", "", "a\0b\n", "é" * 400, "x" * 999])
def test_no_name_leads_out_of_the_cache(name, cache, tmp_path):
    assert get(name).path.parent == cache / "results-v1"
    assert get(name).cached
    assert list(tmp_path.iterdir()) == [cache]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: (path / "data").unlink(), "is missing"),
        (lambda path: (path / "data").write_text("n"), "has 1 bytes, and was written with 3"),
        (lambda path: (path / RECORD).unlink(), "no record of a finished job"),
        (lambda path: (path / RECORD).write_text("{"), "not a valid `trainio.result` record"),
    ],
)
def test_damage_is_mended_in_the_cache_and_refused_at_an_output(damage, cause, tmp_path):
    damage(get().path)
    mended = get()
    assert cause in mended.miss
    assert (mended.path / "data").read_text() == "new"

    damage(get(output=tmp_path / "out").path)
    with pytest.raises(ExistsError, match=cause):
        get(output=tmp_path / "out")


def test_a_record_of_version_1_is_read(tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "data").write_text("old")
    key = {"name": "job", "parts": {"seed": 1}}
    record = {"format": "trainio.result", "version": 1, "key": key, "files": {"data": 3}}
    (output / RECORD).write_text(json.dumps(record | {"report": 7}))
    assert get(parts={"seed": 1}, output=output).report == 7
    with pytest.raises(ExistsError, match="`seed` changed from 1 to 2"):
        get(parts={"seed": 2}, output=output)


def test_an_empty_folder_and_a_link_serve_as_outputs(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    get(output=tmp_path / "link")
    get(output=tmp_path / "link", content="newer", overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real" / "data").read_text() == "newer"


def test_overwrite_spares_sources_the_working_folder_and_the_cache(tmp_path, monkeypatch, cache):
    (output := tmp_path / "out").mkdir()
    (output / "weights").write_text("mine")
    (linked := tmp_path / "linked").mkdir()
    (linked / "weights").symlink_to(output / "weights")
    for source in (output, output / "weights", linked, linked / "weights", tmp_path):
        with pytest.raises(UsageError, match="source"):
            get(output=output, sources=[source], overwrite=True)
    entry = get().path
    with pytest.raises(UsageError, match="trainio's cache"):
        get(output=cache, overwrite=True)
    monkeypatch.chdir(output)
    with pytest.raises(UsageError, match="working folder"):
        get(output=".", overwrite=True)
    assert (output / "weights").read_text() == "mine"
    assert entry.exists()


def test_a_kill_between_two_renames_loses_neither_result(tmp_path):
    """Where folders cannot be exchanged, the old one is moved aside before the new one moves in."""
    output = get(output=tmp_path / "out", content="old").path
    (work := tmp_path / ".out.trainio-work").mkdir()
    output.rename(work / "previous")
    assert get(output=output).report == {"content": "old"}
    assert not work.exists()


def test_a_cache_that_cannot_be_written_says_what_to_do(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="set TRAINIO_CACHE"):
        get(folder=tmp_path / "file")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_a_fingerprint_is_of_content_and_is_remembered(tmp_path):
    (source := tmp_path / "source").mkdir()
    weights = source / "weights"
    weights.write_bytes(os.urandom(20 << 20))
    (source / ".metadata").write_text("a")
    time.sleep(0.05)
    first = _cache.fingerprint(source)
    if sys.platform == "linux":
        before = bytes_read()
        assert _cache.fingerprint(source) == first
        assert bytes_read() - before < 1 << 20

    moved = shutil.copytree(source, tmp_path / "moved")
    (moved / ".git").mkdir()
    (moved / ".git" / "index").touch()
    assert _cache.fingerprint(moved) == first
    (moved / ".metadata").write_text("b")
    assert _cache.fingerprint(moved) != first

    status = weights.stat()
    with weights.open("r+b") as file:
        file.seek(17 << 20)
        file.write(b"another value")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(0.05)
    changed = _cache.fingerprint(source)
    weights.rename(source / "renamed")
    assert len({first, changed, _cache.fingerprint(source)}) == 3


def test_a_pipe_or_a_loop_of_links_in_a_source_is_refused(tmp_path):
    (source := tmp_path / "source").mkdir()
    os.mkfifo(source / "pipe")
    with pytest.raises(DataError, match="not a regular file"):
        _cache.fingerprint(source)
    (source / "loop").symlink_to(source)
    with pytest.raises(DataError, match="link to a folder above"):
        _cache.fingerprint(source)


def test_prune_spares_what_is_used_or_being_built(cache):
    idle, _ = get("idle", {"seed": 1}), get("used")
    (cache / "not ours").write_text("kept")
    assert items(name="idle")[0]["key"] == {"seed": 1}
    with _cache.result("used", {}) as used, _cache.result("building", {}) as building:
        (building.aside / "data").write_text("half")
        assert "in use" in cli("cache", "list").stdout
        assert len(cli_report("cache", "prune", "--dry-run")["removed"]) == 1
        assert idle.path.exists()
        pruned = cli_report("cache", "prune")
        assert [item["name"] for item in pruned["removed"]] == ["idle"]
        assert {item["kind"] for item in pruned["spared"]} == {"result", "unfinished"}
        assert (idle.path.exists(), used.path.exists()) == (False, True)
    assert (building.path / "data").read_text() == "half"
    assert cli_report("cache", "prune")["num_bytes_left"] == 0
    assert (cache / "not ours").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is mapped")
def test_prune_covers_indexes_and_tokenizers(tmp_path):
    prefix = corpora.write_corpus(tmp_path / "corpus", [[range(10)]] * 20_000)
    train = trainio.build_datasets("gpt", prefix, seq_length=8, split="1", order="megatron")[0]
    tokenizer_spec(trainio.Tokenizer.load(EXAMPLE_TOKENIZER))
    pruned = cli_report("cache", "prune")
    assert {item["kind"] for item in pruned["spared"]} == {"index"}
    assert "tokenizer" in {item["kind"] for item in pruned["removed"]}
    del train
    assert cli_report("cache", "prune")["num_bytes_left"] == 0


def test_prune_by_age_size_and_name(cache):
    for name, days in (("a", 9), ("b", 5), ("c", 3), ("d", 1), ("e", 20)):
        path, then = get(name, content="x" * 100_000).path, time.time() - days * 86400
        for file in (path, *path.iterdir(), *path.parent.glob(f".{path.name}.*")):
            os.utime(file, (then, then))
    assert get("e").cached

    def prune(*args):
        return [item["name"] for item in cli_report("cache", "prune", *args)["removed"]]

    assert prune("--older-than", "1w") == ["a"]
    assert prune("--max-size", "700KB") == ["b"]
    assert prune("d") == ["d"]
    assert "it has `c`, `e`" in cli("cache", "prune", "../..").stderr
    assert cli("cache", "prune", "--older-than", "soon").returncode == 2


def test_prune_frees_what_a_killed_build_left():
    script = """
import os, trainio._cache
with trainio._cache.result("job", {}) as result:
    (result.aside / "data").write_bytes(bytes(5000))
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert [item["kind"] for item in items(in_use=False)] == ["unfinished"]
    assert cli_report("cache", "prune", "--older-than", "30d")["num_bytes_freed"] == 5000
    assert items() == []
