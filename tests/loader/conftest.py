import pytest

from support.runs import numbered_corpus, write_packs


@pytest.fixture(scope="session")
def web(tmp_path_factory):
    return numbered_corpus(tmp_path_factory.mktemp("web"))


@pytest.fixture(scope="session")
def books(tmp_path_factory):
    return numbered_corpus(tmp_path_factory.mktemp("books"), "books", first_id=100_000)


@pytest.fixture(scope="session")
def packs(tmp_path_factory):
    return write_packs(tmp_path_factory.mktemp("packs") / "train.parquet", 22)
