"""Runs trainio in a process that the system stops at a cap on memory or on CPU time."""

import json
import os
import resource
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import COMMAND, EXAMPLE_TOKENIZER

TRIED = set()
TOKENIZE = [
    "tokenize",
    "--tokenizer",
    EXAMPLE_TOKENIZER,
    "--workers",
    1,
    "--overwrite",
    "-o",
    "out",
]


def tries(*rows):
    """Names the rows of `docs/limits.md` that a test tries, by their first cells."""
    TRIED.update(rows)
    return lambda test: test


@dataclass(frozen=True)
class Cap:
    megabytes: int = 400
    cpu_seconds: int = 10

    def run(self, arguments):
        """Arguments of the command, or Python code."""

        def limit():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (self.cpu_seconds,) * 2)
            resource.setrlimit(resource.RLIMIT_DATA, (self.megabytes << 20,) * 2)
            # Each thread's stack counts, so the cap would otherwise depend on the machine.
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

        if sys.platform != "linux":
            pytest.skip("only Linux enforces a cap on memory")
        command = [*COMMAND, *map(str, arguments)]
        if isinstance(arguments, str):
            command = [sys.executable, "-c", f"import trainio; {arguments}"]
        # The allocator would reserve a gigabyte ahead of its use.
        variables = os.environ | {"MIMALLOC_ARENA_RESERVE": "32MiB", "OMP_NUM_THREADS": "1"}
        return subprocess.run(
            command, preexec_fn=limit, env=variables, capture_output=True, text=True
        )

    def accepts(self, arguments):
        done = self.run(arguments)
        assert done.returncode == 0, (done.returncode, done.stderr[-2000:])
        return done.stdout

    def refuses(self, arguments, cause):
        done = self.run(arguments)
        assert done.returncode in (1, 2), (done.returncode, done.stderr[-2000:])
        assert cause in done.stderr and "panicked" not in done.stderr, done.stderr[-2000:]

    def report(self, arguments):
        return json.loads(self.accepts([*arguments, "--json"]))


accepts, refuses, report = Cap().accepts, Cap().refuses, Cap().report


def put(name, content, *, size=None):
    """With `size`, zeros that take no room follow the content."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    if size is not None:
        os.truncate(path, size)
    return name
