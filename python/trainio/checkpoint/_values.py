"""What a checkpoint's tree holds besides Python's own types."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from trainio._extras import require
from trainio._native import checkpoint as native

if TYPE_CHECKING:
    import torch as _torch

_IN_NUMPY = {"bool", "complex64", "complex128", "float16", "float32", "float64"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class Tensor:
    """A stored tensor, read whenever it is used. NumPy's and torch's functions take it as it is.

    Attributes:
        shape: The length of each axis.
        dtype: Torch's name for the type, such as `bfloat16`.
        num_bytes: The size of its elements.
    """

    def __init__(self, stored: native.Tensor) -> None:
        self._native = stored
        self.shape = tuple(stored.shape)
        self.dtype = stored.dtype
        self.num_bytes = stored.num_bytes

    def numpy(self) -> npt.NDArray[Any]:
        """Read it as a new array. `bfloat16` and 8-bit floats come as `float32`, exactly."""
        is_widened = self.dtype not in _IN_NUMPY
        array = np.empty(self.shape, "float32" if is_widened else self.dtype)
        read = self._native.read_as_float32 if is_widened else self._native.read_into
        read(array.reshape(-1).view(np.uint8))
        return array

    def torch(self, device: Any = "cpu") -> "_torch.Tensor":
        """Read it as a new torch tensor."""
        require("torch", needed_by="`Tensor.torch`", install="trainio[torch]")
        tensor: _torch.Tensor = import_module("trainio.checkpoint._memory").read(self, device)
        return tensor

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "Tensor":
        """A lazy slice, such as `tensor[:100, 8:16]`. Only that part will be read."""
        parts = index if isinstance(index, tuple) else (index,)
        is_box = all(isinstance(part, slice) and part.step in (None, 1) for part in parts)
        if not is_box or len(parts) > len(self.shape):
            raise TypeError(f"{self} takes only slices without a step; call `.numpy()` first")
        parts += (slice(None),) * (len(self.shape) - len(parts))
        ranges = [range(size)[part] for size, part in zip(self.shape, parts, strict=True)]
        return Tensor(self._native.slice([it.start for it in ranges], [len(it) for it in ranges]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        def read(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(read, value))
            return value.torch() if isinstance(value, cls) else value

        return function(*map(read, args), **{key: read(it) for key, it in (kwargs or {}).items()})

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {list(self.shape)})"


@dataclass(frozen=True)
class Name:
    """A class, function or constant that a pickle names, and that was not imported."""

    name: str


@dataclass(frozen=True)
class Record:
    """An object that a pickle describes, and that was not constructed.

    `content` is its attributes, entries or constructor's arguments.
    """

    class_name: str
    content: Any

    def __hash__(self) -> int:
        return hash(self.class_name)


def make_dict(entries: list[tuple[Any, Any]], is_ordered: bool, attributes: Any) -> dict[Any, Any]:
    def hashable(key: Any) -> Any:
        if isinstance(key, list | tuple):
            return tuple(map(hashable, key))
        return Record("builtins.dict", key) if isinstance(key, dict) else key

    made = (OrderedDict if is_ordered else dict)((hashable(key), value) for key, value in entries)
    # Any other attribute could hide one of the dict's own methods.
    if isinstance(attributes, dict) and "_metadata" in attributes:
        vars(made)["_metadata"] = attributes["_metadata"]
    return made


def int_from_bytes(digits: bytes) -> int:
    return int.from_bytes(digits, "little", signed=True)


def int_to_bytes(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
