"""Checks that a dataset suits a model and its tokenizer."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from trainio._packed import PackedDataset
from trainio._tokenizer import Tokenizer
from trainio.errors import DataError, TrainioError, UnsupportedError, UsageError
from trainio.transformers._batches import Batch, Served, is_masked
from trainio.transformers._probe import core_of, text_config_of

# Settings that apply to a token's index in its row, whatever `position_ids` say.
_ROW_LIMITS = {
    "gpt_neo": "max_position_embeddings",
    "mpt": "max_seq_len",
    "llama4_text": "floor_scale",
}


class Limits:
    """The ids and positions that a model can take. A limit that it does not state is None."""

    def __init__(self, model: Any) -> None:
        config = text_config_of(model)
        self.vocab_size: int | None = getattr(config, "vocab_size", None)
        self.num_positions: int | None = None
        # Rotary positions have no end, and training on longer samples is how they are extended.
        if not getattr(config, "rope_parameters", None):
            self.num_positions = getattr(config, "max_position_embeddings", None)
        self._row_limit = _ROW_LIMITS.get(getattr(config, "model_type", ""), "")
        if not getattr(config, "attn_temperature_tuning", True):
            self._row_limit = ""
        self.max_width: int | None = getattr(config, self._row_limit, None)
        # A sample that begins its row may go past `floor_scale`.
        ends = self.num_positions, None if self._row_limit == "floor_scale" else self.max_width
        self.max_length: int | None = min(filter(None, ends), default=None)

    def check_dataset(self, dataset: Served) -> None:
        """Refuses at once what the file's record shows that a later batch would fail on."""
        if not isinstance(dataset, PackedDataset) or not (record := dataset.record):
            return
        self._check_length(record["counts"]["max_sample_tokens"])
        # Some tokenizers have more tokens than their models, so only the ids themselves can tell.
        if self.vocab_size and record["vocab_size"] > self.vocab_size:
            numbers = range(min(len(dataset), record["counts"]["num_packs"]))
            for start in numbers[::64]:
                self.check_batch(dataset.batch(numbers[start : start + 64]))

    def check_batch(self, batch: Batch) -> None:
        """Refuses a batch on which the model would fail, or that it was not made for."""
        largest = int(batch["input_ids"].max())
        if self.vocab_size and largest >= self.vocab_size:
            raise DataError(
                f"the data has the id {largest:,}, but the model's vocabulary has only "
                f"{self.vocab_size:,} tokens",
                hint="prepare the data with the model's tokenizer; if you added tokens, call "
                "`model.resize_token_embeddings(len(tokenizer))`",
            )
        self._check_length(longest_sample(batch))

    def check_width(self, batch: Batch) -> None:
        """Refuses rows, as the model gets them, in which it would misplace or fail on a token."""
        width = batch["input_ids"].shape[1]
        if not self.max_width or width <= self.max_width:
            return
        if self._row_limit == "floor_scale":
            # Only samples that do not begin their row get another attention temperature.
            index = torch.arange(width)
            is_moved = batch.get("position_ids", index) != index
            if not (is_moved & (batch["labels"] >= 0))[:, self.max_width :].any():
                return
        raise UnsupportedError(
            f"a row has {width:,} tokens, but this model goes by the index in the row, and its "
            f"`{self._row_limit}` is {self.max_width:,}",
            hint="lower the batch size or the pack size, or pack with `--unpacked`; a GPT "
            "dataset's rows have `seq_length` + 1 tokens",
        )

    def _check_length(self, length: int) -> None:
        if self.num_positions and length > self.num_positions:
            raise DataError(
                f"a sample has {length:,} tokens, but the model's `max_position_embeddings` "
                f"allows {self.num_positions:,}",
                hint=f"pack with `--max-length {self.num_positions}`, or lower `seq_length`",
            )


def longest_sample(batch: Batch) -> int:
    """The tokens in the longest sequence of a batch, padding sequences aside."""
    if "position_ids" not in batch:
        return int(batch["input_ids"].shape[1])
    is_scored = batch["labels"] >= 0 if "labels" in batch else batch["completion_mask"]
    return int((batch["position_ids"] * is_scored).max()) + 1


def row_adapter_of(model: Any) -> str | None:
    """The name of a PEFT adapter that takes each row for one sample, if the model has one."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            return str(config.peft_type.value)
        if getattr(config, "alora_invocation_tokens", None):
            return "alora_invocation_tokens"
    return None


def check_adapter(model: Any, remedy: str) -> None:
    """Refuses an adapter that cannot be trained on packs."""
    if name := row_adapter_of(model):
        raise UnsupportedError(
            f"an adapter with `{name}` acts once on each row, and not on each packed sample",
            hint=remedy,
        )


def check_objective(model: Any, dataset: Served) -> None:
    """Refuses a model that would shift the labels otherwise than the dataset expects."""
    core = core_of(model)
    name = type(core).__name__
    if is_masked(dataset):
        if name.endswith(("ForCausalLM", "LMHeadModel")):
            raise UsageError(
                f"`{name}` predicts the next token, but a BERT dataset labels masked tokens",
                hint="use `AutoModelForMaskedLM` or `AutoModelForPreTraining`, or a GPT dataset",
            )
    elif name.endswith(("ForMaskedLM", "ForPreTraining", "Classification")) or getattr(
        getattr(core, "config", None), "is_encoder_decoder", False
    ):
        raise UsageError(
            f"`{name}` does not predict the next token, which this dataset is labelled for",
            hint="use `AutoModelForCausalLM`",
        )


def check_tokenizer(processing_class: Any, dataset: Served) -> None:
    """Refuses a tokenizer in which an id of the packs means another token.

    Tokens may have been added since, and the EOS or padding token may have been changed.
    """
    given = getattr(processing_class, "tokenizer", processing_class)
    record = dataset.record if isinstance(dataset, PackedDataset) else None
    if not record or not record["vocab_size"] or not hasattr(given, "backend_tokenizer"):
        return
    fingerprint, name = record["tokenizer_fingerprint"], record["tokenizer_name"]
    if Tokenizer.load(given).fingerprint == fingerprint:
        return
    loaded = _loadable(given.name_or_path, name)
    original = next((it for it in loaded if it.fingerprint == fingerprint), None)
    cause = "which differs from it and can no longer be loaded to compare them"
    if original is not None:
        tokens = {id: token for token, id in given.get_vocab().items()}
        ids = range(original.vocab_size)
        id = next((id for id in ids if original.token(id) not in (None, tokens.get(id))), None)
        if id is None:
            return
        cause = f"in which the id {id:,} is {original.token(id)!r}, not {tokens.get(id)!r}"
    raise DataError(
        f"the trainer has the tokenizer `{given.name_or_path}`, but the packs were made with "
        f"`{name}`, {cause}",
        hint="pack again with the model's tokenizer, or give the packs' as `processing_class`",
    )


def _loadable(*names: str) -> Iterator[Tokenizer]:
    for name in filter(None, names):
        with suppress(TrainioError):
            yield Tokenizer.load(name)
