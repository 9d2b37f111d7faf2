"""Every stock template of TRL, unmodified, against transformers."""

import re

import pytest
from chat import oracle
from chat import stock_templates as stock
from chat.stock_templates import CHATS, SOURCES, STOCK, reply, tools_of, user

import support
import trainio

# Every template can show these, so none may refuse them or lose any of their text.
PLAIN = ["single", "multi-turn", "non-ascii", "padded", "echoed", "markers", "parts", "user-last"]
LOSSES = ("num_omitted", "num_hidden", "num_shortened")
THOUGHTS = ("Rrr plan", "Rrr again", "Rrr hmm", "Rrr well")
LENIENT = {"accept_omissions": True, "special_tokens_in_text": "keep"}
each_template = pytest.mark.parametrize("name", STOCK)


def accepted(pair, name):
    """Each chat that is accepted. For a refusal there must be a cause in the template."""
    template = pair.template(SOURCES[name], **LENIENT)
    for kind, chat in CHATS.items():
        try:
            encoded = template.encode(chat, tools=tools_of(kind))
        except trainio.UnsupportedError:
            # They print a preamble in the first turn, and no header to tell the reply from it.
            assert kind == "reply-first" and name.startswith("deepseekv4")
        except trainio.DataError:
            assert kind not in PLAIN
            with pytest.raises((TypeError, support.oracle("jinja2").TemplateError)):
                pair.apply(SOURCES[name], chat, tools_of(kind))
        else:
            yield kind, chat, template.render(chat, tools=tools_of(kind)), encoded


def test_there_are_about_a_hundred():
    assert len(STOCK) >= 100


@each_template
@pytest.mark.parametrize("tokenizer", ["byte_level", "sentencepiece_style"])
def test_text_and_ids_are_transformers_and_only_replies_are_trained(name, tokenizer, request):
    pair = request.getfixturevalue(tokenizer)
    for kind, chat, text, encoded in accepted(pair, name):
        if encoded.counts.num_reshaped:
            chat = stock.same_text(pair, SOURCES[name], chat, tools_of(kind), text)
        assert text == pair.apply(SOURCES[name], chat, tools_of(kind), tokenize=False), kind
        # GLM stops on the next role's marker, so its template prints none after the final reply.
        num_appended = int(name.startswith("glm") and chat[-1]["role"] == "assistant")
        assert encoded.counts.num_appended_stop_tokens == num_appended, kind
        ids = pair.apply(SOURCES[name], chat, tools_of(kind))["input_ids"]
        assert encoded.ids[: len(encoded.ids) - num_appended] == ids, kind

        offsets = pair.theirs(text, add_special_tokens=False, return_offsets_mapping=True)
        spans = zip(offsets["offset_mapping"], encoded.mask[: len(ids)], strict=True)
        is_trained = {at: flag for (start, end), flag in spans for at in range(start, end)}
        for word in re.finditer("Rrr|Uuu|Sss|Ttt|Ddd", text):
            assert {is_trained[at] for at in range(*word.span())} == {word[0] == "Rrr"}, kind


@each_template
def test_what_is_missing_from_the_text_is_counted(name, byte_level):
    for kind, chat, text, encoded in accepted(byte_level, name):
        counts = encoded.counts
        calls = [call for message in chat for call in message.get("tool_calls", [])]
        results = [message["content"] for message in chat if message["role"] == "tool"]
        thoughts = [word for word in THOUGHTS if word in str(chat)]
        expected = {
            "num_omitted_tool_calls": sum(
                ("Rrr Z", "Oslo")[i] not in text for i in range(len(calls))
            ),
            "num_omitted_tool_definitions": int(bool(tools_of(kind)) and "Ddd" not in text),
            "num_omitted_tool_results": sum(result not in text for result in results),
            "num_omitted_system_messages": int("Sss" in str(chat) and "Sss" not in text),
            "num_shortened_texts": 0,
        }
        assert {key: counts[key] for key in expected} == expected, kind
        num_lost = sum(word not in text for word in [*thoughts, "Rrr wait"] if word in str(chat))
        hidden = counts.num_hidden_earlier_reasoning
        assert counts.num_omitted_reasoning + counts.num_omitted_texts + hidden == num_lost, kind
        if thoughts and not tools_of(kind):
            assert hidden == ("Rrr well" in text and "Rrr hmm" not in text), kind
        if kind in PLAIN:
            assert not any(count for key, count in counts.items() if key.startswith(LOSSES)), kind
        if any(count for key, count in counts.items() if key.startswith("num_omitted")):
            with pytest.raises(trainio.UnsupportedError, match="accept_omissions=True"):
                byte_level.template(SOURCES[name]).encode(chat, tools=tools_of(kind))


@pytest.mark.parametrize("name", SOURCES)
def test_each_reply_is_trained_once_as_transformers_renders_its_prefix(name, byte_level):
    """TRL's own edited templates are tried too."""
    template = byte_level.template(SOURCES[name], **LENIENT)
    for kind in [*PLAIN, "system", "reasoning", "inline-think", "tool", "tool-last", "agent"]:
        chat, tools = CHATS[kind], tools_of(kind)
        try:
            samples = template.samples(chat, tools=tools)
        except trainio.DataError:
            with pytest.raises((TypeError, support.oracle("jinja2").TemplateError)):
                byte_level.apply(SOURCES[name], chat, tools)
            continue
        stops = template.describe().stop_tokens
        oracle.check(byte_level, SOURCES[name], chat, tools, samples, stops)


@each_template
def test_each_reply_is_trained_through_one_stop_token(name, byte_level):
    template = byte_level.template(SOURCES[name])
    encoded = template.encode(CHATS["multi-turn"])
    first, second = (text.rstrip() for text, is_trained in encoded.stretches if is_trained)
    stops = tuple(template.describe().stop_tokens)
    for trained, words in ((first, "Rrr one."), (second, "Rrr two")):
        tail = trained.partition(words)[2].strip()
        assert tail.endswith(stops) and sum(map(tail.count, stops)) == 1
        assert not stock.MARKER.sub("", tail)
    assert encoded.counts.num_appended_stop_tokens == name.startswith("glm")


@each_template
def test_weights_and_train_on_choose_among_the_same_spans(name, byte_level):
    def encode(weights=(1, 1), **options):
        chat = [user("Uuu one"), reply("Rrr one", weight=weights[0])]
        chat += [user("Uuu two"), reply("Rrr two", weight=weights[1])]
        return byte_level.template(SOURCES[name], **options).encode(chat)

    def trained(encoded):
        # A stop token is appended only to a reply that is trained.
        assert encoded.ids == encode().ids[: len(encoded.ids)]
        assert len(encoded.ids) - encoded.counts.num_appended_stop_tokens == num_rendered
        return [text for text, is_trained in encoded.stretches if is_trained]

    num_rendered = len(encode().ids) - encode().counts.num_appended_stop_tokens
    first, second = trained(encode())
    assert trained(encode((0, 1))) == trained(encode(train_on="last")) == [second]
    assert trained(encode((1, 0))) == [first]
    assert trained(encode((0, 0))) == trained(encode((1, 0), train_on="last")) == []
    assert all(encode(train_on="all").mask)
    words = re.findall("(?:Uuu|Rrr) ...", "".join(trained(encode((0, 1), train_on="all"))))
    assert words == ["Uuu one", "Uuu two", "Rrr two"]


@each_template
def test_a_long_chat_is_within_the_limits(name, byte_level):
    chat = [user("U"), reply("R")] * 100
    encoded = byte_level.template(SOURCES[name]).encode(chat)
    assert sum(is_trained for _, is_trained in encoded.stretches) == 100
    samples = byte_level.template(SOURCES[name]).samples(chat[:60])
    assert len(list(oracle.spans(samples))) == 30
