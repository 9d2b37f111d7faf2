"""Treats a loader's threads roughly, in a process that has no others."""

import gc
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import trainio
from support.runs import gpt, rows

dataset = gpt(sys.argv[1], 10**9, seq_length=512)
warnings.filterwarnings("ignore", ".*multi-threaded.*")


def wait_for_threads(count):
    def running():
        names = []
        for task in Path("/proc/self/task").iterdir():
            try:
                names.append((task / "comm").read_text())
            except OSError:
                continue
        return names.count("trainio-loader\n")

    deadline = time.monotonic() + 60
    while running() != count:
        assert time.monotonic() < deadline, f"{running()} threads, not {count}"
        time.sleep(0.01)


def check_next(loader, batches):
    start = loader.consumed_samples
    assert rows(next(batches)) == rows(dataset.batch(range(start, start + 4)))


loader = trainio.Loader(dataset, micro_batch_size=4, num_workers=1)
batches = iter(loader)
wait_for_threads(0)
check_next(loader, batches)
wait_for_threads(1)

# Each seek sets the thread building, so that the fork finds it at work.
for round in range(20):
    loader.seek(1000 * round)
    check_next(loader, batches)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        for _ in range(3 * (round % 2)):
            check_next(loader, batches)
        loader = batches = None
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    check_next(loader, batches)

# A handler may save the state while the loop waits, and the loop goes on after Ctrl-C.
saved = []


def interrupt(*_):
    saved.append(loader.state_dict()["consumed_samples"])
    raise KeyboardInterrupt


signal.signal(signal.SIGALRM, interrupt)
for _ in range(10):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.005)
        for _ in batches:
            pass
    except KeyboardInterrupt:
        assert saved[-1] == loader.consumed_samples
        check_next(loader, batches)
assert len(saved) == 10

loader.itself = loader
loader = batches = None
gc.collect()
wait_for_threads(0)

busy_at_exit = iter(trainio.Loader(dataset, micro_batch_size=64, prefetch=1000))
next(busy_at_exit)
print("done")
