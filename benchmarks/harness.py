"""What the benchmarks share: timing a fresh process, and printing a table."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TRAINIO = ROOT / "target" / "release" / "trainio"
NUM_CORES = 2
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Run:
    """One finished process."""

    seconds: float
    peak_mb: float
    stdout: str

    @property
    def report(self) -> Any:
        """The JSON value on the last line of standard output."""
        return json.loads(self.stdout.strip().splitlines()[-1])


def run(
    command: Sequence[object],
    *,
    num_cores: int = NUM_CORES,
    env: Mapping[str, str] | None = None,
) -> Run:
    """Time a fresh process, held to `num_cores` cores, with the Hub's cache and no network.

    Peak memory is that of the largest single process. A child inherits its parent's peak, so
    callers import nothing large themselves.
    """
    cores = sorted(os.sched_getaffinity(0))[:num_cores]
    variables = {**os.environ, **OFFLINE, **(env or {})}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(
            [str(part) for part in command],
            stdout=stdout,
            stderr=stderr,
            env=variables,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode != 0:
            sys.exit(f"{command} failed:\n{stderr.read()[-4000:]}")
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, stdout.read())


def in_child(
    function: Callable[..., object], *arguments: object, num_cores: int = NUM_CORES
) -> Run:
    """Call a function of the running script in a fresh process. Its result is the run's report."""
    call = json.dumps([function.__name__, *arguments])
    return run([sys.executable, sys.argv[0], "--call", call], num_cores=num_cores)


def start(main: Callable[[], None]) -> None:
    """Run `main`, unless this process is there to serve `in_child`."""
    if sys.argv[1:2] == ["--call"]:
        name, *arguments = json.loads(sys.argv[2])
        print(json.dumps(getattr(sys.modules["__main__"], name)(*arguments)))
    else:
        main()


def download_tokenizers(*names: str) -> None:
    """Fill the Hub's cache, since timed processes are offline."""
    script = (
        "import sys, huggingface_hub as hub; [hub.snapshot_download(name, ignore_patterns='*/*',"
        " allow_patterns=['*.json', '*.txt', '*.model', '*.jinja']) for name in sys.argv[1:]]"
    )
    on_hub = [name for name in names if not Path(name).exists()]
    subprocess.run([sys.executable, "-c", script, *on_hub], check=True, capture_output=True)


def median_run(
    once: Callable[[], Run], repeats: int, key: Callable[[Run], float] = lambda run: run.seconds
) -> Run:
    """The run with the median time."""
    runs = [once() for _ in range(repeats)]
    middle = statistics.median_high(map(key, runs))
    return next(run for run in runs if key(run) == middle)


def memory_mb(field: str) -> float:
    """A field of this process's status, such as `VmRSS`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def forget_peak_memory() -> None:
    """Make `VmHWM` start again from the present size."""
    Path("/proc/self/clear_refs").write_text("5")


def print_table(
    title: str, method: str, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Print results as Markdown, with the method and the machine."""
    print(f"\n## {title}\n\n{method} Machine: {_processor()}.\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
