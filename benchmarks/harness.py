"""What the benchmarks share: timing a fresh process, the jobs that several time, and a table."""

import argparse
import json
import os
import platform
import shutil
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TRAINIO = ROOT / "target" / "release" / "trainio"
NUM_CORES = 2
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "DO_NOT_TRACK": "1"}
COPY_FOLDER = ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*']


@dataclass(frozen=True)
class Run:
    """One finished process."""

    seconds: float
    peak_mb: float
    stdout: str
    cpu_seconds: float

    @property
    def report(self) -> Any:
        """The JSON value on the last line of standard output."""
        return json.loads(self.stdout.strip().splitlines()[-1])

    @property
    def timed_seconds(self) -> float:
        """The seconds that the report gives, or else those of the whole process."""
        return float(self.report.get("seconds", self.seconds))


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
        peak_mb = usage.ru_maxrss * 1024 / 1e6
        return Run(seconds, peak_mb, stdout.read(), usage.ru_utime + usage.ru_stime)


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


def sync_and_cache(folder: Path) -> None:
    """Finish earlier writes, and read `folder` into the page cache, as far as it fits."""
    os.sync()
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb", buffering=0) as stream:
            while stream.read(1 << 20):
                pass


def download_tokenizers(*names: str) -> None:
    """Fill the Hub's cache, since timed processes are offline."""
    script = (
        "import sys, huggingface_hub as hub; [hub.snapshot_download(name, ignore_patterns='*/*',"
        " allow_patterns=['*.json', '*.txt', '*.model', '*.jinja']) for name in sys.argv[1:]]"
    )
    on_hub = [name for name in names if not Path(name).exists()]
    subprocess.run([sys.executable, "-c", script, *on_hub], check=True, capture_output=True)


def add_tokenizers_1_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizers-1",
        type=Path,
        default=ROOT / ".venvs/tokenizers-1/bin/python",
        help="a Python that has tokenizers 1.0",
    )


def run_pack(chats: Path, tokenizer: object, pack_size: int, output: Path) -> Run:
    """Time `trainio pack`, with no earlier output in its way."""
    output.unlink(missing_ok=True)
    options = ["--pack-size", pack_size, "-o", output, "--json"]
    return run([TRAINIO, "pack", chats, "--tokenizer", tokenizer, *options])


def run_tokenize(
    corpus: Path, tokenizer: object, prefix: Path, workers: int = NUM_CORES, binary: Path = TRAINIO
) -> Run:
    """Time `trainio tokenize`, after removing the folder of `prefix`."""
    shutil.rmtree(prefix.parent, ignore_errors=True)
    options = ["--tokenizer", tokenizer, "--workers", workers, "--json"]
    return run([binary, "tokenize", corpus, "-o", prefix, *options])


def run_peer_encoder(python: object, *arguments: object) -> Run:
    """Run peer_encoders.py, with a thread for each core."""
    threads = {"TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": str(NUM_CORES)}
    return run([python, ROOT / "benchmarks/peer_encoders.py", *arguments], env=threads)


def shifted_lines(corpus: Path, shift: int) -> Iterator[str]:
    """The corpus as JSON lines with the alphabet shifted, so that it has other words."""
    letters, shift = string.ascii_lowercase.encode(), shift % 26
    table = bytes.maketrans(letters, letters[shift:] + letters[:shift])
    with corpus.open("rb") as lines:
        for line in lines:
            text = json.loads(line)["text"].encode().translate(table).decode()
            yield json.dumps({"text": text}) + "\n"


def take_turns(
    contenders: Mapping[str, Callable[[], Run]],
    repeats: int,
    is_enough: Callable[[Run], bool] = lambda _: False,
) -> dict[str, list[Run]]:
    """The runs of each. They alternate, so that a busy moment hurts all alike.

    A contender whose first run `is_enough` does not run again.
    """
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for name, once in [*contenders.items()] * repeats:
        if not (runs[name] and is_enough(runs[name][0])):
            runs[name].append(once())
    return runs


def median_seconds(runs: Iterable[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def median_of(runs: Sequence[Run], key: Callable[[Run], float]) -> Run:
    """The middle run by `key`, or the higher of the two in the middle."""
    return sorted(runs, key=key)[len(runs) // 2]


def median_run(
    once: Callable[[], Run], repeats: int, key: Callable[[Run], float] = lambda run: run.seconds
) -> Run:
    """The run with the median time."""
    return median_of([once() for _ in range(repeats)], key)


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
