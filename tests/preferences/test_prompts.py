"""`--task prompts` writes what an RL trainer reads, with the ids that it will make itself."""

import json
import shutil
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, oracle
from support.mixes import read_jsonl
from support.sides import reply, rows_of, system, user

ASK = user("What is 2+2?")


def call(**arguments):
    function = {"name": "f", "arguments": arguments}
    return reply("", tool_calls=[{"type": "function", "function": function}])


@pytest.fixture
def load(tmp_path):
    """Reads a file as TRL's users and verl do."""

    def read(path):
        options = {"data_files": str(path), "split": "train", "cache_dir": tmp_path / "cache"}
        return oracle("datasets").load_dataset("parquet", **options)

    return read


def tokenizer_of(folder=EXAMPLE_TOKENIZER):
    return oracle("transformers").AutoTokenizer.from_pretrained(folder)


def ids_of(messages, **options):
    encode = tokenizer_of().apply_chat_template
    return encode(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"prompt": [ASK], "reward_model": {"style": "rule", "ground_truth": "4"}}, {}, [ASK]),
        ({"prompt": ASK["content"], "answer": 4}, {}, [ASK]),
        ({"problem": ASK["content"], "solution": "4", "reasoning": "Add them."}, {}, [ASK]),
        ({"system": "Hush.", "question": ASK["content"], "label": 1}, {}, [system("Hush."), ASK]),
        ({"instruction": "Add", "input": "2+2", "output": "4"}, {}, [user("Add\n2+2")]),
        ({"conversations": [{"from": "human", "value": ASK["content"]}]}, {}, [ASK]),
        ({"messages": [ASK, reply("4")], "prompt": ASK["content"]}, {}, [ASK]),
        (
            {"messages": [it | {"weight": 0} for it in (user("Hi"), reply("Yo"), ASK)]},
            {},
            [user("Hi"), reply("Yo"), ASK],
        ),
        ({"title": ASK["content"], "chosen": "4"}, {"columns": {"user": "title"}}, [ASK]),
    ],
)
def test_layouts(run, load, row, options, prompt):
    report = run("prompts", [row], **options)
    expected = row | {"prompt": prompt, "prompt_ids": ids_of(prompt)}
    assert list(load(report.output)) == rows_of(report.output) == [expected]
    assert (report.num_samples, report.num_tokens) == (1, len(ids_of(prompt)))
    assert report.num_removed_replies == (row.get("messages", [None])[-1] == reply("4"))


def test_values_that_no_one_type_holds_come_back_as_they_were(run, load):
    result = {"role": "tool", "content": "7"}
    deep = json.loads("[" * 60 + "1" + "]" * 60)
    rows = [
        {"prompt": [ASK], "answer": 42, "big": 2**63, "info": {}, "exact": 2**60, "deep": deep},
        {"prompt": [ASK, call(b=1, a=2.0), result], "answer": "1/2", "big": 1, "exact": 0.5},
        {"prompt": [ASK, call(a=1, c="x"), result], "answer": [1, {"a": None}], "none": None},
        {"prompt": [ASK], "answer": "42", "empty": [], "input_ids": [1], "seq_lengths": [1]},
    ]
    report = run("prompts", rows)
    assert any("`answer`" in note and "stored as JSON" in note for note in report.notes)
    found = list(load(path := report.output))
    assert list(load(run("prompts", path, "again.parquet").output)) == found
    missing = dict.fromkeys(key for row in rows for key in row)
    assert found == [missing | row | {"prompt_ids": ids_of(row["prompt"])} for row in rows]
    assert [ids_of(row["prompt"]) for row in found] == [row["prompt_ids"] for row in found]
    assert trainio.verify(path).ok and trainio.inspect(path).task == "prompts"


def test_other_columns_get_the_usual_types(run):
    rows = [{"prompt": "a", "score": 1, "info": {"a": 1}}] * 200
    rows.append({"prompt": "b", "score": 0.5, "info": {"b": [True]}, "late": "x", "secret": "s"})
    found = rows_of(run("prompts", rows, ignore_columns="secret").output)
    assert [(it["score"], it["info"], it["late"]) for it in found[-2:]] == [
        (1.0, {"a": 1, "b": None}, None),
        (0.5, {"a": None, "b": [True]}, "x"),
    ]
    assert "secret" not in found[0]


def test_the_order_of_a_messages_keys_does_not_change_its_type(run):
    rows = [{"prompt": [ASK]}, {"prompt": [dict(reversed(ASK.items()))], "score": float("nan")}]
    report = run("prompts", rows)
    assert [row["prompt"] for row in rows_of(report.output)] == [[ASK]] * 2
    assert report.num_inexact_rows == 1


def test_the_length_includes_the_generation_prompt(run, tmp_path):
    rows = [{"prompt": "word " * count, "number": count} for count in range(1, 11)]
    limit, rejects = len(ids_of([user("word " * 6)])), tmp_path / "rejects.jsonl"
    with pytest.raises(trainio.DataError, match=r'(?s)4 of 10 prompts.*overflow="drop"'):
        run("prompts", rows, max_length=limit)
    report = run(
        "prompts", rows + rows[:1], max_length=limit, overflow="drop", rejects=rejects, dedup=True
    )
    assert [row["number"] for row in rows_of(report.output)] == [1, 2, 3, 4, 5, 6]
    assert [row["line"] for row in read_jsonl(rejects)] == [7, 8, 9, 10, 11]
    assert (report.num_dropped, report.num_untrained, report.num_duplicates) == (4, 0, 1)


def test_a_share_is_one_of_the_prompts(tmp_path):
    short = [{"prompt": f"a {n}", "from": "short"} for n in range(300)]
    long = [{"prompt": f"b {n} " * 20, "from": "long"} for n in range(50)]
    sources = [
        trainio.Source(short, name="s", share=0.75),
        trainio.Source(long, name="l", share=0.25),
    ]
    report = trainio.pack(
        sources, tmp_path / "a.parquet", tokenizer=EXAMPLE_TOKENIZER, task="prompts"
    )
    found = [row["from"] for row in rows_of(report.output)]
    assert found.count("short") / len(found) == pytest.approx(0.75, abs=0.005)
    assert report.notes == [] and "75.00%" in str(trainio.inspect(report.output))


def test_without_a_template_a_prompt_stays_text(run, tmp_path):
    folder = shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    [row] = rows_of(run("prompts", [{"prompt": "2+2="}], tokenizer=folder).output)
    assert row == {"prompt": "2+2=", "prompt_ids": tokenizer_of(folder)("2+2=")["input_ids"]}


def test_messages_are_written_in_the_form_that_the_template_reads(run, load):
    template = oracle("trl").__path__[0] + "/chat_templates/qwen2_5.jinja"
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    [row] = load(run("prompts", [{"prompt": [user(parts)]}], chat_template=template).output)
    assert row["prompt"] == [user("a b")]
    assert row["prompt_ids"] == ids_of(row["prompt"], chat_template=Path(template).read_text())


@pytest.mark.parametrize(
    ("line", "options", "cause"),
    [
        ({"answer": "4"}, {}, "has no prompt"),
        ({"prompt": [ASK, reply("It is")]}, {}, "ends in a reply"),
        ({"prompt": "other", "title": "a"}, {"columns": {"user": "title"}}, "a prompt|other text"),
        ({"prompt": "<|im_start|>user"}, {}, "opens or ends a turn"),
        ({"prompt": "a", "images": ["a.png"]}, {}, "images"),
        ({"question": "Which?", "choices": ["one", "two"]}, {}, "answers to choose from"),
        ({"prompt": "a", "prompt_ids": "abc-123"}, {}, "would be replaced"),
        ({"prompt": "a", "answer": 10**30}, {}, "beyond 64 bits"),
    ],
)
def test_a_prompt_that_cannot_be_written(run, line, options, cause):
    with pytest.raises(trainio.DataError, match=cause):
        run("prompts", [line], **options)


def test_the_file_can_be_shown_but_not_served(run, tmp_path):
    path = run("prompts", [{"prompt": [ASK]}]).output
    assert "<|im_start|>assistant" in cli("show", path).stdout
    assert trainio.write_html(path, tmp_path / "page.html").warnings == []
    with pytest.raises(trainio.UsageError, match="prompts for RL"):
        trainio.PackedDataset(path)
    assert rows_of(run("prompts", path, "again.parquet").output) == rows_of(path)


def test_grpo_trains_on_the_file_with_the_printed_settings(run, tmp_path, monkeypatch):
    trl, transformers = oracle("trl"), oracle("transformers")
    monkeypatch.setattr(oracle("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = [{"question": f"What is {n}+{n}?", "answer": 2 * n} for n in range(2)]
    exec(run("prompts", rows).trainer_settings.text, names := {})
    tokenizer, seen = tokenizer_of(), {}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)

    def reward(prompts, answer, prompt_ids, **_):
        for messages, value, ids in zip(prompts, answer, prompt_ids, strict=True):
            seen[value] = messages
            assert trainer._tokenize_prompts([messages])[0] == [ids]
        return [float(number) for number in range(len(prompts))]

    settings = {"num_generations": 2, "max_completion_length": 2, "per_device_train_batch_size": 4}
    args = trl.GRPOConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False, **settings)
    model, data = transformers.LlamaForCausalLM(config), names["data"]["train"]
    trainer = trl.GRPOTrainer(model, reward, args, data, processing_class=tokenizer)
    trainer.train()
    assert seen == {row["answer"]: [user(row["question"])] for row in rows}
