import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
