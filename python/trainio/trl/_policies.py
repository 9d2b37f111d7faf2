"""What DPO and KTO share: the log-probabilities of a policy and of its reference."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from trl.trainer.utils import FusedCausalLMOutput, use_adapter

from trainio.transformers._batches import IGNORED, Batch, is_ours
from trainio.transformers._passes import balancing_without_padding
from trainio.transformers._probe import core_of
from trainio.transformers._settings import refuse
from trainio.trl._preferences import Metrics, PreferenceFeeding
from trainio.trl._sequences import Sequences

_REFERENCE_FILE = "reference.safetensors"


@dataclass(frozen=True)
class Scores:
    """What a model says of the scored tokens of some sequences.

    Attributes:
        counts: The number of scored tokens in each sequence.
        values: `log_probs` and the other outputs of TRL's head, with one entry for each token.
        aux_loss: The load-balancing loss of a mixture of experts, if it was asked for.
    """

    counts: list[int]
    values: dict[str, Tensor]
    aux_loss: Tensor | None = None

    @classmethod
    def joined(cls, parts: Sequence[Self], device: torch.device) -> Self:
        values = {name: torch.cat([it.values[name] for it in parts]) for name in parts[0].values}
        return cls([count for it in parts for count in it.counts], values).to(device)

    @property
    def log_probs(self) -> Tensor:
        return self.values["log_probs"]

    def to(self, device: torch.device) -> Self:
        return type(self)(self.counts, {name: it.to(device) for name, it in self.values.items()})

    def in_rows(self, order: Sequence[int]) -> Any:
        """The output of TRL's head for these sequences, as if each had a prompt of one token."""

        def rows(values: Tensor) -> Tensor:
            sequences = torch.split(values, self.counts)
            return pad_sequence([sequences[at] for at in order], batch_first=True)

        fields = {name: rows(it) for name, it in self.values.items()}
        return FusedCausalLMOutput(**fields, aux_loss=self.aux_loss)


class PolicyFeeding(PreferenceFeeding):
    """`PreferenceFeeding` for a language model that is compared with a reference."""

    stock_methods: ClassVar[Mapping[str, str]] = {
        **PreferenceFeeding.stock_methods,
        "_prepare_dataset": "dataset processing_class args dataset_name",
        "_get_output_dir": "trial",
    }

    _has_resumed_reference = False

    def models_to_check(self) -> list[Any]:
        """The policy, and the reference if it is a model of its own."""
        return [self.model] + [self.ref_model] * (self.ref_model is not None)

    def _scores(self, model: Any, sequences: Sequences, *, with_aux_loss: bool = False) -> Scores:
        batch, layout = self._laid_out(model, sequences)
        is_scored = torch.cat(layout.sequences.masks).bool()
        labels = batch["input_ids"].masked_fill(~layout.spread(is_scored), IGNORED)
        balancing: AbstractContextManager[None] = nullcontext()
        if with_aux_loss:
            batch["output_router_logits"] = True
            if "attention_mask" not in batch:
                balancing = balancing_without_padding(model, layout.is_real.flatten)
        with balancing:
            outputs = model(**batch, labels=labels, fused_lm_head=True)
        # A row's first token has no score, and prompt tuning puts its virtual tokens before it.
        places, width = layout.places[is_scored].to(outputs.log_probs.device), labels.shape[1]
        values = {
            name: it[places // width, places % width - width].to(self.args.device)
            for name, it in outputs.items()
            if it.dim() == 2
        }
        if not sequences:
            return Scores([], {name: it[:0] for name, it in values.items()})
        counts = torch.stack([it.sum() for it in sequences.masks]).tolist()
        return Scores(counts, values, outputs.aux_loss)

    def _reference_scores(self, sequences: Sequences) -> Scores:
        model, adapter = self.ref_model, nullcontext()
        if model is None:
            model = self.model
            adapted = self.accelerator.unwrap_model(model)
            adapter = use_adapter(adapted, "ref" if "ref" in adapted.peft_config else None)
        with torch.no_grad(), adapter:
            scores = self._scores(model, sequences)
        return Scores(scores.counts, {"log_probs": scores.log_probs})

    def _loss_from_scores(
        self,
        policy: Scores,
        reference: Scores,
        order: Sequence[int],
        inputs: Batch,
        **attributes: Any,
    ) -> tuple[Tensor, Metrics]:
        """TRL's loss and metrics for a batch that has the sequences in this `order`."""
        counts = torch.tensor([policy.counts[at] for at in order], device=self.args.device)
        places = torch.arange(max(policy.counts) + 1, device=self.args.device)
        mask = ((places > 0) & (places <= counts[:, None])).long()
        # No model reads the ids, and the number of tokens is counted elsewhere.
        inputs = inputs | dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), mask)
        outputs = reference.in_rows(order)
        return self._stock_loss(
            policy.in_rows(order), inputs, ref_model=lambda **_: outputs, **attributes
        )

    # TRL's checkpoints lack a reference that `sync_ref_model` has moved.

    @property
    def _is_sharded(self) -> bool:
        weights = self.ref_model.parameters() if self.ref_model is not None else ()
        is_split = any(isinstance(it, DTensor) for it in weights)
        return bool(is_split or self.is_fsdp_enabled or self.is_deepspeed_enabled)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        has_moved = self.args.sync_ref_model or self._has_resumed_reference
        is_saver = self.args.should_save and not self.args.save_only_model
        if has_moved and is_saver and is_ours(self.train_dataset) and not self._is_sharded:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            save_model(core_of(self.ref_model), str(folder / _REFERENCE_FILE))
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> Any:
        lengths = max_steps, num_update_steps_per_epoch, num_train_epochs
        position = super()._init_training_state(*lengths, resume_from_checkpoint, trial)
        if resume_from_checkpoint and is_ours(self.train_dataset):
            self._resume_reference(Path(resume_from_checkpoint, _REFERENCE_FILE))
        return position

    def _resume_reference(self, file: Path) -> None:
        args = self.args
        has_synced = args.sync_ref_model and self.state.global_step >= args.ref_model_sync_steps
        refuse(
            [
                (
                    self._is_sharded and (has_synced or file.exists()),
                    "a reference that `sync_ref_model` has moved cannot be resumed while sharded",
                    "start a new run from the checkpoint's weights",
                ),
                (
                    has_synced and not file.exists(),
                    f"`sync_ref_model` had moved the reference, but `{file}` is missing",
                    "start a new run from the checkpoint's weights, or turn `sync_ref_model` off "
                    "to go on with the first reference",
                ),
            ]
        )
        if file.exists() and self.ref_model is not None:
            load_model(core_of(self.ref_model), file)
            self._has_resumed_reference = True
