"""Data modules and checkpoint files for a stock Lightning `Trainer`, and for NeMo's."""

from trainio._extras import require

require("lightning", needed_by="`trainio.lightning`", install="trainio[lightning]")

from trainio.lightning._base import DataModule  # noqa: E402
from trainio.lightning._checkpoint_io import CheckpointIO  # noqa: E402
from trainio.lightning._packed import PackedFineTuningDataModule  # noqa: E402
from trainio.lightning._pretraining import (  # noqa: E402
    BERTPreTrainingDataModule,
    GPTPreTrainingDataModule,
    PreTrainingDataModule,
    T5PreTrainingDataModule,
)

__all__ = [
    "BERTPreTrainingDataModule",
    "CheckpointIO",
    "DataModule",
    "GPTPreTrainingDataModule",
    "PackedFineTuningDataModule",
    "PreTrainingDataModule",
    "T5PreTrainingDataModule",
]
