"""Azure's and Google's settings, and keys that are no paths."""

import base64
import json

import pytest

import trainio
from support import EXAMPLE_TOKENIZER
from trainio import storage

KEY = base64.b64encode(b"an account key").decode()
ACME = f"AccountName=acme;AccountKey={KEY};"
SAS = "SharedAccessSignature=sv=2022-11-02&sig=a%2Bb%3D"


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (f"DefaultEndpointsProtocol=http;{ACME}EndpointSuffix=cn.test", "acme.blob.cn.test"),
        (f"defaultendpointsprotocol=http;{ACME}ENDPOINTSUFFIX=cn.test;", "acme.blob.cn.test"),
        (f"{ACME}BlobEndpoint=http://blob.test/acme;EndpointSuffix=cn.test", "blob.test/acme"),
        (
            f"BlobEndpoint=http://acme.blob.test/;QueueEndpoint=http://q.test;{SAS}",
            "acme.blob.test",
        ),
        (
            "UseDevelopmentStorage=true;DevelopmentStorageProxyUri=http://azurite.test",
            "azurite.test/devstoreaccount1",
        ),
    ],
)
@pytest.mark.parametrize("is_option", [True, False])
def test_a_connection_string_names_the_server(cloud, monkeypatch, text, url, is_option):
    others = {"ACCOUNT": "other", "KEY": KEY, "ENDPOINT": "http://other.blob.test"}
    for name, value in (others | ({} if is_option else {"CONNECTION_STRING": text})).items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    options = {"proxy_url": cloud.endpoint, "connection_string": text if is_option else None}
    assert storage.Path("az://bucket/a", options).read_bytes() == b"a"
    [seen] = cloud.seen
    assert seen.host + seen.path == f"{url}/bucket/a"
    assert seen.fields == ({"sv": "2022-11-02", "sig": "a+b="} if SAS in text else {})


def test_a_sas_connection_string_needs_no_account(cloud):
    options = {"connection_string": f"BlobEndpoint={cloud.endpoint}/acme;{SAS}"}
    assert storage.Path("az://bucket/a", options).read_bytes() == b"a"


@pytest.mark.parametrize(
    "text", [f"{ACME}BlobEndpoint=http://acme.b.test", f"BlobEndpoint=http://acme.blob.test/;{SAS}"]
)
def test_an_account_does_not_get_the_endpoint_or_key_of_another(monkeypatch, text):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    resolved = storage.portable_options({"account_name": "other", "sas_token": "sig=1"})["az"]
    assert "acme" not in str(resolved) and KEY not in str(resolved)
    with pytest.raises(trainio.StorageError, match="no credentials"):
        storage.Path("az://bucket/a", {"account_name": "other"}).portable()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"connection_string": f"{ACME}BlobEndpont=http://b.test"}, "part 3 of"),
        ({"connection_string": KEY}, "part 1 of"),
        ({"connection_string": ACME, "account_name": "other"}, "two Azure accounts"),
        ({"account_key": KEY}, "without the account's name"),
    ],
)
def test_wrong_azure_settings_are_refused_unquoted(options, cause):
    with pytest.raises(trainio.UsageError, match=cause) as failure:
        storage.Path("az://bucket/a", options).portable()
    assert KEY.rstrip("=") not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("STORAGE_EMULATOR_HOST", "127.0.0.1:{}"),
        ("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", "http://127.0.0.1:{}/storage/v1/"),
    ],
)
def test_googles_variables_name_the_server(cloud, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(cloud.server_port))
    assert storage.portable_options({"anonymous": True})["gs"]["google_base_url"] == cloud.endpoint
    assert storage.Path("gs://bucket/a", {"anonymous": True}).read_bytes() == b"a"


def test_googles_login_is_found_and_never_replaces_the_instance_role(tmp_path, monkeypatch):
    logins = [
        tmp_path / it / "application_default_credentials.json" for it in (".config/gcloud", "b")
    ]
    for login in logins:
        login.parent.mkdir(parents=True)
        login.write_text("{}")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path / "b"))
    assert storage.portable_options()["gs"]["google_application_credentials"] == str(logins[1])
    with pytest.raises(trainio.UsageError, match="would be used in its place"):
        storage.Path("gs://bucket/a", {"instance_role": True}).portable()


def row(text):
    return json.dumps({"text": text}).encode() + b"\n"


@pytest.fixture(params=["s3", "gs", "az"])
def folder(request, cloud):
    options = {
        "s3": {"key": "alice", "secret": "alices-secret"},
        "gs": {"bearer_token": "a-token"},
        "az": {"account_name": "acme", "sas_token": "sig=1"},
    }
    return storage.Path(f"{request.param}://bucket/data", options | {"endpoint": cloud.endpoint})


def num_documents(source, tmp_path):
    trainio.tokenize(source, tmp_path / "out", tokenizer=EXAMPLE_TOKENIZER, overwrite=True)
    return trainio.TokenFile(tmp_path / "out_text_document").num_documents


def test_odd_keys_hide_nothing_and_are_read(cloud, folder, tmp_path):
    names = ["a.jsonl", "/b.jsonl", "c\r\x01.jsonl", "d//e.jsonl", "R&D\t/f.jsonl"]
    cloud.objects = {f"data/{name}": row(name) for name in names} | {
        "/top": b"",
        "data/Icon\r": b"i",
    }
    assert folder.is_dir() and len([*folder.parent.iterdir()]) == 2
    assert len([*folder.iterdir()]) == 6
    assert num_documents(folder, tmp_path) == len(names)
    assert num_documents(folder / "*.jsonl", tmp_path) == 2
    if str(folder).startswith("az:"):
        with pytest.raises(trainio.StorageError, match="rename the object"):
            folder.remove()
    else:
        folder.remove()
        assert [*cloud.objects] == ["/top"]


def test_a_key_with_dots_is_hidden_and_never_stands_for_another(cloud, folder, tmp_path):
    cloud.objects = {key: row(key) for key in ("data/a.jsonl", "data/../b.jsonl", "b.jsonl")}
    assert num_documents(folder, tmp_path) == 1
    [odd] = next(folder.iterdir()).iterdir()
    if str(folder).startswith("gs:"):
        # Its client escapes each slash, so nothing resolves the dots.
        assert odd.read_bytes() == row("data/../b.jsonl")
    else:
        for job in (odd.read_bytes, odd.remove):
            with pytest.raises(trainio.StorageError, match="rename the object"):
                job()
    assert "b.jsonl" in cloud.objects


def test_a_key_with_a_single_dot_is_read_or_refused(cloud, folder, tmp_path):
    cloud.objects = {key: row(key) for key in ("data/a.jsonl", "data/./b.jsonl")}
    if str(folder).startswith("gs:"):
        assert num_documents(folder, tmp_path) == 2
    else:
        with pytest.raises(trainio.StorageError, match="rename the object"):
            num_documents(folder, tmp_path)


def test_a_glob_may_end_in_a_whole_name(cloud, folder, tmp_path):
    cloud.objects = {f"data/{key}": row(key) for key in ("1/a.jsonl", "1/a.json", "2/a.jsonl")}
    assert num_documents(folder / "*/a.jsonl", tmp_path) == 2


def test_a_real_server_accepts_the_signature_for_an_odd_key(bucket, root):
    bucket.put("data/Icon\r", b"icon")
    bucket.put("data/a", b"a")
    assert [it.read_bytes() for it in (root / "data").iterdir()] == [b"icon", b"a"]
    (root / "data").remove()
    assert bucket.keys() == []


def test_all_parts_but_the_last_have_the_given_size(bucket, proxy):
    content = bytes(11 << 20)
    (proxy.root(part_size=5 << 20) / "a").write_bytes(content)
    assert sum("partNumber" in it.path for it in proxy.requests) == 3
    sizes = [
        len(bucket.server.request("GET", f"/{bucket.name}/a", {"partNumber": it})) for it in "123"
    ]
    assert sizes == [5 << 20, 5 << 20, 1 << 20]
