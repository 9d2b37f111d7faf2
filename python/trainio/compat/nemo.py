"""NeMo's packing functions and connectors, with its options and without its defects.

Pass `compat="nemo"` for exactly NeMo's packs, defects included.
"""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainio._native import pack as native
from trainio._pack import Algorithm, Overflow
from trainio._tokenizer import TokenizerLike, tokenizer_spec
from trainio._values import StrPath, is_url
from trainio.compat._nemo_connector import ModelConnector
from trainio.connectors import Connector
from trainio.errors import NotFoundError, UnsupportedError, UsageError
from trainio.storage import as_path

__all__ = [
    "Connector",
    "ModelConnector",
    "PackedSequenceSpecs",
    "prepare_packed_sequence_data",
    "tokenize_dataset",
]


def tokenize_dataset(
    path: StrPath,
    tokenizer: TokenizerLike,
    max_seq_length: int,
    seed: int,
    dataset_kwargs: Mapping[str, Any] | None,
    *,
    compat: Literal["nemo"] | None = None,
) -> NDArray[np.object_]:
    """Every row of `path` as a dict with NeMo's keys, in file order whatever the `seed`."""
    samples, notes = native.tokenize_dataset(
        os.fspath(path), _spec(tokenizer), max_seq_length, _kwargs(dataset_kwargs), compat
    )
    _warn(notes)
    return np.array(samples, dtype=object)


def prepare_packed_sequence_data(
    input_path: StrPath,
    output_path: StrPath,
    output_metadata_path: StrPath | None,
    packed_sequence_size: int,
    tokenizer: TokenizerLike,
    max_seq_length: int,
    seed: int | None = 0,
    packing_algorithm: Algorithm = "first_fit_shuffle",
    dataset_kwargs: Mapping[str, Any] | None = None,
    *,
    overflow: Overflow = "error",
    compat: Literal["nemo"] | None = None,
) -> None:
    """Pack `input_path`, replacing `output_path`. Whatever is cut or left out is a warning."""
    output = os.fspath(output_path)
    report = native.pack(
        {
            "inputs": [input_path],
            # NeMo calls `numpy.save`, which adds this suffix.
            "output": output if output.endswith(".npy") else f"{output}.npy",
            "metadata": output_metadata_path,
            "pack_size": packed_sequence_size,
            "tokenizer": _spec(tokenizer),
            "max_length": max_seq_length,
            "seed": seed or 0,
            "algorithm": packing_algorithm,
            "dataset_kwargs": _kwargs(dataset_kwargs),
            "overflow": overflow,
            "compat": compat,
            "overwrite": True,
        },
        {},
    )
    _warn(report["notes"])


@dataclass
class PackedSequenceSpecs:
    """Where a NeMo data module finds its packs. A size of -1 turns packing off."""

    packed_sequence_size: int = -1
    tokenizer_model_name: str | None = None
    packed_train_data_path: StrPath | None = None
    packed_val_data_path: StrPath | None = None
    packed_metadata_path: StrPath | None = None
    pad_cu_seqlens: bool = False

    def __post_init__(self) -> None:
        self.packed_train_data_path = _existing_npy(self.packed_train_data_path)
        self.packed_val_data_path = _existing_npy(self.packed_val_data_path)


def _existing_npy(name: StrPath | None) -> StrPath | None:
    if name is None:
        return None
    path = as_path(name) if is_url(name) else Path(name)
    if not path.name.endswith(".npy"):
        raise UsageError(f"the packed file `{path}` must end in .npy")
    if not path.exists():
        raise NotFoundError(f"the packed file `{path}` does not exist")
    return path


def _kwargs(dataset_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    # Unlike `trainio pack`, NeMo does not detect chats by their columns.
    return {"chat": False, **(dataset_kwargs or {})}


def _spec(tokenizer: TokenizerLike) -> str:
    if getattr(tokenizer, "include_special_tokens", False):
        raise UnsupportedError(
            "`include_special_tokens` would put special tokens around every piece of a sample",
            hint="turn it off, and set `add_bos` and `add_eos` in `dataset_kwargs`",
        )
    return tokenizer_spec(tokenizer)


def _warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)
