"""This process's rank, and collective calls. Without a process group, torch is not loaded."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from trainio.errors import UsageError

T = TypeVar("T")


def _group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    is_grouped = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_grouped else None


def rank() -> int:
    return int(group.get_rank()) if (group := _group()) else 0


def size() -> int:
    return int(group.get_world_size()) if (group := _group()) else 1


def gather(work: Callable[[], T]) -> list[T]:
    """Every rank's result. If any rank fails, all raise."""
    if size() == 1:
        return [work()]
    from trainio.checkpoint._ranks import Ranks

    return Ranks(None, alone=False).gather(work)


def from_first(work: Callable[[], T]) -> T:
    """The result of rank 0, which alone does the work."""
    results: list[Any] = gather(work if rank() == 0 else lambda: None)
    first: T = results[0]
    return first


def sync_model(model: Any) -> None:
    """Gives every rank the parameters and buffers of rank 0."""
    if size() == 1:
        return
    import torch

    group = _group()
    device = torch.device("cuda") if group.get_backend() == "nccl" else None
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    _check_alike(gather(lambda: {name: (it.shape, it.dtype) for name, it in tensors.items()}))
    with torch.no_grad():
        for tensor in tensors.values():
            staged = tensor.detach().to(device or tensor.device).contiguous()
            group.broadcast(staged, 0)
            tensor.copy_(staged)


def _check_alike(layouts: list[dict[str, Any]]) -> None:
    # A broadcast between mismatched tensors aborts the process or hangs.
    for other, layout in enumerate(layouts):
        if list(layout.items()) != list(layouts[0].items()):
            odd = sorted(name for name, _ in layout.items() ^ layouts[0].items())
            where = f"`{odd[0]}`" if odd else "the order of their tensors"
            raise UsageError(f"the models of ranks 0 and {other} differ in {where}")
