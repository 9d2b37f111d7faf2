"""transformers' `Trainer` for packs and for GPT and BERT datasets."""

from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

from trainio._packed import PackedDataset
from trainio.errors import UnsupportedError
from trainio.transformers._batches import IGNORED, Batch, targets_of
from trainio.transformers._feeding import LoaderFeeding
from trainio.transformers._feeds import Feed
from trainio.transformers._fit import Limits, row_adapter_of
from trainio.transformers._probe import core_of, scores_first_label, text_config_of
from trainio.transformers._tally import Tally

_NUM_POSITIONS_AT_ONCE = 1024
_PAIR_LOSS = "next_sentence_loss"


class Trainer(LoaderFeeding, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the same arguments, that also takes trainio's datasets.

    With a `PackedDataset`, or a dataset of `build_datasets(..., style="hf")`, it keeps packed
    samples apart, divides the loss by the trained tokens of the whole step, evaluates each sample
    once, and resumes at the next sample on any number of ranks. With any other dataset it is the
    stock class.
    """

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """This micro batch's share of the step's loss, or its mean if no count is given."""
        if self.feed is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs, dataset = dict(inputs), self.feed.dataset
        sources, targets = inputs.pop("source_ids", None), targets_of(inputs, self.feed.is_masked)
        weight: Any = self.count_in_batch(inputs)
        is_empty, width = not weight, inputs["input_ids"].shape[1]
        if self.compute_loss_func is not None:
            labels = inputs.pop("labels")
            outputs, weight = model(**inputs), num_items_in_batch or torch.tensor(max(weight, 1))
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=weight)
        elif self.label_smoother is not None:
            del inputs["labels"]
            outputs = model(**inputs)
            loss = self.label_smoother((_logits(outputs, width, targets),), targets)
        else:
            config = text_config_of(model)
            if not self.model.training and getattr(config, "output_router_logits", False):
                # The balancing loss would make `eval_loss` depend on the batch size.
                inputs["output_router_logits"] = False
            # Many models take `num_items_in_batch` and ignore it, so none is given the count.
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        if sources is not None and isinstance(dataset, PackedDataset):
            losses = _token_losses(_logits(outputs, width, targets), targets)
            tally_sources(self.tally, dataset, losses, sources, targets)

        # BERT's second loss is a mean over samples, so it needs a divisor of its own.
        pair_logits = getattr(outputs, "seq_relationship_logits", None)
        pairs, pair_total = inputs.get("next_sentence_label"), None
        if pair_logits is not None and pairs is not None and self.compute_loss_func is None:
            pair_total = cross_entropy(pair_logits.float(), pairs, reduction="sum")
            num_pairs = (pairs != IGNORED).sum()
            self.tally.add(_PAIR_LOSS, pair_total, num_pairs)
            if self.label_smoother is None:
                loss = loss - pair_total / num_pairs.clamp(min=1)

        if is_empty:
            # The mean of no tokens is NaN, though its gradient is 0.
            loss = loss.nan_to_num() * 0
        if num_items_in_batch is not None:
            loss = self.share_of_step(loss * weight, num_items_in_batch)
            if pair_total is not None:
                loss = loss + self.share_of_step(pair_total, self.feed.step.counts.num_samples)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The stock loop, with exact means. BERT's two losses are added up at the end."""
        output = super().evaluation_loop(*args, **kwargs)
        for key, value in output.metrics.items():
            if key.endswith(_PAIR_LOSS):
                output.metrics[key.replace(_PAIR_LOSS, "loss")] += value
        return output

    def _check_objective(self, feed: Feed) -> None:
        super()._check_objective(feed)
        if feed.is_masked or self.compute_loss_func or self.label_smoother:
            return
        model = self.model
        if row_adapter_of(model):
            # Its virtual tokens predict the first label, and sharded weights need its wrapper.
            if self.is_fsdp_enabled or self.is_deepspeed_enabled:
                return
            model = core_of(model)
        if scores_first_label(model, Limits(model).vocab_size or 2, self.args.device):
            raise UnsupportedError(
                f"the loss of `{type(core_of(model)).__name__}` does not shift the labels, so it "
                "would learn to copy its input",
                hint="use `trainio.trl.SFTTrainer`, or give a `compute_loss_func` that shifts them",
            )


def tally_sources(
    tally: Tally,
    dataset: PackedDataset,
    losses: torch.Tensor,
    sources: torch.Tensor,
    targets: torch.Tensor,
) -> None:
    """Adds the loss of each target to the mean of its source."""
    is_trained, names = targets != IGNORED, dataset.sources
    numbers = sources[:, 1:][is_trained].long()
    losses = losses.detach().to(numbers.device)[is_trained].float()
    totals = losses.new_zeros(len(names)).index_add(0, numbers, losses)
    for name, total, count in zip(names, totals, numbers.bincount(None, len(names)), strict=True):
        tally.add(f"loss/{name}", total, count)


def _logits(outputs: Any, width: int, targets: torch.Tensor) -> torch.Tensor:
    """The logits that predict `targets`. Prompt tuning puts its own before the `width` inputs."""
    if isinstance(outputs, dict):
        logits = outputs.get("logits", outputs.get("prediction_logits"))
    else:
        logits = next((it for it in outputs if torch.is_tensor(it) and it.dim() == 3), None)
    if logits is None:
        raise UnsupportedError(
            "the loss by source needs the logits, which this model does not return",
            hint="turn `use_liger_kernel` or `return_sources` off, or use `trainio.trl.SFTTrainer`",
        )
    aligned: torch.Tensor = logits[:, -width:][:, : targets.shape[1]]
    return aligned


@torch.no_grad()
def _token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    parts = (
        torch.split(it.to(logits.device), _NUM_POSITIONS_AT_ONCE, 1) for it in (logits, targets)
    )
    pairs = zip(*parts, strict=True)
    return torch.cat([cross_entropy(a.float().mT, b, reduction="none") for a, b in pairs], 1)
