"""The sampler that NeMo's strategy takes from a data module.

NeMo's own keeps a second count of the position. This one only reports the data module's.
"""

from __future__ import annotations

import dataclasses
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainio._loader import _data_parallel_place
from trainio.errors import UsageError
from trainio.lightning._trainer import data_parallel_place

if TYPE_CHECKING:
    from trainio.lightning._base import DataModule


def tokenizer_for_nemo(tokenizer: Any) -> Any:
    """Loads a tokenizer name under NeMo, which passes the tokenizer object to the model."""
    if isinstance(tokenizer, str) and "nemo.lightning" in sys.modules:
        return import_module("nemo.collections.common.tokenizers").AutoTokenizer(tokenizer)
    return tokenizer


class DataSampler:
    """The members of NeMo's `MegatronDataSampler`."""

    # Any other type makes NeMo split what it gets, and the loaders already give micro batches.
    dataloader_type = "single"

    def __init__(self, module: DataModule) -> None:
        self._module = module
        self.decoder_seq_len: int | None = None
        self.output_log = True
        self._step_size = 0

    @property
    def seq_len(self) -> int | None:
        return self._module.seq_length

    @property
    def micro_batch_size(self) -> int:
        return self._module.micro_batch_size

    @property
    def global_batch_size(self) -> int:
        return self._module.global_batch_size

    @property
    def rampup_batch_size(self) -> Any:
        return self._module.rampup_batch_size

    @property
    def current_global_batch_size(self) -> int:
        """The size of the step under way. Evaluation does not ramp up."""
        trainer = self._module.trainer
        if trainer is not None and (trainer.evaluating or trainer.sanity_checking):
            return self.global_batch_size
        return self._module._schedule().size_at(self.compute_consumed_samples())

    @property
    def num_microbatches(self) -> int:
        return self._micro_batches_in(self.current_global_batch_size)

    @property
    def last_num_microbatches(self) -> int:
        return self._micro_batches_in(self.global_batch_size)

    @property
    def _dp_size(self) -> int:
        place = data_parallel_place(self._module.trainer)
        return _data_parallel_place(place.get("dp_rank"), place.get("dp_size"))[1]

    def _micro_batches_in(self, global_batch_size: int) -> int:
        count, rest = divmod(global_batch_size, self.micro_batch_size * self._dp_size)
        if rest:
            raise UsageError(
                f"the global batch size {global_batch_size} is not divisible by "
                f"`micro_batch_size` {self.micro_batch_size} x `dp_size` {self._dp_size}"
            )
        return count

    def compute_consumed_samples(self, steps_since_resume: int = 0) -> int:
        """The samples in finished steps. The data module tracks them, so the argument is unused."""
        training = self._module._training
        return training.consumed_samples if training else 0

    def setup(self, global_rank: int) -> None:
        """Sets up Megatron's process-wide calculator, which NeMo's callbacks read."""
        self._publish(global_rank, self.global_batch_size)

    def _publish(self, global_rank: int, global_batch_size: int) -> None:
        self._step_size = global_batch_size
        calculator = import_module("megatron.core.num_microbatches_calculator")
        calculator.reconfigure_num_microbatches_calculator(
            rank=global_rank,
            rampup_batch_size=None,
            global_batch_size=global_batch_size,
            micro_batch_size=self.micro_batch_size,
            data_parallel_size=self._dp_size,
        )

    def connect(self, trainer: Any) -> None:
        self.trainer = trainer

    def transform_dataloader(self, dataloader: Any, consumed_samples: int = 0) -> Any:
        """Returns the loader unchanged, since it already divides the samples among the ranks."""
        return dataloader

    def on_megatron_step_start(self, step: Any) -> Any:
        if (size := self.current_global_batch_size) != self._step_size:
            self._publish(self.trainer.global_rank, size)
        return dataclasses.replace(
            step,
            seq_length=self.seq_len,
            micro_batch_size=self.micro_batch_size,
            num_microbatches=self._micro_batches_in(size),
            decoder_seq_length=self.decoder_seq_len,
        )

    def on_megatron_step_end(self, step: Any) -> None:
        training = self._module._training
        if self.output_log and training and step.trainer and step.trainer.training:
            consumed = training.loader.consumed_samples
            step.pl_module.log("consumed_samples", consumed, prog_bar=True, batch_size=1)
            step.pl_module.log("global_batch_size", self._step_size, prog_bar=True, batch_size=1)
