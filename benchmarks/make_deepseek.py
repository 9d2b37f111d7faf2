"""Writes a model shaped like DeepSeek-V3, with noise in block FP8, without building it."""

import json
import math
import random
import struct
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

TILE = 128
TENSORS_PER_SHARD = 560
NUM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
# The published config, without its MTP head. Its vocabulary is cut, because the embeddings are not
# quantised, and would be a third of a small model but are 0.3% of the real one.
CONFIG: dict[str, Any] = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 4096,
    "tie_word_embeddings": False,
    "hidden_size": 7168,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 0,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [TILE, TILE],
    },
}
NARROW = CONFIG | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 16),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 8),
}

Entry = tuple[str, str, list[int]]


def entries(config: Mapping[str, Any]) -> Iterator[Entry]:
    """The name, type and shape of each stored tensor."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank, value = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]

    def linear(module: str, *shape: int) -> Iterator[Entry]:
        yield f"{module}.weight", "F8_E4M3", list(shape)
        yield f"{module}.weight_scale_inv", "F32", [math.ceil(size / TILE) for size in shape]

    def mlp(module: str, inner: int) -> Iterator[Entry]:
        yield from linear(f"{module}.gate_proj", inner, width)
        yield from linear(f"{module}.up_proj", inner, width)
        yield from linear(f"{module}.down_proj", width, inner)

    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", "BF16", [config["vocab_size"], width]
    yield "model.norm.weight", "BF16", [width]
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for name, size in [
            ("input_layernorm", width),
            ("post_attention_layernorm", width),
            ("self_attn.q_a_layernorm", q_rank),
            ("self_attn.kv_a_layernorm", kv_rank),
        ]:
            yield f"{layer}.{name}.weight", "BF16", [size]
        yield from linear(f"{layer}.self_attn.q_a_proj", q_rank, width)
        yield from linear(f"{layer}.self_attn.q_b_proj", heads * (plain + rotary), q_rank)
        yield from linear(f"{layer}.self_attn.kv_a_proj_with_mqa", kv_rank + rotary, width)
        yield from linear(f"{layer}.self_attn.kv_b_proj", heads * (plain + value), kv_rank)
        yield from linear(f"{layer}.self_attn.o_proj", width, heads * value)
        if number < config["first_k_dense_replace"]:
            yield from mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        num_experts = config["n_routed_experts"]
        yield f"{layer}.mlp.gate.weight", "BF16", [num_experts, width]
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", [num_experts]
        for name in ["shared_experts", *(f"experts.{it}" for it in range(num_experts))]:
            yield from mlp(f"{layer}.mlp.{name}", config["moe_intermediate_size"])


def of_size(gigabytes: float) -> dict[str, Any]:
    """Real widths, and as few layers and experts as take this size in bfloat16: 2 GB at least."""
    few = CONFIG | {"num_hidden_layers": 1 + max(1, int(gigabytes / 3)), "first_k_dense_replace": 1}
    few |= {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}

    def distance(config: Mapping[str, Any]) -> float:
        sizes = (math.prod(shape) for name, _, shape in entries(config) if name.endswith(".weight"))
        return abs(2 * sum(sizes) - gigabytes * 1e9)

    return min((few | {"n_routed_experts": count} for count in range(4, 64, 2)), key=distance)


def write_model(folder: Path, config: Mapping[str, Any]) -> int:
    """Write the config and the shards. Returns the number of tensors."""
    folder.mkdir(parents=True)
    noise, stored, homes = _Noise(), entries(config), dict[str, str]()
    shards = list(iter(lambda: list(islice(stored, TENSORS_PER_SHARD)), []))
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard.sort(key=lambda entry: -NUM_BYTES[entry[1]])
        header, end = dict[str, object](__metadata__={"format": "pt"}), 0
        for name, dtype, shape in shard:
            start, end = end, end + math.prod(shape) * NUM_BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            homes[name] = file
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as stream:
            stream.write(struct.pack("<Q", len(text)) + text)
            for _, dtype, shape in shard:
                stream.writelines(noise.take(dtype, math.prod(shape)))
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return len(homes)


class _Noise:
    """Finite values of each type, cut from a pool at random places so that pages differ."""

    POOL_SIZE = 1 << 22

    def __init__(self) -> None:
        self.random, self.pools = random.Random(0), dict[str, memoryview]()
        # These map a random byte to an element's highest byte.
        highest = {
            "F8_E4M3": [byte - (byte & 0x7F == 0x7F) for byte in range(256)],
            "BF16": [byte & 0x81 | 0x3C for byte in range(256)],
            "F32": [byte & 0x01 | 0x38 for byte in range(256)],
        }
        for dtype, size in NUM_BYTES.items():
            pool = bytearray(self.random.randbytes(self.POOL_SIZE * size))
            pool[size - 1 :: size] = pool[size - 1 :: size].translate(bytes(highest[dtype]))
            self.pools[dtype] = memoryview(pool)

    def take(self, dtype: str, count: int) -> Iterator[memoryview]:
        while count:
            start, length = self.random.randrange(self.POOL_SIZE // 2), self.POOL_SIZE // 2
            length, size = min(length, count), NUM_BYTES[dtype]
            yield self.pools[dtype][start * size : (start + length) * size]
            count -= length
