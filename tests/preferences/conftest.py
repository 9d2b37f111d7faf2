import pytest

import trainio
from support import EXAMPLE_TOKENIZER, write_jsonl
from support.sides import read_labelled, read_pairs


@pytest.fixture
def run(tmp_path):
    """Packs rows for a task with the example tokenizer, and returns the report."""

    def pack(task, rows, output="out.parquet", **options):
        options = {"tokenizer": EXAMPLE_TOKENIZER, "overwrite": True} | options
        if task != "prompts" and "unpacked" not in options:
            options.setdefault("pack_size", 2048)
        source = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return trainio.pack(source, tmp_path / output, task=task, **options)

    return pack


@pytest.fixture
def pairs(run):
    """The report, and the marked text of each pair's sides."""

    def pack(rows, **options):
        report = run("preference", rows, **options)
        return report, read_pairs(report.output)

    return pack


@pytest.fixture
def labelled(run):
    """The report, and the marked text and the label of each sample."""

    def pack(rows, **options):
        report = run("feedback", rows, **options)
        return report, read_labelled(report.output)

    return pack
