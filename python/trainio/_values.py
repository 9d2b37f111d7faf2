"""Converts plain values to and from the extension."""

import io
import json
import logging
import os
from collections.abc import Iterable, Mapping, MappingView, Set
from typing import Any, Self, TypeAlias

from trainio._native.storage import Location, printable, redacted
from trainio._pickling import Reduced, reduced
from trainio.errors import TrainioError, UsageError

StrPath: TypeAlias = str | os.PathLike[str]

logger = logging.getLogger("trainio")


class PrivateName(str):
    """A URL as the extension reads it, with its options. It prints without them.

    Its pickle holds no secret, unless it is for a worker.
    """

    def __new__(cls, name: str) -> Self:
        # `str(name)` would lose the options of a name that is private already.
        return super().__new__(cls, str.__str__(name))

    def __str__(self) -> str:
        return redacted(self)

    def __repr__(self) -> str:
        return repr(str(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __reduce__(self) -> Reduced:
        text = str.__str__(self)
        # A URL as the user typed it may have a password or a signed query.
        if redacted(text) != text:
            try:
                text = Location(text, None).spelled()
            except TrainioError:
                text = redacted(text)
        return reduced(PrivateName, text)


def with_private_names(value: Any) -> Any:
    """`value` for a pickle, with each URL that has secrets as a `PrivateName`."""
    if type(value) in (list, tuple):
        return type(value)(map(with_private_names, value))
    if type(value) is dict:
        return {key: with_private_names(item) for key, item in value.items()}
    is_private = type(value) is str and value.lower().startswith(("http://", "https://"))
    return PrivateName(value) if is_private and redacted(value) != value else value


def is_url(path: StrPath) -> bool:
    return "://" in os.fspath(path)


def name_of(path: StrPath) -> str:
    """`os.fspath`, for a name that is kept or logged."""
    name = os.fspath(path)
    return PrivateName(name) if is_url(name) else name


class Report(dict[str, Any]):
    """What `--json` prints for a job: a dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            value = self[name]
        except KeyError:
            raise AttributeError(f"the report has no `{name}`; it has {', '.join(self)}") from None
        return Report(value) if isinstance(value, dict) else value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


def log_notes(output: StrPath, notes: Iterable[str]) -> None:
    """Warn of what a job cut or left out, for a caller who does not read its report."""
    for note in notes:
        logger.warning("%s", printable(f"{name_of(output)}: {note}"))


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[str]:
    """One path or several, as a list of strings. Any other object is an error."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    check_path_list(paths)
    names = []
    for path in paths:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(name, str):
            raise UsageError(
                f"the list of paths holds a value of type `{type(name).__name__}`",
                hint="give each path as a `str` or a `pathlib.Path`",
            )
        names.append(name)
    return names


def as_names(names: Any) -> Any:
    """One name or several, as a list. A set is sorted, since its order is by chance."""
    if isinstance(names, str):
        return [names]
    return (
        (sorted if isinstance(names, Set) else list)(names)
        if isinstance(names, Iterable)
        else names
    )


def check_path_list(paths: object) -> None:
    """Refuses iterables that would be misread as paths, such as a dict or a table."""
    if isinstance(paths, Mapping):
        hint = "give a list of paths; the values of a dict, such as weights, would be ignored"
    elif isinstance(paths, Set) and not isinstance(paths, MappingView):
        hint = "a set has another order in each process, so give `sorted(paths)`"
    elif isinstance(paths, bytes | bytearray | memoryview):
        hint = "give the path as a `str`, with `os.fsdecode`"
    elif hasattr(paths, "columns") or hasattr(paths, "column_names"):
        hint = "write the rows to a Parquet or JSON Lines file, and give its path"
    elif isinstance(paths, io.IOBase) or not isinstance(paths, Iterable):
        hint = "give each path as a `str` or a `pathlib.Path`"
    else:
        return
    kind = type(paths).__name__
    raise UsageError(f"expected a path or a list of paths, found a `{kind}`", hint=hint)


def keywords(arguments: Mapping[str, Any], *leave_out: str) -> dict[str, Any]:
    """The options in a function's `locals()`. Those that are None take the library's default."""
    names = arguments.keys() - {"self", *leave_out}
    return {name: it for name, it in arguments.items() if name in names and it is not None}


def to_json(value: object) -> str:
    """Options as JSON text, with paths as strings and NumPy values as plain ones."""
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"wrong option: {error}") from None


def _plain(value: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"expected a plain value, found a {type(value).__name__}")
