"""The ids equal those of TRL's own preparation, and the masks differ only where that is meant."""

import random
from functools import cache

import pytest

from support import SMOLLM2, hub_folder, oracle
from support.mixes import sentence
from support.sides import read_sides, reply, rows_of, sequences, system, user

SIDES = ("chosen_ids", "rejected_ids")


@cache
def tokenizer():
    return oracle("transformers").AutoTokenizer.from_pretrained(hub_folder(SMOLLM2))


def prepared(name, rows, tmp_path):
    """The rows as the stock trainer of this name holds them."""
    trl, transformers = oracle("trl"), oracle("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer()), num_hidden_layers=1, **sizes)
    model, reference = (transformers.LlamaForCausalLM(config) for _ in range(2))
    args = getattr(trl, f"{name}Config")(tmp_path, max_length=None, use_cpu=True, bf16=False)
    data = oracle("datasets").Dataset.from_list(rows)
    trainer = getattr(trl, f"{name}Trainer")
    return trainer(
        model, reference, args, train_dataset=data, processing_class=tokenizer()
    ).train_dataset


def rows(kind):
    draw = random.Random(kind)

    def text():
        return sentence(draw, 1, 12) + draw.choice(["", ".", " 12", "\n", " é語"])

    def one():
        earlier = [it for _ in range(draw.randrange(3)) for it in (user(text()), reply(text()))]
        prompt = [system(text())] * draw.randrange(2) + earlier + [user(text())]
        sides = {"chosen": "good " + text(), "rejected": draw.choice(["goo", "bad "]) + text()}
        start = text().rstrip() + draw.choice([":", " ", ":\n"])
        return {
            "chats": {"prompt": prompt} | {key: [reply(it)] for key, it in sides.items()},
            "whole chats": {key: [*prompt, reply(it)] for key, it in sides.items()},
            "texts": {"prompt": start} | sides,
            "whole texts": {key: f"Human: {start} {it}" for key, it in sides.items()},
        }[kind]

    return [one() for _ in range(60)]


def as_ours(prompt, side, is_chat):
    """TRL also scores the newline that follows a reply's stop token."""
    mask = [False] * len(prompt) + [True] * len(side)
    mask[0], mask[-1] = False, not is_chat
    return prompt + side, mask


@pytest.mark.parametrize("kind", ["chats", "whole chats", "texts", "whole texts"])
def test_pairs(run, tmp_path, kind):
    expected = [
        tuple(as_ours(row["prompt_ids"], row[side], "chats" in kind) for side in SIDES)
        for row in prepared("DPO", rows(kind), tmp_path)
    ]
    report = run("preference", rows(kind), tokenizer=hub_folder(SMOLLM2), unpacked=True)
    assert read_sides(report.output) == expected


@pytest.mark.parametrize("kind", ["chats", "texts"])
def test_labelled_replies(run, tmp_path, kind):
    given = [
        {"prompt": row["prompt"], "completion": row["rejected"], "label": number % 3 == 0}
        for number, row in enumerate(rows(kind))
    ]
    expected = [
        (as_ours(row["prompt_ids"], row["completion_ids"], kind == "chats"), row["label"])
        for row in prepared("KTO", given, tmp_path)
    ]
    report = run("feedback", given, tokenizer=hub_folder(SMOLLM2), unpacked=True)
    found = [(sequences(row)[0], bool(row["desirable"][0])) for row in rows_of(report.output)]
    assert sorted(found) == sorted(expected)


def test_a_token_within_the_prompt_is_not_scored(run, tmp_path):
    """Alone, the prompt ends in one token for its white space, so TRL scores the newline too."""
    given = [{"prompt": "Answer:\n ", "chosen": "yes", "rejected": "no"}]
    [row] = prepared("DPO", given, tmp_path)
    [(chosen, _)] = read_sides(run("preference", given, tokenizer=hub_folder(SMOLLM2)).output)
    assert chosen[0] == row["prompt_ids"] + row["chosen_ids"]
    assert tokenizer().decode(row["chosen_ids"]) == "\n yes<|im_end|>"
    assert tokenizer().decode(chosen[0][chosen[1].index(True) :]) == " yes<|im_end|>"


def test_what_trl_has_tokenized_is_taken_as_it_is(run, tmp_path):
    data = prepared("DPO", rows("chats"), tmp_path)
    report = run("preference", data, tokenizer=hub_folder(SMOLLM2), unpacked=True)
    expected = [tuple(as_ours(it["prompt_ids"], it[side], False) for side in SIDES) for it in data]
    assert read_sides(report.output) == expected
