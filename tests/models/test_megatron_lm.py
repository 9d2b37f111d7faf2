"""Megatron-LM 0.21 takes the flags that we print, and we export what it saves."""

import json
import shutil

import pytest

from support import EXAMPLE_TOKENIZER, cli, cli_report, oracle
from support.models import (
    MODELS,
    VOCAB_SIZE,
    assert_same_tensors,
    largest_difference,
    load_model,
    logits_of,
    save_model,
)

torch, transformers = oracle("torch"), oracle("transformers")
pytestmark = pytest.mark.full("connect")

# Besides the usual models: the family of each, and what it changes.
VARIANTS = {
    "large epsilon": ("qwen3", {"rms_norm_eps": 0.01}),
    "exact GELU": (
        "gpt2",
        {"activation_function": "gelu", "resid_pdrop": 0.25, "embd_pdrop": 0.25},
    ),
    "squared ReLU": ("gpt2", {"activation_function": "relu2"}),
    "spare rows": ("qwen2", {"vocab_size": VOCAB_SIZE + 300}),
    "odd base": ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 2.5}}),
    "jitter": ("mixtral", {"router_jitter_noise": 0.01, "router_aux_loss_coef": 0.02}),
}
IMPORTED = [name for name in MODELS if name != "bert"] + list(VARIANTS)
WAYS = {"alone": [], "restored": ["--use-checkpoint-args"]}
# `--use-checkpoint-args` without our flags builds another model for each of these.
NOT_RESTORED = ["llama-linear-biased", "mistral", "qwen3", "exact GELU"]

GPT = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --max-position-embeddings 64 "
LLAMA = GPT + "--swiglu --normalization RMSNorm --disable-bias-linear --ffn-hidden-size 48 "
LLAMA += "--position-embedding-type rope --untie-embeddings-and-output-weights "
EXPERTS = LLAMA + "--num-experts 4 "
ADDED = "--tokenizer-special-tokens <one> <two> --chat-template {{messages[0].content}}! "
# Runs that start from random weights: the family and vocabulary of each, and its flags.
FROM_SCRATCH = {
    "defaults": ("gpt2", VOCAB_SIZE, GPT),
    "padded": ("llama", VOCAB_SIZE, LLAMA + "--make-vocab-size-divisible-by 1000"),
    "unused size": ("llama", VOCAB_SIZE, LLAMA + "--vocab-size 100"),
    "added tokens": ("llama", VOCAB_SIZE + 2, LLAMA + ADDED),
    "legacy format": ("llama", VOCAB_SIZE + 2, LLAMA + ADDED + "--ckpt-format torch"),
    "null tokenizer": ("llama", 1540, LLAMA + "--tokenizer-type NullTokenizer --vocab-size 1540"),
    "ignored GELU flag": ("gpt2", VOCAB_SIZE, GPT + "--openai-gelu --no-bias-gelu-fusion"),
    "interleaved": ("qwen3", VOCAB_SIZE, LLAMA + "--rotary-interleaved --qk-layernorm"),
    "window": (
        "qwen2",
        VOCAB_SIZE,
        LLAMA + "--add-qkv-bias --window-size 3,0 --window-attn-skip-freq 2",
    ),
    "YaRN": (
        "llama",
        VOCAB_SIZE,
        LLAMA
        + "--position-embedding-type yarn --rotary-scaling-factor 4 --mscale 0.5 "
        + "--yarn-original-max-position-embeddings 16",
    ),
    "partial rotary": ("phi3", VOCAB_SIZE, LLAMA + "--rotary-percent 0.5 --rotary-interleaved"),
    "partial rotary, QK norm": (
        "glm4_moe",
        VOCAB_SIZE,
        LLAMA + "--rotary-percent 0.5 --qk-layernorm",
    ),
    "layers without RoPE": ("smollm3", VOCAB_SIZE, LLAMA + "--no-rope-freq 2"),
    "experts": ("mixtral", VOCAB_SIZE, EXPERTS + "--moe-router-load-balancing-type seq_aux_loss"),
    "bert": ("megatron-bert", VOCAB_SIZE, GPT + "--no-bias-gelu-fusion"),
}
# Runs that no family can express, by the setting that the error names.
REFUSED = {
    "rotary_percent": EXPERTS + "--rotary-percent 0.5",
    "use_mup": LLAMA + "--use-mup --mup-base-hidden-size 16",
    "moe_router_score_function": EXPERTS + "--moe-router-score-function sigmoid",
    "moe_router_load_balancing_type": EXPERTS
    + "--moe-router-load-balancing-type sinkhorn --moe-aux-loss-coeff 0",
}


@pytest.fixture(scope="module")
def work(tmp_path_factory, original, in_bridge_environment):
    folder, jobs = tmp_path_factory.mktemp("megatron-lm"), []
    for name in IMPORTED:
        source = folder / name / "source"
        if name in VARIANTS:
            save_model(VARIANTS[name][0], source, **VARIANTS[name][1])
        else:
            shutil.copytree(original(name), source)
        report = cli_report("import", source, "--to", "megatron", "-o", folder / name / "start")
        flags = report["megatron_flags"]
        ways = {way: flags + more for way, more in WAYS.items()}
        if name in NOT_RESTORED:
            ways["bare"] = [*flags[:2], *flags[-2:], "--use-checkpoint-args"]
        for way, flags in ways.items():
            jobs.append({"flags": flags, "save": folder / name / way, "is_bert": "bert" in name})
    tokenizer = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", EXAMPLE_TOKENIZER]
    for name, flags in ({name: it[2] for name, it in FROM_SCRATCH.items()} | REFUSED).items():
        flags = [*tokenizer * ("NullTokenizer" not in flags), *flags.split()]
        jobs.append({"flags": flags, "save": folder / "new" / name, "is_bert": name == "bert"})
    in_bridge_environment("in_megatron_lm.py", jobs)
    return folder


@pytest.mark.parametrize("way", WAYS)
# Megatron's router adds its random jitter also in evaluation.
@pytest.mark.parametrize("name", [name for name in IMPORTED if name != "jitter"])
def test_the_printed_flags_build_the_imported_model(work, name, way):
    expected = logits_of(load_model(work / name / "source"))
    assert largest_difference(torch.load(work / name / way / "logits.pt"), expected) < 1e-4


@pytest.mark.parametrize("name", NOT_RESTORED)
def test_the_saved_args_alone_build_another_model(work, name):
    expected = logits_of(load_model(work / name / "source"))
    assert largest_difference(torch.load(work / name / "bare" / "logits.pt"), expected) > 1e-4


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", IMPORTED)
def test_a_run_from_an_import_exports_to_the_original(work, tmp_path, name, way):
    source, out = work / name / "source", tmp_path / "out"
    assert ".inf" in (work / name / way / "iter_0000007" / "run_config.yaml").read_text()
    report = cli_report("export", work / name / way, "-o", out)

    assert (report["from"], report["step"]) == ("megatron", 7)
    assert_same_tensors(out, source)
    before, after = load_model(source), load_model(out)
    assert logits_of(after).equal(logits_of(before))
    for key, value in json.loads((source / "config.json").read_text()).items():
        if "drop" in key or "router" in key or key.endswith(("_token_id", "_size")):
            assert getattr(after.config, key) == value, key


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_run_from_scratch_keeps_its_logits_and_loses_its_padding(work, tmp_path, name):
    run, out = work / "new" / name, tmp_path / "out"
    report = cli_report("export", run, "-o", out)

    logits = logits_of(load_model(out))
    assert (report["family"], logits.shape[-1]) == FROM_SCRATCH[name][:2]
    assert largest_difference(torch.load(run / "logits.pt"), logits) < 1e-4
    assert report["from"] == ("megatron_legacy" if name == "legacy format" else "megatron")


@pytest.mark.parametrize("name", ["added tokens", "legacy format"])
def test_what_a_run_changed_in_its_tokenizer_is_exported_or_named(work, tmp_path, name):
    report = cli_report("export", work / "new" / name, "-o", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")

    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "Hi!"
    # Megatron-LM saves the tokenizer only beside `torch_dist` weights.
    is_saved = name == "added tokens"
    assert ("<two>" in tokenizer.get_vocab()) == is_saved
    assert ("`<one>`, `<two>`" in str(report["notes"])) != is_saved


@pytest.mark.parametrize("name", ["defaults", "padded", "window", "YaRN", "experts", "bert"])
def test_the_saved_args_describe_the_same_model_as_the_run_config(work, tmp_path, name):
    run = shutil.copytree(work / "new" / name, tmp_path / "run")
    cli_report("export", run, "-o", tmp_path / "whole")
    (run / "iter_0000007" / "run_config.yaml").unlink()
    cli_report("export", run, "-o", tmp_path / "args")
    assert len({(tmp_path / it / "config.json").read_text() for it in ("whole", "args")}) == 1


@pytest.mark.parametrize("setting", REFUSED)
def test_a_run_that_no_family_can_express_is_refused_by_name(work, tmp_path, setting):
    done = cli("export", work / "new" / setting, "-o", tmp_path / "out")
    assert done.returncode == 1 and f"`{setting}`" in done.stderr, done.stderr
