"""The sequences of a packed batch, laid out for a model as one row or as padded rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Sequences:
    """The tokens of each sequence, and for each token whether it is scored."""

    ids: list[Tensor]
    masks: list[Tensor]

    @classmethod
    def of(cls, batch: Mapping[str, Any], device: torch.device) -> Self:
        """The sequences of the samples in `batch`. A pair's are adjacent, the chosen one first."""
        keys = ["sample_seq"] if "sample_seq" in batch else ["chosen_seq", "rejected_seq"]
        samples = zip(*(batch[key].tolist() for key in keys), strict=True)
        numbers = [number for sample in samples for number in sample]
        lengths = torch.as_tensor(batch["cu_seq_lens_q"]).diff().tolist()
        ids, masks = (
            torch.split(torch.as_tensor(batch[key], device=device)[0], lengths)
            for key in ("input_ids", "completion_mask")
        )
        return cls([ids[it] for it in numbers], [masks[it] for it in numbers])

    @classmethod
    def filler(cls, device: torch.device) -> Self:
        """What a rank without samples runs, since the other ranks wait for its pass."""
        return cls([torch.tensor([0, 0], device=device)], [torch.tensor([0, 1], device=device)])

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> list[int]:
        return [len(it) for it in self.ids]

    def padded(self, pad_id: int, multiple: int) -> dict[str, Tensor]:
        """One row for each sequence, padded on the right as TRL's collators do."""
        extra = -max(self.lengths) % multiple

        def rows(values: list[Tensor], filler: int = 0) -> Tensor:
            return pad(pad_sequence(values, True, filler), (0, extra), value=filler)

        return {
            "input_ids": rows(self.ids, pad_id),
            "attention_mask": rows([torch.ones_like(it) for it in self.ids]),
            "completion_mask": rows(self.masks),
        }

    def joined(self, pad_id: int, multiple: int) -> dict[str, Any]:
        """All sequences in one row, with the keys that keep them apart. Padding is one more."""
        extra = -sum(self.lengths) % multiple
        lengths = self.lengths + [extra] * (extra > 0)
        device = self.ids[0].device
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        numbers = torch.repeat_interleave(offsets.diff(), output_size=sum(lengths))
        return {
            "input_ids": pad(torch.cat(self.ids), (0, extra), value=pad_id)[None],
            "completion_mask": pad(torch.cat(self.masks), (0, extra))[None],
            "position_ids": (torch.arange(sum(lengths), device=device) - offsets[numbers])[None],
            "seq_idx": numbers[None],
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": max(lengths),
            "max_length_k": max(lengths),
        }
