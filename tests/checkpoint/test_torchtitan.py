"""torchtitan's saves as Hugging Face folders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import trainio
from support import ROOT, missing_oracle, models, oracle
from trainio import checkpoint

torch, transformers = oracle("torch"), oracle("transformers")
INSTALLED = ROOT / ".venvs" / "torchtitan"
SIZES = {"vocab_size": 2048, "hidden_size": 256, "num_attention_heads": 16, "num_hidden_layers": 2}
QWEN3 = SIZES | {"num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 3072}
EXPERTS = {"num_experts": 64, "moe_intermediate_size": 768, "num_hidden_layers": 1}
DEBUG_MODELS = {
    "llama": ("Llama", SIZES | {"intermediate_size": 768}),
    "qwen3": ("Qwen3", QWEN3 | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", QWEN3 | EXPERTS),
}


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_the_weights_are_those_of_torchtitans_own_converter(release, tmp_path):
    if not (INSTALLED / release).exists():
        missing_oracle("torchtitan is not installed; run scripts/install-torchtitan")
    paths = os.pathsep.join(str(INSTALLED / it) for it in (release, "dependencies"))
    command = [sys.executable, Path(__file__).with_name("save_with_torchtitan.py"), tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    for name, (family, settings) in DEBUG_MODELS.items():
        folder = tmp_path / name
        config = getattr(transformers, f"{family}Config")(**settings)
        config.architectures = [f"{family}ForCausalLM"]
        config.save_pretrained(folder / "base")
        checkpoint.convert(folder / "step-10", folder / "out", config=folder / "base")
        expected = torch.load(folder / "expected.pt")
        if expected.get("lm_head.weight", torch.empty(0)).equal(
            expected["model.embed_tokens.weight"]
        ):
            del expected["lm_head.weight"]
        models.assert_same_tensors(folder / "out", expected)
        models.load_model(folder / "out")


def as_torchtitan(model):
    """A Llama's weights under the names of torchtitan 0.2, with adjacent rotary pairs."""
    names = {
        "model.embed_tokens": "tok_embeddings",
        "model.": "",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        **{f"self_attn.{it}_proj": f"attention.w{it}" for it in "qkvo"},
        **{
            f"mlp.{it}_proj": f"feed_forward.w{n}" for n, it in enumerate(["gate", "down", "up"], 1)
        },
    }
    state = {}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            halves = tensor.unflatten(0, (-1, 2, model.config.head_dim // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        for old, new in names.items():
            name = name.replace(old, new)
        state[name] = tensor
    return state


def test_a_llama_with_grouped_keys_and_what_is_refused(tmp_path):
    base, save = models.save_model("llama", tmp_path / "base"), tmp_path / "save.pt"
    state = as_torchtitan(models.load_model(base))
    torch.save(state | {"freqs_cis": torch.ones(4)}, save)
    checkpoint.convert(save, tmp_path / "out", config=base)
    models.assert_same_tensors(tmp_path / "out", base)

    biases = {f"layers.{at}.moe.expert_bias": torch.ones(4) for at in (0, 1)}
    for more, cause in [(biases, "shifts the router"), ({"odd": torch.ones(1)}, "not a weight of")]:
        torch.save(state | more, save)
        with pytest.raises(trainio.UnsupportedError, match=cause):
            checkpoint.convert(save, tmp_path / "refused", config=base)
    torch.save(state | biases, save)
    report = checkpoint.convert(save, tmp_path / "out", config=base, exclude="layers.*.moe")
    assert report.cached
    for changes, cause in [
        ({"head_dim": 4}, "`head_dim` is 4"),
        ({"model_type": "olmo"}, "`olmo`"),
    ]:
        models.edit_json(base / "config.json", **changes)
        with pytest.raises(trainio.TrainioError, match=cause):
            checkpoint.convert(save, tmp_path / "refused", config=base, exclude="layers.*.moe")
    assert not (tmp_path / "refused").exists()
