"""The printed settings are Python that runs."""

import ast
import json
import shutil

import pytest
from packed.training import paste, tiny_llama

import trainio
from support import EXAMPLE_TOKENIZER, cli, oracle

transformers = oracle("transformers")
NAMES = [
    "a\u200eb\u202e\u2028",
    'it\'s "a"\\n\\',
    "a\nb\r\t\x1b\x7f\x85",
    "é😀 {x}%s#",
    "a[1]",
    "a*?",
]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("format", ["hf", "nemo", "bridge"])
def test_the_printed_settings_name_the_file_whatever_it_is_called(
    chats, tmp_path, monkeypatch, name, format
):
    monkeypatch.chdir(tmp_path)
    output = f"{name}/{name}.{'npy' if format == 'nemo' else 'parquet'}"
    options = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 768, "--format", format]
    done = cli("pack", chats, *options, "-o", output)
    assert done.returncode == 0, done.stderr
    text = done.stdout.partition("\nSettings for ")[2].partition("\n")[2]
    assert output in [getattr(node, "value", None) for node in ast.walk(ast.parse(text))]
    if format == "hf":
        # What the name would match as a glob.
        (tmp_path / "a1").mkdir()
        (tmp_path / "a1" / "a1.parquet").write_text("not this file")
        pasted = paste(text, tmp_path, monkeypatch)
        num_packs = len(trainio.PackedDataset(output))
        assert len(pasted["data"]["train"]) == len(pasted["packs"]) == num_packs


@pytest.mark.parametrize("kind", ["own", "jinja", "json", "folder"])
def test_a_base_model_is_saved_with_the_template_and_the_stop_token(
    pack, tmp_path, monkeypatch, kind
):
    tuned = transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    base = shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(config | {"eos_token": "<|endoftext|>"}))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": tuned.chat_template}))
    template = {
        "jinja": EXAMPLE_TOKENIZER / "chat_template.jinja",
        "json": tmp_path / "t.json",
        "folder": EXAMPLE_TOKENIZER,
    }.get(kind)
    if template:
        (base / "chat_template.jinja").unlink()

    pasted = paste(pack("hf", tokenizer=base, chat_template=template), tmp_path, monkeypatch)
    model = tiny_llama(len(tuned))
    model.generation_config.eos_token_id = model.config.eos_token_id = 0
    pasted["set_stop_token"](model)
    trainer = transformers.Trainer(
        model,
        pasted["trainer_args"],
        processing_class=pasted["tokenizer"],
        **pasted["trainer_data"],
    )
    trainer.save_model(tmp_path / "saved")

    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.chat_template, saved.eos_token) == (tuned.chat_template, tuned.eos_token)
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id
    assert stops == [0, tuned.eos_token_id]
