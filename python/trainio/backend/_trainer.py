"""Trainers: what each worker of a run does, whichever backend starts the workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from trainio import storage
from trainio._values import StrPath
from trainio.backend import _devices, _ranks
from trainio.backend._frames import check_count
from trainio.backend._registry import Registry, is_lightning_module
from trainio.backend._worker import Worker
from trainio.errors import UsageError

if TYPE_CHECKING:
    from trainio.backend._base import Backend
    from trainio.checkpoint import Run


@dataclass(frozen=True)
class TrainingResult:
    """The result of a training run.

    Attributes:
        values: What each worker returned, by rank.
        num_restarts: How often the run was started again after losing a worker.
    """

    values: list[Any]
    num_restarts: int = 0

    @property
    def value(self) -> Any:
        """What rank 0 returned."""
        return self.values[0]


class Trainer:
    """Runs a training function on a backend's workers. A subclass writes `run` instead.

    Args:
        backend: Where the workers are.
        config: Any settings, for `worker.config`.
        model: A torch module, or `None`. It has the trained weights after `train`.
        train_fn: Called on each worker with the `Worker`, and the arguments of `train`.
        checkpoint_dir: The run's folder, which every worker must see.
        save_every: The steps between checkpoints. The last step is always saved.
        run_options: For `checkpoint.Run`, such as `keep_last`.
    """

    def __init__(
        self,
        backend: Backend,
        config: Any,
        model: Any,
        *,
        train_fn: Callable[..., Any] | None = None,
        checkpoint_dir: StrPath | None = None,
        save_every: int = 1000,
        run_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.backend, self.config, self.model, self.train_fn = backend, config, model, train_fn
        folder = None if checkpoint_dir is None else backend.storage.artifacts.path(checkpoint_dir)
        is_sent = backend.capabilities.distributed and isinstance(folder, storage.Path)
        self.checkpoint_dir = folder.portable() if folder and is_sent else folder
        self.save_every = check_count("save_every", save_every)
        self._run_options = dict(run_options or {})

    def train(self, *args: Any, **kwargs: Any) -> TrainingResult:
        """Runs the workers to the end. The arguments are passed on to each."""
        return self.backend._train(self, args, kwargs)

    def run(self, worker: Worker, *args: Any, **kwargs: Any) -> Any:
        """Does one worker's training. It is called again from the start after a worker is lost."""
        if self.train_fn is None:
            raise NotImplementedError(f"{type(self).__name__} has no `run`")
        return self.train_fn(worker, *args, **kwargs)

    def open_run(self, **options: Any) -> Run | None:
        """The checkpoints in `checkpoint_dir`, if there is one."""
        from trainio import checkpoint

        if self.checkpoint_dir is None:
            return None
        return checkpoint.Run(self.checkpoint_dir, **self._run_options | options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def run_worker(worker: Worker, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Runs one worker. A save in progress is finished, even after an exception."""
    with worker.run or nullcontext():
        return worker._trainer.run(worker, *args, **kwargs)


def train_here(
    trainer: Trainer, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> TrainingResult:
    value = run_worker(Worker(trainer), args, kwargs)
    return TrainingResult(_ranks.gather(lambda: value))


_trainers = Registry[Trainer]()


def register_trainer(model_type: str | type) -> Callable[[type[Trainer]], type[Trainer]]:
    """A class decorator: `create_trainer` uses this `Trainer` for such models, on every backend.

    `model_type` is a class, or the `model_type` of a model or of its `config`.
    """
    return _trainers.register(model_type)


def make_trainer(backend: Backend, config: Any, model: Any, options: dict[str, Any]) -> Trainer:
    _devices.import_torch("`create_trainer`")
    if options.get("train_fn") is not None:
        return Trainer(backend, config, model, **options)
    if registered := _trainers.find(model):
        return registered(backend, config, model, **options)
    if is_lightning_module(model):
        from trainio.backend._lightning import LightningTrainer

        return LightningTrainer(backend, config, model, **options)
    if callable(model) and not hasattr(model, "parameters"):
        return Trainer(backend, config, None, **options | {"train_fn": model})
    raise UsageError(
        f"there is no trainer for a {type(model).__name__}",
        hint="give `train_fn=`, use a Lightning module, or add one with `register_trainer`",
    )
