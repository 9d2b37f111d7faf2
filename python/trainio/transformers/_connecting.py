"""Builds a trainer, checks its settings and model, and connects feeds to it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import transformers

from trainio.transformers import _settings
from trainio.transformers._arguments import by_name, datasets_in, is_stock
from trainio.transformers._batches import Batch, Served, in_hf_style, is_ours
from trainio.transformers._feeds import Feed
from trainio.transformers._fit import Limits, check_adapter, check_objective, check_tokenizer
from trainio.transformers._passes import BOUNDARIES, balancing_without_padding, requiring_boundaries
from trainio.transformers._probe import (
    check_keeps_apart,
    has_square_mask,
    positions_suffice,
    remedy_if_packed,
    taken_by,
)
from trainio.transformers._rows import folded, real_tokens
from trainio.transformers._tally import Tally
from trainio.transformers._versions import check_attributes, check_methods

_FOR_THE_LOSS = {"labels", "source_ids"}


class Connecting(transformers.Trainer):  # type: ignore[misc]
    """The first layer of `LoaderFeeding`."""

    task: ClassVar[str] = "sft"
    """The task of the packs that the trainer takes."""
    stock_methods: ClassVar[Mapping[str, str]] = {
        "get_resumed_dataloader": "dataloader num_batches",
        "set_initial_training_values": "args dataloader",
        "get_tp_size": "",
        "create_scheduler": "num_training_steps optimizer",
        "_get_num_items_in_batch": "batch_samples device",
        "_init_training_state": (
            "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
        ),
        "_save_checkpoint": "model trial",
    }
    """The private or recent methods of the stock class that are relied on, and their parameters."""
    stock_attributes: ClassVar[Sequence[str]] = ("_train_batch_size", "gather_function")
    """The attributes of the stock class that are read or replaced."""

    feed: Feed | None = None
    """What the running loop reads, or None if its dataset is not ours."""

    def __init_subclass__(cls) -> None:
        """Gives a trainer without an `__init__` of its own the signature of the stock one."""
        super().__init_subclass__()
        stock = cls.__bases__[-1]
        if (
            "__init__" not in vars(cls)
            and is_stock(stock)
            and issubclass(stock, transformers.Trainer)
        ):

            @functools.wraps(stock.__init__)  # type: ignore[misc]
            def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
                super(cls, self).__init__(*args, **kwargs)

            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.tally = Tally()
        self._in_hf_style: dict[Served, Served] = {}
        self._checked: set[tuple[Served, bool]] = set()
        self._positions_suffice = False
        init = self._stock_class().__init__  # type: ignore[misc]
        given = by_name(functools.partial(init, self), self._library_class(), args, kwargs)
        datasets = list(datasets_in(given))
        if ours := list(filter(is_ours, datasets)):
            check_methods(self._library_class(), self.stock_methods)
            for dataset in ours:
                self._served(dataset)
            self.check_settings(given)
        self._construct(given)
        self._given, self._collator = given | {"model": None}, self.data_collator
        if ours:
            self._check_setup()
        if self.compute_metrics and any(map(is_ours, datasets_in(given, ["eval_dataset"]))):
            _settings.check_predictions(self.args, self.task)

    def check_settings(self, given: dict[str, Any]) -> None:
        """Refuses arguments of `__init__` before anything is built, if a dataset is ours."""
        _settings.check_parallelism(getattr(given.get("args"), "parallelism_config", None))
        _settings.check_collator(given)

    def shuffles(self) -> bool:
        """Whether the packs are shuffled in each epoch."""
        return bool(self.args.train_sampling_strategy != "sequential")

    def models_to_check(self) -> list[Any]:
        """The models that will run the batches. They are checked once they are ready to run."""
        return [self.model]

    @property
    def dp_size(self) -> int:
        """The number of ranks with different data, over which gradients are averaged."""
        return int(self.accelerator.num_processes // self.get_tp_size())

    def feed_of(self, dataset: Served, micro_batch_size: int) -> Feed:
        """This rank's batches of one pass over `dataset`, in order."""
        return self._connected(Feed(self._served(dataset), micro_batch_size, *self._place()))

    def _construct(self, given: dict[str, Any]) -> None:
        super().__init__(**given)

    @classmethod
    def _stock_class(cls) -> type:
        return cls.__mro__[cls.__mro__.index(Connecting) + 1]

    @classmethod
    def _library_class(cls) -> type:
        return next(filter(is_stock, cls.__mro__))

    def _served(self, dataset: Served) -> Served:
        if dataset not in self._in_hf_style:
            self._in_hf_style[dataset] = in_hf_style(dataset, self.task, type(self).__name__)
        return self._in_hf_style[dataset]

    def _place(self) -> tuple[int, int]:
        # Tensor-parallel peers have adjacent ranks, as Accelerate's data loaders assume too.
        return self.accelerator.process_index // self.get_tp_size(), self.dp_size

    def _check_setup(self) -> None:
        check_methods(self._library_class(), self.stock_methods)
        check_attributes(self, self._library_class(), self.stock_attributes)
        _settings.check_parallelism(self.accelerator.parallelism_config)
        _settings.check_arguments(self.args, self.model, self.dp_size)

    def _check_replaced(self, dataset: Served) -> None:
        """Checks the settings again, since `dataset` or a collator may come after `__init__`."""
        now = {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
        if self.data_collator is not self._collator:
            now["data_collator"] = self.data_collator
        given = self._given | now
        if not any(map(is_ours, datasets_in(given))):
            given["eval_dataset"] = dataset
        self.check_settings(given)

    @contextmanager
    def _running(self, model: Any, batch: Batch) -> Iterator[None]:
        """Watches the passes over `batch`, since a subclass may run the model in its own way."""
        feed = self.feed
        is_numbered = self.task == "sft" and "position_ids" in batch
        if feed is None or not is_numbered or not remedy_if_packed(feed.dataset):
            yield
            return
        keys = BOUNDARIES[:1] if self._positions_suffice else BOUNDARIES
        is_real = functools.partial(real_tokens, dict(batch), feed.dataset)
        with (
            requiring_boundaries(model, dict(batch), keys),
            balancing_without_padding(model, is_real),
        ):
            yield

    def _connected(self, feed: Feed) -> Feed:
        self._check_setup()
        self._check_replaced(feed.dataset)
        limits = Limits(self.model)

        def finish(batch: Batch) -> Batch:
            limits.check_batch(batch)
            if "seq_idx" in batch:
                # With a cache, a model ignores the boundaries in `position_ids`.
                batch["use_cache"] = False
                if self._positions_suffice and has_square_mask(self.model):
                    batch = folded(batch, feed.micro_batch_size, limits.max_width)
            if self.task != "sft":
                return batch
            limits.check_width(batch)
            kept = {key: batch[key] for key in batch.keys() & _FOR_THE_LOSS}
            return taken_by(self.model, batch) | kept

        feed.begin, feed.finish = functools.partial(self._check_models, feed), finish
        return feed

    def _check_objective(self, feed: Feed) -> None:
        check_objective(self.model, feed.dataset)

    def _check_models(self, feed: Feed) -> None:
        dataset = feed.dataset
        if (dataset, feed.in_rows) in self._checked:
            return
        check_tokenizer(self.processing_class, dataset)
        if self.task == "sft":
            self._check_objective(feed)
        for model in self.models_to_check():
            limits = Limits(model)
            limits.check_dataset(dataset)
            if not feed.in_rows and (remedy := remedy_if_packed(dataset)):
                trial = model, limits.vocab_size or 2, self.args.device
                check_adapter(model, remedy)
                check_keeps_apart(*trial, remedy)
                if self.task == "sft" and model is self.model:
                    num_rows = 2 if has_square_mask(model) else 1
                    self._positions_suffice = positions_suffice(*trial, num_rows)
        self._checked.add((dataset, feed.in_rows))
