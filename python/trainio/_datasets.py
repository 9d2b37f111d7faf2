"""BERT, GPT and T5 datasets over token files."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from trainio._extras import require
from trainio._native import datasets as native
from trainio._native.storage import printable
from trainio._pickling import reduced
from trainio._tokenizer import TokenizerLike, tokenizer_spec
from trainio._values import Report, StrPath, logger
from trainio.errors import OutOfRangeError, UsageError

Blend: TypeAlias = StrPath | Sequence[StrPath | float | Sequence[StrPath]]
"""One source, a list of sources, or a flat list with a weight before each source."""

# What an item has where a batch joins its windows into one row. The rest follows from these.
_FLATTENED_KEYS = ("input_ids", "labels", "position_ids")


class NeedsDatasetCollateFn:
    """The `attention_mask` of an item whose documents are kept apart. Other collators fail on it.

    They would stack rows or add a mask of ones, and models then ignore where positions restart.
    """

    def __len__(self) -> NoReturn:
        raise UsageError(
            "this collator would let the documents of a window attend to each other",
            hint="use the dataset's `collate_fn`, as `data_collator` in a `Trainer`",
        )

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()

    def __array__(self, *args: object, **options: object) -> NoReturn:
        self.__len__()


class Dataset:
    """One split of a blend: a pure function from sample number to sample.

    It works in a `trainio.Loader`, and in a torch `DataLoader` with forked or spawned workers.
    The index `None` gives a padding sample, which has no loss.
    """

    def __init__(self, opened: native.Pretraining) -> None:
        """Use `trainio.build_datasets` to make one."""
        self._native = opened
        self._length = len(opened)

    @property
    def style(self) -> str | None:
        """`"hf"` if samples have the keys of transformers, and None if they have Megatron's."""
        return self._native.style

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex | None) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex | None]) -> list[dict[str, Any]]:
        """Several samples from one call, as torch's `DataLoader` asks for them."""
        if not len(indices):
            return []
        batch = self.batch(indices)
        if self._native.is_flattened:
            batch = {key: batch[key].reshape(len(indices), -1) for key in _FLATTENED_KEYS}
            batch["attention_mask"] = [NeedsDatasetCollateFn()] * len(indices)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def batch(self, indices: Iterable[SupportsIndex | None]) -> dict[str, Any]:
        """The samples at `indices`, as arrays with a leading batch axis."""
        return self._native.batch([None if at is None else self._number(at) for at in indices])

    def collate(self, items: Iterable[Mapping[str, ArrayLike]]) -> dict[str, Any]:
        """Joins items into the batch that `batch` gives for them, with torch tensors for arrays."""
        torch = require("torch", needed_by="`collate`", install="trainio[torch]")
        rows = list(items)
        if not rows:
            raise UsageError("a batch needs at least one sample")
        keys = [key for key in rows[0] if key in _FLATTENED_KEYS or not self._native.is_flattened]
        batch: dict[str, Any] = {key: np.stack([row[key] for row in rows]) for key in keys}
        if self._native.is_flattened:
            if missing := [key for key in _FLATTENED_KEYS if key not in batch]:
                raise UsageError(
                    f"an item has no `{missing[0]}`",
                    hint="with a transformers `Trainer`, set `remove_unused_columns=False`",
                )
            ids, labels, positions = (
                batch[key].astype(np.int64).ravel() for key in _FLATTENED_KEYS
            )
            return native.flatten(ids, labels, positions, torch.from_numpy)
        return {key: torch.from_numpy(array) for key, array in batch.items()}

    collate_fn = collate

    def origin(self, index: SupportsIndex) -> Report:
        """The source, epoch, documents and stored ids of a sample."""
        return Report(self._native.origin(self._number(index)))

    def summary(self, start: int = 0, stop: int | None = None) -> list[Report]:
        """For each source: the samples, tokens and epochs in a range, and what is left out."""
        start, stop, _ = slice(start, stop).indices(self._length)
        return [Report(source) for source in self._native.summary(start, stop)]

    def identity(self) -> dict[str, Any]:
        """Plain values that determine every sample. They contain no path."""
        return self._native.identity()

    def resumed(self, identity: Mapping[str, Any], consumed_samples: int) -> "Dataset":
        """This dataset, resumed from the one with `identity`. `Loader` does this for you.

        Raises `DataError` if samples that were already consumed would change.
        """
        if not 0 <= consumed_samples < 2**64:
            raise UsageError(f"`consumed_samples` is {consumed_samples}, which is no count")
        return Dataset(self._native.resumed(identity, consumed_samples))

    def _number(self, index: SupportsIndex) -> int:
        number = operator.index(index)
        if not -self._length <= number < self._length:
            raise OutOfRangeError(f"no sample {number:,}: the dataset has {self._length:,}")
        return number % self._length

    def __reduce__(self) -> tuple[object, ...]:
        return reduced(_reopen, self._native.save())

    def __repr__(self) -> str:
        return repr(self._native)


def _reopen(saved: str) -> Dataset:
    return Dataset(native.reopen(saved))


def build_datasets(
    kind: Literal["bert", "gpt", "t5"],
    paths: Blend | Mapping[str, Blend | None],
    *,
    seq_length: int,
    tokenizer: TokenizerLike | None = None,
    split: str | None = None,
    seed: int = 1234,
    num_samples: int | Sequence[int | None] | None = None,
    order: Literal["stable", "megatron"] = "stable",
    style: Literal["hf"] | None = None,
    stages: Sequence[Mapping[str, Any]] = (),
    full_validation: bool = False,
    cache_dir: StrPath | None = None,
    special_tokens: Mapping[str, int | Sequence[int] | None] | None = None,
    **objective: bool | int | float | None,
) -> tuple[Dataset | None, Dataset | None, Dataset | None]:
    """Build the training, validation and test datasets. One with no share or no samples is None.

    Any process may call this at any time: there is no barrier and no process group.

    Args:
        kind: The objective.
        paths: A source, a list, a flat weighted list such as `[30, "web", 70, "books"]`, or a dict
            of those under `train`, `validation` and `test`. A source is the prefix of a token
            file, a glob or folder of shards, or an inner list of those. A glob or folder is
            refused if it repeats data, lacks shards, or mixes training and validation files.
        seq_length: The number of positions in a sample.
        tokenizer: A name, a path or a tokenizer object. The default is the corpus's own.
        split: The shares of the three splits. The default is `"900,50,50"`.
        seed: The seed of all shuffles and masks.
        num_samples: The length of each split, or of the first alone. None is one epoch.
        order: `"stable"`, in which no sample depends on `num_samples`, or `"megatron"`.
        style: `"hf"` gives the arguments of a transformers model in place of megatron-core's keys.
            The samples and their order stay the same.
        stages: Later training blends, each as `{"start": sample_number, "paths": ...}`.
        full_validation: Validation and test read every source once, whatever the weights.
        cache_dir: Where indexes are kept. The default is in trainio's cache folder.
        special_tokens: Ids for `eod`, `pad`, `cls`, `sep`, `mask`, `bos`, `eos` or `sentinels`.
        **objective: Options under megatron-core's names, such as `eod_mask_loss` and
            `masking_probability`. `docs/datasets.md` lists them.
    """
    sizes = list(num_samples) if isinstance(num_samples, Iterable) else [num_samples, None, None]
    if len(sizes) != 3:
        raise UsageError("`num_samples` must be one number, or one for each of the three splits")
    given = special_tokens or {}
    ids = {name: list(id) if isinstance(id, range) else id for name, id in given.items()}
    options = {
        "kind": kind,
        "paths": paths,
        "seq_length": seq_length,
        "tokenizer": None if tokenizer is None else tokenizer_spec(tokenizer),
        "split": split,
        "seed": seed,
        "num_samples": sizes,
        "order": order,
        "style": style,
        "stages": stages,
        "full_validation": full_validation,
        "cache_dir": cache_dir,
        "special_tokens": ids,
    }
    built = native.build(options | objective)
    for note in dict.fromkeys(note for part in built if part for note in part.notes()):
        logger.warning("%s", printable(note))
    train, valid, test = (None if part is None else Dataset(part) for part in built)
    return train, valid, test
