"""A reply is trained from the end of the generation prompt through its stop token, however the
template is built. A template for which that cannot be done is refused."""

import pytest
from chat.stock_templates import EOS, SOURCES, call, reply, result, user

import trainio

ONE = [user("a"), reply("b")]
TWO = [*ONE, user("c"), reply("d")]
CALL = [user("a"), reply("", tool_calls=[call(1, {"city": "Oslo"})])]
OPEN, END = "<|im_start|>", "<|im_end|>"


def loop(turn, prompt=""):
    """A template that prints the expression `turn` for each message `m`."""
    each = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    return each + "{{ " + repr(prompt) + " if add_generation_prompt }}"


def by_role(user_turn, reply_turn, prompt):
    return loop(f"({user_turn}) if m.role == 'user' else ({reply_turn})", prompt)


def trained(pair, source, chat, **options):
    samples = pair.template(source, **options).samples(chat)
    return [text for sample in samples for text, is_trained in sample.stretches if is_trained]


HEADED = f"'{OPEN}' + m.role + '\\n' + m.content"
PROMPT = f"{OPEN}assistant\n"


@pytest.mark.parametrize(
    "closer",
    [
        f"<|end|>message<|im_sep|>{END}",
        f"<|end|>message<|im_sep|>{EOS}",
        f"\n</answer>\n{END}",
        f"<|end|>{END}",
    ],
)
def test_a_closer_of_several_tokens_is_trained_through_its_last(closer, byte_level):
    source = loop(f"{HEADED} + {closer!r} + '\\n'", PROMPT)
    assert trained(byte_level, source, TWO) == [f"b{closer}", f"d{closer}"]


@pytest.mark.parametrize("after", [f"{OPEN}user<|im_sep|>", f"\n{OPEN}user\n", "<|user|>"])
def test_the_next_header_in_a_replys_turn_is_not_trained(after, byte_level):
    source = by_role(f"m.content + '{END}'", f"{PROMPT!r} + m.content + {END + after!r}", PROMPT)
    assert trained(byte_level, source, TWO) == [f"b{END}", f"d{END}"]


@pytest.mark.parametrize(
    ("header", "prompt", "start"),
    [
        ("\n<|assistant|>", "<|assistant|><think>", ""),
        ("<|assistant|>\n", "\n\n<|assistant|>\n", ""),
        ("<|assistant|>", "<|assistant|>\n", ""),
        ("<|assistant|> ", "<|assistant|>\n", " "),
        ("### Reply :\n", "### Reply:\n", ""),
        (f"{END}<|assistant|>", "<|assistant|>", ""),
    ],
)
def test_a_header_that_differs_from_the_prompt_is_not_trained(header, prompt, start, byte_level):
    source = by_role("'<|user|>' + m.content + '.'", f"{header!r} + m.content + '{EOS}'", prompt)
    assert trained(byte_level, source, TWO) == [f"{start}b{EOS}", f"{start}d{EOS}"]


def test_without_a_generation_prompt_the_model_writes_the_header(byte_level):
    source = loop(f"{HEADED} + '{END}'")
    assert trained(byte_level, source, TWO) == [f"{PROMPT}b{END}", f"{PROMPT}d{END}"]


@pytest.mark.parametrize("text", ["d", ""])
def test_a_final_reply_may_be_printed_after_the_loop(text, byte_level):
    source = (
        "{% set last = messages[-1] if messages[-1].role == 'assistant' else none %}"
        + loop(f"{HEADED} + '{END}'", PROMPT).replace(
            "in messages", "in (messages[:-1] if last else messages)"
        )
        + f"{{{{ {PROMPT!r} + last.content + '{END}' if last }}}}"
    )
    assert trained(byte_level, source, [*TWO[:3], reply(text)]) == [f"b{END}", f"{text}{END}"]


def test_a_call_may_open_otherwise_than_text(byte_level):
    calls = "'Bot:\\n<tool_call>' + m.tool_calls[0].function | tojson if m.tool_calls"
    source = by_role("'You: ' + m.content + '\\n'", f"({calls} else 'Bot: ' + m.content)", "Bot: ")
    source = source.replace("{% endfor %}", f"{{{{ '{EOS}' if m.role != 'user' }}}}{{% endfor %}}")
    [text] = trained(byte_level, source, CALL)
    assert text.startswith('\n<tool_call>{"name"') and text.endswith(f"}}{EOS}")


def test_no_stop_token_is_doubled(byte_level):
    twice = loop(f"{HEADED} + '{END}{END}'", PROMPT)
    assert trained(byte_level, twice, ONE) == [f"b{END}"]
    once = loop(f"{HEADED} + '{END}'", PROMPT)
    written = [user("a"), reply(f"b{END}")]
    assert trained(byte_level, once, written, special_tokens_in_text="keep") == [f"b{END}"]
    # No trial chat has the key that this template insists on.
    strict = "{{ raise_exception('no') if not messages[0].mood }}" + once
    chat = [user("a", mood="calm"), reply("b")]
    assert trained(byte_level, strict, chat, append_stop_token=True) == [f"b{END}"]


def test_a_call_whose_turn_the_template_leaves_open_gets_its_stop_token(byte_level):
    chat = [user("a"), reply(None, tool_calls=[call(1, '{"city": "Oslo"}')])]
    for name in ("lfm2_2_5_vl_v2", "deepseekv3_v3_training"):
        [text] = trained(byte_level, SOURCES[name], chat)
        assert text.endswith(tuple(byte_level.template(SOURCES[name]).describe().stop_tokens))
        assert text.endswith((END, "<｜end▁of▁sentence｜>"))


@pytest.mark.parametrize(
    ("header", "prompt"),
    [("### Response: ", "### Assistant: "), (f"{OPEN}model\n", PROMPT), ("", "Assistant: ")],
)
def test_a_template_whose_prompt_does_not_fit_its_replies_is_refused(header, prompt, byte_level):
    source = by_role("m.content + '\\n'", f"{header!r} + m.content + '{EOS}'", prompt)
    assert "generation prompt ends in" in byte_level.template(source).describe().warnings[0]
    with pytest.raises(trainio.UnsupportedError, match="generation prompt ends in"):
        trained(byte_level, source, ONE)
    tagged = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}\n{% else %}"
        + f"{header}{{% generation %}}{{{{ m.content }}}}{EOS}{{% endgeneration %}}"
        + f"{{% endif %}}{{% endfor %}}{{{{ {prompt!r} if add_generation_prompt }}}}"
    )
    assert [text.strip() for text in trained(byte_level, tagged, ONE)] == [f"b{EOS}"]


def test_a_reply_that_omissions_emptied_is_not_trained(byte_level):
    chat = [*CALL, result(1, "Sunny"), reply("Clear")]
    template = byte_level.template(loop(f"{HEADED} + '{END}'", PROMPT), accept_omissions=True)
    [sample] = template.samples(chat)
    assert [text for text, is_trained in sample.stretches if is_trained] == [f"Clear{END}"]
    assert sample.counts.num_emptied_replies == 1


@pytest.mark.parametrize("kind", ["thinking", "reasoning"])
def test_reasoning_is_given_as_a_part_to_a_template_that_reads_one(kind, byte_level):
    part = f"'(' + p.{kind} + ')' if p.type == '{kind}' else p.text"
    parts = f"{{% for p in m.content %}}{{{{ {part} }}}}"
    source = (
        f"{{% for m in messages %}}{OPEN}{{{{ m.role }}}}\n{{% if m.content is string %}}"
        f"{{{{ m.content }}}}{{% else %}}{parts}{{% endfor %}}{{% endif %}}{END}{{% endfor %}}"
        f"{{{{ {PROMPT!r} if add_generation_prompt }}}}"
    )
    chat = [user("a"), reply("b", reasoning_content="why"), user("c"), reply("d")]
    assert trained(byte_level, source, chat) == [f"(why)b{END}", f"d{END}"]


def test_the_hint_names_the_variable_that_keeps_the_reasoning(byte_level):
    source = loop(f"(m.reasoning_content if not quiet | default(true)) ~ m.content + '{END}'")
    with pytest.raises(trainio.UnsupportedError, match=r"""template_kwargs=\{"quiet": False\}"""):
        trained(byte_level, source, [user("a"), reply("b", reasoning_content="why")])
    describe = lambda name: byte_level.template(SOURCES[name]).describe()  # noqa: E731
    assert describe("qwen3_6").keeps_reasoning_with == '{"preserve_thinking": true}'
    assert describe("qwen3").keeps_reasoning_with is None


def test_documents_and_a_thinking_switch_that_the_template_cannot_show_are_omissions(byte_level):
    plain, documents = loop(f"{HEADED} + '{END}'", PROMPT), [{"text": "one"}, {"text": "two"}]
    first = "{{ documents[0].text if documents }}" + plain
    for source, variables, what in [
        (plain, {"documents": documents}, r"documents \(2\)"),
        (first, {"documents": documents}, r"documents \(1\)"),
        (plain, {"enable_thinking": False}, "`enable_thinking`"),
    ]:
        with pytest.raises(trainio.UnsupportedError, match=f"leaves out {what}"):
            byte_level.template(source).encode(ONE, template_kwargs=variables)
    shown = byte_level.template(first).encode(ONE, template_kwargs={"documents": documents[:1]})
    assert str(shown).startswith("one") and not shown.notes


@pytest.mark.parametrize(
    "source",
    [
        loop(f"{HEADED} + '{END}'").replace("{{ ''", f"{OPEN}system\nCite.{END}{{{{ {PROMPT!r}"),
        loop(f"{HEADED} + (' /no_think' if loop.last and m.role == 'user' else '')", PROMPT),
        by_role("m.content", f"'### Response: ' + m.content + '{EOS}'", "### Assistant: <think>"),
        by_role("m.content", f"'{OPEN}bot\\n' + m.content + '{EOS}'", f"{PROMPT}<think>"),
    ],
)
def test_a_prompt_with_more_or_other_text_than_a_replys_header_is_refused(source, byte_level):
    with pytest.raises(trainio.UnsupportedError, match="generation prompt ends in"):
        trained(byte_level, source, ONE)


def test_a_stop_token_that_follows_the_replys_turn_is_trained(byte_level):
    ask = f"('' if loop.first else '{EOS}') + '<|user|>' + m.content"
    source = by_role(ask, "'<|assistant|>' + m.content + '<|end|>'", "<|assistant|>")
    source += f"{{{{ '{EOS}' if not add_generation_prompt }}}}"
    assert trained(byte_level, source, TWO) == [f"b<|end|>{EOS}", f"d<|end|>{EOS}"]


def test_the_white_space_before_an_appended_stop_token_is_trained(byte_level):
    source = loop("'<|' + m.role + '|>' + m.content + ' </a>\\n'", "<|assistant|>")
    assert trained(byte_level, source, TWO) == ["b </a>\n<|user|>", "d </a>\n<|user|>"]


def test_an_empty_reply_that_the_template_skips_is_not_trained(byte_level):
    source = loop(f"({HEADED} + '{END}') if m.content", PROMPT)
    assert trained(byte_level, source, [*TWO[:3], reply("")]) == [f"b{END}"]


def test_reasoning_that_is_never_shown_beside_a_call_is_an_omission(byte_level):
    body = "m.tool_calls | tojson if m.tool_calls else m.reasoning_content ~ m.content"
    source = loop(f"'{OPEN}' + m.role + '\\n' + ({body}) + '{END}'", PROMPT)
    chat = [CALL[0], CALL[1] | {"reasoning_content": "why"}, result(1, "Sunny"), reply("Clear")]
    with pytest.raises(trainio.UnsupportedError, match=r"leaves out reasoning \(1\)"):
        trained(byte_level, source, chat)


def test_generation_tags_can_leave_out_the_reasoning(byte_level):
    source = (
        f"{{% for m in messages %}}{OPEN}{{{{ m.role }}}}\n{{{{ m.reasoning_content }}}}"
        f"{{% generation %}}{{{{ ' ' + m.content }}}}{END}{{% endgeneration %}}{{% endfor %}}"
        f"{{{{ {PROMPT!r} if add_generation_prompt }}}}"
    )
    encoded = byte_level.template(source).encode([user("a"), reply("b", reasoning_content="why")])
    assert str(encoded).endswith(f"why⟦ b{END}⟧") and encoded.counts.num_untagged_replies == 1


def test_the_header_of_an_empty_reply_is_not_taken_for_its_stop_token(byte_level):
    source = loop("'<|' + m.role + '|>' + m.content", "<|assistant|>")
    source += f"{{{{ '{EOS}' if not add_generation_prompt }}}}"
    assert trained(byte_level, source, [user("a"), reply(""), *TWO[2:]]) == [EOS, f"d{EOS}"]


@pytest.mark.parametrize(
    "source",
    [
        loop(f"('Think. ' if loop.last and m.role == 'user') ~ {HEADED} + '{END}'", PROMPT),
        "{{ 'Be good.' if add_generation_prompt }}" + loop(f"{HEADED} + '{END}'", PROMPT),
    ],
)
def test_context_that_only_inference_has_is_refused(source, byte_level):
    with pytest.raises(trainio.UnsupportedError, match="before a reply at inference"):
        trained(byte_level, source, ONE)


def test_an_emptied_reply_is_not_trained_with_train_on_all(byte_level):
    chat, source = [*CALL, result(1, "Sunny"), reply("Clear")], loop(f"{HEADED} + '{END}'", PROMPT)
    assert trained(byte_level, source, chat, accept_omissions=True, train_on="all") == [
        f"{OPEN}user\na{END}",
        f"{OPEN}tool\nSunny{END}{PROMPT}Clear{END}",
    ]


def test_the_hint_names_a_variable_that_takes_a_word(byte_level):
    source = loop(f"(m.reasoning_content if mode == 'thinking') ~ m.content + '{END}'")
    with pytest.raises(trainio.UnsupportedError, match='"mode": "thinking"'):
        trained(byte_level, source, [user("a"), reply("b", reasoning_content="why")])


def test_a_template_that_needs_documents_is_checked_like_any_other(byte_level):
    source = "{% for d in documents %}{{ d.text }}{% endfor %}" + loop(
        f"{HEADED} + '{END}'", PROMPT
    )
    template = byte_level.template(source)
    assert template.describe().stop_tokens == [END]
    with pytest.raises(trainio.DataError, match="document 1: its text holds"):
        template.encode(ONE, template_kwargs={"documents": [{"text": END}]})
