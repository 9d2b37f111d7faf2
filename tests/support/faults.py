"""Kills a command, or makes it fail, at each of its system calls in turn. It needs strace."""

import collections
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from . import missing_oracle

# Every call that gives or takes a name.
NAMING_CALLS = ("rename", "renameat", "renameat2", "link", "linkat", "unlink", "unlinkat", "rmdir")
# For `traced`: each `flock` succeeds and excludes nobody, as between two nodes with `localflock`.
LOCAL_FLOCK = "flock:retval=0"
# For `traced`: renames take no flags, as on NFS and Lustre.
PLAIN_RENAMES = "renameat2:error=EINVAL"


def traced(
    command: Sequence[object], *injections: str, log: object = os.devnull, calls: Sequence[str] = ()
) -> list[str]:
    """`command` under strace, with injections such as `fsync:error=EIO:when=2`."""
    if shutil.which("strace") is None:
        missing_oracle("strace is not installed")
    names = {*calls, *(name for it in injections for name in it.split(":")[0].split(","))}
    # The question mark allows a call that this processor does not have.
    trace = ",".join(f"?{name.lstrip('?')}" for name in sorted(names))
    options = [f"--inject={injection}" for injection in injections]
    return ["strace", "-f", "-o", str(log), f"--trace={trace}", *options, *map(str, command)]


def contents(folder: Path, *, hidden: bool = False) -> dict[str, bytes]:
    """The files below `folder`, by their relative paths."""
    files = {str(it.relative_to(folder)): it for it in sorted(folder.rglob("*")) if it.is_file()}
    shown = {name: it for name, it in files.items() if hidden or "/." not in f"/{name}"}
    return {name: file.read_bytes() for name, file in shown.items()}


def hidden_names(folder: Path) -> list[str]:
    """The hidden files and folders below `folder`."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob(".*"))


def each_kill(
    command: Sequence[object], folder: Path, *injections: str, **options: Any
) -> Iterator[str]:
    """Kills `command` at each rename and unlink in turn, and yields a name for that point.

    Before each run, `folder` is put back as it is now, so it must hold all that the command
    changes. `options` go to `subprocess.run`.
    """
    with _Snapshot(folder) as snapshot:
        counts = _count_calls(command, NAMING_CALLS, injections, options)
        for call, by_thread in counts.items():
            for number in range(1, max(by_thread.values()) + 1):
                snapshot.restore()
                kill = f"{call}:signal=KILL:when={number}"
                done = _run(traced(command, *injections, kill), options)
                # Threads share out their work anew in each run. The pass below covers that.
                if done.returncode == 0 and len(by_thread) > 1:
                    break
                assert done.returncode == -signal.SIGKILL, f"{kill} missed: {done.stderr}"
                yield f"before {call} {number}"
        # strace counts for each thread, so one thread's call can hide another's of the same number.
        if any(len(by_thread) > 1 for by_thread in counts.values()):
            for number in range(1, sum(it.total() for it in counts.values()) + 1):
                snapshot.restore()
                _kill_after(number, command, list(counts), injections, options)
                yield f"after call {number} of all threads"


def each_failure(
    command: Sequence[object],
    folder: Path,
    calls: Sequence[str] = NAMING_CALLS,
    error: str = "EIO",
    only_on: Sequence[Path] = (),
    **options: Any,
) -> Iterator[tuple[str, subprocess.CompletedProcess[str]]]:
    """As `each_kill`, but the call fails with `error`. Also yields the finished process.

    With `only_on`, only the calls that name one of those very paths count.
    """
    paths = [f"--trace-path={path}" for path in only_on]
    with _Snapshot(folder) as snapshot:
        for call, by_thread in _count_calls([*paths, *command], calls, (), options).items():
            for number in range(1, max(by_thread.values()) + 1):
                snapshot.restore()
                failure = f"{call}:error={error}:when={number}"
                yield f"{call} {number}", _run(traced([*paths, *command], failure), options)


class _Snapshot:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __enter__(self) -> "_Snapshot":
        self.home = Path(tempfile.mkdtemp())
        shutil.copytree(self.folder, self.home / "copy", symlinks=True)
        return self

    def restore(self) -> None:
        shutil.rmtree(self.folder)
        shutil.copytree(self.home / "copy", self.folder, symlinks=True)

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.home)


def _environment(options: dict[str, Any]) -> dict[str, Any]:
    # Python renames each bytecode file that it writes, and only the first run writes any.
    return options | {"env": dict(options.get("env", os.environ), PYTHONDONTWRITEBYTECODE="1")}


def _run(command: list[str], options: dict[str, Any]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, **_environment(options))


def _count_calls(
    command: Sequence[object],
    calls: Sequence[str],
    injections: Sequence[str],
    options: dict[str, Any],
) -> dict[str, collections.Counter[str]]:
    """How often each thread of an undisturbed run makes each call."""
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    injected = {injection.split(":")[0] for injection in injections}
    with tempfile.NamedTemporaryFile("r") as log:
        done = _run(traced(command, *injections, log=log.name, calls=calls), options)
        assert done.returncode == 0, done.stderr
        for thread, call in re.findall(r"^(\d+) +(\w+)\(", log.read(), re.MULTILINE):
            if call not in injected:
                counts[call][thread] += 1
    assert counts, "the command makes none of these calls"
    return counts


def _kill_after(
    number: int,
    command: Sequence[object],
    calls: Sequence[str],
    injections: Sequence[str],
    options: dict[str, Any],
) -> None:
    """Stops the command after each of `calls`, and lets it go on until the one with `number`."""
    with tempfile.NamedTemporaryFile("r") as log:
        stopping = traced(command, *injections, f"{','.join(calls)}:signal=STOP", log=log.name)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(stopping, **quiet, **_environment(options)) as process:
            line, signalled, num_stops = "", set(), 0
            while process.poll() is None:
                line += log.readline()
                if not line.endswith("\n"):
                    time.sleep(0.001)
                    continue
                thread, event = line.split(maxsplit=1)
                line = ""
                if event.startswith("--- SIGSTOP"):
                    signalled.add(thread)
                elif event.startswith("--- stopped by") and thread in signalled:
                    signalled.remove(thread)
                    num_stops += 1
                    os.kill(int(thread), signal.SIGKILL if num_stops >= number else signal.SIGCONT)


# Python ignores this signal. By default it ends a process as SIGKILL does, but at a known byte.
DYING_COMMAND = [
    *(sys.executable, "-c"),
    "import signal, trainio.__main__ as command;"
    "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); command.main()",
]


def run_until_file_size(arguments, num_bytes, command=DYING_COMMAND):
    """Runs the command until it makes a file larger than `num_bytes`, which by default kills it."""

    def limit():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, num_bytes))

    options = {"preexec_fn": limit, "capture_output": True, "text": True}
    return subprocess.run([*command, *map(str, arguments)], **options)
