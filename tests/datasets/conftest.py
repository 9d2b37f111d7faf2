import pytest

from support import corpora


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return corpora.write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Three sources for GPT."""
    folder = tmp_path_factory.mktemp("texts")
    return [
        corpora.write_corpus(folder / f"text{seed}", corpora.texts(count, seed=seed))
        for seed, count in enumerate([700, 300, 150])
    ]


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """Three sources for BERT and T5. The last has separators and pad ids in its text."""
    folder = tmp_path_factory.mktemp("prose")
    return [
        corpora.write_corpus(
            folder / f"prose{seed}", corpora.prose(count, seed=seed, has_separators=seed == 2)
        )
        for seed, count in enumerate([200, 100, 60])
    ]
