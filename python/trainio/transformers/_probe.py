"""Finds out how a model treats packed samples and labels, by running it.

A sample's outputs must not change when the sample before it does, and must be those that it has
alone. They need not be equal to the bit: experts and quantised layers round differently when other
tokens change. So that noise is measured too, by changing another row of a batch, which no model
lets a sample see. Every rank runs the same passes.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainio._packed import PackedDataset
from trainio.errors import UnsupportedError
from trainio.transformers._batches import IGNORED, Batch, Served

_LENGTH = 4
_NUM_TRIALS = 4
# Running statistics are smaller than this. Larger buffers are tables or quantised weights.
_MAX_STATISTICS = 2**16


def core_of(model: Any) -> Any:
    """The model inside any wrappers of PEFT, DDP, FSDP, DeepSpeed and `torch.compile`."""
    for name in ("_orig_mod", "module"):
        if isinstance(inner := getattr(model, name, None), torch.nn.Module):
            return core_of(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_config_of(model: Any) -> Any:
    """The configuration of the language model, or None."""
    config: Any = getattr(core_of(model), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def has_square_mask(model: Any) -> bool:
    """Whether attention costs the square of a row, whatever sequences the row holds."""
    return getattr(text_config_of(model), "_attn_implementation", None) in (None, "sdpa", "eager")


def taken_by(model: Any, batch: Batch) -> Batch:
    """`batch` with the keys that the model has parameters for, and positions in its form."""
    core, ids = core_of(model), batch["input_ids"]
    parameters = inspect.signature(core.forward).parameters
    if "position_ids" not in batch:
        if (it := parameters.get("position_ids")) and it.default is it.empty:
            batch = batch | {"position_ids": torch.ones_like(ids).cumsum(1) - 1}
    elif "attention_mask" not in batch and _has_image_positions(core):
        # These models look for boundaries only in a row before those of time, height and width.
        batch = batch | {"position_ids": batch["position_ids"].expand(4, *ids.shape)}
    if any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
        return batch
    return {key: value for key, value in batch.items() if key in parameters}


def _has_image_positions(core: Any) -> bool:
    rotary = getattr(text_config_of(core), "rope_parameters", None) or {}
    return "mrope_section" in rotary and hasattr(core.config, "vision_config")


def remedy_if_packed(dataset: Served) -> str | None:
    """If the dataset's batches join samples in one row, how to get batches that do not."""
    if isinstance(dataset, PackedDataset):
        return "pack with `--unpacked`, which gives each sample a row of its own"
    if dataset._native.is_flattened:
        return "build the dataset without the options that keep its documents apart"
    return None


def check_keeps_apart(model: Any, vocab_size: int, device: torch.device, remedy: str) -> None:
    """Refuses a model that treats a packed sample otherwise than the same sample alone."""
    if fault := _fault(model, vocab_size, device, _pack):
        raise UnsupportedError(f"`{type(core_of(model)).__name__}` {fault}", hint=remedy)


def positions_suffice(model: Any, vocab_size: int, device: torch.device, num_rows: int) -> bool:
    """Whether `position_ids` alone keep samples apart, in a batch of this many rows."""

    def rows(first: Tensor, second: Tensor) -> Batch:
        pack = _pack(first, second)
        return {key: pack[key].repeat(num_rows, 1) for key in ("input_ids", "position_ids")}

    return _fault(model, vocab_size, device, rows) is None


def scores_first_label(model: Any, vocab_size: int, device: torch.device) -> bool:
    """Whether the model's loss depends on the first label, which a shift would drop."""
    ids = _samples(vocab_size)[:1]
    losses = []
    with _undisturbed(model, device):
        for step in (0, 0, 1, 2):
            labels = ids.clone()
            labels[0, 0] = (labels[0, 0] + step) % vocab_size
            outputs = _run(model, {"input_ids": ids, "labels": labels}, device)
            if isinstance(outputs, tuple | list):
                outputs = outputs[0]
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            losses.append(float(loss) if torch.is_tensor(loss) and loss.numel() == 1 else 0.0)
    noise, *changes = (abs(it - losses[0]) for it in losses[1:])
    return max(changes) > 4 * noise + 1e-4 * abs(losses[0])


def _fault(
    model: Any, vocab_size: int, device: torch.device, pack: Callable[[Tensor, Tensor], Batch]
) -> str | None:
    sample, *others = _samples(vocab_size)
    with _undisturbed(model, device):
        # Some layers run other code in training. The comparisons after this need dropout off.
        for is_training in (True, False):
            model.train(is_training)
            pairs = ({"input_ids": torch.stack([it, sample])} for it in others)
            rows = [_outputs(model, it, device) for it in pairs]
            try:
                packs = [_outputs(model, pack(it, sample), device) for it in others]
            except torch.cuda.OutOfMemoryError:
                raise
            except (ValueError, TypeError, RuntimeError, ImportError) as error:
                return f"cannot run packed samples: {error}"
            noise = 4 * max((it - rows[0]).norm() for it in rows[1:])
            if min((it - packs[0]).norm() for it in packs[1:]) > noise + 1e-6 * packs[0].norm():
                return (
                    "does not keep packed samples apart: in a trial, the outputs for one sample "
                    "changed with the sample before it"
                )
        batch = {"input_ids": sample[None]}
        alone = _outputs(model, batch, device)
        numbered = _outputs(model, batch | {"position_ids": torch.arange(_LENGTH)[None]}, device)
    # A row of another shape is rounded otherwise, so it gets a wider margin.
    if (numbered - alone).norm() > noise + 1e-3 * alone.norm() or (
        (packs[0] - alone).norm(dim=-1) > noise + 0.1 * alone.norm(dim=-1)
    ).all():
        return (
            "misreads the positions of packed samples: in a trial, the outputs for a sample were "
            "not those that it has alone"
        )
    return None


def _samples(vocab_size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (_NUM_TRIALS + 2, _LENGTH), generator=generator)


def _pack(first: Tensor, second: Tensor) -> Batch:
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


def _outputs(model: Any, batch: Batch, device: torch.device) -> Tensor:
    """What the model computes for each token of the last sample, or else that sample's loss."""
    core = core_of(model)
    # A classifier's logits are those of one token.
    is_pooled = type(core).__name__.endswith("ForSequenceClassification")
    if is_pooled:
        batch = batch | {"output_hidden_states": True}
    elif not isinstance(core, PreTrainedModel):
        labels = torch.full_like(batch["input_ids"], IGNORED)
        labels[-1, 1 - _LENGTH :] = batch["input_ids"][-1, 1 - _LENGTH :]
        batch = batch | {"labels": labels}
    outputs = _run(model, batch, device)
    if isinstance(outputs, dict):
        outputs = outputs["hidden_states"][-1:] if is_pooled else list(outputs.values())
    found = [it for it in ([outputs] if torch.is_tensor(outputs) else outputs) if it is not None]
    by_token = (it[-1, -_LENGTH:] for it in found if torch.is_tensor(it) and it.dim() == 3)
    values: Tensor = next(by_token, found[0])
    return torch.atleast_2d(values).float()  # type: ignore[no-any-return,no-untyped-call]


def _run(model: Any, batch: Batch, device: torch.device) -> Any:
    """One pass. All draw the same random numbers, so they drop the same values out."""
    batch = {key: it.to(device) if torch.is_tensor(it) else it for key, it in batch.items()}
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return model(**taken_by(model, batch | {"use_cache": False}))


@contextmanager
def _undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """Turns dropout and gradients off, and then puts modes, statistics and random states back."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(it, it.clone()) for it in model.buffers() if it.numel() < _MAX_STATISTICS]
    try:
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        for buffer, values in buffers:
            buffer.data.copy_(values)
