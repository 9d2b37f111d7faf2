"""Reading and transforming on Ray's workers, with results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

from trainio.backend import _batches, _cluster, _files, _frames
from trainio.backend._batches import TransformFactory
from trainio.backend._devices import TorchSettings
from trainio.backend._frames import Column, Frame
from trainio.errors import ClusterError

T = TypeVar("T")

# The target bytes and the most files per task, and the files per task until sizes are known.
_TASK_BYTES, _MAX_TASK_ROWS, _FIRST_TASK_ROWS = 64 << 20, 1024, 8
# Each worker gets about this many parts of a frame, so that a slow worker delays little.
_PARTS_PER_WORKER = 4
_MAX_RETRIES = 3

_is_worker = False


def is_worker() -> bool:
    """Whether this process was started for one of our trainers, transforms or searches."""
    return _is_worker


def become_worker(settings: TorchSettings) -> None:
    """Marks this process as a worker. It must exit with its work, or Ray would reuse it."""
    global _is_worker
    _is_worker = True
    if settings != TorchSettings():
        settings.apply()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raises a worker's exception as the local backend would, with Ray's traceback as its cause."""
    errors = _cluster.import_ray().exceptions
    try:
        yield
    except errors.RayTaskError as error:
        raise error.cause from error
    except (errors.RayActorError, errors.WorkerCrashedError, errors.ObjectLostError) as error:
        raise ClusterError(
            f"a Ray worker was lost {_MAX_RETRIES + 1} times over the same work",
            hint="it may be running out of memory; use smaller batches, or give `file_size`",
        ) from error


def run_alone(work: Callable[[], T], each: Mapping[str, float], settings: TorchSettings) -> T:
    """Runs `work` in a process of its own, sized as one worker, which then ends."""

    def run() -> T:
        become_worker(settings)
        return work()

    ray = _cluster.import_ray()
    task = ray.remote(**_amounts(each), max_calls=1, max_retries=_MAX_RETRIES)(run)
    with plain_errors():
        result: T = ray.get(task.remote())
    return result


def _amounts(each: Mapping[str, float]) -> dict[str, float]:
    return {"num_cpus": each["cpus"], "num_gpus": each["gpus"]}


def _rows_per_task(file_size: float) -> int:
    return int(min(max(_TASK_BYTES // max(file_size, 1), 1), _MAX_TASK_ROWS))


def read(
    paths: Iterable[Any],
    reader: _files.FileReader,
    file_size: int | None,
    num_cpus: int,
    *,
    is_ahead: bool,
) -> Iterator[Any]:
    ray, size = _cluster.import_ray(), _rows_per_task(file_size) if file_size else _FIRST_TASK_ROWS
    share = -(-len(paths) // num_cpus) if isinstance(paths, Sized) else _MAX_TASK_ROWS
    task = ray.remote(max_retries=_MAX_RETRIES, scheduling_strategy="SPREAD")(_read_part)
    shared, remaining = ray.put(_files.Portable(reader)), iter(paths)
    running: deque[Any] = deque()
    # Reads that the caller abandons are left to finish, since `ray.cancel` can end this process.
    while True:
        while len(running) < (2 * num_cpus if is_ahead else 1):
            if not (part := list(islice(remaining, min(size, share)))):
                break
            running.append(task.remote(shared, part))
        if not running:
            return
        with plain_errors():
            results = ray.get(running.popleft())
        if not file_size:
            mean_size = sum(map(_files.size_of, results)) / len(results)
            # Grow gradually, so that a run of nulls is not mistaken for small files.
            size = min(_rows_per_task(mean_size), 4 * len(results))
        yield from results


def _read_part(reader: _files.Portable, paths: list[Any]) -> list[Any]:
    return list(reader.stream(paths))


def read_dataset(
    column: Column, reader: _files.FileReader, file_size: int | None, on_error: str
) -> Column:
    """A lazy dataset, so no path and no byte passes through this process."""
    portable = _files.Portable(reader)

    def read_files(table: Frame) -> Iterator[Frame]:
        name = _frames.only_column(table)
        results = portable.stream(table[name].to_pylist())
        if on_error == "raise":
            results = _files.raising(results, knows_rows=False)
        while part := _files.next_chunk(results, _MAX_TASK_ROWS, _TASK_BYTES):
            if on_error == "raise":
                yield as_block(_frames.object_series(part, name=name).to_frame())
            else:
                columns = list(_files.values_and_errors(part))
                yield as_block(_frames.arrow().table(columns, [name, "error"]))

    options = {"batch_size": _rows_per_task(file_size or 1), "batch_format": "pyarrow"}
    return _frames.ordered(_frames.ordered(column).map_batches(read_files, **options))


def as_block(frame: Frame) -> Frame:
    """The frame as an Arrow block, or unchanged if it has cells that only pickle can carry."""
    try:
        return _frames.tensors().for_ray(_frames.to_arrow(frame))
    except _frames.arrow().ArrowException:
        return frame


class _Transformer:
    """An actor that builds the transform once.

    It does so in its first call, because Ray reports a failed constructor as a lost actor.
    """

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._transform: _batches.BatchTransform | None = None

    def apply(self, frame: Frame | None) -> list[Frame]:
        if self._transform is None:
            become_worker(self._pool.settings)
            self._transform = _batches.BatchTransform(*self._pool.transform_arguments)
        return [] if frame is None else self._transform(frame)

    def __call__(self, table: Frame) -> Frame:
        batches = self.apply(_frames.to_pandas(table))
        return as_block(_batches.join(batches)) if batches else table


@dataclass(frozen=True)
class Pool:
    """Up to `size` actors, each with the resources `each`, which exit when the work is done."""

    each: Mapping[str, float]
    size: int
    settings: TorchSettings
    transform_arguments: tuple[TransformFactory, int, str | None]

    def transform_dataset(self, dataset: Frame) -> Frame:
        from ray.data import ActorPoolStrategy

        transformed = _frames.ordered(dataset).map_batches(
            _Transformer,
            fn_constructor_args=(self,),
            batch_size=self.transform_arguments[1],
            batch_format="pyarrow",
            compute=ActorPoolStrategy(min_size=1, max_size=self.size),
            **_amounts(self.each),
        )
        return _frames.ordered(transformed)

    def transform(self, frame: Frame) -> Iterator[Frame]:
        """The transformed batches of a frame in memory, cut where the local backend cuts them."""
        ray, batch_size = _cluster.import_ray(), self.transform_arguments[1]
        num_batches = -(-len(frame) // batch_size)
        part_size = -(-num_batches // (self.size * _PARTS_PER_WORKER)) * batch_size
        parts = enumerate(_batches.slices(frame, part_size))
        retries = {"max_restarts": _MAX_RETRIES, "max_task_retries": _MAX_RETRIES}
        start = ray.remote(**_amounts(self.each), **retries)(_Transformer).remote
        shared = ray.put(self)
        actors = [start(shared) for _ in range(min(self.size, num_batches))]
        # An actor gets rows only once it is up, since a busy cluster may never start them all.
        running: dict[Any, tuple[Any, int | None]] = {
            actor.apply.remote(None): (actor, None) for actor in actors
        }
        results: dict[int, list[Frame]] = {}
        try:
            while len(results) < -(-len(frame) // part_size):
                (done,), _ = ray.wait(list(running))
                actor, number = running.pop(done)
                with plain_errors():
                    batches = ray.get(done)
                results |= {} if number is None else {number: batches}
                for number, part in islice(parts, 1):
                    running[actor.apply.remote(part)] = actor, number
        finally:
            for actor in actors:
                ray.kill(actor)
        return chain.from_iterable(results[number] for number in sorted(results))
