"""Saves without end under kills or a shrinking disk, and checks each restore."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import trainio
from trainio import checkpoint

torch.set_num_threads(1)
STATE = {"weights": {str(size): torch.zeros(size) for size in (3, 1000, 200_000)}, "plain": {}}


def save(run, step):
    for tensor in STATE["weights"].values():
        tensor.fill_(step)
    STATE["plain"]["step"] = step
    run.save(step, STATE)


def restore_whole(folder, acknowledged):
    run = checkpoint.Run(folder)
    step = run.restore(STATE)
    assert step >= acknowledged and not run.passed_over, (step, acknowledged, run.passed_over)
    assert torch.cat(list(STATE["weights"].values())).unique().tolist() == [step]
    assert STATE["plain"] == {"step": step}
    return step


def save_forever(folder, pipe):
    run = checkpoint.Run(folder, keep_last=1)
    step = run.restore(STATE)
    os.write(pipe, b"%d\n" % step)
    while True:
        # A repeated step replaces the only one that is kept.
        step += random.Random().random() < 0.7
        save(run, step)
        run.wait()
        os.write(pipe, b"%d\n" % step)


def kill(folder, count):
    rng, num_interrupted = random.Random(0), 0
    for _ in range(count):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                save_forever(folder, writer)
            finally:
                os._exit(1)
        os.close(writer)
        with os.fdopen(reader) as lines:
            first = lines.readline()
            time.sleep(rng.uniform(0, 0.15))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            restore_whole(folder, int([first, *lines][-1]))
        left_over = list(folder.glob(".unpublished-*"))
        assert len(left_over) <= 2
        num_interrupted += bool(left_over)
    return {"num_interrupted_saves": num_interrupted}


def fill(folder, count):
    run, acknowledged, num_failed = checkpoint.Run(folder, keep_last=1), 0, 0
    run.restore({})
    used_kb = sum(file.stat().st_blocks for file in folder.rglob("*")) // 2
    for step in range(1, count + 1):
        # Most sizes are near the end of the data, where the small files are written.
        size = 2 * used_kb + 4 * (step - count // 2) if step > 4 else used_kb + 150 * step
        subprocess.run(["mount", "-o", f"remount,size={size}k", folder], check=True)
        try:
            save(run, step)
            run.wait()
            acknowledged = step
        except trainio.StorageError as error:
            assert "free some space" in str(error)
            num_failed += 1
        assert restore_whole(folder, acknowledged) == acknowledged
        assert len(list(folder.iterdir())) == 1, list(folder.rglob("*"))
    return {"num_failed_saves": num_failed}


if __name__ == "__main__":
    action, folder, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    if action == "fill":
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
    try:
        with checkpoint.Run(folder) as first_run:
            save(first_run, 0)
        print(json.dumps({"kill": kill, "fill": fill}[action](folder, count)))
    finally:
        if action == "fill":
            subprocess.run(["umount", folder], check=True)
