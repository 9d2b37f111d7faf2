"""Attention on packed rows that skips the blocks between their sequences.

Under `sdpa`, transformers keeps sequences apart with a T x T mask, and a CPU works through all of
it. Only the blocks on the diagonal count, so they are run one by one, each with its part of the
model's own mask. That leaves sliding windows and chunks as they are. On a GPU each new shape may
cost a kernel plan, so rows stay whole there.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

# Shorter sequences share a block, because a call costs more than their part of the mask.
_MIN_BLOCK = 128


def in_blocks(model: Any, rows: list[list[int]]) -> dict[str, Any]:
    """The keywords that make `model` attend block by block, on rows of sequences this long."""
    is_sdpa = model.config.get_text_config()._attn_implementation == "sdpa"
    if not (is_sdpa and model.device.type == "cpu" and model.is_backend_compatible()):
        return {}
    _register()
    return {"trainio_blocks": tuple(map(_blocks, rows))}


def _blocks(lengths: list[int]) -> tuple[int, ...]:
    blocks = [0]
    for length in lengths:
        if blocks[-1] >= _MIN_BLOCK:
            blocks.append(0)
        blocks[-1] += length
    return tuple(blocks)


@cache
def _register() -> None:
    # It stays, since a checkpointed layer runs again in the backward pass. Calls that lack the
    # keyword are passed on unchanged.
    AttentionInterface.register("sdpa", partial(_attend, AttentionInterface()["sdpa"]))


def _attend(
    sdpa: Callable[..., tuple[Tensor, None]],
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    trainio_blocks: Sequence[Sequence[int]] = (),
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if (
        all(len(it) < 2 for it in trainio_blocks)
        or args
        or attention_mask is None
        or attention_mask.shape != (len(trainio_blocks), 1, *[sum(trainio_blocks[0])] * 2)
        or kwargs.get("position_bias") is not None
    ):
        return sdpa(module, query, key, value, attention_mask, *args, **kwargs)
    outputs = []
    rows = (torch.split(it, 1) for it in (attention_mask, query, key, value))
    for lengths, row_mask, *row in zip(trainio_blocks, *rows, strict=True):
        start, parts = 0, (torch.split(it, list(lengths), dim=2) for it in row)
        for length, *block in zip(lengths, *parts, strict=True):
            mask = row_mask[..., start : start + length, start : start + length]
            # Without a mask, the kernel also skips the upper half of the block.
            if mask.dtype == torch.bool and torch.equal(mask, torch.ones_like(mask).tril()):
                outputs.append(sdpa(module, *block, None, **kwargs | {"is_causal": True})[0])
            else:
                outputs.append(sdpa(module, *block, mask, **kwargs)[0])
            start += length
    return torch.cat(outputs, dim=1).view(len(query), -1, *outputs[0].shape[2:]), None
