"""The validation split keeps all answers to a prompt, and all samples of a chat, on one side."""

import re

import pytest

import trainio
from support import SMOLLM2, hub_folder, oracle
from support.packs import chat, example_tokenizer, read_samples

NUMBERS = range(100, 200)
SHAPES = {
    "messages": chat,
    "alpaca": lambda prompt, reply: {"instruction": prompt, "output": reply, "system": reply},
    "prompt_completion": lambda prompt, reply: {"prompt": prompt, "completion": reply},
    "prompt_template": lambda prompt, reply: {"input": prompt, "output": reply},
}


@pytest.fixture
def sides(pack, tmp_path):
    """The numbers that are in the training samples, and those in the validation samples."""

    def run(rows, decoder=None, **options):
        valid = tmp_path / "valid.parquet"
        _, train = pack(rows, valid_fraction=0.3, valid_output=valid, **options)
        decode = (decoder or example_tokenizer()).decode
        found = [
            {int(it) for ids, _ in samples for it in re.findall(r"\d{3}", decode(ids))}
            for samples in (train, read_samples(valid))
        ]
        assert not found[0] & found[1] and 15 <= len(found[1]) <= 45
        return found

    return run


def answered(make_row):
    return [make_row(f"Why {n}?", reply) for n in NUMBERS for reply in ("Yes.", "No.", "So.")]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prompt_has_the_same_side_in_every_shape(sides, shape):
    assert sides(answered(SHAPES[shape])) == sides([{"text": f"Why {n}?"} for n in NUMBERS])


def test_the_side_depends_on_neither_tokenizer_nor_template(sides):
    folder = hub_folder(SMOLLM2)
    decoder = oracle("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = sides(answered(chat))
    assert sides(answered(chat), decoder, tokenizer=folder) == expected
    assert sides(answered(chat), dataset_kwargs={}) == expected
    assert sides(answered(SHAPES["prompt_template"]), dataset_kwargs={}) == expected


@pytest.mark.parametrize("shape", ["messages", "prompt_completion"])
def test_rows_with_an_empty_prompt_are_spread_over_both_sides(sides, shape):
    train, valid = sides([SHAPES[shape]("", f"It is {n}.") for n in NUMBERS])
    assert train | valid == set(NUMBERS)


def test_tokenized_rows_are_split_by_their_untrained_start(sides):
    def row(prompt, reply):
        prompt, reply = (example_tokenizer().encode(it).ids for it in (prompt, reply))
        return {"input_ids": prompt + reply, "answer_start_idx": len(prompt)}

    train, valid = sides(answered(row), train_on="all")
    assert train | valid == set(NUMBERS)


def test_a_column_can_decide_the_side(sides):
    rows = [chat(f"{ask} {n}?", "So.") | {"topic": n} for n in NUMBERS for ask in ("Why", "How")]
    as_text = [row | {"topic": str(row["topic"])} for row in rows]
    assert sides(rows, valid_key="topic") == sides(as_text, valid_key="topic")
    with pytest.raises(trainio.DataError, match="no key `subject`"):
        sides(rows, valid_key="subject")


def test_the_samples_of_one_chat_stay_together(sides, pack):
    rows = [chat(f"Why {n}?", "So.", "And?", "Thus.") for n in NUMBERS]
    assert sides(rows, turns="separate") == sides(rows)
    report, _ = pack(rows, turns="separate")
    assert (report.num_rows, report.num_samples) == (100, 200)


def test_overflow_applies_to_each_sample_of_a_chat(pack):
    rows, options = [chat("a", "b", "c " * 200, "d")], {"turns": "separate", "pack_size": 64}
    with pytest.raises(trainio.DataError, match="1 of 2 samples is longer"):
        pack(rows, **options)
    report, samples = pack(rows, overflow="drop", **options)
    assert (report.num_rows, report.num_dropped) == (1, 1)
    assert samples == pack([chat("a", "b")])[1]
