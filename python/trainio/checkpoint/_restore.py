"""One rank's side of a restore."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

from torch import nn

from trainio._values import logger
from trainio.checkpoint import _load, _objects, _state
from trainio.checkpoint._capture import OWN
from trainio.checkpoint._files import Checkpoint
from trainio.checkpoint._ranks import Ranks
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError, UsageError


class Restore:
    """One rank's restore: first all checks, then all changes."""

    def __init__(self, checkpoint: Checkpoint, saved_size: int, ranks: Ranks) -> None:
        self._checkpoint, self._saved_size, self._ranks = checkpoint, saved_size, ranks
        self._actions: list[Callable[[], object]] = []

    def plan(self, state: Mapping[str, Any], *, strict: bool, keeps_rng: bool) -> None:
        tree, rank, models = self._checkpoint.tree(), self._ranks.rank, []
        own = tree.get(f"{OWN}{rank}", {"state": {}, "buffers": {}})
        per_rank = tree[f"{OWN}0"]["state"]
        resize = f"step {self._checkpoint.step} was saved by {self._saved_size} ranks"
        for name, thing in state.items():
            is_generator = _objects.is_generator(thing)
            if name in per_rank and self._saved_size != self._ranks.size and not is_generator:
                raise DataError(
                    f"`{name}` is kept per rank, and {resize}, not {self._ranks.size}",
                    hint="leave it out of this restore",
                )
            if name in per_rank and name not in own["state"]:
                logger.warning("%s, so rank %d keeps its `%s` as it is", resize, rank, name)
            elif name not in per_rank and name not in tree:
                saved = ", ".join(key for key in [*tree, *per_rank] if not key.startswith(OWN))
                raise DataError(f"step {self._checkpoint.step} has no `{name}`; it has {saved}")
            elif isinstance(thing, nn.Module):
                _objects.refuse_megatron(name, thing)
                entries = own["state"][name] if name in per_rank else tree[name]
                if isinstance(entries, dict):
                    entries |= _own_buffers(own["buffers"], name)
                models.append(_load.Plan(thing, _load.as_checkpoint({name: entries}), name))
            else:
                saved = own["state"][name] if name in per_rank else tree[name]
                action = _objects.restorer(name, thing, saved)
                self._actions.append(action or _replacement(state, name, saved))
        _load.review(models, strict=strict)
        # Optimizers lay their state out as the parameters are, so those come first.
        self._actions[:0] = [partial(plan.apply, "cpu") for plan in models]
        if keeps_rng and "rng" in own:
            self._actions.append(partial(_objects.set_random_state, _state.materialize(own["rng"])))
        elif keeps_rng and rank >= self._saved_size:
            logger.warning("%s, so rank %d keeps its random state as it is", resize, rank)

    def apply(self) -> None:
        for action in self._actions:
            action()


def _replacement(state: Mapping[str, Any], name: str, saved: Any) -> Callable[[], object]:
    if not isinstance(state, MutableMapping):
        raise UsageError(f"`{name}` is a plain value, so the state must be a dict to put it in")
    return lambda: state.update({name: _state.materialize(saved)})


def _own_buffers(buffers: dict[str, Tensor], model: str) -> dict[str, Tensor]:
    prefix = f"{model}."
    return {key.removeprefix(prefix): it for key, it in buffers.items() if key.startswith(prefix)}
