"""Open, convert, load and save checkpoints. Only `load_into` and `Run` need torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from trainio._extras import require
from trainio.checkpoint._average import average
from trainio.checkpoint._files import Checkpoint, convert, diff, inspect, open, verify
from trainio.checkpoint._staged import staged
from trainio.checkpoint._values import Name, Record, Tensor

if TYPE_CHECKING:
    from trainio.checkpoint._load import LoadReport, load_into
    from trainio.checkpoint._run import Run
else:
    _HOMES = {"LoadReport": "_load", "load_into": "_load", "Run": "_run"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require("torch", needed_by=f"`checkpoint.{name}`", install="trainio[torch]")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


__all__ = [
    "Checkpoint",
    "LoadReport",
    "Name",
    "Record",
    "Run",
    "Tensor",
    "average",
    "convert",
    "diff",
    "inspect",
    "load_into",
    "open",
    "staged",
    "verify",
]
