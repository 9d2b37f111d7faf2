"""Tiny random Hugging Face models of every family, and comparisons between model folders."""

import copy
import json
import logging
import re
import shutil
from unittest import mock

from support import EXAMPLE_TOKENIZER, oracle

VOCAB_SIZE = 1536  # The example tokenizer's.
TOKENS = [[(7 * at * at + 11 * row + 3) % VOCAB_SIZE for at in range(12)] for row in range(2)]

ENCODER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
DECODER = ENCODER | {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}

# A new family needs one line here: the class and its config.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-tied-padded": (
        "LlamaForCausalLM",
        DECODER | {"tie_word_embeddings": True, "vocab_size": VOCAB_SIZE + 3},
    ),
    "llama-3": (
        "LlamaForCausalLM",
        DECODER | {"rope_parameters": LLAMA3, "max_position_embeddings": 16384, "head_dim": 32},
    ),
    "llama-linear-biased": (
        "LlamaForCausalLM",
        DECODER
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}
        | {"attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen2-windowed": ("Qwen2ForCausalLM", DECODER | WINDOWED),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 16}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DECODER | EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe-mixed": ("Qwen3MoeForCausalLM", DECODER | EXPERTS | {"mlp_only_layers": [0]}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": VOCAB_SIZE + 1, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
        | {"bos_token_id": 1, "eos_token_id": 2},
    ),
    "bert": ("BertForPreTraining", ENCODER),
    "megatron-bert": ("MegatronBertForPreTraining", ENCODER),
}


# In the models below no two widths are equal, so that a missed transpose changes a shape, and
# each count divides between two ranks.
TEXT = DECODER | {"hidden_size": 48, "intermediate_size": 80, "pad_token_id": 0}
TEXT |= {"tie_word_embeddings": False}
WIDE = TEXT | {"head_dim": 16, "rms_norm_eps": 1e-3}
TIED = {"tie_word_embeddings": True}
SPARSE = EXPERTS | {"moe_intermediate_size": 20}
SHARED = SPARSE | {"shared_expert_intermediate_size": 28}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 20}
ROUTED |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
HEAD, QWEN_HEAD = {"num_nextn_predict_layers": 1}, {"mtp_num_hidden_layers": 1}
TWO_SHARED = {"n_shared_experts": 2}


def rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0} | settings}


def yarn(**settings):
    return rope(rope_type="yarn", factor=8.0, original_max_position_embeddings=8, **settings)


DENSE_FIRST = ROUTED | {"num_hidden_layers": 3, "num_nextn_predict_layers": 0}
LATENT = TEXT | DENSE_FIRST | rope() | {"num_key_value_heads": 4, "v_head_dim": 14}
LATENT |= {"q_lora_rank": 36, "kv_lora_rank": 24, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8}
DEEPSEEK = LATENT | {"first_k_dense_replace": 1}
KIMI = DEEPSEEK | yarn(beta_fast=2.0, beta_slow=0.25, mscale=1.0, mscale_all_dim=1.0)
GLM = WIDE | DENSE_FIRST | rope(partial_rotary_factor=0.5) | {"attention_bias": True}
DELTA = WIDE | {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
DELTA |= {"linear_num_key_heads": 2, "linear_key_head_dim": 6, "linear_conv_kernel_dim": 3}
DELTA |= {"linear_num_value_heads": 4, "linear_value_head_dim": 10}
QWEN3_NEXT = DELTA | SHARED | rope(partial_rotary_factor=0.5)
QWEN3_5 = DELTA | rope(partial_rotary_factor=0.75, mrope_section=[3, 2, 1], mrope_interleaved=True)
QWEN3_5_MOE = {key: it for key, it in QWEN3_5.items() if key != "intermediate_size"} | SHARED
QWEN3_VL = WIDE | {"num_hidden_layers": 3} | rope(mrope_section=[4, 2, 2], mrope_interleaved=True)
QWEN2_5_VL = TEXT | {"rms_norm_eps": 1e-3} | rope(mrope_section=[3, 2, 1])
GPT_OSS = WIDE | {"intermediate_size": 20, "num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS |= {"sliding_window": 5, "max_position_embeddings": 131072}
FIRST_LAYER_FULL = {"layer_types": ["full_attention", "sliding_attention"]}
GEMMA = WIDE | TIED | {"num_hidden_layers": 6, "sliding_window": 5, "rms_norm_eps": 1e-5}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 24, "rope_parameters": GEMMA_ROPES}
ODD_WINDOWS = {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"] * 2}
NEMOTRON_H = {key: it for key, it in TEXT.items() if key != "num_hidden_layers"} | ROUTED
NEMOTRON_H |= {"hybrid_override_pattern": "M-M*E", "head_dim": 16}
NEMOTRON_H |= {"mamba_num_heads": 12, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 10}
NEMOTRON_H |= {"chunk_size": 8, "moe_shared_expert_intermediate_size": 28}
# Bridge's norm of the keys is as wide as the queries.
OLMOE = TEXT | rope() | {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}
MINIMAX = (
    WIDE | rope(partial_rotary_factor=0.5) | {"num_local_experts": 4, "num_experts_per_tok": 2}
)
MINISTRAL3 = WIDE | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)

IMAGE_TOKEN, IMAGE_START, IMAGE_END = 1500, 1501, 1502
QWEN_TOWER = {"depth": 3, "hidden_size": 24, "intermediate_size": 44, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 48}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 25}
DEEPSTACK = QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
WINDOWED_TOWER = QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}
VIT = {"hidden_size": 24, "intermediate_size": 44, "num_hidden_layers": 2}
VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
SIGLIP = VIT | {"vision_use_head": False}
QWEN_IDS = {"image_token_id": IMAGE_TOKEN, "video_token_id": 1503}
QWEN_IDS |= {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
GEMMA_IDS = {"boi_token_index": IMAGE_START, "eoi_token_index": IMAGE_END}
GEMMA_IDS |= {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 4}


def seeing(text, tower, ids=QWEN_IDS):
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return {"text_config": text, "vision_config": tower} | ids | tied


CAUSAL, SEEING = "{}ForCausalLM".format, "{}ForConditionalGeneration".format
# The families that NeMo 2 and megatron-core 0.16 are too old for. A new one needs one line here.
# A model that ends in `-exact` has a setting that Bridge's own import ignores.
RECENT_MODELS = {
    "deepseek_v3": (CAUSAL("DeepseekV3"), DEEPSEEK),
    "deepseek_v3-yarn": (CAUSAL("DeepseekV3"), DEEPSEEK | yarn(mscale=0.7, mscale_all_dim=0.7)),
    "deepseek_v3-moonlight": (CAUSAL("DeepseekV3"), DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v3-two-shared": (CAUSAL("DeepseekV3"), DEEPSEEK | TWO_SHARED),
    "deepseek_v3-halves": (CAUSAL("DeepseekV3"), DEEPSEEK | {"rope_interleave": False}),
    "deepseek_v3-mtp": (CAUSAL("DeepseekV3"), DEEPSEEK | HEAD),
    "qwen3_5": (SEEING("Qwen3_5"), seeing(QWEN3_5 | QWEN_HEAD, QWEN3_TOWER)),
    "qwen3_5-tied": (SEEING("Qwen3_5"), seeing(QWEN3_5 | TIED, QWEN3_TOWER)),
    "qwen3_5_moe": (SEEING("Qwen3_5Moe"), seeing(QWEN3_5_MOE | QWEN_HEAD, QWEN3_TOWER)),
    "qwen3_5_moe-stacked": (SEEING("Qwen3_5Moe"), seeing(QWEN3_5_MOE | QWEN_HEAD, QWEN3_TOWER)),
    "qwen3_5_text": (CAUSAL("Qwen3_5"), QWEN3_5),
    "qwen3_5_text-mtp": (CAUSAL("Qwen3_5"), QWEN3_5 | QWEN_HEAD),
    "qwen3_5_moe_text": (CAUSAL("Qwen3_5Moe"), QWEN3_5_MOE),
    "qwen3_next": (CAUSAL("Qwen3Next"), QWEN3_NEXT),
    "qwen3_next-mtp": (CAUSAL("Qwen3Next"), QWEN3_NEXT | HEAD),
    "qwen3_vl": (SEEING("Qwen3VL"), seeing(QWEN3_VL, DEEPSTACK)),
    "qwen3_vl_moe": (SEEING("Qwen3VLMoe"), seeing(QWEN3_VL | SPARSE, DEEPSTACK)),
    "qwen3_vl_moe-published": (SEEING("Qwen3VLMoe"), seeing(QWEN3_VL | SPARSE, DEEPSTACK)),
    "qwen2_5_vl": (SEEING("Qwen2_5_VL"), seeing(QWEN2_5_VL, WINDOWED_TOWER)),
    "glm4_moe": (CAUSAL("Glm4Moe"), GLM | {"use_qk_norm": True}),
    "glm4_moe-two-shared": (CAUSAL("Glm4Moe"), GLM | TWO_SHARED),
    "glm4_moe-mtp": (CAUSAL("Glm4Moe"), GLM | HEAD),
    "gpt_oss": (CAUSAL("GptOss"), GPT_OSS),
    "gpt_oss-yarn": (CAUSAL("GptOss"), GPT_OSS | yarn() | {"max_position_embeddings": 64}),
    "gemma3_text": (CAUSAL("Gemma3"), GEMMA3),
    "gemma3_text-epsilon": (CAUSAL("Gemma3"), GEMMA3 | {"rms_norm_eps": 1e-6}),
    "gemma3_text-exact": (CAUSAL("Gemma3"), GEMMA3 | {"rms_norm_eps": 0.01} | ODD_WINDOWS),
    "gemma3-exact": (SEEING("Gemma3"), seeing(GEMMA3 | {"rms_norm_eps": 0.01}, VIT, GEMMA_IDS)),
    "gemma3": (SEEING("Gemma3"), seeing(GEMMA3, SIGLIP, GEMMA_IDS)),
    "gemma3-published": (SEEING("Gemma3"), seeing(GEMMA3, SIGLIP, GEMMA_IDS)),
    "nemotron_h": (CAUSAL("NemotronH"), NEMOTRON_H),
    "nemotron_h-mtp": (CAUSAL("NemotronH"), NEMOTRON_H | HEAD),
    "qwen2-yarn": (CAUSAL("Qwen2"), TEXT | yarn()),
    "qwen3-yarn": (CAUSAL("Qwen3"), WIDE | yarn(beta_fast=2.0, beta_slow=0.25, truncate=False)),
    "llama-yarn": (CAUSAL("Llama"), WIDE | yarn(mscale=0.9, mscale_all_dim=0.6)),
    "llama-yarn-exact": (CAUSAL("Llama"), WIDE | yarn(attention_factor=1.4)),
    "deepseek_v3-yarn-exact": (CAUSAL("DeepseekV3"), DEEPSEEK | yarn(mscale_all_dim=0.7)),
    "gpt_oss-exact": (CAUSAL("GptOss"), GPT_OSS | {"swiglu_limit": 0.5} | FIRST_LAYER_FULL),
    "nemotron_h-latent": (CAUSAL("NemotronH"), NEMOTRON_H | {"moe_latent_size": 24}),
    "glm4_moe_lite": (CAUSAL("Glm4MoeLite"), LATENT | HEAD | {"rms_norm_eps": 1e-6}),
    "olmoe": (CAUSAL("Olmoe"), OLMOE),
    "minimax_m2": (CAUSAL("MiniMaxM2"), MINIMAX),
    "ministral3": (CAUSAL("Ministral3"), MINISTRAL3),
    "mistral3": (
        SEEING("Mistral3"),
        seeing(MINISTRAL3 | {"model_type": "ministral3"}, VIT, {"image_token_index": IMAGE_TOKEN}),
    ),
    "qwen2_moe": (CAUSAL("Qwen2Moe"), TEXT | SHARED | rope()),
    "phi3": (CAUSAL("Phi3"), TEXT | rope() | {"sliding_window": 5}),
    "phi3-partial": (CAUSAL("Phi3"), TEXT | TIED | rope(partial_rotary_factor=0.5)),
    "smollm3": (
        CAUSAL("SmolLM3"),
        TEXT | TIED | rope() | {"num_hidden_layers": 4, "no_rope_layer_interval": 2},
    ),
    "nemotron": (CAUSAL("Nemotron"), TEXT | rope(partial_rotary_factor=0.5) | {"norm_eps": 1e-3}),
    "kimi_k2": (CAUSAL("DeepseekV3"), KIMI | {"n_group": 1, "topk_group": 1}),
}


def randomise(model, seed=0):
    """Norms and biases start as ones and zeros, which would hide a mistake in moving them."""
    torch = oracle("torch")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.ndim == 1 and "bias" not in name
            # A norm that starts at zero stores its gain minus 1.
            parameter.copy_(1 + 0.2 * noise if is_gain and parameter.any() else 0.2 * noise)
        saved = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in saved and buffer.is_floating_point():
                noise = torch.randn(buffer.shape, generator=generator)
                buffer.copy_(0.2 * noise + ("bias" not in name))
    return model.eval()


def save_model(name, folder, **changes):
    class_name, config = (MODELS | RECENT_MODELS)[name]
    model_class, config = getattr(oracle("transformers"), class_name), config | changes
    model = model_class(model_class.config_class(**copy.deepcopy(config)))
    # Qwen3.6 is published with its experts stacked, as transformers holds them in memory.
    randomise(model).save_pretrained(folder, save_original_format=not name.endswith("-stacked"))
    shutil.copytree(EXAMPLE_TOKENIZER, folder, dirs_exist_ok=True)
    text = config.get("text_config", config)
    if any(text.get(key) for key in HEAD | QWEN_HEAD):
        add_mtp_head(folder, model.config.get_text_config())
    if name.endswith("-published"):
        spell_as_published(folder)
    if name == "kimi_k2":
        publish_as_kimi(folder)
    return folder


def add_mtp_head(folder, config):
    """transformers saves no head for multi-token prediction. These are the published names."""
    torch, tensors = oracle("torch"), tensors_in(folder)
    generator, last = torch.Generator().manual_seed(1), config.num_hidden_layers - 1
    norm, projection = (config.hidden_size,), (config.hidden_size, 2 * config.hidden_size)

    def layer(number, prefix):
        pattern = re.compile(rf"(model|model\.language_model|backbone)\.layers\.{number}\.(.*)")
        found = filter(None, map(pattern.fullmatch, sorted(tensors)))
        return {prefix + match[2]: tensors[match[0]].shape for match in found}

    def weights(prefix, joining, *norms):
        return {f"{prefix}{name}.weight": norm for name in norms} | {
            f"{prefix}{joining}.weight": projection
        }

    if config.model_type.startswith("qwen"):
        shapes = weights("mtp.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        shapes |= layer(last, "mtp.layers.0.")
    elif config.model_type == "nemotron_h":
        shapes = weights("mtp.layers.0.", "eh_proj", "enorm", "hnorm")
        shapes |= layer(last - 1, "mtp.layers.0.") | layer(last, "mtp.layers.1.")
        shapes["mtp.layers.1.final_layernorm.weight"] = norm
    else:
        prefix = f"model.layers.{last + 1}."
        shapes = weights(prefix, "eh_proj", "enorm", "hnorm", "shared_head.norm")
        shapes |= layer(last, prefix)
        tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors |= {name: 0.2 * torch.randn(it, generator=generator) for name, it in shapes.items()}
    save_tensors(tensors, folder)


def spell_as_published(folder):
    """transformers 4 wrote Gemma's tower one module deeper, and Qwen3-VL's experts transposed."""
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): (
            tensor.mT.contiguous() if ".experts." in name else tensor
        )
        for name, tensor in tensors_in(folder).items()
    }
    save_tensors(tensors, folder)


def publish_as_kimi(folder):
    """Kimi K2 is DeepSeek-V3 under another type, with its classes in the folder."""
    (folder / "configuration_deepseek.py").write_text(
        "import transformers\n\n\nclass DeepseekV3Config(transformers.DeepseekV3Config):\n"
        '    model_type = "kimi_k2"\n'
    )
    (folder / "modeling_deepseek.py").write_text("from transformers import DeepseekV3ForCausalLM\n")
    classes = {
        "AutoConfig": "configuration_deepseek.DeepseekV3Config",
        "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
    }
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map=classes)


def inputs_for(name):
    """Tokens for a model, with an image among them if it has a tower."""
    torch, (class_name, config) = oracle("torch"), RECENT_MODELS[name]
    tokens, generator = torch.tensor(TOKENS), torch.Generator().manual_seed(2)
    if "vision_config" not in config:
        return {"input_ids": tokens}
    is_qwen = class_name.startswith("Qwen")
    image = [IMAGE_START, *[IMAGE_TOKEN] * (6 if is_qwen else 4), IMAGE_END]
    tokens[:, 1 : 1 + len(image)] = torch.tensor(image)
    is_image = (tokens == IMAGE_TOKEN).long()
    # Qwen's images are 4 by 6 patches of 96 values each, and the others' are 16 by 16 pixels.
    pixels = torch.randn((48, 96) if is_qwen else (2, 3, 16, 16), generator=generator)
    inputs = {"input_ids": tokens, "pixel_values": pixels}
    if is_qwen:
        grids = torch.tensor([[1, 4, 6], [1, 6, 4]])
        return inputs | {"image_grid_thw": grids, "mm_token_type_ids": is_image}
    if class_name.startswith("Gemma"):
        return inputs | {"token_type_ids": is_image}
    return inputs | {"image_sizes": torch.tensor([[16, 16]] * 2)}


def imported_length(name):
    """Ministral 3 without its tower imports only up to the length at which it scales queries."""
    if name == "ministral3":
        return MINISTRAL3["rope_parameters"]["original_max_position_embeddings"]
    return None


def logits_in(folder, name):
    """What transformers computes from a folder that holds the model of this name."""
    config = json.loads((folder / "config.json").read_text())
    model_class, options = getattr(oracle("transformers"), config["architectures"][0]), {}
    if config["model_type"] == "kimi_k2":
        options["config"] = model_class.config_class(**config | {"model_type": "deepseek_v3"})
    # transformers skips an MTP head only under the layer numbers of the published models.
    skipped = [*(model_class._keys_to_ignore_on_load_unexpected or [])]
    if "num_hidden_layers" in config:
        skipped.append(rf"model\.layers\.{config['num_hidden_layers']}\.")
    with mock.patch.object(model_class, "_keys_to_ignore_on_load_unexpected", skipped):
        model = load_model(folder, **options)
    with oracle("torch").no_grad():
        return model(**inputs_for(name), use_cache=False).logits


def assert_same_logits(found, expected, name):
    assert logits_in(found, name).equal(logits_in(expected, name))


def load_model(folder, **options):
    """The model in a folder, which must load whole and without a warning."""
    transformers = oracle("transformers")
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    try:
        model, loading = getattr(transformers, class_name).from_pretrained(
            folder, dtype=oracle("torch").float32, output_loading_info=True, **options
        )
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    assert not any(loading.values()) and not warnings, (loading, warnings)
    return model.eval()


def logits_of(model, **inputs):
    torch = oracle("torch")
    with torch.no_grad():
        return model(torch.tensor(TOKENS), **inputs)[0]


def largest_difference(theirs, ours):
    """Megatron's logits may have more columns, for its padding."""
    return (theirs[..., : ours.shape[-1]] - ours).abs().max().item()


def tensors_in(folder):
    load = oracle("safetensors.torch").load_file
    return {name: it for file in folder.glob("*.safetensors") for name, it in load(file).items()}


def save_tensors(tensors, folder):
    oracle("safetensors.torch").save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same_tensors(found, expected):
    found, expected = (it if isinstance(it, dict) else tensors_in(it) for it in (found, expected))
    assert expected and found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and found[name].equal(tensor), name


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
