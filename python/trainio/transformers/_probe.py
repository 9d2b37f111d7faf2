"""Finds out whether a model keeps the samples of a pack apart, by running it.

A sample's outputs must not change when the sample before it does. They need not be equal to the
bit: experts and quantised layers round differently when other tokens change. So that noise is
measured too, by changing another row of a batch, which no model lets a sample see.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainio._packed import PackedDataset
from trainio.errors import UnsupportedError
from trainio.transformers._batches import Batch, Served

_LENGTH = 4
_NUM_TRIALS = 4


def core_of(model: Any) -> Any:
    """The model inside any wrappers of PEFT, DDP, FSDP, DeepSpeed and `torch.compile`."""
    for name in ("_orig_mod", "module"):
        if isinstance(inner := getattr(model, name, None), torch.nn.Module):
            return core_of(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def taken_by(model: Any, batch: Batch) -> Batch:
    """`batch` without the keys for which the model has no parameter."""
    parameters = inspect.signature(core_of(model).forward).parameters
    if any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
        return batch
    return {key: value for key, value in batch.items() if key in parameters}


def remedy_if_packed(dataset: Served) -> str | None:
    """If the dataset's batches join samples in one row, how to get batches that do not."""
    if isinstance(dataset, PackedDataset):
        return "pack with `--unpacked`, which gives each sample a row of its own"
    if dataset._native.is_flattened:
        return "build the dataset without the options that keep its documents apart"
    return None


def check_keeps_apart(model: Any, vocab_size: int, device: torch.device, remedy: str) -> None:
    """Refuses a model whose packed samples see each other. Every rank runs the same passes."""
    generator = torch.Generator().manual_seed(0)
    sample, *others = torch.randint(vocab_size, (_NUM_TRIALS + 2, _LENGTH), generator=generator)
    name = type(core_of(model)).__name__
    with _undisturbed(model, device):
        rows = [_outputs(model, {"input_ids": torch.stack([it, sample])}, device) for it in others]
        try:
            packs = [_outputs(model, _pack(it, sample), device) for it in others]
        except (ValueError, TypeError, RuntimeError, ImportError) as error:
            message = f"`{name}` cannot run packed samples: {error}"
            raise UnsupportedError(message, hint=remedy) from error
    noise = max((it - rows[0]).norm() for it in rows[1:])
    change = min((it - packs[0]).norm() for it in packs[1:])
    if change > 4 * noise + 1e-6 * packs[0].norm():
        raise UnsupportedError(
            f"`{name}` does not keep packed samples apart: in a trial, the outputs for one sample "
            "changed with the sample before it",
            hint=remedy,
        )


def _pack(first: torch.Tensor, second: torch.Tensor) -> Batch:
    offsets = torch.arange(3, dtype=torch.int32) * _LENGTH
    return {
        "input_ids": torch.cat([first, second])[None],
        "position_ids": torch.arange(_LENGTH).repeat(2)[None],
        "seq_idx": torch.arange(2, dtype=torch.int32).repeat_interleave(_LENGTH)[None],
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": _LENGTH,
        "max_length_k": _LENGTH,
    }


def _outputs(model: Any, batch: Batch, device: torch.device) -> torch.Tensor:
    """What the model computes for each token of the last sample."""
    batch = {key: it.to(device) if torch.is_tensor(it) else it for key, it in batch.items()}
    # A classifier's logits are those of one token.
    is_pooled = type(core_of(model)).__name__.endswith("ForSequenceClassification")
    options = {"use_cache": False} | ({"output_hidden_states": True} if is_pooled else {})
    outputs = model(**taken_by(model, batch | options))
    if isinstance(outputs, dict):
        outputs = outputs["hidden_states"][-1] if is_pooled else outputs["logits"]
    values: torch.Tensor = outputs if torch.is_tensor(outputs) else outputs[0]
    return values[-1, -_LENGTH:].float()


@contextmanager
def _undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """Turns dropout and gradients off, and then puts the modes and random states back."""
    modes = [(module, module.training) for module in model.modules()]
    devices = [device] if device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode
