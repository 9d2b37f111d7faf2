"""Gets trainio's datasets past the preparation that TRL's trainers give every dataset."""

from collections.abc import Sequence
from typing import Any, ClassVar

import datasets
import transformers

from trainio._packed import PackedDataset
from trainio._values import logger
from trainio.transformers._batches import Batch, is_ours
from trainio.transformers._feeding import LoaderFeeding
from trainio.transformers._feeds import Feed
from trainio.transformers._fit import longest_sample
from trainio.transformers._settings import refuse

_STAND_IN = "trainio_stand_in"


class TrlFeeding(LoaderFeeding):
    """`LoaderFeeding` for a trainer of TRL.

    TRL takes only a `datasets.Dataset`, so its `__init__` sees a stand-in for each of ours. A
    subclass that overrides another method which is given one can tell by `is_stand_in`.
    Nothing is ever cut, so a `max_length` that would cut a sample is refused.
    """

    stock_attributes: ClassVar[Sequence[str]] = (
        *LoaderFeeding.stock_attributes,
        "_metrics",
        "_total_train_tokens",
    )

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The stock loop. Over a feed, the metrics that TRL keeps get the set's prefix too."""
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        output = super().evaluation_loop(dataloader, *options)
        while isinstance(dataloader, Feed) and self._metrics["eval"]:
            name, values = self._metrics["eval"].popitem()
            output.metrics[f"{metric_key_prefix}_{name}"] = sum(values) / len(values)
        return output

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Evaluates as the stock class does. One of trainio's datasets needs no preparation."""
        given = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if any(map(is_ours, given)):
            return transformers.Trainer.evaluate(self, eval_dataset, ignore_keys, metric_key_prefix)
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_stand_in(dataset):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _construct(self, given: dict[str, Any]) -> None:
        names = given.keys() & {"train_dataset", "eval_dataset"}
        super()._construct(given | {name: _with_stand_ins(given[name]) for name in names})
        for name in names:
            setattr(self, name, _without_stand_ins(getattr(self, name), given[name]))

    def _connected(self, feed: Feed) -> Feed:
        limit, dataset = self.args.max_length, feed.dataset
        record = dataset.record if isinstance(dataset, PackedDataset) else None
        longest = record["counts"]["max_sample_tokens"] if record else 0
        finish = super()._connected(feed).finish
        # The default cannot be told from a choice, and it should not undo `pack --max-length`.
        if limit == type(self.args).max_length:
            if limit and longest > limit:
                logger.warning("TRL's default `max_length` of %d is not applied to packs", limit)
        elif limit is not None:
            _check_uncut(longest, limit)

            def checked(batch: Batch) -> Batch:
                _check_uncut(longest_sample(batch), limit)
                return finish(batch)

            feed.finish = checked
        return feed


def is_stand_in(dataset: Any) -> bool:
    """Whether TRL was given `dataset` in place of one of trainio's."""
    return isinstance(dataset, datasets.Dataset) and _STAND_IN in dataset.column_names


def _with_stand_ins(value: Any) -> Any:
    if isinstance(value, dict) and any(map(is_ours, value.values())):
        return {name: _with_stand_ins(it) for name, it in value.items()}
    return datasets.Dataset.from_dict({_STAND_IN: [0]}) if is_ours(value) else value


def _without_stand_ins(prepared: Any, given: Any) -> Any:
    if isinstance(given, dict):
        return {name: _without_stand_ins(prepared[name], it) for name, it in given.items()}
    return given if is_ours(given) else prepared


def _check_uncut(length: int, limit: int) -> None:
    message = f"`max_length={limit}` would cut a sample of {length:,} tokens"
    refuse([(length > limit, message, f"set it to None, or pack with `--max-length {limit}`")])
