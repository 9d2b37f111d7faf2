"""Templates of other builds than the stock ones, their options, and chats that are wrong."""

import pytest
from chat.stock_templates import CHATS, EOS, SOURCES, TOOLS, call, reply, system, user

import trainio

CHAT = [user("a"), reply("b"), user("c"), reply("d")]
TURN = "'<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n'"
PROMPT = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
CHATML = "{% for m in messages %}{{ " + TURN + " }}{% endfor %}" + PROMPT


@pytest.mark.parametrize(
    "source",
    [
        CHATML.removesuffix(PROMPT),
        "{% for i in range(messages|length) %}{% set m = messages[i] %}{{ TURN }}{% endfor %}",
        "{% macro turn(m) %}{{ TURN }}{% endmacro %}"
        "{% for m in messages %}{{ turn(m) }}{% endfor %}",
        "{% set all %}{% for m in messages %}{{ TURN }}{% endfor %}{% endset %}{{ all }}",
        "{% set ns = namespace(t='') %}{% for m in messages %}{% set ns.t = ns.t + TURN %}"
        "{% endfor %}{{ ns.t }}",
        "{% for x in messages %}{% set m = dict(x) %}{{ TURN }}{% endfor %}",
        "{% for m in messages %}{{ '<|im_start|>%s\\n%s<|im_end|>\\n' % (m.role, m.content) }}"
        "{% endfor %}",
    ],
)
def test_the_mask_does_not_depend_on_how_a_template_is_built(source, byte_level):
    assert byte_level.marked(source.replace("TURN", TURN) + PROMPT, CHAT) == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n⟦b<|im_end|>⟧\n"
        "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n⟦d<|im_end|>⟧\n"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages|tojson }}",
        "{{ messages|map(attribute='content')|join(eos_token) }}",
        "{% for m in messages if m.role == 'assistant' %}"
        "{{ m.content }} after {{ messages[0].content }}{{ messages[2:]|join }}{% endfor %}",
    ],
)
def test_a_mask_that_is_in_doubt_is_refused(source, byte_level):
    with pytest.raises(trainio.UnsupportedError, match=r'(?s)cannot tell.*train_on="all"'):
        byte_level.marked(source, CHAT)
    assert all(byte_level.template(source, train_on="all").encode(CHAT).mask)


def test_replies_that_are_joined_must_have_one_weight(byte_level):
    chat = [user("a"), reply("b", weight=0), reply("c")]
    with pytest.raises(trainio.UnsupportedError, match="joins this reply"):
        byte_level.marked("mistral_medium_3_5", chat)


def test_a_preamble_in_an_opening_reply_is_not_trained(byte_level):
    source = CHATML.replace("{{", "{{ 'Say <|im_start|>assistant\\nnow.' if loop.first }}{{", 1)
    assert "now.<|im_start|>assistant\n⟦b<|im_end|>⟧" in byte_level.marked(source, CHAT[1:])


def test_the_close_of_tool_results_is_not_trained(byte_level):
    text = byte_level.marked("deepseekv3_v2", CHATS["tool"])
    assert "<｜tool▁outputs▁end｜>⟦Rrr one" in text


def test_a_stop_token_that_the_template_prints_only_between_turns_is_appended(byte_level):
    template = byte_level.template(SOURCES["glm4moe"])
    assert template.encode(CHAT).counts.num_appended_stop_tokens == 1
    assert byte_level.marked("glm4moe", CHAT).endswith("d<|user|>⟧")
    text = byte_level.marked("glm4moe", CHATS["tool-last"], TOOLS)
    assert text.endswith("</tool_call><|observation|>⟧")


def test_a_template_with_no_stop_token_is_counted_or_gets_the_eos(byte_level):
    plain = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}\n{% endfor %}"
    plain += "{{ 'assistant:' if add_generation_prompt }}"
    template = byte_level.template(plain)
    assert "append_stop_token=True" in template.describe().warnings[0]
    assert template.encode(CHAT).counts.num_without_stop_token == 1
    assert byte_level.marked(plain, CHAT, append_stop_token=True).endswith(f":⟦ d\n{EOS}⟧")


def test_tags_that_hold_a_prompt_or_lack_the_stop_token_are_corrected(byte_level):
    everything = "{% generation %}" + CHATML + "{% endgeneration %}"
    tagged = "{% generation %}{{ m.content }}{% endgeneration %}"
    only_text = CHATML.replace(
        "{{ " + TURN + " }}", f"<|im_start|>{{{{ m.role }}}}\n{tagged}<|im_end|>\n"
    )
    for source in (everything, only_text):
        encoded = byte_level.template(source).encode(CHAT)
        trained = [text.strip() for text, is_trained in encoded.stretches if is_trained]
        assert trained == ["b<|im_end|>", "d<|im_end|>"]
        assert encoded.counts.num_corrected_tags == 1


def test_text_that_a_template_cuts_is_counted(byte_level):
    template = byte_level.template(SOURCES["qwen3"])
    encoded = template.encode([user("a"), reply("b</think>lost</think>c")])
    assert "lost" not in str(encoded)
    assert encoded.notes == ["the chat template cut part of the text of 1 message"]


def test_a_dropped_system_message_is_an_error(byte_level):
    source = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(trainio.UnsupportedError, match=r"leaves out system messages \(1\)"):
        byte_level.marked(source, [system("s"), *CHAT])


def test_the_date_is_fixed_unless_given(byte_level):
    assert "Today Date: 01 Jan 2025" in byte_level.marked("llama3_2", CHAT)
    assert "Current date: 2031-02-03" in byte_level.marked("gptoss", CHAT, date="2031-02-03")
    assert byte_level.template(SOURCES["gptoss"]).describe().prints_date
    assert not byte_level.template(CHATML).describe().prints_date
    for date in ("today", "2025-02-30", "25-01-01"):
        with pytest.raises(trainio.UsageError, match="YYYY-MM-DD"):
            byte_level.template(CHATML, date=date)


def test_a_rows_variables_win_and_move_the_start(byte_level):
    source, off = SOURCES["qwen3"], {"enable_thinking": False}
    template = trainio.ChatTemplate(byte_level.ours, source, template_kwargs=off | {"typo": 1})
    assert template.describe().warnings == ["the chat template never reads `typo`"]
    assert "<think>\n\n</think>\n\n⟦d" in str(template.encode(CHAT))
    thinking = template.encode(CHAT, template_kwargs={"enable_thinking": True})
    assert "⟦<think>\n\n</think>\n\nd" in str(thinking)
    assert template.render(CHAT) == byte_level.apply(source, CHAT, tokenize=False, **off)


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([], "no messages"),
        ([user("a"), "b"], "message 2: it must be an object"),
        ([{"content": "a"}], "no `role`"),
        ([{"role": "user", "text": "a"}], "no `content`"),
        ([user(7)], "`content` must be text"),
        ([user([{"type": "image", "url": "x"}])], "type `image`"),
        ([reply("a", weight=0.5)], "`weight` must be 0 or 1"),
        ([user("a"), reply(None)], "`content` is null"),
        ([reply("", tool_calls=[{}])], "names a function"),
        ([user("a"), reply("", tool_calls=[call(1, "{oops")])], "as a JSON object"),
        ([user("a"), reply("", tool_calls=[call(1, {"n": 3**60})])], "write it as a string"),
    ],
)
def test_a_wrong_chat_is_a_bad_row(chat, cause, byte_level):
    with pytest.raises(trainio.DataError, match=cause):
        byte_level.marked("qwen2_5", chat)


@pytest.mark.parametrize(
    ("chat", "trained"),
    [
        ([user("a"), reply("", function_call={"name": "f"})], '{"name": "f", "arguments": {}}'),
        ([{"role": "human", "content": "a"}, {"role": "Assistant", "content": "b"}], "b<"),
        ([user("a"), reply("", refusal="no")], "no<"),
        ([user("a"), reply("", tool_calls=[{"name": "f", "args": {"x": 1}}])], ': {"x": 1}}'),
    ],
)
def test_other_layouts_are_read_as_pack_reads_them(chat, trained, byte_level):
    prompt, _, rest = byte_level.marked("qwen2_5", chat).partition("⟦")
    assert "<|im_start|>user\na<" in prompt and trained in rest


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("missing.jinja", trainio.UsageError, "is not a chat template"),
        ("{{ a }}\n{% if %}", trainio.DataError, "template line 2"),
        ("{{ raise_exception('no\\x1b[2J') }}", trainio.DataError, "rejects this chat: no[^\x1b]"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}"
            "{{ '' }}{% endfor %}{% endfor %}",
            trainio.UnsupportedError,
            "exceeds the limit",
        ),
    ],
)
def test_a_wrong_template_is_refused(source, error, cause, byte_level):
    with pytest.raises(error, match=cause):
        byte_level.marked(source, CHAT)


@pytest.mark.parametrize("flag", [{"train": False}, {"loss": 0}, {"masked": True}, {"Weight": 0}])
def test_other_trainers_flags_keep_a_reply_out_of_the_loss(flag, byte_level):
    marked = byte_level.marked(CHATML, [user("a"), reply("b", **flag), user("c"), reply("d")])
    assert marked.count("⟦") == 1 and "⟦d" in marked


def test_doubtful_messages_are_counted(byte_level):
    def counts(source, *messages):
        found = byte_level.template(source, accept_omissions=True).encode([user("a"), *messages])
        return {name: count for name, count in found.counts.items() if count}

    assert counts(CHATML, reply(" ")) == {"num_empty_replies": 1}
    critic = {"role": "critic", "content": "b"}
    assert counts(CHATML, critic, reply("c")) == {"num_unknown_roles": 1}
    assert counts(SOURCES["qwen3"], reply("Intro <think>x</think> y")) == {"num_shortened_texts": 1}
    hidden = reply("b", reasoning_content="", thinking="real")
    assert counts(SOURCES["qwen3"], hidden) == {"num_omitted_reasoning": 1}
    tagged = "{% if loop.last %}{% generation %}{{ TURN }}{% endgeneration %}"
    tagged += "{% else %}{{ TURN }}{% endif %}"
    last_only = f"{{% for m in messages %}}{tagged.replace('TURN', TURN)}{{% endfor %}}{PROMPT}"
    assert counts(last_only, *CHAT[1:])["num_untagged_replies"] == 1
