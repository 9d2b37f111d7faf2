"""Everything between storage and the training step of a language model.

Names are imported on first use, so the command starts without loading NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from trainio._native import __version__
from trainio.errors import (
    DataError,
    ExistsError,
    NotFoundError,
    OutOfRangeError,
    StorageError,
    TrainioError,
    UnsupportedError,
    UsageError,
)

_HOMES = {
    "ChatTemplate": "_chat",
    "Loader": "_loader",
    "PackPlan": "_packing",
    "PackReport": "_pack",
    "PackedDataset": "_packed",
    "TokenFile": "_token_file",
    "TokenizeReport": "_tokenize",
    "Tokenizer": "_tokenizer",
    "build_datasets": "_datasets",
    "merge": "_tokenize",
    "pack": "_pack",
    "plan_packs": "_packing",
    "tokenize": "_tokenize",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'trainio' has no attribute {name!r}")
        return getattr(import_module(f"trainio.{_HOMES[name]}"), name)
