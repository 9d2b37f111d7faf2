"""TRL's `KTOTrainer` for packed replies with labels."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
import trl
from torch import Tensor

from trainio._packed import PackedDataset
from trainio._values import logger
from trainio.transformers._batches import Batch
from trainio.transformers._feeds import TrainingFeed
from trainio.transformers._fit import Limits
from trainio.transformers._settings import refuse
from trainio.trl._policies import PolicyFeeding
from trainio.trl._preferences import Metrics, Part, Whole
from trainio.trl._sequences import Sequences


class KTOTrainer(PolicyFeeding, trl.KTOTrainer):  # type: ignore[misc]
    """`trl.KTOTrainer`, with the same arguments, that also takes packed replies with labels.

    With a `PackedDataset` of `pack --task feedback`, the loss, gradients and metrics of a step are
    those that TRL gives with all the step's samples in one batch, on any number of ranks and micro
    batches. So the KL term joins each prompt with the reply of the sample before it in the step.
    Batch sizes count packs. With any other dataset it is the stock class.
    """

    task: ClassVar[str] = "feedback"
    stock_methods: ClassVar[Mapping[str, str]] = {
        **PolicyFeeding.stock_methods,
        "_compute_kl_logps": "model batch",
    }

    def shuffles(self) -> bool:
        """Always, since TRL shuffles the rows before its default "sequential" order reads them."""
        return True

    def get_train_dataloader(self) -> Any:
        """A feed for packs, and otherwise the stock data loader."""
        feed = super().get_train_dataloader()
        if not isinstance(feed, TrainingFeed) or not isinstance(feed.dataset, PackedDataset):
            return feed
        counts = feed.dataset.record["counts"] if feed.dataset.record else None
        has_single_samples = counts["max_samples_per_pack"] == 1 if counts else feed.in_rows
        refuse(
            [
                (
                    self.calculate_KL and feed.global_batch_size == 1 and has_single_samples,
                    "KTO's KL term needs several samples in a step, but each step would have one",
                    "raise `per_device_train_batch_size` or `gradient_accumulation_steps`",
                )
            ]
        )
        if counts:
            self._note_balance(counts.get("num_desirable", 0), counts["num_samples"])
        return feed

    def _note_balance(self, num_good: int, num_samples: int) -> None:
        num_bad = num_samples - num_good
        good, bad = num_good * self.desirable_weight, num_bad * self.undesirable_weight
        if num_good != num_bad and not bad <= good <= bad * 4 / 3:
            logger.warning(
                "%d desirable and %d undesirable replies weigh %g against %g; KTO's authors advise "
                "a ratio of 1 to 1.33, which `desirable_weight` or `undesirable_weight` can give",
                *(num_good, num_bad, good, bad),
            )

    def _settings_for_stock(self, args: Any) -> Mapping[str, Any]:
        # TRL insists on these because it finds the mismatched replies within a micro batch.
        size = max(args.per_device_train_batch_size, 2)
        return {"per_device_train_batch_size": size, "train_sampling_strategy": "sequential"}

    def _mean_loss(self, model: Any, batch: Batch, part: Part) -> Tensor:
        whole, device = part.whole, self.args.device
        if whole.survey is None:
            whole.survey = self._kl(model, whole) if self.calculate_KL else 0.0

        sequences = Sequences.of(batch, device)
        policy = self._scores(model, sequences, with_aux_loss=self.aux_loss_enabled)
        reference = self._reference_scores(sequences)
        if not sequences:
            return policy.log_probs.sum()

        # TRL asks for the policy's scores of the mismatched replies, and then the reference's.
        answers = iter(torch.tensor([[whole.survey], [0.0]], device=device))
        loss, metrics = self._loss_from_scores(
            policy,
            reference,
            range(len(sequences)),
            {"label": batch["label"]},
            _compute_kl_logps=lambda model, batch: next(answers),
        )
        counts = {"entropy": sum(policy.counts)}
        labelled = list(zip(policy.counts, batch["label"].tolist(), strict=True))
        for side, label in (("chosen", True), ("rejected", False)):
            lengths = [length for length, it in labelled if it == label]
            counts |= dict.fromkeys((f"rewards/{side}", f"logps/{side}"), len(lengths))
            counts[f"logits/{side}"] = sum(lengths)
        metrics.pop("rewards/margins", None)
        self._tally(metrics, len(sequences), counts)
        return loss

    def _complete(self, metrics: Metrics, mode: str, prefix: str) -> None:
        chosen, rejected = (metrics.get(f"{prefix}rewards/{it}") for it in ("chosen", "rejected"))
        if chosen is not None and rejected is not None:
            metrics[f"{prefix}rewards/margins"] = chosen - rejected

    @torch.no_grad()
    def _kl(self, model: Any, whole: Whole) -> float:
        """The mean log-ratio of the policy to the reference, over the mismatched replies."""
        total, num_samples = 0.0, 0
        for sequences in self._mismatched_in(whole):
            policy, reference = self._scores(model, sequences), self._reference_scores(sequences)
            total += float((policy.log_probs - reference.log_probs).sum())
            num_samples += len(sequences)
        totals, counts = zip(*whole.gather((total, num_samples)), strict=True)
        return float(sum(totals) / max(sum(counts), 1))

    def _mismatched_in(self, whole: Whole) -> Iterator[Sequences]:
        """This rank's share of the mismatched samples, in as many batches as every other's."""
        feed, samples, device = whole.feed, whole.samples, self.args.device
        ends = (Limits(it).max_length for it in self.models_to_check())
        limits = self.args.max_length, min(filter(None, ends), default=None)
        if feed is None:
            [own] = (Sequences.of(it, device) for it in whole.batches)
            yield _mismatched(own, own, *limits)
            return
        size = feed.micro_batch_size
        for first in range(0, len(samples), size * feed.dp_size):
            start = first + size * feed.dp_rank
            if start >= len(samples):
                yield Sequences([], [])
                continue
            own, before = (
                Sequences.of(feed._reader.batch(list(numbers)), device)
                for numbers in (samples[start : start + size], [samples[start - 1]])
            )
            yield _mismatched(own, before, *limits)


def _mismatched(
    own: Sequences, before: Sequences, max_length: int | None, model_limit: int | None
) -> Sequences:
    """Each prompt with the reply before it. The first gets the last reply of `before`."""
    samples = list(zip(before.ids[-1:] + own.ids, before.masks[-1:] + own.masks, strict=True))
    forks = [int(mask.argmax()) for _, mask in samples]
    mismatched = Sequences([], [])
    for at in range(1, len(samples)):
        # TRL cuts these too. Only its default limit can be shorter than a sample, and is ignored.
        limit = max_length if max_length and len(samples[at][0]) <= max_length else None
        limit = min(filter(None, (limit, model_limit)), default=None)
        for joined, prompt, reply in zip(
            (mismatched.ids, mismatched.masks), samples[at], samples[at - 1], strict=True
        ):
            joined.append(torch.cat([prompt[: forks[at]], reply[forks[at - 1] :]])[:limit])
    return mismatched
