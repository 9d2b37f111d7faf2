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
