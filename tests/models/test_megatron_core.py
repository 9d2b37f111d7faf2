"""megatron-core loads what we import, and we export what it saved."""

import json
import shutil

import pytest

from support import EXAMPLE_TOKENIZER, SMOLLM2, cli, cli_report, hub_folder, oracle
from support.models import (
    MODELS,
    VOCAB_SIZE,
    assert_same_tensors,
    edit_json,
    largest_difference,
    load_model,
    logits_of,
    save_model,
    tensors_in,
)

torch = oracle("torch")

IN_CORE = [name for name in MODELS if name != "bert"]
# Experts run at TP 2 only with sequence parallelism, which torch's norms do not have.
SPLIT = [name for name in IN_CORE if "moe" not in name and name != "mixtral"]
RESAVED = {
    "llama at TP 2": ("llama", {"tp": 2}),
    "biases at TP 2": ("llama-linear-biased", {"tp": 2}),
    "gpt2 at TP 2": ("gpt2", {"tp": 2}),
    "bert at TP 2": ("megatron-bert", {"tp": 2, "is_bert": True}),
    "mixtral at TP 2": ("mixtral", {"tp": 2}),
    "qwen3 at PP 2": ("qwen3", {"pp": 2}),
    "tied at PP 2": ("llama-tied-padded", {"pp": 2}),
    "virtual stages": ("deep", {"pp": 2, "vp": 2}),
    "mixtral at EP 2": ("mixtral", {"ep": 2}),
    "mixed layers at EP 2": ("qwen3_moe-mixed", {"ep": 2}),
    "a key for each shard": ("qwen3_moe", {"ep": 2, "layout": {"singleton_local_shards": True}}),
}

SIZES = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "padded_vocab_size": VOCAB_SIZE + 128,
    "tokenizer_type": "HuggingFaceTokenizer",
    "tokenizer_model": str(EXAMPLE_TOKENIZER),
}
ROTARY = SIZES | {
    "swiglu": True,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "group_query_attention": True,
    "num_query_groups": 2,
    "untie_embeddings_and_output_weights": True,
}
# Models that start in megatron-core: the family that each must come out as, and its flags.
NATIVE = {
    "rotary base": ("llama", ROTARY | {"rotary_base": 50}),
    "interleaved rotary": ("qwen2", ROTARY | {"rotary_interleaved": True, "add_qkv_bias": True}),
    "interleaved with norms": (
        "qwen3",
        ROTARY | {"rotary_interleaved": True, "qk_layernorm": True},
    ),
    "zero-centred norms": ("gpt2", SIZES | {"apply_layernorm_1p": True}),
    "exact GELU": ("gpt2", SIZES | {"bias_gelu_fusion": False}),
    "window": ("mistral", ROTARY | {"window_size": (3, 0)}),
    "experts": ("mixtral", ROTARY | {"num_experts": 4, "moe_ffn_hidden_size": 16}),
    "bert": ("megatron-bert", SIZES | {"bert_binary_head": True, "bias_gelu_fusion": False}),
    "bert without types": (
        "megatron-bert",
        SIZES | {"bias_gelu_fusion": False, "apply_layernorm_1p": True},
    ),
}


def concatenated_instead(source, folder):
    """A model whose import has queries, keys and values end to end, as a wrong importer's would."""
    tensors = tensors_in(source)
    for layer in range(2):
        names = [f"model.layers.{layer}.self_attn.{it}_proj.weight" for it in "qkv"]
        groups = torch.cat([tensors[name] for name in names]).view(2, 32, 32)
        for name, rows in zip(names, groups.split([16, 8, 8], dim=1), strict=True):
            tensors[name] = rows.reshape(-1, 32).clone()
    shutil.copytree(source, folder)
    oracle("safetensors.torch").save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def work(tmp_path_factory, original, in_megatron):
    folder = tmp_path_factory.mktemp("megatron")
    sources = {name: original(name) for name in IN_CORE}
    sources["wrong"] = concatenated_instead(original("llama"), folder / "wrong-source")
    sources["deep"] = save_model("llama", folder / "deep-source", num_hidden_layers=4)
    jobs = []
    for name, source in sources.items():
        cli_report("import", source, "--to", "megatron", "-o", folder / name)
        job = {"load": folder / name / "release", "is_bert": "bert" in name}
        for size in (1, 2) if name in SPLIT else (1,):
            jobs.append(job | {"tp": size, "logits": folder / f"{name}-{size}.pt"})
    for case, (name, sizes) in RESAVED.items():
        jobs.append({"load": folder / name / "release", "save": folder / case} | sizes)
    for case, (family, flags) in NATIVE.items():
        outputs = {"save": folder / case, "logits": folder / f"{case}.pt"}
        jobs.append({"flags": flags, "is_bert": "bert" in family} | outputs)
    in_megatron(jobs)
    return folder


@pytest.mark.parametrize(("name", "size"), [(it, 1) for it in IN_CORE] + [(it, 2) for it in SPLIT])
def test_an_import_gives_the_logits_of_transformers(work, original, name, size):
    expected = logits_of(load_model(original(name)))
    assert largest_difference(torch.load(work / f"{name}-{size}.pt"), expected) < 1e-4


def test_a_wrong_interleave_fails_that_comparison(work, original):
    expected = logits_of(load_model(original("llama")))
    assert largest_difference(torch.load(work / "wrong-1.pt"), expected) > 0.1


@pytest.mark.parametrize("layout", ["megatron", "megatron_legacy"])
@pytest.mark.parametrize("case", RESAVED)
def test_a_parallel_save_exports_to_the_original_tensors(work, original, tmp_path, case, layout):
    saved = work / case / "legacy" if layout == "megatron_legacy" else work / case
    report = cli_report("export", saved, "-o", tmp_path / "out")

    name = RESAVED[case][0]
    assert_same_tensors(
        tmp_path / "out", work / "deep-source" if name == "deep" else original(name)
    )
    assert (report["from"], report["step"]) == (layout, 12)
    assert [key.partition(".")[0] for key in report["left_out"]] == ["optimizer"]


@pytest.mark.parametrize("folder", [".", "legacy"])
@pytest.mark.parametrize("case", NATIVE)
def test_a_model_from_megatron_keeps_its_logits(work, tmp_path, case, folder):
    report = cli_report("export", work / case / folder, "-o", tmp_path / "out")

    logits = logits_of(load_model(tmp_path / "out"))
    assert largest_difference(torch.load(work / f"{case}.pt"), logits) < 1e-4
    assert report["family"] == NATIVE[case][0]
    assert (report["vocab_size"], logits.shape[-1]) == (VOCAB_SIZE, VOCAB_SIZE)
    assert (tmp_path / "out" / "chat_template.jinja").exists()


def test_a_config_that_conflicts_with_the_args_is_refused(work, original, tmp_path):
    config = shutil.copy(original("llama") / "config.json", tmp_path / "config.json")
    edit_json(config, rms_norm_eps=1e-5)
    export = ["export", work / "rotary base", "--config", config, "-o", tmp_path / "out"]

    done = cli(*export)
    assert done.returncode == 1 and not (tmp_path / "out").exists()
    assert "`rotary_base` is 50.0 there and 10000.0 in `--config`" in done.stderr

    edit_json(config, rope_parameters={"rope_type": "default", "rope_theta": 50})
    assert cli_report(*export)["family"] == "llama"


def test_a_save_without_args_takes_a_config_and_checks_it(work, original, tmp_path):
    saved = shutil.copytree(work / "llama at TP 2" / "iter_0000012", tmp_path / "saved")
    torch.save({}, saved / "common.pt")
    assert "--config" in cli("export", saved, "-o", tmp_path / "out").stderr
    for other, fault in [("qwen2", "linear_qkv.bias"), ("llama-3", "[256, 32], which is [64, 32]")]:
        done = cli("export", saved, "--config", original(other), "-o", tmp_path / "out")
        assert "disagrees with the weights" in done.stderr and fault in done.stderr

    cli_report("export", saved, "--config", original("llama"), "-o", tmp_path / "out")
    assert_same_tensors(tmp_path / "out", original("llama"))


def test_a_config_in_megatrons_names_can_state_what_shapes_hide(work, tmp_path):
    saved = shutil.copytree(work / "interleaved rotary" / "iter_0000012", tmp_path / "saved")
    torch.save({}, saved / "common.pt")
    fields = NATIVE["interleaved rotary"][1] | {
        "activation_func": "silu",
        "gated_linear_unit": True,
    }
    fields["share_embeddings_and_output_weights"] = False
    (tmp_path / "fields.json").write_text(json.dumps(fields))

    cli_report("export", saved, "--config", tmp_path / "fields.json", "-o", tmp_path / "out")
    logits = logits_of(load_model(tmp_path / "out"))
    assert largest_difference(torch.load(work / "interleaved rotary.pt"), logits) < 1e-4


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("qk_l2_norm", True),
        ("apply_residual_connection_post_layernorm", True),
        ("softmax_scale", 1.0),
        ("multi_latent_attention", True),
        ("window_size", (3, 3)),
        ("position_embedding_type", "yarn"),
        ("spec", ["my_module", "my_spec"]),
    ],
)
def test_a_setting_that_no_family_has_is_refused_by_name(work, tmp_path, flag, value):
    saved = shutil.copytree(work / "rotary base" / "iter_0000012", tmp_path / "saved")
    common = torch.load(saved / "common.pt", weights_only=False)
    setattr(common["args"], flag, value)
    torch.save(common, saved / "common.pt")

    done = cli("export", saved, "-o", tmp_path / "out")
    assert done.returncode == 1 and f"`{flag}`" in done.stderr


def test_a_missing_rank_is_an_unfinished_save(work, tmp_path):
    saved = shutil.copytree(work / "qwen3 at PP 2" / "legacy", tmp_path / "saved")
    shutil.rmtree(saved / "iter_0000012" / "mp_rank_00_001")
    assert "unfinished save" in cli("export", saved, "-o", tmp_path / "out").stderr


def test_fp8_state_is_left_out_and_reported(work, original, tmp_path):
    saved = shutil.copytree(work / "llama at TP 2" / "legacy", tmp_path / "saved")
    key = "decoder.layers.0.mlp.linear_fc2._extra_state"
    for file in saved.glob("*/*/model_optim_rng.pt"):
        state = torch.load(file, weights_only=False)
        state["model"][key] = torch.ones(40, dtype=torch.uint8)
        torch.save(state, file)

    report = cli_report("export", saved, "-o", tmp_path / "out")
    assert key in report["left_out"] and any("FP8" in note for note in report["notes"])
    assert_same_tensors(tmp_path / "out", original("llama"))


@pytest.mark.full("connect")
@pytest.mark.parametrize(("name", "limit"), [(SMOLLM2, 1e-4), ("openai-community/gpt2", 2e-4)])
def test_a_published_model(tmp_path, in_megatron, name, limit):
    source = hub_folder(name, weights=True)
    imported = cli_report("import", f"hf://{name}", "--to", "megatron", "-o", tmp_path / "in")
    in_megatron([{"load": f"{imported['path']}/release", "logits": tmp_path / "logits.pt"}])
    expected = logits_of(load_model(source))
    assert largest_difference(torch.load(tmp_path / "logits.pt"), expected) < limit

    cli_report("export", imported["path"], "-o", tmp_path / "out")
    assert logits_of(load_model(tmp_path / "out")).equal(expected)
    found = {
        key.removeprefix("transformer."): it for key, it in tensors_in(tmp_path / "out").items()
    }
    weights = {key: it for key, it in tensors_in(source).items() if key not in imported["left_out"]}
    assert_same_tensors(found, weights)
