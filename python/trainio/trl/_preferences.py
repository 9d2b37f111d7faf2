"""What the trainers for pairs and labelled replies share.

A model runs once on a micro batch's sequences. TRL's own `compute_loss` then gets the results in
the padded shape that it expects, from stand-ins for the models, and gives the micro batch's mean
loss and metrics. Those are weighted by what the micro batch holds, so no result depends on how a
step is divided. A loss that needs the rest of the step first makes a survey of it.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import gather_object
from torch import Tensor

from trainio.transformers._arguments import is_stock
from trainio.transformers._batches import Batch, is_ours
from trainio.transformers._feeding import datasets_in
from trainio.transformers._feeds import Feed
from trainio.transformers._fit import Limits
from trainio.transformers._probe import core_of, has_square_mask, positions_suffice, taken_by
from trainio.transformers._settings import check_predictions, refuse
from trainio.trl._attention import in_blocks
from trainio.trl._feeding import TrlFeeding
from trainio.trl._layouts import Layout, narrow_rows
from trainio.trl._sequences import Sequences

Metrics: TypeAlias = dict[str, float]

# With packs, these methods of TRL are given stand-ins or are not called.
_BYPASSED = ("_compute_loss", "_compute_kl_logps", "_prepare_dataset", "_get_train_sampler")


@dataclass
class Whole:
    """The samples that TRL would have in one batch: a step on all ranks, or an evaluation.

    Attributes:
        batches: This rank's micro batches.
        feed: What serves them. It is None for a batch that a caller passed in, which stands alone.
        samples: The dataset's sample numbers, on all ranks.
        survey: What a trainer has found out about all of it, if it needed to.
    """

    batches: Iterable[Batch]
    feed: Feed | None = None
    samples: Sequence[int] = ()
    survey: Any = None

    @property
    def dp_rank(self) -> int:
        return 0 if self.feed is None else self.feed.dp_rank

    def gather(self, value: Any) -> list[Any]:
        """The `value` of each data-parallel rank. All ranks call it."""
        if self.feed is None:
            return [value]
        by_rank = dict(gather_object([(self.dp_rank, value)]))
        return [by_rank[rank] for rank in range(self.feed.dp_size)]


@dataclass(frozen=True)
class Part:
    """Which of this rank's micro batches of `whole` a batch is."""

    whole: Whole
    number: int


class PreferenceFeeding(TrlFeeding):
    """`TrlFeeding` for packs that have no labels. A subclass gives `_mean_loss`."""

    def check_settings(self, given: dict[str, Any]) -> None:
        """Refuses the options that packs cannot honour."""
        super().check_settings(given)
        self._check_overrides()
        args = given.get("args")
        refuse(
            [
                (
                    getattr(args, "precompute_ref_log_probs", False),
                    "`precompute_ref_log_probs` needs a column that packs do not have",
                    "turn it off; with `peft_config`, no second model is kept in memory either",
                ),
                (
                    getattr(args, "use_liger_kernel", False),
                    "`use_liger_kernel` is not supported with packed preference data",
                    "turn it off",
                ),
            ]
        )
        evaluated = datasets_in({"eval_dataset": given.get("eval_dataset")})
        if given.get("compute_metrics") and any(map(is_ours, evaluated)):
            check_predictions(args, self.task)

    def _check_overrides(self) -> None:
        classes = type(self).__mro__
        below = classes[classes.index(self._stock_class()) :]
        refuse(
            (
                name in vars(owner),
                f"`{owner.__name__}` overrides `{name}`, which would not be given the packs",
                "give this class a `datasets.Dataset`, or override `compute_loss` in a subclass "
                "of trainio's trainer and call `super()`",
            )
            for owner in classes
            if not is_stock(owner) and owner.__module__.partition(".")[0] != "trainio"
            for name in [*_BYPASSED, *["compute_loss"] * (owner in below)]
        )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """The micro batches of a step. Each of ours says which step it is part of."""
        batches, num_items = super().get_batch_samples(*args, **kwargs)
        if self.feed is None or not batches:
            return batches, num_items
        self._total_train_tokens += self.feed.step.counts.num_tokens
        whole = Whole(batches, self.feed, self.feed.step.samples)
        return [it | {"part": Part(whole, at)} for at, it in enumerate(batches)], num_items

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """TRL's loss. For packs in training, it is this micro batch's share of the step's."""
        if "chosen_seq" not in inputs and "sample_seq" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = self._mean_loss(model, inputs, inputs.get("part") or Part(Whole([inputs]), 0))
        self._metrics[self._mode]["num_tokens"] = [self._total_train_tokens]
        if num_items_in_batch is not None:
            loss = self.share_of_step(loss * self.count_in_batch(inputs), num_items_in_batch)
        return (loss, {}) if return_outputs else loss

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The stock loop. The results for packs are those of all their samples in one batch."""
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Feed):
            return super().evaluation_loop(dataloader, *options)
        whole = Whole(dataloader, dataloader, range(len(dataloader.dataset)))
        self._eval_parts = (Part(whole, at) for at in count())
        output = super().evaluation_loop(dataloader, *options)
        del self._eval_parts
        self._complete(output.metrics, "eval", f"{metric_key_prefix}_")
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The stock step. A batch of ours says which evaluation it is part of."""
        if hasattr(self, "_eval_parts") and self.feed is not None:
            inputs = inputs | {"part": next(self._eval_parts)}
        return super().prediction_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs as the stock class does. Metrics are over all samples since the last time."""
        if self.feed is not None and ("loss" in logs or "train_loss" in logs):
            logs.update(self.tally.take_means())
            self._complete(logs, "train", "")
        super().log(logs, start_time)

    def _mean_loss(self, model: Any, batch: Batch, part: Part) -> Tensor:
        """Tallies the metrics, and gives a loss whose mean over samples is that of the whole."""
        raise NotImplementedError

    def _complete(self, metrics: Metrics, mode: str, prefix: str) -> None:
        """Adds the metrics that are not means. All ranks call it."""

    def _settings_for_stock(self, args: Any) -> Mapping[str, Any]:
        """What `args` holds while TRL's `__init__` checks it, if the training data is ours."""
        return {}

    def _construct(self, given: dict[str, Any]) -> None:
        self._folds: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
        args = given.get("args")
        is_fed = args is not None and is_ours(given.get("train_dataset"))
        settings = self._settings_for_stock(args) if is_fed else {}
        chosen = {name: getattr(args, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(args, name, value)
            super()._construct(given)
        finally:
            for name, value in chosen.items():
                setattr(args, name, value)
        self._train_batch_size = self.args.train_batch_size

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _pad_id(self) -> int:
        return int(self.model.config.get_text_config().pad_token_id)

    def _check_models(self, feed: Feed) -> None:
        super()._check_models(feed)
        for model in self.models_to_check():
            if not feed.in_rows and has_square_mask(model) and core_of(model) not in self._folds:
                trial = model, Limits(model).vocab_size or 2, self.args.device
                self._folds[core_of(model)] = positions_suffice(*trial, num_rows=2)

    def _laid_out(self, model: Any, sequences: Sequences) -> tuple[Batch, Layout]:
        """The keywords that run `sequences` through `model`, and where the tokens are in them."""
        sequences = sequences or Sequences.filler(self.args.device)
        lengths, limits, core = sequences.lengths, Limits(model), core_of(model)
        multiple, numbers = self.args.pad_to_multiple_of or 1, list(range(len(sequences)))
        # Without a feed, nothing has checked that the model keeps sequences apart.
        is_packed = self.feed is not None and not self.feed.in_rows
        is_square, max_width = has_square_mask(model), limits.max_width
        if is_packed and is_square and self._folds.get(core):
            layout = Layout.of(sequences, narrow_rows(lengths, max_width), multiple, max_width)
            batch = {"position_ids": layout.positions} | in_blocks(core, layout.lengths)
        elif is_packed and not is_square and (not max_width or sum(lengths) <= max_width):
            layout = Layout.of(sequences, [numbers], multiple, max_width)
            batch = layout.boundaries()
        else:
            layout = Layout.of(sequences, [[at] for at in numbers], multiple, limits.max_length)
            batch = {"attention_mask": layout.is_real.long()}
        ids = layout.spread(torch.cat(sequences.ids), self._pad_id)
        return taken_by(model, batch | {"input_ids": ids, "use_cache": False}), layout

    def _stock_loss(self, outputs: Any, inputs: Batch, **attributes: Any) -> tuple[Tensor, Metrics]:
        """TRL's loss and metrics for `inputs` alone, from a model that returned `outputs`.

        It runs on a shallow copy of this trainer with other `attributes`, and with no collective
        calls, since ranks hold different numbers of samples.
        """
        alone = SimpleNamespace(
            device=self.args.device, gather=lambda it: it, gather_for_metrics=lambda it: it
        )
        metrics: dict[str, list[float]] = defaultdict(list)
        trainer: Any = copy.copy(self)
        vars(trainer).update(attributes, accelerator=alone, _metrics={self._mode: metrics})
        stock: Any = self._stock_class()
        loss = stock.compute_loss(trainer, lambda **_: outputs, inputs)
        return loss, {name: values[-1] for name, values in metrics.items() if name != "num_tokens"}

    def _tally(self, metrics: Metrics, num_samples: int, counts: Mapping[str, int]) -> None:
        """Adds a micro batch's means. Each is over its samples, unless `counts` names it."""
        for name, mean in metrics.items():
            weight = counts.get(name, num_samples)
            self.tally.add(name, mean * weight, weight)
