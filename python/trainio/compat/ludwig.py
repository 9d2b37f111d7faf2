"""A backend for Ludwig itself: `LudwigModel(config, backend=LocalBackend())`.

It is Ludwig's local backend with trainio's file reading, batch transform, batch size search and
resource counts. Models, trainers, frames and the preprocessing cache stay Ludwig's.
"""

import logging
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Literal, Self

from trainio._extras import require

require("ludwig", needed_by="`trainio.compat.ludwig`", install="ludwig>=0.17")

from ludwig.backend import base  # noqa: E402
from ludwig.utils.audio_utils import read_audio_from_bytes_obj, read_audio_from_path  # noqa: E402
from ludwig.utils.system_utils import Resources  # noqa: E402

from trainio import backend  # noqa: E402
from trainio.backend import _frames, _tuning  # noqa: E402
from trainio.errors import StorageError, UsageError  # noqa: E402

__all__ = ["LocalBackend"]

logger = logging.getLogger("trainio")

# How Ludwig's trainers make the evaluators behind `batch_size: auto` and `eval_batch_size: auto`.
_EVALUATOR_MAKERS = ("_create_batch_size_evaluator", "_create_predict_batch_size_evaluator")


class LocalBackend(base.LocalBackend):  # type: ignore[misc]
    """Takes the arguments of Ludwig's own `LocalBackend`, and these.

    Args:
        on_error: A file that cannot be read is an error. With `"null"` it is logged and becomes
            null, as in Ludwig, which then uses its default image or sound.
        read_settings: `concurrency`, `timeout` and `retries`, as for `storage.read_files`.
    """

    def __init__(
        self,
        *,
        on_error: Literal["raise", "null"] = "raise",
        read_settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if on_error not in ("raise", "null"):
            raise UsageError(f'`on_error` is "raise" or "null", not {on_error!r}')
        self._ours = backend.LocalBackend(credentials=options.get("credentials"))
        self._on_error, self._read_settings = on_error, dict(read_settings or {})
        super().__init__(**options)

    @classmethod
    @cache
    def shared_instance(cls) -> Self:
        """One backend with no arguments for the whole process."""
        return cls()

    def read_binary_files(
        self, column: Any, map_fn: Callable[[Any], Any] | None = None, file_size: int | None = None
    ) -> Any:
        """As in `trainio.backend`. Cells that are decoded already go straight to `map_fn`."""
        cells = _frames.values_of(column)
        paths = [it if isinstance(it, str | os.PathLike | bytes) else None for it in cells]
        # Ludwig asks for its reader of audio paths, so use the equivalent that takes bytes.
        decode = read_audio_from_bytes_obj if map_fn is read_audio_from_path else map_fn
        on_error: Any = "report" if self._on_error == "null" else "raise"
        values = self._ours.read_binary_files(
            paths, decode, file_size, on_error=on_error, **self._read_settings
        )
        for row, (cell, path, value) in enumerate(zip(cells, paths, values, strict=True)):
            if isinstance(value, StorageError):
                logger.warning("row %d of `%s` becomes null: %s", row, column.name, value)
                values[row] = None
            elif isinstance(value, Exception):
                raise value
            elif path is None and cell is not None:
                values[row] = cell if map_fn is None else map_fn(cell)
        return _frames.column_like(column, values)

    def batch_transform(
        self, df: Any, batch_size: int, transform_fn: Callable[[], Any], name: str | None = None
    ) -> Any:
        """As in `trainio.backend`: the index is kept."""
        return self._ours.batch_transform(df, batch_size, transform_fn, name)

    def tune_batch_size(self, evaluator_cls: Callable[[], Any], dataset_len: int) -> int:
        """Our search, over the steps of one of Ludwig's evaluators."""
        return self._ours.tune_batch_size(lambda: _tuning.Steps(evaluator_cls()), dataset_len)

    def create_trainer(self, config: Any, model: Any, **options: Any) -> Any:
        """Ludwig's trainer, which uses our search for an automatic batch size."""
        trainer = super().create_trainer(config, model, **options)
        for name in filter(partial(hasattr, trainer), _EVALUATOR_MAKERS):
            setattr(trainer, name, partial(_Search, self._ours, getattr(trainer, name)))
        return trainer

    def get_available_resources(self) -> Any:
        """Within this process's affinity and cgroup quota."""
        resources = self._ours.get_available_resources()
        return Resources(cpus=resources.cpus, gpus=resources.gpus)

    def max_concurrent_trials(self, hyperopt_config: Mapping[str, Any]) -> int | None:
        """Limits trials by the available resources. Ludwig's own method sets no limit."""
        return self._ours.max_concurrent_trials(hyperopt_config)


class _Search:
    """Replaces an evaluator of Ludwig's trainer. The trainer itself restores the weights."""

    def __init__(self, ours: backend.Backend, make_evaluator: Callable[[], Any]) -> None:
        self._ours, self._make_evaluator = ours, make_evaluator

    def select_best_batch_size(
        self,
        dataset_len: int,
        max_batch_size: int | None = None,
        max_trials: int = 20,
        is_coordinator: bool | None = True,
        global_max_sequence_length: int | None = None,
    ) -> int:
        def make() -> _tuning.Steps:
            length = global_max_sequence_length
            return _tuning.Steps(self._make_evaluator(), global_max_sequence_length=length)

        return self._ours.tune_batch_size(
            make, dataset_len, max_batch_size=max_batch_size or None, max_trials=max_trials
        )
