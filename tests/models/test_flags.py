"""The flags that `import --to megatron` reports. test_megatron_lm.py gives them to Megatron-LM."""

import shutil
import subprocess

import pytest

from support import EXAMPLE_TOKENIZER, cli, cli_report, oracle
from support.models import edit_json
from trainio.connectors import import_checkpoint
from trainio.errors import UnsupportedError

torch, yaml = oracle("torch"), oracle("yaml")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "llama",
            ["--norm-epsilon 1e-6", "--swiglu", "--disable-bias-linear", "--hidden-dropout 0"],
        ),
        ("llama-3", ["--use-rope-scaling", "--rope-scaling-factor 32", "--rotary-base 500000"]),
        ("llama-linear-biased", ["--rotary-seq-len-interpolation-factor 4"]),
        ("llama-tied-padded", ["--vocab-size 1539", "--padded-vocab-size 1664"]),
        ("mistral", ["--window-size 3,0"]),
        ("qwen2-windowed", ["--window-size 2,0", "--window-attn-skip-freq [0,1]"]),
        ("qwen3", ["--qk-layernorm", "--kv-channels 16"]),
        ("qwen3_moe-mixed", ["--moe-layer-freq [0,1]", "--moe-router-pre-softmax"]),
        ("megatron-bert", ["--no-bias-gelu-fusion", "--norm-epsilon 1e-12"]),
    ],
)
def test_the_flags_state_what_megatron_would_not_restore(original, name, expected):
    line = " ".join(import_checkpoint(original(name), to="megatron").megatron_flags) + " "
    assert [it for it in expected if f"{it} " not in line] == []


def test_text_json_and_python_agree_also_when_cached(original, tmp_path):
    out = tmp_path / "it's $HOME; `a` b"
    command = ["import", original("qwen2-windowed"), "--to", "megatron", "-o", out.name]
    first, again = (cli(*command, cwd=tmp_path).stdout for _ in range(2))
    assert first.startswith("Imported") and again.startswith("Already imported")

    flags = cli_report(*command, cwd=tmp_path)["megatron_flags"]
    assert flags[:2] == ["--pretrained-checkpoint", str(out)]
    assert flags[-2:] == ["--tokenizer-model", str(out / "release" / "tokenizer")]
    assert import_checkpoint(original("qwen2-windowed"), out, to="megatron").megatron_flags == flags
    for text in (first, again):
        pasted = "printf '%s\\n' " + text.partition("restore them all:\n")[2]
        assert subprocess.check_output(["sh", "-c", pasted], text=True).splitlines() == flags


@pytest.mark.parametrize("to", ["nemo", "bridge"])
def test_frameworks_that_read_their_config_get_no_flags(original, to):
    assert import_checkpoint(original("llama-3"), to=to).megatron_flags == []


def test_a_bert_without_a_next_sentence_head_says_so(original, tmp_path):
    model = oracle("transformers").MegatronBertForMaskedLM.from_pretrained(
        original("megatron-bert")
    )
    model.save_pretrained(tmp_path)
    report = import_checkpoint(tmp_path, to="megatron")
    assert report.megatron_flags[-1] == "--bert-no-binary-head"
    assert "`num_tokentypes`" in str(report.notes)
    for name in ("megatron-bert", "gpt2"):
        flags = import_checkpoint(original(name), to="megatron").megatron_flags
        assert "--bert-no-binary-head" not in flags


def test_a_scaling_that_no_flag_can_state_is_refused(original, tmp_path):
    source = shutil.copytree(original("llama"), tmp_path / "source")
    edit_json(source / "config.json", rope_parameters={"rope_type": "linear", "factor": 2.5})
    with pytest.raises(UnsupportedError, match="whole numbers only"):
        import_checkpoint(source, tmp_path / "out", to="megatron")
    assert not (tmp_path / "out").exists()
    assert import_checkpoint(source, to="bridge").family == "llama"


@pytest.mark.parametrize("tokenizer", [None, EXAMPLE_TOKENIZER])
def test_a_replaced_tokenizer_is_not_named(original, tmp_path, monkeypatch, tokenizer):
    """`--use-checkpoint-args` prefers the saved name to `--tokenizer-model`."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    snapshot = shutil.copytree(
        original("llama"), tmp_path / "models--org--model/snapshots" / ("b" * 40)
    )
    (snapshot / ".gitattributes").touch()
    megatron, bridge = (
        import_checkpoint(f"hf://org/model@{snapshot.name}", to=to, tokenizer=tokenizer).path
        for to in ("megatron", "bridge")
    )
    args = torch.load(megatron / "release" / "common.pt", weights_only=False)["args"]
    run = yaml.safe_load((bridge / "iter_0000000" / "run_config.yaml").read_text())
    expected = None if tokenizer else "org/model"
    assert args.tokenizer_model == run["tokenizer"]["tokenizer_model"] == expected
