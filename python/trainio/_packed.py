"""Packed fine-tuning files as a dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainio._extras import require
from trainio._native import packed
from trainio._values import Report, StrPath, as_paths, name_of
from trainio.errors import DataError, UsageError
from trainio.storage import as_path

_PICKLE_VERSION = 1


class PackedDataset:
    """Packs from trainio, NeMo, Megatron-Bridge or TRL, read by index.

    No pickle is run and no file is loaded whole. The dataset can be pickled, and works in the
    forked or spawned workers of a torch `DataLoader`: pass `collate_fn=dataset.collate_fn`.

    Args:
        path: A `.npy` or Parquet file, a glob, a folder of Parquet, or a list of those. A glob or
            folder is refused if it repeats data, lacks shards, or mixes training and validation
            files. Files that are named one by one are always read.
        style: Whose keys items and batches have. By default, those of the file's own format.
        pack_size: The most places that a pack may take; a larger one is an error. By default,
            that in the file's record or the metadata file.
        eos_id: The token that pads. By default, `tokenizer`'s, else the record's.
        tokenizer: A name, or a tokenizer of transformers or NeMo, to take `eos_id` from.
        pad_to_max_length: Pad every pack to `pack_size`.
        pad_seq_length_to_mult: Otherwise round the width up to this: 16, or 1 for "hf".
        ceil_to_power_2: Round the width up to a power of two instead.
        pad_seq_to_mult: The multiple to which samples were padded for context parallelism.
            By default, the record's.
        pad_cu_seqlens: Give all batches the same shapes. Implies `pad_to_max_length`.
        pack_metadata_file_path: NeMo's metadata file, to share those shapes between files.
        return_cu_seqlen: False gives a dense attention mask in place of the boundary keys.
        answer_only_loss: False trains on every token but padding.
        max_num_samples: Make the dataset this long, out of epochs shuffled as NeMo does.
        seed: The seed of those shuffles.
        compat: Reproduce the defects of NeMo 2.6 ("nemo") or 2.5.
        return_tensors: "pt" gives batches of torch tensors. An "hf" batch then also holds
            `use_cache=False`, without which its samples would see each other in a model.
    """

    def __init__(
        self,
        path: StrPath | Iterable[StrPath],
        *,
        style: Literal["nemo", "bridge", "hf"] | None = None,
        pack_size: int | None = None,
        eos_id: int | None = None,
        tokenizer: object = None,
        pad_to_max_length: bool = False,
        pad_seq_length_to_mult: int | None = None,
        ceil_to_power_2: bool = False,
        pad_seq_to_mult: int | None = None,
        pad_cu_seqlens: bool = False,
        pack_metadata_file_path: StrPath | None = None,
        return_cu_seqlen: bool = True,
        answer_only_loss: bool = True,
        max_num_samples: int | None = None,
        seed: int = 1234,
        compat: Literal["nemo", "nemo-2.5"] | None = None,
        return_tensors: Literal["np", "pt"] = "np",
    ) -> None:
        if return_tensors not in ("np", "pt"):
            raise UsageError(f"`return_tensors` is {return_tensors!r}, not 'np' or 'pt'")
        if return_tensors == "pt":
            _torch()
        if eos_id is None and tokenizer is not None:
            eos_id = _eos_id(tokenizer)
        if pack_metadata_file_path is not None:
            pack_metadata_file_path = as_path(pack_metadata_file_path)
        self._return_tensors = return_tensors
        self._options = {
            "style": style,
            "pack_size": pack_size,
            "eos_id": eos_id,
            "pad_to_max_length": pad_to_max_length,
            "pad_seq_length_to_mult": pad_seq_length_to_mult,
            "ceil_to_power_2": ceil_to_power_2,
            "pad_seq_to_mult": pad_seq_to_mult,
            "pad_cu_seqlens": pad_cu_seqlens,
            "pack_metadata_file_path": pack_metadata_file_path,
            "return_cu_seqlen": return_cu_seqlen,
            "answer_only_loss": answer_only_loss,
            "max_num_samples": max_num_samples,
            "seed": seed,
            "compat": compat,
        }
        self._native = packed.PackedDataset(as_paths(path), self._options)

    @property
    def style(self) -> str:
        """The style of items and batches."""
        return self._native.style

    @property
    def pack_size(self) -> int | None:
        """The most places that a pack may take, or None for "hf" batches without a limit."""
        return self._native.pack_size

    @property
    def fingerprint(self) -> str:
        """A hash of the files' content."""
        return self._native.fingerprint

    @property
    def record(self) -> Report | None:
        """How the packs were made, if trainio made them."""
        record = self._native.record
        return None if record is None else Report(record)

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        """One pack. A negative index counts from the end and gives filler: nothing is trained."""
        return self._native.item(index)

    def __iter__(self) -> Iterator[dict[str, NDArray[np.int64]]]:
        return (self[index] for index in range(len(self)))

    def batch(self, indices: Iterable[int]) -> dict[str, Any]:
        """The batch of these items, made in one call."""
        return self._converted(self._native.batch(list(indices)))

    def collate(self, items: Iterable[Mapping[str, ArrayLike]]) -> dict[str, Any]:
        """Join items into a batch."""
        keys = self._native.item_keys
        lists = [[_integers(item, key) for key in keys] for item in items]
        return self._converted(self._native.collate(lists))

    collate_fn = collate

    def _converted(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._return_tensors == "np":
            return batch
        from_numpy = _torch().from_numpy
        for key, value in batch.items():
            batch[key] = from_numpy(value) if isinstance(value, np.ndarray) else value
        return batch | {"use_cache": False} if self.style == "hf" else batch

    def __getstate__(self) -> dict[str, Any]:
        native = [*map(name_of, self._native.files)], self.fingerprint
        return vars(self) | {"_native": native, "_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_version", 1) > _PICKLE_VERSION:
            raise DataError("a later trainio pickled this dataset", hint="upgrade trainio")
        files, fingerprint = state["_native"]
        vars(self).update(state, _native=packed.PackedDataset(files, state["_options"]))
        if self.fingerprint != fingerprint:
            raise DataError(f"the packs at {files[0]!r} changed after this dataset was pickled")

    def __repr__(self) -> str:
        return f"<PackedDataset of {len(self):,} items, style {self.style!r}>"


def _torch() -> Any:
    return require("torch", needed_by='`return_tensors="pt"`', install="trainio[torch]")


def _integers(item: Mapping[str, ArrayLike], key: str) -> NDArray[np.int64]:
    if key not in item:
        raise UsageError(
            f"an item has no `{key}`",
            hint="with a transformers `Trainer`, set `remove_unused_columns=False`",
        )
    given = np.asarray(item[key])
    values = np.ascontiguousarray(given, np.int64)
    if given.ndim != 1 or (given.dtype.kind == "f" and (values != given).any()):
        raise DataError(f"`{key}` of an item is not a list of whole numbers")
    return values


def _eos_id(tokenizer: object) -> int:
    if isinstance(tokenizer, str | os.PathLike):
        found = packed.eos_id(os.fspath(tokenizer))
    else:
        found = getattr(tokenizer, "eos_id", getattr(tokenizer, "eos_token_id", None))
    if found is None:
        raise UsageError("the tokenizer names no EOS token", hint="pass `eos_id`")
    return found
