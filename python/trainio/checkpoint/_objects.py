"""How to get and set the state of each kind of object that a run saves."""

import copy
import random
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from trainio.checkpoint import _memory, _parts, _state
from trainio.checkpoint._load import clean_names
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError, UnsupportedError


def state_of(thing: Any) -> Any:
    """The state of a module, a generator or another object. A plain value is its own state."""
    if isinstance(thing, nn.Module):
        state = thing.state_dict()
        return {clean: state[key] for key, clean in clean_names(thing, state).items()}
    if isinstance(thing, torch.Generator):
        return thing.get_state()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    return thing.state_dict() if hasattr(thing, "state_dict") else thing


def _set_state(thing: Any, state: Any) -> None:
    if isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    else:
        thing.load_state_dict(state)


def load(thing: Any, saved: Any) -> None:
    """Restores a generator, or an object that has `load_state_dict`."""
    _set_state(thing, _laid_out_as(partial(state_of, thing), saved))


def rewinder(thing: Any) -> Callable[[], None]:
    """A function that resets `thing` to its current state, if that state can be read."""
    try:
        return partial(_set_state, thing, copy.deepcopy(state_of(thing)))
    except Exception:
        # Some objects have no state to give until they have been used or loaded.
        return lambda: None


def optimizer_of(thing: Any) -> Optimizer | None:
    """The optimizer that a scheduler drives, looking through a wrapper such as Accelerate's."""
    if isinstance(thing, Optimizer | nn.Module):
        return None
    optimizer = getattr(getattr(thing, "scheduler", thing), "optimizer", None)
    return optimizer if isinstance(optimizer, Optimizer) else None


def held_optimizer(thing: Any) -> Optimizer | None:
    """The optimizer that an object is, drives, or holds as an attribute of any name."""
    if isinstance(thing, nn.Module):
        return None
    candidates = thing, optimizer_of(thing), *getattr(thing, "__dict__", {}).values()
    return next((it for it in candidates if isinstance(it, Optimizer)), None)


def may_read_models(thing: Any) -> bool:
    """Whether an object, unless it is a scheduler of torch, holds a model or an optimizer."""
    if type(getattr(thing, "scheduler", thing)).__module__.startswith("torch.optim.lr_scheduler"):
        return False
    return _holds_models([thing, *getattr(thing, "__dict__", {}).values()], depth=5)


def _holds_models(value: Any, depth: int) -> bool:
    if depth and _parts.may_nest(value):
        return any(_holds_models(it, depth - 1) for _, it in _parts.items(value))
    return isinstance(value, nn.Module | nn.Parameter | Optimizer)


def buffer_names(model: nn.Module) -> list[str]:
    names = (name for name, _ in model.named_buffers(remove_duplicate=False))
    return list(clean_names(model, names).values())


def refuse_megatron(name: str, thing: Any) -> None:
    for part in thing.modules() if isinstance(thing, nn.Module) else [thing]:
        if hasattr(part, "sharded_state_dict"):
            raise UnsupportedError(
                f"`{name}` holds a `{type(part).__name__}`, which has Megatron's "
                "`sharded_state_dict()`: its shards cannot be placed from `state_dict()`",
                hint="save it with `megatron.core.dist_checkpointing`, which trainio can read",
            )


def is_filled_in_place(live: Any, saved: Any) -> bool:
    # An optimizer points at parameters, so a list of them must be refilled and not replaced.
    if isinstance(live, list):
        return _holds_parameters(live)
    if isinstance(live, tuple):
        return bool(live) and all(_holds_parameters(it) and not is_mixed_tuple(it) for it in live)
    is_dict = isinstance(live, MutableMapping) and isinstance(saved, dict)
    return isinstance(live, torch.Tensor) or is_dict


def is_mixed_tuple(live: Any) -> bool:
    """Whether this tuple holds both parameters and values that cannot be restored in place."""
    return (
        isinstance(live, tuple) and _holds_parameters(live) and not is_filled_in_place(live, None)
    )


def _is_parameter(live: Any) -> bool:
    is_trained = isinstance(live, torch.Tensor) and live.requires_grad and live.is_leaf
    return is_trained or isinstance(live, nn.Parameter)


def _holds_parameters(live: Any) -> bool:
    if isinstance(live, MutableMapping | list | tuple):
        return any(_holds_parameters(it) for _, it in _parts.items(live))
    return _is_parameter(live)


def _pairs(live: Any, saved: Any) -> list[tuple[Any, Any, Any]]:
    """The key, the live value and the saved one, for each part of a saved dict or list."""
    if isinstance(live, MutableMapping) and isinstance(saved, dict) and not _state.is_tag(saved):
        return [(key, live.get(key), item) for key, item in saved.items()]
    if isinstance(live, tuple) and _holds_parameters(live):
        live, saved = list(live), _state.items_of_tuple(saved)
    if isinstance(live, list) and isinstance(saved, list):
        return [(at, live[at] if at < len(live) else None, item) for at, item in enumerate(saved)]
    return []


def _fits(live: torch.Tensor, saved: Any) -> bool:
    return isinstance(saved, Tensor) and saved.shape == tuple(live.shape)


def checked_parameters(
    name: str, live: Any, saved: Any, *, is_nested: bool = False
) -> list[tuple[str, torch.Tensor, Tensor]]:
    """Each parameter in `live` with its saved tensor. Fails if one does not fit.

    A tensor that is no parameter need not fit if it is nested, because it can be replaced there.
    """
    is_sequence = isinstance(live, list | tuple) and _holds_parameters(live)
    if is_sequence and len(live) != (count := len(_pairs(live, saved))):
        raise DataError(f"`{name}` has {len(live)} items, and was saved with {count}")
    must_fit = _is_parameter(live) if is_nested else isinstance(live, torch.Tensor)
    if must_fit and not _fits(live, saved):
        raise DataError(f"`{name}` is saved as {saved}, and wanted as {list(live.shape)}")
    found: list[tuple[str, torch.Tensor, Tensor]] = []
    if isinstance(live, nn.Parameter):
        found.append((name, live, saved))
    for key, item, saved_item in _pairs(live, saved):
        found += checked_parameters(f"{name}.{key}", item, saved_item, is_nested=True)
    return found


def refill(live: Any, saved: Any, read: dict[int, torch.Tensor]) -> None:
    """Restores a tensor or a dict in place. `read` is as in `materialize`."""
    if isinstance(live, torch.Tensor):
        _memory.fill(live, saved)
    else:
        _refilled(live, saved, read)


def refill_and_replace(container: Any, key: Any, saved: Any, read: dict[int, torch.Tensor]) -> None:
    """Replaces a mixed tuple by one with the same tensors, refilled, and the saved plain values."""
    container[key] = _refilled(container[key], saved, read)


def _refilled(live: Any, saved: Any, read: dict[int, torch.Tensor]) -> Any:
    """Restores `saved`, reusing live tensors and containers that fit, as others may share them."""
    if isinstance(live, torch.Tensor) and isinstance(saved, Tensor):
        is_alike = _is_parameter(live) or live.dtype == _memory.torch_dtype(saved.dtype)
        if not (is_alike and _fits(live, saved)):
            return _state.materialize(saved, live.device, read).to(live.device)
        _memory.fill(live, saved)
        return live
    parts = {key: _refilled(item, it, read) for key, item, it in _pairs(live, saved)}
    if isinstance(live, list) and isinstance(saved, list):
        live[:] = parts.values()
    elif isinstance(live, tuple) and parts:
        if not all(live[at] is it for at, it in parts.items()):
            return getattr(live, "_make", tuple)(parts.values())
    elif isinstance(live, MutableMapping) and isinstance(saved, dict) and not _state.is_tag(saved):
        live.clear()
        for key, value in parts.items():
            live[_state.materialize(key)] = value
    else:
        return _state.materialize(saved, read=read)
    return live


def _laid_out_as(current: Callable[[], Any], saved: Any) -> Any:
    """Reads `saved`, giving each tensor the device and sharding of the one that it replaces."""

    def place(like: Any, value: Any) -> Any:
        if isinstance(like, torch.Tensor) and isinstance(value, Tensor):
            fits = value.shape == like.shape
            return _memory.read_like(like, value) if fits else value.torch(like.device)
        if isinstance(like, dict) and isinstance(value, dict):
            value.update({key: place(like.get(key), item) for key, item in value.items()})
        elif isinstance(like, list) and isinstance(value, list) and len(like) == len(value):
            return list(map(place, like, value))
        return value

    return _state.materialize(place(current(), saved) if _state.holds_tensors(saved) else saved)


def random_state() -> dict[str, Any]:
    """The global generators of Python, NumPy and torch."""
    of_numpy: Any = np.random.get_state(legacy=False)
    if of_numpy["bit_generator"] == "MT19937":
        # Torch 2.4 cannot save `uint32`, so its own tools could not convert the step.
        of_numpy["state"]["key"] = of_numpy["state"]["key"].astype(np.int64)
    state = {"python": random.getstate(), "numpy": of_numpy, "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
