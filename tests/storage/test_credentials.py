"""Where credentials come from, and where they never go."""

import base64
import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli
from support.runs import gpt
from support.s3 import free_port
from trainio import storage

WRONG = {"access_key_id": "wrong-key-id", "secret_access_key": "wrong-secret-key"}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def cloud(web, monkeypatch):
    """Every store and every metadata service is this server."""
    urls = ["AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "GOOGLE_BASE_URL", "AZURE_ENDPOINT"]
    set_all(monkeypatch, dict.fromkeys([*urls, "AZURE_MSI_ENDPOINT"], web.endpoint))
    hosts = ["GCE_METADATA_HOST", "GCE_METADATA_IP"]
    set_all(monkeypatch, dict.fromkeys(hosts, web.endpoint.removeprefix("http://")))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    return web


@pytest.mark.parametrize(
    ("scheme", "variable"),
    [("s3", "AWS_ACCESS_KEY_ID"), ("gs", "GOOGLE_APPLICATION_CREDENTIALS"), ("az", "ACCOUNT_KEY")],
)
def test_with_no_credentials_nothing_is_asked_of_anyone(cloud, scheme, variable):
    """https://github.com/artifact-keeper/artifact-keeper/issues/871"""
    url = f"{scheme}://bucket/a.jsonl"
    with pytest.raises(
        trainio.StorageError, match=f"(?s)no credentials.*{variable}.*INSTANCE_ROLE"
    ):
        storage.read_files([url])
    for command in (["inspect"], ["tokenize", "--tokenizer", EXAMPLE_TOKENIZER, "-o", url]):
        done = cli(*command, url)
        assert (done.returncode, f"no credentials for `{scheme}://bucket`" in done.stderr) == (1, 1)
    assert cloud.requests == []


def test_an_anonymous_write_to_google_asks_for_no_token(cloud):
    with pytest.raises(trainio.errors.TrainioError):
        storage.Path("gs://bucket/a", {"anonymous": True, "retries": 0}).write_bytes(b"a")
    paths = [path for path, _ in cloud.requests]
    assert paths and all(path.startswith("/bucket") for path in paths)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("s3a://user:SECRET@bucket/a", {}),
        ("abfss://container/a?sig=SECRET", {}),
        ("gs://bucket/a", {"service_account": '{"private_key": "SECRET"}'}),
    ],
)
def test_a_mistake_is_named_without_its_secret(cloud, url, options):
    with pytest.raises(trainio.errors.TrainioError) as caught:
        storage.Path(url, options).read_bytes()
    assert "SECRET" not in str(caught.value)


def test_an_instance_role_is_used_when_asked_for(cloud, bucket, monkeypatch):
    role = {"AccessKeyId": bucket.server.key, "SecretAccessKey": bucket.server.secret}
    role |= {"Token": "", "Expiration": "2999-01-01T00:00:00Z"}
    cloud.add("/latest/api/token", b"token")
    cloud.add("/latest/meta-data/iam/security-credentials/", b"role")
    cloud.add("/latest/meta-data/iam/security-credentials/role", json.dumps(role).encode())
    set_all(monkeypatch, {"AWS_ENDPOINT_URL": bucket.server.endpoint, "TRAINIO_INSTANCE_ROLE": "1"})
    assert storage.read_files([bucket.put("a", b"a")]) == [b"a"]
    assert len(cloud.requests) == 3


def test_a_public_bucket_is_read_without_a_signature(bucket):
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    rule["Resource"] = f"arn:aws:s3:::{bucket.name}/open"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]}).encode()
    bucket.server.request("PUT", f"/{bucket.name}", {"policy": ""}, policy)
    urls = [bucket.put("open", b"open"), bucket.put("closed", b"closed")]
    options = {"anonymous": True, "endpoint": bucket.server.endpoint}
    opened, closed = storage.read_files(urls, options=options, on_error="report")
    assert opened == b"open"
    assert "403 Forbidden (AccessDenied)" in str(closed)


def test_options_come_before_variables_and_those_before_profiles(bucket, tmp_path, monkeypatch):
    server, url = bucket.server, bucket.put("a", b"a")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id=wrong\naws_secret_access_key=wrong\n\n# mine\n"
        f"[work]\naws_access_key_id = {server.key}\naws_secret_access_key = {server.secret}\n"
    )
    (tmp_path / ".aws/config").write_text(
        f"[default]\nendpoint_url={server.endpoint}\n"
        f"[profile work]\nregion = us-east-1\nendpoint_url = {server.endpoint}\n"
        "[profile sso]\nsso_session = company\n"
    )

    def outcome(**options):
        return str(storage.read_files([url], options=options, on_error="report")[0])

    assert "InvalidAccessKeyId" in outcome()
    assert outcome(profile="work") == "b'a'"
    assert "profile `typo` does not exist" in outcome(profile="typo")
    assert "`[sso-session company]`, which does not exist" in outcome(profile="sso")
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert outcome() == "b'a'"
    set_all(monkeypatch, {f"AWS_{name.upper()}": value for name, value in WRONG.items()})
    assert "InvalidAccessKeyId" in outcome()
    # The token belongs to the keys of the variables, and must not go with others.
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    assert outcome(profile="work") == outcome(**bucket.options) == "b'a'"


def test_the_names_of_fsspec_and_options_by_scheme(bucket):
    server = bucket.server
    where = {"endpoint_url": server.endpoint, "region_name": "us-east-1"}
    s3fs = {"key": server.key, "secret": server.secret, "token": None, "client_kwargs": where}
    for options in (s3fs, {"s3": s3fs, "gcs": {"token": "anon"}, **WRONG}):
        assert storage.Path(bucket.put("a", b"a"), options).read_bytes() == b"a"


def test_paths_with_different_credentials_work_side_by_side(bucket, root):
    bucket.put("a", b"a")
    refused = storage.Path(bucket.url, bucket.options | WRONG)
    # A path keeps its own credentials under those of a role.
    kept = storage.Path(root, WRONG)

    def read(folder):
        return storage.read_files([folder / "a"], on_error="report")[0] == b"a"

    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(read, [root, refused, kept] * 10)] == [True, False, True] * 10


def test_a_portable_path_needs_no_environment(bucket, monkeypatch):
    url = bucket.put("a", b"a")
    with monkeypatch.context() as patch:
        set_all(patch, bucket.env)
        sent = pickle.dumps([storage.Path(url).portable(), storage.portable_options()])
    path, options = pickle.loads(sent)
    assert [path.read_bytes()] == storage.read_files([url], options=options) == [b"a"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"access_key_id": "wrong-key-id"}, "access key id is wrong"),
        ({"secret_access_key": "wrong-secret-key"}, "secret key is wrong"),
        ({}, "there is no bucket `absent`"),
    ],
)
def test_a_wrong_key_or_bucket_fails_at_once_with_the_cause(bucket, proxy, tmp_path, change, cause):
    options = bucket.options | change | {"endpoint": proxy.endpoint}
    folder = storage.Path(bucket.url if change else "s3://absent", options)
    packing = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 2048}
    for job in (
        (folder / "a").exists,
        lambda: (folder / "a").write_bytes(b"a"),
        lambda: trainio.pack(folder / "*.jsonl", tmp_path / "a.npy", **packing),
        lambda: trainio.pack(EXAMPLE_CHATS, folder / "a.npy", **packing),
        lambda: trainio.checkpoint.inspect(folder / "model"),
        lambda: gpt(folder / "web"),
    ):
        proxy.requests.clear()
        with pytest.raises(OSError, match=cause) as failure:
            job()
        assert "wrong-" not in str(failure.value)
        assert len(proxy.requests) < 8


def test_a_server_that_is_not_there_is_named(bucket):
    endpoint = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(OSError, match=f"`{endpoint}` cannot be reached: Connection refused"):
        storage.Path(bucket.url, bucket.options | {"endpoint": endpoint, "retries": 10**6}).exists()


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("a", {"secret_access_key": "secret\n"}, "line break"),
        ("a", {"endpoint": "127.0.0.1:1"}, "plain URL"),
        ("a", {"endpoint": "http://me:secret@127.0.0.1:1"}, "plain URL"),
        ("a", {"region": "a b"}, "not a name"),
        ("a", {"timeout": -1}, "seconds"),
        ("a", {"retries": "many"}, "whole number"),
        ("a", {"unsigned_payload": "perhaps"}, "settings for"),
        ("a//b", {}, "in its key"),
        ("a/../b", {}, "in its key"),
    ],
)
def test_wrong_settings_are_refused(bucket, key, change, cause):
    with pytest.raises(trainio.UsageError, match=cause):
        storage.Path(f"{bucket.url}/{key}", bucket.options | change).exists()


def test_keys_in_a_url_are_refused_unquoted():
    with pytest.raises(trainio.UsageError, match="no bucket name") as failure:
        storage.Path("s3://AKIA:very/secret@bucket/a")
    assert "secret" not in str(failure.value)


def test_no_secret_is_in_any_report_error_or_file(bucket, root, web, caplog):
    tokenizer = root / "tokenizer"
    bucket.put_folder("tokenizer", EXAMPLE_TOKENIZER)
    bucket.put("chats.jsonl", EXAMPLE_CHATS.read_bytes())
    web.add("/t.jsonl?sig=s3cr3t", b'{"text": "many words make a document"}\n' * 99 + b"bad\n")
    signed = web.endpoint.replace("//", "//me:s3cr3t@") + "/t.jsonl?sig=s3cr3t"
    seen = [
        root,
        os.fspath(root),
        trainio.tokenize(signed, root / "web", tokenizer=tokenizer, on_bad_row="skip"),
        trainio.merge([root / "web*"], root / "merged"),
        trainio.pack(root / "chats.jsonl", root / "a.npy", tokenizer=tokenizer, pack_size=2048),
        trainio.Tokenizer.load(tokenizer),
        trainio.TokenFile(root / "merged"),
        trainio.PackedDataset(root / "a.npy"),
        dataset := gpt(root / "merged"),
        dataset.summary(),
        dataset.origin(0),
        trainio.Loader(dataset, micro_batch_size=1).state_dict(),
        cli("inspect", signed).stderr,
        cli("inspect", os.fspath(root / "a.npy") + "").stdout,
    ]
    assert (
        dict(web.requests[0][1])["authorization"]
        == "Basic " + base64.b64encode(b"me:s3cr3t").decode()
    )
    for absent in (root / "absent*", signed + "2"):
        for job in (gpt, trainio.PackedDataset, trainio.Tokenizer.load, trainio.checkpoint.inspect):
            with pytest.raises(trainio.NotFoundError) as failure:
                job(absent)
            seen.append(failure.value)
    stored = [bucket.get(key) for key in bucket.keys()]  # noqa: SIM118
    text = " ".join(f"{it} {it!r}" for it in [*seen, *stored, caplog.text])
    text += json.dumps([it for it in seen if isinstance(it, dict)])
    assert f"{bucket.url}/merged" in text
    for secret in (bucket.server.key, bucket.server.secret, "s3cr3t", "+options"):
        assert secret not in text
