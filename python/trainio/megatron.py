"""Dataset providers for Megatron's `pretrain()` and for Megatron-Bridge.

Both trainers keep their own samplers, and save only a count of samples. In the stable order that
count stays right when the run is resized or extended.
"""

import sys
from collections.abc import Sequence
from typing import Any, Literal

from trainio._datasets import Dataset, build_datasets
from trainio.errors import UsageError

__all__ = ["DatasetProvider", "MegatronDataset"]


class MegatronDataset:
    """A dataset with the `split` from which Megatron tells evaluation from training."""

    def __init__(self, dataset: Dataset, part: int) -> None:
        self.dataset = dataset
        names = sys.modules.get("megatron.core.datasets.utils")
        self.split = self.index_split = names.Split(part) if names else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | None) -> dict[str, Any]:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[int | None]) -> list[dict[str, Any]]:
        return self.dataset.__getitems__(indices)


class DatasetProvider:
    """The `train_valid_test_dataset_provider` of Megatron's `pretrain()`.

    The arguments are those of `build_datasets`, except `num_samples`, which Megatron supplies.
    """

    # Every rank may call it. No rank has to, since building takes no barrier.
    is_distributed = True

    def __init__(self, kind: Literal["bert", "gpt", "t5"], paths: Any, **options: Any) -> None:
        self.kind = kind
        self.paths = paths
        self.options = options

    def __call__(
        self, train_val_test_num_samples: Sequence[int | None], vp_stage: int | None = None
    ) -> tuple[MegatronDataset | None, ...]:
        """The three datasets. A size of `None`, as under `--full-validation`, is one pass."""
        sizes = list(train_val_test_num_samples)
        options: dict[str, Any] = {"full_validation": sizes[1] is None} | self.options
        if self.kind == "gpt":
            options |= _mask_option(options)
        datasets = build_datasets(self.kind, self.paths, num_samples=sizes, **options)
        return tuple(
            None if dataset is None else MegatronDataset(dataset, part)
            for part, dataset in enumerate(datasets)
        )


def _mask_option(options: dict[str, Any]) -> dict[str, bool]:
    """Follows Megatron's arguments, which decide whether tensor-parallel peers wait for a mask."""
    args = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    wanted = getattr(args, "create_attention_mask_in_dataloader", None)
    if wanted is None or getattr(args, "tensor_model_parallel_size", 1) == 1:
        return {}
    given = options.get("create_attention_mask", options.get("reset_attention_mask") or wanted)
    if given != wanted:
        raise UsageError(
            f"`create_attention_mask` is {given}, but Megatron's "
            f"`create_attention_mask_in_dataloader` is {wanted}",
            hint="make them agree",
        )
    return {"create_attention_mask": wanted}


def __getattr__(name: str) -> Any:
    # It is imported lazily because it subclasses a class of Bridge, which may not be installed.
    if name == "BridgeDatasetProvider":
        from trainio._megatron_bridge import BridgeDatasetProvider

        return BridgeDatasetProvider
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
