"""The recent families come back bit for bit, and what Megatron cannot compute is refused."""

import json

import pytest

import trainio
from support import cli
from support.models import RECENT_MODELS, assert_same_tensors, logits_in, save_model
from trainio.connectors import export_checkpoint, import_checkpoint

# For each of these Bridge's import gives other logits than transformers, and says nothing.
REFUSED = {
    "norm_topk_prob": ("deepseek_v3", False),
    # transformers scores a group by its best 2 experts, and Megatron by its best 3 // 2.
    "num_experts_per_tok": ("glm4_moe", 3),
}
# Here one side fixes the epsilon of a norm: transformers' latent norms, Bridge's norms after
# Gemma's blocks, and Megatron's norm inside Mamba.
FIXED_EPSILONS = {
    "deepseek_v3": "rms_norm_eps",
    "gemma3_text": "rms_norm_eps",
    "nemotron_h": "layer_norm_epsilon",
}


@pytest.mark.parametrize("name", RECENT_MODELS)
def test_every_recent_family_comes_back_bit_for_bit(original, tmp_path, name):
    source, out = original(name), tmp_path / "out"
    export_checkpoint(import_checkpoint(source, tmp_path / "imported", to="bridge").path, out)

    assert_same_tensors(out, source)
    assert logits_in(out, name).equal(logits_in(source, name))
    before, after = (json.loads((it / "config.json").read_text()) for it in (source, out))
    for key in ("model_type", "architectures", "auto_map"):
        assert after.get(key) == before.get(key)
    assert {it.name for it in source.glob("*.py")} == {it.name for it in out.glob("*.py")}


@pytest.mark.parametrize("setting", REFUSED)
def test_a_router_that_megatron_lacks_is_refused_by_name(tmp_path, setting):
    name, value = REFUSED[setting]
    source = save_model(name, tmp_path / "source", **{setting: value})
    with pytest.raises(trainio.errors.UnsupportedError, match=f"`{setting}`"):
        import_checkpoint(source, tmp_path / "imported", to="bridge")


# Without a query rank Megatron-LM adds a norm to the queries, and it has no flag for latent
# attention's `beta_fast`.
@pytest.mark.parametrize("name", ["deepseek_v3-moonlight", "kimi_k2", "gemma3_text", "qwen3_vl"])
def test_what_no_flags_can_build_is_refused_for_megatron_lm(original, tmp_path, name):
    with pytest.raises(trainio.errors.UnsupportedError, match=r"[Bb]ridge"):
        import_checkpoint(original(name), tmp_path / "imported", to="megatron")


@pytest.mark.parametrize("name", FIXED_EPSILONS)
def test_an_epsilon_that_cannot_be_kept_is_named(tmp_path, name):
    source = save_model(name, tmp_path / "source", **{FIXED_EPSILONS[name]: 0.01})
    done = cli("import", source, "--to", "bridge", "-o", tmp_path / "imported")
    assert f"`{FIXED_EPSILONS[name]}`" in done.stdout + done.stderr
