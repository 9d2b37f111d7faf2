"""The backend that sends work to a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from trainio._native import backend as native
from trainio._values import StrPath
from trainio.backend import _batches, _cluster, _devices, _files, _frames, _ray_tasks, _ray_train
from trainio.backend._base import Backend, BackendCapabilities, OnError
from trainio.backend._batches import TransformFactory
from trainio.backend._credentials import RoleOptions, StorageRoles
from trainio.backend._dataset import DatasetManager
from trainio.backend._frames import Column, Frame
from trainio.backend._ray_engine import RayDataEngine
from trainio.backend._trainer import Trainer, TrainingResult
from trainio.errors import UsageError

T = TypeVar("T")


class RayBackend(Backend):
    """Runs on a Ray cluster, which it joins on first use. Inside a worker, it works locally.

    Args:
        address: `HOST:PORT`, `"auto"` for the cluster that this machine belongs to, or `"local"` to
            start a private one. Without it, this process must have joined one already.
        num_workers: For training. The default is one for each GPU, or else for each node.
        cpus_per_worker: The default is one, or none for a worker with a GPU.
        gpus_per_worker: The default is one if the cluster has any.
        max_restarts: How often a run that loses a worker is started again.
        autoscaling: Wait for nodes when the workers do not fit, instead of failing.
        cache_dir: As for `Backend`.
        credentials: As for `Backend`.
    """

    BACKEND_TYPE = "ray"
    capabilities = BackendCapabilities(distributed=True, hyperopt=True, async_execution=True)

    def __init__(
        self,
        address: str | None = None,
        *,
        num_workers: int | None = None,
        cpus_per_worker: float | None = None,
        gpus_per_worker: float | None = None,
        max_restarts: int = 3,
        autoscaling: bool = False,
        cache_dir: StrPath | None = None,
        credentials: Mapping[str, RoleOptions] | None = None,
    ) -> None:
        self.address, self.autoscaling = address, autoscaling
        self.max_restarts = _frames.check_count("max_restarts", max_restarts, least=0)
        self._request = {
            "num_workers": num_workers,
            "cpus_per_worker": cpus_per_worker,
            "gpus_per_worker": gpus_per_worker,
        }
        # Wrong amounts are refused now, and not after joining.
        native.plan_workers([{"cpus": 1, "gpus": 1}], self._request)
        self._torch_settings = _devices.TorchSettings()
        roles = StorageRoles(credentials)
        super().__init__(DatasetManager(RayDataEngine(self._num_cpus, roles)), cache_dir, roles)

    def initialize(self) -> None:
        """Joins the cluster, and checks that its nodes have this version of trainio."""
        if not _ray_tasks.is_worker():
            _cluster.join(self.address)

    @property
    def num_nodes(self) -> int:
        return len(self._nodes())

    @property
    def num_training_workers(self) -> int:
        return int(self._workers()["count"]) if self._sends_work else super().num_training_workers

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    @property
    def _sends_work(self) -> bool:
        # A worker that waited for tasks could hold the very CPUs that they need.
        return self.capabilities.distributed and not _ray_tasks.is_worker()

    def _nodes(self) -> list[dict[str, float]]:
        if not self.capabilities.distributed:
            return super()._nodes()
        self.initialize()
        amounts = [node["Resources"] for node in _cluster.live_nodes()]
        return [{"cpus": it.get("CPU", 0), "gpus": it.get("GPU", 0)} for it in amounts]

    def _num_cpus(self) -> int:
        return self._num_places({"cpus": 1, "gpus": 0})

    def _num_places(self, each: Mapping[str, float], count: int = 1) -> int:
        """How many groups of workers fit now. It fails if none does, where Ray would hang."""
        nodes = self._nodes()
        try:
            return native.num_groups(nodes, {**each, "count": count}, False)
        except UsageError:
            if self.autoscaling:
                return 1
            raise

    def _workers(self) -> dict[str, Any]:
        return native.plan_workers(self._nodes(), self._request)

    def _set_up_torch(self, settings: _devices.TorchSettings) -> None:
        if not self._sends_work:
            return super()._set_up_torch(settings)
        if settings.gpus is not None:
            raise UsageError("Ray chooses each worker's `gpus`", hint="set `gpus_per_worker`")
        self._torch_settings = settings
        return None

    def _read(
        self, paths: Iterable[Any], reader: _files.FileReader, size: int | None, *, is_ahead: bool
    ) -> Iterator[Any]:
        if not self._sends_work:
            return super()._read(paths, reader, size, is_ahead=is_ahead)
        return _ray_tasks.read(paths, reader, size, self._num_cpus(), is_ahead=is_ahead)

    def _read_dataset(
        self, column: Column, reader: _files.FileReader, size: int | None, on_error: OnError
    ) -> Column:
        if not self._sends_work:
            return super()._read_dataset(column, reader, size, on_error)
        self.initialize()
        return _ray_tasks.read_dataset(column, reader, size, on_error)

    def _transform(
        self, frame: Frame, batch_size: int, factory: TransformFactory, name: str | None
    ) -> Frame:
        if not (_frames.is_ray(frame) or _frames.is_pandas(frame)):
            frame = _frames.to_arrow(frame)
        if not self._sends_work or (not _frames.is_ray(frame) and len(frame) == 0):
            return super()._transform(frame, batch_size, factory, name)
        each = self._workers()
        arguments = factory, batch_size, name
        pool = _ray_tasks.Pool(each, self._num_places(each), self._torch_settings, arguments)
        if _frames.is_ray(frame):
            return pool.transform_dataset(frame)
        return _batches.join(pool.transform(frame))

    def _train(
        self, trainer: Trainer, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> TrainingResult:
        if not self._sends_work:
            return super()._train(trainer, args, kwargs)

        def plan() -> dict[str, Any]:
            workers = self._workers()
            self._num_places(workers, workers["count"])
            return workers

        job = _ray_train.Job(trainer, args, kwargs, self._torch_settings)
        return _ray_train.train(job, plan, self.max_restarts)

    def _on_a_worker(self, work: Callable[[], T]) -> T:
        if not self._sends_work:
            return work()
        each = self._workers()
        self._num_places(each)
        return _ray_tasks.run_alone(work, each, self._torch_settings)
