"""Runs Megatron-Bridge on the CPU with the layers that it builds under Transformer Engine.

A job either imports a Hugging Face folder (`source`) with Bridge's own code, after overriding
`fields` of its config, or loads a checkpoint (`load`) with Bridge's loader at parallel `sizes`.
It saves the model in `save` with `save_megatron_model`, and the logits of its `inputs` beside that.
A job that fails leaves `error.txt` there, and the others go on.
"""

import copy
import functools
import inspect
import json
import multiprocessing
import os
import re
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

from without_gpu import patch_megatron_core, start_rank

BRIDGES = """
    deepseek.deepseek_v3 gemma.gemma3 gemma.gemma4 gemma_vl.gemma3_vl glm.glm45 glm.glm47_flash
    gpt_oss.gpt_oss kimi.kimi llama.llama minimax_m2.minimax_m2 ministral3.ministral3
    nemotronh.nemotron_h olmoe.olmoe qwen.qwen2 qwen.qwen3 qwen.qwen3_next qwen.qwen35
    qwen_vl.qwen25_vl qwen_vl.qwen3_vl qwen_vl.qwen35_vl
"""
# These choose kernels that a CPU has. The saved config keeps the choices that it came with.
ON_CPU = {
    "use_cpu_initialization": True,
    "perform_initialization": False,
    "moe_token_dispatcher_type": "allgather",
    "moe_grouped_gemm": False,
    "moe_shared_expert_overlap": False,
    "persist_layer_norm": False,
    "gdn_kernel_backend": "torch",
}


def bridge(module):
    return import_module(f"megatron.bridge.{module}")


def import_bridge():
    """Imports the families' modules without the package roots, which import every GPU package."""
    import stand_ins
    import torch

    stand_ins.stand_in_for_transformer_engine()
    stand_ins.stand_in_for_recurrent_kernels()
    for name in (
        "",
        ".models",
        ".models.deepseek",
        ".models.kimi",
        ".models.qwen",
        ".models.gemma_vl",
    ):
        package = ModuleType(f"megatron.bridge{name}")
        package.__path__ = list(find_spec(package.__name__).submodule_search_locations)
        parent, _, leaf = package.__name__.rpartition(".")
        sys.modules[package.__name__] = package
        setattr(sys.modules[parent], leaf, package)
    bridge("peft.adapter_wrapper"), bridge("peft.lora_merge")
    absent = MagicMock()
    absent.pytorch.Linear = absent.pytorch.ops.Sequential = type("Absent", (torch.nn.Module,), {})

    def import_without(user, *names):
        sys.modules.update(dict.fromkeys(names, absent))
        bridge(user)
        for name in names:
            del sys.modules[name]

    import_without("peft.lora_layers", "transformer_engine", "transformer_engine.pytorch")
    models = bridge("models")
    models.GPTModelProvider = bridge("models.gpt_provider").GPTModelProvider
    models.T5ModelProvider = bridge("models.t5_provider").T5ModelProvider
    bridge("models.conversion"), bridge("training.config")
    import_without("training.checkpointing", "modelopt.torch.opt.plugins")
    bridge("training.checkpointing").restore_modelopt_state = lambda *_: None
    bridge("training.model_load_save")
    for name in BRIDGES.split():
        bridge(f"models.{name}_bridge").HAVE_TE = True
    accept_sequential_experts()


def accept_sequential_experts():
    """A CPU cannot group its experts, and some bridges have rules only for grouped ones."""
    registry = bridge("models.conversion.mapping_registry").MegatronMappingRegistry
    create = registry.__init__

    def with_both_spellings(self, *rules):
        rules, known = list(rules), {rule.megatron_param for rule in rules}
        for rule in map(copy.copy, rules[:]):
            rule.megatron_param = re.sub(
                r"(linear_fc\d\.\w+)\*$", r"local_experts.*.\1", rule.megatron_param
            )
            if rule.megatron_param not in known:
                rules.append(rule.resolve(("*",) * rule.megatron_param.count("*")))
        create(self, *rules)

    registry.__init__ = with_both_spellings


def build(config):
    """Builds the model of a provider, or of a model config with its builder."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.enums import AttnBackend

    config, groups = copy.deepcopy(config), ProcessGroupCollection.use_mpu_process_groups()
    layers = getattr(config, "transformer", config)
    fusions = {name: False for name, it in vars(layers).items() if "fusion" in name and it is True}
    for name, value in (ON_CPU | fusions | {"attention_backend": AttnBackend.auto}).items():
        setattr(layers, name, value)
    layers.deterministic_mode = bool(layers.experimental_attention_variant)
    config.finalize()
    ends = {"pre_process": True, "post_process": True}
    if not hasattr(config, "provide"):
        return config.get_builder_cls()(config).build_model(groups, **ends).eval()
    config._pg_collection = groups
    return config.provide(**ends).eval()


def override(config, fields):
    """A name may have dots, and a value such as `torch.float32` is that type."""
    import torch

    for name, value in fields.items():
        *path, field = name.split(".")
        owner = functools.reduce(getattr, path, config)
        assert hasattr(owner, field), name
        is_dtype = str(value).startswith("torch.")
        setattr(owner, field, getattr(torch, value.removeprefix("torch.")) if is_dtype else value)


def import_model(source, fields):
    auto = bridge("models.conversion.auto_bridge").AutoBridge
    has_code = any(Path(source).glob("*.py"))
    auto = auto.from_hf_pretrained(source, trust_remote_code=has_code)
    if auto._model_bridge.USE_MODEL_CONFIG_FOR_CONVERSION:
        config = auto.get_model_config()
    else:
        config = auto.to_megatron_provider(load_weights=False)
    override(config, fields | {"use_cpu_initialization": True})
    model = build(config)
    auto.load_hf_weights([model])
    return config, model


def import_as_gpt_model(source):
    """Qwen3.5 with one layer for each block: Bridge's own rules, before it renumbers them."""
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

    auto = bridge("models.conversion.auto_bridge").AutoBridge.from_hf_pretrained(source)
    provider = bridge("models").GPTModelProvider
    with patch.multiple(
        bridge("models.qwen.qwen35_bridge"),
        configure_qwen35_hybrid=lambda *_: None,
        qwen35_hybrid_mappings=lambda rules, **_: rules,
    ):
        fields = auto._model_bridge.hf_config_to_model_config_kwargs(auto.hf_pretrained.config)
        config = provider(
            **{name: it for name, it in fields.items() if name in provider.__dataclass_fields__},
            transformer_layer_spec=specs.get_transformer_block_with_experimental_attention_variant_spec,
            use_cpu_initialization=True,
            hf_model_id=source,
        )
        model = build(config)
        auto.load_hf_weights([model])
    return config, model


def load_model(root, sizes):
    import torch

    checkpoints = bridge("training.utils.checkpoint_utils")
    step = checkpoints.read_train_state(f"{root}/latest_train_state.pt").step
    folder = checkpoints.get_checkpoint_name(root, step)
    config, _ = bridge("training.model_load_save").load_model_config(folder)
    override(config, sizes | {"use_cpu_initialization": True})
    model = build(config)
    tensors = {name: it for name, it in model.state_dict().items() if "_extra_state" not in name}
    tensors = {
        name: it for name, it in tensors.items() if it is not None and it.is_floating_point()
    }
    for tensor in tensors.values():
        tensor.fill_(torch.nan)
    bridge("training.checkpointing")._load_model_weights_from_checkpoint(
        folder, [model], dist_ckpt_strictness="raise_unexpected"
    )
    # Bridge only prints the names that it could not fill.
    unfilled = [name for name, tensor in tensors.items() if tensor.isnan().any()]
    assert not unfilled, unfilled
    return config, model


def logits_of(model, inputs):
    import torch
    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    tokens = inputs["input_ids"]
    # A model with a tower works out the positions of its images.
    positions = None if len(inputs) > 1 else torch.arange(tokens.shape[1]).expand_as(tokens)
    known = inspect.signature(model.forward).parameters
    inputs = {name: value for name, value in inputs.items() if name in known}
    with torch.no_grad():
        output = model(**inputs, position_ids=positions, attention_mask=None)
    output = output[0] if isinstance(output, tuple) else output
    return gather_from_tensor_model_parallel_region(output)


def run(job):
    import torch

    root = Path(job["save"])
    if job.get("as_gpt_model"):
        config, model = import_as_gpt_model(job["source"])
    elif "source" in job:
        config, model = import_model(job["source"], job.get("fields", {}))
    else:
        config, model = load_model(job["load"], job.get("sizes", {}))
    model.model_config = config
    save = bridge("training.model_load_save").save_megatron_model
    options = {"trust_remote_code": True} if any(Path(job["tokenizer"]).glob("*.py")) else {}
    save([model], root, hf_tokenizer_path=job["tokenizer"], hf_tokenizer_kwargs=options)
    logits = logits_of(model, torch.load(job["inputs"]))
    if torch.distributed.get_rank() == 0:
        torch.save(logits, root / "logits.pt")


def run_rank(folder, rank, size, jobs):
    start_rank(folder, rank, size, **jobs[0].get("sizes", {}))
    for job in jobs:
        print(job, flush=True)
        Path(job["save"]).mkdir(parents=True, exist_ok=True)
        try:
            run(job)
        except Exception:
            Path(job["save"], "error.txt").write_text(traceback.format_exc())


def run_group(folder, jobs):
    """Forks the ranks for jobs with the same parallel sizes."""
    folder.mkdir()
    size = max(jobs[0].get("sizes", {}).values(), default=1)
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run_rank, args=(folder, rank, size, jobs)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    os.environ.update(HF_MODULES_CACHE=str(file.with_name("modules")), OMP_NUM_THREADS="1")
    patch_megatron_core()
    import_bridge()
    groups = {}
    for job in json.loads(file.read_text())[1]:
        groups.setdefault(str(job.get("sizes")), []).append(job)
    for number, jobs in enumerate(groups.values()):
        run_group(file.with_name(f"group-{number}"), jobs)
