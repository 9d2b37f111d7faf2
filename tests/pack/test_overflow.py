"""Samples that are too long, or have nothing to train on, are never lost in silence."""

import pytest

import trainio


def row(length, num_prompt_tokens=1):
    return {"input_ids": list(range(10, 10 + length)), "answer_start_idx": num_prompt_tokens}


def lengths(samples):
    return sorted(len(ids) for ids, _ in samples)


def test_the_default_error_gives_the_count_the_longest_and_the_choices(pack, tmp_path):
    with pytest.raises(trainio.DataError) as raised:
        pack([row(8), row(9), row(30), row(12)], pack_size=8)
    message, hint = str(raised.value).split("\n\nhint: ")
    assert message.startswith("3 of 4 samples are longer than 8 tokens; the longest has 30")
    assert message.endswith("rows.jsonl:3)")
    assert all(word in hint for word in ("`pack_size`", "truncate", "drop", "split"))
    assert not (tmp_path / "out.parquet").exists()


@pytest.mark.parametrize(
    ("overflow", "expected", "counts"),
    [
        ("truncate", [5, 8], {"num_truncated": 1, "num_lost_trained_tokens": 12}),
        ("drop", [5], {"num_dropped": 1, "num_lost_trained_tokens": 19}),
        ("split", [4, 5, 8, 8], {"num_split": 1, "num_lost_trained_tokens": 2}),
    ],
)
def test_every_token_is_packed_or_counted(pack, overflow, expected, counts):
    report, samples = pack([row(20), row(5)], pack_size=8, overflow=overflow)
    assert lengths(samples) == expected
    counts = {"num_truncated": 0, "num_dropped": 0, "num_split": 0, "num_too_long": 1} | counts
    assert {name: report[name] for name in counts} == counts
    assert report.num_tokens + report.num_lost_tokens == 25
    assert report.num_trained_tokens + report.num_lost_trained_tokens == 23


def test_split_keeps_every_token_in_order(pack):
    _, samples = pack([row(20)], pack_size=8, overflow="split")
    assert [id_ for ids, _ in sorted(samples) for id_ in ids] == row(20)["input_ids"]


def test_a_sample_whose_targets_are_all_cut_off_is_dropped(pack):
    """Kept, it would give a loss of zero or NaN."""
    rows = [row(20, num_prompt_tokens=8), row(5), row(1), row(0), row(4, num_prompt_tokens=4)]
    report, samples = pack(rows, pack_size=8, overflow="truncate")
    assert (lengths(samples), report.num_dropped, report.num_untrained) == ([5], 4, 4)


def test_nemo_packs_hold_one_more_token_per_sample(pack):
    report, samples = pack([row(9), row(5), row(5)], "out.npy", pack_size=8)
    assert (lengths(samples), report.num_packs, report.fill) == ([5, 5, 9], 2, 1.0)


def test_max_length_limits_samples_below_the_pack_size(pack):
    _, samples = pack([row(9), row(3)], "out.npy", max_length=4, overflow="truncate")
    assert lengths(samples) == [3, 4]


@pytest.mark.parametrize(("output", "expected"), [("o.parquet", [4, 8, 12]), ("o.npy", [5, 5, 9])])
def test_pad_multiple_pads_what_the_model_sees(pack, output, expected):
    report, samples = pack([row(3), row(5), row(9)], output, pack_size=12, pad_multiple=4)
    assert lengths(samples) == expected
    assert sorted(sum(trained) for _, trained in samples) == [2, 4, 8]
    assert (report.num_tokens, report.num_padding_tokens) == (17, sum(expected) - 17)


@pytest.mark.parametrize(
    "options",
    [
        {"pack_size": 0},
        {"pack_size": -1},
        {"pack_size": 10, "pad_multiple": 4},
        {"pad_multiple": 0},
        {"pack_size": 8, "max_length": 9},
        {"max_length": 1},
        {"overflow": "wrap"},
        {"format": "nemo"},
        {"output": "out.json"},
        {"valid_fraction": 0.1},
        {"workers": 0},
        {"date": "tomorrow"},
    ],
)
def test_wrong_options_are_usage_errors(pack, options):
    with pytest.raises(trainio.UsageError):
        pack([row(3)], **options)


def test_an_option_of_the_wrong_type_is_named(pack):
    with pytest.raises(
        trainio.UsageError, match="`pack_size` is wrong: invalid value: integer `-1`"
    ):
        pack([row(3)], pack_size=-1)
