"""From S3 to S3, with and without Ray, the bytes are those of a local run."""

import os
import random
import shutil

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report
from support.jobs import PACK_ONLY_IN_FULL, TOKENIZE, content, totals, write_rows
from support.s3 import FaultProxy
from trainio import storage


@pytest.fixture(scope="module")
def clean_rows(tmp_path_factory):
    path = write_rows(tmp_path_factory.mktemp("clean") / "rows.jsonl", 20_000)
    path.write_text("".join(row for row in path.open() if row.startswith('{"text"')))
    return path


@pytest.fixture(params=["here", "ray"])
def backend(request):
    return request.getfixturevalue("on_ray") if request.param == "ray" else {"type": "local"}


def objects(bucket):
    assert bucket.uploads() == []
    return {key.removeprefix("out/"): bucket.get(key) for key in bucket.keys("out/")}


def local_result(job, rows, url, folder):
    """What a local run writes. A record names its input, so the path is replaced by `url`."""
    report = job.run(rows, folder)
    path = str(rows).encode()
    return report, {
        name: data.replace(path, url.encode()) for name, data in content(folder).items()
    }


def test_with_the_credentials_of_the_backend(job, backend, clean_rows, bucket, tmp_path):
    source = bucket.put("in/rows.jsonl", clean_rows.read_bytes())
    backend = backend | {"credentials": {"datasets": bucket.options}}
    report = job.run(source, storage.Path(f"{bucket.url}/out"), backend=backend)
    expected, files = local_result(job, clean_rows, source, tmp_path)
    assert totals(report) == totals(expected)
    assert objects(bucket) == files
    assert "options=" not in str(report)


@PACK_ONLY_IN_FULL
def test_the_drivers_variables_reach_the_workers_and_no_log(
    job, clean_rows, bucket, ray_cluster, ray_environment, tmp_path
):
    bucket.put("in/rows.jsonl", clean_rows.read_bytes())
    arguments = job.arguments(f"{bucket.url}/in/", f"{bucket.url}/out")
    done = cli(*arguments, "--ray", ray_cluster.address, env=os.environ | bucket.env)
    assert done.returncode == 0, done.stderr
    (folder := tmp_path / "in").mkdir()
    shutil.copy(clean_rows, folder)
    _, files = local_result(job, f"{folder}/", f"{bucket.url}/in/", tmp_path / "out")
    assert objects(bucket) == files
    assert cli_report(*arguments, env=os.environ | bucket.env)["cached"]

    logs = [file.read_bytes() for file in ray_environment.glob("ray/*/logs/**/*") if file.is_file()]
    assert len(logs) > 10
    for text in (*logs, done.stdout.encode(), done.stderr.encode()):
        assert bucket.server.secret.encode() not in text
        assert b"+options=" not in text


@pytest.mark.full("backend")
def test_a_rerun_goes_on_from_shards_that_hold_no_secret(rows, bucket, on_ray, tmp_path):
    lines = rows.read_bytes().splitlines(keepends=True)
    bucket.put("in.jsonl", b"".join(lines[len(lines) // 2 - 60 : len(lines) // 2 + 1]))
    root = storage.Path(bucket.url, bucket.options)
    with pytest.raises(trainio.DataError, match=rf"{bucket.url}/in.jsonl:61: "):
        TOKENIZE.run(root / "in.jsonl", root / "out", backend=on_ray, on_bad_row="error")
    for name, stored in objects(bucket).items():
        assert name.startswith(".out.shards/")
        assert bucket.server.secret.encode() not in stored
        assert b"+options=" not in stored

    assert TOKENIZE.run(root / "in.jsonl", root / "out", backend=on_ray).num_resumed_rows > 20
    TOKENIZE.run(root / "in.jsonl", tmp_path)
    assert objects(bucket) == content(tmp_path)


def test_shards_merge_in_the_bucket(clean_rows, bucket, tmp_path):
    bucket.put("in.jsonl", clean_rows.read_bytes())
    root = storage.Path(bucket.url, bucket.options)
    for index in range(3):
        TOKENIZE.run(root / "in.jsonl", root / f"parts/{index}", shard=(index, 3))
    trainio.merge(root / "parts", root / "out/out_text_document")
    TOKENIZE.run(clean_rows, tmp_path)
    assert objects(bucket) == content(tmp_path)


def test_a_tokenizer_in_the_bucket_is_recorded_without_its_credentials(job, clean_rows, bucket):
    name = bucket.put_folder("tokenizer", EXAMPLE_TOKENIZER)
    backend = {"type": "local", "credentials": {"datasets": bucket.options}}
    report = job.run(clean_rows, storage.Path(f"{bucket.url}/out"), tokenizer=name, backend=backend)
    assert report.tokenizer == name
    stored = b"".join(objects(bucket).values())
    assert name.encode() in stored
    assert b"+options=" not in stored


@pytest.mark.full("backend")
def test_through_a_network_that_fails(job, backend, clean_rows, bucket, tmp_path):
    bucket.put("in.jsonl", clean_rows.read_bytes())
    dice = random.Random(0)

    def fault(request):
        return dice.choice(["503", "drop", "cut"]) if request.number % 7 == 3 else None

    with FaultProxy(bucket.server, fault) as proxy:
        root = storage.Path(bucket.url, bucket.options | {"endpoint": proxy.endpoint})
        job.run(root / "in.jsonl", root / "out", backend=backend)
    assert len(proxy.faults) >= 3
    job.run(clean_rows, tmp_path)
    assert objects(bucket) == content(tmp_path)


def test_a_wrong_key_for_the_output_is_named(clean_rows, bucket, backend):
    output = storage.Path(bucket.url, bucket.options | {"secret_access_key": "wrong"})
    with pytest.raises(trainio.StorageError, match=r"SignatureDoesNotMatch|403|credentials"):
        TOKENIZE.run(clean_rows, output / "out", backend=backend)
    assert bucket.keys() == []
