"""The training arguments that cannot be honoured with trainio's datasets."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import transformers

from trainio._packed import PackedDataset
from trainio.errors import UnsupportedError
from trainio.transformers._arguments import datasets_in
from trainio.transformers._batches import Served, is_ours
from trainio.transformers._feeds import has_own_order

Refusal: TypeAlias = tuple[object, str, str]
"""Whether a setting is in force, what is wrong with it, and the remedy."""


def refuse(refusals: Iterable[Refusal]) -> None:
    """Raises the first refusal that applies."""
    for applies, message, hint in refusals:
        if applies:
            raise UnsupportedError(message, hint=hint)


def check_parallelism(config: Any) -> None:
    """Refuses the kinds of parallelism that cut a batch along its tokens."""
    refuse(
        (
            getattr(config, name, 1) > 1,
            f"`{name}` above 1 cuts each batch along its tokens and drops the boundaries between "
            "samples, so they would see each other",
            f"set `{name}` to 1, and use DDP or FSDP",
        )
        for name in ("cp_size", "sp_size")
    )


def check_arguments(args: Any, model: Any, dp_size: int) -> None:
    """Refuses the settings that would change the batches or their loss."""
    sharding = getattr(getattr(model, "config", None), "distributed_config", None)
    refuse(
        [
            (
                (getattr(sharding, "pp_size", None) or 1) > 1,
                "with `pp_size` above 1, `Trainer` would give each stage other batches",
                "set it to 1, and use DDP or FSDP",
            ),
            (
                args.n_gpu > 1,
                f"`DataParallel` over {args.n_gpu} GPUs would split batches in mid-sample",
                "start one process for each GPU with `torchrun` or `accelerate launch`",
            ),
            (
                dp_size > 1 and not args.average_tokens_across_devices,
                "`average_tokens_across_devices=False` would make the loss depend on the ranks",
                "leave it on; the step's tokens are counted without any communication",
            ),
            (
                args.accelerator_config.split_batches,
                "`split_batches` cannot be honoured, since each rank reads its own batches",
                "turn it off, and divide `per_device_train_batch_size` by the number of ranks",
            ),
        ]
    )


def check_collator(given: Mapping[str, Any]) -> None:
    """Refuses a collator that is meant for one of trainio's datasets."""
    collator = given.get("data_collator")
    if collator is None or getattr(collator, "__func__", None) is PackedDataset.collate:
        return
    message = "a `data_collator` cannot be honoured, since a `Loader` makes the batches"
    # An evaluation set of another kind needs one. If that only pads, training loses nothing.
    only_pads = collator is transformers.default_data_collator or type(collator) in (
        transformers.DefaultDataCollator,
        transformers.DataCollatorWithPadding,
        transformers.DataCollatorForSeq2Seq,
    )
    refuse(
        [
            (
                all(map(is_ours, datasets_in(given))),
                message,
                "leave it out; pad with the dataset's options",
            ),
            (
                is_ours(given.get("train_dataset")) and not only_pads,
                message,
                "pack the evaluation set too, or give a collator that only pads it, such as "
                "`DataCollatorForSeq2Seq`",
            ),
        ]
    )


def check_noise(args: Any, remedy_if_packed: str | None) -> None:
    """Refuses NEFTune on rows that hold several samples."""
    message = "`neftune_noise_alpha` would scale its noise by the row's length, not the sample's"
    is_wrong = remedy_if_packed and args.neftune_noise_alpha
    refuse([(is_wrong, message, f"leave it out, or {remedy_if_packed}")])


def check_order(args: Any, dataset: Served) -> None:
    """Refuses the arguments that ask for an order which a `Loader` does not give."""
    strategy, is_shuffled = args.train_sampling_strategy, has_own_order(dataset)
    # KTO's arguments have it as their default, which cannot be told from a choice.
    wants_stored_order = strategy == "sequential" != type(args).train_sampling_strategy
    refuse(
        [
            (
                strategy not in ("random", "sequential", "batch_rebalance"),
                f"`train_sampling_strategy={strategy!r}` is not an order that a `Loader` gives",
                'use "random", "sequential" or "batch_rebalance"',
            ),
            (
                is_shuffled and wants_stored_order and isinstance(dataset, PackedDataset),
                '`train_sampling_strategy="sequential"` cannot give the stored order, since a '
                "blend and packs with `max_num_samples` shuffle themselves",
                "leave it out, or open the files without weights and `max_num_samples`",
            ),
            (
                is_shuffled and args.data_seed is not None,
                "`data_seed` would do nothing, since this dataset shuffles itself",
                "give it as `seed` to `build_datasets` or `PackedDataset`",
            ),
        ]
    )


def check_predictions(args: Any, task: str) -> None:
    """Refuses the ways of collecting predictions that a feed cannot serve."""
    refuse(
        [
            (
                task != "sft",
                f"`compute_metrics` and `predict` are not available for packs of the task `{task}`",
                "use `evaluate` and the metrics that it logs",
            ),
            (
                args.batch_eval_metrics,
                "`batch_eval_metrics` needs a data loader of Accelerate",
                "turn it off, and save memory with `preprocess_logits_for_metrics`",
            ),
            (
                "loss" in args.include_for_metrics,
                '"loss" in `include_for_metrics` would give means of batches, not of samples',
                "compute the losses in `preprocess_logits_for_metrics`",
            ),
        ]
    )
