"""The built-in conversions, which run in Rust."""

import os
from typing import Literal

from trainio._native import models
from trainio._values import Report, StrPath


def import_native(
    source: StrPath,
    output: StrPath | None = None,
    *,
    to: Literal["nemo", "bridge", "megatron"] = "nemo",
    dtype: str | None = None,
    tokenizer: StrPath | None = None,
    mtp: Literal["keep", "drop"] = "keep",
    overwrite: bool = False,
) -> Report:
    """Convert a Hugging Face model into `output`, or into the cache."""
    options = {"to": to, "dtype": dtype, "tokenizer": tokenizer, "mtp": mtp, "overwrite": overwrite}
    return Report(models.import_model(os.fspath(source), _optional(output), options))


def export_native(
    source: StrPath,
    output: StrPath | None = None,
    *,
    step: int | None = None,
    dtype: str | None = None,
    config: StrPath | None = None,
    tokenizer: StrPath | None = None,
    chat_template: StrPath | None = None,
    adapter: Literal["merge", "peft"] = "merge",
    base: StrPath | None = None,
    mtp: Literal["keep", "drop", "copy"] = "keep",
    max_shard_size: str | None = None,
    overwrite: bool = False,
) -> Report:
    """Convert a checkpoint to a Hugging Face folder: `output`, or one in the cache."""
    options = {
        "step": step,
        "dtype": dtype,
        "config": config,
        "tokenizer": tokenizer,
        "chat_template": chat_template,
        "adapter": adapter,
        "base": base,
        "mtp": mtp,
        "max_shard_size": max_shard_size,
        "overwrite": overwrite,
    }
    return Report(models.export_model(os.fspath(source), _optional(output), options))


def families() -> list[str]:
    """The built-in model families, by transformers' `model_type`."""
    return models.families()


def family_of(source: StrPath) -> str:
    """The `model_type` of a Hugging Face model, known or not, or the family of a checkpoint."""
    return models.family_of(os.fspath(source))


def _optional(path: StrPath | None) -> str | None:
    return None if path is None else os.fspath(path)
