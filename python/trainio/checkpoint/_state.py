"""Converts between live training state and the plain trees that Rust reads and writes."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainio._native import checkpoint as native
from trainio.checkpoint import _memory
from trainio.checkpoint._values import Name, Record, Tensor
from trainio.errors import UnsupportedError

# `weights_only` takes no NumPy values, and torch does not look for tensors in tuples, so each is
# stored as a dict with one of these keys.
_ARRAY, _SCALAR, _TUPLE = "__numpy_array__", "__numpy_scalar__", "__tuple__"
_ALIGNMENT = 64
_TENSORS = (torch.Tensor, Tensor)
_STORED_AS_THEY_ARE = frozenset({type(None), bool, int, float, str, bytes, Tensor, Name, Record})

_MAKERS: dict[str, Callable[..., object]] = {
    "builtins.bytearray": bytearray,
    "builtins.complex": complex,
    "builtins.set": set,
    "collections.Counter": Counter,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}


def is_tag(value: dict[Any, Any]) -> bool:
    """Whether a stored dict stands for a NumPy value or a tuple."""
    return len(value) == 1 and not value.keys().isdisjoint((_ARRAY, _SCALAR, _TUPLE))


def plain(value: Any, name: str, *, for_run: bool = False) -> Any:
    """A copy of `value` in types that can be stored. Its tensors are still the live ones.

    NumPy scalars keep their type only with `for_run`, since other programs read the other files.
    """
    if isinstance(value, np.generic) and not (for_run and value.dtype.kind in "biufc"):
        value = value.item()
    kind = type(value)
    if kind in _STORED_AS_THEY_ARE:
        return value
    if isinstance(value, torch.Tensor):
        _check_tensor(value, name)
        return value

    def inner(item: Any, key: object = "") -> Any:
        if type(item) in _STORED_AS_THEY_ARE:
            return item
        return plain(item, f"{name}.{key}".strip("."), for_run=for_run)

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = _ARRAY if isinstance(value, np.ndarray) else _SCALAR
        return {tag: torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))}
    if kind is torch.dtype:
        return Name(str(value))
    if (arguments := _arguments(value)) is not None:
        return Record(f"{kind.__module__}.{kind.__name__}", inner(arguments))
    if isinstance(value, Mapping):
        entries = ((plain(key, name), inner(item, key)) for key, item in value.items())
        return _like(value, entries, lambda metadata: plain(metadata, name))
    if isinstance(value, list | tuple):
        items = [inner(item, index) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        return {_TUPLE: items} if for_run and holds_tensors(items) else tuple(items)
    raise UnsupportedError(
        f"`{name}` is a `{kind.__module__}.{kind.__qualname__}`, which could be restored only by "
        "running code from the checkpoint",
        hint="store it as numbers, strings, lists and dicts",
    )


def _arguments(value: Any) -> tuple[Any, ...] | None:
    """The arguments with which one of `_MAKERS` rebuilds `value`."""
    match value:
        case Counter():
            return (dict(value),)
        case torch.Size():
            return (tuple(value),)
        case torch.device():
            return (str(value),)
        case set():
            return (sorted(value, key=repr),)
        case complex():
            return (value.real, value.imag)
        case bytearray():
            return (bytes(value),)
    return None


def _check_tensor(tensor: torch.Tensor, name: str) -> None:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if is_dense and not (is_wrapper or tensor.is_meta or tensor.is_quantized):
        return
    faults = {
        "on the meta device": tensor.is_meta,
        "sparse or nested": not is_dense,
        "quantised": tensor.is_quantized,
        f"a `{type(tensor).__name__}`": is_wrapper and not _memory.is_dtensor(tensor),
    }
    for fault in filter(faults.__getitem__, faults):
        raise UnsupportedError(f"`{name}` is {fault}, and only dense tensors with data are saved")


def holds_tensors(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(holds_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _TENSORS)


def _like(model: Mapping[Any, Any], entries: Any, convert: Callable[[Any], Any]) -> dict[Any, Any]:
    """A dict of `entries`, ordered and with module versions if `model` is."""
    if not isinstance(model, OrderedDict):
        return dict(entries)
    made = OrderedDict(entries)
    if "_metadata" in vars(model):
        vars(made)["_metadata"] = convert(vars(model)["_metadata"])
    return made


def _is_branch(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, _TENSORS) or _is_branch(item) for item in value)
    return isinstance(value, dict)


def map_leaves(tree: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Replace each leaf: a value that has its own key in a distributed checkpoint. Everything is a
    leaf except dicts, and lists that hold a dict or a tensor."""

    def child(step: object, item: Any) -> Any:
        return map_leaves(item, change, f"{key}.{step}" if key else str(step))

    if not _is_branch(tree):
        return change(key, tree)
    if isinstance(tree, list):
        return [child(index, item) for index, item in enumerate(tree)]
    return _like(tree, ((step, child(step, item)) for step, item in tree.items()), lambda it: it)


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Replace the live tensors of a plain tree, wherever they are."""
    if isinstance(tree, dict):
        entries = ((key, map_tensors(item, change)) for key, item in tree.items())
        return _like(tree, entries, lambda it: it)
    if isinstance(tree, list | tuple):
        return type(tree)(map_tensors(item, change) for item in tree)
    return change(tree) if isinstance(tree, torch.Tensor) else tree


def tie_key(tensor: torch.Tensor) -> object:
    """A key that is equal for two live tensors that view the same elements."""
    place = tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg()
    return (*place, tensor.dtype, tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


class Snapshots:
    """Copies tensors into one buffer on the host, which the next snapshot uses again."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    @torch.no_grad()
    def take(self, tensors: Sequence[torch.Tensor]) -> list[Tensor]:
        """Copies each tensor, keeping tied ones shared. This invalidates the last call's copies."""
        distinct = {tie_key(tensor): tensor for tensor in tensors}
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in distinct.values()]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        if self._buffer.numel() < sum(sizes):
            self._buffer = self._buffer.new_empty(0)
            self._buffer = _allocate(sum(sizes), is_pinned=bool(devices))
        copies, start = {}, 0
        for (key, tensor), size in zip(distinct.items(), sizes, strict=True):
            slot = self._buffer[start : start + tensor.nbytes]
            if tensor.numel():
                slot.view(tensor.dtype).view(tensor.shape).copy_(tensor, tensor.is_cuda)
            shape, buffer = list(tensor.shape), _memory.buffer_of(slot)
            copies[key] = Tensor(native.Tensor(str(tensor.dtype), shape, buffer))
            start += size
        for device in devices:
            torch.cuda.synchronize(device)
        return [copies[tie_key(tensor)] for tensor in tensors]


def _allocate(num_bytes: int, *, is_pinned: bool) -> torch.Tensor:
    if is_pinned:
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    # NumPy asks for huge pages, which makes the first touch several times cheaper.
    with torch.inference_mode(False):
        return torch.from_numpy(np.empty(num_bytes, np.uint8))


def items_of_tuple(saved: Any) -> Any:
    """A saved tuple as a list, with no tensor read. Any other value is returned as it is."""
    if isinstance(saved, dict) and saved.keys() == {_TUPLE}:
        return saved[_TUPLE]
    return list(saved) if isinstance(saved, tuple) else saved


def materialize(tree: Any, device: Any = "cpu", read: dict[int, torch.Tensor] | None = None) -> Any:
    """The reverse of `plain`, with every tensor read.

    Tied tensors stay shared, also across calls with the same `read`, a cache by identity.
    """
    tensors = {} if read is None else read

    def build(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value._native.identity not in tensors:
                tensors[value._native.identity] = value.torch(device)
            return tensors[value._native.identity]
        if isinstance(value, Name):
            known = vars(torch).get(value.name.removeprefix("torch."))
            return known if isinstance(known, torch.dtype) else value
        if isinstance(value, Record):
            return _make(value.class_name, build(value.content))
        if isinstance(value, list | tuple):
            return type(value)(map(build, value))
        if not isinstance(value, dict):
            return value
        match list(value.items()) if len(value) == 1 else None:
            case [(key, Tensor() as tensor)] if key in (_ARRAY, _SCALAR):
                return tensor.numpy() if key == _ARRAY else tensor.numpy()[()]
            case [(key, list(items))] if key == _TUPLE:
                return tuple(map(build, items))
        return _like(value, ((build(key), build(item)) for key, item in value.items()), build)

    return build(tree)


def _make(class_name: str, content: Any) -> object:
    # `bytearray` of a number would take as much memory as the file says.
    is_call = class_name in _MAKERS and isinstance(content, tuple)
    if is_call and not (class_name == "builtins.bytearray" and int in map(type, content)):
        try:
            return _MAKERS[class_name](*content)
        except (TypeError, ValueError, RuntimeError):
            pass
    return Record(class_name, content)
