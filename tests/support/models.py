"""Tiny random Hugging Face models of every family, and comparisons between model folders."""

import json
import logging
import shutil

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


def randomise(model, seed=0):
    """Norms and biases start as ones and zeros, which would hide a mistake in moving them."""
    torch = oracle("torch")
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.ndim == 1 and "bias" not in name
            parameter.copy_(1 + 0.2 * noise if is_gain else 0.2 * noise)
    return model.eval()


def save_model(name, folder, **changes):
    transformers = oracle("transformers")
    model_class, config = getattr(transformers, MODELS[name][0]), MODELS[name][1] | changes
    randomise(model_class(model_class.config_class(**config))).save_pretrained(folder)
    shutil.copytree(EXAMPLE_TOKENIZER, folder, dirs_exist_ok=True)
    return folder


def load_model(folder):
    """The model in a folder, which must load whole and without a warning."""
    transformers = oracle("transformers")
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    try:
        model, loading = getattr(transformers, class_name).from_pretrained(
            folder, dtype=oracle("torch").float32, output_loading_info=True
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


def assert_same_tensors(found, expected):
    found, expected = (it if isinstance(it, dict) else tensors_in(it) for it in (found, expected))
    assert expected and found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and found[name].equal(tensor), name


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
