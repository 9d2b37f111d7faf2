"""What a preprocessed result depends on, as the parts of a cache key."""

import copyreg
import dataclasses
import enum
import inspect
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainio._native.backend import fingerprint
from trainio._secrets import may_be_secret
from trainio._tokenizer import Tokenizer
from trainio._values import StrPath, is_url, logger
from trainio.backend import _batches, _frames
from trainio.backend._credentials import Credentials
from trainio.backend._frames import Column, Frame
from trainio.errors import TrainioError, UsageError

_ROWS_PER_HASH = 1 << 16


@dataclass(frozen=True)
class NamedFiles:
    """An input keyed by the content of the files that a column names. The build gets the column."""

    column: Column


@dataclass(frozen=True)
class Describer:
    """Turns inputs and settings into plain values that differ whenever their content does."""

    hash_path: Callable[[StrPath], str]
    hash_files: Callable[[Column], Iterable[str | None]]

    def input(self, name: str, value: Any) -> Any:
        """Like `setting`, but every string, at any depth, is treated as a path."""
        return _Inputs(self).describe(name, value)

    def setting(self, name: str, value: Any) -> Any:
        """Describes a value that the caller gave. One whose content is unknown is refused."""
        return _Settings(self).describe(name, value)

    def function(self, name: str, function: Any) -> Any:
        """Describes a function's code and the values it uses, following helpers in its module."""
        if not (_is_function(function) or inspect.ismethod(function)):
            raise UsageError(f"`{name}` must be a function, not a {type(function).__name__}")
        return self.setting(name, function)


class _Settings:
    def __init__(self, describer: Describer) -> None:
        self._describer = describer

    def describe(self, name: str, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            content = _Named(self._describer, None).describe(name, value.value)
            return f"{type(value).__qualname__}.{value.name} {_hash_of(content)}"
        if isinstance(value, str):
            return self._text(name, value)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            if may_be_secret(name, value):
                return _hash_of(value)
            is_exact_in_json = abs(value) < 2**63 and math.isfinite(value)
            return value if is_exact_in_json else {"number": repr(value)}
        return self._compound(name, value)

    def _text(self, name: str, text: str) -> Any:
        return _hash_of(str.__str__(text)) if may_be_secret(name, text) else text

    def _path(self, path: Any) -> Any:
        return self._describer.hash_path(path)

    def _compound(self, name: str, value: Any) -> Any:
        if isinstance(value, Credentials):
            return "credentials"
        if isinstance(value, Mapping):
            parts = self._parts(name, {self._label(key): item for key, item in value.items()})
            # Cache keys ignore the order of entries, but it matters in a dict such as a label map.
            return parts | {"<order>": _hash_of(list(parts))}
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self._parts(name, value._asdict()) | {"<type>": _name_of(type(value))}
        if isinstance(value, list | tuple):
            return self._sequence(name, value)
        if isinstance(value, set | frozenset):
            return {"set": sorted((self.describe(name, item) for item in value), key=repr)}
        if isinstance(value, os.PathLike):
            return self._path(value)
        if isinstance(value, bytes | bytearray):
            return fingerprint(bytes(value))
        if isinstance(value, NamedFiles):
            files = _hash_of(list(self._describer.hash_files(value.column)))
            return {"files": files, "names": _hash_names(value.column)}
        if _frames.is_frame(value) or _frames.is_column(value):
            return _hash_frame(value)
        if isinstance(value, Tokenizer):
            return _hash_of((value.fingerprint, value.special_tokens, value.chat_templates))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {it.name: getattr(value, it.name, None) for it in dataclasses.fields(value)}
            return self._parts(name, fields) | {"<type>": _name_of(type(value))}
        if _frames.is_numpy(value):
            return self._array(name, value)
        if isinstance(value, partial):
            bound = _Settings(self._describer) if isinstance(self, _Inputs) else self
            arguments = bound._parts(name, {"<arguments>": value.args, **value.keywords})
            return {"<function>": self.describe(name, value.func)} | arguments
        if inspect.ismethod(value):
            return self._parts(name, {"<function>": value.__func__, "self": value.__self__})
        return self._other(name, value)

    def _other(self, name: str, value: Any) -> Any:
        if inspect.isfunction(value):
            return _Named(self._describer, value.__module__).function(name, value)
        raise UsageError(
            f"`{name}` is a {type(value).__name__}, whose content cannot go into a cache key",
            hint="give plain values, paths, frames or a trainio.Tokenizer, and build it from those",
        )

    def _label(self, key: Any) -> str:
        if isinstance(key, str):
            return _hash_of(key) if is_url(key) else str.__str__(key)
        if key is None or isinstance(key, int | float):
            return f"<{key!r}>"
        return f"<{_hash_of(_Named(self._describer, None).describe('key', key))}>"

    def _parts(self, name: str, parts: Mapping[str, Any]) -> dict[str, Any]:
        return {label: self.describe(f"{name}.{label}", item) for label, item in parts.items()}

    def _sequence(self, name: str, items: Any) -> Any:
        return [self.describe(name, item) for item in items]

    def _array(self, name: str, array: Any) -> Any:
        if array.dtype.hasobject or hasattr(array, "mask"):
            content = self.describe(name, array.tolist())
        elif array.ndim == 0 and array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
            return self.describe(name, array.item())
        else:
            content = fingerprint(array.tobytes())
        return _hash_of((str(array.dtype), array.shape, content))


class _Inputs(_Settings):
    def _text(self, name: str, text: str) -> Any:
        return self._path(text)

    def _sequence(self, name: str, items: Any) -> Any:
        return self._parts(name, {str(place): item for place, item in enumerate(items)})


class _Named(_Settings):
    """Describes values that a function refers to. It refuses none, and hashes all but numbers."""

    def __init__(self, describer: Describer, module: str | None) -> None:
        super().__init__(describer)
        self._module = module
        # The value is kept alive so that its `id` is not reused.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def function(self, name: str, function: Any) -> dict[str, Any]:
        self._seen[id(function)] = function, _name_of(function)
        parts = self._parts(name, _named_by(function))
        hidden = {
            label: part if isinstance(part, int | float) else _hash_of(part)
            for label, part in parts.items()
        }
        return {"<code>": _hash_of(_code_parts(function.__code__))} | hidden

    def _text(self, name: str, text: str) -> Any:
        return str.__str__(text)

    def _path(self, path: Any) -> Any:
        # The function may write to this path, so the key has its name and not its content.
        return {"path": str(path)}

    def _compound(self, name: str, value: Any) -> Any:
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"<an enclosing {type(value).__qualname__}>"
            is_exported = inspect.isroutine(value) and _is_bound_and_exported(value)
            parts = value.__qualname__ if is_exported else super()._compound(name, value)
            self._seen[id(value)] = value, _hash_of(parts)
        return self._seen[id(value)][1]

    def _other(self, name: str, value: Any) -> Any:
        if inspect.ismodule(value) or isinstance(value, type):
            return _name_of(value)
        if inspect.isfunction(value):
            # A nested function or a lambda has no name that identifies it.
            is_followed = value.__module__ == self._module or "<" in value.__qualname__
            return self.function(name, value) if is_followed else _name_of(value)
        if type(value).__module__.startswith("trainio.backend") or hasattr(value, "_sends_work"):
            return "a backend"
        if inspect.isfunction(wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            return self.describe(name, wrapped)
        try:
            return self._sequence(name, _contents(value))
        except (TrainioError, OSError):
            raise
        except Exception:
            # An object that pickle refuses may raise anything.
            kind = type(value).__name__
            logger.warning("`%s` is a %s, whose content is not in the cache key", name, kind)
            return _name_of(type(value))


def _contents(value: Any) -> list[Any]:
    """What pickle would store: a constructor, its arguments, the state and the items."""
    if _frames.is_torch(value):
        # A tensor's pickle holds a memory address, so use its bytes instead.
        flat = value.detach().cpu().to_dense().contiguous().flatten()
        content = flat.view(sys.modules["torch"].uint8).numpy()
        return [str(value.dtype), list(value.shape), content]
    reduce = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return [getattr(value, "__module__", None), recipe]
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]


def _is_function(value: Any) -> bool:
    return inspect.isfunction(value) or isinstance(value, partial)


def _is_bound_and_exported(method: Any) -> bool:
    """Whether a bound method is a module export, like `random.shuffle`, whose state is ignored."""
    owner = getattr(method, "__self__", None)
    return getattr(sys.modules.get(type(owner).__module__), method.__name__, None) is method


def _name_of(value: Any) -> str:
    return value.__name__ if inspect.ismodule(value) else f"{value.__module__}.{value.__qualname__}"


def _hash_names(column: Column) -> str:
    if _frames.is_ray(column) or _frames.is_column(column):
        return _hash_frame(column)
    return _hash_of([str(path) for path in column])


def _hash_of(value: object) -> str:
    return fingerprint(repr(value).encode())


def _code_parts(code: Any) -> list[Any]:
    """Code without file names and line numbers, so that moving a function changes nothing."""

    def constant(value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return _code_parts(value) if inspect.iscode(value) else value

    return [code.co_code, code.co_names, code.co_varnames, *map(constant, code.co_consts)]


def _global_names(code: Any) -> set[str]:
    inner = (_global_names(it) for it in code.co_consts if inspect.iscode(it))
    return set(code.co_names).union(*inner)


def _named_by(function: Any) -> dict[str, Any]:
    names = _global_names(function.__code__) & function.__globals__.keys()
    named = {name: function.__globals__[name] for name in sorted(names)}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            named[name] = cell.cell_contents
    return named | {"<defaults>": [function.__defaults__, function.__kwdefaults__]}


def _hash_frame(frame: Frame) -> str:
    if _frames.is_ray(frame):
        options = {"batch_size": _ROWS_PER_HASH, "batch_format": "pyarrow"}
        return _hash_of(list(map(_hash_table, _frames.ordered(frame).iter_batches(**options))))
    try:
        tables = [_frames.to_arrow(frame)]
        if _frames.is_pandas(frame) or _frames.is_series(frame):
            tables.append(_frames.to_arrow(frame.index.to_frame(index=False)))
    except _frames.arrow().ArrowException:
        return fingerprint(pickle.dumps(frame))
    parts = (part for table in tables for part in _batches.slices(table, _ROWS_PER_HASH))
    return _hash_of([str(tables[0].schema), *map(_hash_table, parts)])


def _hash_table(table: Frame) -> str:
    import numpy as np

    # The copy has none of the chunks and offsets by which equal tables differ.
    table = table.take(np.arange(len(table))).combine_chunks()
    sink = _frames.arrow().BufferOutputStream()
    with _frames.arrow("pyarrow.ipc").new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return fingerprint(sink.getvalue().to_pybytes())
