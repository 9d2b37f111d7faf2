"""Faults that users have reported in other projects' chat handling."""

import json
import shutil

import pytest
from chat.stock_templates import BOS, CHATS, EOS, SOURCES, call, reply, result, user

import support
import trainio
from support import packs


def packed(tmp_path, rows, folder, template, output="out.parquet", **options):
    (tmp_path / "template.jinja").write_text(template, "utf-8")
    inputs, output = [support.write_jsonl(tmp_path / "in.jsonl", rows)], tmp_path / output
    options |= {"tokenizer": folder, "chat_template": tmp_path / "template.jinja"}
    report = trainio.pack(inputs, output, pack_size=2048, **options)
    decoder = support.oracle("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    return report, sorted(packs.marked(sample, decoder) for sample in packs.read_samples(output))


def test_prompts_are_not_trained_for_want_of_generation_tags():
    """Megatron-Bridge issue 3359, TRL issue 4879."""
    folder = support.hub_folder(support.SMOLLM2)
    template = trainio.ChatTemplate(folder)
    assert template.describe().mask_method == "tracked"
    assert str(template.encode([user("2+2?"), reply("4")])).endswith(
        "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n⟦4<|im_end|>⟧\n"
    )


@pytest.mark.parametrize("output", ["out.parquet", "out.npy"])
def test_an_eos_between_turns_is_trained_and_ends_no_sample(output, byte_level, tmp_path):
    """Megatron-Bridge pull 5213."""
    rows = [{"messages": CHATS["multi-turn"]}]
    _, samples = packed(tmp_path, rows, byte_level.folder, SOURCES["mistral_v3"], output)
    assert samples == [
        f"{BOS}[INST] Uuu one [/INST]«Rrr one.{EOS}»[INST] Uuu two? [/INST]«Rrr two{EOS}»"
    ]


def test_bos_is_not_added_to_a_text_that_has_it(byte_level, tmp_path):
    """TRL issue 1400."""
    library = support.oracle("tokenizers")
    folder = shutil.copytree(byte_level.folder, tmp_path / "tokenizer")
    tokenizer = library.Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = [(BOS, tokenizer.token_to_id(BOS))]
    tokenizer.post_processor = library.processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=bos
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    assert tokenizer.encode("x").tokens[0] == BOS
    _, [sample] = packed(tmp_path, [{"messages": CHATS["single"]}], folder, SOURCES["llama3"])
    assert sample.startswith(BOS) and sample.count(BOS) == 1


@pytest.mark.parametrize("as_transformers", [False, True])
def test_a_span_that_ends_on_the_first_token_ends_there(as_transformers, byte_level):
    """transformers issue 47325."""
    template = byte_level.template(
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    encoded = template.encode([reply("Hi"), user(" you there")], as_transformers=as_transformers)
    assert encoded.mask == [True, False, False]


def test_gemmas_end_of_turn_is_trained_though_it_is_not_eos(byte_level):
    """axolotl issue 3754."""
    assert byte_level.marked("gemma3", CHATS["single"]).endswith("model\n⟦Rrr one<end_of_turn>⟧\n")
    assert byte_level.template(SOURCES["gemma3"]).describe().stop_tokens == ["<end_of_turn>"]


def test_the_think_block_of_qwen3s_last_turn_shifts_nothing(byte_level):
    """axolotl issue 3088."""
    assert byte_level.marked("qwen3", CHATS["multi-turn"]) == (
        "<|im_start|>user\nUuu one<|im_end|>\n<|im_start|>assistant\n⟦Rrr one.<|im_end|>⟧\n"
        "<|im_start|>user\nUuu two?<|im_end|>\n"
        "<|im_start|>assistant\n⟦<think>\n\n</think>\n\nRrr two<|im_end|>⟧\n"
    )


def test_one_rows_schema_gains_no_null_keys_from_anothers(byte_level, tmp_path):
    """ms-swift pull 10110."""
    properties = [{"city": {"type": "string"}}, {"days": {"type": "number", "default": None}}]
    tools = [{"name": "get_weather", "parameters": {"properties": each}} for each in properties]
    rows = [{"messages": CHATS["single"], "tools": [tool]} for tool in tools]
    _, samples = packed(tmp_path, rows, byte_level.folder, SOURCES["qwen2_5"])
    for tool, sample in zip(tools, samples, strict=True):
        assert f"<tools>\n{json.dumps(tool)}\n</tools>" in sample


def test_tool_calls_are_trained_and_never_dropped_in_silence(byte_level, tmp_path):
    """NeMo RL pull 1181."""
    rows = [{"messages": [user("Sky?"), reply(None, tool_calls=[call(1, '{"city":"Oslo"}')])]}]
    _, [sample] = packed(tmp_path, rows, byte_level.folder, SOURCES["qwen2_5"])
    assert '«<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n' in sample
    job = (tmp_path, rows, byte_level.folder, SOURCES["llama3"], "lossy.parquet")
    with pytest.raises(trainio.UnsupportedError, match=r"leaves out tool calls \(1\)"):
        packed(*job)
    rows[0]["messages"] += [result(1, "Sunny"), reply("Clear")]
    report, [sample] = packed(*job, accept_omissions=True)
    assert sample.count("«") == 1 and "«Clear" in sample
    assert "the chat template left out 1 tool call" in report.notes


@pytest.mark.parametrize(("train_on", "trained"), [("assistant", "«Rrr two"), ("all", "Uuu two")])
def test_a_message_can_be_left_out_of_the_loss(train_on, trained, byte_level, tmp_path):
    """verl pull 5472."""
    rows = [{"messages": [user("Uuu one"), reply("Rrr one", weight=0), *CHATS["multi-turn"][2:]]}]
    _, [sample] = packed(tmp_path, rows, byte_level.folder, SOURCES["qwen2"], train_on=train_on)
    targets = "".join(f"«{piece.partition('»')[0]}" for piece in sample.split("«")[1:])
    assert trained in targets and "Rrr one" in sample and "Rrr one" not in targets
