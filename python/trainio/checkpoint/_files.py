"""Checkpoints on disk: open, inspect, verify, compare and convert."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

from trainio._extras import require
from trainio._native import checkpoint as native
from trainio._values import Report, StrPath, log_notes
from trainio.checkpoint._values import Tensor


class Checkpoint(Mapping[str, Tensor]):
    """A checkpoint's lazy tensors by dotted name.

    Attributes:
        format: How it is stored, such as `torch`, `safetensors` or `dcp`.
        step: The training step, if the checkpoint records it.
        metadata: The strings in the header of safetensors.
        notes: What was skipped while opening it, such as a damaged step.
    """

    def __init__(self, opened: native.Checkpoint) -> None:
        self._native = opened
        description = opened.describe()
        self.format: str = description["format"]
        self.step: int | None = description["step"]
        self.metadata: dict[str, str] = description["metadata"]
        self.notes: list[str] = description["notes"]

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return dict(self._native.tensors())

    def select(self, prefix: str) -> "Checkpoint":
        """The subtree under a dotted prefix, with names relative to it."""
        return Checkpoint(self._native.select(prefix))

    def tree(self) -> Any:
        """The whole checkpoint as nested values, with lazy tensors and a `Record` per object."""
        return self._native.tree()

    def load(self, device: Any = "cpu") -> Any:
        """The tree as `torch.load` would give it, with every tensor read. Objects stay records."""
        require("torch", needed_by="`Checkpoint.load`", install="trainio[torch]")
        self._native.check_readable()
        return import_module("trainio.checkpoint._state").materialize(self.tree(), device)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Checkpoint(format={self.format!r}, step={self.step})"


def open(path: StrPath, *, select: str | None = None) -> Checkpoint:
    """Open a file or folder of any format without reading a tensor or running any of its code.

    A folder of several steps gives the newest intact one, and logs those that it skips.
    All tensors are those of one save: reading one whose file has since been replaced is an error.
    """
    checkpoint = Checkpoint(native.Checkpoint(os.fspath(path)))
    log_notes(path, checkpoint.notes)
    return checkpoint.select(select) if select else checkpoint


def inspect(path: StrPath) -> Report:
    """What `trainio inspect --json` prints: the tensors, the other values and the other files."""
    return Report(native.inspect(os.fspath(path)))


def verify(path: StrPath, *, allow_non_finite: bool = False) -> Report:
    """Read a checkpoint and the other files in its folder. Check structure, checksums and values.

    The verdict is `report.ok`, and `report.not_read` names what it does not cover.
    """
    return Report(native.verify(os.fspath(path), allow_non_finite))


def diff(
    a: StrPath,
    b: StrPath,
    *,
    select: str | None = None,
    select_a: str | None = None,
    select_b: str | None = None,
    tolerance: float | None = None,
    weights_only: bool = False,
) -> Report:
    """Compare two checkpoints of any formats, and the other files in their folders.

    The verdict is `report.equal`, and `report.not_read` names what it does not cover.
    """
    options = {
        "select_a": select_a or select,
        "select_b": select_b or select,
        "tolerance": tolerance,
        "weights_only": weights_only,
    }
    return Report(native.diff(os.fspath(a), os.fspath(b), options))


def convert(
    source: StrPath,
    output: StrPath,
    *,
    to: Literal["safetensors", "torch", "dcp"] | None = None,
    dtype: Any = None,
    dequantize: bool = False,
    select: str | None = None,
    exclude: str | Iterable[str] = (),
    strip_prefix: str | None = None,
    rename: Mapping[str, str] | None = None,
    config: StrPath | None = None,
    merge_adapter: StrPath | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
) -> Report:
    """Write a checkpoint in another format, as `trainio convert` does, and log what did not fit.

    A trainer's save becomes a folder that `from_pretrained` loads, if it has a config or `config`
    gives one: a folder, a `config.json` or a Hub name. `exclude` leaves out names by prefix.

    `dtype` leaves routers, quantisation scales and step counters alone, and `report.kept` lists
    them. `dequantize` turns FP8, MXFP4 and compressed-tensors weights into floats, and mends the
    config. `merge_adapter` is a LoRA, rsLoRA or DoRA adapter of PEFT's. It and `source` may
    also be on the Hub, as `hf://org/name`.
    """
    options = {
        "to": to,
        "dtype": None if dtype is None else str(dtype),
        "dequantize": dequantize,
        "select": select,
        "exclude": [exclude] if isinstance(exclude, str) else list(exclude or ()),
        "config": None if config is None else os.fspath(config),
        "strip_prefix": strip_prefix,
        "rename": [f"{old}={new}" for old, new in (rename or {}).items()],
        "max_shard_size": None if max_shard_size is None else str(max_shard_size),
        "overwrite": overwrite,
    }
    source, output = os.fspath(source), os.fspath(output)
    if merge_adapter is None:
        report = Report(native.convert(source, output, options))
    else:
        report = Report(native.convert_merged(source, os.fspath(merge_adapter), output, options))
    log_notes(output, report.notes)
    return report
