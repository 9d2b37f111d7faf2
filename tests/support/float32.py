"""Asks the installed transformers which tensors of a model it loads in float32."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from support import oracle


def classes_of(model_type: str) -> list[Any]:
    """The models that transformers can build from a config of this type."""
    transformers = oracle("transformers")
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        module = __import__(
            config_class.__module__.replace(".configuration_", ".modeling_"), fromlist=["*"]
        )
    except ImportError:  # A type with no model of its own, or one that needs another library.
        return []
    return [
        it
        for it in vars(module).values()
        if isinstance(it, type)
        and issubclass(it, transformers.PreTrainedModel)
        and it.config_class is config_class
        and "PreTrained" not in it.__name__
    ]


def build(model_class: Any, **fields: Any) -> Any:
    """The model with no memory, made as `from_pretrained(dtype=bfloat16)` makes it."""
    torch = oracle("torch")
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        config = model_class.config_class(**fields)
        return model_class._from_config(config, dtype=torch.bfloat16)


def tensors_of(model: Any) -> Iterator[tuple[str, list[str], set[str]]]:
    """One float tensor of each kind: its name, its stored names, and the casts that it escapes."""
    torch, loading = oracle("torch"), oracle("transformers.core_model_loading")
    mapping = oracle("transformers.conversion_mapping").get_model_conversion_mapping
    steps = [it for it in mapping(model, add_legacy=False) if type(it) is not loading.PrefixChange]
    steps = [it.reverse_transform() for it in reversed(steps)]
    renamings = [it for it in steps if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in steps if isinstance(it, loading.WeightConverter)]
    by_source = {source: it for it in converters for source in it.source_patterns}
    plans = {it: model._get_dtype_plan(getattr(torch, it)) for it in ("bfloat16", "float16")}
    patterns = {it: loading.build_glob_alternation(list(plans[it]))[0] for it in plans if plans[it]}
    seen = set()
    for name, tensor in model.state_dict().items():
        kind = re.sub(r"\d+\.", "", name)
        if kind in seen or not tensor.is_floating_point():
            continue
        seen.add(kind)
        first, source = loading.apply_converters(name, converters)
        targets = by_source[source].target_patterns if source else [""]
        stored = [first.replace(targets[0], it).replace("*", "0") for it in targets]
        escapes = {it for it, pattern in patterns.items() if pattern.search(name)}
        if tensor.dtype == torch.float32:
            escapes = set(plans)
        yield name, [loading.apply_renamings(it, renamings) for it in stored], escapes
