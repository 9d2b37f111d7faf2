"""TRL's trainers, fed by a `Loader` when they are given one of trainio's datasets."""

from importlib import import_module
from typing import TYPE_CHECKING

from trainio._extras import require

require("trl", needed_by="`trainio.trl`", install="trainio[trl]")

if TYPE_CHECKING:
    from trainio.trl._dpo import DPOTrainer
    from trainio.trl._kto import KTOTrainer
    from trainio.trl._reward import RewardTrainer
    from trainio.trl._sft import SFTTrainer

__all__ = ["DPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]


def __getattr__(name: str) -> type:
    """Imports each trainer on first use, as TRL does."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}._{name.removesuffix('Trainer').lower()}")
    trainer: type = getattr(module, name)
    return trainer


def __dir__() -> list[str]:
    return __all__
