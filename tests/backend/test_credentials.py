"""Credentials by role, against a real S3 server. No variable or file gives any others."""

import gc
import gzip
import json
import logging
import os
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import trainio
from trainio.backend import LocalBackend

FRAME = pd.DataFrame({"x": [1, 2, 3]})
WRONG = "not-the-secret-at-all"


@pytest.fixture(autouse=True)
def no_ambient_credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def only(role, bucket):
    """The right key for one role, and a wrong one for the others."""
    return {"defaults": bucket.options | {"secret_access_key": WRONG}, role: {"s3": bucket.options}}


def test_a_role_that_is_not_given_has_the_defaults_whole(tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps({"s3": {"key": "b"}}))
    given = {"defaults": {"s3": {"key": "a", "secret": WRONG}}, "cache": tmp_path / "keys.json"}
    roles = LocalBackend(credentials=given).storage
    assert roles.datasets == roles.artifacts == given["defaults"]
    assert roles.cache == {"s3": {"key": "b"}}
    assert WRONG not in repr(roles) + str(roles.defaults)


@pytest.mark.parametrize("mistake", ["role", "type", "name", "text"])
def test_wrong_credentials_are_refused_without_being_shown(tmp_path, mistake):
    (tmp_path / "keys.json").write_text(f'{{"secret": {WRONG}}}')
    given = {
        "role": {"secret": WRONG},
        "type": {"cache": [WRONG]},
        "name": {"cache": WRONG},
        "text": {"cache": tmp_path / "keys.json"},
    }[mistake]
    with pytest.raises(trainio.TrainioError, match="credentials") as failure:
        LocalBackend(credentials=given)
    assert WRONG not in "".join(traceback.format_exception(failure.value))


def test_each_kind_of_data_has_its_own_role(make_backend, bucket, caplog):
    caplog.set_level(logging.DEBUG, "trainio")
    url = bucket.put("a.bin", b"content")
    reader, writer = (
        make_backend(credentials=only(it, bucket)) for it in ("datasets", "artifacts")
    )
    assert reader.read_binary_files([url]) == [b"content"]
    writer.df_engine.write_predictions(FRAME, f"{bucket.url}/out")
    engine = reader.df_engine
    assert engine.compute(engine.read_parquet(f"{bucket.url}/out")).equals(FRAME)
    with pytest.raises(trainio.StorageError) as failure:
        writer.read_binary_files([url])
    with pytest.raises(trainio.StorageError):
        engine.read_predictions(f"{bucket.url}/out")
    shown = "".join(traceback.format_exception(failure.value)) + caplog.text + repr(vars(writer))
    assert WRONG not in shown and bucket.server.secret not in shown and "+options=" not in shown


def test_workers_get_the_credentials_of_the_drivers_variables(backend, bucket, monkeypatch):
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    assert backend.read_binary_files([bucket.put("a.bin", b"content")]) == [b"content"]


def test_roles_nest_and_threads_do_not_see_each_others(bucket):
    url = bucket.put("a.bin", b"content")
    right, wrong = (LocalBackend(credentials=only(it, bucket)) for it in ("datasets", "cache"))

    def read_with_both(_):
        def inner(content):
            return content, type(wrong.read_binary_files([url], on_error="report")[0])

        return right.read_binary_files([url], inner)[0]

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(read_with_both, range(16))) == {(b"content", trainio.StorageError)}


def test_a_cache_in_object_storage_is_shared_and_holds_no_secret(bucket, tmp_path, monkeypatch):
    def build(source, hf_token):
        return pd.DataFrame({"text": [source.read_text()]})

    def get_on(machine):
        monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / machine))
        roles = only("cache", bucket) | {"datasets": bucket.options}
        cache = LocalBackend(cache_dir=f"{bucket.url}/cache", credentials=roles).cache
        return cache.get_or_build(build, {"source": f"{bucket.url}/a.txt"}, {"hf_token": WRONG})

    bucket.put("a.txt", b"one")
    first, second = get_on("first"), get_on("second")
    assert not first.cached and second.cached and second.value["text"][0] == "one"
    bucket.put("a.txt", b"two")
    assert get_on("second").miss.startswith("`inputs.source` changed")
    stored = [bucket.get(key) for key in bucket.keys("cache")]
    stored += [file.read_bytes() for file in tmp_path.rglob("*.json")]
    for secret in (WRONG, bucket.server.secret, "+options="):
        assert secret.encode() not in b"".join(stored)


def test_a_build_reads_urls_with_any_library_and_is_not_told_the_keys(bucket, tmp_path):
    backend = LocalBackend(cache_dir=tmp_path, credentials={"datasets": bucket.options})
    bucket.put("in/a.csv.gz", gzip.compress(b"x\n1\n2\n3\n"))
    bucket.put("parts/deep/a.parquet", FRAME.to_parquet())
    copies = []

    def build(files):
        copies.append(os.fspath(files["parts"]))
        frames = [pd.read_csv(files["text"] / "a.csv.gz"), pd.read_parquet(files["parts"])]
        return pd.concat([*frames, backend.df_engine.read_parquet(files["parts"])])

    inputs = {"files": {"text": f"{bucket.url}/in", "parts": f"{bucket.url}/parts"}}
    assert backend.cache.get_or_build(build, inputs).value["x"].tolist() == [1, 2, 3] * 3
    gc.collect()
    assert not Path(copies[0]).exists()
    with pytest.raises(ValueError, match="Parquet") as failure:
        backend.cache.get_or_build(lambda it: pd.read_parquet(it), {"it": f"{bucket.url}/in"})
    shown = "".join(traceback.format_exception(failure.value)) + copies[0]
    assert bucket.server.secret not in shown and "+options=" not in shown
