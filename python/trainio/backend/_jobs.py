"""Carries the tasks of `pack` and `tokenize` over Ray.

What the tasks are and when they run is decided in Rust. A shard is a Ray task, and the merger an
actor. Ray runs either again if its process or node is lost.
"""

import contextlib
import queue
import sys
import time
from concurrent.futures import Future, wait
from typing import Any

from trainio._native.cluster import Worker
from trainio.backend._cluster import INSTALL_HINT, check_versions, connect, import_ray, live_nodes
from trainio.errors import ClusterError, TrainioError

NUM_RETRIES = 5
STOP_SECONDS = 30.0


class _Host:
    """Keeps a process's worker, and so its tokenizer and word cache, from task to task."""

    def __init__(self) -> None:
        self._job: object = None
        self._worker: Worker | None = None

    def run(self, jobs: list[Any], task: str) -> str:
        # In a list, a reference is not fetched by Ray, and does not show in its task records.
        [job] = jobs
        if self._worker is None or job.hex() != self._job:
            self._worker, self._job = Worker(import_ray().get(job)), job.hex()
        return self._worker.run(task)

    def interrupt(self) -> None:
        if self._worker is not None:
            self._worker.interrupt()


_HOST = _Host()


def _run_task(jobs: list[Any], task: str) -> str:
    # The job may change the working folder, and this process also runs the user's other tasks.
    with contextlib.chdir("."):
        return _HOST.run(jobs, task)


class RayCluster:
    """One job's hold on the cluster that this process has joined."""

    def __init__(self, *, autoscaling: bool = False) -> None:
        self._ray = ray = import_ray()
        self._autoscaling = autoscaling
        self._tasks: dict[Future[str], Any] = {}
        self._ended: queue.SimpleQueue[Future[str]] = queue.SimpleQueue()
        self._merger_call: Future[str] | None = None
        # It takes no slot, so it can work beside the shards. A head without CPUs is left alone.
        roomiest = max(live_nodes(), key=_num_cpus)["NodeID"]
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        self._merger = ray.remote(
            num_cpus=0,
            max_concurrency=2,
            max_restarts=NUM_RETRIES,
            max_task_retries=NUM_RETRIES,
            scheduling_strategy=on_node(roomiest, soft=True),
        )(_Host).remote()

    def num_slots(self, num_cpus: int) -> int:
        sizes = [_num_cpus(node) for node in live_nodes()]
        if max(sizes) < num_cpus and not self._autoscaling:
            raise ClusterError(
                f"each task needs {num_cpus} of a node's CPUs, and the largest Ray node has "
                f"{max(sizes)}",
                hint=f"{'lower `--workers`, or ' * (num_cpus > 1)}add a node",
            )
        return max(1, sum(size // num_cpus for size in sizes))

    def start(self, job: bytes, num_cpus: int) -> None:
        self._jobs = [self._ray.put(job)]
        remote = self._ray.remote(num_cpus=num_cpus, max_retries=NUM_RETRIES, name="trainio shard")
        self._run_task = remote(_run_task)

    def send(self, task: str) -> None:
        self._watch(self._run_task.remote(self._jobs, task))

    def send_to_merger(self, task: str) -> None:
        self._merger_call = self._watch(self._merger.run.remote(self._jobs, task))

    def receive(self, timeout: float) -> str | None:
        try:
            ended = self._ended.get(timeout=timeout)
        except queue.Empty:
            return None
        del self._tasks[ended]
        try:
            return ended.result()
        except self._ray.exceptions.RayError as error:
            raise _explained(error) from error

    def interrupt(self) -> None:
        tasks, self._tasks, self._ended = self._tasks, {}, queue.SimpleQueue()
        deadline = time.monotonic() + STOP_SECONDS
        # A request to stop can overtake its task, so it is repeated.
        while (running := [it for it in tasks if not it.done()]) and time.monotonic() < deadline:
            for future in running:
                if future is self._merger_call:
                    self._ray.wait([self._merger.interrupt.remote()], timeout=STOP_SECONDS)
                else:
                    self._ray.cancel(tasks[future])
            wait(running, timeout=1.0)

    def close(self) -> None:
        self._ray.kill(self._merger)

    def leave(self) -> None:
        self.close()
        self._ray.shutdown()

    def _watch(self, reference: Any) -> Future[str]:
        # `ray.wait` would look at every waiting task for each one that ends.
        future: Future[str] = reference.future()
        self._tasks[future] = reference
        future.add_done_callback(self._ended.put)
        return future


def _num_cpus(node: dict[str, Any]) -> int:
    return int(node["Resources"].get("CPU", 0))


def _explained(error: Exception) -> ClusterError:
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, TrainioError):
        return ClusterError(str(cause))
    if "No module named 'trainio" in str(error):
        return ClusterError("a Ray node that has just joined lacks this trainio", hint=INSTALL_HINT)
    return ClusterError(
        f"Ray has given up on a task: {cause}", hint="look for the cause in the workers' logs"
    )


def join_for_command(address: str) -> RayCluster:
    """What `--ray ADDRESS` runs on."""
    # Ray prints its notices, and standard output is for the report, which Rust writes.
    sys.stdout = sys.stderr
    connect(address)
    # The merger's process starts while the nodes are being checked.
    cluster = RayCluster()
    check_versions()
    return cluster
