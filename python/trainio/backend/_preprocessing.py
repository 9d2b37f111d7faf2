"""Caches preprocessed frames, in the same cache as model imports."""

from __future__ import annotations

import inspect
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainio import _cache, storage
from trainio._native import __version__
from trainio._native.backend import fingerprint
from trainio._values import StrPath, logger, to_json
from trainio.backend import _frames, _parquet
from trainio.backend._frames import Frame
from trainio.backend._keys import Describer, NamedFiles
from trainio.backend._remote import RemoteInput, origin_of
from trainio.errors import UsageError

if TYPE_CHECKING:
    from trainio.backend._base import Backend

_FORMAT = {"format": "trainio.preprocessed", "version": 1, "trainio": __version__}


@dataclass(frozen=True)
class Preprocessed:
    """The result of a build, fresh or from the cache.

    Attributes:
        value: Its frame, or its dict of frames and plain values. Frames have no index.
        cached: Whether it came from the cache.
        miss: If not, what has changed since the nearest earlier build.
        unused: The settings that the build does not take, which are left out of the key.
        path: The cache entry, or `None` if the backend does not cache.
    """

    value: Any
    cached: bool
    miss: str | None
    unused: list[str]
    path: Path | None


class PreprocessingCache:
    """Builds frames once for each combination of input content, settings and code."""

    def __init__(self, backend: Backend, cache_dir: StrPath | None) -> None:
        self._backend = backend
        folder = None if cache_dir is None else backend.storage.cache.path(cache_dir)
        # Entries are always read from a local folder. A remote `cache_dir` only shares copies.
        self._folder = folder if isinstance(folder, Path) else None
        self._shared = None if isinstance(folder, Path) else folder

    def get_or_build(
        self,
        build: Callable[..., Any],
        inputs: Mapping[str, Any],
        settings: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
    ) -> Preprocessed:
        """What `build(**inputs, **settings)` gives: a frame, or a dict of frames and JSON values.

        Args:
            build: The function. It gets only the settings that it names; only those are in the key.
            inputs: Paths of files or folders, frames, tokenizers, `NamedFiles`, or lists and dicts
                of those. A URL is read with the `datasets` credentials: `build` gets a path that
                has `read_bytes` and the like, and that is a local copy to any other library.
            settings: Any configuration. Those left out count with their defaults.
            name: A miss is compared with earlier builds of this name. It defaults to `build`'s.
        """
        inputs = {label: _each(value, self._with_credentials) for label, value in inputs.items()}
        used, unused = _resolve(build, inputs, settings or {})

        def run_build() -> dict[str | None, Any]:
            given = {label: _each(value, _for_build) for label, value in inputs.items()}
            return _as_dict(build(**given, **used))

        if not self._backend.capabilities.cache_preprocessing:
            entries = {label: self._without_index(it) for label, it in run_build().items()}
            return Preprocessed(entries.get(None, entries), False, "caching is off", unused, None)
        name = name or getattr(getattr(build, "func", build), "__name__", "preprocessing")
        parts = self._key(build, inputs, used)
        with _cache.result(name, parts, folder=self._folder) as entry:
            cached = self._fill(entry, name, parts, run_build)
            miss = None if cached else entry.miss or "it has not been built before"
            if miss:
                logger.info("preprocessed `%s`: %s", name, miss)
            return Preprocessed(self._load(entry), cached, miss, unused, entry.path)

    def _with_credentials(self, value: Any) -> Any:
        value = origin_of(value)
        is_remote = isinstance(value, str | storage.Path) and not storage.Path(value).is_local
        return self._backend.storage.datasets.path(value) if is_remote else value

    def _key(
        self, build: Any, inputs: Mapping[str, Any], used: Mapping[str, Any]
    ) -> dict[str, Any]:
        describe = Describer(
            lambda path: _cache.fingerprint(path, folder=self._folder),
            lambda column: self._backend.iter_binary_files(column, _hash_content),
        )
        return _FORMAT | {
            "inputs": {label: describe.input(label, value) for label, value in inputs.items()},
            "settings": {label: describe.setting(label, value) for label, value in used.items()},
            "build": describe.function("build", build),
        }

    def _fill(
        self,
        entry: _cache.Result,
        name: str,
        parts: Mapping[str, Any],
        run_build: Callable[[], dict[str | None, Any]],
    ) -> bool:
        """Finishes `entry`, and the shared copy if there is one. True if nothing was built."""
        if self._shared is None:
            if not entry.cached:
                entry.report = _save(run_build(), entry.aside)
            entry.finish()
            return entry.cached
        output = self._shared / _cache.locate(name, parts)[0].name
        with _cache.result(name, parts, output=output) as shared:
            if shared.cached and not entry.cached:
                entry.report = shared.report
                for file in _files_of(shared.report):
                    (entry.aside / file).write_bytes((output / file).read_bytes())
            elif not entry.cached:
                entry.report = _save(run_build(), entry.aside)
            entry.finish()
            if not shared.cached:
                shared.report = entry.report
                shutil.copytree(entry.path, shared.aside, ignore=shutil.ignore_patterns(".*"))
        return entry.cached or shared.cached

    def _load(self, entry: _cache.Result) -> Any:
        """Reads the entry in this process, since a cluster's workers may not see the cache."""
        engine, entries = self._backend.df_engine, {}
        for label, content in entry.report:
            if "files" in content:
                tables = (_parquet.read_table(entry.path / file) for file in content["files"])
                frames = [engine.parallelize(table) for table in tables]
                entries[label] = engine.reset_index(engine.concat(frames))
            else:
                entries[label] = content["value"]
        return entries.get(None, entries)

    def _without_index(self, value: Any) -> Any:
        return self._backend.df_engine.reset_index(value) if _frames.is_frame(value) else value


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to an input, or to each leaf in it. Unchanged containers are not copied."""
    if isinstance(value, Mapping):
        old = dict(value)
    elif isinstance(value, list | tuple | set | frozenset):
        old = dict(enumerate(value))
    elif is_dataclass(value) and not isinstance(value, type | NamedFiles):
        old = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    else:
        return change(value)
    new = {key: _each(item, change) for key, item in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, Mapping):
        return new
    if isinstance(value, list | tuple | set | frozenset):
        return getattr(value, "_make", type(value))(new.values())
    return replace(value, **new)


def _for_build(value: Any) -> Any:
    if isinstance(value, storage.Path) and not value.is_local:
        return RemoteInput(value)
    return value.column if isinstance(value, NamedFiles) else value


def _hash_content(content: bytes) -> str:
    return fingerprint(content)


def _resolve(
    build: Callable[..., Any], inputs: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The settings that `build` takes, with its defaults, and the names of the others."""
    signature = inspect.signature(build)
    parameters = signature.parameters.values()
    takes_all = any(it.kind is it.VAR_KEYWORD for it in parameters)
    used = {it.name: it.default for it in parameters if it.default is not it.empty}
    used = {name: default for name, default in used.items() if name not in inputs}
    used |= {name: it for name, it in settings.items() if takes_all or name in signature.parameters}
    try:
        signature.bind(**inputs, **used)
    except TypeError as error:
        raise UsageError(f"the inputs and settings do not suit the build: {error}") from None
    return used, sorted(settings.keys() - used.keys())


def _as_dict(result: Any) -> dict[str | None, Any]:
    if _frames.is_frame(result):
        return {None: result}
    if not isinstance(result, Mapping) or not all(isinstance(label, str) for label in result):
        raise UsageError(
            f"a build returns a frame or a dict by name, not a {type(result).__name__}"
        )
    return dict(result)


def _save(entries: Mapping[str | None, Any], folder: Path) -> list[tuple[str | None, Any]]:
    report: list[tuple[str | None, Any]] = []
    for number, (label, value) in enumerate(entries.items()):
        if not _frames.is_frame(value):
            # Round-trip through JSON, so that a miss and a hit give the same value.
            report.append((label, {"value": json.loads(to_json(value))}))
            continue
        files: list[str] = []
        for table in _tables_of(value):
            files.append(f"{number}-{len(files):06d}.parquet")
            _parquet.write_table(table, folder / files[-1])
        report.append((label, {"files": files}))
    return report


def _tables_of(frame: Frame) -> Iterator[Frame]:
    if not _frames.is_ray(frame):
        yield _frames.to_arrow(frame)
        return
    tables = _frames.blocks_of(frame)
    yield next(tables, _frames.arrow().table({}))
    yield from tables


def _files_of(report: list[Any]) -> list[str]:
    # The report may come from another machine, so a name in it must not escape the entry.
    return [Path(file).name for _, content in report for file in content.get("files", ())]
