"""Weighted means of checkpoints."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from trainio._native import checkpoint as native
from trainio._values import Report, StrPath, log_notes


def average(
    sources: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    weights: Iterable[float] | None = None,
    last: int | None = None,
    to: Literal["safetensors", "torch", "dcp"] | None = None,
    dtype: Any = None,
    dequantize: bool = False,
    select: str | None = None,
    exclude: str | Iterable[str] = (),
    config: StrPath | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
) -> Report:
    """Write the weighted mean of checkpoints of one model, as `trainio average` does.

    `sources` may be in any formats. With `last`, it is the folder of a run, and that many of its
    newest whole steps are averaged. `weights` has a number for each input, oldest step first. They
    need not add up to 1. Floats are summed in float32 and rounded once, to `dtype` or to the types
    of the last input. Optimizer state is left out. The other options are those of `convert`.
    """
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    options = {
        "weights": None if weights is None else [float(weight) for weight in weights],
        "last": last,
        "convert": {
            "to": to,
            "dtype": None if dtype is None else str(dtype),
            "dequantize": dequantize,
            "select": select,
            "exclude": [exclude] if isinstance(exclude, str) else list(exclude),
            "config": None if config is None else os.fspath(config),
            "max_shard_size": None if max_shard_size is None else str(max_shard_size),
            "overwrite": overwrite,
        },
    }
    output = os.fspath(output)
    report = Report(native.average([os.fspath(source) for source in listed], output, options))
    log_notes(output, report.notes)
    return report
