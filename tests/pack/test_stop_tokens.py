"""Templates from elsewhere, and what the report says about the token that ends a reply."""

import json
import shutil

import pytest

import support
import trainio

CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


@pytest.fixture
def base(tmp_path):
    """SmolLM2's tokenizer as a base model has it: no template, and another EOS."""
    folder = tmp_path / "base"
    folder.mkdir()
    shutil.copy(support.hub_folder(support.SMOLLM2) / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def pack(tmp_path, tokenizer, rows=({"messages": CHAT},), **options):
    inputs = support.write_jsonl(tmp_path / "in.jsonl", rows)
    options |= {"tokenizer": tokenizer, "pack_size": 256, "overwrite": True}
    return trainio.pack(inputs, tmp_path / "out.parquet", **options)


def test_an_untrained_eos_is_reported_with_the_steps_that_save_the_stop_token(base, tmp_path):
    report = pack(tmp_path, base, chat_template=support.SMOLLM2)
    [note] = report.notes
    assert "EOS `<|endoftext|>`" in note and "`<|im_end|>`" in note
    assert 'tokenizer.eos_token = "<|im_end|>"' in report.trainer_settings.text
    assert report.files == [str(tmp_path / "in.jsonl")]

    own = pack(tmp_path, support.SMOLLM2)
    assert own.num_tokens == report.num_tokens
    assert own.trains_eos and not own.notes and "eos_token" not in own.trainer_settings.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE})),
    ],
)
def test_a_template_is_read_from_a_file_or_its_folder(name, content, base, tmp_path):
    file = tmp_path / "chat" / name
    file.parent.mkdir()
    file.write_text(content)
    for source in (file, file.parent):
        assert pack(tmp_path, base, chat_template=source).num_trained_tokens == 2
        assert str(trainio.ChatTemplate(base, source).encode(CHAT)).endswith("⟦4<|im_end|>⟧")


def test_a_folders_tool_template_is_used_for_chats_with_tools(base, tmp_path):
    folder = tmp_path / "chat" / "additional_chat_templates"
    folder.mkdir(parents=True)
    (folder.parent / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tool_use.jinja").write_text("{{ tools | tojson }}" + TEMPLATE)
    template = trainio.ChatTemplate(base, folder.parent)
    assert template.render(CHAT).startswith("<|im_start|>")
    assert template.render(CHAT, tools=[{"name": "add"}]).startswith('[{"name": "add"}]')


def test_a_missing_template_is_named(base, tmp_path):
    with pytest.raises(trainio.DataError, match="has no chat template"):
        pack(tmp_path, base, chat_template=base)
    with pytest.raises(trainio.NotFoundError, match="no chat template at `some/file"):
        pack(tmp_path, base, chat_template="some/file.jinja")


def test_the_report_names_the_variable_that_keeps_earlier_reasoning(base, tmp_path):
    shown = "(m.reasoning_content if keep or loop.last) ~ m.content"
    (tmp_path / "t.jinja").write_text(TEMPLATE.replace("m.content", f"({shown})"))
    rows = [{"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "Add."}] * 2}]
    report = pack(tmp_path, base, rows, chat_template=tmp_path / "t.jinja")
    assert report.num_samples == 2
    assert any('template_kwargs={"keep": True}' in note for note in report.notes)
