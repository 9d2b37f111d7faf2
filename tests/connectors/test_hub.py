"""Downloads from a Hub of our own on loopback, and of one real model."""

import random
import runpy
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from support import SMOLLM2, hub_folder, oracle
from support.hub import Hub
from trainio._native import hub as native
from trainio.errors import DataError, NotFoundError, StorageError, UsageError

WEIGHTS = random.Random(0).randbytes(1_000_000)
FILES = {"config.json": b"{}", "nested/weights.bin": WEIGHTS, "empty": b""}
FETCH = "from trainio._native import hub; hub.download('hf://org/model', ['nested/weights.bin'])"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub(monkeypatch, tmp_path) as hub:
        hub.commit = hub.add("org/model", FILES)
        yield hub


def fetch(uri="hf://org/model"):
    names = native.resolve(uri)[1]
    folder = Path(native.download(uri, names))
    return {name: (folder / name).read_bytes() for name in names}


def ranges(hub):
    return [request.headers["Range"] for request in hub.requests if "/blobs/" in request.path]


def test_files_are_fetched_once_into_the_cache_of_the_hubs_own_client(hub):
    assert fetch() == fetch() == FILES
    assert ranges(hub) == [None]
    found = oracle("huggingface_hub").hf_hub_download(
        "org/model", "nested/weights.bin", cache_dir=hub.home / "hub", local_files_only=True
    )
    assert hub.commit in found
    assert Path(found).read_bytes() == WEIGHTS


def test_a_new_commit_fetches_only_what_changed(hub):
    fetch()
    newer = hub.add("org/model", FILES | {"config.json": b"[]"})
    assert native.resolve("hf://org/model")[0] == newer
    assert fetch()["config.json"] == b"[]"
    assert fetch(f"hf://org/model@{hub.commit}") == FILES
    assert ranges(hub) == [None]


def test_a_download_continues_after_drops_stalls_and_errors(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    hub.faults = [("drop", 100_000)] * 7 + [("status", 503), ("stall", 50_000)]
    assert fetch() == FILES
    assert ranges(hub)[-3:] == ["bytes=700000-", "bytes=700000-", "bytes=750000-"]


def test_the_timeout_limits_a_silence_and_not_the_transfer(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    hub.faults = [("trickle", 1.6)]
    assert fetch() == FILES
    assert ranges(hub) == [None]


def test_a_server_that_ignores_ranges(hub):
    hub.faults = [("drop", 1000), ("no ranges", 500), ("no ranges", len(WEIGHTS))]
    assert fetch() == FILES


@pytest.mark.parametrize("signal", [9, 2])
def test_a_download_continues_after_a_kill_or_ctrl_c(signal, hub):
    hub.faults = [("stall", 300_000)]
    with subprocess.Popen([sys.executable, "-c", FETCH], stderr=subprocess.DEVNULL) as process:
        while [it.stat().st_size for it in hub.home.glob("**/*.incomplete")] != [300_000]:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal)
    assert not list(hub.home.glob("**/weights.bin"))
    assert fetch() == FILES
    assert ranges(hub) == [None, "bytes=300000-"]


def test_a_server_that_keeps_failing_and_damaged_bytes_are_errors(hub):
    hub.faults = [("status", 503)] * 6 + [("corrupt", 5)]
    with pytest.raises(StorageError, match="answers 503"):
        fetch()
    with pytest.raises(StorageError, match="arrived damaged"):
        fetch()
    assert fetch() == FILES


def test_processes_share_one_download(hub):
    hub.faults = [("trickle", 0.5)]
    processes = [subprocess.Popen([sys.executable, "-c", FETCH]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert ranges(hub) == [None]


@pytest.mark.parametrize("way", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "file"])
def test_a_gated_model_needs_a_token_which_only_the_hub_sees(way, hub, monkeypatch):
    hub.add("org/gated", FILES, token="right")
    with pytest.raises(NotFoundError, match=r"(?s)`org/gated` is gated.*set HF_TOKEN"):
        fetch("hf://org/gated")
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(NotFoundError, match=r"(?s)is gated.*the account that your token is of"):
        fetch("hf://org/gated")
    monkeypatch.setenv("HF_TOKEN", "")
    if way != "file":
        monkeypatch.setenv(way, "right")
    hub.home.mkdir(exist_ok=True)
    (hub.home / "token").write_text("right\n" if way == "file" else "another")
    assert fetch("hf://org/gated") == FILES
    assert [it.headers["Authorization"] for it in hub.requests if "/blobs/" in it.path] == [None]


def test_what_is_missing_is_named(hub):
    with pytest.raises(NotFoundError, match="the Hub has no model `org/other`"):
        fetch("hf://org/other")
    with pytest.raises(NotFoundError, match="has no revision `refs/pr/1`"):
        fetch("hf://org/model@refs/pr/1")
    with pytest.raises(NotFoundError, match="has no file `absent`"):
        native.download("hf://org/model", ["absent"])


def test_no_name_leads_out_of_the_cache(hub):
    for uri in ("hf://../model", "hf://org/model@../x", "hf:///model", "hf://a/b/c"):
        with pytest.raises(UsageError, match="not the name of a Hub model"):
            fetch(uri)
    hub.add("org/model", {"../up": b"", "/root": b"", "fine": b"1"})
    assert fetch() == {"fine": b"1"}
    with pytest.raises(DataError, match="outside its folder"):
        native.download("hf://org/model", ["../up"])


def test_a_file_may_have_any_visible_name(hub):
    files = {name: name.encode() for name in ("a b.txt", "c+é/#1?", "100%25")}
    hub.add("org/model", files)
    assert fetch() == files


def test_offline_mode_asks_nothing(hub, monkeypatch):
    native.download("hf://org/model", ["config.json"])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert native.resolve("hf://org/model") == (hub.commit, sorted(FILES), False)
    with pytest.raises(NotFoundError, match="`empty` of `org/model` is not in the Hub cache"):
        native.download("hf://org/model", ["empty"])
    with pytest.raises(NotFoundError, match="offline mode is on"):
        fetch("hf://org/other")
    assert hub.requests == []


def test_the_cache_serves_when_the_hub_is_down(monkeypatch, tmp_path):
    with Hub(monkeypatch, tmp_path) as hub:
        hub.add("org/model", FILES)
        fetch()
    assert fetch() == FILES
    with pytest.raises(StorageError, match=r"cannot fetch `org/other` from the Hub: .*refused"):
        fetch("hf://org/other")


@pytest.mark.parametrize("request_number", [0, 1, 6], ids=["question", "description", "download"])
@pytest.mark.parametrize("way", ["seconds", "date", "ratelimit", "nothing"])
def test_a_rate_limit_is_waited_out(way, request_number, hub):
    started = time.time()
    headers = {
        "seconds": {"Retry-After": 1},
        "date": {"Retry-After": formatdate(started + 2, usegmt=True)},
        "ratelimit": {"RateLimit": '"api";r=0;t=1'},
        "nothing": {},
    }
    hub.refusals = [None] * request_number + [(429, headers[way])]
    folder = Path(native.download("hf://org/model", list(FILES)))
    assert time.time() - started >= 1 and hub.refusals == []
    assert {name: (folder / name).read_bytes() for name in FILES} == FILES


@pytest.mark.parametrize("seconds", [0, 86400])
def test_a_rate_limit_without_end_is_an_error(seconds, hub):
    hub.refusals = [(429, {"Retry-After": seconds})] * 100
    with pytest.raises(StorageError, match=f"429 Too Many Requests, and asks to wait {seconds} s"):
        fetch()


@pytest.mark.parametrize("name", ["HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"])
@pytest.mark.parametrize("value", ["$SCRATCH/a", "${SCRATCH}/$UNSET_HERE", "~", "~/a"])
def test_a_folder_is_where_the_hubs_own_client_has_it(name, value, hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv(name, value)
    constants = runpy.run_path(oracle("huggingface_hub").constants.__file__)
    folder = Path(native.download("hf://org/model", ["config.json"]))
    assert folder.parents[2] == Path(constants["HF_HUB_CACHE"])


def test_a_real_model(monkeypatch, tmp_path):
    expected, names = hub_folder(SMOLLM2), ["config.json", "tokenizer.json"]
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    folder = Path(native.download(f"hf://{SMOLLM2}", names))
    assert folder.relative_to(tmp_path).parts == expected.parts[-3:]
    for name in names:
        assert (folder / name).read_bytes() == (expected / name).read_bytes()
        assert (folder / name).readlink() == (expected / name).readlink()
