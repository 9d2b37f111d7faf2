"""Lightning's checkpoints, written in the background and read without running their code."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import plugins

from trainio import checkpoint as checkpoints
from trainio import storage
from trainio._native import checkpoint as native
from trainio._values import StrPath, logger
from trainio.checkpoint import _memory, _state
from trainio.errors import UnsupportedError, UsageError


class CheckpointIO(plugins.CheckpointIO):
    """For `Trainer(plugins=[CheckpointIO()])`. It writes ordinary `.ckpt` files, each whole or not
    at all, and deletes an old one only after the saves before that have succeeded.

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
        self._then(partial(native.save_torch, snapshot, os.fspath(storage.as_path(path))))

    def load_checkpoint(
        self, path: StrPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """No code is ever run, whatever `weights_only` is. Other objects come as records."""
        self.wait()
        is_device = isinstance(map_location, str | torch.device)
        loaded: dict[str, Any] = checkpoints.open(path).load(map_location if is_device else "cpu")
        return loaded

    def remove_checkpoint(self, path: StrPath) -> None:
        self._then(partial(_remove, storage.as_path(path)))

    def wait(self) -> None:
        """Return once all saves and removals are done, or raise the first that failed."""
        if self._pending is not None:
            self._pending.exception()
            pending, self._pending = self._pending, None
            pending.result()

    def teardown(self) -> None:
        self.wait()

    def _then(self, work: Callable[[], None]) -> None:
        before = self._pending

        def after_success() -> None:
            if before is not None:
                before.result()
            try:
                work()
            except Exception as error:
                logger.error("a checkpoint was not written or removed: %s", error)
                raise

        self._pending = self._writer.submit(after_success)
        if not self.asynchronous:
            self.wait()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), asynchronous=self.asynchronous), ()


def _remove(file: Path | storage.Path) -> None:
    if isinstance(file, Path):
        file.unlink(missing_ok=True)
    else:
        file.remove()
