"""Torch's memory as buffers that Rust reads and fills."""

import ctypes
import sys
from importlib import import_module
from typing import Any

import torch

from trainio._native import checkpoint as native
from trainio.checkpoint._values import Tensor
from trainio.errors import UnsupportedError

_BOUNCE_BYTES = 32 << 20
# `DTensor` became public in torch 2.5.
_IS_PUBLIC = not torch.__version__.startswith("2.4.")
_DTENSOR_MODULE = "torch.distributed.tensor" if _IS_PUBLIC else "torch.distributed._tensor"


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"torch {torch.__version__} has no type `{name}`")
    return dtype


def is_dense_on_host(tensor: torch.Tensor) -> bool:
    """Whether its elements are plain bytes in row-major order at `data_ptr()`."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def buffer_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a tensor that is dense on the host."""
    if tensor.nbytes == 0:
        return memoryview(bytearray())
    if tensor.untyped_storage().nbytes() < tensor.nbytes:
        raise UnsupportedError("a tensor's storage has been freed, as FSDP does between steps")
    # Going through NumPy would forbid resizing the storage from then on.
    array: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def wrap(tensor: torch.Tensor) -> Tensor:
    """A lazy tensor over this one's memory, or over a copy if that is not dense on the host."""
    if not is_dense_on_host(tensor):
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return Tensor(native.Tensor(str(tensor.dtype), list(tensor.shape), buffer_of(tensor)))


def is_dtensor(value: object) -> bool:
    # No value can be one before the module is imported, which takes a while.
    module = sys.modules.get(_DTENSOR_MODULE)
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def _chunks(tensor: Any) -> list[Any]:
    """The chunks of a `DTensor` that this rank holds, as torch's own checkpoints place them."""
    if hasattr(tensor, "__create_chunk_list__"):
        return list(tensor.__create_chunk_list__())
    # Torch 2.4 lacks that method.
    helpers = import_module("torch.distributed.checkpoint.planner_helpers")
    return [helpers._create_chunk_from_dtensor(tensor)]


def local_share(tensor: Any) -> tuple[torch.Tensor, list[int]]:
    """This rank's shard of a `DTensor`, and its offsets in the full tensor."""
    chunks, local = _chunks(tensor), tensor.detach().to_local()
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    if is_partial or len(chunks) != 1 or (local.numel() and chunks[0].sizes != local.shape):
        raise UnsupportedError(f"a DTensor placed as {tensor.placements} is not one box on a rank")
    return local, list(chunks[0].offsets)


def read(source: Tensor, device: Any) -> torch.Tensor:
    target = torch.empty(source.shape, dtype=torch_dtype(source.dtype), device=device)
    fill(target, source)
    return target


def read_like(like: torch.Tensor, source: Tensor) -> torch.Tensor:
    """Reads `source` in its own dtype, with the device and sharding of `like`."""
    target = torch.empty_like(like, dtype=torch_dtype(source.dtype))
    fill(target, source)
    return target


@torch.no_grad()
def fill(target: torch.Tensor, source: Tensor) -> None:
    """Read `source` into the memory of a tensor of its shape, on any device and of any type."""
    stored, dtype = source._native, torch_dtype(source.dtype)
    if is_dtensor(target):
        target, offsets = local_share(target)
        if target.numel():
            stored = stored.slice(offsets, list(target.shape))
    if target.numel() == 0 or target.is_meta:
        return
    if is_dense_on_host(target) and target.dtype == dtype:
        stored.read_into(buffer_of(target))
        if not target.is_inference():
            torch.autograd.graph.increment_version(target)
        return
    bounce = torch.empty(min(stored.num_bytes, _BOUNCE_BYTES), dtype=torch.uint8, device="cpu")
    for offsets, sizes in stored.blocks(_BOUNCE_BYTES):
        block = stored.slice(offsets, sizes)
        landing = bounce[: block.num_bytes]
        block.read_into(buffer_of(landing))
        box = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
        target[box].copy_(landing.view(dtype).view(sizes))
