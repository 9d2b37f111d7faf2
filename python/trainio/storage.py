"""Paths that carry their credentials, and many files read at once."""

import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeAlias

from trainio._native import storage as native
from trainio._values import PrivateName, StrPath, check_path_list, is_url
from trainio.errors import TrainioError, UsageError

__all__ = ["Path", "as_path", "iter_files", "portable_options", "read_files"]

Options: TypeAlias = Mapping[str, Any]
Content: TypeAlias = bytes | TrainioError | None


class Path(os.PathLike[str]):
    """A local path or a URL, with its storage options. Every path argument accepts one.

    Paths derived from it inherit the options. No string or saved pickle holds their secrets, but
    workers of `multiprocessing` and Ray receive them with the path.

    Args:
        path: A path, a URL or a glob. Options that it already has take precedence.
        options: Credentials and settings, flat or under `s3`, `gs`, `az`, `http` and `https`.
    """

    def __init__(self, path: StrPath, options: Options | None = None) -> None:
        self._location = native.Location(os.fspath(path), options)
        # `spelled` also registers the secrets, for unpickled paths that lack them.
        self._name = self._location.spelled()

    @property
    def is_local(self) -> bool:
        """Whether this is a path on this machine."""
        return self._location.is_local()

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self._location.name()

    @property
    def parent(self) -> Self:
        """The folder that holds this."""
        return type(self)(self._location.parent())

    def __truediv__(self, name: StrPath) -> Self:
        return type(self)(self._location.join(os.fspath(name)))

    def portable(self) -> Self:
        """This path with options from the local environment and profiles, for use on a worker."""
        return type(self)(self._location.portable())

    def exists(self) -> bool:
        """Whether there is a file or folder of this name."""
        return self._location.exists()

    def is_dir(self) -> bool:
        """Whether this is a folder, which in an object store means that it holds something."""
        return self._location.is_folder()

    def iterdir(self) -> Iterator[Self]:
        """The entries of this folder, sorted by name."""
        return map(type(self), self._location.entries())

    def read_bytes(self) -> bytes:
        """The whole file."""
        return self._location.read()

    def read_text(self, encoding: str = "utf-8") -> str:
        """The whole file, as text."""
        return self.read_bytes().decode(encoding)

    def write_bytes(self, content: bytes) -> None:
        """Write the file, and any folders above it. It appears whole or not at all."""
        self._location.write(bytes(memoryview(content)))

    def remove(self) -> None:
        """Delete this file, or this folder with all that is in it. It need not exist."""
        self._location.remove()

    def __fspath__(self) -> str:
        return self._name if self.is_local else PrivateName(self._name)

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (os.fspath(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and os.fspath(self) == os.fspath(other)

    def __hash__(self) -> int:
        return hash(os.fspath(self))

    def __str__(self) -> str:
        return str(os.fspath(self))

    def __repr__(self) -> str:
        return f"storage.Path({str(self)!r})"


def as_path(path: StrPath) -> pathlib.Path | Path:
    """An absolute `pathlib.Path` if local, and a `Path` for a URL, which pathlib would mangle."""
    if is_url(path) and not (url := Path(path)).is_local:
        return url
    return pathlib.Path(path).absolute()


def portable_options(options: Options | None = None) -> dict[str, dict[str, str]]:
    """`options` plus those from the local environment and profiles. The result holds secrets."""
    return native.portable_options(options)


def iter_files(
    paths: Iterable[StrPath | bytes | None],
    *,
    options: Options | None = None,
    on_error: Literal["raise", "report"] = "raise",
    concurrency: int | None = None,
    timeout: float = 120.0,
    retries: int | None = None,
    max_buffered_bytes: int = 256 << 20,
) -> Iterator[Content]:
    """The content of each file, in order, read ahead in bounded memory.

    Args:
        paths: Local paths and URLs in any mix. `None` and bytes are passed through.
        options: As for `Path`, for the URLs that have none of their own.
        on_error: Raise at the first row that fails, or give that row its exception as its value.
        concurrency: How many files at a time: by default 16, or 64 once there is a URL.
        timeout: The seconds that one file may take, retries included.
        retries: How often a request is repeated after a transient failure: by default 8.
        max_buffered_bytes: How much is read ahead. A larger file is read when it is due.
    """
    if on_error not in ("raise", "report"):
        raise UsageError(f"`on_error` is {on_error!r}, not 'raise' or 'report'")
    if isinstance(paths, str | bytes | os.PathLike):
        raise UsageError("`paths` is one path", hint="put it in a list")
    check_path_list(paths)
    limits = concurrency, timeout, retries, max_buffered_bytes
    return native.Files(paths, options, on_error == "raise", limits)


def read_files(
    paths: Iterable[StrPath | bytes | None],
    *,
    options: Options | None = None,
    on_error: Literal["raise", "report"] = "raise",
    concurrency: int | None = None,
    timeout: float = 120.0,
    retries: int | None = None,
) -> list[Content]:
    """All that `iter_files` gives, as a list."""
    limits: dict[str, Any] = {"concurrency": concurrency, "timeout": timeout, "retries": retries}
    return list(iter_files(paths, options=options, on_error=on_error, **limits))
