"""Exports from run folders as Megatron-LM 0.21 and Bridge 0.8 lay them out.

These tests put a small run config around one of our imports. The slow ones in test_megatron_lm.py
and test_auto_bridge.py use whole configs from the real programs.
"""

import datetime
import json
import math
import shutil

import pytest

from support import oracle
from support.models import VOCAB_SIZE, assert_same_tensors, load_model, logits_of, save_model
from trainio.connectors import export_checkpoint, import_checkpoint
from trainio.errors import TrainioError, UnsupportedError

torch, yaml = oracle("torch"), oracle("yaml")

MEGATRON_LM = "megatron.training.models.gpt.GPTModelConfig"
BRIDGE = "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig"
# A builder's config has these fields itself, and the others in its `transformer`.
OUTER = """
    vocab_size should_pad_vocab make_vocab_size_divisible_by seq_length rotary_base rope_scaling
    rope_scaling_factor seq_len_interpolation_factor position_embedding_type
    share_embeddings_and_output_weights transformer_layer_spec mtp_layer_spec transformations
    _builder_
"""
STATE, TRACKER = "latest_train_state.pt", "latest_checkpointed_iteration.txt"


def saved_run(source, root, model_class=BRIDGE, sections=None, **changes):
    """A run whose step 10 holds `source`. As in the real ones, `tokenizer/` has no model config."""
    step = root / "iter_0000010"
    imported = import_checkpoint(source, to="bridge").path / "iter_0000000"
    shutil.copytree(imported, step, ignore=shutil.ignore_patterns("config.json", "generation*"))
    fields = yaml.safe_load((step / "run_config.yaml").read_text())["model"]
    fields |= {"_target_": "megatron.core.transformer.transformer_config.TransformerConfig"}
    fields["activation_func"] = fields["activation_func"]["_target_"].rpartition(".")[2]
    fields |= changes
    model = {key: fields.pop(key) for key in OUTER.split() if key in fields}
    run = {
        "model": model | {"_target_": model_class, "transformer": fields},
        "optimizer": {"grad_norm_skip_threshold": math.inf},
    }
    (step / "run_config.yaml").write_text(yaml.safe_dump(run | (sections or {})))
    return root


def save_state(root, step, **more):
    torch.save({key: torch.tensor(it) for key, it in ({"step": step} | more).items()}, root / STATE)


@pytest.mark.parametrize(("model_class", "layout"), [(BRIDGE, "bridge"), (MEGATRON_LM, "megatron")])
@pytest.mark.parametrize("name", ["llama-3", "mistral", "qwen2-windowed", "qwen3_moe", "gpt2"])
def test_a_builders_config_gives_the_model(original, tmp_path, name, model_class, layout):
    report = export_checkpoint(saved_run(original(name), tmp_path, model_class))
    assert (report["from"], report.step) == (layout, 10)
    assert_same_tensors(report.path, original(name))
    assert logits_of(load_model(report.path)).equal(logits_of(load_model(original(name))))


SHARED = {"a": [1]}
DUMPED = {
    "numbers": [math.inf, -math.inf, math.nan, 1e-8, 1e300, 2**64, -(2**200)],
    "keys": {0: "a", None: "b", 1.5: "c", True: "d", math.inf: "e", "k" * 2000: "f", "": "g"},
    "tuples as keys": {(1, 2): 3},
    "bytes": b"\xff\x00",
    "set": {1, 2},
    "dates": [datetime.date(2026, 1, 2), datetime.datetime(2026, 1, 2, 3, 4, 5)],
    "aliases": [SHARED] * 500,
    "text": [
        "{% if a %}\n\t'b' \"c\"\n\n" * 40,
        "it's\n\n long " * 40,
        "\0\x1b\x85\u2028😀",
        "<<",
        "=",
    ],
}


@pytest.mark.parametrize("kind", DUMPED)
def test_whatever_the_dumper_writes_is_read(original, tmp_path, kind):
    sections = {"logger": {"extra": DUMPED[kind]}}
    run = saved_run(original("llama"), tmp_path, BRIDGE, sections, extra=DUMPED[kind])
    assert_same_tensors(export_checkpoint(run).path, original("llama"))


def test_a_blend_of_very_many_files_is_read(original, tmp_path):
    run = saved_run(original("llama"), tmp_path)
    with (run / "iter_0000010" / "run_config.yaml").open("a") as file:
        file.write("data:\n  blend:\n" + "  - 1\n" * 260_000)
    assert export_checkpoint(run).family == "llama"


def module(name, **fields):
    return {"_target_": f"megatron.core.{name}"} | fields


def layer(attention="SelfAttention", mask="causal", **params):
    params["attn_mask_type"] = module("AttnMaskType", _name_=mask)
    inner = module("ModuleSpec", module=module(attention), params=params)
    return module(
        "ModuleSpec", module=module("TransformerLayer"), submodules={"self_attention": inner}
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layernorm_epsilon": math.nan}, "`layernorm_epsilon`"),
        ({"rotary_base": math.inf}, "`rotary_base`"),
        ({"softmax_scale": math.inf}, "`softmax_scale`"),
        ({"position_embedding_type": "yarn"}, "`position_embedding_type`"),
        (
            {"activation_func_tanh_clamp_scale_linear": 2.0},
            "`activation_func_tanh_clamp_scale_linear`",
        ),
        ({"activation_func": {"_target_": "mine.silu"}}, "`mine.silu`"),
        ({"moe_router_force_load_balancing": True}, "`moe_router_force_load_balancing`"),
        ({"moe_router_force_biased": 0.5}, "`moe_router_force_biased`"),
        ({"moe_num_hash_layers": 1}, "`moe_num_hash_layers`"),
        (
            {"moe_router_load_balancing_type": ["aux_loss", "quantile_balancing"]},
            "`quantile_balancing`",
        ),
        ({"transformations": {"default_te_spec": True}}, "`transformations`"),
        (
            {"_builder_": "mine.GPTModelBuilder"},
            "`mine.GPTModelBuilder` is not a class of Megatron",
        ),
        ({"_builder_": "megatron.training.HybridModelBuilder"}, "`HybridModelBuilder`"),
        ({"_target_": "megatron.core.MLATransformerConfig"}, "`MLATransformerConfig`"),
        ({"mtp_layer_spec": None}, "has no `transformer_layer_spec`"),
        (
            {"transformer_layer_spec": {"_target_": "mine.local_layer_spec"}},
            "`mine.local_layer_spec`",
        ),
        (
            {"transformer_layer_spec": module("get_gpt_decoder_block_spec", qk_l2_norm=True)},
            "qk_l2_norm",
        ),
        ({"transformer_layer_spec": layer("MLASelfAttention")}, "`MLASelfAttention`"),
        ({"transformer_layer_spec": layer(mask="no_mask")}, "`no_mask`"),
        ({"transformer_layer_spec": layer(softmax_scale=1)}, "`softmax_scale`"),
    ],
)
def test_a_setting_that_changes_the_model_is_refused_by_name(original, tmp_path, changes, words):
    with pytest.raises(UnsupportedError, match=words):
        export_checkpoint(saved_run(original("mixtral"), tmp_path, **changes))


def test_the_ordinary_layer_may_be_spelled_out(original, tmp_path):
    run = saved_run(original("llama"), tmp_path, transformer_layer_spec=layer())
    assert export_checkpoint(run).family == "llama"


def test_an_activation_that_was_not_saved_is_not_taken_for_the_default(original, tmp_path):
    run = saved_run(original("gpt2"), tmp_path, activation_func_fp8_input_store=False)
    file = run / "iter_0000010" / "run_config.yaml"
    file.write_text(file.read_text().replace("activation_func: fast_gelu", ""))
    with pytest.raises(UnsupportedError, match="has no `activation_func`"):
        export_checkpoint(run)


@pytest.mark.parametrize(("in_engine", "expected"), [(True, "gelu_new"), (False, "gelu")])
def test_transformer_engines_gelu_is_the_approximation(original, tmp_path, in_engine, expected):
    fields = {"activation_func": "gelu", "use_te_activation_func": in_engine}
    out = export_checkpoint(saved_run(original("gpt2"), tmp_path, **fields)).path
    assert json.loads((out / "config.json").read_text())["activation_function"] == expected


ROWS = VOCAB_SIZE + 128


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """A model with more rows than its tokenizer has tokens. As after training, none is zero."""
    return save_model("llama", tmp_path_factory.mktemp("padded"), vocab_size=ROWS)


@pytest.mark.parametrize(
    ("model_class", "tokenizer", "expected"),
    [
        (MEGATRON_LM, {}, VOCAB_SIZE),
        (MEGATRON_LM, {"vocab_size": VOCAB_SIZE + 5}, VOCAB_SIZE + 5),
        (MEGATRON_LM, {"vocab_size": 100}, VOCAB_SIZE),
        (MEGATRON_LM, {"vocab_size": 50_000}, VOCAB_SIZE),
        (MEGATRON_LM, {"special_tokens": ["<new>", "<|im_end|>"]}, VOCAB_SIZE + 1),
        (BRIDGE, {"padded_vocab_size": ROWS}, VOCAB_SIZE),
        # Bridge takes the size from the Hugging Face config, which often has spare rows.
        (BRIDGE, {}, ROWS),
    ],
)
def test_padding_is_told_from_tokens(padded, tmp_path, model_class, tokenizer, expected):
    run = saved_run(padded, tmp_path, model_class, {"tokenizer": tokenizer}, should_pad_vocab=False)
    report = export_checkpoint(run)
    rows = load_model(report.path).get_input_embeddings().weight
    assert (report.vocab_size, report.padded_vocab_size) == (expected, ROWS)
    assert rows.equal(load_model(padded).get_input_embeddings().weight[:expected])


def test_without_a_tokenizer_all_rows_stay_and_the_report_says_what_it_needs(padded, tmp_path):
    run = saved_run(padded, tmp_path, MEGATRON_LM, should_pad_vocab=False)
    shutil.rmtree(run / "iter_0000010" / "tokenizer")
    report = export_checkpoint(run)
    assert report.vocab_size == ROWS and "`config` with the original" in str(report.notes)


@pytest.mark.parametrize("model_class", [BRIDGE, MEGATRON_LM])
def test_the_model_that_a_run_names_gives_the_true_size(original, tmp_path, model_class):
    source = original("llama-tied-padded")
    sections = {"tokenizer": {"tokenizer_model": str(source)}}
    run = saved_run(
        source, tmp_path, model_class, sections, vocab_size=ROWS, should_pad_vocab=False
    )
    out = export_checkpoint(run).path
    assert_same_tensors(out, source)
    assert (out / "generation_config.json").read_text() == (
        source / "generation_config.json"
    ).read_text()


@pytest.fixture
def three_saves(original, tmp_path):
    """A run that holds a Llama as its release, a Qwen2 at step 10 and a Qwen3 at step 20."""
    root = shutil.copytree(
        import_checkpoint(original("llama"), to="megatron").path, tmp_path / "run"
    )
    saved_run(original("qwen3"), root)
    (root / "iter_0000010").rename(root / "iter_0000020")
    return saved_run(original("qwen2"), root)


@pytest.mark.parametrize(
    ("state", "tracker", "family"),
    [
        ({"step": 10}, "20", "qwen2"),
        ({"step": 20, "release": False}, "10", "qwen3"),
        ({"step": 10}, "release", "qwen2"),
        ({"step": 10}, "", "qwen2"),
        ({"step": 10}, None, "qwen2"),
        ({"step": 10, "release": True}, "20", "llama"),
    ],
)
def test_the_train_state_wins_over_the_tracker_file(three_saves, state, tracker, family):
    save_state(three_saves, **state)
    (three_saves / TRACKER).unlink()
    if tracker is not None:
        (three_saves / TRACKER).write_text(tracker)
    report = export_checkpoint(three_saves, three_saves.with_name("out"))
    assert report.family == family
    assert (f"`step={tracker}`" in str(report.notes)) == (tracker in ("10", "20"))


def test_a_train_state_that_names_no_saved_step_is_an_error(three_saves):
    (three_saves / TRACKER).write_text("10")
    save_state(three_saves, 30)
    with pytest.raises(TrainioError, match="has no step 30"):
        export_checkpoint(three_saves)
    (three_saves / STATE).write_bytes((three_saves / STATE).read_bytes()[:100])
    with pytest.raises(TrainioError, match=f"(?s){STATE}.*`step`"):
        export_checkpoint(three_saves)
    assert export_checkpoint(three_saves, step=20).family == "qwen3"


@pytest.mark.parametrize(
    "name",
    [
        STATE,
        "iter_0000030",
        "iter_0000020-unfinished",
        "iter_0000020/run_config.yaml",
        "iter_0000020/modelopt_state",
        "iter_0000020/tokenizer",
        "iter_0000020/tokenizer/generation_config.json",
    ],
)
def test_a_name_that_cannot_be_examined_is_not_taken_for_absent(three_saves, name):
    (three_saves / TRACKER).unlink()
    assert export_checkpoint(three_saves).family == "qwen3"
    path = three_saves / name
    if path.exists():
        path.rename(three_saves / "moved")
    path.symlink_to(path.name)  # `stat` fails on a loop, also for root.
    with pytest.raises(TrainioError, match=f"(?s){path.name}.*symbolic links"):
        export_checkpoint(three_saves)
