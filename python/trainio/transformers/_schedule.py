"""Keeps the learning rate on its curve when a resume changes the number of steps in an epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Schedule:
    """The schedule is counted in steps of the `batch_size` that the run began with.

    Attributes:
        length: Its steps.
        start: The trainer's step at the resume, and the schedule's there.
        pace: The schedule's steps for each of the trainer's.
    """

    batch_size: int
    length: int
    start: tuple[int, float] = (0, 0)
    pace: float = 1

    @property
    def is_plain(self) -> bool:
        """Whether its steps are the trainer's."""
        return self.start[0] == self.start[1] and self.pace == 1

    def at(self, step: int) -> float:
        """The schedule's step at the trainer's `step`."""
        return self.start[1] + max(step - self.start[0], 0) * self.pace

    def paced(self, curve: Callable[[Any], float]) -> Callable[[int], float]:
        """`curve` as a function of the trainer's steps."""
        return lambda step: curve(self.at(step))
