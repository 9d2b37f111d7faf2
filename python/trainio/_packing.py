"""Plans packs from sample lengths."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from trainio._native import packing
from trainio.errors import DataError, OutOfRangeError, UsageError

_MAX_LENGTH = 2**32 - 1


@dataclass(frozen=True, eq=False)
class PackPlan:
    """Which samples go in which pack: `plan[k]` is `indices[offsets[k]:offsets[k + 1]]`."""

    indices: NDArray[np.uint32]
    """The samples' numbers, pack after pack."""
    offsets: NDArray[np.uint32]
    """Where each pack starts in `indices`, and then where the last one ends."""
    lower_bound: int
    """No plan for these lengths has fewer packs than this."""

    @property
    def num_packs(self) -> int:
        return len(self.offsets) - 1

    def __len__(self) -> int:
        return self.num_packs

    def __getitem__(self, number: SupportsIndex) -> NDArray[np.uint32]:
        pack = operator.index(number)
        if not -len(self) <= pack < len(self):
            raise OutOfRangeError(f"there is no pack {pack} in a plan of {len(self):,}")
        pack %= len(self)
        return self.indices[self.offsets[pack] : self.offsets[pack + 1]]

    def __iter__(self) -> Iterator[NDArray[np.uint32]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"PackPlan(num_samples={len(self.indices)}, num_packs={self.num_packs}, "
            f"lower_bound={self.lower_bound})"
        )


def plan_packs(
    lengths: Sequence[int] | NDArray[np.integer[Any]],
    pack_size: int,
    *,
    algorithm: Literal["tight", "first_fit_shuffle", "first_fit_decreasing"] = "tight",
    seed: int = 0,
) -> PackPlan:
    """Group samples into packs whose lengths add up to at most `pack_size`.

    `tight` looks for the fewest packs and gives them in random order; the seed never changes how
    many. The other two give the packs of NeMo's algorithms after `np.random.seed(seed)`, if each
    length is a sample's number of tokens minus one, as NeMo counts it.

    Raises `DataError` if a length is negative, fractional or more than `pack_size`.
    """
    pack_size = _integer_option("pack_size", pack_size, 1, _MAX_LENGTH)
    seed = _integer_option("seed", seed, 0, 2**64 - 1)
    return PackPlan(*packing.plan_packs(_as_uint32(lengths), pack_size, str(algorithm), seed))


def _integer_option(name: str, value: Any, lowest: int, highest: int) -> int:
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not (is_integer and lowest <= int(value) <= highest):
        raise UsageError(f"`{name}` must be an integer from {lowest} to {highest:,}, not {value!r}")
    return int(value)


def _as_uint32(lengths: Any) -> NDArray[np.uint32]:
    """The lengths as the extension reads them, copied only if they are stored in another way."""
    wanted = "`lengths` must be a flat list or array, with one integer for each sample"
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise UsageError(f"{wanted}, but it is nested") from None
    if array.ndim != 1:
        found = f"has shape {array.shape}" if array.ndim else f"is of type {type(lengths).__name__}"
        raise UsageError(f"{wanted}, but it {found}")
    if array.dtype.kind not in "iu" or not _is_in_range(array):
        # Check the original entries, since one string makes NumPy convert a whole list to text.
        for index, length in enumerate(lengths if isinstance(lengths, list) else array):
            _check_length(index, length.item() if isinstance(length, np.generic) else length)
    return np.require(array, np.uint32, ["C_CONTIGUOUS", "ALIGNED"])


def _is_in_range(array: NDArray[np.integer[Any]]) -> bool:
    return array.size == 0 or 0 <= int(np.bitwise_or.reduce(array)) <= _MAX_LENGTH


def _check_length(index: int, length: Any) -> None:
    if isinstance(length, bool) or not isinstance(length, int | float) or length % 1 != 0:
        problem = "is not a whole number"
    elif length < 0:
        problem = "is negative"
    elif length > _MAX_LENGTH:
        problem = f"cannot fit in any pack, as `pack_size` is at most {_MAX_LENGTH:,}"
    else:
        return
    raise DataError(f"the length at index {index}, {length!r:.60}, {problem}")
