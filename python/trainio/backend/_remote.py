"""Remote inputs, as a preprocessing build receives them."""

import os
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from trainio import storage


class RemoteInput(os.PathLike[str]):
    """Reads as a `storage.Path` does. To pandas, `open` and the like it is a local copy.

    Other libraries cannot open the `fspath` of a `storage.Path`, so they get the copy.

    Attributes:
        origin: The `storage.Path`. A backend reads that, so its workers need not see the copy.
    """

    def __init__(self, origin: storage.Path, copies: "_Copies | None" = None) -> None:
        self.origin, self._copies = origin, copies or _Copies()

    @property
    def name(self) -> str:
        """The last component of the path."""
        return self.origin.name

    @property
    def parent(self) -> Self:
        """The folder that holds this."""
        return type(self)(self.origin.parent, self._copies)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.origin / name, self._copies)

    def iterdir(self) -> Iterator[Self]:
        """The entries of this folder, sorted by name."""
        return (type(self)(entry, self._copies) for entry in self.origin.iterdir())

    def exists(self) -> bool:
        """Whether there is a file or folder of this name."""
        return self.origin.exists()

    def is_dir(self) -> bool:
        """Whether this is a folder."""
        return self.origin.is_dir()

    def read_bytes(self) -> bytes:
        """The whole file."""
        return self.origin.read_bytes()

    def read_text(self, encoding: str = "utf-8") -> str:
        """The whole file, as text."""
        return self.origin.read_text(encoding)

    def __fspath__(self) -> str:
        return self._copies.of(self.origin)

    def __reduce__(self) -> tuple[type[Self], tuple[storage.Path]]:
        return type(self), (self.origin.portable(),)

    def __str__(self) -> str:
        return str(self.origin)

    def __repr__(self) -> str:
        return f"RemoteInput({str(self)!r})"


def origin_of(path: Any) -> Any:
    """What a backend reads for `path`."""
    return path.origin if isinstance(path, RemoteInput) else path


class _Copies:
    """Local copies, downloaded on first use and deleted with the last path that shares them."""

    def __init__(self) -> None:
        self._made: dict[storage.Path, str] = {}

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="trainio-input-")

    def of(self, origin: storage.Path) -> str:
        if origin not in self._made:
            # The name is kept, since readers go by its extension.
            name = str(origin).partition("?")[0].rstrip("/").rpartition("/")[2]
            copy = Path(tempfile.mkdtemp(dir=self._scratch.name), name)
            _download(origin, copy)
            self._made[origin] = str(copy)
        return self._made[origin]

    def __del__(self) -> None:
        if "_scratch" in vars(self):
            self._scratch.cleanup()


def _download(origin: storage.Path, copy: Path) -> None:
    if origin.is_dir():
        copy.mkdir()
        for entry in origin.iterdir():
            _download(entry, copy / Path(entry.name).name)
    else:
        copy.write_bytes(origin.read_bytes())
