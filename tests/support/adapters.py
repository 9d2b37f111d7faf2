"""Tiny random models, and adapters that PEFT itself has made and saved for them."""

import warnings
from copy import deepcopy

from support import oracle

torch, transformers, peft = oracle("torch"), oracle("transformers"), oracle("peft")
IDS = torch.arange(3, 40).view(1, -1)
SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GPT2_SIZES = {"vocab_size": 61, "n_embd": 32, "n_layer": 2, "n_head": 4}
_HEADS = {"num_key_value_heads": 2, "head_dim": 8}
_ROUTED = _HEADS | {"num_experts_per_tok": 2, "moe_intermediate_size": 12, "num_experts": 4}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_TOWER = {"hidden_size": 16, "intermediate_size": 24}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
_CLIP_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
# What `save_model` needs beside `SIZES`, for mixtures of experts and vision-language models.
EXPERTS = {
    "GptOssForCausalLM": _HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "MixtralForCausalLM": _HEADS | {"num_local_experts": 4},
    "Qwen3MoeForCausalLM": _ROUTED | {"num_experts": 11},
}
VISION = {
    "LlavaForConditionalGeneration": {"text_config": SIZES, "vision_config": _CLIP_TOWER},
    "Qwen2_5_VLForConditionalGeneration": {
        "text_config": SIZES | _ROPE | {"num_key_value_heads": 2},
        "vision_config": _QWEN_TOWER,
    },
    "Qwen3VLMoeForConditionalGeneration": {
        "text_config": SIZES | _ROUTED | _ROPE,
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
}


def shake(parameters, size):
    with torch.no_grad():
        for parameter in parameters:
            parameter += size * torch.randn_like(parameter)


def save_model(folder, architecture="LlamaForCausalLM", *, seed=0, **config):
    """Norms and biases are random too, so that a mistake in them shows."""
    torch.manual_seed(seed)
    kind = getattr(transformers, architecture)
    sizes = GPT2_SIZES if architecture.startswith("GPT2") else SIZES
    sizes = {} if "text_config" in config else sizes
    model = kind(kind.config_class(**deepcopy(sizes | config), bos_token_id=1, eos_token_id=2))
    shake(model.parameters(), 0.1)
    model.save_pretrained(folder)
    return folder


def load_model(folder, architecture="LlamaForCausalLM", *, strict=True):
    model, info = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True
    )
    assert not (strict and any(info.values())), info
    return model


def outputs(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS)[0]


def save_adapter(folder, base, architecture="LlamaForCausalLM", *, vocab_size=None, **config):
    """Returns the outputs of PEFT, unmerged, after it has loaded the adapter that it saved."""

    def load_base():
        model = load_model(base, architecture, strict=False)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config)
        model = peft.get_peft_model(load_base(), config)
        shake((it for it in model.parameters() if it.requires_grad), 0.1)
        model.save_pretrained(folder)
        return outputs(peft.PeftModel.from_pretrained(load_base(), folder))
