"""The training arguments that cannot be honoured with trainio's datasets."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from trainio.errors import UnsupportedError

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
            f"set `{name}` to 1; data, tensor and fully sharded parallelism work",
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
                "set it to 1; data, tensor and fully sharded parallelism work",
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


def check_order(args: Any, has_own_order: bool) -> None:
    """Refuses the arguments that ask for an order which a `Loader` does not give."""
    strategy = args.train_sampling_strategy
    refuse(
        [
            (
                strategy not in ("random", "sequential", "batch_rebalance"),
                f"`train_sampling_strategy={strategy!r}` is not an order that a `Loader` gives",
                'use "random", "sequential" or "batch_rebalance"',
            ),
            (
                has_own_order and args.data_seed is not None,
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
