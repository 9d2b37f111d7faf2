"""Fixtures that run a job on rows given in the test."""

import itertools

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, write_jsonl
from support.packs import read_samples


@pytest.fixture
def pack(tmp_path):
    """Packs rows with the example tokenizer, and returns the report and the samples written."""

    def run(rows, output="out.parquet", **options):
        options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 1024, "overwrite": True} | options
        source = write_jsonl(tmp_path / "rows.jsonl", rows)
        report = trainio.pack([source], tmp_path / output, **options)
        return report, read_samples(tmp_path / output)

    return run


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
