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
from trainio.errors import DataError, UnsupportedError, UsageError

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
    return _state.plain(thing, name, open_tuples=True)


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
                "`sharded_state_dict()`: its shards cannot be placed from `state_dict()`\n\n"
                "hint: save it with `megatron.core.dist_checkpointing`, which trainio can read"
            )


def _check_sharding(name: str, optimizer: torch.optim.Optimizer) -> None:
    """A restore lays sharded state out as its parameter is."""
    for parameter, state in optimizer.state.items():
        layout = parameter.shape, getattr(parameter, "placements", None)
        for key, value in state.items():
            if _memory.is_dtensor(value) and (value.shape, value.placements) != layout:
                raise UnsupportedError(f"`{key}` of `{name}` is not sharded as its parameter is")


def restorer(name: str, thing: Any, saved: Any) -> Callable[[], object]:
    """Checks that `saved` suits `thing`, which is no model, and gives the call that restores it."""
    if isinstance(thing, torch.optim.Optimizer):
        return partial(_restore_optimizer, thing, saved, pair_parameters(name, thing, saved))
    if isinstance(thing, torch.Generator):
        return lambda: thing.set_state(saved.torch())
    if isinstance(thing, np.random.Generator):
        return lambda: setattr(thing.bit_generator, "state", _state.materialize(saved))
    if isinstance(thing, torch.Tensor):
        if not isinstance(saved, Tensor) or saved.shape != tuple(thing.shape):
            raise DataError(f"`{name}` is saved as {saved}, and wanted as {list(thing.shape)}")
        return partial(_memory.fill, thing, saved)
    if hasattr(thing, "load_state_dict"):
        refuse_megatron(name, thing)
        return lambda: thing.load_state_dict(_laid_out_as(thing.state_dict, saved))
    if isinstance(thing, MutableMapping) and isinstance(saved, dict):

        def refill() -> None:
            values = _laid_out_as(lambda: thing, saved)
            thing.clear()
            thing.update(values)

        return refill
    raise UsageError(
        f"`{name}` is a `{type(thing).__name__}`, which cannot be restored in place\n\n"
        "hint: put plain values in a dict, which is refilled"
    )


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
