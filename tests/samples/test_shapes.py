"""Each shape of row gives the right text, with the right part of it trained."""

import csv
import json

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, hub_folder, oracle, write_jsonl
from support.packs import chat, example_tokenizer, marked, read_samples

EXCHANGE = "<|im_start|>user\nAdd\n2+2<|im_end|>\n<|im_start|>assistant\n«4<|im_end|>»\n"
SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"
NO_TEMPLATE = "without the tokenizer's chat template"
MESSAGES = chat("Add\n2+2", "4")["messages"]
TURNS = [{"from": "human", "value": "Add\n2+2"}, {"from": "GPT", "value": "4"}]


@pytest.mark.parametrize(
    ("row", "shape", "expected"),
    [
        ({"messages": MESSAGES}, "messages", EXCHANGE),
        ({"Messages": json.dumps(MESSAGES)}, "messages", EXCHANGE),
        ({"conversation": MESSAGES, "system": "Be brief."}, "messages", SYSTEM + EXCHANGE),
        ({"conversations": TURNS, "tools": "[]"}, "sharegpt", EXCHANGE),
        ({"conversations": TURNS, "system": "Be brief."}, "sharegpt", SYSTEM + EXCHANGE),
        ({"instruction": "Add", "input": "2+2", "output": "4"}, "alpaca", EXCHANGE),
        ({"instruction": "Add\n2+2", "input": None, "output": 4}, "alpaca", EXCHANGE),
        ({"instruction": "Add", "context": "2+2", "response": "4"}, "alpaca", EXCHANGE),
        (
            {"instruction": "Add\n2+2", "output": "4", "history": [["Add\n2+2", "4"]]},
            "alpaca",
            EXCHANGE * 2,
        ),
        ({"question": "Add\n2+2", "answer": "4"}, "question_answer", EXCHANGE),
        (
            {"prompt": [*MESSAGES, MESSAGES[0]], "completion": MESSAGES[1:]},
            "prompt_completion",
            EXCHANGE.replace("«", "").replace("»", "") + EXCHANGE,
        ),
        ({"prompt": "Sky:", "completion": " blue"}, "prompt_completion", "Sky:« blue<|im_end|>»"),
        ({"input": "Sky:", "output": "the"}, "prompt_template", "Sky:« the<|im_end|>»"),
        ({"text": "\n2<|im_end|>\n"}, "text", "\n«2<|im_end|>\n»"),
        ({"query": "Add\n2+2", "response": "4"}, "question_answer", EXCHANGE),
        ({"prompt": "Add\n2+2", "response": "4"}, "question_answer", EXCHANGE),
        ({"prompt": "Add\n2+2", "output": "4"}, "question_answer", EXCHANGE),
        ({"question": "Add\n2+2", "output": "4"}, "question_answer", EXCHANGE),
        ({"problem": "Add\n2+2", "response": "", "solution": "4"}, "question_answer", EXCHANGE),
        ({"Problem": "Add\n2+2", "Solution": "4"}, "question_answer", EXCHANGE),
        ({"prompt": json.dumps(MESSAGES[:1]), "completion": "4"}, "prompt_completion", EXCHANGE),
        ({"input": MESSAGES[:1], "output": "4"}, "responses", EXCHANGE),
        ({"conversation": [{"human": "Add\n2+2", "assistant": "4"}]}, "messages", EXCHANGE),
        (
            {"conversation": [{"system": "Be brief.", "input": "Add\n2+2", "output": "4"}]},
            "messages",
            SYSTEM + EXCHANGE,
        ),
        ({"text": "\n2 é"}, "text", "\n«2 é<|im_end|>»"),
        ({"text": "\n2<|im_end|>"}, "text", "\n«2<|im_end|>»"),
    ],
)
@pytest.mark.parametrize("output", ["out.parquet", "out.npy"])
def test_shape(pack, row, shape, expected, output):
    report, [sample] = pack([row], output)
    assert (report.shape, marked(sample)) == (shape, expected)
    is_chat = "<|im_start|>" in expected
    assert [NO_TEMPLATE in note for note in report.notes] == ([] if is_chat else [True])


def test_mixed_shapes_and_unused_columns_are_reported(pack):
    report, _ = pack([{"messages": MESSAGES, "id": 1, "text": None}, {"text": "a b", "url": "c"}])
    assert report.shapes == {"messages": 1, "text": 1}
    assert report.notes[0] == "columns not used: `id`, `url`"
    assert len(report.notes) == 2 and "1 row as plain text" in report.notes[1]


def test_a_csv_file_can_mix_shapes(pack, tmp_path):
    rows = [
        {"messages": json.dumps(MESSAGES)},
        {"instruction": "a", "output": "b"},
        {"prompt": "c", "completion": " d"},
        {"prompt": "e", "response": "f"},
        {"question": "g", "answer": "h"},
        {"input": "i", "output": "j"},
        {"text": "k l"},
    ]
    # `input` and `output` beside an empty `instruction` are an Alpaca row.
    rows[5]["instruction"] = ""
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, sorted({name for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    output = tmp_path / "csv.parquet"
    trainio.pack(tmp_path / "rows.csv", output, tokenizer=EXAMPLE_TOKENIZER, pack_size=1024)
    assert read_samples(output) == pack(rows)[1]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
        {"prompt": "a", "response": MESSAGES[1]},
        {"messages": MESSAGES},
        {"question": "a", "answer": "b", "contexts": ["c", "d"]},
    ],
)
def test_lists_that_datasets_printed_into_a_csv_file_are_refused(tmp_path, row):
    oracle("datasets").Dataset.from_list([row]).to_csv(source := tmp_path / "rows.csv")
    with pytest.raises(trainio.DataError, match="Python's printed form") as raised:
        trainio.pack(source, tmp_path / "a.parquet", tokenizer=EXAMPLE_TOKENIZER, pack_size=64)
    assert "JSONL or Parquet" in raised.value.hint


def test_a_shape_can_be_chosen(pack):
    _, [sample] = pack([{"messages": MESSAGES, "text": "\n2"}], shape="text")
    assert marked(sample) == "\n«2<|im_end|>»"


def test_any_columns_through_a_template(pack):
    row = {"q": "2+2", "why": "Sum.", "a": "4"}
    _, [sample] = pack([row], prompt_template=r"{{{q}}}\n{why} {a}!", label_key="why")
    assert marked(sample) == "{2+2}\n«Sum. 4!<|im_end|>»"


@pytest.mark.parametrize(("train_on", "expected"), [("assistant", 2), ("last", 1), ("all", 1)])
def test_train_on(pack, train_on, expected):
    report, [sample] = pack([chat("a", "b", "c", "d")], train_on=train_on)
    assert marked(sample).count("«") == expected
    assert marked(sample).rstrip("»\n").endswith("d<|im_end|>")
    assert (report.num_trained_tokens == report.num_tokens - 1) == (train_on == "all")


def test_sharegpt_tool_use_equals_the_same_chat_as_messages(pack):
    function = {"name": "add", "parameters": {"type": "object", "properties": {}}}
    call = {"name": "add", "arguments": {"a": 2}}
    turns = [
        TURNS[0],
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": "4"},
        TURNS[1],
    ]
    messages = [
        MESSAGES[0],
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "4"},
        MESSAGES[1],
    ]
    tools = [{"type": "function", "function": function}]
    _, [sample] = pack([{"conversations": turns, "tools": json.dumps([function])}])
    assert [sample] == pack([{"messages": messages}], tools=tools)[1]
    reference = oracle("transformers").AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    assert sample[0] == reference.apply_chat_template(messages, tools=tools)["input_ids"]
    assert marked(sample).count("«") == 2


def test_tool_calls_as_json_text(pack):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]

    def row(calls, none):
        asking = {"role": "assistant", "content": "", "tool_calls": calls}
        answer = {"role": "tool", "content": "4"}
        return {"messages": [MESSAGES[0], asking, answer, MESSAGES[1] | {"tool_calls": none}]}

    _, expected = pack([row(calls, None)])
    assert '"add"' in marked(expected[0])
    for none in ("", "null", "[]"):
        assert pack([row(json.dumps(calls), none)])[1] == expected
    with pytest.raises(trainio.DataError, match="`tool_calls` is text, but not a JSON list"):
        pack([row("add(2)", None)])


def test_template_variables_come_from_the_job_and_the_row(pack, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ mood }} {{ strftime_now('%Y') }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    rows = [chat("a", "b"), chat("a", "b") | {"chat_template_kwargs": {"mood": "glad"}}]
    options = {"chat_template": template, "template_kwargs": {"mood": "calm"}, "date": "2001-02-03"}
    report, samples = pack(rows, **options)
    assert sorted(marked(sample)[:9] for sample in samples) == ["calm 2001", "glad 2001"]
    assert report.date == "2001-02-03"


@pytest.mark.parametrize(
    "columns",
    [
        {"labels": [-100, -100, 7, 8]},
        {"loss_mask": [0.0, 0.0, 1.0, 1.0]},
        {"assistant_masks": [False, True, True, True], "completion_mask": [0, 0, 1, 1]},
        {"answer_start_idx": 2},
        {"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "answer_start_idx": 3},
    ],
)
def test_tokenized_rows(pack, columns):
    report, samples = pack([{"input_ids": [5, 6, 7, 8]} | columns])
    assert (report.shape, samples) == ("tokenized", [([5, 6, 7, 8], [False, False, True, True])])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"q": "a", "r": "b"}, "found `q`, `r`"),
        ({"instruction": "a", "reply": "b"}, "`instruction`, `reply`"),
        ({"instruction": "a", "output": None}, "`output` is null"),
        ({"messages": []}, "no messages"),
        ({"messages": ""}, "`messages` is empty"),
        ({"messages": 3}, "`messages` must be a list"),
        ({"text": {"a": 1}}, "`text` must be text"),
        ({"conversations": [{"from": "narrator", "value": "a"}]}, "turn 1: unknown speaker"),
        ({"conversations": [{"from": "function_call", "value": "{"}]}, "not JSON"),
        ({"prompt": [1], "completion": [2]}, "message"),
        ({"input_ids": [1, 10**6]}, "outside the vocabulary"),
        ({"input_ids": [1, -2]}, "must be token ids"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "must not be shifted"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "has 1 entries"),
    ],
)
def test_a_bad_row_stops_the_job_or_is_counted(pack, tmp_path, row, cause):
    rows = [chat("a", "b"), row, chat("c", "d")]
    with pytest.raises(trainio.DataError, match=rf"(?s)rows\.jsonl:2: .*{cause}"):
        pack(rows)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]
    report, samples = pack(rows, on_bad_row="skip")
    assert (report.num_skipped_rows, len(samples)) == (1, 2)
    assert "rows.jsonl:2" in report.notes[0]


def test_a_rerun_still_says_that_rows_were_skipped(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [chat("a", "b"), {}])
    options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 64, "on_bad_row": "skip"}
    _, again = (trainio.pack(source, tmp_path / "a.npy", **options) for _ in range(2))
    assert again.cached and "skipped 1 bad row" in again.notes


def test_skipping_every_row_is_an_error_that_gives_the_cause(pack):
    with pytest.raises(trainio.DataError, match=r"(?s)no sample.*found `q`"):
        pack([{"q": "a"}], on_bad_row="skip")


def test_a_base_model_refuses_chats_and_says_what_to_do(pack):
    with pytest.raises(trainio.UnsupportedError, match="`chat_template`"):
        pack([chat("a", "b")], tokenizer=hub_folder("openai-community/gpt2"))


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-t5/t5-small"])
def test_text_gets_the_special_tokens_that_transformers_adds(pack, name):
    folder = hub_folder(name)
    _, [(ids, _)] = pack([{"text": "Pack me."}], tokenizer=folder)
    assert ids == oracle("transformers").AutoTokenizer.from_pretrained(folder)("Pack me.").input_ids


def test_a_transformers_tokenizer_keeps_its_added_tokens(pack):
    tokenizer = oracle("transformers").AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    tokenizer.add_tokens(["<|new|>"])
    _, [(ids, _)] = pack([{"text": "a<|new|>"}], tokenizer=tokenizer)
    assert ids[1] == example_tokenizer().get_vocab_size()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"instruction": None, "input": "x", "output": "y"}, "`instruction` is null"),
        ({"prompt": "x", "completion": None, "text": "x"}, "`completion` is null"),
        ({"problem": "x", "solution": None, "answer": "4"}, "`solution` is null"),
        ({"prompt": MESSAGES, "completion": "2"}, "the completion continues"),
    ],
)
def test_half_a_row_does_not_pass_for_another_shape(pack, row, cause):
    with pytest.raises(trainio.DataError, match=cause):
        pack([row])


def test_notes_on_plain_pairs(pack):
    report, _ = pack([{"prompt": "x", "completion": ""}], template_kwargs={"a": 1})
    assert report.notes[0].startswith("1 empty answer") and "no row is a chat" in report.notes[-1]


def test_train_on_all_takes_in_the_replies_of_a_prompt(pack):
    row = {"prompt": chat("a", "b", "c")["messages"], "completion": "d"}
    _, [(_, trained)] = pack([row], train_on="all")
    assert all(trained[1:])


def test_a_base_model_gets_a_prompt_and_its_response_as_text(pack):
    report, _ = pack(
        [{"prompt": "a", "response": "b"}], tokenizer=hub_folder("openai-community/gpt2")
    )
    assert (report.shape, report.notes) == ("prompt_completion", [])


def test_a_solution_is_trained_and_not_its_final_answer(pack):
    report, [sample] = pack([{"question": "Add\n2+2", "answer": "four", "solution": "4"}])
    assert (marked(sample), report.unused_columns) == (EXCHANGE, ["answer"])


def test_empty_prompts_of_plain_text_are_counted(pack):
    rows = [{"prompt": " ", "completion": "a b"}, {"input": "", "output": "a"}, {"text": "a b"}]
    report, _ = pack([*rows, {"prompt": "a", "completion": "b"}])
    assert report.num_empty_prompts == 2
    assert "rows of plain text with an empty prompt: 2" in report.notes


def test_special_tokens_in_plain_text_are_counted_or_encoded_as_text(pack):
    start, end = map(example_tokenizer().token_to_id, ["<|im_start|>", "<|im_end|>"])
    row = {"q": "a<|im_start|>", "a": "b<|im_end|>"}
    options = {"prompt_template": "<|im_start|>{q} {a}"}
    report, [(ids, _)] = pack([row], **options)
    assert (ids.count(start), ids.count(end), report.num_special_tokens_in_text) == (2, 1, 1)
    assert any("special_tokens_in_text=" in note for note in report.notes)

    report, [sample] = pack([row], special_tokens_in_text="text", **options)
    assert marked(sample).replace("«", "") == "<|im_start|>a<|im_start|> b<|im_end|><|im_end|>»"
    assert (sample[0].count(start), sample[0].count(end)) == (1, 1)
    assert report.num_special_tokens_in_text == 0
