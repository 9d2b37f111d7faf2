"""Lightning's checkpoints, written in the background and read without running their code."""

import os
import secrets
import shutil
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, plugins
from lightning.pytorch.callbacks import ModelCheckpoint

from trainio import checkpoint as checkpoints
from trainio import storage
from trainio._native import checkpoint as native
from trainio._values import StrPath, logger
from trainio.checkpoint import _memory, _state
from trainio.errors import UnsupportedError, UsageError

_PLUGINS: "weakref.WeakSet[CheckpointIO]" = weakref.WeakSet()


class CheckpointIO(plugins.CheckpointIO):
    """A plugin for `Trainer(plugins=[CheckpointIO()])`. It writes ordinary `.ckpt` files
    atomically, and deletes an old one only after the earlier saves have succeeded.

    Args:
        asynchronous: Return from a save once the state is copied. A failure is then raised by the
            next call, or at the end of the fit. Call `wait` before using a file during a fit, or
            one saved after it.
    """

    def __init__(self, *, asynchronous: bool = True) -> None:
        super().__init__()
        self.asynchronous = asynchronous
        self._snapshots = _state.Snapshots()
        self._writer = ThreadPoolExecutor(1, "trainio-save")
        self._pending: Future[None] | None = None
        # The last job for each file since the last `wait`, and the links that are still to make.
        self._jobs: dict[str, Future[None]] = {}
        self._links: deque[tuple[Path, Path]] = deque()
        _PLUGINS.add(self)
        _make_model_checkpoint_wait()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: StrPath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise UsageError("trainio's `CheckpointIO` takes no `storage_options`")
        self.wait()
        tree = _state.plain(checkpoint, "")
        live: list[torch.Tensor] = []
        _state.map_tensors(tree, live.append)
        if any(map(_memory.is_dtensor, live)):
            raise UnsupportedError("one file cannot hold DTensors", hint="use `checkpoint.Run`")
        copies = iter(self._snapshots.take(live))
        snapshot = _state.map_tensors(tree, lambda _: next(copies))
        # The working folder may change before the background thread uses the path.
        self._then(path, partial(_save, snapshot, storage.as_path(path)))

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """No code is ever run, whatever `weights_only` is. Other objects come as records."""
        self.wait()
        is_device = isinstance(map_location, str | torch.device)
        loaded: dict[str, Any] = checkpoints.open(path).load(map_location if is_device else "cpu")
        return loaded

    def remove_checkpoint(self, path: StrPath) -> None:
        self._then(path, partial(self._remove, storage.as_path(path)))

    def _remove(self, file: Path | storage.Path) -> None:
        # `last.ckpt` may still point at this file, and must lead to a checkpoint at all times.
        self._make_links()
        if isinstance(file, Path):
            file.unlink(missing_ok=True)
        else:
            file.remove()

    def _link(self, target: StrPath, link: StrPath) -> None:
        """Point `link` at `target` once that is written."""
        self._links.append((Path(target).absolute(), Path(link).absolute()))
        self._then(link, self._make_links)

    def _make_links(self) -> None:
        while self._links:
            _link(*self._links.popleft())

    def wait(self) -> None:
        """Return once all saves and removals are done, or raise the first that failed."""
        if self._pending is not None:
            self._pending.exception()
            pending, self._pending = self._pending, None
            self._jobs.clear()
            self._links.clear()
            pending.result()

    def teardown(self) -> None:
        self.wait()

    def _then(self, path: StrPath, work: Callable[[], None]) -> None:
        before = self._pending

        def after_success() -> None:
            if before is not None:
                before.result()
            try:
                work()
            except Exception as error:
                logger.error("a checkpoint was not written or removed: %s", error)
                raise

        self._pending = self._jobs[_name(path)] = self._writer.submit(after_success)
        if not self.asynchronous:
            self.wait()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), asynchronous=self.asynchronous), ()


def _name(path: StrPath) -> str:
    file = storage.as_path(path)
    return os.path.realpath(file.parent) + f"/{file.name}" if isinstance(file, Path) else str(file)


def _beside(file: Path) -> Path:
    return file.with_name(f".{secrets.token_hex(8)}.partial")


def _save(snapshot: Any, file: Path | storage.Path) -> None:
    # A link to a file in the same folder is Lightning's `last.ckpt`. Following it would overwrite
    # one of the best checkpoints, so the link itself is replaced.
    is_link = isinstance(file, Path) and file.is_symlink()
    if isinstance(file, Path) and is_link and file.resolve().is_relative_to(file.parent.resolve()):
        native.save_torch(snapshot, os.fspath(new := _beside(file)))
        new.replace(file)
    else:
        native.save_torch(snapshot, os.fspath(file))


def _link(target: Path, link: Path) -> None:
    """Makes a link as Lightning does, but in one rename."""
    new = _beside(link)
    try:
        new.symlink_to(os.path.relpath(target, link.parent))
    except OSError:
        shutil.copy(target, new)
    new.replace(link)


@cache
def _make_model_checkpoint_wait() -> None:
    """Wraps the methods in which `ModelCheckpoint` bypasses the plugin to access the folder.

    They look for a free name, or make `last.ckpt` a link. They behave as before unless one of these
    plugins is still writing or removing a file.
    """
    free_name = ModelCheckpoint._get_metric_interpolated_filepath_name
    file_exists, link_checkpoint = ModelCheckpoint.file_exists, ModelCheckpoint._link_checkpoint

    def plugins_at(path: StrPath) -> list[CheckpointIO]:
        return [it for it in _PLUGINS if it._jobs and _name(path) in it._jobs]

    @wraps(free_name)
    def name_once_written(
        self: ModelCheckpoint, metrics: Any, trainer: Trainer, *rest: Any, **options: Any
    ) -> str:
        # A subclass may have its own `file_exists`. The save that follows would wait anyway.
        plugin = trainer.strategy.checkpoint_io
        if isinstance(plugin, CheckpointIO) and plugin._pending is not None:
            plugin._pending.exception()
        return free_name(self, metrics, trainer, *rest, **options)

    @wraps(file_exists)
    def exists_once_written(self: ModelCheckpoint, filepath: StrPath, trainer: Trainer) -> bool:
        for plugin in plugins_at(filepath):
            # A failure is raised by the plugin's next call.
            plugin._jobs[_name(filepath)].exception()
        return file_exists(self, os.fspath(filepath), trainer)

    @wraps(link_checkpoint)
    def link_once_written(trainer: Trainer, filepath: str, linkpath: str) -> None:
        found = plugins_at(filepath) if "://" not in linkpath else []
        if not found or not trainer.is_global_zero or _name(filepath) == _name(linkpath):
            return link_checkpoint(trainer, filepath, linkpath)
        found[0]._link(filepath, linkpath)
        return trainer.strategy.barrier()

    setattr(ModelCheckpoint, free_name.__name__, name_once_written)
    setattr(ModelCheckpoint, "file_exists", exists_once_written)  # noqa: B010
    setattr(ModelCheckpoint, "_link_checkpoint", staticmethod(link_once_written))  # noqa: B010
