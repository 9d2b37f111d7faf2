import os

import pytest

from support.cloud import Cloud
from support.s3 import FaultProxy, bucket, minio  # noqa: F401
from support.web import WebServer
from trainio import storage

SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "STORAGE_", "TRAINIO_STORAGE", "TRAINIO_INST")


@pytest.fixture(autouse=True)
def no_ambient_credentials(monkeypatch, tmp_path):
    for name in [*os.environ]:
        if name.startswith(SETTINGS):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def root(bucket):  # noqa: F811
    """The bucket as a path with explicit options."""
    return storage.Path(bucket.url, bucket.options)


@pytest.fixture
def proxy(bucket):  # noqa: F811
    """A proxy before the bucket. `root(**options)` and `env` reach the bucket through it."""
    with FaultProxy(bucket.server) as proxy:
        through = bucket.options | {"endpoint": proxy.endpoint}
        proxy.root = lambda **options: storage.Path(bucket.url, through | options)
        proxy.env = os.environ | bucket.env | {"AWS_ENDPOINT_URL": proxy.endpoint}
        yield proxy


@pytest.fixture
def cloud():
    with Cloud() as server:
        yield server


@pytest.fixture
def web():
    with WebServer() as server:
        yield server
