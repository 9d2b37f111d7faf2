"""Everything between storage and the training step of a language model.

Names are imported on first use, so the command starts without loading NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from trainio._native import __version__
from trainio.errors import (
    ClusterError,
    DataError,
    ExistsError,
    NotFoundError,
    OutOfRangeError,
    StorageError,
    TrainioError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from trainio import backend as backend
    from trainio import checkpoint as checkpoint
    from trainio import connectors as connectors
    from trainio import storage as storage
    from trainio._chat import ChatTemplate, EncodedChat
    from trainio._datasets import Dataset, build_datasets
    from trainio._examine import Description, inspect, show, verify, write_html
    from trainio._inputs import Source
    from trainio._loader import Loader
    from trainio._pack import PackReport, pack
    from trainio._packed import PackedDataset
    from trainio._packing import PackPlan, plan_packs
    from trainio._run_file import RunFile
    from trainio._token_file import TokenFile
    from trainio._tokenize import TokenizeReport, merge, tokenize
    from trainio._tokenizer import Tokenizer
    from trainio._values import Report
else:
    _HOMES = {
        "_chat": ["ChatTemplate", "EncodedChat"],
        "_datasets": ["Dataset", "build_datasets"],
        "_examine": ["Description", "inspect", "show", "verify", "write_html"],
        "_inputs": ["Source"],
        "_loader": ["Loader"],
        "_pack": ["PackReport", "pack"],
        "_packed": ["PackedDataset"],
        "_packing": ["PackPlan", "plan_packs"],
        "_run_file": ["RunFile"],
        "_token_file": ["TokenFile"],
        "_tokenize": ["TokenizeReport", "merge", "tokenize"],
        "_tokenizer": ["Tokenizer"],
        "_values": ["Report"],
    }

    def __getattr__(name: str) -> object:
        if name in ("backend", "checkpoint", "connectors", "storage"):
            return import_module(f"trainio.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"trainio.{home}"), name)
        raise AttributeError(f"module 'trainio' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "ChatTemplate",
    "ClusterError",
    "DataError",
    "Dataset",
    "Description",
    "EncodedChat",
    "ExistsError",
    "Loader",
    "NotFoundError",
    "OutOfRangeError",
    "PackPlan",
    "PackReport",
    "PackedDataset",
    "Report",
    "RunFile",
    "Source",
    "StorageError",
    "TokenFile",
    "TokenizeReport",
    "Tokenizer",
    "TrainioError",
    "UnsupportedError",
    "UsageError",
    "__version__",
    "build_datasets",
    "inspect",
    "merge",
    "pack",
    "plan_packs",
    "show",
    "tokenize",
    "verify",
    "write_html",
]
