import gc

import pytest

import trainio
from support.trainers import pack, random_samples


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Accelerate collects garbage before each run, which takes far longer than a tiny run."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


@pytest.fixture
def in_rows(monkeypatch):
    """Tiny micro batches are divided into rows, as those of a real size are."""
    monkeypatch.setattr("trainio.transformers._rows._MAX_JOINED", 0)


@pytest.fixture(params=["Trainer", "SFTTrainer"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def samples():
    return random_samples(30)


@pytest.fixture(scope="session")
def packs_file(samples, tmp_path_factory):
    return pack(samples, tmp_path_factory.mktemp("packs") / "train.parquet")


@pytest.fixture
def packs(packs_file):
    """Eleven packs, so that no batch size divides them."""
    dataset = trainio.PackedDataset(packs_file)
    assert len(dataset) == 11
    return dataset
