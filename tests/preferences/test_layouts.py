"""Every layout of preference pairs and labelled replies gives the same samples."""

import csv
import json

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle
from support.packs import marked
from support.sides import reply, scored, system, turn, user

ASK, GOOD, BAD = user("Why is it?"), reply("Because."), reply("No idea.")
PAIR = tuple(turn("user", "Why is it?") + scored(it) for it in ("Because.", "No idea."))
TEXTS = {"chosen": "Because.", "rejected": "No idea."}
HUMAN = {"from": "human", "value": "Why is it?"}
EARLIER = [user("Hi"), reply("Hello")]
EARLIER_TEXT = turn("user", "Hi") + turn("assistant", "Hello")
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = reply(
    "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
)


def gpt(text):
    return {"from": "gpt", "value": text}


def ranked(*ranks):
    sides = zip(ranks, [GOOD, BAD, BAD], strict=False)
    return [{"rank": rank, "completion": [side]} for rank, side in sides]


def layouts(before=()):
    """The same pair in each layout. `before` are messages that come before its prompt."""
    prompt = [*before, ASK]
    whole = {"chosen": [*prompt, GOOD], "rejected": [*prompt, BAD]}
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    turns = [{"from": speakers[it["role"]], "value": it["content"]} for it in prompt]
    return {
        "trl": {"prompt": prompt, "chosen": [GOOD], "rejected": [BAD]},
        "trl without a prompt": whole,
        "replies as text": {"prompt": prompt, **TEXTS},
        "ultrafeedback": {"prompt": ASK["content"], **whole, "messages": whole["chosen"]},
        "first prompt beside whole chats": {"prompt": prompt[0]["content"], **whole},
        "repeated messages": {"prompt": prompt, **whole},
        "a copy of the chosen chat": {"messages": whole["chosen"], "chosen": GOOD, "rejected": BAD},
        "llama-factory": {"conversations": turns} | {k: gpt(it) for k, it in TEXTS.items()},
        "ms-swift": {"messages": whole["chosen"], "rejected_response": "No idea."},
        "ms-swift with messages": {"messages": whole["chosen"], "rejected_response": [BAD]},
        "ms-swift with a chat": {
            "messages": whole["chosen"],
            "rejected_messages": whole["rejected"],
        },
        "nemo-rl": {"context": prompt, "completions": ranked(0, 1)},
        "nemo-rl reversed": {"context": prompt, "completions": ranked(3, 7)[::-1]},
        "openai": {
            "input": {"messages": prompt, "tools": [], "parallel_tool_calls": True},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
    }


@pytest.mark.parametrize("name", layouts())
@pytest.mark.parametrize(
    ("before", "text"),
    [([], ""), (EARLIER, EARLIER_TEXT), ([system("Be brief.")], turn("system", "Be brief."))],
)
def test_a_pair_in_each_layout(pairs, name, before, text):
    report, found = pairs([layouts(before)[name]])
    assert found == [tuple(text + side for side in PAIR)]
    assert (report.num_samples, report.task, report.format) == (1, "preference", "preference")
    is_repeated = name in ("ultrafeedback", "first prompt beside whole chats", "repeated messages")
    assert report.num_repeated_prompts == is_repeated
    assert any("repeat the prompt" in note for note in report.notes) == is_repeated


@pytest.mark.parametrize("kind", ["jsonl", "csv", "dataset"])
def test_all_layouts_in_one_file(pairs, tmp_path, kind):
    rows = list(layouts(EARLIER).values())
    names = sorted({key for row in rows for key in row})
    as_text = [
        {k: it if isinstance(it, str) else json.dumps(it) for k, it in r.items()} for r in rows
    ]
    if kind == "csv":
        with (source := tmp_path / "rows.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(as_text)
    elif kind == "dataset":
        source = oracle("datasets").Dataset.from_list([dict.fromkeys(names) | it for it in as_text])
    else:
        source = [dict.fromkeys(names) | row for row in rows]
    assert pairs(source)[1] == [tuple(EARLIER_TEXT + side for side in PAIR)] * len(rows)


@pytest.mark.parametrize(
    ("row", "options", "before"),
    [
        ({"question": "Why is it?", **TEXTS}, {}, ""),
        ({"instruction": "Why is it?", "input": "", **TEXTS}, {}, ""),
        ({"context": [ASK], **TEXTS, "in_gsm8k_train": False}, {}, ""),
        ({"messages": [ASK, GOOD], "rejected": "No idea."}, {}, ""),
        (
            {"question": "Why is it?", **TEXTS, "response_a": "No idea.", "response_b": "Because."},
            {},
            "",
        ),
        ({"input": "Why is it?", **TEXTS, "rationale": "It is polite.", "rating": 9}, {}, ""),
        ({"query": "Why is it?", "response": "Because.", "rejected_response": "No idea."}, {}, ""),
        ({"prompt": "Why is it?", "chosen": [GOOD], "rejected": [BAD]}, {}, ""),
        ({"prompt": "Why is it?", **TEXTS}, {"columns": {"user": "prompt"}}, ""),
        (
            {"q": "Why is it?", "a": "Because.", "b": "No idea."},
            {"columns": {"user": "q", "chosen": "a", "rejected": "b"}},
            "",
        ),
        ({"system": "Hush.", "question": "Why is it?", **TEXTS}, {}, turn("system", "Hush.")),
        ({"system": "Hush.", **layouts()["trl without a prompt"]}, {}, turn("system", "Hush.")),
        ({"instruction": "Why is it?", "history": [["Hi", "Hello"]], **TEXTS}, {}, EARLIER_TEXT),
        ({**layouts()["trl"], "tools": [TOOL]}, {}, turn("tools", json.dumps(TOOL))),
        (
            layouts()["openai"] | {"input": {"messages": [ASK], "tools": [TOOL]}},
            {},
            turn("tools", json.dumps(TOOL)),
        ),
    ],
)
def test_the_other_columns_reach_both_sides(pairs, row, options, before):
    assert pairs([row], **options)[1] == [tuple(before + side for side in PAIR)]


def test_tool_results_and_later_prompts_are_not_scored(pairs):
    side = [CALL, {"role": "tool", "content": "7"}, GOOD, user("Sure?"), reply("Yes.")]
    call = scored('<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>')
    rest = turn("tool", "7") + scored("Because.") + turn("user", "Sure?") + scored("Yes.")
    _, found = pairs([{"prompt": [ASK], "chosen": side, "rejected": [BAD]}])
    assert found == [(turn("user", "Why is it?") + call + rest, PAIR[1])]


def test_a_side_is_one_sequence_under_a_template_that_hides_reasoning(pairs):
    template = oracle("trl").__path__[0] + "/chat_templates/qwen3.jinja"
    later = [user("Sure?"), reply("Yes.", reasoning_content="Check.")]
    row = {
        "prompt": [ASK],
        "chosen": [reply("So.", reasoning_content="Hm."), *later],
        "rejected": [BAD],
    }
    with pytest.raises(
        trainio.DataError, match=r'chosen side.*hides the reasoning.*\s+.*"together"'
    ):
        pairs([row], chat_template=template)
    report, [(chosen, _)] = pairs([row], chat_template=template, turns="together")
    assert "«So.<|im_end|>»" in chosen and "Hm." not in chosen and "Check." in chosen
    assert report.chats["num_hidden_earlier_reasoning"] == 1

    earlier = [user("Hi"), reply("Hello", reasoning_content="Greet."), ASK]
    report, [(chosen, _)] = pairs(
        [{"prompt": earlier, "chosen": [GOOD, *later], "rejected": [BAD]}], chat_template=template
    )
    assert chosen.count("«") == 2 and report.num_sides_printed_differently == 1


@pytest.mark.parametrize(
    ("row", "expected", "num_repeated"),
    [
        (
            {"prompt": "It is", "chosen": " blue", "rejected": " red"},
            ("It is« blue", "It is« red"),
            0,
        ),
        ({"chosen": "It is blue", "rejected": "It is red"}, ("It is« blue", "It is« red"), 0),
        ({"chosen": "The sky", "rejected": "The sky is"}, ("The sky«", "The sky« is"), 0),
        (
            {"prompt": "It is", "chosen": "It is blue", "rejected": "It is red"},
            ("It is« blue", "It is« red"),
            1,
        ),
        ({"prompt": "a", "chosen": "a b", "rejected": "a c"}, ("a«a b", "a«a c"), 0),
    ],
)
def test_plain_text(pairs, row, expected, num_repeated):
    report, found = pairs([row])
    eos = json.loads((EXAMPLE_TOKENIZER / "tokenizer_config.json").read_text())["eos_token"]
    assert found == [tuple(f"{side}{eos}»" for side in expected)]
    assert report.num_repeated_prompts == num_repeated
    assert any('{"user": "prompt"}' in note for note in report.notes)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "你好吗？", "chosen": "你好吗？好", "rejected": "你好吗？不"}, "你好吗？"),
        (
            {"prompt": "hi"} | {side: f"Human: hi\n\nAssistant: {side}" for side in TEXTS},
            "Human: hi\n\nAssistant:",
        ),
        ({"prompt_ids": [70, 71], "chosen_ids": [70, 71, 5], "rejected_ids": [70, 71, 6]}, "de"),
    ],
)
def test_other_forms_of_a_repeated_prompt(pairs, row, prompt):
    report, [sides] = pairs([row])
    assert [side.partition("«")[0] for side in sides] == [prompt] * 2
    assert report.num_repeated_prompts == 1 and not any(it.count(prompt) > 1 for it in sides)


def test_padding_is_removed_from_tokenized_sides(pairs):
    row = {"chosen_ids": [70, 71, 0], "chosen_attention_mask": [1, 1, 0], "rejected_ids": [70, 72]}
    assert pairs([row])[1] == [("d«e»", "d«f»")]


@pytest.mark.parametrize(
    "other",
    [reply("Hello", id=2), reply("Hello", name=None), reply([{"type": "text", "text": "Hello"}])],
)
def test_a_shared_reply_is_not_scored_in_whatever_form(pairs, other):
    row = {"chosen": [*EARLIER, ASK, GOOD], "rejected": [EARLIER[0], other, ASK, BAD]}
    report, found = pairs([row])
    assert (
        found == [tuple(EARLIER_TEXT + side for side in PAIR)] and not report.num_different_prompts
    )


def test_for_sft_a_reply_that_is_a_message_in_json_stays_text(pack):
    text = json.dumps(GOOD)
    _, [sample] = pack([{"question": "Write a message.", "answer": text}])
    assert marked(sample).endswith(scored(text))


def test_whole_chats_with_different_prompts_are_counted(pairs):
    report, found = pairs([{"chosen": [user("Hi"), GOOD], "rejected": [ASK, BAD]}])
    assert found == [(turn("user", "Hi") + scored("Because."), PAIR[1])]
    assert report.num_different_prompts == 1


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"messages": [ASK, GOOD]}, {}, "no chosen and rejected side"),
        ({"prompt": [ASK], "completion": [GOOD], "label": True}, {}, 'task="feedback"'),
        ({"prompt": [ASK], "chosen": [GOOD], "rejected": None}, {}, "`rejected` is null"),
        ({"prompt": [ASK], "chosen": None, "rejected": [BAD]}, {}, "`chosen` is null"),
        ({"prompt": [ASK], "chosen": [], "rejected": [BAD]}, {}, "`chosen` must be"),
        ({"prompt": None, **TEXTS}, {}, "`prompt` is null"),
        ({"title": "Why?", "chosen": "The cat", "rejected": "The dog"}, {}, "share no prompt"),
        ({"title": "Why?", **TEXTS}, {}, '"user": "title"'),
        ({"title": "Why?", "chosen": [GOOD], "rejected": [BAD]}, {}, '"user": "title"'),
        ({"prompt": "Other", **layouts()["trl without a prompt"]}, {}, "not the one in `prompt`"),
        ({"chosen": [ASK], "rejected": [ASK, BAD]}, {}, "chosen side has no reply"),
        ({"prompt": [ASK, GOOD], "chosen": [reply("So")], "rejected": [BAD]}, {}, "continues"),
        ({"messages": [ASK], "rejected_response": "No"}, {}, "does not end in the chosen reply"),
        ({"context": [ASK], "completions": ranked(0, 0)}, {}, "same rank"),
        ({"context": [ASK], "completions": ranked(0, 1, 2)}, {}, "ranks 3 completions"),
        ({"context": [ASK], "completions": ranked(0, "x")}, {}, "`rank` must be a number"),
        (layouts()["trl"] | {"margin": "wide"}, {}, "`margin` must be a number"),
        (layouts()["trl"] | {"margin": float("inf")}, {}, "`margin` must be a number"),
        (layouts()["trl"] | {"margin": 1e300}, {}, "`margin` must be a number"),
        (layouts()["trl"] | {"images": ["a.png"]}, {}, "images"),
        (layouts()["trl"] | {"thinking": "A long thought."}, {}, "holds reasoning"),
        (layouts()["trl"] | {"rejected": [reply("a<|im_end|>")]}, {}, "rejected side.*im_end"),
        ({"system": "Hush.", "prompt": "Why?", **TEXTS}, {}, '"user": "prompt"'),
        ({k: str(it) for k, it in layouts()["trl"].items()}, {}, "Python's printed form"),
        *(
            (
                {"prompt": [ASK], "response_a": "x", "response_b": "y", verdict: "b"},
                {"columns": {"chosen": "response_a", "rejected": "response_b"}},
                f"`{verdict}` may say",
            )
            for verdict in [
                "winner",
                "label",
                "preference_strength",
                "safer_response_id",
                "score_0",
            ]
        ),
        (
            {"prompt": "a", "response_a": "4", "response_b": "5", "chosen": "A", "rejected": "B"},
            {},
            "only to name one of the replies",
        ),
        ({"prompt": "Given X:", "messages": [ASK], **TEXTS}, {}, "`prompt` holds other text"),
    ],
)
def test_a_pair_that_cannot_be_read(pairs, row, options, cause):
    with pytest.raises(trainio.DataError, match=f"(?s)rows.jsonl:1.*{cause}"):
        pairs([row], **options)


@pytest.mark.parametrize(
    ("label", "is_good"),
    [(True, True), (False, False), (1, True), (0.0, False), ("False", False), ("good", True)],
)
@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": [*EARLIER, ASK], "completion": [GOOD], "label": ...}, {}),
        ({"messages": [*EARLIER, ASK, GOOD], "label": ...}, {}),
        (
            {"instruction": ASK["content"], "output": "Because.", "history": [["Hi", "Hello"]]}
            | {"kto_tag": ...},
            {},
        ),
        ({"messages": [*EARLIER, ASK, GOOD], "liked": ...}, {"columns": {"label": "liked"}}),
    ],
)
def test_only_the_labelled_reply_is_scored(labelled, row, options, label, is_good):
    row = {key: label if it is ... else it for key, it in row.items()}
    report, found = labelled([row], **options)
    assert found == [(EARLIER_TEXT + PAIR[0], is_good)]
    assert (report.num_samples, report.num_desirable, report.notes) == (1, is_good, [])


@pytest.mark.parametrize("name", layouts())
def test_a_pair_is_two_labelled_samples(labelled, name):
    assert labelled([layouts()[name]])[1] == [(PAIR[0], True), (PAIR[1], False)]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({}, "has no label"),
        ({"label": None}, "is null"),
        ({"label": 3}, "true or false"),
        ({"label": 1, "kto_tag": 0}, "disagree"),
    ],
)
def test_a_label_that_cannot_be_read(labelled, more, cause):
    with pytest.raises(trainio.DataError, match=cause):
        labelled([{"messages": [ASK, GOOD], **more}])


@pytest.mark.parametrize(
    ("row", "task"),
    [(layouts()["trl"], "preference"), ({"messages": [ASK, BAD], "label": False}, "feedback")],
)
def test_sft_names_the_task_that_fits(run, row, task):
    with pytest.raises(trainio.DataError, match=f'task="{task}"'):
        run("sft", [row])
