"""Parquet through trainio's storage, which carries credentials and publishes whole files."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainio import storage
from trainio._native.storage import Location
from trainio._values import StrPath, logger
from trainio.backend import _frames
from trainio.backend._frames import Frame
from trainio.errors import DataError, ExistsError, NotFoundError, StorageError, UnsupportedError

# This file marks a folder until all its parts are written. Other readers skip names with `_`.
_UNFINISHED = "_UNFINISHED"


def write_table(table: Frame, path: StrPath) -> None:
    sink = _frames.arrow().BufferOutputStream()
    _frames.arrow("pyarrow.parquet").write_table(_frames.tensors().for_parquet(table), sink)
    storage.Path(path).write_bytes(sink.getvalue().to_pybytes())


def read_table(path: StrPath) -> Frame:
    file, arrow = storage.Path(path), _frames.arrow()
    try:
        parquet = _frames.arrow("pyarrow.parquet").ParquetFile
        return parquet(arrow.BufferReader(file.read_bytes())).read()
    except arrow.ArrowInvalid as error:
        raise DataError(f"`{file}` is not a whole Parquet file: {error}") from None


def files_at(path: Any) -> list[Any]:
    """The file itself, or the Parquet files under a folder in name order."""
    if not path.is_dir():
        if not path.exists():
            raise NotFoundError(f"`{path}` does not exist")
        return [path]
    files = list(_files_below(path))
    others = [file for file in files if not file.name.endswith(".parquet")]
    if len(others) == len(files):
        raise NotFoundError(f"`{path}` holds no Parquet file")
    if others:
        logger.warning("passed over %d not named *.parquet, such as `%s`", len(others), others[0])
    return [file for file in files if file.name.endswith(".parquet")]


def _files_below(folder: Any) -> Iterator[Any]:
    entries = {entry.name: entry for entry in folder.iterdir()}
    if _UNFINISHED in entries:
        raise DataError(f"`{folder}` was not written to the end", hint="write it again")
    for name, entry in sorted(entries.items()):
        if name[0] in "._":
            continue
        # Asking about each part would cost a request in object storage.
        if (name.startswith("part-") and name.endswith(".parquet")) or not entry.is_dir():
            yield entry
        elif "=" in name:
            raise UnsupportedError(
                f"`{entry}` has a column's value in its name, which would be lost",
                hint="read each such folder by itself, and add the column",
            )
        else:
            yield from _files_below(entry)


def refuse_existing(path: Any) -> None:
    if path.exists():
        raise ExistsError(f"`{path}` exists", hint="remove it, or write somewhere else")


@contextmanager
def new_folder(target: storage.Path) -> Iterator[storage.Path]:
    """Yields the folder to write parts in. `target` is published when the block ends."""
    if isinstance(local := storage.as_path(target), Path):
        refuse_existing(local)
        aside = local.with_name(f".{local.name}.{uuid.uuid4().hex}.partial")
        aside.mkdir(parents=True)
        try:
            yield storage.Path(aside)
            refuse_existing(local)
            Location(str(aside), None).rename(Location(str(local), None))
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        return
    # Object storage has no rename. What a failed attempt left there is removed.
    if target.is_dir() and (target / _UNFINISHED).exists():
        for entry in target.iterdir():
            if entry.name.startswith("part-"):
                entry.remove()
    else:
        refuse_existing(target)
    (target / _UNFINISHED).write_bytes(b"")
    yield target
    (target / _UNFINISHED).remove()


def check_parts(folder: storage.Path, parts: list[str]) -> None:
    if not parts:
        write_table(_frames.arrow().table({}), folder / "part-000000.parquet")
    if missing := set(parts) - {entry.name for entry in folder.iterdir()}:
        raise StorageError(
            f"a worker wrote `{min(missing)}`, and it is not in `{folder}` here",
            hint="write to a shared file system or to object storage",
        )
