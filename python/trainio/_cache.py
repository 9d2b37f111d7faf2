"""Results that are built once, under a lock, and kept by key."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from trainio._native import cache as native
from trainio._values import StrPath
from trainio.storage import as_path

LOCK_TIMEOUT = native.LOCK_TIMEOUT
RECORD = ".trainio-result.json"


class Result:
    """A cached result, or the exclusive right to build it.

    Attributes:
        cached: Whether the result already existed. If not, write it at `aside`.
        aside: The staging path: an empty folder for a cache entry, an unused name for an `output`.
        path: The finished result, as `storage.as_path` gives it. A new one has it after `finish()`,
            or after the block.
        miss: Why it has to be built.
        report: Plain values that are stored with it. Set them while building.
    """

    aside: Path
    path: Any

    def __init__(self, claim: native.Claim, output: StrPath | None) -> None:
        self._claim, self._output = claim, output
        state = claim.state()
        self.cached: bool = state.get("cached", False)
        self.miss: str | None = state["miss"]
        self.report: Any = state.get("report")
        if self.cached:
            self.path = as_path(output or state["path"])
        else:
            self.aside = Path(state["aside"])

    def finish(self) -> None:
        """Publishes what is at `aside` now, so that the rest of the block can use `path`."""
        if not hasattr(self, "path"):
            self._claim.finish(self.report)
            self.path = as_path(self._output or self._claim.state()["path"])


@contextmanager
def result(
    name: str,
    parts: Mapping[str, object],
    *,
    folder: StrPath | None = None,
    output: StrPath | None = None,
    overwrite: bool = False,
    sources: Iterable[StrPath] = (),
    lock_timeout: float = LOCK_TIMEOUT,
) -> Iterator[Result]:
    """The result that `parts` describe, in the cache in `folder` or else at `output`.

    One caller at a time builds it. It is published when the block ends, unless that raises.
    Pruning does not delete it while the block runs.
    """
    key, paths = {"name": name, "parts": parts}, [os.fspath(source) for source in sources]
    claim = native.Claim(key, _text(folder), _text(output), bool(overwrite), paths, lock_timeout)
    with closing(claim):
        found = Result(claim, output)
        yield found
        found.finish()


def is_aside(path: Path) -> bool:
    """Whether `path` is in the staging area of a build, which no other process touches."""
    return any(".trainio-work-" in part for part in path.absolute().parts)


def locate(
    name: str, parts: Mapping[str, object], *, folder: StrPath | None = None
) -> tuple[Path, bool]:
    """Where the cache keeps a result, and whether it exists and is complete."""
    path, is_whole = native.locate({"name": name, "parts": parts}, _text(folder))
    return Path(path), is_whole


def hold(path: StrPath, *, folder: StrPath | None = None) -> closing[native.Claim]:
    """A context that protects the cache entry holding `path`, if any, from pruning."""
    return closing(native.hold(os.fspath(path), _text(folder)))


def fingerprint(
    path: StrPath, *, folder: StrPath | None = None, output: StrPath | None = None
) -> str:
    """The hash of a file's or folder's content, excluding `output`. `folder` is the cache."""
    return native.fingerprint(os.fspath(path), _text(folder), _text(output))


def _text(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)
