"""Checks that tensors that were saved tied are still tied, and the reverse."""

from collections.abc import Iterable

import torch

from trainio._values import logger
from trainio.checkpoint._parts import memory_key
from trainio.checkpoint._values import Tensor
from trainio.errors import DataError


def check(pairs: Iterable[tuple[str, torch.Tensor, Tensor]], *, may_untie: bool) -> None:
    """Takes the name, the live tensor and the saved tensor of everything that will be filled.

    A broken tie is not mended here, because an optimizer or a DDP wrapper may already hold the
    parameter that would be dropped.
    """
    by_source: dict[int, tuple[str, object]] = {}
    by_target: dict[object, tuple[str, Tensor]] = {}
    for name, target, source in pairs:
        if not source.num_bytes:
            continue
        key = memory_key(target)
        first, first_key = by_source.setdefault(source._native.identity, (name, key))
        if first_key != key:
            message = f"`{name}` was saved tied to `{first}`, and is now a tensor of its own"
            if not may_untie:
                raise DataError(
                    message,
                    hint="tie them again before the restore, as with `model.tie_weights()` after "
                    "`to_empty()`, or pass `strict=False` to give each a copy",
                )
            logger.warning("%s", message)
        first, first_source = by_target.setdefault(key, (name, source))
        is_same = first_source._native.identity == source._native.identity
        if not is_same and not first_source._native.equals(source._native):
            message = f"`{name}` is tied to `{first}`, and was saved with other values"
            if not may_untie:
                raise DataError(message, hint="untie them, or leave one out of this restore")
            logger.warning("%s", message)
