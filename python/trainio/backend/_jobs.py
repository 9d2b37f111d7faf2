"""Runs the tasks of `pack` and `tokenize` on Ray.

What the tasks are and when they run is decided in Rust. A shard is a Ray task, and the merger an
actor. Ray runs either again if its process or node is lost.

`ray.cancel` is never called. If it meets a task that is just finishing, a check inside Ray fails
and ends the user's process. Shards instead watch a call of the merger that returns when they are
to stop.
"""

import contextlib
import queue
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from trainio._native.cluster import Worker
from trainio.backend._cluster import INSTALL_HINT, check_versions, connect, import_ray, live_nodes
from trainio.errors import ClusterError, TrainioError

NUM_RETRIES = 5
STOP_SECONDS = 30.0
# A shard that has not stopped after so long is taken to be waiting for a CPU.
QUIET_SECONDS = 5.0


class _Merger:
    """The actor that appends shards to the output, and that tells the shards when to stop."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._should_stop = threading.Event()

    def run(self, references: list[Any], task: str) -> str:
        self._worker = self._worker or Worker(import_ray().get(references[0]))
        self._worker.set_interrupted(False)
        return self._worker.run(task)

    def interrupt(self) -> None:
        if self._worker is not None:
            self._worker.set_interrupted(True)

    def stop_shards(self) -> None:
        self._should_stop.set()

    def wait_for_stop(self) -> None:
        self._should_stop.wait()


# A process keeps its last job's worker, and so its tokenizer and word cache, from task to task.
_workers: dict[str, Worker] = {}


def _run_task(references: list[Any], task: str) -> str:
    job, stop = references
    if job.hex() not in _workers:
        _workers.clear()
        worker = _workers[job.hex()] = Worker(import_ray().get(job))
        stop.future().add_done_callback(lambda _: worker.set_interrupted(True))
    # The job may change the working folder, and this process also runs the user's other tasks.
    with contextlib.chdir("."):
        return _workers[job.hex()].run(task)


class RayCluster:
    """One job's handle on the cluster that this process has joined."""

    def __init__(self, *, autoscaling: bool = False) -> None:
        self._ray = ray = import_ray()
        self._autoscaling = autoscaling
        self._tasks: dict[Future[str], Any] = {}
        self._ended: queue.SimpleQueue[Future[str]] = queue.SimpleQueue()
        self._merger_call: Future[str] | None = None
        # The merger takes no CPU, so it runs beside the shards, and never on a head without CPUs.
        roomiest = max(live_nodes(), key=_num_cpus)["NodeID"]
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        self._merger = ray.remote(
            num_cpus=0,
            max_concurrency=3,
            max_restarts=NUM_RETRIES,
            max_task_retries=NUM_RETRIES,
            scheduling_strategy=on_node(roomiest, soft=True),
        )(_Merger).remote()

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
        # In a list, Ray neither waits for the references nor shows the job in task records.
        self._references = [self._ray.put(job), self._merger.wait_for_stop.remote()]
        remote = self._ray.remote(num_cpus=num_cpus, max_retries=NUM_RETRIES, name="trainio shard")
        self._run_task = remote(_run_task)

    def send(self, task: str) -> None:
        self._watch(self._run_task.remote(self._references, task))

    def send_to_merger(self, task: str) -> None:
        self._merger_call = self._watch(self._merger.run.remote(self._references, task))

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
        started = last_stopped = time.monotonic()
        while running := [it for it in tasks if not it.done()]:
            is_merging = self._merger_call in running
            is_quiet = not is_merging and time.monotonic() - last_stopped > QUIET_SECONDS
            if is_quiet or time.monotonic() - started > STOP_SECONDS:
                return
            # A request can overtake its task, or be lost with the merger, so it is repeated.
            self._merger.stop_shards.remote()
            if is_merging:
                self._ray.wait([self._merger.interrupt.remote()], timeout=STOP_SECONDS)
            if wait(running, timeout=1.0, return_when=FIRST_COMPLETED).done:
                last_stopped = time.monotonic()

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
    """Joins the cluster for the command's `--ray ADDRESS`."""
    # Ray prints its notices, and standard output is for the report, which Rust writes.
    sys.stdout = sys.stderr
    connect(address)
    # The merger's process starts while the nodes are being checked.
    cluster = RayCluster()
    check_versions()
    return cluster
