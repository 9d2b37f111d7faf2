"""What a step records about transformers and PEFT models, so that it converts to their folders."""

import copy
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from trainio._values import logger
from trainio.checkpoint._load import clean_names

Record = dict[str, Any]


def records(parts: Mapping[str, nn.Module]) -> list[Record]:
    """A record for each outermost model of transformers or PEFT in the modules of a state."""
    found = []
    for name, part in parts.items():
        for inside, model in _outermost(part):
            path = ".".join(filter(None, [name, clean_names(part, [inside])[inside]]))
            try:
                found.append({"path": path, **_record(model)})
            except Exception as error:
                # A restore needs no config, so the step is worth saving without one.
                logger.warning("the config of `%s` cannot be saved: %s", path, error)
    return found


def to_json(of_ranks: Iterable[list[Record]]) -> str | None:
    """The records of all ranks as one. Each pipeline stage knows only its own tensors."""
    joined: dict[str, Record] = {}
    for record in (record for held in of_ranks for record in held):
        first = joined.setdefault(record["path"], record)
        if first["adapter"] and record["adapter"]:
            changed = {*first["adapter"]["changed"], *record["adapter"]["changed"]}
            first["adapter"]["changed"] = sorted(changed)
    return json.dumps(list(joined.values())) if joined else None


def _is_a(model: object, module: str, name: str) -> bool:
    """Tests for a class without importing its library."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _is_peft(model: object) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def _is_transformers(model: object) -> bool:
    return _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def _outermost(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    if _is_peft(module) or _is_transformers(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, f"{path}.{name}" if path else name)


def _record(model: Any) -> Record:
    base = model.get_base_model() if _is_peft(model) else model
    files, adapter = {}, None
    if _is_transformers(base):
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__.removeprefix("FSDP")]
        files["config.json"] = config.to_json_string()
        if base.can_generate() and getattr(base, "generation_config", None) is not None:
            files["generation_config.json"] = base.generation_config.to_json_string()
    if _is_peft(model) or getattr(model, "_hf_peft_config_loaded", False):
        # PEFT has a property where transformers has a method.
        active = list(model.active_adapters if _is_peft(model) else model.active_adapters())
        files["adapter_config.json"] = _adapter_config(model.peft_config[active[0]], base)
        adapter = {"active": active, "changed": _changed(model, base)}
    return {"files": files, "adapter": adapter}


def _adapter_config(config: Any, base: Any) -> str:
    """The text that PEFT's `save_pretrained` would write."""
    settings = config.to_dict() | {"inference_mode": True}
    if config.base_model_name_or_path is None:
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        kind = next(it for it in type(base).__mro__ if not it.__name__.startswith("FSDP"))
        classes = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        settings["auto_mapping"] = classes
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted)


def _changed(model: nn.Module, base: Any) -> list[str]:
    """The names of the parameters that may no longer be those of the published base model."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    resized: set[int] = set()
    if _is_transformers(base) and _is_resized(base):
        layers = filter(None, [base.get_input_embeddings(), base.get_output_embeddings()])
        resized = {id(it) for layer in layers for it in layer.parameters()}
    # With `modules_to_save`, the trained copy takes the original's place.
    names = [
        name
        for name, it in parameters.items()
        if (it.requires_grad or id(it) in resized) and ".original_module." not in name
    ]
    return sorted(clean_names(model, names).values())


def _is_resized(base: Any) -> bool:
    """Whether the vocabulary differs from that of the folder or cached Hub model it came from."""
    if not base.name_or_path:
        return False
    try:
        find = sys.modules["transformers.utils"].cached_file
        file = find(base.name_or_path, "config.json", local_files_only=True)
        original = json.loads(Path(file).read_bytes())
    except (OSError, TypeError, ValueError):
        return False
    size = (original.get("text_config") or original).get("vocab_size")
    return size not in (None, getattr(base.config.get_text_config(), "vocab_size", None))
