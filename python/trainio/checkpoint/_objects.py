"""The things that a run saves: how each gives its state, and takes it back."""

import itertools
import random
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from trainio.checkpoint import _memory, _state
from trainio.checkpoint._load import clean_names
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError, UnsupportedError

# Some optimizers keep factors or flat blocks, so only these must be shaped as their parameter.
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg", "sum")


def state_of(name: str, thing: Any) -> Any:
    """The plain state of one entry of a run, with its live tensors."""
    if isinstance(thing, nn.Module):
        refuse_megatron(name, thing)
        state = thing.state_dict()
        thing = {clean: state[key] for key, clean in clean_names(thing, state).items()}
    elif isinstance(thing, torch.Generator):
        thing = thing.get_state()
    elif isinstance(thing, np.random.Generator):
        thing = thing.bit_generator.state
    elif hasattr(thing, "state_dict"):
        refuse_megatron(name, thing)
        if isinstance(thing, torch.optim.Optimizer):
            _check_sharding(name, thing)
        thing = thing.state_dict()
    return _state.plain(thing, name, for_run=True)


def is_generator(thing: object) -> bool:
    return isinstance(thing, torch.Generator | np.random.Generator)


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


def _check_sharding(name: str, optimizer: torch.optim.Optimizer) -> None:
    """A restore lays sharded state out as its parameter is."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, torch.Tensor):
            continue
        layout = parameter.shape, getattr(parameter, "placements", None)
        for key, value in state.items():
            if _memory.is_dtensor(value) and (value.shape, value.placements) != layout:
                raise UnsupportedError(f"`{key}` of `{name}` is not sharded as its parameter is")


def restorer(name: str, thing: Any, saved: Any) -> Callable[[], object] | None:
    """Checks that `saved` suits `thing`, which is no model, and gives the call that restores it.

    `None` for a plain value, which has to be replaced.
    """
    if isinstance(thing, torch.optim.Optimizer):
        return partial(_restore_optimizer, thing, saved, pair_parameters(name, thing, saved))
    if isinstance(thing, torch.Generator):
        return lambda: thing.set_state(saved.torch())
    if isinstance(thing, np.random.Generator):
        return lambda: setattr(thing.bit_generator, "state", _state.materialize(saved))
    if isinstance(thing, torch.Tensor):
        if not _fits(thing, saved):
            raise DataError(f"`{name}` is saved as {saved}, and wanted as {list(thing.shape)}")
        return partial(_memory.fill, thing, saved)
    if hasattr(thing, "load_state_dict"):
        refuse_megatron(name, thing)
        return lambda: thing.load_state_dict(_laid_out_as(thing.state_dict, saved))
    if isinstance(thing, MutableMapping) and isinstance(saved, dict):
        _check_parameters(name, thing, saved)
        return partial(_refilled, thing, saved)
    return None


def _pairs(live: Any, saved: Any) -> list[tuple[Any, Any, Any]]:
    """The key, the live value and the saved one, for each part of a saved dict or list."""
    if isinstance(live, MutableMapping) and isinstance(saved, dict) and not _state.is_tag(saved):
        return [(key, live.get(key), item) for key, item in saved.items()]
    if isinstance(live, list) and isinstance(saved, list):
        return [(at, live[at] if at < len(live) else None, item) for at, item in enumerate(saved)]
    return []


def _fits(live: torch.Tensor, saved: Any) -> bool:
    return isinstance(saved, Tensor) and saved.shape == tuple(live.shape)


def _check_parameters(name: str, live: Any, saved: Any) -> None:
    if isinstance(live, nn.Parameter) and not _fits(live, saved):
        raise DataError(f"`{name}` is saved as {saved}, and wanted as {list(live.shape)}")
    for key, *both in _pairs(live, saved):
        _check_parameters(f"{name}.{key}", *both)


def _refilled(live: Any, saved: Any) -> Any:
    """`saved`, in the live tensors and containers where it fits: others may point at those."""
    if isinstance(live, torch.Tensor) and isinstance(saved, Tensor):
        is_alike = isinstance(live, nn.Parameter) or live.dtype == _memory.torch_dtype(saved.dtype)
        if not (is_alike and _fits(live, saved)):
            return saved.torch(live.device)
        _memory.fill(live, saved)
        return live
    parts = {key: _refilled(*both) for key, *both in _pairs(live, saved)}
    if isinstance(live, list) and isinstance(saved, list):
        live[:] = parts.values()
    elif isinstance(live, MutableMapping) and isinstance(saved, dict) and not _state.is_tag(saved):
        live.clear()
        for key, value in parts.items():
            live[_state.materialize(key)] = value
    else:
        return _state.materialize(saved)
    return live


def _laid_out_as(current: Callable[[], Any], saved: Any) -> Any:
    """`saved`, with each tensor on the device and in the shards of the one that it replaces."""

    def place(like: Any, value: Any) -> Any:
        if isinstance(like, torch.Tensor) and isinstance(value, Tensor):
            return (
                _read_like(like, value) if value.shape == like.shape else value.torch(like.device)
            )
        if isinstance(like, dict) and isinstance(value, dict):
            value.update({key: place(like.get(key), item) for key, item in value.items()})
        elif isinstance(like, list) and isinstance(value, list) and len(like) == len(value):
            return list(map(place, like, value))
        return value

    return _state.materialize(place(current(), saved) if _state.holds_tensors(saved) else saved)


def _read_like(like: torch.Tensor, saved: Tensor) -> torch.Tensor:
    target = torch.empty_like(like, dtype=_memory.torch_dtype(saved.dtype))
    _memory.fill(target, saved)
    return target


def pair_parameters(name: str, optimizer: Any, saved: Any) -> dict[Any, torch.Tensor]:
    """The parameter of each index in an optimizer's saved state. Fails if they do not agree."""
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        raise DataError(f"what is saved as `{name}` is not the state of an optimizer")
    groups = [
        [group["params"] for group in it] for it in (saved["param_groups"], optimizer.param_groups)
    ]
    theirs, ours = ([len(group) for group in side] for side in groups)
    if theirs != ours:
        raise DataError(f"`{name}` is saved with groups of {theirs} parameters, and has {ours}")
    indexes, live = ([it for group in side for it in group] for side in groups)
    parameters = dict(zip(indexes, live, strict=True))
    for (index, parameter), key in itertools.product(parameters.items(), _MOMENTS):
        shape = getattr(saved["state"].get(index, {}).get(key), "shape", parameter.shape)
        if tuple(shape) != tuple(parameter.shape):
            raise DataError(
                f"parameter {index} of `{name}` has the shape {list(parameter.shape)}, and its "
                f"saved `{key}` has {list(shape)}"
            )
    return parameters


def _restore_optimizer(
    optimizer: torch.optim.Optimizer, saved: Any, parameters: dict[Any, torch.Tensor]
) -> None:
    for index, parameter in parameters.items():
        state = saved["state"].get(index, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step":
                state[key] = _read_like(parameter, value)
    optimizer.load_state_dict(_state.materialize(saved))


def random_state() -> dict[str, Any]:
    """The global generators of Python, NumPy and torch."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
