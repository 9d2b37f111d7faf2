"""A training run through Ray Train, started again when it loses a worker.

Ray Train can restart a run by itself, but it does so after any exception. Here a fault in the
user's code is raised at once, and each restart is planned for the nodes that are left.
"""

import io
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from trainio._extras import require
from trainio._pickling import AllSecrets
from trainio._values import logger
from trainio.backend import _cluster, _ranks, _ray_tasks
from trainio.backend._devices import TorchSettings
from trainio.backend._trainer import Trainer, TrainingResult, run_worker
from trainio.backend._worker import Worker
from trainio.errors import ClusterError

# What a rank raises when a peer has gone.
_BROKEN_GROUP = ("Connection closed by peer", "Connection reset by peer", "NCCL communicator was")


@dataclass(frozen=True)
class Job:
    """All that a worker needs."""

    trainer: Trainer
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    settings: TorchSettings
    secrets: AllSecrets = field(default_factory=AllSecrets)

    def run(self, num_restarts: int) -> tuple[list[bytes], bytes | None] | None:
        """Rank 0 returns all results and the weights as bytes, as Ray Train returns no tensors."""
        _ray_tasks.become_worker(self.settings)
        value = run_worker(Worker(self.trainer, num_restarts, on_ray=True), self.args, self.kwargs)
        values = _ranks.gather(lambda: _pack(value))
        if _ranks.rank() != 0:
            return None
        model = self.trainer.model
        return values, _pack(model.state_dict()) if hasattr(model, "state_dict") else None


def train(job: Job, plan: Callable[[], Mapping[str, Any]], max_restarts: int) -> TrainingResult:
    ray_train = require("ray.train", needed_by="training on Ray", install="trainio[ray]")
    for num_restarts in count():
        try:
            values, weights = _fit(job, plan(), num_restarts)
            break
        except ray_train.TrainingFailedError as error:
            failures = getattr(error, "worker_failures", {}).values()
            if failures and not _has_lost_a_worker(list(failures)):
                raise next(it for it in failures if not _is_broken_group(it)) from error
            if num_restarts == max_restarts or not failures:
                raise ClusterError(
                    f"training failed after {num_restarts} restarts: {error}",
                    hint="see the workers' logs; running it again resumes from `checkpoint_dir`",
                ) from error
        start = "the last checkpoint" if job.trainer.checkpoint_dir else "the start"
        logger.warning("a training worker was lost; going on from %s", start)
    if weights is not None:
        job.trainer.model.load_state_dict(_unpack(weights))
    return TrainingResult([_unpack(value) for value in values], num_restarts)


def _fit(job: Job, workers: Mapping[str, Any], num_restarts: int) -> Any:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    amounts = {"CPU": workers["cpus"], "GPU": workers["gpus"]}
    scaling = ScalingConfig(
        num_workers=workers["count"],
        use_gpu=workers["gpus"] > 0,
        resources_per_worker={name: amount for name, amount in amounts.items() if amount},
        placement_strategy="PACK" if workers["gpus"] else "SPREAD",
    )
    # Ray Train's own folder holds only its bookkeeping.
    with tempfile.TemporaryDirectory(prefix="trainio-") as folder, _keeping_ctrl_c():
        config = RunConfig(storage_path=folder)
        fit = TorchTrainer(lambda: job.run(num_restarts), scaling_config=scaling, run_config=config)
        return fit.fit().return_value


@contextmanager
def _keeping_ctrl_c() -> Iterator[None]:
    """Restores the SIGINT handler, which Ray Train replaces with one that exits the process."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


def _has_lost_a_worker(failures: list[BaseException]) -> bool:
    is_silent = any(hasattr(failure, "health_check_failure") for failure in failures)
    return is_silent or all(map(_is_broken_group, failures))


def _is_broken_group(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _BROKEN_GROUP)


def _pack(value: object) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=_cluster.import_ray().cloudpickle)
    return buffer.getvalue()


def _unpack(packed: bytes) -> Any:
    import torch

    # The bytes come from this run's own workers. The driver may have no GPU.
    return torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)
