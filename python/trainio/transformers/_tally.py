"""Means over micro batches and ranks that do not depend on how the samples were divided."""

from collections import defaultdict
from typing import TypeAlias

import torch
from accelerate.utils import gather_object

Number: TypeAlias = torch.Tensor | float


class Tally:
    """Named sums and their counts. They stay on the device until they are logged."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Number, Number]] = {}

    def add(self, name: str, total: Number, count: Number) -> None:
        """Adds `total`, which is a sum over `count` tokens, pairs or samples of this rank."""
        if isinstance(total, torch.Tensor):
            total = total.detach().float()
        before = self._sums.get(name, (0.0, 0))
        self._sums[name] = before[0] + total, before[1] + count

    def take_means(self) -> dict[str, float]:
        """Gives the means over all ranks, which must all call it, and starts afresh."""
        own = [(name, float(total), float(count)) for name, (total, count) in self._sums.items()]
        self._sums.clear()
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for name, total, count in gather_object(own):
            totals[name] += total
            counts[name] += count
        return {name: totals[name] / count for name, count in counts.items() if count}
