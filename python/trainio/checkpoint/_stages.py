"""Ranks that hold different parts of a model, as the stages of a pipeline do.

A step looks as if one rank had held them all. So the stages' optimizers are stored as one, and at a
restore each rank passes over what belongs to another.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainio.checkpoint import _parts
from trainio.checkpoint._load import clean_names
from trainio.checkpoint._optimizers import Description, Key
from trainio.errors import DataError

_APART = "give each stage's optimizer a name of its own, or list it in `per_rank`"


@dataclass(frozen=True)
class Members:
    """The parameters of an optimizer.

    Attributes:
        groups: For each group, its `params` and, if it has them, its `param_names`.
        description: Their full names and shapes, in the same order.
    """

    groups: list[dict[str, list[Key]]]
    description: Description

    @staticmethod
    def of(state: Mapping[str, Any], description: Description) -> "Members":
        keys = "params", "param_names"
        groups = [{key: it[key] for key in keys if key in it} for it in state["param_groups"]]
        return Members(groups, description)


def join(name: str, stages: list[Members]) -> Members:
    """The members of one optimizer whose groups hold the parameters of every stage's groups."""
    if all(stage.groups == stages[0].groups for stage in stages):
        return stages[0]
    if len(sizes := {len(stage.groups) for stage in stages}) > 1:
        raise DataError(
            f"`{name}` has {min(sizes)} groups on one rank and {max(sizes)} on another", hint=_APART
        )
    # For each key: its group, its label, its full names and its shape.
    members: dict[Key, tuple[int, Key | None, list[str], list[int] | None]] = {}
    for stage in stages:
        described = zip(stage.description["names"], stage.description["shapes"], strict=True)
        for at, group in enumerate(stage.groups):
            labels = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            for key, (names, shape) in zip(group["params"], described, strict=False):
                if not names:
                    raise DataError(
                        f"`{name}` differs between ranks, and trains a parameter that has no name",
                        hint="save it together with its model",
                    )
                first = members.setdefault(key, (at, labels.get(key), names, shape))
                if first[0] != at or set(first[2]).isdisjoint(names):
                    raise DataError(f"the ranks disagree on `{key}` of `{name}`", hint=_APART)
    groups: list[dict[str, list[Key]]] = [{"params": []} for _ in stages[0].groups]
    whole = Description(classes=stages[0].description["classes"], names=[], shapes=[])
    has_labels = any("param_names" in group for stage in stages for group in stage.groups)
    for key, (at, label, names, shape) in sorted(members.items(), key=lambda it: it[1][0]):
        groups[at]["params"].append(key)
        if has_labels:
            groups[at].setdefault("param_names", []).append(label or key)
        whole["names"].append(names)
        whole["shapes"].append(shape)
    return Members(groups, whole)


def names_held(state: Mapping[str, Any]) -> set[str]:
    """The dotted names of a state's entries, and of everything in its modules."""
    names = _parts.names_in(state)
    for name, part in _parts.walk(state):
        if isinstance(part, nn.Module):
            keys = clean_names(part, part.state_dict(keep_vars=True)).values()
            names.update(f"{name}.{key}" for key in keys)
    return names
