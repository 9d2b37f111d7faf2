"""Checks that a dataset suits a model and its tokenizer."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from trainio._packed import PackedDataset
from trainio._tokenizer import Tokenizer
from trainio.errors import DataError, TrainioError, UsageError
from trainio.transformers._batches import Batch, Served, is_masked
from trainio.transformers._probe import core_of


class Limits:
    """The ids and positions that a model can take. A limit that it does not state is None."""

    def __init__(self, model: Any) -> None:
        config = getattr(core_of(model), "config", None)
        if hasattr(config, "get_text_config"):
            config = config.get_text_config()  # type: ignore[union-attr]
        self.vocab_size: int | None = getattr(config, "vocab_size", None)
        self.num_positions: int | None = None
        # Rotary positions have no end, and training on longer samples is how they are extended.
        if not getattr(config, "rope_parameters", None):
            self.num_positions = getattr(config, "max_position_embeddings", None)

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
