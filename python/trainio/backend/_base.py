"""The interface of a backend. Its defaults do the work in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, ClassVar, Literal, TypeVar

from trainio._native import backend as native
from trainio._values import StrPath
from trainio.backend import _batches, _devices, _files, _frames, _ranks, _tuning
from trainio.backend._batches import TransformFactory
from trainio.backend._credentials import RoleOptions, StorageRoles
from trainio.backend._dataset import DatasetManager
from trainio.backend._engine import FrameEngine
from trainio.backend._frames import Column, Frame
from trainio.backend._predictor import Predictor, make_predictor
from trainio.backend._preprocessing import PreprocessingCache
from trainio.backend._trainer import Trainer, TrainingResult, make_trainer, train_here
from trainio.errors import UsageError

T = TypeVar("T")
OnError = Literal["raise", "report"]


@dataclass(frozen=True)
class BackendCapabilities:
    """What a backend does. A subclass changes its behaviour by changing these.

    Attributes:
        distributed: Work goes to other processes. Without it, all is done in this one.
        hyperopt: A trial is a whole group of training workers, beside data tasks. Without it, a
            trial is one process.
        async_execution: `iter_binary_files` keeps workers busy ahead of its caller. Without it,
            a task starts only when its rows are asked for.
        cache_preprocessing: Preprocessed frames are cached. Without it, they are built each time.
    """

    distributed: bool = False
    hyperopt: bool = False
    async_execution: bool = False
    cache_preprocessing: bool = True


@dataclass(frozen=True)
class Resources:
    """The CPUs and GPUs that a backend may use."""

    cpus: float
    gpus: float


class Backend(ABC):
    """Where reading, transforming, training and predicting run.

    Args:
        dataset_manager: Makes datasets, and holds the frame engine.
        cache_dir: The preprocessing cache. The default is trainio's cache.
        credentials: Storage options, or the path of a JSON file of them, for any of the roles
            `defaults`, `artifacts`, `datasets` and `cache`.
    """

    BACKEND_TYPE: ClassVar[str]
    capabilities = BackendCapabilities()

    def __init__(
        self,
        dataset_manager: DatasetManager,
        cache_dir: StrPath | None = None,
        credentials: Mapping[str, RoleOptions] | StorageRoles | None = None,
    ) -> None:
        self._dataset_manager = dataset_manager
        if not isinstance(credentials, StorageRoles):
            credentials = StorageRoles(credentials)
        self._storage = credentials
        self._cache = PreprocessingCache(self, cache_dir)

    @abstractmethod
    def initialize(self) -> None:
        """Makes the backend ready. Calling it again changes nothing."""

    @property
    def storage(self) -> StorageRoles:
        """The credentials of each role."""
        return self._storage

    @property
    def cache(self) -> PreprocessingCache:
        """The preprocessing cache."""
        return self._cache

    @property
    def dataset_manager(self) -> DatasetManager:
        """Makes datasets of frames."""
        return self._dataset_manager

    @property
    def df_engine(self) -> FrameEngine:
        """The operations on frames."""
        return self._dataset_manager.engine

    @property
    def supports_multiprocessing(self) -> bool:
        """Whether a caller may start process pools of its own. On a cluster, Ray owns the CPUs."""
        return not self.capabilities.distributed

    @property
    def num_nodes(self) -> int:
        """The machines that are alive."""
        return 1

    @property
    def num_training_workers(self) -> int:
        """The workers that `create_trainer` would run now."""
        return _ranks.size()

    def get_available_resources(self) -> Resources:
        """The totals over live nodes, within this process's affinity and cgroup quota."""
        nodes = self._nodes()
        return Resources(sum(it["cpus"] for it in nodes), sum(it["gpus"] for it in nodes))

    def max_concurrent_trials(self, hyperopt_config: Mapping[str, Any]) -> int | None:
        """How many trials fit at once, by CPUs and by GPUs. It is an error if none does.

        `cpu_resources_per_trial` and `gpu_resources_per_trial` under `executor` say what one takes.
        """
        executor = hyperopt_config.get("executor") or {}
        asked = {kind: executor.get(f"{kind[:3]}_resources_per_trial") for kind in ("cpus", "gpus")}
        asked = {kind: amount for kind, amount in asked.items() if amount is not None}
        trial: dict[str, Any] = {"count": 1, "cpus": 1, "gpus": 0} | asked
        if self.capabilities.hyperopt:
            workers = self._workers()
            trial = workers | {kind: amount / workers["count"] for kind, amount in asked.items()}
        return native.num_groups(self._nodes(), trial, self.capabilities.hyperopt)

    def initialize_pytorch(
        self,
        gpus: int | str | Sequence[int] | None = None,
        gpu_memory_limit: float | None = None,
        allow_parallel_threads: bool = True,
    ) -> None:
        """Sets up torch once per process. A later call with other settings only warns.

        Args:
            gpus: Which of the visible devices to use. -1 is none.
            gpu_memory_limit: The share of each device's memory to use at most.
            allow_parallel_threads: Without it, torch computes on one thread.
        """
        settings = _devices.parse_gpus(gpus), gpu_memory_limit, allow_parallel_threads
        self._set_up_torch(_devices.TorchSettings(*settings))

    def read_binary_files(
        self,
        column: Column,
        map_fn: Callable[[bytes], Any] | None = None,
        file_size: int | None = None,
        *,
        on_error: OnError = "raise",
        **settings: Any,
    ) -> Column:
        """The bytes of the files that a column names, as the same kind of column.

        Nulls stay null, and bytes count as already read. A Series keeps its index and name.

        Args:
            column: Local paths and URLs in a Series, an Arrow array, a list, or a Ray dataset of
                one column.
            map_fn: Applied to each file's bytes, in several threads or workers at once.
            file_size: The usual size in bytes, from which Ray's tasks are sized.
            on_error: With `report`, a row that fails holds its exception. In Arrow and Ray Data
                its text is in a second field, `error`.
            settings: `concurrency`, `timeout` and `retries`, as for `storage.read_files`.
        """
        _files.check_on_error(on_error)
        reader = self._reader(map_fn, settings)
        if _frames.is_ray(column):
            return self._read_dataset(column, reader, file_size, on_error)
        paths = _frames.values_of(column)
        results = self._read(paths, reader, file_size, is_ahead=True)
        values = list(_files.raising(results) if on_error == "raise" else results)
        if on_error == "report" and _frames.is_arrow_column(column):
            fields = _files.values_and_errors(values)
            return _frames.arrow().StructArray.from_arrays(fields, ["value", "error"])
        return _frames.column_like(column, values)

    def iter_binary_files(
        self,
        column: Column,
        map_fn: Callable[[bytes], Any] | None = None,
        file_size: int | None = None,
        *,
        on_error: OnError = "raise",
        **settings: Any,
    ) -> Iterator[Any]:
        """As `read_binary_files`, row by row and in bounded memory. `column` may be endless."""
        _files.check_on_error(on_error)
        reader, is_ahead = self._reader(map_fn, settings), self.capabilities.async_execution
        results = self._read(_files.paths_of(column), reader, file_size, is_ahead=is_ahead)
        return _files.raising(results) if on_error == "raise" else results

    def batch_transform(
        self, df: Frame, batch_size: int, transform_fn: TransformFactory, name: str | None = None
    ) -> Frame:
        """Passes a frame through a transform in batches, and gives the same kind of frame.

        `transform_fn` is a factory: each worker calls it once, for the function to apply. Order is
        kept, and so is the index unless the number of rows changes. `name` is for errors.
        """
        try:
            signature(transform_fn).bind()
        except TypeError:
            raise UsageError(
                "`transform_fn` is a factory, and is called without arguments",
                hint="give `lambda: transform`",
            ) from None
        except ValueError:
            pass  # A built-in has no signature to check.
        return self._transform(
            df, _frames.check_count("batch_size", batch_size), transform_fn, name
        )

    def create_trainer(self, config: Any, model: Any, **options: Any) -> Trainer:
        """A context manager whose `train` runs the training. `options` are those of `Trainer`.

        `model` is a training function, a torch module with `train_fn=`, a Lightning module, or
        any model for which a trainer is registered.
        """
        return make_trainer(self, config, model, options)

    def create_predictor(self, model: Any, **options: Any) -> Predictor:
        """Batched inference with a torch module. `options` are those of `Predictor`."""
        return make_predictor(self, model, options)

    def sync_model(self, model: Any) -> None:
        """Gives every worker of a run the weights of rank 0. All must call it."""
        _ranks.sync_model(model)

    def broadcast_return(self, fn: Callable[[], T]) -> T:
        """Calls `fn` on rank 0 alone, and gives every worker its result or its failure."""
        return _ranks.from_first(fn)

    def is_coordinator(self) -> bool:
        """Whether this is rank 0, or a process outside any process group."""
        return _ranks.rank() == 0

    def supports_batch_size_tuning(self) -> bool:
        """Whether `tune_batch_size` can be used."""
        return True

    def tune_batch_size(
        self,
        evaluator_cls: Callable[[], Any],
        dataset_len: int,
        *,
        max_batch_size: int | None = None,
        max_trials: int = 20,
        preserve: Sequence[Any] = (),
    ) -> int:
        """The fastest batch size that ran with memory to spare. It is the same on all ranks.

        Args:
            evaluator_cls: Makes a `BatchSizeEvaluator`, where training would run.
            dataset_len: A batch is at most a fifth of this.
            max_batch_size: A further limit.
            max_trials: The most powers of two to try.
            preserve: Models and optimizers that the steps change. They are restored afterwards.
        """
        if not self.supports_batch_size_tuning():
            raise UsageError(f"{type(self).__name__} cannot tune the batch size", hint="set one")
        limits = dataset_len, max_batch_size, max_trials
        return self._on_a_worker(partial(_tuning.tune, evaluator_cls, *limits, preserve))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    # A backend that runs work elsewhere overrides the methods below.

    @property
    def _sends_work(self) -> bool:
        return self.capabilities.distributed

    def _nodes(self) -> list[dict[str, float]]:
        return [{"cpus": native.usable_cpus(), "gpus": _devices.num_gpus()}]

    def _workers(self) -> dict[str, Any]:
        return native.plan_workers(self._nodes(), {"num_workers": self.num_training_workers})

    def _set_up_torch(self, settings: _devices.TorchSettings) -> None:
        settings.apply()

    def _reader(
        self, map_fn: Callable[[bytes], Any] | None, settings: dict[str, Any]
    ) -> _files.FileReader:
        return _files.FileReader(
            map_fn, {"options": dict(self.storage.datasets) or None} | settings
        )

    def _read(
        self, paths: Iterable[Any], reader: _files.FileReader, size: int | None, *, is_ahead: bool
    ) -> Iterator[Any]:
        return reader.stream(paths, native.usable_cpus())

    def _read_dataset(
        self, column: Column, reader: _files.FileReader, size: int | None, on_error: OnError
    ) -> Column:
        raise _needs_ray()

    def _transform(
        self, frame: Frame, batch_size: int, factory: TransformFactory, name: str | None
    ) -> Frame:
        if _frames.is_ray(frame):
            raise _needs_ray()
        if not _frames.is_pandas(frame):
            frame = _frames.to_arrow(frame)
        if len(frame) == 0:
            return frame.copy() if _frames.is_pandas(frame) else frame
        return _batches.join(_batches.BatchTransform(factory, batch_size, name)(frame))

    def _train(
        self, trainer: Trainer, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> TrainingResult:
        return train_here(trainer, args, kwargs)

    def _on_a_worker(self, work: Callable[[], T]) -> T:
        return work()


def _needs_ray() -> UsageError:
    return UsageError(
        "this backend works in one process, and was given a Ray dataset",
        hint="use a `RayBackend`, or bring the rows here with `df_engine.compute`",
    )
