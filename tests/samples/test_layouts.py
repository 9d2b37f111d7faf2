"""A chat gives the same sample in every provider's layout."""

import json

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle
from support.packs import chat, marked, read_samples

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
ABOUT = {"name": "tide", "description": "High tide"}
FUNCTION = ABOUT | {"parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"port": "Brest"}
CALL = {"name": "tide", "arguments": ARGUMENTS}
RESULT = '{"at": [14, 10]}'


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


def text(value):
    return {"type": "text", "text": value}


def calling(arguments):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"messages": [say("user", "When?"), say("assistant", "", tool_calls=[call])]}


OPENAI = [
    say("system", "Be brief."),
    say("user", "When?"),
    say(
        "assistant",
        "Wait.",
        reasoning_content="Look it up.",
        tool_calls=[{"id": "c1", "type": "function", "function": CALL}],
    ),
    say("tool", RESULT, name="tide", tool_call_id="c1"),
    say("assistant", "At two."),
]
THINKING = {"type": "thinking", "thinking": "Look it up.", "signature": "x"}
LAYOUTS = {
    "anthropic": {
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        "tools": [ABOUT | {"input_schema": SCHEMA}],
        "messages": [
            say("user", "When?"),
            say(
                "assistant",
                [
                    THINKING,
                    text("Wait."),
                    {"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS},
                ],
            ),
            say("user", [{"type": "tool_result", "tool_use_id": "c1", "content": [text(RESULT)]}]),
            say("assistant", [text("At two.")]),
        ],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            say("user", [{"text": "When?"}]),
            say(
                "assistant",
                [
                    {"reasoningContent": {"reasoningText": {"text": "Look it up."}}},
                    {"text": "Wait."},
                    {"toolUse": {"toolUseId": "c1", "name": "tide", "input": ARGUMENTS}},
                ],
            ),
            say(
                "user",
                [{"toolResult": {"toolUseId": "c1", "content": [{"json": json.loads(RESULT)}]}}],
            ),
            say("assistant", [{"text": "At two."}]),
        ],
    },
    "vertex": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": "When?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Look it up.", "thought": True},
                    {"text": "Wait."},
                    {"functionCall": {"name": "tide", "args": ARGUMENTS}, "thoughtSignature": "x"},
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "tide", "response": json.loads(RESULT)}}],
            },
            {"role": "model", "parts": [{"text": "At two."}]},
        ],
    },
    "responses": {
        "instructions": "Be brief.",
        "tools": [{"type": "function"} | FUNCTION],
        "input": [
            say("user", [{"type": "input_text", "text": "When?"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up."}]},
            say("assistant", [{"type": "output_text", "text": "Wait."}], type="message"),
            {
                "type": "function_call",
                "id": "fc_9",
                "call_id": "c1",
                "name": "tide",
                "arguments": json.dumps(ARGUMENTS),
            },
            {"type": "function_call_output", "call_id": "c1", "output": RESULT},
        ],
        "output": [say("assistant", [{"type": "output_text", "text": "At two."}], type="message")],
    },
    "function_call": {
        "functions": [FUNCTION],
        "messages": [
            *OPENAI[:2],
            say("assistant", "Wait.", reasoning_content="Look it up.", function_call=CALL),
            say("function", RESULT, name="tide"),
            OPENAI[4],
        ],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *OPENAI[:2],
            say("assistant", "Wait.", reasoning_content="Look it up."),
            say("tool_call", json.dumps(CALL)),
            say("tool_response", RESULT),
            OPENAI[4],
        ],
    },
    "parts with value": {
        "tools": [json.dumps(TOOLS[0])],
        "messages": [
            say("System", [{"type": "text", "value": "Be brief."}]),
            say("human", [{"type": "text", "value": "When?"}]),
            say(
                "assistant",
                [
                    {"type": "reasoning", "value": "Look it up."},
                    {"type": "text", "value": "Wait."},
                    {"type": "tool_call", "value": json.dumps(CALL)},
                ],
            ),
            say("tool", [{"type": "text", "value": RESULT}]),
            say("assistant", None, refusal="At two."),
        ],
    },
}


@pytest.fixture(scope="module")
def expected_ids():
    reference = oracle("transformers").AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    return reference.apply_chat_template(OPENAI, tools=TOOLS)["input_ids"]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_ids_of_transformers(pack, expected_ids, name):
    report, [sample] = pack([LAYOUTS[name]])
    assert sample[0] == expected_ids
    assert [sample] == pack([{"messages": OPENAI, "tools": TOOLS}])[1]
    assert report.unused_columns == report.unused_message_keys == []


@pytest.mark.parametrize("name", ["bedrock", "vertex", "function_call", "ms-swift"])
def test_the_nulls_that_parquet_adds_change_nothing(tmp_path, expected_ids, name):
    table = oracle("pyarrow").Table.from_pylist([LAYOUTS[name]])
    oracle("pyarrow.parquet").write_table(table, source := tmp_path / "rows.parquet")
    trainio.pack(source, tmp_path / "out.npy", tokenizer=EXAMPLE_TOKENIZER, pack_size=1024)
    assert [ids for ids, _ in read_samples(tmp_path / "out.npy")] == [expected_ids]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_column_may_be_json_text(pack, expected_ids, name):
    row = {key: it if isinstance(it, str) else json.dumps(it) for key, it in LAYOUTS[name].items()}
    assert [ids for ids, _ in pack([row])[1]] == [expected_ids]


def test_ignoring_a_text_column_keeps_the_text_parts(pack, expected_ids):
    _, samples = pack([LAYOUTS["responses"], LAYOUTS["vertex"]], ignore_columns="text")
    assert [ids for ids, _ in samples] == [expected_ids] * 2


def test_results_get_the_names_and_ids_of_their_calls(pack, tmp_path):
    (template := tmp_path / "ids.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}({{ c.id }} {{ c.function | tojson }}){% endfor %}"
        "{% if m.role == 'tool' %}[{{ m.name }} {{ m.tool_call_id }}]{% endif %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    calls = [say("tool_call", json.dumps({"name": name})) for name in "fg"]
    results = [say("tool_response", "1"), say("tool_response", "2")]
    row = {"messages": [say("user", "a"), *calls, *results, say("assistant", "b")]}
    _, [sample] = pack([row], chat_template=template)
    assert "1[f call00100]" in marked(sample) and "2[g call00200]" in marked(sample)
    assert marked(sample).count("«") == 2

    uses = [{"type": "tool_use", "id": name * 2, "name": name, "input": {}} for name in "fg"]
    answers = [{"type": "tool_result", "tool_use_id": name * 2, "content": name} for name in "gf"]
    messages = [say("assistant", uses), say("user", [*answers, text("Go on.")])]
    _, [sample] = pack(
        [{"messages": [say("user", "a"), *messages, say("assistant", "b")]}], chat_template=template
    )
    assert "g[g gg]<|im_end|><|im_start|>tool\nf[f ff]<|im_end|><|im_start|>user\nGo" in marked(
        sample
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "{}"),
        (None, "{}"),
        ("null", "{}"),
        ('{"a":1}', '{"a":1}'),
        (json.dumps('{"a":1}'), '{"a": 1}'),
        (json.dumps(json.dumps('{"a":1}')), '{"a": 1}'),
    ],
)
def test_empty_and_twice_encoded_arguments_are_mended(pack, arguments, expected):
    _, [sample] = pack([calling(arguments)])
    assert f'"arguments": {expected}}}</tool_call>' in marked(sample)


@pytest.mark.parametrize(
    "arguments", ["{oops", "{'a': 1}", "Brest", '"Brest"', "[1]", [1], 3, '{"a": 1} x']
)
def test_arguments_that_are_no_object_are_refused(pack, arguments):
    with pytest.raises(trainio.DataError, match=r"message 2: .* as a JSON object"):
        pack([calling(arguments)])


@pytest.mark.parametrize(
    ("entries", "name"),
    [
        (
            [say("assistant", [{"type": "redacted_thinking", "data": "x"}, text("b")])],
            "redacted_thinking",
        ),
        (
            [say("assistant", [{"reasoningContent": {"redactedContent": "x"}}, {"text": "b"}])],
            "redactedContent",
        ),
        (
            [{"type": "reasoning", "summary": [], "encrypted_content": "x"}, say("assistant", "b")],
            "encrypted_content",
        ),
    ],
)
def test_encrypted_reasoning_is_refused_unless_ignored(pack, entries, name):
    rows = [{"messages": [say("user", "a"), *entries]}]
    with pytest.raises(trainio.DataError, match=f'ignore_columns="{name}"'):
        pack(rows)
    assert pack(rows, ignore_columns=name)[1] == pack([chat("a", "b")])[1]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (say("assistant", None), "`content` is null"),
        ({"role": "assistant", "text": "a"}, "no `content`"),
        ({"type": "web_search_call"}, "items of type `web_search_call`"),
        (say("assistant", [{"type": "server_tool_use"}]), "type `server_tool_use`"),
        (say("assistant", [{"type": "text"}]), "has no text"),
        (say("assistant", "", tool_calls=[{}]), "names a function"),
        (say("assistant", "", tool_calls=['"\\"a\\""']), "not JSON"),
        (say("assistant", "", tool_calls=[{"name": "f", "params": {"a": 1}}]), "`params`"),
        (say("assistant", "a", function_calls="f(1)"), "`function_calls`, which the chat template"),
    ],
)
def test_what_cannot_be_read_is_refused(pack, message, cause):
    with pytest.raises(trainio.DataError, match=cause):
        pack([{"messages": [say("user", "a"), message]}])
