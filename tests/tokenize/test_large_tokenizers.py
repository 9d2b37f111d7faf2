"""The benchmarks' five large tokenizers on their five kinds of text, against tokenizers 0.23."""

import json
import subprocess
import sys

import pytest

from support import ROOT, missing_oracle, oracle

pytestmark = pytest.mark.full("tokenize")

TOKENIZERS = ["llama3", "qwen3", "qwen35", "deepseek", "tekken"]
CORPORA = ["english", "code", "european", "cyrillic", "cjk"]
# The corpora are shuffled, so the start of each is a fair sample.
SAMPLE_BYTES = 1_000_000


@pytest.fixture(scope="module")
def inputs():
    """The folder that `scripts/benchmark` uses too, so that each input is made once."""
    folder = ROOT / "target" / "inputs"
    for script in ["make_inputs.py", "make_tokenizers.py"]:
        command = [sys.executable, ROOT / "benchmarks" / script, folder]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            missing_oracle(f"{script} failed: {done.stderr[-2000:]}")
    return folder


@pytest.mark.parametrize("name", TOKENIZERS)
def test_same_ids(inputs, name, tokenize, tmp_path):
    lines = []
    for corpus in CORPORA:
        with (inputs / f"{corpus}.jsonl").open("rb") as file:
            lines += file.readlines(SAMPLE_BYTES)
    tokenize(b"".join(lines), tokenizer=inputs / name)
    [written] = tmp_path.glob("*/*.bin")
    ours, at = memoryview(written.read_bytes()).cast("I"), 0
    theirs = oracle("tokenizers").Tokenizer.from_file(str(inputs / name / "tokenizer.json"))
    documents = [json.loads(line)["text"] for line in lines]
    for text, expected in zip(documents, theirs.encode_batch_fast(documents), strict=True):
        assert ours[at : at + len(expected)].tolist() == expected.ids, ascii(text[:300])
        at += len(expected)
    assert at == len(ours)
