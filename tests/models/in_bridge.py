"""Megatron-Bridge builds its provider from each of our folders, and loads the weights into it."""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from without_gpu import logits_of, patch_megatron_core, start_rank


def import_bridge():
    """Bridge's package roots import Transformer Engine, which needs a GPU. Its providers do not."""
    for name in ("", ".models", ".models.conversion", ".models.bert", ".models.qwen"):
        package = ModuleType(f"megatron.bridge{name}")
        package.__path__ = list(find_spec(package.__name__).submodule_search_locations)
        sys.modules[package.__name__] = package
    models = sys.modules["megatron.bridge.models"]
    models.GPTModelProvider = import_module(f"{models.__name__}.gpt_provider").GPTModelProvider
    models.T5ModelProvider = import_module(f"{models.__name__}.t5_provider").T5ModelProvider


def run(root, tokens):
    import torch
    from megatron.bridge.training.utils import checkpoint_utils
    from megatron.bridge.utils.instantiate_utils import instantiate
    from megatron.core import dist_checkpointing
    from megatron.core.models.bert import bert_layer_specs
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.process_groups_config import ProcessGroupCollection

    step = checkpoint_utils.read_train_state(str(root / "latest_train_state.pt")).step
    folder = checkpoint_utils.get_checkpoint_name(str(root), step)
    config = checkpoint_utils.read_run_config(f"{folder}/run_config.yaml")
    provider, is_bert = instantiate(config["model"]), "bert" in root.name
    assert instantiate(config["tokenizer"]).tokenizer_type == "HuggingFaceTokenizer"

    provider.use_cpu_initialization, provider.gradient_accumulation_fusion = True, False
    provider.moe_grouped_gemm, provider.moe_token_dispatcher_type = False, "allgather"
    provider.masked_softmax_fusion, provider.transformer_impl = False, "local"
    provider.finalize()
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    provider.transformer_layer_spec = lambda config=None: (
        bert_layer_specs.bert_layer_local_spec
        if is_bert
        else get_gpt_decoder_block_spec(config, False, normalization=config.normalization)
    )
    model = provider.provide(pre_process=True, post_process=True).eval()
    layout = dist_checkpointing.load_content_metadata(folder)
    state = dist_checkpointing.load({"model": model.sharded_state_dict(metadata=layout)}, folder)
    model.load_state_dict(state["model"])
    torch.save(logits_of(model, tokens, is_bert), f"{root}.pt")
    save_again(provider, model, Path(f"{root}-saved"))


def save_again(provider, model, root):
    """Saves as Bridge does: its own YAML of the provider, and the newest `torch_dist`."""
    from megatron.bridge.training.utils.config_utils import _ConfigContainerBase
    from megatron.bridge.utils.yaml_utils import dump_dataclass_to_yaml
    from megatron.core import dist_checkpointing

    folder = root / "iter_0000005"
    folder.mkdir(parents=True)
    dist_checkpointing.save({"model": model.sharded_state_dict(), "iteration": 5}, str(folder))
    provider._pg_collection = None
    del provider.transformer_layer_spec
    fields = _ConfigContainerBase._convert_value_to_dict(provider)
    dump_dataclass_to_yaml({"model": fields}, str(folder / "run_config.yaml"))
    (root / "latest_checkpointed_iteration.txt").write_text("5")


if __name__ == "__main__":
    patch_megatron_core()
    import_bridge()
    start_rank(Path(sys.argv[2]).parent)
    for name in sys.argv[2:]:
        print(name, flush=True)
        run(Path(name), json.loads(sys.argv[1]))
