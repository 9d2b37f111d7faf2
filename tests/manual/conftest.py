import shutil
from contextlib import contextmanager

import pytest
from manual import inputs, reader, special, yours

from support import oracle
from support.hub import Hub
from support.s3 import bucket as bucket
from support.s3 import minio as minio
from trainio.connectors import _registry


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    return reader.make_tools(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    inputs.write_raw(folder := tmp_path_factory.mktemp("raw"))
    return folder


@contextmanager
def serving_small_models(raw, home):
    # The Hub's own client reads its address once, and other tests need the real one.
    oracle("huggingface_hub.constants")
    with pytest.MonkeyPatch.context() as patch, Hub(patch, home) as hub:
        for name, files in inputs.small_hub_models(raw).items():
            hub.add(name, files)
        yield


@pytest.fixture(scope="session")
def prepared_with_small_models(raw, tmp_path_factory):
    with serving_small_models(raw, tmp_path_factory.mktemp("hub")):
        inputs.write_prepared(folder := tmp_path_factory.mktemp("prepared"), raw)
    return folder


@pytest.fixture
def small_hub(raw, prepared_with_small_models, tmp_path):
    """A Hub on loopback with small models under the real names. Gives data prepared with those."""
    with serving_small_models(raw, tmp_path):
        yield prepared_with_small_models


@pytest.fixture(scope="session")
def real_hub(raw, tmp_path_factory):
    """Data that was prepared with the real tokenizers."""
    inputs.write_prepared(folder := tmp_path_factory.mktemp("prepared"), raw)
    return folder


@pytest.fixture
def follow(raw, tools, tmp_path, monkeypatch):
    """Runs blocks of one page in a folder of their own, with an empty cache."""
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_registry, "_IMPORTERS", {})
    monkeypatch.setattr(_registry, "_EXPORTERS", {})

    def follow(blocks, prepared, **names):
        page, folder = blocks[0].page, shutil.copytree(raw, tmp_path / "work")
        if page not in special.START_FROM_RAW:
            shutil.copytree(prepared, folder, dirs_exist_ok=True)
        monkeypatch.chdir(folder)
        session = reader.Reader(tools, yours.NAMES.get(page, dict)() | names)
        for block in blocks:
            session.follow(block)
        return session.names

    return follow
