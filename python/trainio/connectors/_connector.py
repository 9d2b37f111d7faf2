"""A conversion that a subclass describes, and that runs once, under a lock, and atomically."""

import dataclasses
import enum
import inspect
import math
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from trainio import _cache
from trainio._native.backend import fingerprint
from trainio._secrets import may_be_secret
from trainio._values import Report, StrPath, is_url, log_notes, name_of
from trainio.connectors._origin import Origin
from trainio.errors import UsageError
from trainio.storage import as_path

Source = TypeVar("Source")
Target = TypeVar("Target")

# An entry of the cache is a folder, and this is what `apply` makes in it: a file or a folder.
_OUTPUT = "output"
# The `Path` members that a connector forwards to its source. None of them changes the source.
_OF_PATH = {
    *("name", "stem", "suffix", "suffixes", "parent", "parents", "parts", "as_posix", "absolute"),
    *("resolve", "joinpath", "with_name", "with_suffix", "exists", "is_dir", "is_file", "stat"),
    *("iterdir", "glob", "rglob", "open", "read_text", "read_bytes"),
}


class Conversion(Report):
    """A report with `path`, `cached` and `cache_miss`, which also serves as that path."""

    def __fspath__(self) -> str:
        path: str = os.fspath(self["path"])
        return path

    def __str__(self) -> str:
        # transformers calls `str` on what it is given as a path.
        return str(self["path"])


class Connector(Generic[Source, Target]):
    """Converts the source that it is made from. A subclass writes `init` and `apply`.

    It is path-like: `str(connector)` is the source without a scheme such as `hf://`, ready for the
    library that reads it. The result is kept under a key of the source's `identity()`, the options,
    any further arguments of the constructor, and the class with its `VERSION`.

    Attributes:
        default_path: The source of a connector that is made without one.
        LOCK_TIMEOUT: The seconds to wait for another process that runs the same conversion.
        VERSION: Change it when the same source and options would give another result.
    """

    default_path: ClassVar[StrPath | None] = None
    LOCK_TIMEOUT: float = _cache.LOCK_TIMEOUT
    VERSION: ClassVar[int | str] = 1

    _origin: Origin
    _arguments: dict[str, object]
    # The Hub commit that the last key was made from, so that `fetch` gives that one.
    _pinned: Origin | None = None
    # An output inside the source's folder must not count as a change of the source.
    _output: StrPath | None = None

    def __new__(cls, path: Any = None, *args: object, **kwargs: object) -> Self:
        # Here and not in `__init__`, so that it sees the arguments of a subclass's constructor.
        self = super().__new__(cls)
        self._arguments = {str(place): it for place, it in enumerate(args, 1)} | kwargs
        source = cls.default_path if path is None else path
        if isinstance(source, str | os.PathLike):
            self._origin = origin_of(source)
        elif path is not None:
            self._arguments["0"] = path
        return self

    def __init__(self, path: StrPath | None = None) -> None:
        if path is not None:
            origin, first = origin_of(path), vars(self).get("_origin")
            if first not in (None, origin):
                # A subclass's first argument was taken for the source, and is a setting.
                self._arguments["0"] = str(first)
            self._origin = origin
        elif "_origin" not in vars(self):
            raise UsageError(f"`{type(self).__name__}` needs a path, or a `default_path`")

    def init(self) -> Target:
        """Make the target, such as an empty model. It is for `apply` to call."""
        raise NotImplementedError(f"`{type(self).__name__}` has no `init`")

    def apply(self, output_path: Path, *args: Any, **options: Any) -> StrPath | None:
        """Write the result as a file or folder at `output_path`, which does not exist yet.

        That is a temporary path, so do not store it in the result. To have the connector return a
        path inside the result, return that path.
        """
        raise NotImplementedError(f"`{type(self).__name__}` has no `apply`")

    def __call__(
        self, output_path: StrPath | None = None, overwrite: bool = False, **options: Any
    ) -> Any:
        """The result's path: `output_path`, or one in the cache. See `convert`."""
        # Not `self.convert`, which a subclass written for NeMo may have as a helper of its own.
        return Connector.convert(self, output_path, overwrite, **options)["path"]

    def convert(
        self, output_path: StrPath | None = None, overwrite: bool = False, **options: Any
    ) -> Conversion:
        """Run `apply`, unless its result exists. Concurrent callers wait for that result.

        Anything else at `output_path` is refused. With `overwrite`, the earlier result is replaced
        once the new one is complete, and other files in its folder stay.
        """
        output = None if output_path is None else as_path(output_path)
        local = self._local_source()
        with _cache.hold(local) if local else nullcontext():
            name, parts = self._key(options, output)
            folder = _cache_of(output, name, parts)
            output = None if folder else output
            with _cache.result(
                name,
                parts,
                folder=folder,
                output=output,
                overwrite=overwrite,
                sources=[local] if local else [],
                lock_timeout=self.LOCK_TIMEOUT,
            ) as result:
                within = () if output else (_OUTPUT,)
                if not result.cached:
                    if output and self._pinned and self._pinned.offline_files is not None:
                        log_notes(output, ["it is made offline, from the files that are cached"])
                    result.report = self._apply(result.aside.joinpath(*within), options)
        path = result.path
        for part in (*within, *result.report["returned"]):
            path /= part
        return Conversion(path=path, cached=result.cached, cache_miss=result.miss)

    def local_path(self, base_path: StrPath | None = None, **options: Any) -> Path:
        """Where the cache, or the one in `base_path`, keeps the result for these options."""
        return _cache.locate(*self._key(options, folder=base_path), folder=base_path)[0] / _OUTPUT

    def is_in_cache(self, base_path: StrPath | None = None, **options: Any) -> bool:
        """Whether the result for these options exists and is complete."""
        return _cache.locate(*self._key(options, folder=base_path), folder=base_path)[1]

    def identity(self) -> object:
        """Plain values that identify the source's content in the cache key.

        It is a Hub model's commit, or the fingerprint of a file or folder. A name under a scheme of
        your own stands for itself, so override this if what it names can change.
        """
        if self._origin.is_on_hub:
            self._pinned = self._origin.pinned()
            return {"commit": self._pinned.location.partition("@")[2]}
        if self._origin.scheme not in (None, "hf") and not self._local_source():
            return str(self._origin)
        source = self._origin.fetch(list)
        return _cache.fingerprint(source, output=self._output)

    def fetch(self, *patterns: str) -> StrPath:
        """The source's path. For a Hub model, a folder with the files that match any pattern."""
        wanted = patterns or ("*",)
        folder = (self._pinned or self._origin).fetch(
            lambda names: (name for name in names if any(fnmatch(name, it) for it in wanted))
        )
        if self._pinned:
            # Asking by the revision's name records its commit for offline use.
            self._origin.fetch(lambda names: ())
        return folder

    @cached_property
    def uri(self) -> str:
        """The source with its scheme."""
        return str(self._origin) if self._origin.scheme else self._origin.location

    def _local_source(self) -> str | None:
        location = self._origin.location
        return location if not self._origin.is_on_hub and as_path(location).exists() else None

    def _key(
        self,
        options: Mapping[str, object],
        output: StrPath | None = None,
        folder: StrPath | None = None,
    ) -> tuple[str, dict[str, object]]:
        self._output = output
        kind, settings = type(self), {}
        for name, parameter in inspect.signature(self.apply).parameters.items():
            if parameter.default is not parameter.empty:
                with suppress(UsageError):
                    settings[name] = _plain(name, parameter.default)
        settings |= {name: _plain(name, value) for name, value in options.items()}
        title = f"{kind.__name__} {self._origin}"
        parts: dict[str, object] = {
            "source": _plain("identity()", self.identity()),
            "options": settings,
            "arguments": {name: _plain(name, it) for name, it in self._arguments.items()},
            "converter": {"class": _class_name(kind), "version": self.VERSION},
        }
        # Offline, a commit is only those of its files that the Hub's cache holds.
        files = self._pinned.offline_files if self._pinned else None
        if files is not None and not output and not _cache.locate(title, parts, folder=folder)[1]:
            parts["offline_files"] = files
        return title, parts

    def _apply(self, path: Path, options: Mapping[str, object]) -> dict[str, object]:
        returned = self.apply(path, **options)
        made = Path(os.path.normpath(returned)) if isinstance(returned, str | os.PathLike) else path
        if not (made.absolute().is_relative_to(path) and made.exists()):
            did = "wrote nothing at" if made == path else f"returned `{made}`, which is not in"
            raise UsageError(
                f"`{type(self).__name__}.apply` {did} its `output_path`",
                hint="make a file or a folder at exactly that path",
            )
        return {"returned": made.absolute().relative_to(path).parts}

    def __fspath__(self) -> str:
        return self._origin.location

    def __str__(self) -> str:
        return str(self._origin.location)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._origin)!r})"

    def __truediv__(self, name: str) -> Any:
        return self._as_path() / name

    def __getattr__(self, name: str) -> Any:
        if name in _OF_PATH:
            return getattr(self._as_path(), name)
        # This raises the real cause, also when that arose inside a property.
        return object.__getattribute__(self, name)

    def _as_path(self) -> Any:
        return as_path(self._origin.location) if is_url(self) else Path(str(self))


def origin_of(source: StrPath) -> Origin:
    """Parses a source. A connector that is given as a source keeps its scheme."""
    return source._origin if isinstance(source, Connector) else Origin.parse(source)


def _cache_of(output: StrPath | None, name: str, parts: Mapping[str, object]) -> Path | None:
    """The cache whose `local_path` is `output`, if it is one."""
    if isinstance(output, Path) and output.name == _OUTPUT and len(output.parents) > 2:
        folder = output.parents[2]
        if _cache.locate(name, parts, folder=folder)[0] == output.parent.resolve():
            return folder
    return None


def _class_name(kind: type) -> str:
    module = kind.__module__
    if module in ("__main__", "__mp_main__"):
        module = Path(getattr(sys.modules[module], "__file__", None) or "__main__").stem
    return f"{module}.{kind.__qualname__}"


def _plain(name: str, value: Any) -> object:
    """A value as it goes into a key. A path stands for its content."""
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, str | int | float) and may_be_secret(name, value):
        return fingerprint(repr(value).encode())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return _cache.fingerprint(value) if as_path(value).exists() else str(name_of(value))
    if isinstance(value, Mapping):
        return {
            key if isinstance(key, str) else repr(key): _plain(f"{name}.{key}", it)
            for key, it in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(name, item) for item in value), key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {_class_name(type(value)): _plain(name, fields)}
    if type(value).__module__.partition(".")[0] in ("torch", "numpy"):
        if hasattr(value, "tolist") and not isinstance(value, type):
            return _plain(name, value.tolist())
        if type(value).__name__.lower().endswith(("dtype", "device")):
            return str(value)
    raise UsageError(
        f"`{name}` is a {type(value).__name__}, which cannot be part of the cache's key",
        hint="give plain values, paths, types of torch or dataclasses, and build it in `apply`",
    )
