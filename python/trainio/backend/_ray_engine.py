"""The frame engine of a cluster: lazy Ray datasets, whose blocks are Arrow tables."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from trainio import storage
from trainio._extras import require
from trainio.backend import _batches, _cluster, _engine, _frames, _parquet, _ray_tasks
from trainio.backend._credentials import StorageRoles
from trainio.backend._engine import FrameEngine
from trainio.backend._frames import Column, Frame, ordered

_BLOCK_BYTES = 64 << 20
_SORT_KEY = "__trainio_order__"


class RayDataEngine(FrameEngine):
    """Frames on a cluster. They have no index, and a column is a dataset of one column.

    Parquet is written as a folder with a file for each part, which the workers must see.
    Inside a worker, this is the pandas engine.

    Args:
        join: Joins the cluster, and gives its number of CPUs.
        roles: The credentials.
    """

    partitioned = True

    def __init__(self, join: Callable[[], int], roles: StorageRoles | None = None) -> None:
        super().__init__(roles)
        self._join = join

    def __getattribute__(self, name: str) -> Any:
        # A worker that waited for tasks could hold the very CPUs that they need. An engine also
        # reaches workers inside datasets and closures, so it must check for itself.
        if _ray_tasks.is_worker() and name[0] != "_" and name != "to_ray_dataset":
            return getattr(_engine.PandasEngine(self._roles), name)
        return super().__getattribute__(name)

    def parallelize(self, data: Frame) -> Frame:
        return self.to_ray_dataset(data)

    def to_ray_dataset(self, frame: Frame) -> Frame:
        num_cpus = self._join()
        if _frames.is_ray(frame):
            return ordered(frame)
        table = _frames.to_arrow(_engine.as_series(frame) if isinstance(frame, list) else frame)
        table = _frames.tensors().for_ray(table)
        num_blocks = max(num_cpus, -(-table.nbytes // _BLOCK_BYTES))
        blocks = list(_batches.slices(table, max(-(-len(table) // num_blocks), 1)))
        return ordered(_ray_data().from_arrow(blocks or [table]))

    def map_partitions(self, frame: Frame, map_fn: Callable[[Frame], Frame]) -> Frame:
        return self._map(frame, lambda table: map_fn(_frames.to_pandas(table).copy()))

    def map_objects(self, column: Column, map_fn: Callable[[Any], Any]) -> Column:
        return self._map(column, lambda it: _engine.map_cells(_engine.as_series(it), map_fn))

    def apply_objects(self, frame: Frame, apply_fn: Callable[[dict[str, Any]], Any]) -> Column:
        return self._map(frame, lambda table: _engine.map_rows(_frames.to_pandas(table), apply_fn))

    def reduce_objects(self, column: Column, reduce_fn: Callable[[Column], Any]) -> Any:
        def reduce_part(table: Frame) -> Frame:
            result = pickle.dumps(reduce_fn(_engine.as_series(table)))
            return _frames.arrow().table({"value": [result]})

        rows = self._map(column, reduce_part).take_all()
        return reduce_fn(_engine.as_series([pickle.loads(row["value"]) for row in rows]))

    def concat(self, frames: Sequence[Frame]) -> Frame:
        first, *others = map(self.parallelize, frames)
        if not others:
            return first
        # Ray's `union` takes a block from each dataset in turn.
        blocks = [block for it in (first, *others) for block, _ in _filled_blocks(self.persist(it))]
        return ordered(_ray_data().from_arrow_refs(blocks)) if blocks else first

    def num_rows(self, frame: Frame) -> int:
        return int(self.parallelize(frame).count()) if _frames.is_ray(frame) else len(frame)

    def persist(self, frame: Frame) -> Frame:
        return ordered(self.parallelize(frame).materialize())

    def repartition(self, frame: Frame, num_partitions: int) -> Frame:
        count = _frames.check_count("num_partitions", num_partitions)
        return ordered(self.parallelize(frame).repartition(count))

    def remove_empty_partitions(self, frame: Frame) -> Frame:
        blocks = [block for block, _ in _filled_blocks(self.persist(frame))]
        return ordered(_ray_data().from_arrow_refs(blocks)) if blocks else self.parallelize(frame)

    def _map(self, frame: Frame, change: Callable[[Frame], Frame]) -> Frame:
        def map_block(table: Frame) -> Frame:
            return _ray_tasks.as_block(change(table)) if len(table) else table

        options = {"batch_size": None, "batch_format": "pyarrow"}
        return ordered(self.parallelize(frame).map_batches(map_block, **options))

    def _cut(self, frame: Frame, places: list[int]) -> list[Frame]:
        # Ray refuses an empty list of indices.
        return list(map(ordered, frame.split_at_indices(places))) if places else [frame]

    def _sort_by(self, frame: Frame, keys: Any) -> Frame:
        if len(keys) == 0:
            return frame
        add_keys, blocks, start = _cluster.import_ray().remote(_with_keys), [], 0
        for block, num_rows in _filled_blocks(frame):
            blocks.append(add_keys.remote(block, keys[start : start + num_rows]))
            start += num_rows
        keyed = ordered(_ray_data().from_arrow_refs(blocks))
        return self._map(keyed.sort(_SORT_KEY), lambda table: table.drop_columns(_SORT_KEY))

    def _write(self, frame: Frame, path: Any) -> None:
        dataset, ray = self.parallelize(frame), _cluster.import_ray()
        write = ray.remote(lambda block, file: _parquet.write_table(_frames.to_arrow(block), file))
        with _parquet.new_folder(storage.Path(path).portable()) as folder:
            bundles, parts = dataset.iter_internal_ref_bundles(), {}
            for number, block in enumerate(block for it in bundles for block in it.block_refs):
                name = f"part-{number:06d}.parquet"
                parts[name] = write.remote(block, folder / name)
            with _ray_tasks.plain_errors():
                ray.get(list(parts.values()))
            _parquet.check_parts(folder, list(parts))

    def _read(self, files: list[Any]) -> Frame:
        self._join()
        files = [storage.Path(file).portable() for file in files]

        def read_files(numbers: Frame) -> Frame:
            tables = [_parquet.read_table(files[number]) for number in numbers["id"].to_pylist()]
            return _frames.concat_tables(tables)

        return self._map(_ray_data().range(len(files), override_num_blocks=len(files)), read_files)


def _filled_blocks(dataset: Frame) -> list[tuple[Any, int]]:
    """A reference to each non-empty block, with its row count."""
    bundles = dataset.iter_internal_ref_bundles()
    pairs = (pair for it in bundles for pair in zip(it.block_refs, it.metadata, strict=True))
    return [(block, about.num_rows) for block, about in pairs if about.num_rows]


def _with_keys(block: Frame, keys: Any) -> Frame:
    return _frames.to_arrow(block).append_column(_SORT_KEY, _frames.arrow().array(keys))


def _ray_data() -> Any:
    return require("ray.data", needed_by="frames on Ray", install="trainio[ray]")
