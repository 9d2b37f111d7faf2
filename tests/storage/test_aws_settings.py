"""AWS's profiles and variables mean what they mean to botocore.

It runs the same cases against the same server. Only where both `AWS_PROFILE` and
`AWS_DEFAULT_PROFILE` are set does trainio differ: it takes the first, as the AWS CLI does.
"""

import hashlib
import json
import multiprocessing
import os
import time
from textwrap import dedent

import pytest

import trainio
from support import oracle
from support.cloud import moment
from trainio import storage

ROLE = "arn:aws:iam::123456789012:role"
ALICE = "aws_access_key_id = alice\naws_secret_access_key = alices-secret\n"
BOB = {"AWS_ACCESS_KEY_ID": "bob", "AWS_SECRET_ACCESS_KEY": "bobs-secret"}
CONTAINER = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "SERVER/container"}
WEB = {"AWS_WEB_IDENTITY_TOKEN_FILE": "HOME/token", "AWS_ROLE_ARN": f"{ROLE}/pod"}
SSO = "sso_account_id = 123456789012\nsso_role_name = reader\n"
PORTAL = "sso_region = eu-west-1\nsso_start_url = https://portal.test/start\n"
PROFILES = f"""
[profile alice]\n{ALICE}
[profile admin]\nrole_arn = {ROLE}/admin\nsource_profile = alice
[profile chain]\nrole_arn = {ROLE}/owner\nsource_profile = admin
[profile own]\nrole_arn = {ROLE}/own\nsource_profile = own\n{ALICE}
[profile of-variables]\nrole_arn = {ROLE}/admin\ncredential_source = Environment
[profile of-container]\nrole_arn = {ROLE}/admin\ncredential_source = EcsContainer
[profile of-instance]\nrole_arn = {ROLE}/admin\ncredential_source = Ec2InstanceMetadata
[profile web]\nrole_arn = {ROLE}/web\nweb_identity_token_file = HOME/token
[profile process]\ncredential_process = cat "HOME/printed keys"
[profile of-process]\nrole_arn = {ROLE}/admin\nsource_profile = process
[profile in-both]\ncredential_process = false
[profile sso]\nsso_session = company\n{SSO}
[profile sso-repeated]\nsso_session = company\n{SSO}{PORTAL}
[profile sso-legacy]\n{SSO}{PORTAL}
[profile of-sso]\nrole_arn = {ROLE}/admin\nsource_profile = sso
[sso-session company]\n{PORTAL}
[profile indented]
    # A comment
    aws_access_key_id = carol
    aws_secret_access_key = carols-secret
"""


@pytest.fixture
def set_up(cloud, tmp_path, monkeypatch):
    """Writes the config file and sets variables. HOME and SERVER in them are filled in."""

    def filled(text):
        return text.replace("HOME", str(tmp_path)).replace("SERVER", cloud.endpoint)

    def set_up(config=PROFILES, **variables):
        (tmp_path / ".aws/config").write_text(filled(dedent(config)))
        for name, value in variables.items():
            monkeypatch.setenv(name, filled(value))

    (tmp_path / ".aws/sso/cache").mkdir(parents=True)
    (tmp_path / ".aws/credentials").write_text(f"[in-both]\n{ALICE}")
    (tmp_path / "token").write_text("a-jwt")
    printed = {"Version": 1, "AccessKeyId": "printed", "SecretAccessKey": "printed-secret"}
    (tmp_path / "printed keys").write_text(json.dumps(printed))
    for session in ("company", "https://portal.test/start"):
        log_in(tmp_path, session)
    set_up(AWS_DEFAULT_REGION="eu-west-1")
    set_up(AWS_ENDPOINT_URL="SERVER", AWS_EC2_METADATA_SERVICE_ENDPOINT="SERVER")
    return set_up


def log_in(home, session, **changes):
    token = {"accessToken": "login", "expiresAt": moment(3600)} | changes
    name = hashlib.sha1(session.encode()).hexdigest()
    (home / f".aws/sso/cache/{name}.json").write_text(json.dumps(token))


def read_with_trainio(profile=None, proxy=None):
    return storage.Path("s3://bucket/a", {"profile": profile, "proxy_url": proxy}).read_bytes()


def read_with_botocore(profile=None, proxy=None):
    from botocore.config import Config
    from botocore.credentials import SSOProvider
    from botocore.session import Session
    from botocore.tokens import SSOTokenProvider

    # It looks up the home folder only once, on import.
    for provider in (SSOProvider, SSOTokenProvider):
        provider._SSO_TOKEN_CACHE_DIR = f"{os.environ['HOME']}/.aws/sso/cache"
    config = Config(proxies={"http": proxy}) if proxy else None
    client = Session(profile=profile).create_client("s3", config=config)
    return client.get_object(Bucket="bucket", Key="a")["Body"].read()


@pytest.fixture(params=[read_with_trainio, read_with_botocore])
def read(request):
    if request.param is read_with_botocore:
        oracle("botocore")
    return request.param


@pytest.mark.parametrize(
    ("profile", "variables", "signer"),
    [
        ("alice", BOB, "alice"),
        ("indented", {}, "carol"),
        ("admin", {}, "admin+by+alice"),
        ("chain", {}, "owner+by+admin+by+alice"),
        ("own", {}, "own+by+alice"),
        ("of-variables", BOB, "admin+by+bob"),
        ("of-container", CONTAINER, "admin+by+container+by+nobody"),
        ("of-instance", {}, "admin+by+instance"),
        ("web", {}, "web+by+a-jwt"),
        ("process", {}, "printed"),
        ("of-process", {}, "admin+by+printed"),
        ("in-both", {}, "alice"),
        ("sso", {}, "reader+by+login"),
        ("sso-repeated", {}, "reader+by+login"),
        ("sso-legacy", {}, "reader+by+login"),
        ("of-sso", {}, "admin+by+reader+by+login"),
        (None, {"AWS_DEFAULT_PROFILE": "admin"}, "admin+by+alice"),
        (None, {"AWS_PROFILE": "admin"} | BOB, "bob"),
        (None, {"AWS_PROFILE": "admin"} | WEB, "admin+by+alice"),
        (None, {"AWS_PROFILE": "admin", "TRAINIO_INSTANCE_ROLE": "1"}, "admin+by+alice"),
        (None, {"AWS_PROFILE": "alice"} | WEB, "pod+by+a-jwt"),
        (None, {"AWS_PROFILE": "alice"} | CONTAINER, "alice"),
        (None, {"AWS_ROLE_ARN": f"{ROLE}/pod"} | BOB, "bob"),
        (None, CONTAINER, "container+by+nobody"),
        (None, CONTAINER | {"AWS_CONTAINER_AUTHORIZATION_TOKEN": "word"}, "container+by+word"),
        (
            None,
            CONTAINER
            | {"AWS_CONTAINER_AUTHORIZATION_TOKEN": "word"}
            | {"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "HOME/token"},
            "container+by+a-jwt",
        ),
    ],
)
def test_who_signs(cloud, set_up, read, profile, variables, signer):
    set_up(**variables)
    assert read(profile) == b"a"
    assert [it.signer for it in cloud.asked("store")] == [signer]
    assert bool(cloud.asked("instance")) == (profile == "of-instance")


def test_a_role_is_assumed_with_all_its_settings(cloud, set_up, read):
    role = f"role_arn = {ROLE}/admin\nsource_profile = alice\n"
    set_up(
        f"{PROFILES}[default]\n{role}external_id=id\nrole_session_name=me\nduration_seconds=7200"
    )
    read()
    expected = {"ExternalId": "id", "RoleSessionName": "me", "DurationSeconds": "7200"}
    assert expected.items() <= cloud.asked("sts")[0].fields.items()


def test_an_sso_login_is_renewed(cloud, set_up, read, tmp_path):
    client = {"clientId": "id", "clientSecret": "secret", "registrationExpiresAt": moment(9999)}
    log_in(tmp_path, "company", expiresAt=moment(-60), refreshToken="again", **client)
    read("sso")
    assert cloud.asked("store")[0].signer == "reader+by+renewed"


SERVICES = """
endpoint_url = http://all.test
services = ours
[services ours]
s3 =
  endpoint_url = http://s3.test
"""
VIRTUAL = "s3 =\n  max_queue_size = 5\n  addressing_style = virtual\n"


@pytest.mark.parametrize(
    ("config", "variables", "url"),
    [
        ("endpoint_url = http://all.test", {}, "all.test/bucket/a"),
        (SERVICES, {}, "s3.test/bucket/a"),
        (SERVICES.replace("s3 =", "sts ="), {}, "all.test/bucket/a"),
        (SERVICES, BOB, "s3.test/bucket/a"),
        (SERVICES, {"AWS_ENDPOINT_URL": "http://set.test"}, "set.test/bucket/a"),
        (SERVICES, {"AWS_ENDPOINT_URL_S3": "http://set.test"}, "set.test/bucket/a"),
        (VIRTUAL + SERVICES, {}, "bucket.s3.test/a"),
        (VIRTUAL.replace("virtual", "path") + SERVICES, {}, "s3.test/bucket/a"),
        (VIRTUAL + "endpoint_url = http://127.0.0.1:PORT", {}, "127.0.0.1:PORT/bucket/a"),
    ],
)
def test_which_server_is_asked(cloud, set_up, read, monkeypatch, config, variables, url):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    set_up(f"[default]\n{ALICE}{config}".replace("PORT", str(cloud.server_port)), **variables)
    assert read(proxy=cloud.endpoint) == b"a"
    assert [it.host + it.path for it in cloud.seen] == [url.replace("PORT", str(cloud.server_port))]


def test_the_endpoint_of_the_clis_plugin_is_kept(cloud, set_up, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    plugin = "[plugins]\nendpoint = awscli_plugin_endpoint\n"
    set_up(f"{plugin}[default]\n{ALICE}s3 =\n  endpoint_url = SERVER\n")
    assert storage.portable_options()["s3"]["aws_endpoint"] == cloud.endpoint


def test_each_service_has_its_own_endpoint(cloud, set_up, read, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    set_up(
        f"{PROFILES}[default]\nrole_arn = {ROLE}/admin\nsource_profile = default\n{ALICE}"
        "services = ours\n[services ours]\n"
        "s3 =\n  endpoint_url = SERVER/s3\nsts =\n  endpoint_url = SERVER/sts\n"
    )
    read()
    assert [it.path.rstrip("/") for it in cloud.seen] == ["/sts", "/s3/bucket/a"]


def test_configured_endpoints_can_be_switched_off(set_up):
    set_up(f"[default]\nignore_configured_endpoint_urls = true\n{ALICE}{SERVICES}")
    assert "aws_endpoint" not in storage.portable_options()["s3"]
    given = storage.portable_options({"endpoint": "http://given.test"})["s3"]
    assert (given["aws_endpoint"], given["aws_access_key_id"]) == ("http://given.test", "alice")


def test_a_worker_gets_the_server_and_profile_when_no_keys_can_be_fetched(cloud, set_up):
    set_up("[profile locked]\ncredential_process = false", AWS_PROFILE="locked")
    sent = storage.portable_options()["s3"]
    assert (sent["aws_endpoint"], sent["profile"]) == (cloud.endpoint, "locked")


def test_the_option_for_a_role_is_honoured(cloud, set_up):
    set_up(**BOB)
    for options in ({}, {"profile": "admin"}, {"key": "eve", "secret": "eves-secret"}):
        storage.Path("s3://bucket/a", options | {"role_arn": f"{ROLE}/x"}).read_bytes()
    signers = [it.signer for it in cloud.asked("store")]
    assert signers == ["x+by+bob", "x+by+admin+by+alice", "x+by+eve"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (f"role_arn = {ROLE}/a\nsource_profile = gone", "profile `gone` does not exist"),
        (f"role_arn = {ROLE}/a\nsource_profile = default", "its own `source_profile`"),
        (f"role_arn = {ROLE}/a\n{ALICE}", "needs one of `source_profile`"),
        (f"role_arn = {ROLE}/a\nsource_profile = alice\nmfa_serial = 1", "`mfa_serial`"),
        (f"role_arn = {ROLE}/a\ncredential_source = Environment", "AWS_ACCESS_KEY_ID is not set"),
        (f"role_arn = {ROLE}/a\ncredential_source = Ec2InstanceMetadata", "DISABLED is set"),
        ("login_session = me", "`login_session`"),
        ("aws_access_key_id = alice", "no `aws_secret_access_key`"),
        (f"{ALICE}services = gone", r"`\[services gone\]`, which does not exist"),
        (f"{ALICE}s3 =\n  addressing_style = other", "`addressing_style` must be"),
        (f"{ALICE}no equals sign", "config` has a mistake on line"),
        (f"{SSO}sso_session = gone", r"`\[sso-session gone\]`"),
        ("sso_session = company", "needs `sso_account_id`"),
        (SSO + PORTAL.replace("start\n", "other\n"), "(?s)getting credentials.*aws sso login"),
        ("credential_process = echo locked >&2; exit 3", "exit status: 3: locked"),
        ("credential_process = echo printed-secret", "did not print JSON"),
    ],
)
def test_a_profile_that_cannot_be_used_is_refused(cloud, set_up, config, cause):
    """No other identity is used in its place, though the container's is at hand."""
    set_up(f"{PROFILES}[default]\n{config}", **CONTAINER, AWS_EC2_METADATA_DISABLED="true")
    with pytest.raises(trainio.TrainioError, match=cause) as failure:
        read_with_trainio()
    assert "-secret" not in str(failure.value)
    assert cloud.seen == []


def test_a_config_file_that_cannot_be_read_is_not_taken_for_none(set_up, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    set_up(AWS_CONFIG_FILE="HOME/.aws")
    with pytest.raises(trainio.TrainioError, match=f"cannot read `{tmp_path}/.aws`"):
        read_with_trainio()


@pytest.mark.parametrize(
    ("url", "options", "variables"),
    [
        ("s3://bucket/a", {"profile": "admin"}, {}),
        ("s3://bucket/a", {"profile": "sso"}, {}),
        ("s3://bucket/a", {}, CONTAINER),
        ("s3://bucket/a", {}, WEB),
        ("s3://bucket/a", {"instance_role": True}, {}),
        (
            "az://bucket/a",
            {"instance_role": True},
            {"AZURE_ENDPOINT": "SERVER/acme", "AZURE_MSI_ENDPOINT": "SERVER/token"},
        ),
        ("gs://bucket/a", {"instance_role": True}, {"GOOGLE_BASE_URL": "SERVER"}),
    ],
)
def test_a_404_from_a_credentials_service_is_no_missing_object(
    cloud, set_up, monkeypatch, url, options, variables
):
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, cloud.endpoint.removeprefix("http://"))
    set_up(**variables)
    cloud.failures = [404] * 99
    path = storage.Path(url, options)
    for job in (
        path.exists,
        path.read_bytes,
        path.remove,
        lambda: trainio.checkpoint.Run(path).steps,
    ):
        with pytest.raises(trainio.StorageError, match=r"credentials failed.* 404") as failure:
            job()
        assert not isinstance(failure.value, FileNotFoundError)
    assert not [it for it in cloud.seen if "/bucket" in it.path]


def test_a_busy_credentials_service_is_asked_again(cloud, set_up):
    cloud.failures = [503, 429]
    assert read_with_trainio("admin") == b"a"


def test_keys_are_kept_then_renewed_and_outlast_a_failed_renewal(cloud, set_up):
    path = storage.Path("s3://bucket/a", {"profile": "admin"})

    def read_until(is_done):
        deadline = time.monotonic() + 30
        while not is_done():
            assert path.read_bytes() == b"a" and time.monotonic() < deadline
            time.sleep(0.05)

    cloud.lifetime = 4
    storage.read_files([path] * 50)
    assert len(cloud.asked("sts")) == 1
    cloud.lifetime, cloud.failures = 3600, [403]
    read_until(lambda: not cloud.failures)
    read_until(lambda: len(cloud.asked("sts")) == 3)


def test_a_slow_credential_process_runs_once(set_up, tmp_path):
    set_up('[default]\ncredential_process = echo >> HOME/runs; sleep 1; cat "HOME/printed keys"')
    options = {"timeout": 0.5}
    assert storage.read_files(["s3://bucket/a"] * 4, options=options) == [b"a"] * 4
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.parametrize("profile", ["of-process", "sso"])
def test_a_forked_worker_gets_keys_of_its_own(cloud, set_up, profile):
    read_with_trainio(profile)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(read_with_trainio, [profile] * 4).get(60) == [b"a"] * 4


@pytest.mark.parametrize("workers_role", [None, "other", "admin"])
def test_lent_keys_are_renewed_only_as_the_same_identity(cloud, set_up, workers_role):
    cloud.lifetime = 2
    path = storage.Path("s3://bucket/a", {"profile": "admin"}).portable()
    set_up(PROFILES.replace("role/admin", f"role/{workers_role}") if workers_role else "", **BOB)
    assert path.read_bytes() == b"a"
    time.sleep(2)
    if workers_role == "admin":
        assert path.read_bytes() == b"a"
    else:
        with pytest.raises(trainio.StorageError, match="sent to this process have expired"):
            path.read_bytes()
    assert {it.signer for it in cloud.asked("store")} == {"admin+by+alice"}
    assert "lent-" not in os.fspath(path)


def test_a_workers_settings_do_not_redirect_a_portable_path(cloud, set_up):
    set_up(**BOB)
    path = storage.Path("s3://bucket/a").portable()
    set_up(f"[default]\n{VIRTUAL}", AWS_PROFILE="gone", AWS_ENDPOINT_URL="SERVER/other")
    assert (path.parent / "a").read_bytes() == b"a"
    assert [it.path for it in cloud.seen] == ["/bucket/a"]
