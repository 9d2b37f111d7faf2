"""Captures one rank's state for a save."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainio.checkpoint import _memory, _models, _objects, _optimizers, _parts, _stages, _state
from trainio.checkpoint._ranks import Piece, Ranks
from trainio.errors import UsageError

# A rank's own state is stored under this prefix, followed by the rank.
OWN = "trainio_rank_"
# The key, in that state, of JSON naming each optimizer's parameters and each scheduler's optimizer.
DESCRIPTIONS = "descriptions"
# The key, in rank 0's state, of JSON with the configs of transformers and PEFT models.
MODELS = "models"


@dataclass(frozen=True)
class Survey:
    """What the other ranks need to know about one rank's state before they describe their own.

    Attributes:
        optimizers: The members of each optimizer that is not the rank's own.
        models: The records of its transformers and PEFT models.
        buffers: The names of its modules' buffers, which may differ between ranks.
    """

    optimizers: dict[str, _stages.Members]
    models: list[_models.Record]
    buffers: set[str]


class Capture:
    """Turns one rank's live objects into a snapshot, by `survey`, `describe` and `snapshot`."""

    def __init__(self, per_rank: set[str]) -> None:
        self._per_rank = per_rank
        self._shared: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._locals: dict[str, torch.Tensor] = {}
        self._optimizers: dict[str, _optimizers.Description] = {}
        self._optimizer_states: dict[str, dict[str, Any]] = {}
        self._names = _parts.ParameterNames({})
        self._wrapped: dict[str, list[list[str]]] = {}
        # The name of each scheduler's optimizer.
        self._schedulers: dict[str, str] = {}
        # Where lists of optimizers have their joined state.
        self._joined: list[str] = []
        self.modules: dict[str, nn.Module] = {}
        self.shares: dict[str, dict[str, list[int]]] = {}

    def survey(self, state: Mapping[str, Any]) -> Survey:
        """Take the state of each optimizer, and record the models."""
        for name in state:
            if not isinstance(name, str) or not name or name.startswith(OWN):
                raise UsageError(f"{name!r} cannot name a part of the state")
        parts = dict(_parts.walk(state))
        optimizers = {n: it for n, it in parts.items() if isinstance(it, Optimizer)}
        has_optimizer = any(_objects.held_optimizer(it) is not None for it in parts.values())
        self._names = _parts.ParameterNames(parts if has_optimizer else {})
        for name, optimizer in optimizers.items():
            _objects.refuse_megatron(name, optimizer)
            taken, description = _optimizers.named_state(name, optimizer, self._names)
            self._optimizer_states[name] = taken
            if description is None:
                self._wrapped[name] = _optimizers.names_in_order(optimizer, self._names)
            else:
                self._optimizers[name] = description
        members = {
            name: _stages.Members.of(self._optimizer_states[name], it)
            for name, it in self._optimizers.items()
            if not self._is_per_rank(name)
        }
        by_groups = {id(it.param_groups): name for name, it in optimizers.items()}
        for name, thing in parts.items():
            driven = _objects.optimizer_of(thing) if hasattr(thing, "state_dict") else None
            if driven is not None and by_groups.get(id(driven.param_groups)) in self._optimizers:
                self._schedulers[name] = by_groups[id(driven.param_groups)]
        shared = {name: it for name, it in parts.items() if not self._is_per_rank(name)}
        modules = {name: it for name, it in shared.items() if isinstance(it, nn.Module)}
        buffers = {f"{n}.{key}" for n, it in modules.items() for key in _objects.buffer_names(it)}
        return Survey(members, _models.records(modules), buffers)

    def _is_per_rank(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{own}.") for own in self._per_rank)

    def describe(
        self, state: Mapping[str, Any], ranks: Ranks, surveys: list[Survey], *, keeps_rng: bool
    ) -> dict[str, Piece]:
        """Take the state of each object, and describe this rank's pieces of the shared state."""
        self._own = {"state": {}, "buffers": {}}
        self._join_optimizers(surveys)
        for name, thing in state.items():
            is_own = name in self._per_rank or _parts.is_random(thing)
            taken = _state.plain(self._take(name, thing), name, for_run=True)
            (self._own["state"] if is_own else self._shared)[name] = taken
        self._own[DESCRIPTIONS] = self._descriptions(ranks.rank)
        if ranks.rank == 0 and (models := _models.to_json(it.models for it in surveys)):
            self._own[MODELS] = models
        if keeps_rng:
            self._own["rng"] = _state.plain(_objects.random_state(), "rng", for_run=True)
        pieces: dict[str, Piece] = {}
        ties: dict[object, str] = {}
        by_stage = tuple(f"{name}." for name in (*self.modules, *self._optimizers, *self._joined))

        def note(key: str, leaf: Any) -> None:
            if key in pieces:
                raise UsageError(f"two parts of the state would both be named `{key}`")
            if not isinstance(leaf, torch.Tensor):
                digest = hashlib.sha256(repr(leaf).encode()).hexdigest() if ranks.size > 1 else None
                pieces[key] = Piece(None, digest, 0, key, key.startswith(by_stage))
                return
            local, place, is_shared = leaf, None, ranks.size > 1
            if _memory.is_dtensor(leaf):
                whole: Any = leaf
                local, offsets = _memory.local_share(whole)
                self.shares[key] = {"shape": list(whole.shape), "offsets": offsets}
                place = (*offsets, *local.shape)
                is_replicated = any(it.is_replicate() for it in whole.placements)
                is_shared &= is_replicated or whole.device_mesh.size() < ranks.size
            self._locals[key] = local
            first = ties.setdefault(_state.tie_key(local), key)
            digest = None
            if is_shared and first in pieces:
                digest = pieces[first].digest
            elif is_shared:
                stored = _memory.wrap(local)
                digest = f"{stored} {stored._native.fingerprint()}"
            pieces[key] = Piece(place, digest, local.nbytes, first, key.startswith(by_stage))

        _state.map_leaves(self._shared, note)
        return pieces

    def _join_optimizers(self, surveys: list[Survey]) -> None:
        """Lists in each optimizer the parameters that it has on any rank."""
        for name in dict.fromkeys(name for it in surveys for name in it.optimizers):
            whole = _stages.join(
                name, [it.optimizers[name] for it in surveys if name in it.optimizers]
            )
            if name in self._optimizers:
                state = self._optimizer_states[name]
                groups = zip(state["param_groups"], whole.groups, strict=True)
                state["param_groups"] = [settings | members for settings, members in groups]
            self._optimizers[name] = whole.description

    def _take(self, name: str, thing: Any) -> Any:
        """The state of one part, with its live tensors."""
        if _parts.is_collection(thing):
            taken = {key: self._take(f"{name}.{key}", it) for key, it in _parts.items(thing)}
            if isinstance(thing, Mapping):
                return taken
            states = list(taken.values())
            if not all(isinstance(it, Optimizer) for it in thing):
                return states
            self._joined.append(f"{name}.state")
            return _optimizers.with_joined_view(states)
        if isinstance(thing, Optimizer):
            return self._optimizer_states[name]
        _objects.refuse_megatron(name, thing)
        if isinstance(thing, nn.Module):
            self.modules[name] = thing
        state = _objects.state_of(thing)
        if (wrapped := _objects.held_optimizer(thing)) and _optimizers.holds_state(state):
            self._wrapped[name] = _optimizers.names_in_order(wrapped, self._names)
        return state

    def _descriptions(self, rank: int) -> str:
        """Rank 0 describes every optimizer, and the other ranks only those that are their own."""
        described = {
            name: it
            for name, it in self._optimizers.items()
            if rank == 0 or self._is_per_rank(name)
        }
        return json.dumps(
            {"optimizers": described, "schedulers": self._schedulers, "wrapped": self._wrapped}
        )

    def snapshot(
        self, snapshots: _state.Snapshots, rank: int, others: set[str], differing: set[str]
    ) -> dict[str, Any]:
        """The tree to write, with copies of the tensors that are this rank's to write."""
        self._own["buffers"] = {key: self._locals[key] for key in sorted(differing & others)}
        placeholder = _memory.wrap(torch.empty(0, device="cpu"))

        def keep_mine(key: str, leaf: Any) -> Any:
            if key not in self._locals:
                return leaf
            return placeholder if key in others else self._locals[key]

        tree = _state.map_leaves(self._shared, keep_mine) | {f"{OWN}{rank}": self._own}
        live: list[torch.Tensor] = []
        _state.map_tensors(tree, live.append)
        if any(map(_memory.is_dtensor, live)):
            raise UsageError("state in `per_rank` cannot hold DTensors")
        copies = iter(snapshots.take(live))
        snapshot: dict[str, Any] = _state.map_tensors(tree, lambda _: next(copies))
        return snapshot
