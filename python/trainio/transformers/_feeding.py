"""The mixin of all of trainio's trainers, with its loss arithmetic and its evaluation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import recursively_apply

from trainio._packed import PackedDataset
from trainio.transformers import _settings
from trainio.transformers._arguments import datasets_in
from trainio.transformers._batches import IGNORED, Batch, is_ours, targets_of
from trainio.transformers._feeds import Feed
from trainio.transformers._tally import Tally
from trainio.transformers._training import Training

__all__ = ["LoaderFeeding", "datasets_in"]


class LoaderFeeding(Training):
    """Goes before a stock trainer in the bases, and feeds it trainio's datasets from a `Loader`.

    Any other dataset takes the stock path. A subclass sets `task`, and overrides `compute_loss`:

    - If `self.feed` is None, the batch is not ours: call `super()`.
    - In training, `num_items_in_batch` is `count_in_step` of the whole step. Return
      `self.share_of_step(sum of this micro batch's losses, num_items_in_batch)`.
    - In evaluation it is None. Return the mean of this micro batch. The mixin weighs it by
      `count_in_batch`, and passes over it if that is 0.
    - A micro batch may be padding alone, in training too. Its loss must still reach the weights.
    - `self.tally.add(name, total, count)` logs a metric as an exact mean over ranks and batches.
    - `self.feed.step` has the `counts` and `samples` of the whole step. See `Feed` for the rest.

    It may also extend `check_settings`, `shuffles`, `models_to_check` and `stock_methods`.
    """

    def count_in_batch(self, batch: Batch) -> int:
        """How much of `count_in_step` is in one micro batch."""
        if self.task == "sft":
            assert self.feed is not None
            return int((targets_of(batch, self.feed.is_masked) != IGNORED).sum())
        return len(batch["chosen_seq" if self.task == "preference" else "sample_seq"])

    def share_of_step(self, total: torch.Tensor, count: Any) -> torch.Tensor:
        """What `compute_loss` returns to make the step's loss the sum of `total` over `count`."""
        share: torch.Tensor = total / count * self.dp_size * self.stock_divisor
        return share

    @property
    def stock_divisor(self) -> int:
        """What the stock `training_step` divides the result of `compute_loss` by."""
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        return 1 if is_scaled else int(getattr(self, "current_gradient_accumulation_steps", 1))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """A feed for one of trainio's datasets, and otherwise the stock data loader."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if not is_ours(dataset):
            return super().get_eval_dataloader(eval_dataset)
        return self.feed_of(dataset, self.args.eval_batch_size)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """A feed for one of trainio's datasets, and otherwise the stock data loader."""
        if not is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self.feed_of(test_dataset, self.args.eval_batch_size)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The stock loop. Over a feed, the loss is an exact mean and predictions are by sample."""
        outer = self.feed, self.tally, self.gather_function, self.label_names
        self.feed = dataloader if isinstance(dataloader, Feed) else None
        self.tally = Tally()
        try:
            if self.feed is not None:
                self.gather_function: Callable[[Any], Any] = lambda losses: losses
                if self.task == "sft":
                    # The stock class looks for them in the signature, which may be `**kwargs`.
                    self.label_names: list[str] = self.label_names or ["labels"]
                if not (prediction_loss_only or self.args.prediction_loss_only):
                    _settings.check_predictions(self.args, self.task)
                    self.feed.use_rows()
                    self.gather_function = self._gather_rows
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
            if self.feed is not None:
                means = {"loss": math.nan} | self.tally.take_means()
                output.metrics.update({f"{metric_key_prefix}_{key}": means[key] for key in means})
            return output
        finally:
            self.feed, self.tally, self.gather_function, self.label_names = outer

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The stock step, whose loss is tallied by what the batch holds."""
        if self.feed is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        count = self.count_in_batch(inputs)
        with self._running(model, inputs):
            loss, *predictions = super().prediction_step(model, inputs, *args, **kwargs)
        if count:
            self.tally.add("loss", loss.float() * count, count)
        return loss, *predictions

    def _gather_rows(self, data: Any) -> Any:
        """Joins the ranks' rows, which differ in number, and leaves padding samples out."""
        feed, accelerator = self.feed, self.accelerator
        assert feed is not None

        def gather(rows: torch.Tensor) -> torch.Tensor:
            if not rows.dim():
                return rows[None]
            is_split = isinstance(feed.dataset, PackedDataset) and feed.last_samples
            count = len(rows) if is_split else min(len(rows), len(feed.last_samples))
            counts = accelerator.gather(torch.tensor([count], device=rows.device)).tolist()
            padded = accelerator.pad_across_processes(rows.contiguous())
            parts = zip(accelerator.gather(padded).split(len(padded)), counts, strict=True)
            return torch.cat([part[:count] for part, count in parts][:: self.get_tp_size()])

        return recursively_apply(gather, data)
