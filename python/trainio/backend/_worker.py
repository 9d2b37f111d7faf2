"""What a training function is given on each worker."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainio.backend import _devices, _ranks
from trainio.backend._frames import check_count
from trainio.errors import UsageError

if TYPE_CHECKING:
    from trainio._loader import Loader
    from trainio.backend._trainer import Trainer
    from trainio.checkpoint import Run


class Worker:
    """One process of a training run. In a local run it is the only one.

    Attributes:
        rank: This worker's rank, from 0.
        world_size: The number of workers.
        device: Its GPU, or the CPU.
        config: What `create_trainer` was given.
        backend: The backend. Here its methods work in this process and on this group of ranks.
        num_restarts: How often the run has been started again after losing a worker.
        step: The optimiser steps that `steps` has finished, those before a resume included.
    """

    def __init__(self, trainer: Trainer, num_restarts: int = 0, *, on_ray: bool = False) -> None:
        self.rank, self.world_size = _ranks.rank(), _ranks.size()
        self.device = _devices.current_device()
        self.config, self.backend = trainer.config, trainer.backend
        self.num_restarts, self.step = num_restarts, 0
        self._trainer, self._is_on_ray = trainer, on_ray

    @cached_property
    def model(self) -> Any:
        """The model that `create_trainer` was given, as `prepare` makes it."""
        if not hasattr(self._trainer.model, "parameters"):
            raise UsageError(
                "`create_trainer` was given no torch module",
                hint="build one in the function, and give it to `worker.prepare`",
            )
        return self.prepare(self._trainer.model)

    def prepare(self, model: Any, **ddp_options: Any) -> Any:
        """`model` on the device. Among several ranks it is wrapped to average its gradients."""
        from torch.nn.parallel import DistributedDataParallel

        model = model.to(self.device)
        return DistributedDataParallel(model, **ddp_options) if self.world_size > 1 else model

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """A `Loader` of this rank's share of each global batch, as tensors."""
        from trainio._loader import Loader

        place: dict[str, Any] = {"dp_rank": self.rank, "dp_size": self.world_size, "tensors": True}
        return Loader(dataset, **place | options)

    @cached_property
    def run(self) -> Run | None:
        """The checkpoints in `checkpoint_dir`, or `None` if there is no such folder."""
        return self._trainer.open_run()

    def steps(
        self, loader: Loader, state: MutableMapping[str, Any], *, max_steps: int
    ) -> Iterator[list[dict[str, Any]]]:
        """This rank's micro batches of each optimiser step, on the device, up to `max_steps`.

        First restores `state` and the loader from the last checkpoint. Saves them every
        `save_every` steps and after the last. `state` names the model, the optimizer and whatever
        else a resume needs, as for `checkpoint.Run`.
        """
        check_count("max_steps", max_steps, least=0)
        state.setdefault("loader", loader)
        self.step = (self.run.restore(state) if self.run else None) or 0
        while self.step < max_steps:
            first = self.step
            for micro_batches in loader.steps():
                yield [self._on_device(batch) for batch in micro_batches]
                self.step += 1
                if self.run and (
                    self.step == max_steps or self.step % self._trainer.save_every == 0
                ):
                    self.run.save(self.step, state)
                if self.step == max_steps:
                    break
            if self.step == first:
                self._run_dry(state, max_steps)
        if self.run:
            self.run.wait()

    def _run_dry(self, state: Mapping[str, Any], max_steps: int) -> None:
        if self.run and self.step:
            self.run.save(self.step, state)
            self.run.wait()
        raise UsageError(
            f"the data ends after {self.step} of {max_steps} steps",
            hint="build the dataset with a larger `num_samples`, or lower `max_steps`",
        )

    def _on_device(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {key: it.to(self.device) if hasattr(it, "to") else it for key, it in batch.items()}
