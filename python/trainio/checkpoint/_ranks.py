"""Coordinates the ranks of a run: sharing failures, and choosing who writes what."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as distributed

from trainio.errors import DataError, TrainioError

T = TypeVar("T")


class Ranks:
    """A process group, or this process alone. Its methods are for the training thread only."""

    def __init__(self, group: Any, *, alone: bool) -> None:
        is_grouped = not alone and distributed.is_available() and distributed.is_initialized()
        self._group = group
        self.rank: int = distributed.get_rank(group) if is_grouped else 0
        self.size: int = distributed.get_world_size(group) if is_grouped else 1

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank fails, all raise, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            kind = type(error) if isinstance(error, TrainioError) else TrainioError
            failure = kind(f"rank {self.rank}: {error}")
            distributed.all_gather_object(outcomes, (None, failure), self._group)
            raise
        distributed.all_gather_object(outcomes, (result, None), self._group)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def from_first(self, work: Callable[[], T]) -> T:
        """The result of rank 0, which alone does the work."""
        results: list[Any] = self.gather(work if self.rank == 0 else lambda: None)
        first: T = results[0]
        return first


@dataclass(frozen=True)
class Piece:
    """What one rank holds under one key.

    Attributes:
        place: Its offsets and sizes in a sharded tensor, or `None` if the rank holds all of it.
        digest: A hash of its type, shape and content. `None` if no other rank can hold it.
        num_bytes: Its size.
        tied_to: The first key with the same elements.
        may_be_absent: Whether it is in a module or an optimizer, and so may be one stage's alone.
    """

    place: tuple[int, ...] | None
    digest: str | None
    num_bytes: int
    tied_to: str
    may_be_absent: bool


def assign_writers(
    pieces: list[dict[str, Piece]], may_differ: set[str]
) -> tuple[list[set[str]], set[str]]:
    """The keys that each rank writes, and those of `may_differ` on which the ranks do differ."""
    firsts: dict[str, Piece] = {}
    for held in pieces:
        firsts |= {key: piece for key, piece in held.items() if key not in firsts}
    writers: list[set[str]] = [set() for _ in pieces]
    loads, differing = [0] * len(pieces), set()
    # The largest go first, so that the small ones can even out the loads.
    for key in sorted(firsts, key=lambda key: -firsts[key].num_bytes):
        holders: dict[object, list[int]] = {}
        for rank, held in enumerate(pieces):
            if key in held:
                holders.setdefault(held[key].place, []).append(rank)
            elif not firsts[key].may_be_absent:
                raise DataError(
                    f"the ranks do not save the same names: rank {rank} has no `{key}`",
                    hint="only modules and optimizers may differ between pipeline stages; other "
                    "state that differs by design goes in `per_rank`",
                )
        for ranks in holders.values():
            piece = pieces[ranks[0]][key]
            other = next((rank for rank in ranks if pieces[rank][key].digest != piece.digest), None)
            if other is not None and (key not in may_differ or piece.place is not None):
                raise DataError(
                    f"`{key}` differs between ranks {ranks[0]} and {other}, so one copy cannot "
                    "stand for both",
                    hint="tensor-parallel shards must be DTensors; pipeline stages must give their "
                    "layers different names; state that differs by design goes in `per_rank`; "
                    "otherwise the ranks have drifted apart",
                )
            if other is not None:
                differing.add(key)
                ranks = ranks[:1]
            tied = [rank for rank in ranks if piece.tied_to in writers[rank]]
            writer = tied[0] if tied else min(ranks, key=loads.__getitem__)
            loads[writer] += 0 if tied else piece.num_bytes
            writers[writer].add(key)
    return writers, differing
