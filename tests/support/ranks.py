"""Process groups on this machine, for scripts that have imported torch and not yet used it."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT


def run_ranks(world_size, work, *args):
    """Forks a gloo group on loopback. Gives each rank's result, or its exit code if it has none."""
    import torch.distributed as distributed

    def main(rank, folder):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
        store = distributed.FileStore(f"{folder}/store", world_size)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        Path(folder, str(rank)).write_bytes(pickle.dumps(work(*args)))
        distributed.barrier()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=main, args=(rank, folder)) for rank in range(world_size)]
        for process in processes:
            process.start()
        results = []
        for rank, process in enumerate(processes):
            process.join(600)
            process.kill()
            result = Path(folder, str(rank))
            results.append(
                pickle.loads(result.read_bytes()) if result.exists() else process.exitcode
            )
        return results


def run_script(script, *args):
    """Runs a script that may import `support`, in a process of its own, and gives its output."""
    paths = [str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    variables["OMP_NUM_THREADS"] = "1"
    command = [sys.executable, *map(str, [script, *args])]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
