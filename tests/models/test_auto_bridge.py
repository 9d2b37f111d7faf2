"""We export what Megatron-Bridge 0.8 imported with its own code and saved with its own config."""

import shutil

import pytest

from support import EXAMPLE_TOKENIZER, cli, cli_report, oracle
from support.models import (
    VOCAB_SIZE,
    assert_same_tensors,
    largest_difference,
    load_model,
    logits_of,
    save_model,
)

torch, transformers = oracle("torch"), oracle("transformers")
pytestmark = pytest.mark.full("connect")

# Each job's model, what it changes in the Hugging Face config, and what in Bridge's.
JOBS = {
    name: (name, {}, {})
    for name in ["llama", "llama-tied-padded", "llama-3", "mistral", "qwen2", "qwen3", "qwen3_moe"]
} | {
    "linear scaling": ("llama-linear-biased", {"attention_bias": False, "mlp_bias": False}, {}),
    "spare rows": ("qwen2", {"vocab_size": VOCAB_SIZE + 64}, {}),
    "softmax first": ("qwen3_moe", {"norm_topk_prob": False}, {}),
    "padded by Bridge": (
        "llama",
        {},
        {"should_pad_vocab": True, "make_vocab_size_divisible_by": 1000},
    ),
    "dense modules": ("qwen3", {}, {"transformer_layer_spec": "modules"}),
    "sparse modules": ("qwen3_moe", {}, {"transformer_layer_spec": "modules"}),
    "partial function": ("qwen3_moe", {}, {"transformer_layer_spec": "partial"}),
}
REFUSED = {
    "transformer_layer_spec": ("llama", {}, {"transformer_layer_spec": "lambda"}),
    "softmax_scale": ("llama", {}, {"softmax_scale": 1.0}),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory, original, in_bridge_environment):
    folder, jobs = tmp_path_factory.mktemp("auto-bridge"), []
    for name, (model, changes, fields) in (JOBS | REFUSED).items():
        source = save_model(model, folder / name / "source", **changes)
        jobs.append({"source": source, "save": folder / name / "run", "fields": fields})
    source = folder / "bert" / "source"
    bert = transformers.MegatronBertForMaskedLM.from_pretrained(original("megatron-bert"))
    bert.save_pretrained(source)
    shutil.copytree(EXAMPLE_TOKENIZER, source, dirs_exist_ok=True)
    jobs.append({"source": source, "save": folder / "bert" / "run", "is_bert": True})
    in_bridge_environment("in_auto_bridge.py", jobs)
    return folder


@pytest.mark.parametrize("has_source", [True, False], ids=["beside its source", "moved"])
@pytest.mark.parametrize("name", [*JOBS, "bert"])
def test_what_bridge_saved_exports_to_the_original(work, tmp_path, name, has_source):
    source, out = work / name / "source", tmp_path / "out"
    run = shutil.copytree(work / name / "run", tmp_path / "run")
    config = run / "iter_0000000" / "run_config.yaml"
    text = config.read_text()
    assert ".inf" in text and ("BridgeGPTModelConfig" in text) == (name != "bert")
    if not has_source:
        config.write_text(text.replace(str(source), str(tmp_path / "gone")))
    report = cli_report("export", run, "-o", out)

    assert (report["from"], report["step"]) == ("bridge", 0)
    assert_same_tensors(out, source)
    logits = logits_of(load_model(out))
    assert largest_difference(torch.load(run / "logits.pt"), logits) < 1e-4
    assert logits.equal(logits_of(load_model(source)))


@pytest.mark.parametrize("setting", REFUSED)
def test_a_config_that_no_family_can_express_is_refused_by_name(work, tmp_path, setting):
    done = cli("export", work / setting / "run", "-o", tmp_path / "out")
    assert done.returncode == 1 and f"`{setting}`" in done.stderr, done.stderr
