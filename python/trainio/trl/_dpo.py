"""TRL's `DPOTrainer` for packed pairs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import trl
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainio.transformers._batches import Batch
from trainio.trl._policies import PolicyFeeding, Scores
from trainio.trl._preferences import Metrics, Part, Whole
from trainio.trl._sequences import Sequences

# These losses are means of one term for each pair. Any other, such as `aot`, which sorts the
# batch, is computed over the whole step.
_BY_PAIR = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "udpo"),
}


@dataclass(frozen=True)
class _Linearized:
    """The loss of a whole step, and what each of this rank's micro batches needs to follow it.

    Attributes:
        slopes: The derivative of the loss, summed over pairs, by each of the policy's scores.
    """

    loss: Tensor
    slopes: list[Tensor]
    references: list[Scores]


class DPOTrainer(PolicyFeeding, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer`, with the same arguments, that also takes packed pairs.

    With a `PackedDataset` of `pack --task preference`, the loss, gradients and metrics of a step
    are those that TRL gives with all the step's pairs in one batch, on any number of ranks and
    micro batches. Batch sizes count packs. With any other dataset it is the stock class.
    """

    task: ClassVar[str] = "preference"

    def _settings_for_stock(self, args: Any) -> Mapping[str, Any]:
        # TRL would warn that it pads after all.
        return {"padding_free": False}

    def _mean_loss(self, model: Any, batch: Batch, part: Part) -> Tensor:
        whole, others = part.whole, set(self.loss_types) - _BY_PAIR
        is_divided = len(whole.samples) > 1
        needs_whole = is_divided and bool(others if self.use_weighting else others - {"sft"})
        if is_divided and others and whole.survey is None:
            whole.survey = self._linearize(model, whole) if needs_whole else self._length_in(whole)

        sequences = Sequences.of(batch, self.args.device)
        policy = self._scores(model, sequences, with_aux_loss=self.aux_loss_enabled)
        if needs_whole:
            reference = whole.survey.references[part.number]
        else:
            reference = self._reference_scores(sequences)
        if not sequences:
            return policy.log_probs.sum()

        num_pairs = len(sequences) // 2
        num_chosen, num_rejected = sum(policy.counts[::2]), sum(policy.counts[1::2])
        if needs_whole:
            # With no loss types, TRL gives the metrics and any load-balancing loss.
            loss, metrics = self._pair_loss(policy, reference, loss_types=[], loss_weights=[])
            change = (policy.log_probs * whole.survey.slopes[part.number]).sum() / num_pairs
            loss = loss + whole.survey.loss + (change - change.detach())
        else:
            # `sft` is a mean over tokens, so these pairs weigh as much as their tokens.
            scale = num_chosen / num_pairs / whole.survey if whole.survey else 1.0
            weights = zip(self.loss_types, self.loss_weights, strict=True)
            scaled = [weight * scale if name == "sft" else weight for name, weight in weights]
            loss, metrics = self._pair_loss(policy, reference, loss_weights=scaled)
        counts = {
            "entropy": num_chosen + num_rejected,
            "mean_token_accuracy": num_chosen,
            "logits/chosen": num_chosen,
            "logits/rejected": num_rejected,
        }
        self._tally(metrics, num_pairs, counts)
        return loss

    def _pair_loss(
        self, policy: Scores, reference: Scores, **attributes: Any
    ) -> tuple[Tensor, Metrics]:
        numbers = range(len(policy.counts))
        chosen_first = [*numbers[::2], *numbers[1::2]]
        return self._loss_from_scores(policy, reference, chosen_first, {}, **attributes)

    def _length_in(self, whole: Whole) -> float:
        """The mean number of scored tokens on a chosen side."""
        cpu = torch.device("cpu")
        own = [
            int(it.sum()) for batch in whole.batches for it in Sequences.of(batch, cpu).masks[::2]
        ]
        num_tokens, num_pairs = map(sum, zip(*whole.gather((sum(own), len(own))), strict=True))
        return float(num_tokens / num_pairs)

    def _linearize(self, model: Any, whole: Whole) -> _Linearized:
        """Scores all pairs without gradients, and differentiates TRL's loss by those scores.

        The gradient of a micro batch's scores, weighted by their slopes, is then its exact share.
        """
        device, cpu = self.args.device, torch.device("cpu")
        # The passes with gradients must draw the same dropout masks.
        devices = [] if device.type == "cpu" else [device]
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
            policies = [self._scores(model, Sequences.of(it, device)) for it in whole.batches]
            references = [self._reference_scores(Sequences.of(it, device)) for it in whole.batches]
        ranks = whole.gather((Scores.joined(policies, cpu), Scores.joined(references, cpu)))
        policy, reference = (Scores.joined(it, device) for it in zip(*ranks, strict=True))
        # The hooks of `activation_offloading` expect one backward pass, that of the model.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda it: it):
            policy.log_probs.requires_grad_()
            loss, _ = self._pair_loss(policy, reference, aux_loss_enabled=False)
            [slopes] = torch.autograd.grad(loss * (len(policy.counts) // 2), policy.log_probs)
        own = torch.split(slopes, [len(it.log_probs) for it, _ in ranks])[whole.dp_rank]
        sizes = [len(it.log_probs) for it in policies]
        return _Linearized(loss.detach(), list(torch.split(own, sizes)), references)
