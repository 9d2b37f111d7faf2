"""Runs a Lightning fit on one worker, with its checkpoints in a `checkpoint.Run`."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO

from trainio.backend import _ranks
from trainio.backend._trainer import Trainer
from trainio.backend._worker import Worker
from trainio.checkpoint import Run, _objects
from trainio.errors import UsageError

_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
# The name under which Lightning saves to the run and loads from it. It is never a file.
_IN_THE_RUN = "trainio-run.ckpt"


class LightningTrainer(Trainer):
    """`config` holds the arguments of Lightning's `Trainer`, and `train` takes those of `fit`."""

    def __init__(self, backend: Any, config: Mapping[str, Any] | None, model: Any, **options: Any):
        super().__init__(backend, dict(config or {}), model, **options)
        for name in filter(self.config.__contains__, _PLACEMENT):
            raise UsageError(
                f"`{name}` is for the backend to set",
                hint="leave it out, and give `num_workers` to a `RayBackend`",
            )

    def run(self, worker: Worker, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Fits, and gives the last value of each metric, and `step`."""
        placement = _placement(worker)
        plugins = _as_list(self.config.get("plugins")) + placement.pop("plugins", [])
        settings = {"enable_checkpointing": False, "logger": False} | self.config | placement
        # Callbacks and metrics differ between ranks, so rank 0's checkpoint stands for all.
        run = self.open_run(alone=True, rng=False)
        if run is not None:
            others = next((it for it in plugins if isinstance(it, CheckpointIO)), None)
            files = _RunFiles(run, others or TorchCheckpointIO())
            plugins = [*(it for it in plugins if it is not others), files]
            saver = _Saver(self.save_every, files)
            settings["callbacks"] = [*_as_list(settings.get("callbacks")), saver]
            if files.restore():
                kwargs["ckpt_path"] = _IN_THE_RUN
        trainer = pl.Trainer(**settings | {"plugins": plugins})
        with run or nullcontext():
            trainer.fit(self.model, *args, **kwargs)
        metrics = {name: value.tolist() for name, value in trainer.callback_metrics.items()}
        return metrics | {"step": trainer.global_step}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _placement(worker: Worker) -> dict[str, Any]:
    accelerator = worker.device.type
    if worker._is_on_ray:
        from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment

        plugins = [RayLightningEnvironment()]
        return {"accelerator": accelerator, "strategy": RayDDPStrategy(), "plugins": plugins}
    if worker.world_size > 1:
        raise UsageError(
            "the local backend fits a Lightning module in one process, and this is one of "
            f"{worker.world_size}",
            hint="use Lightning's own Trainer here, or a `RayBackend`",
        )
    devices = [worker.device.index] if accelerator == "cuda" else 1
    return {"accelerator": accelerator, "devices": devices}


class _RunFiles(CheckpointIO):
    """Routes `_IN_THE_RUN` to the run, and real files to the original checkpoint plugin."""

    def __init__(self, run: Run, others: CheckpointIO) -> None:
        super().__init__()
        self._run, self._others = run, others
        self._restored: dict[str, Any] = {}
        self.step = 0
        self.random_states: list[dict[str, Any]] = []

    def restore(self) -> bool:
        """Reads the newest intact step on every rank. Returns False if there is none."""
        state: dict[str, Any] = {"lightning": None, "random": None}
        step = _ranks.from_first(lambda: self._run.restore(state))
        if step is None:
            return False
        _ranks.gather(lambda: _ranks.rank() and self._run.restore(state, step))
        self.step, self._restored, self.random_states = step, state["lightning"], state["random"]
        return True

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if str(path) != _IN_THE_RUN:
            return self._others.save_checkpoint(checkpoint, path, storage_options)
        return self._run.save(self.step, {"lightning": checkpoint, "random": self.random_states})

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if str(path) != _IN_THE_RUN:
            return self._others.load_checkpoint(path, *args, **kwargs)
        restored, self._restored = self._restored, {}
        return restored

    def remove_checkpoint(self, path: str | Path) -> None:
        self._others.remove_checkpoint(path)

    def teardown(self) -> None:
        self._others.teardown()


class _Saver(pl.Callback):
    """Saves every `interval` steps and at the end, with each rank's random state."""

    def __init__(self, interval: int, files: _RunFiles) -> None:
        self._interval, self._files = interval, files

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_rank < len(self._files.random_states):
            _objects.set_random_state(self._files.random_states[trainer.global_rank])

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        # With several optimizers the count grows by more than one, and may pass a multiple.
        if trainer.global_step // self._interval > self._files.step // self._interval:
            self._save(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: pl.Trainer) -> None:
        self._files.step = trainer.global_step
        self._files.random_states = _ranks.gather(_objects.random_state)
        trainer.save_checkpoint(_IN_THE_RUN)
