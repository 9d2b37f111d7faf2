"""Restores one rank's state from a step."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainio._values import logger
from trainio.checkpoint import _groups, _load, _objects, _optimizers, _parts, _state, _ties
from trainio.checkpoint._capture import DESCRIPTIONS, OWN
from trainio.checkpoint._files import Checkpoint
from trainio.checkpoint._ranks import Ranks
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError, UsageError


class Restore:
    """One rank's restore, in three stages, so that a refusal comes before any model changes.

    `plan` runs every check that changes nothing. `offer` loads the objects that validate their own
    state, such as loaders, and `take_back` undoes that. `apply` does the rest, including the
    objects that hold a model or an optimizer and may read it as they load.

    Args:
        checkpoint: The step.
        saved_size: The number of ranks that saved it.
        ranks: The ranks that restore it.
        elsewhere: The names that only other ranks restore, such as other pipeline stages' layers.
    """

    def __init__(
        self, checkpoint: Checkpoint, saved_size: int, ranks: Ranks, elsewhere: set[str]
    ) -> None:
        self._elsewhere = elsewhere
        self._checkpoint, self._saved_size, self._ranks = checkpoint, saved_size, ranks
        self._tree = checkpoint.tree()
        self._first = self._tree[f"{OWN}0"]
        self._own = self._tree.get(f"{OWN}{ranks.rank}", {"state": {}, "buffers": {}})
        shared = [name for name in self._tree if not name.startswith(OWN)]
        self.saved_names = {*shared, *self._first["state"]}
        # The dotted names in the saved collections that were restored, in whole or in part.
        self.saved_members: set[str] = set()
        self._resize = f"step {checkpoint.step} was saved by {saved_size} ranks"
        self._descriptions: dict[str, Any] = {"optimizers": {}, "schedulers": {}, "wrapped": {}}
        for part in (self._first, self._own):
            for kind, described in json.loads(part.get(DESCRIPTIONS, "{}")).items():
                self._descriptions[kind] |= described
        self._models: list[_load.Plan] = []
        self._optimizers: list[tuple[str, Optimizer, Any]] = []
        self._objects: list[tuple[str, Any, Any]] = []
        self._parameters: list[tuple[str, torch.Tensor, Tensor]] = []
        self._read: dict[int, torch.Tensor] = {}
        self._actions: list[Callable[[], object]] = []
        self._last_actions: list[Callable[[], object]] = []
        self._undo: list[Callable[[], object]] = []

    def plan(
        self,
        state: Mapping[str, Any],
        known_modules: Mapping[str, nn.Module],
        *,
        strict: bool,
        keeps_rng: bool,
    ) -> None:
        """`known_modules` name the parameters of an optimizer that is restored without them."""
        for name, thing in state.items():
            self._plan_entry(state, name, thing)
        _load.review(self._models, strict=strict)
        # Steps of format version 1 have no descriptions, and may always be untied.
        _ties.check(self._filled(), may_untie=not strict or DESCRIPTIONS not in self._first)
        self._plan_optimizers({**known_modules, **dict(_parts.walk(state))}, strict=strict)
        if keeps_rng and "rng" in self._own:
            rng = _state.materialize(self._own["rng"])
            self._last_actions.append(partial(_objects.set_random_state, rng))
        elif keeps_rng and self._ranks.rank >= self._saved_size:
            rank = self._ranks.rank
            logger.warning("%s, so rank %d keeps its random state as it is", self._resize, rank)

    def _plan_entry(self, state: Mapping[str, Any], name: str, thing: Any) -> None:
        per_rank = self._first["state"]
        if name not in self.saved_names:
            saved = ", ".join(sorted(self.saved_names))
            raise DataError(f"step {self._checkpoint.step} has no `{name}`; it has {saved}")
        if name not in per_rank:
            self._plan_part((state, name), name, thing, self._tree[name])
        elif self._saved_size != self._ranks.size and not _parts.is_random(thing):
            raise DataError(
                f"`{name}` is kept per rank, and {self._resize}, not {self._ranks.size}",
                hint="leave it out of this restore",
            )
        elif name in self._own["state"]:
            self._plan_part((state, name), name, thing, self._own["state"][name])
        else:
            rank = self._ranks.rank
            logger.warning("%s, so rank %d keeps its `%s` as it is", self._resize, rank, name)

    def _plan_part(self, slot: tuple[Any, Any], name: str, thing: Any, saved: Any) -> None:
        """`slot` is the dict or list that holds `thing`, and its key there."""
        if isinstance(thing, nn.Module):
            _objects.refuse_megatron(name, thing)
            if isinstance(saved, dict):
                saved |= _own_buffers(self._own["buffers"], name)
                for key in [key for key in saved if f"{name}.{key}" in self._elsewhere]:
                    del saved[key]
            self._models.append(_load.Plan(thing, _load.as_checkpoint({name: saved}), name))
        elif isinstance(thing, Optimizer) and not _optimizers.has_own_form(thing, saved):
            self._optimizers.append((name, thing, saved))
        elif hasattr(thing, "load_state_dict") or _parts.is_generator(thing):
            _objects.refuse_megatron(name, thing)
            self._objects.append((name, thing, saved))
        elif _parts.is_collection(thing):
            for key, item, saved_item in _members(name, thing, saved, self._elsewhere):
                self._plan_part((thing, key), f"{name}.{key}", item, saved_item)
            if isinstance(thing, Mapping):
                self.saved_members |= {f"{name}.{key}" for key in saved}
        elif _objects.is_filled_in_place(thing, saved):
            self._parameters += _objects.checked_parameters(name, thing, saved)
            self._actions.append(partial(_objects.refill, thing, saved, self._read))
        elif not isinstance(slot[0], MutableMapping | MutableSequence):
            if thing is not None or saved is not None:
                what = "holds" if _objects.is_mixed_tuple(thing) else "is"
                raise UsageError(
                    f"`{name}` {what} a plain value, so it must be in a dict or a list"
                )
        elif _objects.is_mixed_tuple(thing):
            self._parameters += _objects.checked_parameters(name, thing, saved)
            self._actions.append(partial(_objects.refill_and_replace, *slot, saved, self._read))
        else:
            self._actions.append(partial(self._replace, *slot, saved))

    def _replace(self, container: Any, key: Any, saved: Any) -> None:
        container[key] = _state.materialize(saved, read=self._read)

    def _filled(self) -> Iterable[tuple[str, torch.Tensor, Tensor]]:
        for model in self._models:
            yield from model.tensors()
        yield from self._parameters

    def _plan_optimizers(self, parts: Mapping[str, Any], *, strict: bool) -> None:
        """Plans the optimizers, and puts each scheduler's lists in the order of its groups."""
        described, schedulers = self._descriptions["optimizers"], self._descriptions["schedulers"]
        wrapped = self._descriptions["wrapped"]
        names = _parts.ParameterNames(parts if self._optimizers or schedulers or wrapped else {})
        matcher = _optimizers.Matcher(
            self._checkpoint, described, names, self._elsewhere, strict=strict
        )
        plans = {id(it[1].param_groups): matcher.plan(*it) for it in self._optimizers}
        for at, (name, thing, saved) in enumerate(self._objects):
            if name in wrapped and (held := _objects.held_optimizer(thing)):
                live = _optimizers.names_in_order(held, names)
                _optimizers.check_same_order(name, wrapped[name], live)
            if (optimizer := _objects.optimizer_of(thing)) is None:
                for it in plans.values():
                    it.groups.refuse_hidden_scheduler(name, saved)
                continue
            plan, saved_with = plans.get(id(optimizer.param_groups)), schedulers.get(name)
            if plan is not None and saved_with not in (None, plan.name):
                raise DataError(
                    f"`{name}` was saved as the scheduler of `{saved_with}`, and now belongs to "
                    f"`{plan.name}`"
                )
            if plan is None and saved_with is not None:
                # The optimizer is left out, perhaps because it is a new one that would not match.
                with contextlib.suppress(DataError):
                    plan = matcher.plan(saved_with, optimizer, self._saved_part(saved_with))
            if plan is None:
                _groups.check_num_groups(name, saved, len(optimizer.param_groups))
            else:
                self._objects[at] = name, thing, plan.groups.scheduler_state(name, thing, saved)
        for note in (note for plan in plans.values() for note in plan.notes):
            logger.warning("%s", note)
        self._actions[:0] = [plan.apply for plan in plans.values()]

    def _saved_part(self, name: str) -> Any:
        return _load.as_checkpoint(self._tree | self._own["state"]).select(name).tree()

    def offer(self) -> None:
        """Loads objects without tensors first, because their old state is cheap to keep."""
        needs_memory = any(it.is_meta for _, it, _ in self._filled())
        large = []
        for _, thing, saved in self._objects:
            if _objects.may_read_models(thing):
                self._actions.append(partial(_objects.load, thing, saved))
            elif _parts.is_generator(thing) or not _state.holds_tensors(saved):
                self._undo.append(_objects.rewinder(thing))
                _objects.load(thing, saved)
            else:
                large.append(partial(_objects.load, thing, saved))
        if needs_memory:
            # They may point at the models' tensors, which get their memory in `apply`.
            self._actions[:0] = large
        else:
            for load in large:
                load()

    def take_back(self) -> None:
        for undo in reversed(self._undo):
            # The caller is about to raise the refusal, which this must not hide.
            with contextlib.suppress(Exception):
                undo()

    def apply(self) -> None:
        # Optimizer state takes its device and sharding from the parameters, so models go first.
        for model in self._models:
            model.apply("cpu")
        for action in (*self._actions, *self._last_actions):
            action()


def _members(
    name: str, collection: Any, saved: Any, elsewhere: set[str]
) -> list[tuple[Any, Any, Any]]:
    """The key, the live value and the saved one for each member of a dict or list of objects."""
    saved, members = _optimizers.without_joined_view(saved), _parts.items(collection)
    if not isinstance(saved, dict if isinstance(collection, Mapping) else list):
        raise DataError(f"`{name}` is a {type(collection).__name__}, and was not saved as one")
    # Another pipeline stage may have a longer list.
    while isinstance(saved, list) and f"{name}.{len(saved) - 1}" in elsewhere:
        saved = saved[:-1]
    if isinstance(saved, list) and len(saved) != len(members):
        raise DataError(f"`{name}` has {len(members)} items, and was saved with {len(saved)}")
    for key in (key for key, _ in members if isinstance(saved, dict) and key not in saved):
        raise DataError(f"the saved `{name}` has no `{key}`; it has {', '.join(map(str, saved))}")
    return [(key, item, saved[key]) for key, item in members]


def _own_buffers(buffers: dict[str, Tensor], model: str) -> dict[str, Tensor]:
    prefix = f"{model}."
    return {key.removeprefix(prefix): it for key, it in buffers.items() if key.startswith(prefix)}
