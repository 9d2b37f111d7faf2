"""`trainio import` itself, under several processes, a kill, and names that are alike."""

import json
import subprocess
import time

import pytest

from support import COMMAND, cli, cli_report
from support.adapters import save_model
from support.hub import Hub
from trainio import checkpoint
from trainio.connectors import export_checkpoint


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough that converting it takes a while."""
    return save_model(tmp_path_factory.mktemp("large") / "model", vocab_size=300_000)


def start(*args):
    return subprocess.Popen([*COMMAND, "import", *args, "--json"], stdout=subprocess.PIPE)


def exports_to(imported, original):
    return checkpoint.diff(export_checkpoint(imported), original).equal


@pytest.fixture(params=["cache", "output"])
def output(request, tmp_path):
    return ["-o", tmp_path / "out"] if request.param == "output" else []


def test_eight_processes_convert_once(large, output):
    processes = [start(large, *output) for _ in range(8)]
    reports = [json.loads(process.communicate()[0]) for process in processes]
    assert sorted(report["cached"] for report in reports) == [False] + [True] * 7
    (path,) = {report["path"] for report in reports}
    assert exports_to(path, large)


def test_a_killed_import_leaves_nothing_that_counts_as_cached(large, output, tmp_path):
    with start(large, *output) as victim:
        while not any(file.stat().st_size for file in tmp_path.glob("**/*.distcp.partial")):
            assert victim.poll() is None
            time.sleep(0.001)
        victim.kill()
    assert not (tmp_path / "out").exists()
    assert "result" not in [item["kind"] for item in cli_report("cache", "list")["items"]]
    report = cli_report("import", large, *output)
    assert not report["cached"]
    assert exports_to(report["path"], large)
    assert not list(tmp_path.glob("**/*.trainio-work"))


def test_sources_of_one_name_do_not_collide(tmp_path):
    sources = [save_model(tmp_path / name / "final", seed=ord(name)) for name in "ab"]
    reports = [cli_report("import", source) for source in sources]
    assert reports[1]["cache_miss"].startswith("`source.weights` changed")
    assert all(map(exports_to, [report["path"] for report in reports], sources))

    cli_report("import", sources[0], "-o", tmp_path / "out")
    refused = cli("import", sources[1], "-o", tmp_path / "out")
    assert (refused.returncode, "--overwrite" in refused.stderr) == (1, True)
    assert cli("import", sources[1], "-o", tmp_path / "b", "--overwrite").returncode == 2
    assert exports_to(tmp_path / "out", sources[0])


def test_a_hub_model_is_converted_once_for_each_commit(tmp_path, monkeypatch):
    first, second = (save_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    with Hub(monkeypatch, tmp_path) as hub:
        commit = hub.add("org/model", first)
        assert exports_to(cli_report("import", "hf://org/model")["path"], first)
        hub.add("org/model", second)
        assert exports_to(cli_report("import", "hf://org/model")["path"], second)
        assert cli_report("import", f"hf://org/model@{commit}")["cached"]
        hub.add("org/gated", first, token="secret")
        assert "`org/gated` is gated" in cli("import", "hf://org/gated").stderr
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert cli_report("import", "hf://org/model")["cached"]
