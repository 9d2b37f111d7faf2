"""Packed fine-tuning files as a dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainio._extras import require
from trainio._native import packed
from trainio._values import Report, StrPath, as_paths, check_path_list, name_of
from trainio.errors import DataError, OutOfRangeError, UsageError

Files: TypeAlias = StrPath | Iterable[StrPath | float | Sequence[StrPath]]

_PICKLE_VERSION = 2


class PackedDataset:
    """Packs from trainio, NeMo, Megatron-Bridge or TRL, read by index.

    No pickle is run and no file is loaded whole. The dataset can be pickled, and works in the
    forked or spawned workers of a torch `DataLoader`: pass `collate_fn=dataset.collate_fn`.

    Args:
        path: A `.npy` or Parquet file, a glob, a folder of Parquet, or a list of those. A glob or
            folder is refused if it repeats data, lacks shards, or mixes training and validation
            files. Files that are named one by one are always read. A flat list with a weight before
            each source, such as `[70, "chat.parquet", 30, "tools.parquet"]`, is a blend.
        stages: Later blends, each as `{"start": pack_number, "paths": ...}`.
        style: Which trainer's keys items and batches have. The default follows the file's format.
        pack_size: The most positions that a pack may take; a larger one is an error. The default
            comes from trainio's or NeMo's metadata.
        eos_id: The token that pads. It defaults to the EOS of `tokenizer`, else the recorded one.
        tokenizer: A name, or a tokenizer of transformers or NeMo, to take `eos_id` from.
        pad_to_max_length: Pad every pack to `pack_size`.
        pad_seq_length_to_mult: Otherwise round the width up to this: 16, or 1 for "hf".
        ceil_to_power_2: Round the width up to a power of two instead.
        pad_seq_to_mult: The multiple to which samples were padded for context parallelism.
            The default comes from the file's metadata.
        pad_cu_seqlens: Give all batches the same shapes. Implies `pad_to_max_length`.
        pack_metadata_file_path: NeMo's metadata file, to share those shapes between files.
        return_cu_seqlen: False gives a dense attention mask in place of the boundary keys.
        answer_only_loss: False trains on every token but padding.
        return_sources: Add `source_ids` to batches: each position's index in `sources`.
        max_num_samples: Make the dataset this long, out of shuffled epochs.
        seed: The seed for shuffling those epochs, and the sources of a blend.
        compat: Reproduce the defects of NeMo 2.6 ("nemo") or 2.5.
        return_tensors: "pt" gives batches of torch tensors. An "hf" batch then also holds
            `use_cache=False`, without which its samples would see each other in a model.
    """

    def __init__(
        self,
        path: Files,
        *,
        stages: Sequence[Mapping[str, Any]] = (),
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
        return_sources: bool = False,
        max_num_samples: int | None = None,
        seed: int = 1234,
        compat: Literal["nemo", "nemo-2.5"] | None = None,
        return_tensors: Literal["np", "pt"] = "np",
    ) -> None:
        given = dict(locals())
        others = {"self", "path", "stages", "tokenizer", "return_tensors"}
        options = {name: it for name, it in given.items() if name not in others}
        if return_tensors not in ("np", "pt"):
            raise UsageError(f"`return_tensors` is {return_tensors!r}, not 'np' or 'pt'")
        self._return_tensors = return_tensors
        self._wrap()
        if eos_id is None and tokenizer is not None:
            options["eos_id"] = _eos_id(tokenizer)
        self._native = packed.PackedDataset({"paths": _listed(path), "stages": stages}, options)

    @classmethod
    def _of(cls, opened: packed.PackedDataset) -> Self:
        dataset = cls.__new__(cls)
        dataset._native, dataset._return_tensors = opened, "np"
        return dataset

    @property
    def style(self) -> str:
        """The style of items and batches."""
        return self._native.style

    @property
    def task(self) -> str:
        """What the packs hold: "sft", "preference" (pairs) or "feedback" (labelled replies)."""
        return self._native.task

    @property
    def pack_size(self) -> int | None:
        """The most positions that a pack may take, or None for "hf" batches without a limit."""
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

    @property
    def sources(self) -> list[str]:
        """The names of the samples' sources. A batch's `source_ids` are indices into this list."""
        return self._native.sources

    def origin(self, index: int) -> Report:
        """The file and epoch of a pack, and under `spans` the `row` that each sample came from."""
        is_endless = self._native.is_blend and self._native.options["max_num_samples"] is None
        if not -len(self) <= index < (2**62 if is_endless else len(self)):
            raise OutOfRangeError(f"index {index} is outside {len(self):,} items")
        return Report(self._native.origin(index if index >= 0 else index + len(self)))

    def resumed(self, identity: Mapping[str, Any], consumed_samples: int) -> Self:
        """This dataset, resumed from the one with `identity`. `Loader` does this for you."""
        if not self._native.is_blend:
            return self
        dataset = type(self).__new__(type(self))
        vars(dataset).update(vars(self), _native=self._native.resumed(identity, consumed_samples))
        return dataset

    def __len__(self) -> int:
        return len(self._native)

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        """One pack. A negative index counts from the end and gives a padding sample."""
        return self._native.item(index)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, NDArray[np.int64]]]:
        """Several packs, as torch's `DataLoader` asks for them. Remote ones load concurrently."""
        if self._native.is_remote:
            self._native.announce(list(indices))
        return [self[index] for index in indices]

    def __iter__(self) -> Iterator[dict[str, NDArray[np.int64]]]:
        return (self[index] for index in range(len(self)))

    def batch(self, indices: Iterable[int]) -> dict[str, Any]:
        """The batch of these items, made in one call."""
        return self._native.batch(list(indices), self._wrap())

    def collate(self, items: Iterable[Mapping[str, ArrayLike]]) -> dict[str, Any]:
        """Join items into a batch."""
        keys = self._native.item_keys
        lists = [[_integers(item, key) for key in keys] for item in items]
        return self._native.collate(lists, self._wrap())

    collate_fn = collate

    def _wrap(self) -> Callable[[Any], Any] | None:
        """What turns an array into a tensor, if tensors were asked for."""
        if self._return_tensors == "np":
            return None
        torch = require("torch", needed_by='`return_tensors="pt"`', install="trainio[torch]")
        from_numpy: Callable[[Any], Any] = torch.from_numpy
        return from_numpy

    def __getstate__(self) -> dict[str, Any]:
        paths, identity = _with_names(self._native.paths), self._native.identity()
        native = paths, identity if self._native.is_blend else self.fingerprint
        options = self._native.options
        if metadata := options["pack_metadata_file_path"]:
            options["pack_metadata_file_path"] = name_of(metadata)
        return vars(self) | {"_native": native, "_options": options, "_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_version", 1) > _PICKLE_VERSION:
            raise DataError("a later trainio pickled this dataset", hint="upgrade trainio")
        paths, content = state["_native"]
        # Version 1 had only a list of files.
        paths = paths if isinstance(paths, dict) else {"paths": paths}
        opened = packed.PackedDataset(paths, state.pop("_options"))
        if opened.is_blend:
            opened = opened.resumed(content, 2**64 - 1)
        elif opened.fingerprint != content:
            first = paths["paths"][0]
            raise DataError(f"the packs at {first!r} changed after this dataset was pickled")
        vars(self).update(state, _native=opened)

    def __repr__(self) -> str:
        return f"<PackedDataset of {len(self):,} items, style {self.style!r}>"


def _listed(files: Files) -> list[Any]:
    if isinstance(files, str | os.PathLike):
        return [files]
    check_path_list(files)
    listed: list[Any] = list(files)
    if len(listed) == 1 and not isinstance(listed[0], list | tuple):
        return as_paths(listed)
    return listed


def _with_names(value: Any) -> Any:
    """`value` with each path as a name that keeps its secrets out of a pickle."""
    if isinstance(value, dict):
        return {key: _with_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_names, value))
    return name_of(value) if isinstance(value, str) else value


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
        return packed.eos_id(os.fspath(tokenizer))
    found: int | None = getattr(tokenizer, "eos_id", getattr(tokenizer, "eos_token_id", None))
    if found is None:
        raise UsageError("the tokenizer names no EOS token", hint="pass `eos_id`")
    return found
