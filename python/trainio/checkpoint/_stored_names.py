"""Gives saved tensors the names and shapes that a transformers model has in memory.

The model's own conversion mapping says which tensors belong together. trainio's table then joins
them lazily if it can. Otherwise transformers converts them, one group at a time, as they are read.
"""

import math
import re
import sys
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import nn

from trainio._native import checkpoint as native
from trainio._values import logger
from trainio.checkpoint import _memory
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError


def transformers_models(model: nn.Module) -> dict[str, Any]:
    """The outermost transformers models in `model`, by their paths."""
    # No module can be one before transformers is imported, which takes a while.
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        is_inner = any(not it or path.startswith(f"{it}.") for it in found)
        if isinstance(module, kind) and not is_inner:
            found[path] = module
    return found


def in_memory(model: Any, saved: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """`saved`, converted wherever that gives a name in `wanted`. The rest stays as it is."""
    table = _table_of(model)
    placed, groups, rest = _ask(model, saved, wanted)
    for group in groups:
        made = group.joined(table) or group.converted()
        for name, tensor in made.items():
            _place(placed, name, tensor)
        rest |= {} if made else group.tensors
    # FSDP renames a model's class, and transformers then no longer finds the class's mapping.
    moved = _to_memory(table, {name: it for name, it in rest.items() if isinstance(it, Tensor)})
    if any(name in wanted and name not in placed for name in moved):
        rest = {name: it for name, it in rest.items() if not isinstance(it, Tensor)} | moved
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for name, value in rest.items():
        if name not in wanted and any(re.search(it, name) for it in ignored):
            logger.info("`%s` is left out, as transformers leaves it out", name)
        else:
            _place(placed, name, value)
    return placed


def _place(placed: dict[str, Any], name: str, value: Any) -> None:
    if name in placed:
        raise DataError(
            f"the checkpoint has `{name}` under two spellings",
            hint="select the subtree that holds the model",
        )
    placed[name] = value


def _table_of(model: Any) -> native.StoredNames:
    def describe(config: Any) -> dict[str, Any]:
        return {key: getattr(config, key, None) for key in ("model_type", "hidden_size")}

    text = describe(getattr(model.config, "text_config", None))
    parts = {"text_config": text, "architectures": [type(model).__name__]}
    return native.StoredNames(describe(model.config) | parts)


def _to_memory(table: native.StoredNames, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Empty if the tensors do not fit together. The load then reports them by their own names."""
    try:
        made = table.to_memory([(name, it._native) for name, it in tensors.items()])
    except DataError as error:
        logger.warning("%s", error)
        return {}
    return {name: Tensor(it) for name, it in made}


def _ask(
    model: Any, saved: dict[str, Any], wanted: Mapping[str, Any]
) -> tuple[dict[str, Any], list["_Group"], dict[str, Any]]:
    """What transformers only renames, what it converts, and what it has no place for."""
    try:
        loading = import_module("transformers.core_model_loading")
        steps = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ImportError:  # Transformers 4 has no conversion mapping.
        return {}, [], dict(saved)
    renamings = [it for it in steps if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in steps if isinstance(it, loading.WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    placed: dict[str, Any] = {}
    groups: dict[str, _Group] = {}
    rest = {}
    for key in sorted(saved, key=loading.dot_natural_key):
        value, prefix = saved[key], model.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted or not isinstance(value, Tensor):
            rest[key] = value
        elif pattern is None:
            _place(placed, name, value)
        else:
            group = groups.setdefault(name, _Group(model, name, by_pattern[pattern]))
            group.tensors[key], group.patterns[key] = value, pattern
    return placed, list(groups.values()), rest


@dataclass
class _Group:
    """The saved tensors that one of transformers' converters takes. `name` is its first result."""

    model: Any
    name: str
    converter: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)
    is_broken: bool = False

    def joined(self, table: native.StoredNames) -> dict[str, Tensor]:
        """The result as a lazy tensor, if the table knows how to make it."""
        made = list(_to_memory(table, self.tensors).values())
        self.is_broken = not made
        first = next(iter(self.tensors.values()))
        is_known = len(made) == 1 and made[0].shape != first.shape
        return {self.name: made[0]} if is_known else {}

    def converted(self) -> dict[str, Tensor]:
        if self.is_broken:
            return {}
        try:
            return {name: Converted(self, name, it) for name, it in self.run("meta").items()}
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            logger.warning("transformers cannot make `%s`: %s", self.name, error)
            return {}

    def run(self, device: str) -> dict[str, torch.Tensor]:
        converter = deepcopy(self.converter)
        for key, tensor in self.tensors.items():
            converter.add_tensor(self.name, key, self.patterns[key], tensor.torch(device))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}


class Converted(Tensor):
    """A tensor that transformers makes from saved ones each time that it is read."""

    def __init__(self, group: _Group, name: str, like: torch.Tensor) -> None:
        self._group, self._name = group, name
        self.sources = list(group.tensors.values())
        self.shape, self.dtype = tuple(like.shape), str(like.dtype).removeprefix("torch.")
        self.num_bytes = math.prod(self.shape) * like.itemsize

    @property
    def _native(self) -> native.Tensor:  # type: ignore[override]
        return _memory.wrap(self._group.run("cpu")[self._name])._native
