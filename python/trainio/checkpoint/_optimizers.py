"""An optimizer's state, saved and restored by the names of its parameters.

Torch numbers parameters by position, so a reordered optimizer would take other parameters' moments.
A step stores the state under names instead, as torch's `get_optimizer_state_dict` does, and keeps a
`Description` beside it. A parameter that has no name keeps its position as its key.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import nn
from torch.optim import Optimizer

from trainio.checkpoint import _groups, _memory, _state
from trainio.checkpoint._files import Checkpoint
from trainio.checkpoint._load import some_names
from trainio.checkpoint._parts import ParameterNames
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError, UnsupportedError

Key = str | int

# Some optimizers keep factors or flat blocks, so only these must be shaped as their parameter.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


class Description(TypedDict):
    """What a step records about an optimizer. The lists follow the order of its parameters."""

    classes: list[str]
    names: list[list[str]]
    shapes: list[list[int] | None]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _keys_of(state: Mapping[str, Any]) -> list[Key]:
    return [key for group in state["param_groups"] for key in group["params"]]


def _shape(parameter: torch.Tensor) -> list[int] | None:
    return None if nn.parameter.is_lazy(parameter) else list(parameter.shape)


def _full_names(names: list[tuple[str, str]]) -> list[str]:
    return [f"{part}.{name}" if name else part for part, name in names]


def _classes(optimizer: Any) -> list[str]:
    """The class and its bases, looking through wrappers such as Accelerate's."""
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner
    bases = (it for it in type(optimizer).__mro__ if issubclass(it, Optimizer))
    return [it.__name__ for it in bases if it is not Optimizer] or ["Optimizer"]


def _labels(groups: list[dict[str, Any]]) -> list[str | None]:
    """Each parameter's entry in torch's `param_names`, where it has one that is unique."""
    labels = [it for g in groups for it in g.get("param_names") or [None] * len(g["params"])]
    if len(labels) != sum(len(group["params"]) for group in groups):
        return [None for group in groups for _ in group["params"]]
    counts = Counter(labels)
    return [it if counts[it] == 1 else None for it in labels]


def _is_state(saved: Any) -> bool:
    return isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()


def holds_state(state: Any) -> bool:
    """Whether this contains an optimizer's state dict, as the state of a wrapper does."""
    return _is_state(state) or (isinstance(state, dict) and any(map(holds_state, state.values())))


def names_in_order(optimizer: Optimizer, names: ParameterNames) -> list[list[str]]:
    return [_full_names(names.of(it)) for it in parameters_of(optimizer)]


def check_same_order(name: str, saved: list[list[str]], live: list[list[str]]) -> None:
    """Checks the parameter order for a wrapper that loads its optimizer itself, by position."""
    # Names from another part of the state, as when the model is left out, cannot be compared.
    parts = {it.partition(".")[0] for held in saved for it in held}
    for theirs, ours in zip(saved, live, strict=False):
        is_comparable = any(it.partition(".")[0] in parts for it in ours)
        if theirs and is_comparable and set(theirs).isdisjoint(ours):
            raise DataError(
                f"the optimizer inside `{name}` would give the state of `{theirs[0]}` to "
                f"`{ours[0]}`",
                hint="give it its parameters in the saved order; to change the order, save the "
                "optimizer itself as an entry of the state",
            )


def has_own_form(optimizer: Optimizer, saved: Any) -> bool:
    """Whether the state has a custom format, as with a container of optimizers."""
    return not _is_state(saved) and not _is_state(optimizer.state_dict())


def named_state(
    name: str, optimizer: Optimizer, names: ParameterNames
) -> tuple[dict[str, Any], Description | None]:
    """The state keyed by parameter names. A state in a custom format is returned unchanged."""
    _check_sharding(name, optimizer)
    state, parameters = optimizer.state_dict(), parameters_of(optimizer)
    # Torch gives a tied parameter that a group lists twice its last position both times.
    last = {id(it): at for at, it in enumerate(parameters)}
    if not _is_state(state) or _keys_of(state) != [last[id(it)] for it in parameters]:
        return state, None
    found = [names.of(parameter) for parameter in parameters]
    # Names are relative to the module that holds all the parameters, if one does.
    holders = Counter(part for held in found for part in dict(held))
    root = next((it for it, count in holders.items() if count == sum(map(bool, found))), None)

    def key(position: int, held: list[tuple[str, str]], label: str | None) -> Key:
        if root is not None and held:
            return next(name for part, name in held if part == root) or root
        return _full_names(held)[0] if held else label or position

    keys = list(map(key, range(len(found)), found, _labels(optimizer.param_groups)))
    counts = Counter(str(keys[at]) for at in last.values())
    renamed = {at: it if counts[str(it)] == 1 else at for at, it in enumerate(keys)}
    groups = [g | {"params": [renamed[at] for at in g["params"]]} for g in state["param_groups"]]
    by_name = {renamed.get(at, at): values for at, values in state["state"].items()}
    description = Description(
        classes=_classes(optimizer),
        names=list(map(_full_names, found)),
        shapes=list(map(_shape, parameters)),
    )
    return state | {"state": by_name, "param_groups": groups}, description


def with_joined_view(states: list[dict[str, Any]]) -> Any:
    """A list of optimizers' states, also in the joined form that torch gives for several.

    Both forms point at the same tensors, which are written once.
    """
    if not all(map(_is_state, states)):
        return states
    keys = [key for state in states for key in {*_keys_of(state), *state["state"]}]
    if len(set(keys)) < len(keys) or not all(isinstance(key, str) for key in keys):
        return states
    return dict(enumerate(states)) | {
        "state": {key: values for it in states for key, values in it["state"].items()},
        "param_groups": [group for it in states for group in it["param_groups"]],
    }


def without_joined_view(saved: Any) -> Any:
    """The reverse of `with_joined_view`."""
    if _is_state(saved) and 0 in saved:
        return [state for key, state in saved.items() if isinstance(key, int)]
    return saved


def _check_sharding(name: str, optimizer: Optimizer) -> None:
    """Checks that state is sharded like its parameter, which a restore assumes."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, torch.Tensor) or not isinstance(state, Mapping):
            continue
        layout = parameter.shape, getattr(parameter, "placements", None)
        for key, value in state.items():
            if _memory.is_dtensor(value) and (value.shape, value.placements) != layout:
                raise UnsupportedError(f"`{key}` of `{name}` is not sharded as its parameter is")


class Matcher:
    """Matches each live parameter of an optimizer to a saved one.

    Args:
        checkpoint: The step.
        descriptions: The step's optimizers by name. A step of format version 1 has none.
        names: The names of the live parameters.
        elsewhere: The full names of the parameters that only other ranks hold.
        strict: Refuse a parameter whose saved state does not fit. Otherwise it starts afresh.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        descriptions: Mapping[str, Description],
        names: ParameterNames,
        elsewhere: set[str],
        *,
        strict: bool,
    ) -> None:
        self._checkpoint, self._descriptions = checkpoint, descriptions
        self._names, self._elsewhere, self._strict = names, elsewhere, strict

    def plan(self, name: str, optimizer: Optimizer, saved: Any) -> "Plan":
        description = self._descriptions.get(name)
        if description is None or not _is_state(saved):
            return self._plan_undescribed(name, optimizer, saved)
        theirs, ours = description["classes"], _classes(optimizer)
        if theirs[0] not in ours and ours[0] not in theirs:
            raise DataError(
                f"`{name}` was saved from `{theirs[0]}`, and is now `{ours[0]}`",
                hint="leave it out of this restore to start the new optimizer afresh",
            )
        names = names_in_order(optimizer, self._names)
        sources = self._by_name(name, optimizer, saved, names)
        if "LBFGS" in ours and sources != list(range(len(description["names"]))):
            raise DataError(
                f"`{name}` keeps one history for all its parameters, so they must be the same "
                "ones in the same order"
            )
        keys = _keys_of(saved)
        plan = Plan(name, optimizer, saved, sources)
        taken = {keys[it] for it in sources if it is not None}
        described = zip(keys, description["names"], strict=True)
        taken |= {key for key, held in described if not self._elsewhere.isdisjoint(held)}
        dropped = [str(it) for it in keys if it not in taken and it in saved["state"]]
        added = [held[0] for held, source in zip(names, sources, strict=True) if source is None]
        if added:
            plan.notes.append(f"`{name}` has no saved state for {some_names(added)}")
        if dropped:
            plan.notes.append(f"`{name}` no longer trains {some_names(dropped)}")
        self._check_fit(plan, names)
        return plan

    def _plan_undescribed(self, name: str, optimizer: Optimizer, saved: Any) -> "Plan":
        """Plans from a plain dict, which is keyed by name if `get_optimizer_state_dict` made it."""
        keys = _keys_of(saved) if _is_state(saved) else []
        if not keys or not all(isinstance(it, str) for it in keys):
            return plan_by_position(name, optimizer, saved)
        found = [self._names.of(it) for it in parameters_of(optimizer)]
        if not all(found):
            return plan_by_position(name, optimizer, saved)
        positions = {key: at for at, key in enumerate(keys)}
        sources = [next((positions[n] for _, n in it if n in positions), None) for it in found]
        if len(sources) != len(keys) or set(sources) != set(positions.values()):
            raise DataError(
                f"`{name}` was saved as a plain dict, for other parameters than it has now: "
                f"{some_names(list(map(str, keys)))}",
                hint="restore it with those parameters, and save the optimizer itself",
            )
        return Plan(name, optimizer, saved, sources)

    def _by_name(
        self, name: str, optimizer: Optimizer, saved: Any, names: list[list[str]]
    ) -> list[int | None]:
        """The saved position of each parameter. Fills in `names` where the state gives none."""
        saved_names, keys = self._descriptions[name]["names"], _keys_of(saved)
        by_name = {it: at for at, held in enumerate(saved_names) for it in held}
        by_key = {it: at for at, it in enumerate(keys) if isinstance(it, str)}
        by_label = by_key | {it: at for at, it in enumerate(_labels(saved["param_groups"])) if it}
        nameless = [at for at, key in enumerate(keys) if isinstance(key, int)]
        parameters, labels = parameters_of(optimizer), _labels(optimizer.param_groups)
        sources: list[int | None] = []
        unknown: list[int] = []
        for at, (parameter, label) in enumerate(zip(parameters, labels, strict=True)):
            source = next((by_name[it] for it in names[at] if it in by_name), None)
            if source is None and label in by_label:
                source = by_label[label]
                source = None if names[at] and saved_names[source] else source
            if source is None and not names[at] and not nameless and not label:
                # Fresh values may equal those of a frozen weight, so only a trained one counts.
                names[at] = [it for it in self._recognise(parameter, saved_names) if it in by_name]
                source = by_name[names[at][0]] if names[at] else None
            if source is None and not self._is_known(names[at], label, saved_names, keys):
                unknown.append(at)
            names[at] = names[at] or [label or f"parameter {at}"]
            sources.append(source)
        if len(unknown) != len(nameless):
            raise _cannot_match(name, len(unknown), len(nameless))
        theirs = _group_sizes(saved["param_groups"], nameless)
        if theirs != (ours := _group_sizes(optimizer.param_groups, unknown)):
            raise DataError(
                f"`{name}` was saved with groups of {theirs} parameters that have no name, and now "
                f"has {ours}, so they cannot be matched by position",
                hint="restore it with the groups that it had, and save it with its model",
            )
        for at, source in zip(unknown, nameless, strict=True):
            sources[at] = source
        distinct = dict(zip(map(id, parameters), sources, strict=True))
        found = Counter(it for it in distinct.values() if it is not None)
        if not found and keys:
            raise DataError(
                f"`{name}` trains {some_names([it[0] for it in names])}, and none of those is "
                f"among its saved parameters: {some_names(list(map(str, keys)))}",
                hint="leave it out of this restore to start the optimizer afresh",
            )
        for source in (it for it, count in found.items() if count > 1 and self._strict):
            tied = some_names(saved_names[source])
            raise DataError(
                f"several parameters of `{name}` were saved as one: {tied}",
                hint="tie them before you make the optimizer",
            )
        return sources

    def _is_known(
        self, names: list[str], label: str | None, saved_names: list[list[str]], keys: list[Key]
    ) -> bool:
        """Whether the step would have used this parameter's name, had the optimizer trained it."""
        if any(it in self._checkpoint for it in names):
            return True
        all_have_keys = all(isinstance(it, str) for it in keys)
        return all_have_keys and bool(label or (names and all(saved_names)))

    def _recognise(self, parameter: torch.Tensor, saved_names: list[list[str]]) -> list[str]:
        """The names of the one saved tensor that a parameter can be, by its shape and its values.

        This serves an optimizer that is restored without its model.
        """
        parts = tuple({it.partition(".")[0] + "." for held in saved_names for it in held})
        alike: dict[int, list[str]] = {}
        for name, tensor in self._checkpoint.items():
            if f"{name}.".startswith(parts) and list(tensor.shape) == _shape(parameter):
                alike.setdefault(tensor._native.identity, []).append(name)
        found = list(alike.values())
        if len(found) > 1 and not parameter.is_meta and not _memory.is_dtensor(parameter):
            live = _memory.wrap(parameter)._native
            found = [names for names in found if self._checkpoint[names[0]]._native.equals(live)]
        return found[0] if len(found) == 1 else []

    def _check_fit(self, plan: "Plan", names: list[list[str]]) -> None:
        """Refuses state of another shape, and state that another optimizer holds."""
        shapes = self._descriptions[plan.name]["shapes"]
        trainers = {
            it: other
            for other, description in self._descriptions.items()
            for held in description["names"]
            for it in held
        }
        for at, parameter in enumerate(parameters_of(plan.optimizer)):
            source, shape = plan.sources[at], _shape(parameter)
            if source is None and (other := next(filter(None, map(trainers.get, names[at])), None)):
                fault = f"was trained by `{other}`"
            elif source is not None and shape and shapes[source] not in (None, shape):
                fault = f"has the shape {shape}, and its state was saved for {shapes[source]}"
            else:
                continue
            message = f"`{names[at][0]}` of `{plan.name}` {fault}"
            if self._strict:
                raise DataError(message, hint="pass `strict=False` to start it with no state")
            plan.notes.append(f"{message}, so it starts with no state")
            plan.afresh.add(at)


def _group_sizes(groups: list[dict[str, Any]], positions: list[int]) -> list[int]:
    """How many of `positions` are in each group that has any."""
    owners = [at for at, group in enumerate(groups) for _ in group["params"]]
    return list(Counter(owners[it] for it in positions).values())


def _cannot_match(name: str, num_live: int, num_saved: int) -> DataError:
    if num_saved:
        return DataError(
            f"`{name}` was saved with {num_saved} parameters that have no name, and now has "
            f"{num_live}, so they cannot be matched by position",
            hint="restore it with the parameters that it had, and save it with its model",
        )
    return DataError(
        f"`{name}` is saved by its parameters' names, and {num_live} of its parameters are in no "
        "module of this state",
        hint="put the model in the state too, under the name that it was saved with",
    )


def plan_by_position(name: str, optimizer: Optimizer, saved: Any) -> "Plan":
    """Matches by position, for state saved without a description. The groups must be the same."""
    if not _is_state(saved):
        raise DataError(f"what is saved as `{name}` is not the state of an optimizer")
    theirs, ours = (
        [len(group["params"]) for group in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise DataError(f"`{name}` is saved with groups of {theirs} parameters, and has {ours}")
    sources: list[int | None] = list(range(sum(ours)))
    labels, saved_labels = _labels(optimizer.param_groups), _labels(saved["param_groups"])
    if None not in labels and set(labels) == set(saved_labels):
        positions = {label: at for at, label in enumerate(saved_labels)}
        sources = [positions[label] for label in labels]
    keys = _keys_of(saved)
    for at, (source, parameter) in enumerate(zip(sources, parameters_of(optimizer), strict=True)):
        state = saved["state"].get(keys[source or 0], {})
        for key in _MOMENTS:
            shape = getattr(state.get(key), "shape", parameter.shape)
            if tuple(shape) != tuple(parameter.shape):
                raise DataError(
                    f"parameter {at} of `{name}` has the shape {list(parameter.shape)}, and its "
                    f"saved `{key}` has {list(shape)}"
                )
    return Plan(name, optimizer, saved, sources)


class Plan:
    """A plan for restoring one optimizer. Creating it changes nothing.

    Attributes:
        sources: For each live parameter, its position among the saved ones.
        afresh: The positions of the live parameters that take no state from their source.
        groups: The settings of each live group.
        notes: What to log.
    """

    def __init__(
        self, name: str, optimizer: Optimizer, saved: Any, sources: list[int | None]
    ) -> None:
        self.name, self.optimizer, self._saved, self.sources = name, optimizer, saved, sources
        self.afresh: set[int] = set()
        saved_groups = _state.materialize(saved["param_groups"])
        self.groups = _groups.Regrouping(name, saved_groups, optimizer.param_groups, sources)
        self.notes = list(self.groups.notes)

    def apply(self) -> None:
        keys, saved = _keys_of(self._saved), self._saved["state"]
        own = set(keys)
        # Some optimizers keep counters beside the parameters' entries.
        state = _state.materialize({key: it for key, it in saved.items() if key not in own})
        parameters = parameters_of(self.optimizer)
        for at, (source, parameter) in enumerate(zip(self.sources, parameters, strict=True)):
            if source is not None and at not in self.afresh and keys[source] in saved:
                state[at] = _read_for(parameter, saved[keys[source]])
        rest = _state.materialize(self._saved | {"param_groups": [], "state": {}})
        self.optimizer.load_state_dict(
            rest | {"state": state, "param_groups": self.groups.settings}
        )


def _read_for(parameter: torch.Tensor, state: Any, key: object = None) -> Any:
    """Reads one parameter's state. Tensors of its shape get its device and sharding."""
    if isinstance(state, dict) and key is None and not _state.is_tag(state):
        return {key: _read_for(parameter, value, key) for key, value in state.items()}
    if isinstance(state, Tensor) and state.shape == parameter.shape and key != "step":
        return _memory.read_like(parameter, state)
    return _state.materialize(state)
