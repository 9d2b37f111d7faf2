"""Hooks on a model while it runs one packed batch, whichever `compute_loss` calls it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainio.errors import UsageError
from trainio.transformers._batches import Batch
from trainio.transformers._probe import core_of, text_config_of

BOUNDARIES = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")


@contextmanager
def requiring_boundaries(model: Any, batch: Batch, keys: Sequence[str]) -> Iterator[None]:
    """Refuses a pass over `batch` that lacks one of `keys`, or has what would override them."""
    core, (num_rows, width) = core_of(model), batch["input_ids"].shape
    backbone, is_checked = _backbone_of(core), False

    def check(module: Any, args: Sequence[Any], kwargs: Batch) -> None:
        nonlocal is_checked
        if is_checked and module is not model:
            return
        is_checked = True
        names = inspect.signature((core if module is model else module).forward).parameters
        given = dict(zip(names, args, strict=False)) | kwargs
        given = {key: it for key, it in given.items() if it is not None}
        tokens = given.get("input_ids", given.get("inputs_embeds"))
        # A caller may shift the batch itself, or also run batches of its own.
        if tokens is None or tokens.shape[:2] not in [(num_rows, width), (num_rows, width - 1)]:
            return
        faults = [f"no `{key}`" for key in keys if key in batch and key not in given]
        if "attention_mask" in given and given["attention_mask"].dim() == 2:
            faults.append("an `attention_mask`")
        if given.get("use_cache", getattr(text_config_of(core), "use_cache", False)):
            faults.append("a cache")
        if faults:
            raise UsageError(
                f"`compute_loss` ran the model with {' and '.join(faults)}, so packed samples "
                "would see each other",
                hint="call `model(**inputs)`, taking out only `labels`; or pack with `--unpacked`",
            )

    # A hook inside a compiled model would be compiled again for each batch.
    is_compiled = hasattr(model, "_orig_mod") or model._compiled_call_impl is not None
    with ExitStack() as hooks:
        for module in {model} if is_compiled else {model, backbone}:
            hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        yield


@contextmanager
def balancing_without_padding(model: Any, find_real: Callable[[], torch.Tensor]) -> Iterator[None]:
    """Takes padding out of the router logits, which no attention mask does for packs."""

    def strip(module: Any, args: Any, outputs: Any) -> None:
        logits = getattr(outputs, "router_logits", None)
        if logits and (is_real := find_real()).any():
            outputs["router_logits"] = tuple(
                it.flatten(0, -2)[is_real.to(it.device)] if _is_by_token(it, is_real) else it
                for it in logits
            )

    with ExitStack() as hooks:
        if hasattr(text_config_of(model), "output_router_logits"):
            hooks.enter_context(_backbone_of(core_of(model)).register_forward_hook(strip))
        yield


def _backbone_of(core: Any) -> Any:
    """The model without its head. The `base_model` of a few is the whole model."""
    base = getattr(core, "base_model", core)
    return getattr(core, "model", core) if base is core and hasattr(core, "lm_head") else base


def _is_by_token(logits: Any, tokens: torch.Tensor) -> bool:
    return torch.is_tensor(logits) and logits.shape[:-1].numel() == len(tokens)
