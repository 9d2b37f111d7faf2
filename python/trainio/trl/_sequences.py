"""The sequences of a packed batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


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
