"""Restores an optimizer's group settings and a scheduler's lists after a regrouping.

Groups are matched by the parameters that they share. A group that continues one saved group takes
all its settings, as in torch. Where groups were split or joined, a setting is restored only if it
is the same in all of them, before and after. Otherwise the new group keeps its own value.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from trainio.checkpoint import _state
from trainio.errors import DataError

Group = dict[str, Any]

_MEMBERS = ("params", "param_names")
# Schedulers write these, so they are restored together or not at all.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum")
# With these, torch's optimizers keep one more tensor for each parameter.
_NEED_STATE = ("amsgrad", "centered")
# The attributes in which torch's schedulers keep one item for each group.
_PER_GROUP = {
    "_last_lr",
    "base_lrs",
    "base_momentums",
    "lr_lambdas",
    "max_lrs",
    "max_momentums",
    "min_lrs",
}
_NOT_PER_GROUP = {"_milestones", "_schedule_phases"}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        a, b = (it.tolist() if isinstance(it, torch.Tensor) else it for it in (a, b))
    return bool(a == b)


def _agree(groups: Sequence[Group], key: str) -> bool:
    return all(_same(group.get(key), groups[0].get(key)) for group in groups)


def _base_rate(group: Group) -> Any:
    return group.get("initial_lr", group.get("lr"))


class Regrouping:
    """How the live groups of an optimizer continue the saved ones.

    Args:
        name: The optimizer's name in the state.
        saved: The saved groups.
        live: The live groups.
        sources: For each live parameter, its position among the saved ones.

    Attributes:
        settings: The groups to give to `load_state_dict`.
        schedules: For each live group, the saved group whose learning rate it continues.
        notes: What to log.
    """

    def __init__(
        self, name: str, saved: list[Group], live: list[Group], sources: Sequence[int | None]
    ) -> None:
        self._name, self._saved, self._live = name, saved, live
        self.settings: list[Group] = []
        self.schedules: list[int | None] = []
        self.notes: list[str] = []
        owners = [at for at, group in enumerate(saved) for _ in group["params"]]
        starts = itertools.accumulate((len(group["params"]) for group in live), initial=0)
        members = [range(*ends) for ends in itertools.pairwise(starts)]
        self._origins = [
            {owners[it] for it in map(sources.__getitem__, held) if it is not None}
            for held in members
        ]
        # Empty groups have no parameters to be matched by, so they are matched in order.
        empty = ([at for at, it in enumerate(side) if not it["params"]] for side in (live, saved))
        for ours, theirs in zip(*empty, strict=False):
            self._origins[ours] = {theirs}
        for at, held in enumerate(members):
            names = {key: it for key, it in live[at].items() if key == "param_names"}
            self.settings.append(self._settle(at) | {"params": list(held)} | names)

    def _related(self, at: int) -> tuple[list[int], list[int]]:
        """The saved and the live groups that are linked to a live one through their parameters."""
        theirs, ours = set(self._origins[at]), {at}
        while more := {n for n, it in enumerate(self._origins) if it & theirs} - ours:
            ours |= more
            theirs = theirs.union(*(self._origins[n] for n in more))
        return sorted(theirs), sorted(ours)

    def _settle(self, at: int) -> Group:
        theirs, ours = self._related(at)
        if len(theirs) == len(ours) == 1:
            self.schedules.append(theirs[0])
            return {key: it for key, it in self._saved[theirs[0]].items() if key not in _MEMBERS}
        saved, live = [self._saved[n] for n in theirs], [self._live[n] for n in ours]
        settings = {key: it for key, it in self._live[at].items() if key not in _MEMBERS}
        kept = []
        for key in dict.fromkeys(key for group in saved for key in group):
            if key in _MEMBERS or key in _SCHEDULED:
                continue
            if _agree(saved, key) and _agree(live, key):
                settings[key] = saved[0][key]
            elif key in settings:
                kept.append(key)
            elif _agree(origins := [self._saved[n] for n in self._origins[at]], key):
                settings[key] = origins[0].get(key)
            else:
                raise DataError(
                    f"group {at} of `{self._name}` joins groups that were saved with different "
                    f"values of `{key}`",
                    hint=f"keep those groups apart, or give the new group its own `{key}`",
                )
        for key in filter(settings.get, _NEED_STATE):
            if not all(self._saved[n].get(key) for n in self._origins[at]):
                raise DataError(
                    f"group {at} of `{self._name}` has `{key}`, and holds parameters that were "
                    "saved without it, so their state is incomplete",
                    hint="leave those parameters in a group without it",
                )
        schedule = self._find_schedule(at, theirs, live)
        self.schedules.append(schedule)
        if schedule is not None:
            source = self._saved[schedule]
            settings |= {key: _own_copy(source[key]) for key in _SCHEDULED if key in source}
        elif "lr" in settings:
            kept.insert(0, "lr")
        if kept and saved:
            self.notes.append(
                f"group {at} of `{self._name}` was regrouped, and keeps its own {', '.join(kept)}"
            )
        return settings

    def _find_schedule(self, at: int, theirs: list[int], live: list[Group]) -> int | None:
        """The saved group whose learning rate a split, joined or new group continues."""
        saved, rate = self._saved, _base_rate(self._live[at])
        is_one_rate = all(_same(_base_rate(group), rate) for group in live)
        if (
            theirs
            and is_one_rate
            and all(_agree([saved[n] for n in theirs], k) for k in _SCHEDULED)
        ):
            return min(self._origins[at])
        # Rates lowered by hand or on a plateau have no `initial_lr`, but keep their ratios.
        old = sorted({float(_base_rate(saved[n]) or 0) for n in theirs})
        new = sorted({float(_base_rate(group) or 0) for group in live})
        if (
            len(old) == len(new) > 1
            and all(math.isclose(a * new[-1], b * old[-1]) for a, b in zip(old, new, strict=True))
            and not any("initial_lr" in saved[n] for n in theirs)
        ):
            lowered = old[new.index(float(rate or 0))]
            return next(n for n in theirs if float(_base_rate(saved[n]) or 0) == lowered)
        for candidates in (sorted(self._origins[at]), theirs, range(len(saved))):
            found = [n for n in candidates if _same(_base_rate(saved[n]), rate)]
            if found and _agree([saved[n] for n in found], "lr"):
                return found[0]
        return None

    def scheduler_state(self, name: str, scheduler: Any, saved: Any) -> Any:
        """A scheduler's saved state, with its lists in the order of the live groups."""
        if self.schedules == list(range(len(self._saved))):
            return saved
        if None in self.schedules:
            at = self.schedules.index(None)
            raise DataError(
                f"`{name}` has no schedule for group {at} of `{self._name}`: no saved group began "
                f"with its learning rate of {_base_rate(self._live[at])}",
                hint="restore with the saved groups and add this one afterwards, or leave the "
                "scheduler out of this restore",
            )
        return self._reordered(name, scheduler.state_dict(), saved)

    def refuse_hidden_scheduler(self, name: str, saved: Any) -> None:
        """Refuses changed groups for an object that hides its optimizer, as a container does."""
        if self.schedules != list(range(len(self._saved))) and _holds_schedule(saved):
            raise DataError(
                f"the groups of `{self._name}` have changed, and `{name}` holds a scheduler whose "
                "groups cannot be matched",
                hint="give the groups as they were saved, or put the scheduler itself in the state",
            )

    def _reordered(self, name: str, live: Any, saved: Any) -> Any:
        if not isinstance(live, dict) or not isinstance(saved, dict):
            return saved
        changed: dict[Any, Any] = {}
        for key, theirs in saved.items():
            ours, place = live.get(key), f"{name}.{key}"
            if key == "_schedulers" and isinstance(ours, list) and len(ours) == len(theirs):
                changed[key] = [
                    self._reordered(place, *it) for it in zip(ours, theirs, strict=True)
                ]
            elif isinstance(theirs, dict):
                changed[key] = self._reordered(place, ours, theirs)
            elif isinstance(theirs, list | tuple) and len(theirs) == len(self._saved):
                moved = type(theirs)(theirs[at] for at in self.schedules if at is not None)
                if key in _PER_GROUP or (
                    key not in _NOT_PER_GROUP and self._is_per_group(place, ours, theirs, moved)
                ):
                    changed[key] = moved
        return saved | changed

    def _is_per_group(self, name: str, ours: Any, theirs: Any, moved: Any) -> bool:
        """Whether a custom scheduler's list has one item per group, judged by the live list."""
        if not isinstance(ours, list | tuple) or len(ours) != len(self._live):
            return False
        theirs, moved = _state.materialize(theirs), _state.materialize(moved)
        if len(ours) != len(theirs) or _same(moved, theirs) or _same(moved, ours):
            return True
        if _same(theirs, ours):
            return False
        raise DataError(
            f"the groups of `{self._name}` are in another order, and `{name}` may or may not have "
            "an item for each",
            hint="give the groups in the saved order, or leave the scheduler out of this restore",
        )


def _holds_schedule(saved: Any) -> bool:
    if isinstance(saved, dict):
        return not _PER_GROUP.isdisjoint(saved) or any(map(_holds_schedule, saved.values()))
    return isinstance(saved, list | tuple) and any(map(_holds_schedule, saved))


def _own_copy(value: Any) -> Any:
    """Clones a tensor: schedulers update learning rates in place, so groups must not share one."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def check_num_groups(name: str, saved: Any, num_groups: int) -> None:
    """Checks the group count for a scheduler that was saved without its optimizer."""
    for key in _PER_GROUP & saved.keys() if isinstance(saved, dict) else ():
        if isinstance(saved[key], list) and len(saved[key]) != num_groups:
            raise DataError(
                f"`{name}` was saved for {len(saved[key])} parameter groups, and its optimizer "
                f"has {num_groups}",
                hint="leave it out of this restore",
            )
