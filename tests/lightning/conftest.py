import logging

import pytest

from support import oracle
from support.corpora import prose, write_corpus, write_tokenizer
from support.runs import numbered_corpus


@pytest.fixture(scope="session")
def web(tmp_path_factory):
    return numbered_corpus(tmp_path_factory.mktemp("web"))


@pytest.fixture(scope="session")
def sentences(tmp_path_factory):
    """Two corpora for BERT and T5, and their tokenizer."""
    folder = tmp_path_factory.mktemp("sentences")
    first, second = (
        write_corpus(folder / f"{seed}_text", prose(120, seed=seed)) for seed in (0, 1)
    )
    return first, second, write_tokenizer(folder / "tokenizer")


@pytest.fixture(autouse=True)
def quiet_lightning():
    oracle("lightning.pytorch")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
