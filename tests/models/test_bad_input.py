"""Each fault has its own message, and leaves no output and an unchanged source."""

import json
import shutil

import pytest

from support import cli, cli_report, oracle
from support.models import LLAMA3, edit_json, tensors_in

torch = oracle("torch")
save_file = oracle("safetensors.torch").save_file


def content(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def refusal(command, source, *options):
    before, out = content(source), source.with_name("out")
    done = cli(command, source, "-o", out, *options)
    assert done.returncode == 1 and not out.exists(), done.stdout
    assert content(source) == before and "panicked" not in done.stderr
    return done.stderr


@pytest.fixture
def copy(original, tmp_path):
    return lambda name: shutil.copytree(original(name), tmp_path / "source")


@pytest.fixture
def imported(original, tmp_path):
    def run(name, to):
        cli_report("import", original(name), "--to", to, "-o", tmp_path / "saved")
        return tmp_path / "saved"

    return run


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"model_type": "gemma"}, "`llama`, `mistral`, `qwen2`"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never run"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 0.5}}, "at least 1"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "`dynamic`"),
        ("llama", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("llama", {"hidden_act": None}, "`hidden_act` is null"),
        ("llama", {"rms_norm_eps": float("nan")}, "`rms_norm_eps` is NaN"),
        ("llama-tied-padded", {"tie_word_embeddings": None}, "no `lm_head.weight`"),
        ("llama", {"hidden_act": "mish"}, "`hidden_act`"),
        ("llama", {"attention_bias": True}, "`attention_bias`"),
        ("llama", {"hidden_size": "wide"}, "`hidden_size`"),
        ("llama", {"num_attention_heads": 0}, "no attention heads"),
        ("llama", {"num_key_value_heads": 3}, "do not fit"),
        ("llama", {"num_hidden_layers": 10**9}, "layers and experts"),
        ("llama", {"vocab_size": 2**63}, "which no model has"),
        ("llama", {"num_hidden_layers": 3}, "no `model.layers.2.input_layernorm.weight`"),
        ("llama", {"num_hidden_layers": 1}, "no place for the tensors `model.layers.1."),
        ("llama", {"intermediate_size": 40}, "[40, 32], which is [48, 32]"),
        ("llama", {"tie_word_embeddings": True}, "ties `lm_head.weight`"),
        ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 2}}, "`rope_scaling`"),
        ("llama", {"is_causal": False}, "`is_causal`"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "`transformers_weights`"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "`per_layer_config`"),
        ("llama", {"rms_norm_eps": -0.5}, "epsilon"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "`layer_types`"),
        ("gpt2", {"num_attention_heads": 2}, "`num_attention_heads`"),
        ("mixtral", {"num_experts_per_tok": 5}, "there are 4 experts"),
        ("mixtral", {"num_experts_per_tok": 1}, "`num_experts_per_tok`"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "`scale_attn_by_inverse_layer_idx`"),
        ("gpt2", {"activation_function": "relu"}, "`activation`"),
        ("bert", {"position_embedding_type": "relative_key"}, "`position_embedding_type`"),
    ],
)
def test_a_config_that_cannot_be_mapped(copy, name, changes, words):
    source = copy(name)
    edit_json(source / "config.json", **changes)
    assert words in refusal("import", source, "--to", "megatron")


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("model.norm.weight", torch.ones(32, dtype=torch.int8), "quantised"),
        ("model.layers.0.mlp.up_proj.qweight", torch.ones(2), "quantised"),
        ("score.weight", torch.ones(2, 32), "no place for the tensors `score.weight`"),
        ("model.layers.0.mlp.up_proj.weight", torch.ones(48, 32).half(), "--dtype"),
        ("model.layers.0.input_layernorm.weight", torch.ones(32).half(), "--dtype"),
        ("model.layers.0.mlp.up_proj.weight", torch.tensor(1.0), "which is []"),
    ],
)
def test_a_tensor_that_does_not_fit(copy, name, tensor, words):
    source = copy("llama")
    save_file(tensors_in(source) | {name: tensor}, source / "model.safetensors")
    assert words in refusal("import", source)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_that_is_cut_off(copy, file):
    source = copy("llama")
    (source / file).write_bytes((source / file).read_bytes()[:-20])
    assert "cut off" in refusal("import", source)


def test_an_adapter_beside_a_model(copy):
    source = copy("llama")
    (source / "adapter_config.json").write_text("{}")
    assert "--merge-adapter" in refusal("import", source)


def test_a_config_whose_vocabulary_would_cut_trained_rows(copy, imported):
    config = copy("llama") / "config.json"
    edit_json(config, vocab_size=1000)
    assert "more than padding" in refusal(
        "export", imported("llama", "megatron"), "--config", config
    )


def test_overwrite_replaces_no_input(original, copy, imported):
    model, run = copy("llama"), imported("llama", "megatron")
    earlier = shutil.copytree(run / "release", run / "iter_0000005")
    before = content(model) | content(run)
    for command in [
        ["export", run, "-o", earlier],
        ["export", run, "--config", model, "-o", model],
        ["export", run, "--chat-template", model / "config.json", "-o", model],
        ["import", original("llama"), "--tokenizer", model, "-o", model],
    ]:
        assert "would replace" in cli(*command, "--overwrite").stderr
    assert content(model) | content(run) == before


def test_each_command_points_to_the_other(copy, imported):
    assert "`trainio import`" in refusal("export", copy("llama"))
    assert "`export`" in refusal("import", imported("llama", "nemo"))


@pytest.mark.parametrize("file", ["metadata.json", ".metadata"])
def test_an_unfinished_save(imported, file):
    saved = imported("llama", "megatron")
    (saved / "release" / file).unlink()
    assert "finish" in refusal("export", saved)


def test_nemos_unfinished_marker_and_modelopt_state(imported):
    saved = imported("llama", "nemo")
    (saved / "weights" / "modelopt_state").mkdir()
    assert "ModelOpt" in refusal("export", saved)
    saved.with_name("saved-unfinished").touch()
    assert "unfinished save" in refusal("export", saved)


def test_a_flipped_bit_is_found(imported):
    saved = imported("llama", "nemo")
    file = saved / "weights" / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[-2000] ^= 1
    file.write_bytes(data)
    assert "CRC-32" in refusal("export", saved)


def test_nothing_that_io_json_names_is_run(imported, tmp_path, monkeypatch):
    saved = imported("llama", "nemo")
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    file = saved / "context" / "io.json"
    file.write_text(file.read_text().replace("nemo.collections.llm.gpt.model.llama", "planted"))
    assert "is not supported" in refusal("export", saved)
    assert not (tmp_path / "ran").exists()


def test_io_json_decides_and_needs_its_defaults(imported, original, tmp_path):
    saved = imported("llama", "nemo")
    file = saved / "context" / "io.json"
    file.write_text(file.read_text().replace('"value": 10000,', '"value": 77,'))
    cli_report("export", saved, "-o", tmp_path / "edited")
    assert json.loads((tmp_path / "edited" / "config.json").read_text())["rope_theta"] == 77

    (saved / "context" / "model.yaml").unlink()
    file.write_text(file.read_text().replace("rotary_base", "unknown_field"))
    assert "leaves out `rotary_base`" in refusal("export", saved)
    assert cli_report("export", saved, "--config", original("llama"), "-o", tmp_path / "given")


def test_a_bridge_provider_of_another_architecture(imported):
    saved = imported("llama", "bridge")
    file = saved / "iter_0000000" / "run_config.yaml"
    file.write_text(file.read_text().replace("GPTModelProvider", "GemmaModelProvider"))
    assert "`GemmaModelProvider` is not supported" in refusal("export", saved)


@pytest.mark.parametrize("command", ["import", "export"])
def test_the_source_is_never_the_output(copy, imported, command):
    source = copy("llama") if command == "import" else imported("llama", "nemo")
    before = content(source)
    for output in (source, source.parent):
        assert cli(command, source, "-o", output, "--overwrite").returncode != 0
    assert content(source) == before
