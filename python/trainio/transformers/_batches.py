"""Which datasets the trainers serve, and the form of their batches."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
from torch.nn.utils.rnn import pad_sequence

from trainio._datasets import Dataset
from trainio._native import packed
from trainio._packed import PackedDataset
from trainio.errors import UsageError

Served: TypeAlias = Dataset | PackedDataset
Batch: TypeAlias = dict[str, Any]

IGNORED = -100

_TRAINERS = {
    "sft": "`Trainer` or `SFTTrainer`",
    "preference": "`DPOTrainer` or `RewardTrainer`",
    "feedback": "`KTOTrainer`",
}
# These only shape Megatron's batches, whose positions are counted after the shift.
_HF_OPTIONS = {
    "style": "hf",
    "pack_size": None,
    "pad_to_max_length": False,
    "pad_seq_length_to_mult": None,
    "ceil_to_power_2": False,
    "pad_cu_seqlens": False,
    "pack_metadata_file_path": None,
    "return_cu_seqlen": True,
}


def is_ours(dataset: object) -> TypeGuard[Served]:
    """Whether a `Loader` can serve `dataset`."""
    return isinstance(dataset, Dataset | PackedDataset)


def in_hf_style(dataset: Served, task: str, trainer: str) -> Served:
    """`dataset` with transformers' keys and unshifted labels. One of another task is refused."""
    found = dataset.task if isinstance(dataset, PackedDataset) else "sft"
    if found != task:
        raise UsageError(
            f"`{trainer}` trains on data of the task `{task}`, but this is of the task `{found}`",
            hint=f"give it to {_TRAINERS[found]}, or pack with `--task {task}`",
        )
    if dataset.style == "hf":
        return dataset
    if isinstance(dataset, Dataset):
        raise UsageError(
            "this dataset has Megatron's keys and labels, which transformers would misread",
            hint='build a GPT or BERT dataset with `style="hf"`',
        )
    if dataset._native.options["compat"]:
        raise UsageError(
            "`compat` reproduces NeMo's batches, which transformers cannot read",
            hint="open the `PackedDataset` without `compat`",
        )
    return _reopened(dataset, _HF_OPTIONS)


def is_endless(dataset: Served) -> bool:
    """Whether a `Loader` goes on after `len(dataset)` samples."""
    return isinstance(dataset, PackedDataset) and not dataset._native.options["max_num_samples"]


def indexable(dataset: Served) -> Served:
    """A dataset that takes any sample number that a `Loader` over `dataset` may serve."""
    if isinstance(dataset, PackedDataset) and dataset._native.is_blend and is_endless(dataset):
        return _reopened(dataset, {"max_num_samples": 2**48})
    return dataset


def _reopened(dataset: PackedDataset, changes: Mapping[str, Any]) -> PackedDataset:
    native = dataset._native
    opened = PackedDataset._of(packed.PackedDataset(native.paths, native.options | dict(changes)))
    return opened.resumed(native.identity(), 2**64 - 1)


def is_masked(dataset: Served) -> bool:
    """Whether the labels are of masked tokens, and so are not shifted."""
    return isinstance(dataset, Dataset) and dataset.identity()["kind"] == "bert"


def is_unpacked(dataset: Served) -> bool:
    """Whether `dataset` is a file with one sample in each row."""
    if isinstance(dataset, Dataset):
        return False
    if record := dataset.record:
        return bool(record["layout"] == "unpacked" or record["options"].get("unpacked"))
    # A wrong guess does no harm, since `as_rows` also takes packs apart.
    size = 2 if dataset.task == "preference" else 1
    return all(len(dataset[at]["seq_lengths"]) == size for at in range(min(len(dataset), 64)))


def as_rows(dataset: PackedDataset, numbers: Sequence[int]) -> Batch:
    """The samples of these packs, each in a row of its own, padded on the right."""
    items = [{key: torch.from_numpy(it) for key, it in dataset[at].items()} for at in numbers]
    if not items:
        ids = torch.zeros(1, 2, dtype=torch.int64)
        return {"input_ids": ids, "labels": ids + IGNORED, "attention_mask": ids + 1}
    lengths = torch.cat([item["seq_lengths"] for item in items])

    def rows(key: str, padding: int) -> torch.Tensor:
        samples = torch.split(torch.cat([item[key] for item in items]), lengths.tolist())
        return pad_sequence(list(samples), batch_first=True, padding_value=padding)

    batch = {"input_ids": rows("input_ids", 0), "labels": rows("labels", IGNORED)}
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    if "seq_sources" in items[0]:
        sources = torch.cat([item["seq_sources"] for item in items])
        batch["source_ids"] = torch.where(mask, sources[:, None], -1)
    return batch | {"attention_mask": mask.long()}


def targets_of(batch: Batch, is_masked: bool) -> torch.Tensor:
    """The token that each position is trained to predict, or -100."""
    labels: torch.Tensor = batch["labels"]
    return labels if is_masked else labels[:, 1:]
