"""Reading the files that a column names, in one process. On Ray, each worker runs this."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from traceback import format_tb
from typing import Any

from trainio import storage
from trainio._pickling import AllSecrets
from trainio.backend import _frames
from trainio.backend._frames import Column
from trainio.errors import UsageError

# A thread takes up to this many files at a time: enough to amortise the hand-over, and few enough
# to bound memory.
_CHUNK_ROWS, _CHUNK_BYTES = 32, 4 << 20
_ROOTED = re.compile(r"/|[A-Za-z][^/:]*://")


@dataclass(frozen=True)
class FileReader:
    """Reads files and maps their bytes. A row that fails holds its exception."""

    map_fn: Callable[[bytes], Any] | None
    settings: Mapping[str, Any] = field(repr=False)

    def stream(self, paths: Iterable[Any], num_threads: int = 1) -> Iterator[Any]:
        contents = storage.iter_files(paths, on_error="report", **self.settings)
        if self.map_fn is None:
            return contents
        return self._map_ahead(contents, num_threads) if num_threads > 1 else self._map(contents)

    def _map(self, contents: Iterable[Any]) -> Iterator[Any]:
        assert self.map_fn is not None
        for content in contents:
            if content is None or isinstance(content, Exception):
                yield content
                continue
            try:
                value = self.map_fn(content)
            except Exception as error:
                value = error
            yield value

    def _map_ahead(self, contents: Iterator[Any], num_threads: int) -> Iterator[Any]:
        running: deque[Future[list[Any]]] = deque()
        pool = ThreadPoolExecutor(num_threads, "trainio-map")
        try:
            while chunk := next_chunk(contents, _CHUNK_ROWS, _CHUNK_BYTES):
                running.append(pool.submit(lambda rows: list(self._map(rows)), chunk))
                if len(running) > 2 * num_threads:
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def next_chunk(contents: Iterator[Any], max_rows: int, max_bytes: int) -> list[Any]:
    chunk, num_bytes = [], 0
    for content in contents:
        chunk.append(content)
        num_bytes += size_of(content)
        if len(chunk) == max_rows or num_bytes >= max_bytes:
            break
    return chunk


def size_of(value: Any) -> int:
    """The bytes of a file, a text or an array. Anything else counts as small."""
    return len(value) if isinstance(value, bytes | str) else int(getattr(value, "nbytes", 0))


def check_on_error(on_error: str) -> None:
    if on_error not in ("raise", "report"):
        raise UsageError(f'`on_error` is "raise" or "report", not {on_error!r}')


def raising(results: Iterable[Any], *, knows_rows: bool = True) -> Iterator[Any]:
    """The results up to the first failure, which is raised."""
    for row, result in enumerate(results):
        if isinstance(result, Exception):
            if knows_rows:
                result.add_note(f"This is from row {row} of the column.")
            raise result
        yield result


def paths_of(column: Column) -> Iterator[Any]:
    """The cells of any column, lazily where the column is lazy."""
    if _frames.is_ray(column):
        for table in _frames.blocks_of(column):
            yield from table[_frames.only_column(table)].to_pylist()
    elif _frames.is_column(column):
        yield from _frames.values_of(column)
    else:
        yield from map(_frames.none_if_null, _frames.iter_column(column))


def values_and_errors(results: list[Any]) -> tuple[Column, Column]:
    """Two Arrow arrays, since Arrow cannot hold an exception."""
    values = [None if isinstance(it, Exception) else it for it in results]
    errors = [f"{type(it).__name__}: {it}" if isinstance(it, Exception) else None for it in results]
    return _frames.arrow_column(values), _frames.arrow().array(errors, "string")


class Portable:
    """A reader for another machine, with this process's credentials and working folder."""

    def __init__(self, reader: FileReader) -> None:
        options = storage.portable_options(reader.settings["options"])
        self._reader = replace(reader, settings={**reader.settings, "options": options})
        self._folder = Path.cwd()
        self._secrets = AllSecrets()

    def stream(self, paths: list[Any]) -> Iterator[Any]:
        for result in self._reader.stream(map(self._absolute, paths)):
            if isinstance(result, Exception) and result.__traceback__:
                # A pickled exception loses its traceback.
                result.add_note("".join(["On the worker:\n", *format_tb(result.__traceback__)]))
            yield result

    def _absolute(self, path: Any) -> Any:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        is_relative = isinstance(name, str) and name and not _ROOTED.match(name)
        return f"{self._folder}/{name}" if is_relative else path
