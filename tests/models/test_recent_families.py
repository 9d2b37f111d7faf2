"""The recent families come back bit for bit, and what Megatron cannot compute is refused."""

import json
import shutil

import pytest

from support import oracle
from support.models import (
    RECENT_MODELS,
    assert_same_logits,
    assert_same_tensors,
    edit_json,
    rope,
    save_model,
    save_tensors,
    tensors_in,
    yarn,
)
from trainio import checkpoint
from trainio.connectors import export_checkpoint, import_checkpoint
from trainio.errors import TrainioError, UnsupportedError

torch = oracle("torch")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def round_trip(source, folder, to="bridge", **options):
    imported = import_checkpoint(source, folder / "imported", to=to)
    return export_checkpoint(imported.path, folder / "out", **options)


@pytest.fixture
def copy(original, tmp_path):
    return lambda name: shutil.copytree(original(name), tmp_path / "source")


@pytest.mark.parametrize("name", RECENT_MODELS)
def test_every_recent_family_comes_back_bit_for_bit(original, tmp_path, name):
    source = original(name)
    out = round_trip(source, tmp_path).path

    assert_same_tensors(out, source)
    assert_same_logits(out, source, name)
    before, after = config_in(source), config_in(out)
    for key in ("architectures", "auto_map"):
        assert after.get(key) == before.get(key)
    assert {it.name for it in out.glob("*.py")} == {it.name for it in source.glob("*.py")}
    # transformers has Kimi K2's architecture only under DeepSeek's name.
    assert after["model_type"] == before["model_type"].replace("kimi_k2", "deepseek_v3")
    assert not (out / "tensor_names.json").exists()


def text_changes(config, changes):
    """A tower's config has the language model's settings one level down."""
    if "text_config" in config and "vision_config" not in changes:
        return {"text_config": config["text_config"] | changes}
    return {key: config[key] | it if key == "vision_config" else it for key, it in changes.items()}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek_v3", {"norm_topk_prob": False}, "`norm_topk_prob`"),
        ("deepseek_v3", {"rms_norm_eps": 0.01}, "`rms_norm_eps`"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "`scoring_func`"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "`num_key_value_heads`"),
        ("deepseek_v3", yarn(truncate=False), "`rope_scaling`"),
        ("deepseek_v3", {"auto_map": {"AutoModel": "mine.Model"}}, "never run"),
        # transformers scores a group by its best 2 experts, and Megatron by its best 3 // 2.
        ("glm4_moe", {"num_experts_per_tok": 3}, "`num_experts_per_tok`"),
        ("glm4_moe", yarn(partial_rotary_factor=0.5), "rotates whole heads"),
        ("glm4_moe", rope(partial_rotary_factor=3), "RoPE rotates 3 times"),
        ("glm4_moe", {"n_group": 7}, "`n_group`"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "`output_gate_type`"),
        ("qwen3_vl", rope(mrope_section=[4, 4]), "`mrope_section`"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "`swiglu_alpha`"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "has 1 entries"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "`final_logit_softcapping`"),
        ("gemma3_text", {"query_pre_attn_scalar": 0}, "`query_pre_attn_scalar`"),
        ("gemma3", {"vision_config": {"patch_size": 0}}, "`patch_size` is 0"),
        ("nemotron_h", {"layer_norm_epsilon": 0.01}, "`layer_norm_epsilon`"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}, "`time_step_limit`"),
        ("nemotron_h", {"layers_block_type": ["rwkv"]}, "`rwkv`"),
        ("olmoe", {"num_key_value_heads": 2}, "`num_key_value_heads`"),
        ("phi3", rope(rope_type="longrope"), "`longrope`"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "`linear_num_value_heads`"),
        ("qwen3_next", {"linear_key_head_dim": 2**31}, "which no model has"),
        ("qwen3_vl", yarn(), "cannot scale the RoPE"),
        ("qwen3_vl", {"vision_config": {"hidden_act": "relu"}}, "`hidden_act`"),
        ("qwen3_vl", {"vision_config": {"depth": 10**9}}, "`depth`"),
        ("qwen3_vl", {"vision_config": {"depth": 2}}, "no place for .*`model.visual.blocks.2"),
    ],
)
def test_a_setting_that_megatron_lacks_is_refused_by_name(copy, tmp_path, name, changes, words):
    source = copy(name)
    edit_json(source / "config.json", **text_changes(config_in(source), changes))
    with pytest.raises(TrainioError, match=words):
        import_checkpoint(source, tmp_path / "imported", to="bridge")


@pytest.mark.parametrize(
    ("name", "to", "others"),
    [
        ("deepseek_v3", "nemo", "`--to bridge` or `--to megatron`"),
        ("qwen2-yarn", "nemo", "`--to bridge` or `--to megatron`"),
        ("qwen3_5", "nemo", "`--to bridge`"),
        # Without a query rank Megatron-LM adds a norm to the queries.
        ("deepseek_v3-moonlight", "megatron", "`--to bridge`"),
        # It has no flag for latent attention's `beta_fast`.
        ("kimi_k2", "megatron", "`--to bridge`"),
        ("gemma3_text", "megatron", "`--to bridge`"),
        ("olmoe", "megatron", "`--to bridge`"),
        ("qwen3_vl", "megatron", "`--to bridge`"),
    ],
)
def test_a_target_that_cannot_hold_a_model_names_those_that_can(copy, tmp_path, name, to, others):
    source = copy(name)
    (source / "model.safetensors").unlink()  # The refusal comes before any weight is read.
    with pytest.raises(UnsupportedError) as refusal:
        import_checkpoint(source, tmp_path / "imported", to=to)
    spelled = str(refusal.value).replace('to="', "--to ").replace("to='", "--to ")
    assert spelled.replace('"', "").replace("'", "").replace("to=", "--to ").endswith(others)


def test_each_target_gets_its_own_numbering_of_a_hybrid(original, tmp_path):
    source, last_mlp = original("qwen3_5_text"), "decoder.layers.{}.mlp.linear_fc2.weight".format
    for to, key in [("bridge", last_mlp(7)), ("megatron", last_mlp(3))]:
        assert_same_tensors(round_trip(source, tmp_path / to, to).path, source)
        keys = set(checkpoint.open(tmp_path / to / "imported"))
        assert key in keys and (last_mlp(7) in keys) == (to == "bridge")


def test_a_small_difference_in_the_latent_norms_epsilon_is_named(copy, tmp_path):
    source = copy("deepseek_v3-moonlight")
    edit_json(source / "config.json", rms_norm_eps=1e-5)
    assert "`rms_norm_eps` is 1e-5" in str(import_checkpoint(source, to="bridge").notes)


def test_ministral_is_imported_up_to_the_length_at_which_it_scales_queries(tmp_path):
    source = save_model("ministral3", tmp_path / "source")
    length = config_in(source)["rope_parameters"]["original_max_position_embeddings"]
    imported = import_checkpoint(source, tmp_path / "imported", to="bridge")
    file = imported.path / "iter_0000000" / "run_config.yaml"
    assert f"seq_length: {length}\n" in file.read_text() and "llama_4" in str(imported.notes)

    # A run on longer sequences has learned to do without the scaling.
    file.write_text(file.read_text().replace(f"seq_length: {length}\n", "seq_length: 4096\n"))
    out = export_checkpoint(imported.path).path
    assert config_in(out)["rope_parameters"]["llama_4_scaling_beta"] == 0


def test_the_recorded_family_wins_over_others_that_hold_the_model(original, tmp_path):
    imported = import_checkpoint(original("phi3"), tmp_path / "imported", to="bridge").path
    assert export_checkpoint(imported).family == "phi3"

    (imported / "iter_0000000" / "tokenizer" / "config.json").unlink()
    report = export_checkpoint(imported)
    assert report.family == "mistral" and "does not record its family" in str(report.notes)
    assert export_checkpoint(imported, config=original("phi3")).family == "phi3"


def test_the_processor_goes_along_and_stays_with_another_tokenizer(copy, original, tmp_path):
    source = copy("qwen3_vl")
    files = {"preprocessor_config.json": '{"a": 4}', "video_preprocessor_config.json": '{"b": 2}'}
    for name, text in files.items():
        (source / name).write_text(text)
    out = round_trip(source, tmp_path, tokenizer=original("llama")).path
    assert {name: (out / name).read_text() for name in files} == files


def test_a_tokenizer_that_only_its_own_code_loads_goes_along(copy, tmp_path):
    source = copy("kimi_k2")
    (source / "tokenizer.json").unlink()
    files = {
        "tiktoken.model": "YQ== 0\n",
        "tokenization_kimi.py": "from .tools import declare\nraise SystemExit\n",
        "tools.py": "from .tokenization_kimi import Kimi\n",
        "chat_template.jinja": "{{ messages }}",
    }
    for name, text in (files | {"unrelated.py": ""}).items():
        (source / name).write_text(text)
    code = {"AutoTokenizer": ["tokenization_kimi.Kimi", None]}
    edit_json(source / "tokenizer_config.json", auto_map=code)
    out = round_trip(source, tmp_path).path
    assert {name: (out / name).read_text() for name in files} == files
    assert json.loads((out / "tokenizer_config.json").read_text())["auto_map"] == code
    assert not (out / "unrelated.py").exists()


def test_the_flat_config_of_qwen2_5_vls_first_release_is_read(copy, original, tmp_path):
    source = copy("qwen2_5_vl")
    config = config_in(source)
    text = config.pop("text_config")
    parameters = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": parameters["mrope_section"]}
    text |= {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling}
    (source / "config.json").write_text(json.dumps(text | config))
    out = round_trip(source, tmp_path).path
    assert_same_logits(out, original("qwen2_5_vl"), "qwen2_5_vl")
    assert "text_config" not in config_in(out)


def test_keys_that_only_serving_engines_read_are_written(original, tmp_path):
    expected = {
        "qwen3_next": {"full_attention_interval": 2},
        "deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
        "nemotron_h": {"n_shared_experts": 1, "conv_kernel": 4},
        "gemma3_text": {"hidden_activation": "gelu_pytorch_tanh"},
    }
    for name, keys in expected.items():
        config = config_in(round_trip(original(name), tmp_path / name).path)
        assert {key: config[key] for key in keys} == keys


def test_transposed_experts_are_recognised_when_one_stack_is_square(tmp_path):
    text = RECENT_MODELS["qwen3_vl_moe"][1]["text_config"] | {"moe_intermediate_size": 24}
    plain = save_model("qwen3_vl_moe", tmp_path / "plain", text_config=text)
    published = save_model("qwen3_vl_moe-published", tmp_path / "published", text_config=text)
    assert_same_tensors(round_trip(published, tmp_path).path, plain)


def test_rounding_a_zero_centred_norm_is_reported(copy, tmp_path):
    source = copy("qwen3_next")
    tensors = {name: it.bfloat16() for name, it in tensors_in(source).items()}
    save_tensors(tensors, source)
    assert "rounded" not in str(import_checkpoint(source, to="bridge").notes)
    tensors["model.layers.0.linear_attn.norm.weight"][0] = 0.01
    save_tensors(tensors, source)
    assert "rounded 1 value" in str(import_checkpoint(source, to="bridge").notes)


def test_a_cast_keeps_the_router_in_float32(original, tmp_path):
    source = original("deepseek_v3")
    imported = import_checkpoint(source, to="bridge", dtype="bf16")
    whole = round_trip(source, tmp_path, dtype="bf16")
    for out in (export_checkpoint(imported.path).path, whole.path):
        exact = {name for name, it in tensors_in(out).items() if it.dtype == torch.float32}
        assert exact == {name for name in tensors_in(source) if ".mlp.gate." in name}
