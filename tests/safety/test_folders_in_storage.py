"""Replacing a folder in object storage, which has no rename."""

import os
import resource
import subprocess

import pytest

from support import COMMAND, cli_report
from support.results import RECORD, TRACKER, write_llama
from support.s3 import FaultProxy, bucket, minio  # noqa: F401
from trainio import checkpoint, storage
from trainio.connectors import export_checkpoint, import_checkpoint
from trainio.errors import ExistsError


@pytest.fixture
def store(bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / "cache"))
    return bucket


@pytest.fixture
def output(store):
    return storage.Path(f"{store.url}/out", store.options)


def objects(store):
    return {key: store.get(key) for key in store.keys("out/")}


@pytest.mark.parametrize("command", ["export", "convert"])
def test_only_unchanged_files_of_trainios_are_deleted(store, output, tmp_path, command):
    model = write_llama(tmp_path / "model")
    source = import_checkpoint(model).path if command == "export" else model
    write = export_checkpoint if command == "export" else checkpoint.convert
    write(source, output, max_shard_size="10KB")
    mine = {"out/README.md": b"mine", "out/.git/HEAD": b"mine", "out/old/model.safetensors": b"x"}
    for key, content in mine.items():
        store.put(key, content)
    assert write(source, output, max_shard_size="10KB").cached

    shard = store.keys("out/model-")[0]
    store.put(shard, (original := store.get(shard))[:-1] + b"\0")
    before = objects(store)
    for overwrite in (False, True):
        with pytest.raises(ExistsError, match=shard.removeprefix("out/")):
            size = "1GB" if overwrite else "10KB"
            write(source, output, max_shard_size=size, overwrite=overwrite)
    assert objects(store) == before

    store.put(shard, original)
    write(source, output, overwrite=True)
    assert checkpoint.diff(output, model).equal and mine.items() <= objects(store).items()
    assert not store.keys("out/model-") and not store.keys("out/.trainio-work")


def test_a_hit_downloads_no_weights_and_trained_steps_stay(store, tmp_path):
    model = write_llama(tmp_path / "model", vocab_size=20_000)
    with FaultProxy(store.server) as proxy:
        output = storage.Path(f"{store.url}/out", store.options | {"endpoint": proxy.endpoint})
        import_checkpoint(model, output, to="megatron")
        assert import_checkpoint(model, output, to="megatron").cached
        assert sum(it.num_answered_bytes for it in proxy.requests) < 500_000
        store.put("out/iter_0001000/__0_0.distcp", b"trained")
        store.put(f"out/{TRACKER}", b"1000")
        before = objects(store)
        with pytest.raises(ExistsError, match="iter_0001000"):
            import_checkpoint(model, output, to="megatron", overwrite=True)
    assert objects(store) == before


def test_an_export_that_was_killed_in_its_upload_is_simply_run_again(store, tmp_path):
    def kill(request):
        if request.method == "PUT" and request.path.endswith("/out/model.safetensors"):
            process.kill()
            return "drop"

    job = ["export", import_checkpoint(write_llama(tmp_path / "model")).path]
    job += ["-o", f"{store.url}/out"]
    with FaultProxy(store.server, kill) as proxy:
        variables = os.environ | store.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
        process = subprocess.Popen([*COMMAND, *job], env=variables)
        assert process.wait() == -9
        proxy.fault = lambda request: None
        assert not cli_report(*job, env=variables)["cached"]
    assert [key for key in store.keys("out/") if "/." in key] == [f"out/{RECORD}"]


@pytest.mark.full("backend")
def test_open_files_do_not_grow_with_the_uploads(store, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    model = write_llama(tmp_path / "model", num_layers=8)
    for job in (["convert", model], ["export", import_checkpoint(model).path, "-o"]):
        options = [f"{store.url}/out", "--max-shard-size", "1", "--overwrite"]
        cli_report(*job, *options, env=os.environ | store.env, preexec_fn=limit)
    assert len(store.keys("out/model-")) > 64


@pytest.mark.full("backend")
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_kill_at_any_write_leaves_the_old_folder_or_the_new(store, output, tmp_path, is_in_place):
    old, new, url = tmp_path / "old", tmp_path / "new", f"{store.url}/out"
    checkpoint.convert(write_llama(tmp_path / "model"), old, max_shard_size="10KB")
    checkpoint.convert(old, new, max_shard_size="5KB", dtype="bf16")
    # As if another program had written it.
    (old / RECORD).unlink()
    job = ["convert", url if is_in_place else old, url, "--max-shard-size", "5KB"]
    job += ["--dtype", "bf16", *["--overwrite"] * is_in_place]

    def kill_at(request):
        if request.method != "GET" and ".lock" not in request.path:
            writes.append(request)
            if len(writes) == number:
                process.kill()
                return "drop"

    number = 0
    with FaultProxy(store.server, kill_at) as proxy:
        while True:
            number, writes = number + 1, []
            for key in store.keys(""):
                store.delete(key)
            if is_in_place:
                store.put_folder("out", old)
            variables = os.environ | store.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
            process = subprocess.Popen([*COMMAND, *job], env=variables, stdout=subprocess.DEVNULL)
            if process.wait() == 0:
                break
            if is_in_place:
                assert cli_report("verify", url, env=variables)["ok"]
                is_new = b"bfloat16" in store.get("out/config.json")
                assert checkpoint.diff(output, new if is_new else old).equal, number
            cli_report(*job, env=variables)
            assert checkpoint.diff(output, new).equal, number
            assert store.keys("out/") == sorted(f"out/{it.name}" for it in new.iterdir())
    assert number > 8
