"""Captures one rank's state for a save."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainio.checkpoint import _memory, _objects, _optimizers, _parts, _state
from trainio.checkpoint._ranks import Piece, Ranks
from trainio.errors import UsageError

# A rank's own state is stored under this prefix, followed by the rank.
OWN = "trainio_rank_"
# The key, in that state, of JSON naming each optimizer's parameters and each scheduler's optimizer.
DESCRIPTIONS = "descriptions"


class Capture:
    """Turns one rank's live objects into a snapshot."""

    def __init__(self, per_rank: set[str]) -> None:
        self._per_rank = per_rank
        self._shared: dict[str, Any] = {}
        self._own: dict[str, Any] = {}
        self._locals: dict[str, torch.Tensor] = {}
        self._optimizers: dict[str, _optimizers.Description] = {}
        self._wrapped: dict[str, list[list[str]]] = {}
        self.modules: dict[str, nn.Module] = {}
        self.shares: dict[str, dict[str, list[int]]] = {}
        self.buffers: set[str] = set()

    def describe(
        self, state: Mapping[str, Any], ranks: Ranks, *, keeps_rng: bool
    ) -> dict[str, Piece]:
        """Take the state of each object, and describe this rank's pieces of the shared state."""
        self._own = {"state": {}, "buffers": {}}
        for name in state:
            if not isinstance(name, str) or not name or name.startswith(OWN):
                raise UsageError(f"{name!r} cannot name a part of the state")
        parts = dict(_parts.walk(state))
        optimizers = {
            id(it.param_groups): n for n, it in parts.items() if isinstance(it, Optimizer)
        }
        has_optimizer = any(_objects.held_optimizer(it) is not None for it in parts.values())
        names = _parts.ParameterNames(parts if has_optimizer else {})
        for name, thing in state.items():
            is_own = name in self._per_rank or _parts.is_random(thing)
            taken = _state.plain(self._take(name, thing, names), name, for_run=True)
            (self._own["state"] if is_own else self._shared)[name] = taken
        self._own[DESCRIPTIONS] = self._descriptions(parts, optimizers, ranks.rank)
        if keeps_rng:
            self._own["rng"] = _state.plain(_objects.random_state(), "rng", for_run=True)
        pieces: dict[str, Piece] = {}
        ties: dict[object, str] = {}

        def note(key: str, leaf: Any) -> None:
            if key in pieces:
                raise UsageError(f"two parts of the state would both be named `{key}`")
            if not isinstance(leaf, torch.Tensor):
                digest = hashlib.sha256(repr(leaf).encode()).hexdigest() if ranks.size > 1 else None
                pieces[key] = Piece(None, digest, 0, key)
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
            pieces[key] = Piece(place, digest, local.nbytes, first)

        _state.map_leaves(self._shared, note)
        return pieces

    def _take(self, name: str, thing: Any, names: _parts.ParameterNames) -> Any:
        """The state of one part, with its live tensors."""
        if _parts.is_collection(thing):
            taken = {key: self._take(f"{name}.{key}", it, names) for key, it in _parts.items(thing)}
            if isinstance(thing, Mapping):
                return taken
            states = list(taken.values())
            are_optimizers = all(isinstance(it, Optimizer) for it in thing)
            return _optimizers.with_joined_view(states) if are_optimizers else states
        _objects.refuse_megatron(name, thing)
        if isinstance(thing, Optimizer):
            state, description = _optimizers.named_state(name, thing, names)
            self._optimizers |= {name: description} if description else {}
            if description is None:
                self._wrapped[name] = _optimizers.names_in_order(thing, names)
            return state
        if isinstance(thing, nn.Module):
            self.modules[name] = thing
            self.buffers |= {f"{name}.{buffer}" for buffer in _objects.buffer_names(thing)}
        state = _objects.state_of(thing)
        if (wrapped := _objects.held_optimizer(thing)) and _optimizers.holds_state(state):
            self._wrapped[name] = _optimizers.names_in_order(wrapped, names)
        return state

    def _descriptions(self, parts: Mapping[str, Any], optimizers: dict[int, str], rank: int) -> str:
        """Rank 0 describes every optimizer, and the other ranks only those that are their own."""
        own = tuple(f"{name}." for name in self._own["state"])
        described = {
            name: it
            for name, it in self._optimizers.items()
            if rank == 0 or f"{name}.".startswith(own)
        }
        schedulers = {}
        for name, thing in parts.items():
            driven = _objects.optimizer_of(thing) if hasattr(thing, "state_dict") else None
            if driven is not None and optimizers.get(id(driven.param_groups)) in described:
                schedulers[name] = optimizers[id(driven.param_groups)]
        return json.dumps(
            {"optimizers": described, "schedulers": schedulers, "wrapped": self._wrapped}
        )

    def snapshot(
        self, snapshots: _state.Snapshots, rank: int, others: set[str], differing: set[str]
    ) -> dict[str, Any]:
        """The tree to write, with copies of the tensors that are this rank's to write."""
        if rank > 0:
            self._own["buffers"] = {key: self._locals[key] for key in sorted(differing)}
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
