"""Every way to switch training off is honoured or refused."""

import re

import pytest

import trainio
from support.packs import chat, marked


def flagged(index=1, **keys):
    row = chat("a", "wrong", "b", "right")
    row["messages"][index] |= keys
    return row


def trained(samples):
    return [run for sample in samples for run in re.findall("«(.*?)»", marked(sample), re.DOTALL)]


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


def detail(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


@pytest.mark.parametrize(
    "row",
    [
        *(
            flagged(**{key: 0})
            for key in ("weight", "Weight", "loss", "loss_mask", "step_loss_mask")
        ),
        *(flagged(**{key: False}) for key in ("train", "training", "is_trainable", "lossMask")),
        flagged(loss_weight=0.0),
        flagged(loss_scale="0"),
        flagged(masked=True),
        flagged(weight=1, train=False),
        flagged(content=[part("wr", train=False), part("ong", weight=0)]),
        flagged(train_detail=[detail(0, 4, False)]),
        flagged(train_detail=[]),
        flagged() | {"loss_mask": [0, 0, 0, 1]},
        flagged() | {"weights": "[1, 0, 1, 1]"},
        flagged() | {"trainable": [False, True]},
        *(
            {"query": "b", "response": "right", "history": [["a", "wrong"]], "loss_mask": mask}
            for mask in ([0, 1], [0, 0, 0, 1])
        ),
        {
            "conversation": [
                {"human": "a", "assistant": "wrong", "loss": False},
                {"human": "b", "assistant": "right"},
            ]
        },
    ],
)
def test_a_reply_that_is_switched_off_is_only_context(pack, row):
    report, samples = pack([row])
    assert (trained(samples), report.notes) == (["right<|im_end|>"], [])
    assert "wrong" in marked(samples[0])


@pytest.mark.parametrize(
    "keys",
    [
        {"content": [part("Né 12.", train=False), part(" No, 63.")]},
        {"content": "Né 12. No, 63.", "train_detail": [detail(6, 13, True)]},
    ],
)
def test_part_of_a_reply_can_be_switched_off(pack, keys):
    _, samples = pack([{"messages": [*chat("a")["messages"], {"role": "assistant", **keys}]}])
    assert trained(samples) == [" No, 63.<|im_end|>"]


@pytest.mark.parametrize("row", [chat("a", "b"), {"text": "a b"}, {"input_ids": [5, 6]}])
def test_a_flag_on_the_row_switches_all_of_it(pack, row):
    report, samples = pack([row | {"weight": 0}, row | {"weight": 1}])
    assert (len(samples), report.num_untrained, report.unused_columns) == (1, 1, [])
    with pytest.raises(trainio.DataError, match="`sample_weight` must be 0 or 1"):
        pack([row | {"sample_weight": 2.5}])


def test_any_list_of_flags_masks_tokenized_rows(pack):
    _, samples = pack([{"input_ids": [5, 6, 7], "loss_weights": [0, 0, 1]}])
    assert samples == [([5, 6, 7], [False, False, True])]


@pytest.mark.parametrize(
    ("row", "name", "cause"),
    [
        (flagged(loss_weight=0.5), "loss_weight", "must be 0 or 1"),
        (flagged(loss_scale=2), "loss_scale", "must be 0 or 1"),
        (flagged() | {"loss_scale": "last_round"}, "loss_scale", "must be 0 or 1"),
        (flagged() | {"train_on": "last"}, "train_on", "must be 0 or 1"),
        (flagged() | {"train": "off"}, "train", "must be 0 or 1"),
        (flagged() | {"roles_to_train": ["user"]}, "roles_to_train", "looks like"),
        (flagged(mask="all"), "mask", "looks like"),
        (flagged(skip=True), "skip", "looks like"),
        (flagged(ignore_this_turn=True), "ignore_this_turn", "looks like"),
        (flagged(mask=1), "mask", "looks like a training flag"),
        (flagged(exclude_from_loss=True), "exclude_from_loss", "looks like"),
        (flagged(untrained_ranges=[[0, 1]]), "untrained_ranges", "looks like"),
        (flagged(content=[part("wrong", no_training_here=True)]), "no_training_here", "looks like"),
        (flagged() | {"train_turns": [3]}, "train_turns", "looks like"),
        (flagged() | {"loss_mask": [0, 1, 0]}, "loss_mask", "has 3 flags"),
        (flagged(train_detail=[detail(9, 12, True)]), "train_detail", "has 5 characters"),
        (flagged(0, train=True), "train", "asks to train a `user` message"),
        (flagged(0, loss_weight=1), "loss_weight", "asks to train"),
        (flagged(0, train_detail=[detail(0, 0, True)]), "train_detail", "asks to train"),
        (flagged() | {"loss_mask": [1, 1, 0, 1]}, "loss_mask", "asks to train"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_unless_ignored(pack, row, name, cause):
    with pytest.raises(trainio.DataError, match=cause):
        pack([row])
    report, samples = pack([row], ignore_columns=name)
    assert (trained(samples), report.notes) == (["wrong<|im_end|>", "right<|im_end|>"], [])


def test_ignoring_weights_leaves_the_replies_of_a_prompt_untrained(pack):
    row = {"prompt": chat("a", "wrong", "b")["messages"], "completion": "right", "weight": 2.5}
    assert trained(pack([row], ignore_columns="weight")[1]) == ["right<|im_end|>"]


def test_reasoning_cannot_be_switched_off_alone(pack):
    with pytest.raises(trainio.DataError, match="switched off, but the rest is not"):
        pack([flagged(reasoning_content=[part("Hm.", train=False)])])


def test_a_reasoning_item_is_switched_off_with_its_reply(pack):
    row = flagged(weight=0)
    row["messages"].insert(1, {"type": "reasoning", "summary": [part("Hm.")]})
    assert trained(pack([row])[1]) == ["right<|im_end|>"]


def test_train_on_all_honours_flags_on_prompts(pack):
    _, samples = pack([chat("first", "b", "third", "d") | {"train": [1, 1, 0, 1]}], train_on="all")
    assert "first" in "".join(trained(samples)) and "third" not in "".join(trained(samples))


def test_harmless_keys_and_columns_share_one_note(pack):
    row = flagged(0, weight=1, step_loss_mask=1, sent="May") | {"training_source": "web", "id": 1}
    report, samples = pack([row])
    assert len(trained(samples)) == 2
    assert report.notes == [
        "columns not used: `id`, `training_source`; message keys not used: `sent`"
    ]
