"""`pack` and `tokenize` behind one face, for tests that run them in several places."""

import contextlib
import fcntl
import json
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, texts, write_jsonl

NUM_HELD_JOB_SHARDS = 12


@dataclass(frozen=True)
class Job:
    command: str
    output_name: str
    options: dict
    lock_suffix: str

    def run(self, source, folder, **options):
        output = folder / self.output_name
        options = {"tokenizer": EXAMPLE_TOKENIZER} | self.options | options
        return getattr(trainio, self.command)(source, output, **options)

    def arguments(self, source, folder):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]
        output = f"{folder}/{self.output_name}"
        return [self.command, str(source), "-o", output, f"--tokenizer={EXAMPLE_TOKENIZER}", *flags]

    def shards(self, folder):
        return folder / f".{self.output_name}.shards"

    def num_finished_shards(self, folder):
        last_published = "[0-9]*.idx" if self.command == "tokenize" else "[0-9]*.tokens"
        return len(list(self.shards(folder).glob(last_published)))

    @contextlib.contextmanager
    def holding(self, source, folder, indexes):
        """Divides the job as an earlier run would have, and makes the shards at `indexes` wait."""
        shards = self.shards(folder)
        shards.mkdir(parents=True, exist_ok=True)
        division = {"num_shards": NUM_HELD_JOB_SHARDS, "num_input_bytes": source.stat().st_size}
        header = {"format": "trainio.shards", "version": 1}
        (shards / "division.json").write_text(json.dumps(header | division))
        with contextlib.ExitStack() as locks:
            for index in indexes:
                name = f".{index}-of-{NUM_HELD_JOB_SHARDS}{self.lock_suffix}.partial"
                fcntl.flock(locks.enter_context((shards / name).open("w")), fcntl.LOCK_EX)
            yield


TOKENIZE = Job("tokenize", "out", {"on_bad_row": "skip"}, "_text_document.bin")
PACK = Job(
    "pack", "out.npy", {"on_bad_row": "skip", "pack_size": 256, "overflow": "split"}, ".tokens"
)
JOBS = [TOKENIZE, PACK]
# For what the two share, such as the handling of Ctrl-C.
PACK_ONLY_IN_FULL = pytest.mark.parametrize(
    "job",
    [TOKENIZE, pytest.param(PACK, marks=pytest.mark.full("backend"))],
    ids=["tokenize", "pack"],
)


def write_rows(path, num_chars):
    """Real text in short rows, with a bad row now and then in the second half."""
    text = "".join(texts.real(num_chars))
    rows = [{"text": text[start : start + 700]} for start in range(0, len(text), 700)]
    for index in range(len(rows) // 2, len(rows), len(rows) // 16):
        rows[index] = {"other": index}
    return write_jsonl(path, rows)


def content(folder):
    """All that is in a folder, hidden or not."""
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def totals(report):
    """A report's numbers, less the one that tells how much an earlier run had done."""
    numbers = {key: value for key, value in report.items() if isinstance(value, int | float)}
    return numbers | {"num_resumed_rows": None}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
    return found
