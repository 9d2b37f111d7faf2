"""TRL's `SFTTrainer` for packs and for GPT datasets."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import trl

from trainio._packed import PackedDataset
from trainio.transformers._batches import Batch, is_ours, targets_of
from trainio.transformers._feeding import datasets_in
from trainio.transformers._settings import refuse
from trainio.transformers._trainer import tally_sources
from trainio.trl._feeding import TrlFeeding

_WHEN_PACKED = "cannot be honoured, since the data was tokenized and masked when it was prepared"


class SFTTrainer(TrlFeeding, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer`, with the same arguments, that also takes trainio's datasets.

    With a `PackedDataset`, or a GPT dataset of `build_datasets(..., style="hf")`, it keeps packed
    samples apart, divides the loss by the trained tokens of the whole step, evaluates each sample
    once, and resumes at the next sample on any number of ranks. With any other dataset it is the
    stock class.
    """

    stock_methods: ClassVar[Mapping[str, str]] = {
        **TrlFeeding.stock_methods,
        "_prepare_dataset": "dataset processing_class args packing formatting_func dataset_name",
    }
    stock_attributes: ClassVar[Sequence[str]] = (
        *TrlFeeding.stock_attributes,
        "router_aux_loss_coef",
    )

    def check_settings(self, given: dict[str, Any]) -> None:
        """Refuses the options that would prepare the data again."""
        super().check_settings(given)
        args, is_fed = given.get("args"), is_ours(given.get("train_dataset"))
        is_eval_fed = any(map(is_ours, datasets_in(given, ["eval_dataset"])))

        def option(name: str) -> Any:
            return getattr(args, name, None)

        packed_already = "leave it off; `trainio pack` has packed the samples"
        refuse(
            [
                (
                    is_eval_fed and option("eval_packing"),
                    f"`eval_packing` {_WHEN_PACKED}",
                    packed_already,
                )
            ]
        )
        if not is_fed:
            return
        masks = "leave it unset; the packs say which tokens are trained"
        options = [
            ("packing", option("packing"), packed_already),
            ("formatting_func", given.get("formatting_func"), "format the rows before `pack`"),
            ("assistant_only_loss", option("assistant_only_loss"), masks),
            ("completion_only_loss", option("completion_only_loss") is not None, masks),
            (
                "chat_template_path",
                option("chat_template_path"),
                "pack with `--chat-template`, and set `tokenizer.chat_template` to save it",
            ),
        ]
        refuse((is_set, f"`{name}` {_WHEN_PACKED}", hint) for name, is_set, hint in options)
        is_in_order = option("train_sampling_strategy") == "sequential"
        message = "`shuffle_dataset` cannot be honoured, since sequential sampling reads the file"
        remedy = 'shuffle with `train_sampling_strategy="random"`'
        refuse([(option("shuffle_dataset") and is_in_order, f"{message} in stored order", remedy)])

    def compute_loss(
        self,
        model: Any,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """TRL's loss, with its metrics as means over tokens."""
        if self.feed is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        inputs, dataset = dict(inputs), self.feed.dataset
        sources, count = inputs.pop("source_ids", None), self.count_in_batch(inputs)
        # TRL does not return the log-probabilities that it computes.
        seen: list[Any] = []
        hook = model.register_forward_hook(lambda *call: seen.append(call[2]))
        num_tokens = self._total_train_tokens  # type: ignore[has-type]
        # Given no count, TRL returns a mean, so its balancing loss is weighed by tokens too.
        divisor = num_items_in_batch if self.compute_loss_func else None
        coefficient = self.router_aux_loss_coef  # type: ignore[has-type]
        try:
            # That loss would make `eval_loss` depend on the batch size.
            self.router_aux_loss_coef = coefficient if self.model.training else 0.0
            result = super().compute_loss(model, inputs, return_outputs, divisor)
        finally:
            self.router_aux_loss_coef = coefficient
            hook.remove()
        loss, outputs = result if return_outputs else (result, None)

        fused = next(it for it in seen if hasattr(it, "log_probs"))
        metrics = self._metrics["train" if self.model.training else "eval"]
        for name, values in (("entropy", fused.entropy), ("mean_token_accuracy", fused.is_top1)):
            del metrics[name]
            self.tally.add(name, values.sum(), count)
        if metrics.pop("aux_loss", None):
            self.tally.add("aux_loss", fused.aux_loss * count, count)
        # TRL would count padding too.
        if self.model.training and self.accelerator.sync_gradients:
            num_tokens += self.feed.step.counts.num_tokens
        self._total_train_tokens = metrics["num_tokens"][-1] = num_tokens
        if sources is not None and isinstance(dataset, PackedDataset):
            targets = targets_of(inputs, is_masked=False)
            losses = -fused.log_probs[:, -targets.shape[1] :]
            tally_sources(self.tally, dataset, losses, sources, targets)

        if not count:
            loss = loss.nan_to_num() * 0
        if divisor is not None:
            loss = loss * self.stock_divisor
        elif num_items_in_batch is not None:
            loss = self.share_of_step(loss * count, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss
