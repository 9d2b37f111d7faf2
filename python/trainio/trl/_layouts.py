"""Lays sequences out in the rows that a model is given."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from trainio.transformers._batches import Batch
from trainio.trl._sequences import Sequences

# Rows are widened until this share of them is real tokens, but only to so many longest sequences.
_MIN_SHARE, _MAX_WIDENING = 0.975, 4


def narrow_rows(lengths: list[int], max_width: int | None) -> list[list[int]]:
    """The numbers of the sequences in each row. One longer than `max_width` has a row to itself."""
    total, longest = sum(lengths), max(lengths)
    limit = min(longest * _MAX_WIDENING, max_width or total)
    room = int(total / _MIN_SHARE)
    tried = []
    for width in [longest, *(room // num_rows for num_rows in range(room // longest, 0, -1))]:
        rows = _best_fit(lengths, min(width, limit))
        size = len(rows) * max(sum(lengths[at] for at in row) for row in rows)
        tried.append((size, rows))
        if size <= room or width >= limit:
            break
    return min(tried, key=lambda it: it[0])[1]


def _best_fit(lengths: list[int], width: int) -> list[list[int]]:
    gaps: list[tuple[int, list[int]]] = []
    for at in sorted(range(len(lengths)), key=lambda it: -lengths[it]):
        found = bisect_left(gaps, lengths[at], key=lambda it: it[0])
        gap, row = gaps.pop(found) if found < len(gaps) else (width, [])
        insort(gaps, (gap - lengths[at], [*row, at]))
    return [row for _, row in gaps]


@dataclass(frozen=True)
class Layout:
    """Rows that are padded on the right.

    Attributes:
        lengths: Those of the sequences in each row. Any padding is one more.
        places: Where each token is in the flattened rows, in the order of the sequences.
    """

    sequences: Sequences
    lengths: list[list[int]]
    places: Tensor

    @classmethod
    def of(
        cls, sequences: Sequences, rows: list[list[int]], multiple: int, max_width: int | None
    ) -> "Layout":
        """Puts these sequences in each row. Padding to a `multiple` stops at `max_width`."""
        own = sequences.lengths
        lengths = [[own[at] for at in row] for row in rows]
        needed = max(map(sum, lengths))
        width = needed + -needed % multiple
        width = max(needed, min(width, max_width or width))
        starts: dict[int, int] = {}
        for number, (row, sizes) in enumerate(zip(rows, lengths, strict=True)):
            starts.update(zip(row, accumulate(sizes, initial=number * width), strict=False))
            if sum(sizes) < width:
                sizes.append(width - sum(sizes))
        places = torch.cat([torch.arange(it) + starts[at] for at, it in enumerate(own)])
        return cls(sequences, lengths, places.to(sequences.ids[0].device))

    def spread(self, values: Tensor, padding: int = 0) -> Tensor:
        """The rows that hold one of `values` for each token."""
        rows = values.new_full((len(self.lengths), sum(self.lengths[0])), padding)
        return rows.put_(self.places, values)

    @property
    def is_real(self) -> Tensor:
        return self.spread(torch.ones_like(self.places, dtype=torch.bool))

    @property
    def positions(self) -> Tensor:
        """With the position 0, each padding token is a sequence of its own."""
        positions = torch.cat([torch.arange(it) for it in self.sequences.lengths])
        return self.spread(positions.to(self.places.device))

    def boundaries(self) -> Batch:
        """The keys that keep the sequences of a single row apart. Padding is one more."""
        [lengths], device = self.lengths, self.places.device
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        numbers = torch.repeat_interleave(offsets.diff(), output_size=sum(lengths))
        return {
            "position_ids": (torch.arange(sum(lengths), device=device) - offsets[numbers])[None],
            "seq_idx": numbers[None],
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": max(lengths),
            "max_length_k": max(lengths),
        }
