"""What a preprocessed result depends on, as the parts of a cache key."""

import dataclasses
import enum
import inspect
import math
import os
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainio._native.backend import fingerprint
from trainio._tokenizer import Tokenizer
from trainio._values import StrPath
from trainio.backend import _batches, _frames
from trainio.backend._credentials import Credentials
from trainio.backend._frames import Column, Frame
from trainio.errors import UsageError

_ROWS_PER_HASH = 1 << 16
# A key is stored and quoted, so what is under such a name goes in as its hash.
_SECRET = re.compile(
    r"secret|password|credential|(^|(api|access|account|hf|sas|session)_)(key|token)$"
)


@dataclass(frozen=True)
class NamedFiles:
    """An input that stands for the files that a column names. The build is given the column."""

    column: Column


@dataclass(frozen=True)
class Describer:
    """Turns inputs and settings into plain values that differ whenever their content does."""

    hash_path: Callable[[StrPath], str]
    hash_files: Callable[[Column], Iterable[str | None]]

    def input(self, name: str, value: Any) -> Any:
        """As `setting`, but text is a path."""
        if isinstance(value, str):
            return self.hash_path(value)
        if isinstance(value, list | tuple):
            return {str(at): self.input(name, item) for at, item in enumerate(value)}
        return self.setting(name, value)

    def setting(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and _SECRET.search(name.rpartition(".")[2].lower()):
            return _hash_of(value)
        if isinstance(value, enum.Enum):
            return f"{type(value).__qualname__}.{value.name}"
        if isinstance(value, str):
            return _hash_of(value) if "://" in value and re.search("[@?]|=.*://", value) else value
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            is_exact_in_json = abs(value) < 2**63 and math.isfinite(value)
            return value if is_exact_in_json else {"number": repr(value)}
        if isinstance(value, Credentials):
            return "credentials"
        if isinstance(value, Mapping):
            keys = (key if isinstance(key, str) else f"<{key!r}>" for key in value)
            items = zip(keys, value.values(), strict=True)
            return {key: self.setting(f"{name}.{key}", item) for key, item in items}
        if isinstance(value, list | tuple):
            return [self.setting(name, item) for item in value]
        if isinstance(value, set | frozenset):
            return {"set": sorted((self.setting(name, item) for item in value), key=repr)}
        return self._content(name, value)

    def _content(self, name: str, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return self.hash_path(value)
        if isinstance(value, bytes):
            return fingerprint(value)
        if isinstance(value, NamedFiles):
            files = _hash_of(list(self.hash_files(value.column)))
            return {"files": files, "names": _hash_names(value.column)}
        if _frames.is_frame(value) or _frames.is_column(value):
            return _hash_frame(value)
        if isinstance(value, Tokenizer):
            return _hash_of((value.fingerprint, value.special_tokens, value.chat_templates))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
            return self.setting(name, fields)
        if type(value).__module__ == "numpy":
            plain = value.tolist()
            return _hash_of((str(value.dtype), plain)) if value.ndim else self.setting(name, plain)
        if inspect.isfunction(value) or isinstance(value, partial):
            return self.function(name, value)
        raise UsageError(
            f"`{name}` is a {type(value).__name__}, whose content cannot go into a cache key\n\n"
            "hint: give plain values, paths, frames or a trainio.Tokenizer, and build it from those"
        )

    def function(self, name: str, function: Any, seen: tuple[Any, ...] = ()) -> dict[str, Any]:
        """Its code, the plain values that it names, and likewise the functions of its module."""
        if isinstance(function, partial):
            bound = {"arguments": function.args, "keywords": function.keywords}
            return self.function(name, function.func, seen) | self.setting(name, bound)
        if inspect.ismethod(function):
            owner = {"self": self.setting(f"{name}.self", function.__self__)}
            return self.function(name, function.__func__, seen) | owner
        if not inspect.isfunction(function):
            raise UsageError(f"`{name}` must be a function, not a {type(function).__name__}")
        parts: dict[str, Any] = {"<code>": _hash_of(_code_parts(function.__code__))}
        for label, value in _named_by(function).items():
            if inspect.isfunction(value) and value.__module__ == function.__module__:
                if value not in (*seen, function):
                    parts[label] = self.function(label, value, (*seen, function))
            elif _is_data(value):
                # Nobody chose these to be stored, so no text of theirs is.
                plain = self.setting(label, value)
                parts[label] = plain if isinstance(plain, int | float) else _hash_of(plain)
        return parts


def _hash_names(column: Column) -> str:
    if _frames.is_ray(column) or _frames.is_column(column):
        return _hash_frame(column)
    return _hash_of([str(path) for path in column])


def _hash_of(value: object) -> str:
    return fingerprint(repr(value).encode())


def _code_parts(code: Any) -> list[Any]:
    """Without file names and line numbers, so that moving a function changes nothing."""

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
    named = {name: function.__globals__[name] for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            named[name] = cell.cell_contents
    return named | {"<defaults>": [function.__defaults__, function.__kwdefaults__]}


def _is_data(value: Any) -> bool:
    """Whether a value that a function merely names is data. A path may be where it writes."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    is_plain = value is None or isinstance(value, str | bytes | int | float | enum.Enum)
    is_content = _frames.is_frame(value) or _frames.is_column(value)
    is_known = isinstance(value, Tokenizer) or type(value).__name__ == "ndarray"
    return is_plain or is_content or is_known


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
