"""Loads a transformers model from any source, without running the source's code."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainio import _cache
from trainio._extras import require
from trainio._native import __version__
from trainio._values import StrPath, log_notes, logger
from trainio.checkpoint import convert
from trainio.connectors._connector import origin_of
from trainio.connectors._convert import export_native
from trainio.errors import DataError, UnsupportedError, UsageError
from trainio.storage import as_path

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_SHORT_NAMES = {None: "auto", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def import_transformers(*, with_torch: bool = True) -> Any:
    """transformers installs without torch, and then has tokenizers but no models."""
    needed_by = "building a model" if with_torch else "reading a tokenizer"
    transformers = require("transformers", needed_by=needed_by, install="trainio[transformers]")
    if with_torch:
        require("torch", needed_by=needed_by, install="trainio[transformers]")
    return transformers


def load(
    source: StrPath,
    *,
    dtype: Any = None,
    adapter: StrPath | None = None,
    base: StrPath | None = None,
    **options: Any,
) -> Any:
    """A transformers model on the CPU, in evaluation mode, with every weight from the source.

    What transformers cannot read itself is first converted, or merged, into the cache.

    Args:
        source: A Hugging Face model or PEFT adapter (a folder or `hf://org/name[@revision]`), or a
            checkpoint or adapter of NeMo, Bridge or Megatron.
        dtype: The weights' type. By default, the one that they are stored in.
        adapter: A PEFT adapter to merge into the source.
        base: For a source that is an adapter, its base if that is not where the adapter says.
        options: Those of `export_checkpoint`, such as `step` and `config`.
    """
    transformers = import_transformers()
    dtype = None if dtype is None else str(dtype).removeprefix("torch.")
    with ExitStack() as held:
        folder = _open(source, held, dtype, base, options)
        if adapter is not None:
            folder = _converted(folder, origin_of(adapter).or_hub().fetch_model(), dtype, held)
        elif not isinstance(folder, Path):
            folder = _converted(folder, None, dtype, held)
        model, found = _model_class(transformers, folder).from_pretrained(
            folder,
            dtype=_SHORT_NAMES.get(dtype, dtype),
            output_loading_info=True,
            trust_remote_code=False,
        )
    if missing := sorted(found["missing_keys"]):
        raise DataError(
            f"`{source}` lacks {len(missing)} of the model's weights: {', '.join(missing[:5])}",
            hint="check that its config and its weights are of the same model",
        )
    if unused := sorted(found["unexpected_keys"]):
        logger.warning("%s: the model does not use %s", source, ", ".join(unused))
    return model.eval()


def _open(
    source: StrPath,
    held: ExitStack,
    dtype: str | None,
    base: StrPath | None,
    options: dict[str, Any],
) -> StrPath:
    """A Hugging Face folder with the source's whole model."""
    folder = as_path(origin_of(source).or_hub().fetch_model())
    held.enter_context(_cache.hold(folder))
    if (folder / _ADAPTER_CONFIG).exists():
        base = base or _base_of(folder)
        if (as_path(origin_of(base).or_hub().fetch_settings()) / _ADAPTER_CONFIG).exists():
            raise UsageError(f"the base `{base}` of `{source}` is itself an adapter")
        # The base keeps its type, so that merged weights are rounded once.
        return _converted(_open(base, held, None, None, options), folder, dtype, held)
    if base is not None:
        options = options | {"base": base}
    if not (folder / _CONFIG).exists():
        report = export_native(folder, None, dtype=dtype, **options)
        held.enter_context(_cache.hold(report["path"]))
        log_notes(source, report["notes"])
        return Path(report["path"])
    if options:
        raise UsageError(
            f"`{source}` is a whole Hugging Face model, and has no use for `{min(options)}`"
        )
    return folder


def _base_of(adapter: StrPath) -> str:
    config = _read_json(as_path(adapter) / _ADAPTER_CONFIG)
    if not (name := config.get("base_model_name_or_path")):
        raise UsageError(f"the adapter `{adapter}` does not name its base", hint="pass `base`")
    is_pinned = config.get("revision") and origin_of(name).or_hub().is_on_hub
    return f"{name}@{config['revision']}" if is_pinned else str(name)


def _converted(model: StrPath, adapter: StrPath | None, dtype: str | None, held: ExitStack) -> Path:
    """A local copy of the model in the cache, with the adapter merged in."""
    parts = {
        "source": _cache.fingerprint(model),
        "adapter": adapter and _cache.fingerprint(adapter),
        "options": {"dtype": dtype},
        "converter": __version__,
    }
    result = held.enter_context(_cache.result(f"{adapter or model} loaded", parts))
    if not result.cached:
        convert(model, result.aside, merge_adapter=adapter, dtype=dtype)
        result.finish()
    return Path(result.path)


def _model_class(transformers: Any, folder: StrPath) -> Any:
    """The transformers class for a config. Configs that would fetch or run code are refused."""
    config = _read_json(Path(folder, _CONFIG))
    for key, value in _fields(config):
        # Both can make transformers download kernels and run them.
        if value and (
            key == "quantization_config" or ("_implementation" in key and "/" in str(value))
        ):
            raise UnsupportedError(
                f"`{folder}` sets `{key}`, which may run code from the Hub",
                hint="load a model that you trust with transformers itself",
            )
    name = next(iter(config.get("architectures") or []), None)
    kind = getattr(transformers, str(name), None) if name else transformers.AutoModel
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if config.get("model_type") not in transformers.CONFIG_MAPPING or (name and not is_model):
        raise UnsupportedError(
            f"transformers has no model `{name or config.get('model_type')}`, and the code that "
            f"comes with `{folder}` is never run",
            hint="upgrade transformers, or load a model that you trust with transformers itself",
        )
    return kind


def _fields(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield key, value
        if isinstance(value, dict):
            yield from _fields(value)


def _read_json(file: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise DataError(f"`{file}` is not a JSON object: {error}") from None
