import itertools

import pytest

import trainio
from support import EXAMPLE_TOKENIZER


@pytest.fixture
def tokenize(tmp_path):
    """Tokenizes paths, or bytes saved under `name`, into a new folder. Returns the report."""
    numbers = itertools.count()

    def run(source, name="input.jsonl", **options):
        if isinstance(source, bytes):
            (tmp_path / name).write_bytes(source)
            source = tmp_path / name
        output = tmp_path / f"out{next(numbers)}" / "corpus"
        try:
            return trainio.tokenize(source, output, **{"tokenizer": EXAMPLE_TOKENIZER} | options)
        except trainio.TrainioError:
            assert list(output.parent.glob("*")) == [], "a failed job left files"
            raise

    return run
