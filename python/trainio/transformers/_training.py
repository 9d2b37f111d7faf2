"""Feeds the stock training loop, and saves and restores its position."""

import math
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainio.errors import DataError, UsageError
from trainio.transformers import _checkpoints, _settings
from trainio.transformers._batches import is_ours
from trainio.transformers._connecting import Connecting
from trainio.transformers._feeds import TrainingFeed
from trainio.transformers._probe import (
    remedy_if_packed,
)
from trainio.transformers._schedule import Schedule
from trainio.transformers._tally import Tally
from trainio.transformers._versions import changed


class Training(Connecting):
    """The second layer of `LoaderFeeding`."""

    _resumed: tuple[int, dict[str, Any]] | None = None
    _positions: dict[int, tuple[int, int]]
    _schedule = Schedule(1, 1)

    def count_in_step(self, counts: Any) -> int:
        """What the loss of a step is divided by."""
        if self.task == "sft":
            return int(counts.num_trained_tokens)
        return int(counts.num_pairs if self.task == "preference" else counts.num_samples)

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
        _settings.check_order(args, dataset)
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
        _settings.check_noise(args, None if feed.in_rows else remedy_if_packed(dataset))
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
        if not isinstance(feed := self.feed, TrainingFeed):
            return values
        _, per_epoch, *others, max_steps = values
        self._schedule = Schedule(feed.global_batch_size, max_steps)
        if not self._resumed:
            return values
        (global_step, saved), done = self._resumed, feed.num_steps_done
        if args.max_steps < 0:
            max_steps += global_step - (feed.epoch * per_epoch + done)
            size, position = saved["schedule"]["batch_size"], saved["schedule"]["step"]
            length = math.ceil(args.num_train_epochs * feed.num_steps(batch_size=size))
            if size == feed.global_batch_size and position == global_step:
                length = max_steps
            pace = max(length - position, 0) / max(max_steps - global_step, 1)
            self._schedule = Schedule(size, length, (global_step, position), pace)
        num_left = max_steps - global_step
        num_more = math.ceil((done + num_left) / per_epoch) if num_left > 0 else 0
        return feed.epoch + num_more, per_epoch, *others, max_steps

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """The stock schedule. After a resume, it goes on along the curve that it was on."""
        is_new = isinstance(self.feed, TrainingFeed) and self.lr_scheduler is None
        if not is_new or self._schedule.is_plain:
            return super().create_scheduler(num_training_steps, optimizer)
        scheduler = super().create_scheduler(self._schedule.length, optimizer)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.lr_lambdas = list(map(self._schedule.paced, scheduler.lr_lambdas))
        return scheduler

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """The stock step. It is refused if the samples or the ranks would go wrong unnoticed."""
        if self.feed is not None and self._is_unsynchronised(model):
            raise changed("Accelerate wrapping the model in DDP", "did not happen")
        with self._running(model, inputs):
            return super().training_step(model, inputs, num_items_in_batch)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        self.state.stateful_callbacks.pop(_checkpoints.KEY, None)
        if not isinstance(self.feed, TrainingFeed):
            return position
        if not self._resumed:
            if self.state.global_step >= self.state.max_steps > 0:
                raise UsageError(
                    f"with `ignore_data_skip`, nothing would be trained: the checkpoint is at step "
                    f"{self.state.global_step:,}, and the run ends at {self.state.max_steps:,}",
                    hint="set `max_steps` to the checkpoint's step plus the steps to take now",
                )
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
            step = self.state.global_step
            schedule = {"batch_size": self._schedule.batch_size, "step": self._schedule.at(step)}
            saved = {"version": _checkpoints.VERSION, "global_step": step, "schedule": schedule}
            saved |= self.feed.state(*self._positions[step])
            self.state.stateful_callbacks[_checkpoints.KEY] = saved

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs as the stock class does, with the tallied means beside the training loss."""
        if isinstance(self.feed, TrainingFeed) and ("loss" in logs or "train_loss" in logs):
            logs.update(self.tally.take_means())
        super().log(logs, start_time)

    def _undo_evaluation_setup(self) -> None:
        """Lets Accelerate wrap the model in DDP after an evaluation has marked it as prepared.

        Otherwise each rank would train a model of its own, with no sign of it.
        """
        if self._is_unsynchronised(self.model_wrapped):  # type: ignore[has-type]
            self.model_wrapped, self.model._is_accelerate_prepared = self.model, False

    def _is_unsynchronised(self, model: Any) -> bool:
        """Whether `model` needs DDP to average its gradients, and is not wrapped in it."""
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.get_tp_size() > 1
        if is_sharded or self.is_distributed_loading_by_transformers or self.dp_size == 1:
            return False
        wrappers = (isinstance(it, DistributedDataParallel) for it in model.modules())
        return self.accelerator.distributed_type.startswith("MULTI") and not any(wrappers)

    def _check_resumes(self, checkpoint: str) -> None:
        """Refuses other data before the checkpoint's weights replace the model's."""
        try:
            Training.get_train_dataloader(self)
        except DataError as error:
            hint = "; ".join(filter(None, [error.hint, _checkpoints.START_AFRESH]))
            raise DataError(f"`{checkpoint}`: {error.message}", hint=hint) from None
