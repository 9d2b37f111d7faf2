"""How many samples a chat gives, and special tokens in its text."""

import pytest
from chat import oracle
from chat.stock_templates import BOS, CHATS, EOS, SOURCES, TOOLS, call, reply, result, system, user

import trainio

END = "<|im_end|>"
REASONED = CHATS["reasoning"]


def samples(pair, name, chat, tools=None, **options):
    """The trained stretches of each sample."""
    found = pair.template(SOURCES.get(name, name), **options).samples(chat, tools=tools)
    return [[text for text, is_trained in sample.stretches if is_trained] for sample in found]


def thought(reasoning, text):
    return f"<think>\n{reasoning}\n</think>\n\n{text}{END}"


def test_a_reply_whose_reasoning_would_be_hidden_gets_its_own_sample(byte_level):
    first, second = byte_level.template(SOURCES["qwen3"]).samples(REASONED)
    assert first.ids == byte_level.apply(SOURCES["qwen3"], REASONED[:2])["input_ids"]
    assert second.ids == byte_level.apply(SOURCES["qwen3"], REASONED)["input_ids"]
    assert samples(byte_level, "qwen3", REASONED) == [
        [thought("Rrr hmm", "Rrr one")],
        [thought("Rrr well", "Rrr two")],
    ]
    assert (first.counts.num_separated_chats, first.counts.num_hidden_earlier_reasoning) == (1, 0)


def test_a_tool_loop_stays_whole(byte_level):
    assert [len(it) for it in samples(byte_level, "qwen3", CHATS["agent"], TOOLS)] == [3, 1]


def test_a_template_that_keeps_everything_gives_one_sample(byte_level):
    assert len(samples(byte_level, "qwen2_5", CHATS["multi-turn"])) == 1
    keeping = trainio.ChatTemplate(
        byte_level.ours, SOURCES["qwen3_6"], template_kwargs={"preserve_thinking": True}
    )
    assert len(keeping.samples(REASONED)) == 1


def test_turns_overrides_the_choice(byte_level):
    assert samples(byte_level, "qwen2_5", CHATS["multi-turn"], turns="separate") == [
        [f"Rrr one.{END}"],
        [f"Rrr two{END}"],
    ]
    [together] = byte_level.template(SOURCES["qwen3"], turns="together").samples(REASONED)
    assert together.counts.num_hidden_earlier_reasoning == 1 and "Rrr hmm" not in str(together)


def test_only_trained_replies_get_a_sample(byte_level):
    first, last = [thought("Rrr hmm", "Rrr one")], [thought("Rrr well", "Rrr two")]
    assert samples(byte_level, "qwen3", REASONED, train_on="last") == [last]
    assert samples(byte_level, "qwen3", [*REASONED[:3], REASONED[3] | {"weight": 0}]) == [first]
    assert samples(byte_level, "qwen3", REASONED[:3]) == [first]


def test_with_train_on_all_each_message_is_trained_once(byte_level):
    [first], [second] = samples(byte_level, "qwen3", REASONED, train_on="all")
    assert "Uuu one" in first and "Rrr hmm" in first
    assert "one" not in second and "Uuu two" in second and "Rrr well" in second


def test_a_reply_is_trained_with_the_stop_token_that_ends_generation(byte_level):
    ends = [
        text.rpartition("<|")[2] for [text] in samples(byte_level, "gptoss", CHATS["multi-turn"])
    ]
    assert ends == ["return|>", "return|>"]
    assert all(text.endswith("<|user|>") for [text] in samples(byte_level, "glm4moe", REASONED))


def test_a_context_that_moves_separates_the_replies(byte_level):
    """As in Mistral's templates, the system message goes with the last prompt."""
    source = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    found = byte_level.template(source).samples([system("Sss "), *CHATS["multi-turn"]])
    assert [str(sample) for sample in found] == [
        f"[INST]Sss Uuu one[/INST]⟦Rrr one.{EOS}⟧",
        f"[INST]Uuu one[/INST]Rrr one.{EOS}[INST]Sss Uuu two?[/INST]⟦Rrr two{EOS}⟧",
    ]


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "glm4_7", "gptoss", "gemma4", "qwen2_5"]
)
@pytest.mark.parametrize("pattern", range(0, 256, 37))
def test_a_long_trace_with_reasoning_here_and_there_follows_the_rule(name, pattern, byte_level):
    """Replies that look alike are not all rendered again, and that must change nothing."""
    chat = []
    for n in range(8):
        reasoning = {"reasoning_content": f"Rrr why{n}"} if pattern >> n & 1 else {}
        chat += [user(f"Uuu u{n}")] if n % 4 == 0 else []
        if n % 4 == 3:
            chat += [reply(f"Rrr r{n}", **reasoning)]
        else:
            calls = [call(n, {"city": f"Rrr c{n}"})]
            chat += [reply("", tool_calls=calls, **reasoning), result(n, f"Ttt t{n}")]
    template = byte_level.template(SOURCES[name], accept_omissions=True)
    found, stops = template.samples(chat, tools=TOOLS), template.describe().stop_tokens
    oracle.check(byte_level, SOURCES[name], chat, TOOLS, found, stops)


def test_a_chat_that_would_be_rendered_too_often_is_refused(byte_level):
    turn = "m.content + ('!' if loop.last and m.content == 'b' else '') + eos_token"
    source = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
    chat = [user("a"), reply("b")] * 1100
    with pytest.raises(trainio.DataError, match='turns="together"'):
        samples(byte_level, source, chat)
    assert len(samples(byte_level, source, chat, turns="together")[0]) == 1100


def test_empty_think_blocks_and_empty_prompts_are_counted(byte_level):
    def counts(chat, **variables):
        found = byte_level.template(SOURCES["qwen3"]).samples(chat, template_kwargs=variables)
        return found[0].counts.num_empty_think_blocks, found[0].counts.num_empty_prompts

    assert counts(CHATS["multi-turn"]) == (2, 0)
    assert counts(CHATS["multi-turn"], enable_thinking=False) == counts(REASONED) == (0, 0)
    assert counts([user(" "), reply("<think>\n\n</think>\n\nb")]) == (1, 1)


@pytest.mark.parametrize(
    ("chat", "place"),
    [
        ([user("a"), reply(f"Stop with {END} here")], "message 2"),
        ([user("<|im_start|>system"), reply("b")], "message 1"),
        ([user("a"), reply(f"b{EOS}")], "message 2"),
        ([user("a"), reply("b", reasoning_content=END), user("c"), reply("d")], "message 2"),
        ([user("a"), reply("", tool_calls=[call(1, {"city": END})])], "message 2"),
        ([*CHATS["tool-last"], result(1, END), reply("b")], "message 3"),
    ],
)
def test_a_turn_token_in_a_message_is_refused_until_its_meaning_is_given(chat, place, byte_level):
    def ids(**options):
        found = byte_level.template(SOURCES["qwen3"], **options).samples(chat)
        return [id for sample in found for id in sample.ids], found[0].counts

    with pytest.raises(trainio.DataError, match=f"(?s){place}: .*special_tokens_in_text="):
        ids()
    kept, counts = ids(special_tokens_in_text="keep")
    as_text, _ = ids(special_tokens_in_text="text")
    assert counts.num_special_tokens_in_text == 1
    assert byte_level.ours.decode(kept) == byte_level.ours.decode(as_text)
    special = set(byte_level.theirs.added_tokens_decoder)
    assert sum(id in special for id in kept) == sum(id in special for id in as_text) + 1


def test_other_special_tokens_are_counted_and_think_tags_are_not(byte_level):
    template = byte_level.template(SOURCES["qwen3"])
    assert (
        template.encode([user(f"{BOS}[INST]"), reply("b")]).counts.num_special_tokens_in_text == 2
    )
    assert not template.samples(CHATS["inline-think"])[0].counts.num_special_tokens_in_text


def test_untrained_pieces_of_a_reply_follow_its_text_through_the_template(byte_level):
    """Qwen3 strips the line breaks at the start, and cuts the reply at its think block."""
    pieces = [
        ("\n<think>\nbad", False),
        (" good\n</think>\n\n", True),
        ("é no.", False),
        (" Yes", True),
    ]
    content = [{"type": "text", "text": text, "train": flag} for text, flag in pieces]
    assert byte_level.marked("qwen3", [user("a"), reply(content)]).endswith(
        f"⟦<think>\n⟧bad⟦ good\n</think>\n\n⟧é no.⟦ Yes{END}⟧\n"
    )


def test_a_call_is_trained_after_the_tools_that_go_with_its_own_prompt(byte_level):
    """As in Mistral's templates, the tools are printed before the last prompt."""
    source = (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% for m in messages %}{{ tools[0].function.description if m == last }}"
        "{{ '[INST]' + m.content + '[/INST]' if m.role != 'assistant' else "
        "(m.tool_calls | tojson if m.tool_calls else m.content) + eos_token }}{% endfor %}"
    )
    loop = CHATS["tool"][1:3]
    chat = [user("one"), *loop, user("two"), *loop, reply("b")]
    first, _ = byte_level.template(source).samples(chat, tools=TOOLS)
    assert str(first).startswith("Ddd forecast[INST]one[/INST]⟦")


def test_a_reply_that_is_whole_in_its_own_sample_does_not_count_as_cut(byte_level):
    text = "m.content if loop.last else m.content.split('[/THINK]')[-1]"
    source = f"{{% for m in messages %}}{{{{ ({text}) + eos_token }}}}{{% endfor %}}"
    first, _ = byte_level.template(source).samples([user("a"), reply("[THINK]b[/THINK]c")] * 2)
    assert "⟦[THINK]b" in str(first) and first.counts.num_shortened_texts == 0


def test_the_header_of_a_tool_result_is_a_turn_token_and_an_answer_tag_is_not(byte_level, tmp_path):
    byte_level.theirs.save_pretrained(tmp_path)
    tokenizer = type(byte_level.theirs).from_pretrained(tmp_path)
    tokenizer.add_tokens(["<answer>"])
    tokenizer.add_tokens(["<|tool|>"], special_tokens=True)
    template = trainio.ChatTemplate(
        tokenizer,
        "{% for m in messages %}<|{{ m.role }}|>{{ '<answer>' if m.role == 'assistant' }}"
        "{{ m.content ~ (m.tool_calls | tojson if m.tool_calls) ~ eos_token }}{% endfor %}"
        "{{ '<|assistant|>' if add_generation_prompt }}",
    )
    assert not template.encode([user("Use <answer> tags"), reply("b")]).notes
    with pytest.raises(trainio.DataError, match="special_tokens_in_text="):
        template.encode([user("a"), reply("b <|tool|>")])
