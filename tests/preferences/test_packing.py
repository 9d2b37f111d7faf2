"""Pairs and labelled replies through the whole job, and back out of the packed file."""

import json
import pickle
import re

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, oracle, write_jsonl
from support.mixes import read_jsonl
from support.packs import example_tokenizer
from support.sides import numbered_pairs, read_pairs, read_sides, reply, rows_of, user

ROWS = numbered_pairs(90)


def ids_pair(num_prompt, num_chosen, num_rejected):
    lengths = {"prompt_ids": num_prompt, "chosen_ids": num_chosen, "rejected_ids": num_rejected}
    return {key: [20 + at] * count for at, (key, count) in enumerate(lengths.items())}


def lines_in(text):
    return set(map(int, re.findall(r"(?:question|good|bad) (\d+)", text)))


def test_a_pair_stays_in_one_pack_with_its_margin_and_origin(run):
    report = run("preference", ROWS, pack_size=400)
    assert (report.num_samples, report.num_packs) == (90, report.lower_bound)
    data, seen = trainio.PackedDataset(report.output), []
    for number, row in enumerate(rows_of(report.output)):
        assert len(row["token_ids"]) <= 400 and "input_ids" not in row
        batch = data.batch([number])
        ends, spans = batch["cu_seq_lens_q"], data.origin(number).spans
        for pair, margin in enumerate(batch["margin"]):
            for key, word in [("chosen_seq", "good"), ("rejected_seq", "bad")]:
                at = batch[key][pair]
                text = example_tokenizer().decode(batch["input_ids"][0, ends[at] : ends[at + 1]])
                assert word in text and lines_in(text) == {4 * margin} == {spans[at]["row"]["line"]}
            seen.append(4 * margin)
    assert sorted(seen) == list(range(1, 91))


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ((4, 6, 6), {"pack_size": 20}, (10, 10)),
        ((4, 20, 30), {"pack_size": 21}, (10, 10)),
        ((4, 2, 30), {"pack_size": 20}, (6, 14)),
        ((4, 30, 7), {"pack_size": 21}, (10, 10)),
        ((4, 30, 6), {"pack_size": 21}, (11, 10)),
        ((4, 30, 2), {"pack_size": 99, "max_length": 8}, (8, 6)),
        ((4, 30, 20), {"unpacked": True, "max_length": 8}, (8, 8)),
    ],
)
def test_both_sides_are_cut_at_the_same_position(run, lengths, options, expected):
    report = run("preference", [ids_pair(*lengths)], overflow="truncate", **options)
    [(chosen, rejected)] = read_sides(report.output)
    assert (len(chosen[0]), len(rejected[0])) == expected
    assert chosen[0][:5] == [20] * 4 + [21] and rejected[0][:5] == [20] * 4 + [22]
    assert chosen[1][:5] == rejected[1][:5] == [False] * 4 + [True]
    lost = sum(lengths) + 4 - sum(expected)
    assert (report.num_lost_tokens, report.num_lost_trained_tokens) == (lost, lost)
    assert report.num_truncated == (lost > 0)


def test_a_pair_that_loses_a_side_or_its_difference_is_dropped_whole(run, tmp_path):
    late = {"prompt_ids": [20], "chosen_ids": [21] * 30 + [22], "rejected_ids": [21] * 30 + [23]}
    rows = [ids_pair(2, 2, 2), ids_pair(30, 1, 1), late, ids_pair(2, 0, 2)]
    rejects = tmp_path / "rejects.jsonl"
    report = run("preference", rows, pack_size=20, overflow="truncate", rejects=rejects)
    assert (report.num_samples, report.num_dropped, report.num_truncated) == (1, 3, 0)
    assert [(it["line"], it["action"]) for it in read_jsonl(rejects)] == [
        (line, "dropped") for line in (2, 3, 4)
    ]
    report = run("feedback", [rows[0], late], pack_size=20, overflow="truncate")
    assert (report.num_samples, report.num_equal_pairs) == (2, 1)
    report = run("preference", rows[:3], pack_size=20, overflow="drop")
    assert (report.num_samples, report.num_dropped, report.num_lost_tokens) == (1, 2, 62 + 64)
    with pytest.raises(
        trainio.DataError, match=r"2 of 3 pairs .* both sides together.* 64 \(.*:3\)"
    ):
        run("preference", rows[:3], pack_size=20)


@pytest.mark.parametrize("task", ["preference", "feedback"])
def test_equal_sides_duplicates_and_test_questions(run, tmp_path, task):
    first, chat = ROWS[0], [user("Hi"), reply("Hello")]
    leak = "How many apples does the farmer have left after selling seven of them at the market?"
    rows = [
        first,
        first | {"rejected": first["chosen"]},
        {"chosen": chat, "rejected": chat},
        {"chosen": "the same", "rejected": "the same"},
        first | {"id": 5},
        first | {"chosen": first["rejected"], "rejected": first["chosen"]},
        ROWS[1] | {"rejected": [reply(leak)]},
    ]
    tests, rejects = write_jsonl(tmp_path / "t.jsonl", [{"question": leak}]), tmp_path / "r.jsonl"
    report = run(task, rows, dedup=True, decontaminate=tests, rejects=rejects)
    assert (report.num_equal_pairs, report.num_duplicates, report.num_contaminated) == (3, 1, 1)
    assert report.num_samples == (2 if task == "preference" else 4)
    assert "dropped 3 pairs whose two sides are equal" in report.notes
    kinds = [it["kind"] for it in read_jsonl(rejects)]
    assert kinds == ["equal_sides"] * 3 + ["duplicate", "contaminated"]
    assert report.sources[0]["num_dropped"] == 5


def test_one_reply_with_both_labels_is_no_duplicate(labelled):
    rows = [{"prompt": "a", "completion": "b", "label": it} for it in (True, False, True)]
    report, found = labelled(rows, dedup=True)
    assert ([label for _, label in found], report.num_duplicates) == ([False, True], 1)


def test_a_prompt_is_on_the_same_side_of_the_split_in_every_task(run, tmp_path):
    split = {"valid_fraction": 0.3, "valid_output": tmp_path / "valid.parquet"}
    chats = [{"messages": row["prompt"] + row["chosen"]} for row in ROWS]
    held_out = []
    for task, rows in [
        ("preference", ROWS * 2),
        ("feedback", ROWS),
        ("prompts", ROWS),
        ("sft", chats),
    ]:
        report = run(task, rows, **split)
        files = [report.output, report.valid_output]
        packs = [range(trainio.inspect(file).num_packs) for file in files]
        train, valid = (
            lines_in("".join(str(trainio.show(file, index=it)) for it in numbers))
            for file, numbers in zip(files, packs, strict=True)
        )
        assert not train & valid and len(train | valid) == 90
        held_out.append(valid)
    assert held_out == [held_out[0]] * 4 and 15 < len(held_out[0]) < 40


def test_a_mix_of_layouts(tmp_path):
    other = [{"q": f"question {n}", "a": f"good {n}", "b": f"bad {n}"} for n in range(101, 121)]
    columns = {"user": "q", "chosen": "a", "rejected": "b"}
    sources = [
        trainio.Source(ROWS, name="trl", rows=30),
        trainio.Source(other, name="own", repeat=2, columns=columns),
    ]
    options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 400, "task": "preference"}
    report = trainio.pack(sources, tmp_path / "mix.parquet", **options)
    assert [source["num_samples"] for source in report.sources] == [30, 40]
    data = trainio.PackedDataset(report.output, return_sources=True)
    batch = data.batch(range(len(data)))
    starts = batch["cu_seq_lens_q"]
    for key in ("chosen_seq", "rejected_seq"):
        assert np.bincount(batch["source_ids"][0, starts[batch[key]]]).tolist() == [30, 40]
    assert len(set(read_pairs(report.output))) == 50
    trainio.write_html(report.output, tmp_path / "page.html")
    with pytest.raises(trainio.UsageError, match="`task` is unknown"):
        trainio.pack([trainio.Source(ROWS, task="sft")], tmp_path / "b.parquet", **options)


@pytest.mark.parametrize("task", ["preference", "feedback", "prompts"])
def test_threads_shards_and_reruns_give_the_same_file(run, tmp_path, task):
    rows = numbered_pairs(3000)
    whole = run(task, rows, workers=1)
    assert run(task, rows, "two.parquet", workers=3).num_samples == whole.num_samples
    for index in range(3):
        run(task, rows, f"shards/{index}.parquet", shard=(index, 3))
    trainio.merge(tmp_path / "shards", tmp_path / "merged.parquet")
    files = [(tmp_path / f"{name}.parquet").read_bytes() for name in ("out", "two", "merged")]
    assert files[0] == files[1] == files[2]
    assert run(task, rows, overwrite=False).cached
    with pytest.raises(trainio.ExistsError, match="task"):
        run("feedback" if task == "preference" else "preference", rows, overwrite=False)


@pytest.mark.parametrize("task", ["preference", "feedback"])
@pytest.mark.parametrize("options", [{}, {"pad_cu_seqlens": True}, {"pad_seq_length_to_mult": 64}])
def test_batches_have_no_labels_and_leave_out_padding(run, task, options):
    data = trainio.PackedDataset(run(task, ROWS, pack_size=400).output, **options)
    data = pickle.loads(pickle.dumps(data))
    indices = [3, -1, 0]
    batch = data.batch(indices)
    assert data.task == task and "labels" not in batch
    np.testing.assert_equal(data.collate([data[it] for it in indices]), batch)
    listed = np.concatenate([it for key, it in batch.items() if key.endswith("_seq")])
    has_targets = np.unique(batch["seq_idx"][batch["completion_mask"] == 1])
    assert sorted(listed) == has_targets.tolist()
    assert len(listed) == len(data[3]["seq_lengths"]) + len(data[0]["seq_lengths"])
    for number, label in zip(batch.get("sample_seq", []), batch.get("label", []), strict=True):
        text = example_tokenizer().decode(batch["input_ids"][batch["seq_idx"] == number])
        assert ("good" in text) == label


def test_what_would_train_on_rejected_replies_is_refused(run):
    path = run("preference", ROWS).output
    for options in [{"style": "nemo"}, {"style": "bridge"}, {"answer_only_loss": False}]:
        with pytest.raises(trainio.UsageError, match='task="preference"'):
            trainio.PackedDataset(path, **options)
    chats = run("sft", [{"messages": [user("a"), reply("b")]}], "sft.parquet").output
    for paths in [[path, chats], [1, path, 1, chats]]:
        with pytest.raises(trainio.DataError, match="differ in their task"):
            trainio.PackedDataset(paths)


@pytest.mark.parametrize(
    ("task", "options", "named"),
    [
        ("preference", {"overflow": "split"}, "overflow"),
        ("feedback", {"overflow": "split"}, "overflow"),
        ("prompts", {"overflow": "truncate"}, "overflow"),
        ("prompts", {"trained_tokens": 99}, "trained_tokens"),
        ("prompts", {"special_tokens_in_text": "text"}, "special_tokens_in_text"),
        ("preference", {"pad_multiple": 8}, "pad_multiple"),
        ("preference", {"train_on": "all"}, "train_on"),
        ("feedback", {"turns": "separate"}, "turns"),
        ("preference", {"compat": "nemo"}, "compat"),
        ("preference", {"format": "bridge"}, "format"),
        ("sft", {"format": "preference"}, "format"),
        ("preference", {"output": "a.npy"}, r"\.parquet"),
        ("preference", {"pack_size": None}, "pack_size"),
        ("preference", {"prompt_template": "{prompt}"}, "prompt_template"),
        ("preference", {"columns": {"assistant": "chosen"}}, "assistant"),
        ("preference", {"columns": {"chosen": "a", "rejected": "a"}}, "both"),
        ("sft", {"columns": {"chosen": "a"}}, "chosen"),
    ],
)
def test_an_option_that_a_task_cannot_honour(run, task, options, named):
    with pytest.raises(trainio.UsageError, match=named):
        run(task, ROWS, **options)


def test_show_inspect_verify_and_the_page(run, tmp_path):
    path = run("preference", ROWS[:2], unpacked=True).output
    raw = trainio.show(
        tmp_path / "rows.jsonl", index=1, task="preference", tokenizer=EXAMPLE_TOKENIZER
    )
    for shown in [trainio.show(path, index=1), raw]:
        assert "pair 0, chosen by 0.5: " in str(shown) and "pair 0, rejected: " in str(shown)
        [pair] = shown.samples
        spans = [(it["side"], it["text"]) for it in pair["spans"] if it["trained"]]
        assert spans == [
            ("chosen", "good 2 yes yes<|im_end|>"),
            ("rejected", "bad 2 no no<|im_end|>"),
        ]
        assert (pair["line"], pair["margin"]) == (2, 0.5)
    assert (trainio.inspect(path).task, trainio.inspect(path).num_samples) == ("preference", 2)
    assert "2 pairs" in str(trainio.verify(path)) and trainio.verify(path).ok

    labelled = run("feedback", ROWS[:2], "labelled.parquet").output
    assert "2 desirable, 2 undesirable" in str(trainio.inspect(labelled))
    for sample in trainio.show(labelled).samples:
        assert sample["label"] == ("good" in sample["spans"][1]["text"])
    for file, words in [(path, ["Pairs", "pair 0, rejected"]), (labelled, ["undesirable"])]:
        page = trainio.write_html(file, tmp_path / "page.html", overwrite=True)
        assert page.faults == page.warnings == []
        assert all(word in (tmp_path / "page.html").read_text() for word in words)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"seq_lengths": [2, 2, 2]}, "1 margin and 3 sequences"),
        ({"completion_mask": [0, 1, 1, 0, 0, 0]}, "sequence 1 has no scored token"),
        ({"margin_bits": [0x7FC00000]}, "no finite"),
    ],
)
def test_verify_finds_a_broken_pair(tmp_path, change, fault):
    row = {"token_ids": [1, 2, 3, 1, 2, 4], "completion_mask": [0, 1, 1] * 2}
    row |= {"seq_lengths": [3, 3], "margin_bits": [0]} | change
    table = oracle("pyarrow").Table.from_pylist([row])
    oracle("pyarrow.parquet").write_table(table, tmp_path / "a.parquet")
    report = trainio.verify(tmp_path / "a.parquet")
    assert not report.ok and fault in str(report)


@pytest.mark.parametrize("task", ["preference", "feedback"])
def test_the_command_prints_settings_that_run(tmp_path, task):
    source = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    usual = ["--tokenizer", EXAMPLE_TOKENIZER, "--pack-size", 400, "-o", tmp_path / "a.parquet"]
    assert ("pairs " in cli("pack", source, "--task", task, *usual).stdout) == (
        task == "preference"
    )
    report = json.loads(cli("pack", source, "--task", task, *usual, "--json").stdout)
    oracle("trl")
    exec(report["trainer_settings"]["text"], names := {})
    assert names["trainer_data"]["train_dataset"].task == task
