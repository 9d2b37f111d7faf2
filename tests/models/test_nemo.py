"""Real NeMo reads what we write, and we read what it writes."""

import json
import shutil
from pathlib import Path

import pytest

from support import EXAMPLE_TOKENIZER, cli, cli_report, oracle, run_oracle_script
from support.models import (
    MODELS,
    TOKENS,
    assert_same_tensors,
    edit_json,
    largest_difference,
    load_model,
    logits_of,
    save_model,
    tensors_in,
)

torch = oracle("torch")
pytestmark = pytest.mark.full("connect")

# NeMo has no window for some layers only, and builds all layers of a model alike.
LOADED = [name for name in MODELS if name not in ("qwen2-windowed", "qwen3_moe-mixed")]
# The families that NeMo converts: its class, and the sizes that its importer does not read.
CONVERTED = {
    "llama": ("LlamaModel", {}),
    "llama-3": ("LlamaModel", {}),
    "mistral": ("MistralModel", {}),
    "qwen2": ("Qwen2Model", {}),
    "qwen3": ("Qwen3Model", {"head_dim": 128}),
    "mixtral": ("MixtralModel", {}),
    "qwen3_moe": ("Qwen3Model", {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}),
    "bert": ("HuggingFaceBertModel", {}),
}
ADAPTERS = ["LoRA", "DoRA", "CanonicalLoRA"]


def for_transformers_4(name, folder):
    """NeMo's transformers would take the default for what version 5 keeps in `rope_parameters`."""
    save_model(name, folder, **CONVERTED[name][1])
    config = json.loads((folder / "config.json").read_text())
    older = {"torch_dtype": "float32", "num_experts": config.get("num_local_experts")}
    if rope := config.pop("rope_parameters", None):
        older["rope_theta"] = rope.pop("rope_theta")
        older["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    (folder / "config.json").write_text(json.dumps(config | older))
    return folder


def without_added_ids(folder):
    """NeMo's exporters of Mistral and BERT cut off the rows of tokens that were added later."""
    file = shutil.copytree(EXAMPLE_TOKENIZER, folder) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"] |= {it["content"]: it["id"] for it in tokenizer["added_tokens"]}
    file.write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="module")
def work(tmp_path_factory, original):
    folder, jobs = tmp_path_factory.mktemp("nemo"), {}

    def add(action, name, source, **job):
        place = folder / f"{action}-{name}"
        jobs[place.name] = job | {
            "do": action,
            "source": source,
            "output": place,
            "logits": f"{place}.pt",
            "tokens": TOKENS,
            "is_bert": "bert" in name,
        }

    tokenizer = without_added_ids(folder / "tokenizer")
    for name in LOADED:
        cli_report("import", original(name), "--tokenizer", tokenizer, "-o", folder / name)
        add("load", name, folder / name)
    for name, (model_class, _) in CONVERTED.items():
        add("export", name, folder / name)
        add(
            "import_",
            name,
            for_transformers_4(name, folder / f"hf-{name}"),
            **{"class": model_class},
        )
    for kind in ADAPTERS:
        add("adapt", kind, folder / "llama", **{"class": kind})
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    run_oracle_script("nemo", Path(__file__).with_name("in_nemo.py"), folder / "jobs.json")
    failures = json.loads((folder / "failures.json").read_text())

    def result(job):
        assert job not in failures, failures[job]
        return folder / job

    return result


@pytest.mark.parametrize("name", LOADED)
def test_nemo_loads_our_import(work, original, name):
    logits = torch.load(f"{work(f'load-{name}')}.pt")
    assert largest_difference(logits, logits_of(load_model(original(name)))) < 1e-4


@pytest.mark.parametrize("name", CONVERTED)
def test_nemo_exports_our_import_to_the_original_tensors(work, original, name):
    expected = tensors_in(original(name))
    if name == "bert":
        # NeMo exports the encoder alone.
        expected = {key[5:]: it for key, it in expected.items() if key.startswith("bert.")}
    assert_same_tensors(work(f"export-{name}"), expected)


@pytest.mark.parametrize("name", CONVERTED)
def test_we_export_nemos_import(work, tmp_path, name):
    report = cli_report("export", work(f"import_-{name}"), "-o", tmp_path / "out")
    assert_same_tensors(tmp_path / "out", work(f"hf-{name}"))
    assert report["family"] == name.partition("-")[0]

    source = shutil.copytree(work(f"hf-{name}"), tmp_path / "source")
    if name == "mistral":
        # NeMo's importer makes the window one token wider, and that is the model that it saved.
        edit_json(source / "config.json", sliding_window=5)
    assert logits_of(load_model(tmp_path / "out")).equal(logits_of(load_model(source)))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_nemos_logits_merged_and_in_peft(work, original, tmp_path, kind):
    """The canonical kind is Bridge's report 1818: its rows ignore the base's interleaving."""
    saved, base = work(f"adapt-{kind}"), load_model(original("llama"))
    expected = torch.load(f"{saved}.pt")
    assert largest_difference(expected, logits_of(base)) > 0.01

    cli_report("export", saved, "-o", tmp_path / "merged")
    assert largest_difference(expected, logits_of(load_model(tmp_path / "merged"))) < 1e-4

    cli_report("export", saved, "--adapter", "peft", "-o", tmp_path / "adapter")
    adapted = oracle("peft").PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert largest_difference(expected, logits_of(adapted.eval())) < 1e-4


def test_an_adapter_whose_base_moved_or_is_another(work, tmp_path):
    saved = shutil.copytree(work("adapt-LoRA"), tmp_path / "saved")
    edit_json(saved / "weights" / "adapter_metadata.json", model_ckpt_path="/gone/base")
    export = ["export", saved, "-o", tmp_path / "out"]
    assert "--base" in cli(*export).stderr
    assert cli(*export, "--base", work("qwen3")).returncode == 1
    assert cli_report(*export, "--base", work("llama"))["family"] == "llama"
