"""Saves and restores under strace, which fails or kills each file system call in turn.

strace counts calls for each thread, so it is attached for one stage at a time, in which one thread
does all the work.
"""

import contextlib
import ctypes
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

import trainio
from trainio import checkpoint
from trainio._native import checkpoint as native
from trainio.checkpoint._restore import Restore

torch.set_num_threads(1)
READS = ["statx", "newfstatat", "fstat", "openat", "getdents64", "read", "pread64", "readlink"]
CHANGES = ["rename", "renameat", "renameat2", "unlink", "unlinkat", "rmdir", "linkat"]
PR_SET_PTRACER = 0x59616D61


@contextlib.contextmanager
def traced(log, call, action):
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(-1), 0, 0, 0)
    options = ["-f", "-o", log, "-e", f"trace=?{call}", "-e", f"inject=?{call}:{action}"]
    with subprocess.Popen(
        ["strace", *options, "-p", str(os.getpid())], stderr=subprocess.PIPE
    ) as it:
        # It says when it is attached. Reading that would be a traced call.
        wait([it.stderr])
        assert it.poll() is None, it.stderr.read()
        try:
            yield
        finally:
            it.terminate()
            it.wait()


def save(run, step, value):
    run.save(step, {"a": torch.full([9], value), "b": {"plain": value}})
    run.wait()


def restored(run):
    state = {"a": torch.zeros(9), "b": {}}
    step = run.restore(state)
    assert not run.passed_over, run.passed_over
    assert step is not None and state["a"].unique().tolist() == [state["b"]["plain"]]
    return step, state["b"]["plain"]


def fail_each_read(folder, error):
    # With one core, files are hashed on the thread that opened the step.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    run, log = checkpoint.Run(folder / "run", rng=False), folder / "log"
    for step in (1, 2):
        save(run, step, step)
    restored(run)
    counts = {"raised": 0, "restored": 0}
    stages = [(native, "step_numbers"), (native, "Step"), (Restore, "plan"), (Restore, "apply")]
    for (owner, stage), call in itertools.product(stages, READS):
        work = getattr(owner, stage)
        # One failure, and then an outage that lasts to the end of each try.
        for lasting, number in ((it, n) for it in ("", "+") for n in count_while_hit(log)):

            def faulty(
                *args, work=work, how=(call, f"error={error}:when={number}{lasting}"), **more
            ):
                with traced(log, *how):
                    return work(*args, **more)

            setattr(owner, stage, faulty)
            try:
                assert restored(run) == (2, 2), (stage, call, number)
                counts["restored"] += "INJECTED" in log.read_text()
            except trainio.StorageError:
                assert not run.passed_over, (stage, call, number, run.passed_over)
                counts["raised"] += 1
            setattr(owner, stage, work)
    return counts


def count_while_hit(log):
    for number in itertools.count(1):
        yield number
        if "INJECTED" not in log.read_text():
            return


def in_a_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


# The step that is restored first, and the one that is then saved.
SAVES = {"next": (3, 4), "again": (3, 3), "rollback": (1, 2), "other job": (None, 3)}


def kill_at_each_change(folder, kind):
    first = checkpoint.Run(folder / "first", rng=False)
    for step in (1, 2, 3):
        save(first, step, step)
        (first.path(step) / "notes.txt").write_text(f"note {step}")
    (start, step), place, outcomes = SAVES[kind], folder / "run", []

    def job(trace):
        run = checkpoint.Run(place, keep_last=1, rng=False)
        if start is not None:
            run.restore({}, start if start in run.steps else None)
        with trace:
            save(run, step, 9)

    for call in CHANGES:
        for number in itertools.count(1):
            shutil.rmtree(place, ignore_errors=True)
            shutil.copytree(first.folder, place)
            trace = traced(folder / "log", call, f"signal=KILL:when={number}")
            if (code := exit_code(in_a_child(lambda trace=trace: job(trace)))) == 0:
                break
            assert code == -signal.SIGKILL
            run = checkpoint.Run(place, rng=False)
            outcomes.append(restored(run))
            assert outcomes[-1] in [(3, 3), (step, 9)], (call, number, outcomes[-1])
            assert checkpoint.verify(place).ok, (call, number)
            job(contextlib.nullcontext())
            assert restored(run)[1] == 9 or kind == "rollback", (call, number)
            notes = sorted(it.read_text() for it in place.rglob("notes.txt"))
            assert notes == ["note 1", "note 2", "note 3"], (call, number)
            hidden = [it for it in place.glob(".*") if not it.name.endswith(".partial")]
            assert not hidden, (call, number, hidden)
    return {"old": outcomes.count((3, 3)), "new": outcomes.count((step, 9))}


def race_without_flock(folder, count):
    """Two jobs save the same steps, and `flock` tells each that it is alone."""

    def job(value):
        with traced(folder / f"log{value}", "flock", "retval=0"):
            run = checkpoint.Run(folder / "run", rng=False)
            for step in range(int(count)):
                save(run, step, 100 * value + step)

    assert [exit_code(it) for it in [in_a_child(lambda v=v: job(v)) for v in (1, 2)]] == [0, 0]
    assert "INJECTED" in (folder / "log1").read_text()
    steps = list(folder.rglob("step-*"))
    assert all(checkpoint.verify(step).ok for step in steps)
    return sorted(checkpoint.open(step).tree()["b"]["plain"] for step in steps)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])))
