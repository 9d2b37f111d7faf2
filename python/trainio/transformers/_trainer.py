"""transformers' `Trainer` for packs and for GPT and BERT datasets."""

from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

from trainio._packed import PackedDataset
from trainio.errors import UnsupportedError
from trainio.transformers._batches import IGNORED, Batch, targets_of
from trainio.transformers._feeding import LoaderFeeding
from trainio.transformers._tally import Tally

_NUM_ROWS_AT_ONCE = 1024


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
        sources, targets = inputs.pop("source_ids", None), targets_of(inputs, dataset)
        count = self.count_in_batch(inputs)
        if self.compute_loss_func is not None:
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            divisor = num_items_in_batch
            if divisor is None:
                divisor = torch.tensor(max(count, 1), device=labels.device)
            mean = self.compute_loss_func(outputs, labels, num_items_in_batch=divisor)
            weight = divisor if count else 0
        else:
            mean, outputs = self._mean_loss(model, inputs, targets)
            weight = count
        if sources is not None and isinstance(dataset, PackedDataset):
            losses = _token_losses(outputs, targets)
            tally_sources(self.tally, dataset, losses, sources, targets)
        # The mean of no tokens is NaN, though its gradient is 0.
        loss = mean if count else mean.nan_to_num() * 0
        if num_items_in_batch is not None:
            loss = self.share_of_step(loss * weight, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _mean_loss(self, model: Any, inputs: Batch, targets: torch.Tensor) -> tuple[Any, Any]:
        """Many models take `num_items_in_batch` and ignore it, so none is given the count."""
        if self.label_smoother is None:
            return super().compute_loss(model, inputs, return_outputs=True)  # type: ignore[no-any-return]
        outputs = model(**{key: it for key, it in inputs.items() if "label" not in key})
        return self.label_smoother((_logits(outputs, targets),), targets), outputs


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


def _logits(outputs: Any, targets: torch.Tensor) -> torch.Tensor:
    """The logits that predict `targets`. Virtual tokens of prompt tuning come before them."""
    if isinstance(outputs, dict):
        logits = outputs.get("logits", outputs.get("prediction_logits"))
    else:
        logits = next((it for it in outputs if torch.is_tensor(it) and it.dim() == 3), None)
    if logits is None:
        raise UnsupportedError(
            "the loss by source needs the logits, which this model does not return",
            hint="turn `use_liger_kernel` or `return_sources` off, or use `trainio.trl.SFTTrainer`",
        )
    return logits[:, : targets.shape[1]]  # type: ignore[no-any-return]


@torch.no_grad()
def _token_losses(outputs: Any, targets: torch.Tensor) -> torch.Tensor:
    logits = _logits(outputs, targets)
    parts = (it.split(_NUM_ROWS_AT_ONCE, 1) for it in (logits, targets.to(logits.device)))
    pairs = zip(*parts, strict=True)
    return torch.cat([cross_entropy(a.float().mT, b, reduction="none") for a, b in pairs], 1)
