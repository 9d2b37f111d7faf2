"""The parts of a run's state, which may be nested in dicts and lists, and their dotted names."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from trainio.checkpoint import _memory, _state
from trainio.checkpoint._load import clean_names

_PLAIN_TYPES = frozenset({bool, int, float, str, bytes, type(None)})


def is_generator(thing: object) -> bool:
    return isinstance(thing, torch.Generator | np.random.Generator)


def _is_stateful(thing: object) -> bool:
    return hasattr(thing, "state_dict") or is_generator(thing)


def may_nest(thing: Any) -> bool:
    """Whether this is a dict, list or tuple with more than numbers and strings in it."""
    if not isinstance(thing, Mapping | list | tuple) or _is_stateful(thing):
        return False
    values = thing.values() if isinstance(thing, Mapping) else thing
    return not _PLAIN_TYPES.issuperset(map(type, values))


def items(container: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a dict, or the indexes and values of a list."""
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def is_collection(thing: Any) -> bool:
    """Whether this is a dict, list or tuple that holds modules, optimizers or the like."""
    return may_nest(thing) and any(_is_stateful(it) or is_collection(it) for _, it in items(thing))


def is_random(thing: Any) -> bool:
    """Whether this is a generator, or a collection of only generators. Each rank has its own."""
    return is_generator(thing) or (
        is_collection(thing) and all(is_random(it) for _, it in items(thing))
    )


def names_in(state: Any, prefix: str = "") -> set[str]:
    """The dotted name of each entry of `state`, and of each member of a collection in it."""
    names = {f"{prefix}{key}" for key, _ in items(state)}
    collections = ((key, it) for key, it in items(state) if is_collection(it))
    return names.union(*(names_in(it, f"{prefix}{key}.") for key, it in collections))


def walk(state: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each module, optimizer, tensor or other object in `state`, with its dotted name."""
    for key, thing in items(state):
        if may_nest(thing):
            yield from walk(thing, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", thing


def memory_key(tensor: torch.Tensor) -> object:
    """Equal for two live tensors that are one object, or two views of the same elements."""
    has_address = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if _memory.is_dtensor(tensor) or not has_address or not tensor.data_ptr():
        return id(tensor)
    return _state.tie_key(tensor)


class ParameterNames:
    """The names that the modules and tensors of a state give to parameters.

    A name has two halves: the part of the state, such as `model`, and the name within that part,
    such as `layers.0.weight`. A tied parameter has several names.
    """

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._in_modules: dict[int, list[tuple[str, str]]] = {}
        self._parts = parts
        self._elsewhere: dict[object, list[tuple[str, str]]] | None = None
        for part, module in parts.items():
            if isinstance(module, nn.Module):
                parameters = dict(module.named_parameters(remove_duplicate=False))
                for key, name in clean_names(module, parameters).items():
                    self._in_modules.setdefault(id(parameters[key]), []).append((part, name))

    def of(self, parameter: torch.Tensor) -> list[tuple[str, str]]:
        if names := self._in_modules.get(id(parameter)):
            return names
        if self._elsewhere is None:
            self._elsewhere = {}
            for full_name, tensor in self._other_tensors():
                part, _, name = full_name.partition(".")
                self._elsewhere.setdefault(memory_key(tensor), []).append((part, name))
        return self._elsewhere.get(memory_key(parameter), [])

    def _other_tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The tensors outside modules, such as those in the `state_dict()` of a model's wrapper."""
        found = list(self._parts.items())
        for name, thing in self._parts.items():
            if hasattr(thing, "state_dict") and not isinstance(thing, nn.Module | Optimizer):
                # Some objects have no state to give until they have been used or loaded.
                with contextlib.suppress(Exception):
                    found += walk({name: thing.state_dict()})
        return [(name, it) for name, it in found if isinstance(it, torch.Tensor)]
