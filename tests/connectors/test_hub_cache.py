"""The Hub's cache serves when it holds all that a job reads, and a part is never taken for that."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle
from support.hub import Hub
from trainio.errors import NotFoundError, StorageError

NAME = "org/model"
FILES = {
    ".gitattributes": b"",
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": (EXAMPLE_TOKENIZER / "tokenizer.json").read_bytes(),
    "tokenizer_config.json": json.dumps({"eos_token": "<|endoftext|>"}).encode(),
    "special_tokens_map.json": json.dumps({"eos_token": "<|im_end|>"}).encode(),
    "chat_template.jinja": b"{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub(monkeypatch, tmp_path) as hub:
        hub.commit = hub.add(NAME, FILES)
        hub.folder = hub.home / "hub/models--org--model"
        hub.snapshot = hub.folder / "snapshots" / hub.commit
        yield hub


def eos(name=NAME):
    return trainio.Tokenizer.load(name).special_tokens["eos_token"]


def fill(hub, client):
    if client == "trainio":
        eos()
    elif client == "transformers":
        oracle("transformers")
        code = f"import transformers; transformers.AutoTokenizer.from_pretrained({NAME!r})"
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        download = oracle("huggingface_hub").snapshot_download
        patterns = ["*.json", "*.jinja"] if client == "snapshot_download" else None
        download(NAME, cache_dir=hub.home / "hub", endpoint=hub.url, allow_patterns=patterns)
        if client == "an older snapshot_download":
            shutil.rmtree(hub.folder / "trees")
    hub.requests.clear()


@pytest.mark.parametrize(
    "client", ["trainio", "transformers", "snapshot_download", "an older snapshot_download"]
)
def test_a_complete_cache_serves(client, hub, monkeypatch):
    fill(hub, client)
    assert eos(f"{NAME}@{hub.commit}") == "<|im_end|>"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert eos() == "<|im_end|>"
    assert hub.requests == []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_TOKEN", "expired")
    for refusal in [(401,), (403,), (404, None, "RepoNotFound")]:
        hub.refusals = [refusal]
        assert eos() == "<|im_end|>"
    assert len(hub.requests) == 3


@pytest.mark.parametrize("has_list", [True, False])
@pytest.mark.parametrize("name", [*FILES][1:])
def test_a_partial_cache_is_completed_or_refused(name, has_list, hub, monkeypatch):
    fill(hub, "trainio")
    (hub.snapshot / name).unlink()
    if not has_list:
        shutil.rmtree(hub.folder / "trees")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(NotFoundError, match=f"`{name}`"):
        eos()
    monkeypatch.delenv("HF_HUB_OFFLINE")
    for status, error in [(401, NotFoundError), (500, StorageError)]:
        hub.refusals = [(status, {"Retry-After": 86400})] * 8
        with pytest.raises(error):
            eos()
    hub.refusals = []
    assert eos(f"{NAME}@{hub.commit}") == "<|im_end|>"


def test_a_file_that_is_marked_as_absent_is_not_waited_for(hub, monkeypatch):
    files = {name: FILES[name] for name in ("tokenizer.json", "tokenizer_config.json")}
    hub.add(NAME, files)
    errors, download = oracle("huggingface_hub.errors"), oracle("huggingface_hub").hf_hub_download
    place = {"cache_dir": hub.home / "hub", "endpoint": hub.url}
    for name in files:
        download(NAME, name, **place)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("added_tokens.json", "chat_template.jinja", "config.json", [*FILES][4]):
        with pytest.raises(NotFoundError, match=f"(?s)`{name}`.*run once with access to the Hub"):
            eos()
        with pytest.raises(errors.EntryNotFoundError):
            download(NAME, name, **place)
    assert eos() == "<|endoftext|>"


def test_a_revision_that_the_hub_no_longer_has_is_not_served(hub):
    fill(hub, "trainio")
    hub.refusals = [(404, None, "RevisionNotFound")]
    with pytest.raises(NotFoundError, match="has no revision `main`"):
        eos()


def test_ctrl_c_ends_the_wait_for_a_tokenizer(hub):
    hub.refusals = [(429, {"Retry-After": 30})]
    code = "import signal, trainio; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with subprocess.Popen([sys.executable, "-c", f"{code}trainio.Tokenizer.load({NAME!r})"]) as job:
        while not hub.requests and job.poll() is None:
            time.sleep(0.05)
        job.send_signal(signal.SIGINT)
        assert job.wait(10) == -signal.SIGINT


def test_the_cache_serves_a_gated_model_that_has_a_later_commit(hub):
    fill(hub, "trainio")
    hub.add(NAME, FILES | {"README.md": b"later"})
    hub.models[NAME].token = "not ours"
    assert eos() == "<|im_end|>"


@pytest.mark.parametrize("template", ["an older one", None])
def test_a_template_in_the_settings_does_not_stand_for_the_file(template, hub, monkeypatch):
    settings = json.dumps({"chat_template": template}).encode()
    commit = hub.add(NAME, FILES | {"tokenizer_config.json": settings})
    fill(hub, "trainio")
    (hub.folder / "snapshots" / commit / "chat_template.jinja").unlink()
    shutil.rmtree(hub.folder / "trees")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(NotFoundError, match=r"`chat_template\.jinja`"):
        eos()


def test_the_hubs_own_offline_variable_comes_first(hub, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert eos() == "<|im_end|>"
