"""Loads saved tensors into a model's existing memory."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import nn

from trainio._native import checkpoint as native
from trainio._values import StrPath, logger
from trainio.checkpoint import _files, _memory, _state, _stored_names
from trainio.checkpoint._files import Checkpoint
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError, UnsupportedError, UsageError

Source: TypeAlias = StrPath | Checkpoint | Mapping[str, Any]

_PRIVATE_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_EXTRA_STATE = "_extra_state"


@dataclass
class LoadReport:
    """The names that a load did and did not fill.

    Attributes:
        loaded: The model's entries that now hold saved values.
        missing: The model's entries that the checkpoint lacks.
        unexpected: Saved tensors that the model has no place for.
        mismatched: The model's entries that were left alone because the saved one does not fit.
        reasons: Why each mismatched entry does not fit.
        on_meta: Parameters and buffers that are still on the meta device.
    """

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    on_meta: list[str] = field(default_factory=list)

    @property
    def faults(self) -> str:
        """What a strict load would refuse, in words. Empty if nothing."""
        mismatched = [f"{name} ({self.reasons[name]})" for name in self.mismatched]
        groups = {"missing": self.missing, "unexpected": self.unexpected, "mismatched": mismatched}
        return "; ".join(f"{len(it)} {kind}: {some_names(it)}" for kind, it in groups.items() if it)


def some_names(names: list[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:8])
    return shown + (", ..." if len(names) > 8 else "")


def load_into(
    model: nn.Module | Mapping[str, nn.Module],
    source: Source,
    *,
    select: str | None = None,
    strict: bool = True,
    device: Any = "cpu",
) -> LoadReport:
    """Read a checkpoint straight into a model, one tensor at a time.

    For a transformers model, tensors are renamed and fused as `from_pretrained` does it.

    Args:
        model: A module, wrapped or not, or several by the dotted names of their subtrees.
        source: A path, an open checkpoint, or a state dict.
        select: The subtree that holds the model, such as `state_dict`.
        strict: Fail before anything changes unless every name and shape agrees. Otherwise load
            what does agree, and log the rest. Loading nothing is an error either way.
        device: Where tensors that are on the meta device get their memory.
    """
    models = {"": model} if isinstance(model, nn.Module) else model
    if not isinstance(models, Mapping) or not all(
        isinstance(it, nn.Module) for it in models.values()
    ):
        raise UsageError("`model` must be a torch module, or a dict of them")
    checkpoint = as_checkpoint(source, models.values())
    if not select and isinstance(model, nn.Module):
        select = _key_of_model(model, checkpoint)
    checkpoint = checkpoint.select(select) if select else checkpoint
    plans = [Plan(module, checkpoint, name) for name, module in models.items()]
    report = review(plans, strict=strict)
    for plan in plans:
        report.on_meta += plan.apply(device)
    if report.on_meta:
        logger.warning("still on the meta device: %s", some_names(report.on_meta))
    return report


def _key_of_model(model: nn.Module, checkpoint: Checkpoint) -> str | None:
    """The key that the writer put around the weights, unless the model's names have it too."""
    key = checkpoint._native.model_key()
    names = clean_names(model, model.state_dict(keep_vars=True)).values() if key else ()
    return None if any(name in checkpoint for name in names) else key


def as_checkpoint(source: Source, targets: Iterable[nn.Module] = ()) -> Checkpoint:
    """`source`, sharing no memory with the models that it will be loaded into."""
    if isinstance(source, Checkpoint):
        return source
    if not isinstance(source, Mapping):
        return _files.open(source)
    tree = _state.plain(source, "")
    distinct: dict[object, Tensor] = {}
    live = (tensor for model in targets for _, tensor in _live_tensors(model))
    taken = {it.untyped_storage().data_ptr() for it in live if _has_memory(it)}

    def wrap(tensor: torch.Tensor) -> Tensor:
        if _memory.is_dtensor(tensor):
            raise UnsupportedError(
                "a state dict of DTensors is for the model's own `load_state_dict`"
            )
        key = _state.tie_key(tensor)
        if key not in distinct:
            is_taken = tensor.untyped_storage().data_ptr() in taken
            distinct[key] = _memory.wrap(tensor.detach().clone() if is_taken else tensor)
        return distinct[key]

    return Checkpoint(native.Checkpoint.of_tree(_state.map_tensors(tree, wrap)))


def review(plans: Iterable["Plan"], *, strict: bool) -> LoadReport:
    """Merges the reports of all plans. Raises if the plans must not be applied."""
    total = LoadReport()
    for plan in plans:
        plan.refuse_nothing()
        for kind in ("loaded", "missing", "unexpected", "mismatched"):
            getattr(total, kind).extend(plan.prefix + it for it in getattr(plan.report, kind))
        total.reasons |= {plan.prefix + name: why for name, why in plan.report.reasons.items()}
    if total.faults and strict:
        raise DataError(
            f"the checkpoint does not fit the model, which is unchanged: {total.faults}",
            hint="pass `strict=False` to load what fits",
        )
    if total.faults:
        logger.warning("loaded %d entries; %s", len(total.loaded), total.faults)
    return total


def clean_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """The name that each would have if no part of the model were wrapped."""

    def public(name: str) -> list[str]:
        return [part for part in name.split(".") if part and part not in _PRIVATE_WRAPPERS]

    parallel = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    modules = model.named_modules(remove_duplicate=False)
    wrapped = {(*public(path), "module") for path, it in modules if isinstance(it, parallel)}

    def clean(parts: list[str]) -> str:
        return ".".join(it for at, it in enumerate(parts, 1) if tuple(parts[:at]) not in wrapped)

    return {name: clean(public(name)) for name in names}


def _has_memory(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and _memory.is_dense_on_host(tensor)


def _loads_by_itself(module: nn.Module) -> bool:
    """Whether a module overrides how it loads its entries, such as to resize its buffers."""
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.modules.")


def _live_tensors(model: nn.Module) -> Iterable[tuple[str, torch.Tensor]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return itertools.chain(parameters, model.named_buffers(remove_duplicate=False))


class Plan:
    """A plan for loading one model. Creating it changes nothing."""

    def __init__(self, model: nn.Module, checkpoint: Checkpoint, name: str) -> None:
        self.model, self.prefix, self.report = model, f"{name}." if name else "", LoadReport()
        self._state = model.state_dict(keep_vars=True)
        self._keys = {clean: key for key, clean in clean_names(model, self._state).items()}
        self._saved = self._saved_entries(checkpoint.select(name) if name else checkpoint)
        self._respell(is_of_transformers=checkpoint.format == "hugging_face")
        special = filter(_loads_by_itself, model.modules())
        tensors = (
            it for module in special for it in [*module.parameters(False), *module.buffers(False)]
        )
        self._left_to_module = {
            id(it) for it in tensors if not it.is_meta and not _memory.is_dtensor(it)
        }
        wanted = list(self._keys)
        self.sources: dict[str, Any] = {}
        found = native.match_names(list(self._saved), wanted)
        for (saved_name, value), index in zip(self._saved.items(), found, strict=True):
            if index is not None:
                self._consider(wanted[index], value)
            elif isinstance(value, Tensor) or _EXTRA_STATE in saved_name:
                self.report.unexpected.append(saved_name)
        self._settle_ties()

    def _respell(self, *, is_of_transformers: bool) -> None:
        """Renames and fuses the saved tensors of each transformers model in the model."""
        models = _stored_names.transformers_models(self.model)
        for path, clean in clean_names(self.model, [f"{it}._" for it in models]).items():
            prefix = clean.removesuffix("_")
            wanted = {
                name.removeprefix(prefix): self._target(name)
                for name in self._keys
                if name.startswith(prefix)
            }
            own = {
                n.removeprefix(prefix): it for n, it in self._saved.items() if n.startswith(prefix)
            }
            fits = (
                name in wanted
                and getattr(it, "shape", None) == getattr(wanted[name], "shape", None)
                for name, it in own.items()
            )
            # A conversion may keep a name and a shape, and must not be applied to a `state_dict()`.
            if is_of_transformers or not all(fits):
                own = _stored_names.in_memory(models[path.removesuffix("._")], own, wanted)
                others = {n: it for n, it in self._saved.items() if not n.startswith(prefix)}
                self._saved = others | {prefix + name: it for name, it in own.items()}

    def _target(self, name: str) -> Any:
        return self._state[self._keys[name]]

    def tensors(self) -> list[tuple[str, torch.Tensor, Tensor]]:
        """The name, the live tensor and the saved one for each tensor that will be filled."""
        live = {id(tensor) for _, tensor in _live_tensors(self.model)}
        return [
            (self.prefix + name, self._target(name), source)
            for name, source in self.sources.items()
            if isinstance(source, Tensor) and id(self._target(name)) in live
        ]

    @staticmethod
    def _saved_entries(checkpoint: Checkpoint) -> dict[str, Any]:
        """The tensors, and each module's extra state as one value."""
        entries: dict[str, Any] = {}
        for name in [*checkpoint, *checkpoint._native.value_names()]:
            parts = name.split(".")
            if _EXTRA_STATE in parts:
                whole = ".".join(parts[: parts.index(_EXTRA_STATE) + 1])
                entries[whole] = checkpoint.select(whole).tree()
            elif name in checkpoint:
                entries[name] = checkpoint[name]
        return entries

    def _consider(self, name: str, value: Any) -> None:
        target = self._target(name)
        if isinstance(value, Tensor):
            for stored in value.sources if isinstance(value, _stored_names.Converted) else [value]:
                stored._native.check()
            _memory.torch_dtype(value.dtype)
        may_resize = id(target) in self._left_to_module and not isinstance(target, nn.Parameter)
        if name.endswith(_EXTRA_STATE) or nn.parameter.is_lazy(target) or may_resize:
            self.sources[name] = value
        elif not isinstance(target, torch.Tensor) or not isinstance(value, Tensor):
            self._reject(name, "only one side is a tensor")
        elif value.shape != tuple(target.shape):
            self._reject(name, f"saved as {list(value.shape)}, wanted as {list(target.shape)}")
        elif _loses_meaning(_memory.torch_dtype(value.dtype), target.dtype):
            self._reject(name, f"saved as {value.dtype}, wanted as {target.dtype}")
        else:
            if _memory.is_dtensor(target):
                _memory.local_share(target)
            self.sources[name] = value

    def _reject(self, name: str, reason: str) -> None:
        self.report.mismatched.append(name)
        self.report.reasons[name] = reason
        self.sources.pop(name, None)

    def _settle_ties(self) -> None:
        """Resolves tied tensors: one saved name is enough, and several must have equal values."""
        groups: dict[object, list[str]] = {}
        for name in self._keys:
            is_tensor = isinstance(self._target(name), torch.Tensor)
            groups.setdefault(id(self._target(name)) if is_tensor else name, []).append(name)
        filled: set[str] = set()
        for names in groups.values():
            first, *others = [name for name in names if name in self.sources] or [""]
            for other in others:
                if self.sources[first]._native.equals(self.sources[other]._native):
                    del self.sources[other]
                else:
                    self._reject(other, f"tied to {first}, and saved with other values")
            filled.update(names if first else ())
        for name in self._keys:
            if (
                name not in filled
                and name.endswith("num_batches_tracked")
                and name not in self.report.reasons
            ):
                # Older BatchNorm had no such counter, and torch's strict load accepts that too.
                logger.info("`%s` is not saved, and keeps its value", name)
            elif name not in self.report.reasons:
                (self.report.loaded if name in filled else self.report.missing).append(name)

    def refuse_nothing(self) -> None:
        if self.report.loaded or not (self._keys or self._saved):
            return
        prefix = native.best_prefix(list(self._saved), list(self._keys))
        hint = f"its names are found under `{prefix}`: add that to `select`"
        raise DataError(
            f"nothing in the checkpoint fits the model{self.prefix and f' `{self.prefix[:-1]}`'}: "
            f"{self.report.faults}",
            hint=f"{hint if prefix else 'see `trainio inspect`'}",
        )

    def apply(self, device: Any) -> list[str]:
        """Load, and give the names that are still on the meta device."""
        own = {id(tensor) for _, tensor in _live_tensors(self.model)} - self._left_to_module
        indirect: OrderedDict[str, Any] = OrderedDict()
        for name, source in self.sources.items():
            target = self._target(name)
            # Entries made by a hook, or that their module must see first, need `load_state_dict`.
            if id(target) not in own or nn.parameter.is_lazy(target):
                indirect[self._keys[name]] = _state.materialize(source)
                continue
            if target.is_meta:
                _give_memory(target, device)
            _memory.fill(target, source)
        if indirect:
            vars(indirect)["_metadata"] = getattr(self._state, "_metadata", None)
            self.model.load_state_dict(indirect, strict=False)
        else:
            for module in reversed(list(self.model.modules())):
                for hook in module._load_state_dict_post_hooks.values():
                    hook(module, nn.modules.module._IncompatibleKeys([], []))
        on_meta = (name for name, tensor in _live_tensors(self.model) if tensor.is_meta)
        return [self.prefix + name for name in clean_names(self.model, on_meta).values()]


def _loses_meaning(saved: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether a cast would drop fractions or imaginary parts, or ignore a quantisation's scale."""
    is_quantised = wanted.is_floating_point and 1 in (saved.itemsize, wanted.itemsize)
    return saved not in (wanted, torch.bool) and (is_quantised or not torch.can_cast(saved, wanted))


def _give_memory(tensor: torch.Tensor, device: Any) -> None:
    """Allocates a meta tensor in place, so that ties and optimizers still point at it."""
    fresh = torch.empty_like(tensor, device=device)
    if isinstance(tensor, nn.Parameter):
        fresh = nn.Parameter(fresh, tensor.requires_grad)
    vars(fresh).update(vars(tensor))
    torch.utils.swap_tensors(tensor, fresh)  # type: ignore[no-untyped-call]
