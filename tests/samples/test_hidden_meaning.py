"""Fields that change what is trained, under names and in places that are less usual."""

import pytest

import trainio
from support.packs import chat, marked, read_samples

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
PAIR = {"question": "a", "response": "b"}


def with_keys(**keys):
    row = chat("a", "b")
    row["messages"][1] |= keys
    return row


@pytest.mark.parametrize(
    ("row", "name", "cause"),
    [
        (with_keys(rejected_response="c"), "rejected_response", "preference data"),
        (PAIR | {"neg_response": "c"}, "neg_response", "preference data"),
        (with_keys(toolCalls=[CALL]), "toolCalls", "a tool call"),
        (with_keys(additional_kwargs={"tool_calls": [CALL]}), "additional_kwargs", "a tool call"),
        (with_keys(reasoningContent="why"), "reasoningContent", "reasoning"),
        (with_keys(channel="analysis"), "channel", "reasoning"),
        (PAIR | {"retrieved_contexts": ["The tide is high."]}, "retrieved_contexts", "context"),
        (PAIR | {"table": "x,y"}, "table", "context"),
        (with_keys(metadata={"train": False}), "metadata", "training flag"),
        (chat("a", "b") | {"metadata": {"loss_mask": [0, 0]}}, "metadata", "training flag"),
        (with_keys(no_grad=True), "no_grad", "training flag"),
        (PAIR | {"file_name": "boat.png"}, "file_name", "images, audio or video"),
        (PAIR | {"audio_array": [0.1, 0.2]}, "audio_array", "images, audio or video"),
    ],
)
def test_it_is_refused_until_it_is_ignored(row, name, cause, pack):
    with pytest.raises(trainio.DataError, match=f'(?s){cause}.*ignore_columns="{name}"'):
        pack([row])
    assert pack([row], ignore_columns=name)[0].num_samples == 1


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"train_id": 5, "weight_kg": 70, "context_id": "c7", "file_name": "notes.txt"},
        with_keys(channel="final", metadata={"loss": 0, "weight": 1}),
        with_keys(tool_calls=[CALL], additional_kwargs={"tool_calls": [CALL]}),
        with_keys(content=[{"type": "text", "text": "b", "cache_control": {"type": "x"}}]),
    ],
)
def test_a_harmless_field_gets_a_note(row, pack):
    report, _ = pack([row])
    assert report.num_samples == 1 and any("not used" in note for note in report.notes)


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize("tag", ["<IMAGE>", "<|AUDIO|>", "<|vision_start|>", "<image_soft_token>"])
def test_a_media_tag_is_found_in_any_spelling_and_message(role, tag, pack):
    row = chat("a", "b")
    row["messages"].insert(0, {"role": role, "content": f"{tag}What is it?"})
    with pytest.raises(trainio.DataError, match="stands for"):
        pack([row])


def test_a_vertex_turn_without_a_role_is_the_users(pack):
    contents = [{"parts": [{"text": "a"}]}, {"role": "model", "parts": [{"text": "b"}]}]
    assert pack([{"contents": contents}])[1] == pack([chat("a", "b")])[1]


def test_a_question_stays_on_one_side_whatever_its_context(pack, tmp_path):
    rows = [
        {"question": f"P{n};", "context": context, "response": "y"}
        for n in range(40)
        for context in ("one passage", "another passage")
    ]
    _, train = pack(rows, valid_fraction=0.5, valid_output=tmp_path / "valid.parquet")
    sides = [train, read_samples(tmp_path / "valid.parquet")]
    first, second = ({marked(it).split("\n\n")[-1] for it in side} for side in sides)
    assert len(first) + len(second) == 40
