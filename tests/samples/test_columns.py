"""A column that can change what is trained is used or refused."""

import json

import pytest

import trainio
from support.packs import chat, marked

CHAT = chat("When?", "At nine.")
PAIR = {"question": "When?", "answer": "At nine."}
TEXT_PAIR = {"prompt": "When?", "completion": " At nine."}
TEXT = {"text": "The ferry is late."}
PROMPT, REPLY = CHAT["messages"]
BAD = {"role": "assistant", "content": "Never."}
WITH_SYSTEM = {"messages": [{"role": "system", "content": "Be brief."}, PROMPT, REPLY]}


@pytest.mark.parametrize("row", [CHAT, PAIR, {"instruction": "When?", "output": "At nine."}])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"system_prompt": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"System Prompt": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"context": ["It is 9.", "It is May."]}, "It is 9.\n\nIt is May."),
        ({"history": [["Hi", "Hello"]]}, "«Hello<|im_end|>»\n<|im_start|>user\nWhen?"),
        (
            {"history": chat("Hi", "Hello")["messages"], "system": "S"},
            "S<|im_end|>\n<|im_start|>user\nHi",
        ),
        ({"functions": '[{"name": "f"}]'}, '{"type": "function", "function": {"name": "f"}}'),
        ({"sys_prompt": "Be brief."}, "system\nBe brief.<|im_end|>"),
        ({"contexts": '["It is 9.", "It is May."]'}, "It is 9.\n\nIt is May."),
        ({"available_tools": [{"name": "f"}]}, '"function": {"name": "f"}'),
        ({"metadata": '{"tools": [{"function": {"name": "f"}}]}'}, '"function": {"name": "f"}'),
        ({"reasoning": "nine"}, "«<think>nine</think>\nAt nine."),
        ({"rationale": "Let me see."}, "«<think>Let me see.</think>"),
        ({"Complex_CoT": "Let me see."}, "«<think>Let me see.</think>\nAt nine."),
    ],
)
def test_what_a_reply_depends_on_is_in_the_sample(pack, row, columns, expected):
    report, [sample] = pack([row | columns])
    assert expected in marked(sample) and report.notes == []


def test_documents_and_the_thinking_switch_reach_the_template(pack, tmp_path):
    (template := tmp_path / "template.jinja").write_text(
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
        "{{ '/off' if enable_thinking is false }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    row = CHAT | {"documents": '[{"text": "Timetable"}]', "enable_thinking": "False"}
    assert marked(pack([row], chat_template=template)[1][0]).startswith("Timetable/off<|im_start|>")
    with pytest.raises(trainio.DataError, match="differs"):
        pack([row | {"chat_template_kwargs": {"enable_thinking": True}}], chat_template=template)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (CHAT, {"context": "When?", "label": "travel", "score": 0.9, "reasoning": "off"}),
        (CHAT, {"images": [], "image": None, "has_image": False, "chosen_model": "x"}),
        (CHAT, {"skip_prompt_formatting": False, "num_train_tokens": 1, "used_in_training": False}),
        ({"input_ids": [5, 6]}, {"special_tokens_mask": [1, 0]}),
        (CHAT, {"problem": "In other words.", "document": "a.pdf", "image_name": "swe/x86.env"}),
        (TEXT, {"prompt": "Write of a ferry.", "instructions": "Boil it.", "speech": "Friends!"}),
        (TEXT, {"loss": 0.0, "train_loss": 1.0, "weight": "5 kg", "thoughts": "Nice."}),
        (PAIR, {"original_question": "At what time?", "prompt": "Q: When? A: At nine."}),
        (PAIR, {"cot_type": "math", "is_reasoning_complete": [True], "is_safe": True}),
        (PAIR, {"rationale": "It is short and right.", "rating": 5}),
        (PAIR, {"metadata": {"tools": ["hammer"]}}),
        (CHAT, {"thinking": "enabled", "reasoning": "auto", "cot": "minimal"}),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 1024}, "function_call": "auto"}),
        (CHAT, {"reasoning": {"effort": "high", "summary": None}, "function_call": {"name": "f"}}),
        (CHAT, {"reasoning": '{"effort": "low"}'}),
        (chat("Be brief.\n\nWhen?", "At nine."), {"system": "Be brief."}),
        (CHAT, {"mask": "User", "history": []}),
        (WITH_SYSTEM, {"system": "Be brief."}),
        (chat("a", "<think>Hm.</think>b"), {"reasoning": "Hm."}),
        (chat("Hi", "Hello", "a", "b"), {"history": [["Hi", "Hello"]]}),
        (TEXT, {"label": 0, "image_url": "a.jpg", "loss": 2.3, "molecular_weight": 18.0}),
        ({"input_ids": [5, 6]}, {"context": "Made into ids.", "label": 3}),
    ],
)
def test_copies_and_metadata_change_nothing(pack, row, columns):
    assert pack([row | columns])[1] == pack([row])[1]


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        (WITH_SYSTEM, {"system": "Be long."}, "a system prompt"),
        (chat("a", "b", "c", "d"), {"reasoning": "For which reply?"}, "reasoning"),
        (PAIR, {"choices": ["Soon.", "Never."]}, "answers to choose from"),
        (TEXT_PAIR, {"system": "Be brief."}, "a system prompt"),
        (TEXT_PAIR, {"tools": [{"name": "lookup"}]}, "tool definitions"),
        ({"input": "a", "output": "b"}, {"history": [["Hi", "Hello"]]}, "earlier turns"),
        (PAIR, {"query": "For which ferry?"}, "a prompt"),
        ({"instruction": "Be brief.", "response": "At nine."}, {"question": "When?"}, "a prompt"),
        ({"input": "a", "output": "b"}, {"prompt": "Translate."}, "a prompt"),
        ({"input": "a", "output": "b"}, {"question": "Why?"}, "a prompt"),
        *(
            (PAIR, {name: "It is May."}, "context")
            for name in ("passages", "document", "article", "knowledge", "schema")
        ),
        *(
            (PAIR, {name: ["Let me see."]}, "reasoning")
            for name in ("thinking_trajectories", "model_reasoning", "thoughts", "Long_CoT")
        ),
        (CHAT, {"bad_response": "Never."}, "preference data"),
        (PAIR, {"negative_response": "Never."}, "preference data"),
        (CHAT, {"is_good": False}, "labelled"),
        (CHAT, {"is_safe": False}, "labelled"),
        (TEXT, {"context": "Brest"}, "context"),
        (CHAT, {"rejected_response": "Never."}, "preference data"),
        (CHAT, {"chosen": [PROMPT, REPLY], "rejected": [PROMPT, BAD]}, "preference data"),
        (TEXT, {"chosen": "a", "rejected": "b"}, "preference data"),
        ({"input_ids": [5, 6]}, {"rejected_input_ids": [5, 7]}, "preference data"),
        (CHAT, {"label": True}, "labelled"),
        (CHAT, {"kto_tag": "false"}, "labelled"),
        (CHAT, {"is_correct": False}, "labelled"),
        (TEXT_PAIR, {"label": False}, "labelled"),
        ({"input": "a", "output": "b"}, {"Label": 1}, "labelled"),
    ],
)
def test_a_column_that_changes_the_meaning_fails_the_job_unless_ignored(pack, row, columns, cause):
    with pytest.raises(trainio.DataError, match=cause) as raised:
        pack([row, row | columns], on_bad_row="skip")
    assert (
        f"ignore_columns={json.dumps(next(iter(columns)) if len(columns) == 1 else list(columns))}"
        in raised.value.hint
    )
    report, samples = pack([row | columns], ignore_columns=list(columns))
    assert samples == pack([row])[1] and report.unused_columns == []


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "`chosen`, `rejected`"),
        ({"messages": [PROMPT], "chosen": REPLY, "rejected": BAD}, "`chosen`, `rejected`"),
        (
            {
                "input": {"messages": [PROMPT]},
                "preferred_output": [REPLY],
                "non_preferred_output": [BAD],
            },
            "preferred_output",
        ),
        ({"context": [PROMPT], "completions": [{"rank": 0, "completion": [REPLY]}]}, "completions"),
        ({"question": "a", "response_j": "b", "response_k": "c"}, "response_j"),
        ({"prompt": [PROMPT]}, "prompt with no reply"),
        ({"prompt": [PROMPT], "solution": "9"}, "prompt with no reply"),
        ({"problem": "a", "answer": "9"}, "prompt with no reply"),
        ({"messages": [PROMPT]}, "prompt with no reply"),
        ({"messages": [PROMPT, REPLY, PROMPT], "solution": "9"}, "prompt with no reply"),
        (CHAT | {"images": ["a.jpg"]}, "`images`"),
        (PAIR | {"video_path": "a.mp4"}, "`video_path`"),
        (PAIR | {"decoded_image": {"path": "a"}}, "`decoded_image`"),
        (PAIR | {"image_name": "a.JPG"}, "`image_name`"),
        (CHAT | {"speech": "a.wav"}, "`speech`"),
        (chat("<speech>\nAnswer.", "Yes."), "`<speech>`"),
        (TEXT | {"audio": {"path": "a.wav"}}, "`audio`"),
        ({"input_ids": [5, 6], "pixel_values": [0.5]}, "`pixel_values`"),
        ({"messages": [PROMPT | {"images": ["a.jpg"]}, REPLY]}, "`images`"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a"}}]}]}, "`fileData`"),
        (chat("<image>\nWhat is it?", "A boat."), "`<image>`"),
        (chat("Picture 1: <img>a.jpg</img>", "A boat."), "`<img>`"),
        ({"prompt": "Hear <audio>", "completion": "a"}, "`<audio>`"),
    ],
)
def test_data_for_another_task_is_refused_by_name(pack, row, cause):
    with pytest.raises(trainio.DataError, match=cause):
        pack([row])


def test_a_bad_row_of_usable_data_can_still_be_skipped(pack):
    rows = [TEXT | {"label": 1}, {"text": None, "label": 0}]
    assert pack(rows, on_bad_row="skip")[0].num_skipped_rows == 1
    rows = [{"prompt": "a", "chosen": chosen, "rejected": "c"} for chosen in ("b", None)]
    assert pack(rows, on_bad_row="skip", columns={"assistant": "chosen"})[0].num_skipped_rows == 1


def test_nemos_dataset_options_refuse_labelled_replies_too(pack):
    rows = [{"input": "a", "output": "b", "label": False}]
    with pytest.raises(trainio.DataError, match="labelled"):
        pack(rows, dataset_kwargs={})
    assert pack(rows, "out.npy", compat="nemo")[0].num_samples == 1


@pytest.mark.parametrize(
    "prompt",
    [
        "What is the <video> tag?",
        "Run `docker pull <image>`",
        "<audio>\n<source></audio>",
        "<img>",
        "docker run <image> fails",
        "docker run --name <name> <image> <command> fails",
        "How do I autoplay a <video> in Safari?",
        "utput <video>`,\n:ref:`tuner or modulator <tuner>`",
        "Use ``<video>`` here.",
    ],
)
def test_html_and_code_are_not_media(pack, prompt):
    assert prompt in marked(pack([chat(prompt, "Use <image>.")])[1][0])


@pytest.mark.parametrize(
    "prompt",
    [
        "<image> What is it?",
        "<image>`x` is what?",
        "What is it <image> ",
        "Look\n<image>\nWhat is it?",
        "Look at<image> now",
        "What is in <video>?",
        "What is it? <audio> Be brief.",
        "Compare <image> <image> for me",
        "Is <image 1> a boat?",
        "Is <|image_pad|> a boat?",
        "Picture 1: <image> What is it?",
    ],
)
def test_a_placeholder_is_refused(pack, prompt):
    with pytest.raises(trainio.DataError, match="the prompt has the tag"):
        pack([chat(prompt, "A boat.")])


def test_media_rows_can_be_skipped_or_trained_without_their_media(pack):
    rows = [CHAT, chat("<image>What?", "A boat.") | {"images": ["a.jpg"]}]
    assert pack(rows, on_bad_row="skip")[1] == pack([CHAT])[1]
    assert len(pack(rows, ignore_columns="images")[1]) == 2


def test_columns_name_the_parts_of_a_chat(pack):
    row = {"s": "S", "c": "C", "u": "U", "r": "R", "a": "A", "text": "Not this."}
    parts = {"system": "s", "context": "c", "user": "u", "reasoning": "r", "assistant": "a"}
    _, samples = pack([row, {"u": "U", "a": "A"}], columns=parts)
    assert sorted(map(marked, samples)) == [
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nC\n\nU<|im_end|>\n"
        "<|im_start|>assistant\n«<think>R</think>\nA<|im_end|>»\n",
        "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n",
    ]
    with pytest.raises(trainio.DataError, match="no row has the column `sistem`"):
        pack([row], columns=parts | {"system": "sistem"})


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"dialog": CHAT["messages"]}, {"messages": "dialog"}),
        ({"prompt": "When?", "chosen": "At nine.", "rejected": "Never."}, {"assistant": "chosen"}),
        (
            {"prompt": "When?", "chosen": [PROMPT, REPLY], "rejected": [PROMPT, BAD]},
            {"assistant": "chosen"},
        ),
        (
            {"prompt": "When?", "chosen": [PROMPT, REPLY], "messages": [PROMPT, REPLY]},
            {"assistant": "chosen"},
        ),
        ({"chosen": [PROMPT, REPLY], "rejected": [PROMPT, BAD]}, {"messages": "chosen"}),
        ({"messages": [PROMPT], "chosen": REPLY, "rejected": BAD}, {"assistant": "chosen"}),
        ({"problem": "When?", "answer": "At nine."}, {"assistant": "answer"}),
        ({"chosen": [PROMPT, REPLY], "rejected": [PROMPT, BAD]}, {"assistant": "chosen"}),
        (
            {"prompt": "When?", "good_response": "At nine.", "bad_response": "Never."},
            {"assistant": "good_response"},
        ),
    ],
)
def test_naming_a_column_says_what_to_train(pack, row, parts):
    assert pack([row], columns=parts)[1] == pack([CHAT])[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": {"question": "user"}}, "unknown part `question`"),
        ({"columns": {"user": ""}}, "names no column"),
        ({"columns": {"user": "a"}, "ignore_columns": "a"}, "both"),
        ({"columns": {"user": "a"}, "prompt_template": "{a}"}, "cannot take"),
        ({"columns": {"user": "a"}, "dataset_kwargs": {}}, "leave out `columns`"),
        ({"shape": "question_answer", "ignore_columns": "question"}, "is needed"),
    ],
)
def test_options_that_contradict_each_other_are_refused(pack, options, cause):
    with pytest.raises(trainio.UsageError, match=cause):
        pack([PAIR], **options)


def test_the_prompt_is_the_column_that_contains_the_other(pack):
    row = {"prompt": "It is May. When?", "question": "When?", "response": "At nine."}
    assert pack([row])[1] == pack([chat("It is May. When?", "At nine.")])[1]


def test_naming_the_input_does_not_lose_the_instruction(pack):
    row = {"instruction": "Translate.", "input": "Neuf", "output": "Nine"}
    with pytest.raises(trainio.DataError, match="`instruction` holds a prompt"):
        pack([row], columns={"user": "input", "assistant": "output"})


def test_unusual_columns_of_reasoning_can_be_named(pack):
    row = PAIR | {"r1_thinking_trajectory": "Let me see.", "gemini_thinking_trajectory": "Hm."}
    with pytest.raises(trainio.DataError) as raised:
        pack([row])
    assert 'columns={"reasoning": "r1_thinking_trajectory"}' in raised.value.hint
    _, [sample] = pack([row], columns={"reasoning": "r1_thinking_trajectory"})
    assert "«<think>Let me see.</think>" in marked(sample)


def test_reasoning_beside_a_verdict_may_be_the_judges(pack):
    with pytest.raises(trainio.DataError, match="`reasoning` holds reasoning"):
        pack([PAIR | {"reasoning": "It is short and right.", "verdict": "pass"}])


def test_short_values_are_not_taken_for_copies(pack):
    row = {"question": "Is France big?", "answer": "42", "country": "France", "reasoning": "4"}
    text = marked(pack([row], columns={"context": "country"})[1][0])
    assert "France\n\nIs France big?" in text and "<think>4</think>" in text
    row = chat("yes please continue", "ok then") | {"history": [["yes", "ok"]]}
    assert pack([row])[1] == pack([chat("yes", "ok", "yes please continue", "ok then")])[1]


@pytest.mark.parametrize("key", ["thought", "think"])
def test_a_thought_in_a_message_is_reasoning_unless_the_reply_has_it(pack, key):
    def row(content, **keys):
        return {"messages": [PROMPT, REPLY | {"content": content, **keys}]}

    report, samples = pack([row("At nine.", **{key: "Hm."})])
    assert (samples, report.notes) == (pack([row("At nine.", reasoning_content="Hm.")])[1], [])
    assert pack([row("Hm.\nAt nine.", **{key: "Hm."})])[1] == pack([row("Hm.\nAt nine.")])[1]


EARLIER = chat("Hi", "Hello")["messages"]
SYSTEM = WITH_SYSTEM["messages"][0]


@pytest.mark.parametrize(
    ("prompt", "chosen", "whole_prompt"),
    [
        ("When?", [*EARLIER, PROMPT], [*EARLIER, PROMPT]),
        (None, [*EARLIER, PROMPT], [*EARLIER, PROMPT]),
        ([*EARLIER, PROMPT], [PROMPT], [*EARLIER, PROMPT]),
        ([SYSTEM, PROMPT], [PROMPT], [SYSTEM, PROMPT]),
        ("When?", [SYSTEM, PROMPT], [SYSTEM, PROMPT]),
        ([PROMPT, BAD, PROMPT], [PROMPT, BAD, PROMPT], [PROMPT, BAD, PROMPT]),
    ],
)
def test_a_side_that_repeats_the_prompt_has_it_once(pack, prompt, chosen, whole_prompt):
    row = {"chosen": [*chosen, REPLY], "rejected": [*chosen, BAD]}
    row |= {"prompt": prompt} if prompt else {}
    _, expected = pack([{"prompt": whole_prompt, "completion": [REPLY]}])
    assert pack([row], columns={"assistant": "chosen"})[1] == expected


def test_a_side_that_is_a_transcript_needs_a_prompt_template(pack):
    row = {"chosen": "Human: When? Assistant: At nine.", "rejected": "Human: When? Assistant: No."}
    with pytest.raises(trainio.DataError, match="`chosen` is not a list of messages") as raised:
        pack([row], columns={"assistant": "chosen"})
    assert 'prompt_template="{chosen}"' in raised.value.hint
    assert pack([row], prompt_template="{chosen}")[1] == pack([{"text": row["chosen"]}])[1]
