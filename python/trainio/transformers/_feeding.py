"""What all of trainio's trainers share: feeds in place of data loaders, resuming, evaluation."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import transformers
from accelerate.utils import recursively_apply

from trainio._packed import PackedDataset
from trainio.errors import DataError
from trainio.transformers import _checkpoints, _settings
from trainio.transformers._batches import IGNORED, Batch, Served, in_hf_style, is_ours, targets_of
from trainio.transformers._feeds import Feed, TrainingFeed, has_own_order
from trainio.transformers._fit import Limits, check_objective, check_tokenizer
from trainio.transformers._probe import check_keeps_apart, remedy_if_packed, taken_by
from trainio.transformers._tally import Tally
from trainio.transformers._versions import check_methods


class LoaderFeeding(transformers.Trainer):  # type: ignore[misc]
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

    task: ClassVar[str] = "sft"
    """The task of the packs that the trainer takes."""
    stock_methods: ClassVar[Mapping[str, str]] = {
        "get_resumed_dataloader": "dataloader num_batches",
        "set_initial_training_values": "args dataloader",
        "get_tp_size": "",
        "_get_num_items_in_batch": "batch_samples device",
        "_init_training_state": (
            "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial"
        ),
        "_save_checkpoint": "model trial",
    }
    """The private or recent methods of the stock class that are relied on, and their parameters."""

    feed: Feed | None = None
    """What the running loop reads, or None if its dataset is not ours."""

    def __init_subclass__(cls) -> None:
        """Gives a trainer without an `__init__` of its own the signature of the stock one."""
        super().__init_subclass__()
        stock = cls.__bases__[-1]
        if "__init__" not in vars(cls) and not issubclass(stock, LoaderFeeding):

            @functools.wraps(stock.__init__)
            def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
                super(cls, self).__init__(*args, **kwargs)

            cls.__init__ = __init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.tally = Tally()
        self._resumed: tuple[int, dict[str, Any]] | None = None
        self._positions: dict[int, tuple[int, int]] = {}
        self._in_hf_style: dict[Served, Served] = {}
        self._checked: set[tuple[Served, bool]] = set()
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        datasets = list(datasets_in(given))
        if ours := list(filter(is_ours, datasets)):
            check_methods(self._stock_class(), self.stock_methods)
            for dataset in ours:
                self._served(dataset)
            self.check_settings(given)
        self._construct(given)
        if ours:
            self._check_setup()
        if self.compute_metrics and any(map(is_ours, datasets_in(given, ["eval_dataset"]))):
            _settings.check_predictions(self.args, self.task)

    def check_settings(self, given: dict[str, Any]) -> None:
        """Refuses arguments of `__init__` before anything is built, if a dataset is ours."""
        _settings.check_parallelism(getattr(given.get("args"), "parallelism_config", None))
        collator = given.get("data_collator")
        is_own = getattr(collator, "__func__", None) is PackedDataset.collate
        # With an evaluation set of another kind, the collator is for that one.
        is_unused = collator is not None and not is_own and all(map(is_ours, datasets_in(given)))
        message = "a `data_collator` cannot be honoured, since a `Loader` makes the batches"
        _settings.refuse([(is_unused, message, "leave it out; pad with the dataset's options")])

    def shuffles(self) -> bool:
        """Whether the packs are shuffled in each epoch."""
        return bool(self.args.train_sampling_strategy != "sequential")

    def models_to_check(self) -> list[Any]:
        """The models that will run the batches. They are checked once they are ready to run."""
        return [self.model]

    def count_in_step(self, counts: Any) -> int:
        """What the loss of a step is divided by."""
        if self.task == "sft":
            return int(counts.num_trained_tokens)
        return int(counts.num_pairs if self.task == "preference" else counts.num_samples)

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

    @property
    def dp_size(self) -> int:
        """The number of ranks with different data, over which gradients are averaged."""
        return int(self.accelerator.num_processes // self.get_tp_size())

    def feed_of(self, dataset: Served, micro_batch_size: int) -> Feed:
        """This rank's batches of one pass over `dataset`, in order."""
        return self._connected(Feed(self._served(dataset), micro_batch_size, *self._place()))

    # Training

    def train(
        self,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """Trains as the stock class does. A resumed run goes on from the next sample."""
        checkpoint, is_fed = resume_from_checkpoint, is_ours(self.train_dataset)
        folder = checkpoint
        if checkpoint is True:
            folder = _checkpoints.last_complete(self.args.output_dir)
            checkpoint = folder if folder and is_fed else True
        if is_fed:
            self._undo_evaluation_setup()
        self._checked.clear()
        self.tally = Tally()
        try:
            if folder and not self.args.ignore_data_skip:
                self._resumed = _checkpoints.read_position(folder, is_expected=is_fed)
            if self._resumed:
                self._check_resumes(checkpoint)
            output = super().train(checkpoint, trial, ignore_keys_for_eval)
            self._record_position()  # For `save_state`.
            return output
        finally:
            self.feed = self._resumed = None

    def get_train_dataloader(self) -> Any:
        """A feed for one of trainio's datasets, and otherwise the stock data loader."""
        if not is_ours(self.train_dataset):
            self.feed = None
            return super().get_train_dataloader()
        args, dataset = self.args, self._served(self.train_dataset)
        _settings.check_order(args, has_own_order(dataset))
        seed = args.seed if args.data_seed is None else args.data_seed
        feed = TrainingFeed(
            dataset,
            self._train_batch_size,
            *self._place(),
            num_micro_batches=args.gradient_accumulation_steps,
            seed=seed if self.shuffles() else None,
            balance=args.train_sampling_strategy == "batch_rebalance",
            drop_last=args.dataloader_drop_last,
        )
        if self._resumed:
            feed.restore(self._resumed[1])
        self.feed = self._connected(feed)
        return feed

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """A feed is at its position already, so it skips nothing."""
        if self.feed is not None:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The stock lengths of the run, with what is left counted from the saved position."""
        values = super().set_initial_training_values(args, dataloader)
        if not self._resumed or not isinstance(feed := self.feed, TrainingFeed):
            return values
        _, per_epoch, *others, max_steps = values
        global_step, done = self._resumed[0], feed.num_steps_done
        if args.max_steps < 0:
            max_steps += global_step - (feed.epoch * per_epoch + done)
        num_left = max_steps - global_step
        num_more = math.ceil((done + num_left) / per_epoch) if num_left > 0 else 0
        return feed.epoch + num_more, per_epoch, *others, max_steps

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        self.state.stateful_callbacks.pop(_checkpoints.KEY, None)
        if not isinstance(self.feed, TrainingFeed):
            return position
        if not self._resumed:
            self.feed.set_epoch(position[0])
        self._positions = {self.state.global_step: (self.feed.epoch, self.feed.offset)}
        return self.feed.epoch, self.feed.num_steps_done * self.feed.num_micro_batches

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if self.feed is None:
            return super()._get_num_items_in_batch(batch_samples, device)
        if not isinstance(self.feed, TrainingFeed):
            return None
        # `enable_jit_checkpoint` may save when a step's batches were taken but not yet learned.
        ends = enumerate(self.feed.step_ends, self.state.global_step)
        self._positions = {step: (self.feed.epoch, offset) for step, offset in ends}
        return torch.tensor(max(self.count_in_step(self.feed.step.counts), 1), device=device)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._record_position()
        super()._save_checkpoint(model, trial)
        if self.feed is not None:
            # It must not be saved again at a later step.
            self.state.stateful_callbacks.pop(_checkpoints.KEY, None)

    def _record_position(self) -> None:
        if isinstance(self.feed, TrainingFeed):
            state = self.feed.state(*self._positions[self.state.global_step])
            saved = {"version": _checkpoints.VERSION} | state
            self.state.stateful_callbacks[_checkpoints.KEY] = saved

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs as the stock class does, with the tallied means beside the training loss."""
        if isinstance(self.feed, TrainingFeed) and ("loss" in logs or "train_loss" in logs):
            logs.update(self.tally.take_means())
        super().log(logs, start_time)

    # Evaluation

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
        outer = self.feed, self.tally, self.gather_function
        self.feed = dataloader if isinstance(dataloader, Feed) else None
        self.tally = Tally()
        try:
            if self.feed is not None:
                self.gather_function: Callable[[Any], Any] = lambda losses: losses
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
            self.feed, self.tally, self.gather_function = outer

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The stock step, whose loss is tallied by what the batch holds."""
        if self.feed is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        count = self.count_in_batch(inputs)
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

    # Setting up

    def _construct(self, given: dict[str, Any]) -> None:
        super().__init__(**given)

    @classmethod
    def _stock_class(cls) -> type:
        return cls.__mro__[cls.__mro__.index(LoaderFeeding) + 1]

    def _served(self, dataset: Served) -> Served:
        if dataset not in self._in_hf_style:
            self._in_hf_style[dataset] = in_hf_style(dataset, self.task, type(self).__name__)
        return self._in_hf_style[dataset]

    def _place(self) -> tuple[int, int]:
        # Tensor-parallel peers have adjacent ranks, as Accelerate's data loaders assume too.
        return self.accelerator.process_index // self.get_tp_size(), self.dp_size

    def _check_setup(self) -> None:
        check_methods(self._stock_class(), self.stock_methods)
        _settings.check_parallelism(self.accelerator.parallelism_config)
        _settings.check_arguments(self.args, self.model, self.dp_size)

    def _undo_evaluation_setup(self) -> None:
        """Lets Accelerate wrap the model in DDP after an evaluation has marked it as prepared.

        Otherwise each rank would train a model of its own, with no sign of it.
        """
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if self.dp_size == 1 or is_sharded or self.is_distributed_loading_by_transformers:
            return
        modules = self.model_wrapped.modules()  # type: ignore[has-type]
        if not any(isinstance(it, torch.nn.parallel.DistributedDataParallel) for it in modules):
            self.model_wrapped, self.model._is_accelerate_prepared = self.model, False

    def _check_resumes(self, checkpoint: str) -> None:
        """Refuses other data before the checkpoint's weights replace the model's."""
        try:
            LoaderFeeding.get_train_dataloader(self)
        except DataError as error:
            hint = "; ".join(filter(None, [error.hint, _checkpoints.START_AFRESH]))
            raise DataError(f"`{checkpoint}`: {error.message}", hint=hint) from None

    def _connected(self, feed: Feed) -> Feed:
        self._check_setup()
        limits = Limits(self.model)

        def finish(batch: Batch) -> Batch:
            limits.check_batch(batch)
            if "seq_idx" in batch:
                # With a cache, a model ignores the boundaries in `position_ids`.
                batch["use_cache"] = False
            if self.task != "sft":
                return batch
            kept = {key: batch[key] for key in batch.keys() & _FOR_THE_LOSS}
            return taken_by(self.model, batch) | kept

        feed.begin, feed.finish = functools.partial(self._check_models, feed), finish
        return feed

    def _check_models(self, feed: Feed) -> None:
        dataset = feed.dataset
        if (dataset, feed.in_rows) in self._checked:
            return
        check_tokenizer(self.processing_class, dataset)
        if self.task == "sft":
            check_objective(self.model, dataset)
        for model in self.models_to_check():
            limits = Limits(model)
            limits.check_dataset(dataset)
            if not feed.in_rows and (remedy := remedy_if_packed(dataset)):
                check_keeps_apart(model, limits.vocab_size or 2, self.args.device, remedy)
        self._checked.add((dataset, feed.in_rows))


_FOR_THE_LOSS = {"labels", "source_ids"}


def datasets_in(
    given: Mapping[str, Any], names: Iterable[str] = ("train_dataset", "eval_dataset")
) -> Iterator[Any]:
    """The training and evaluation datasets among the arguments of a trainer."""
    for value in map(given.get, names):
        if value is not None:
            yield from value.values() if isinstance(value, dict) else [value]
