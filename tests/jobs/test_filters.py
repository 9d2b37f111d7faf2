"""`--dedup` and `--decontaminate` in both jobs, however the work is divided."""

import json
import random
import signal

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, write_jsonl
from support.faults import run_until_file_size
from support.jobs import PACK, TOKENIZE, content
from support.mixes import chats, questions, read_jsonl, sentence
from support.packs import chat, read_packs

QUESTIONS = questions(300)


def with_typos(text):
    return text.replace("How many", "Howw mny").replace("there", "their")


SPELLINGS = [
    str,
    str.upper,
    lambda text: text.replace(" ", "  \n"),
    lambda text: text.replace(" ", ""),
    lambda text: text.replace(".", " ;").replace("?", "!!").replace(" ", "\u00a0", 3),
    lambda text: "".join(chr(ord(it) + 0xFEE0) if "!" <= it <= "~" else it for it in text),
    lambda text: text.replace("e", "é").replace("a", "a\u200b"),
    lambda text: f"Please solve this for me: **{text}** Think step by step.",
    with_typos,
]


@pytest.fixture
def leaks(pack, tmp_path):
    """Packs rows, and gives the line of the test item for each line that was dropped."""

    def run(rows, tests, **options):
        tests, rejects = write_jsonl(tmp_path / "test.jsonl", tests), tmp_path / "rejects.jsonl"
        report, _ = pack([*rows, chat("a", "b")], decontaminate=tests, rejects=rejects, **options)
        found = {it["line"]: it["test_item"]["line"] for it in read_jsonl(rejects)}
        assert report.num_contaminated == len(found)
        return found

    return run


def test_questions_are_found_in_any_spelling_with_any_answer(leaks):
    planted = [chat(SPELLINGS[at % 9](it), "A new answer.") for at, it in enumerate(QUESTIONS[:90])]
    others = [chat(it, "42") for it in questions(300, seed=1)]
    found = leaks(planted + others, [{"question": it, "answer": "42"} for it in QUESTIONS])
    assert found == {line: line for line in range(1, 91)}


def test_other_numbers_and_half_a_question_are_no_leak(leaks):
    rows = [chat(it.replace(" ", " 7 ", 5), "a") for it in QUESTIONS[:20]]
    rows += [chat(it[: len(it) // 2], "a") for it in QUESTIONS[:20]]
    assert leaks(rows, [{"question": it} for it in QUESTIONS]) == {}


def test_shared_prompts_and_boilerplate_do_not_match(leaks):
    system = {"role": "system", "content": "You are a careful assistant who shows every step."}
    start = "Solve the following problem step by step, and be sure to check your work: "
    end = " Put your final answer on its own line, inside a box."

    def wrapped(question):
        return {"messages": [system, *chat(start + question + end, "42")["messages"]]}

    rows = [chat(QUESTIONS[4], "a"), *map(wrapped, questions(50, seed=1)), wrapped("2+2?")]
    assert leaks(rows, [*map(wrapped, QUESTIONS[:50])]) == {1: 5}


def test_a_short_question_matches_only_a_whole_message(leaks):
    rows = [chat("who is HE", "a"), chat("Tell me who is he, and why.", "a")]
    rows += [chat("请问：小明有五个苹果，吃了两个，还剩几个？", "三")]
    tests = [{"prompt": "Who is he?"}, {"prompt": "小明有五个苹果,吃了两个,还剩几个"}]
    assert leaks(rows, tests) == {1: 1, 3: 2}


def test_the_rest_of_a_shared_sentence_is_no_question(leaks):
    topics = ["area of a rectangle", "perimeter of a square", "median of a sorted list"]
    topics += ["longest word in a text", "first repeated character", "last digit of a number"]
    tests = [{"text": f"Write a python function to find the {it}."} for it in topics]
    rows = [chat("Patio?", "The area of a rectangle is width times length.")]
    rows += [chat("Write a python function to find the area of a triangle.", "a")]
    assert leaks([*rows, chat(tests[0]["text"], "a")], tests) == {3: 1}


@pytest.mark.parametrize(
    ("question", "same", "other"),
    [
        ("Find the sum of all positive integers that are divisors of the number 12", "12.", "1234"),
        (
            "12 apples are shared equally among the children of a class. How many each?",
            "1. 12",
            "512",
        ),
        ("What is the value of 12 + 7 * 3 - 4?", "12+7×3−4", "12 - 7 / 3 + 4"),
        ("What is the value of 12 + 7 * 3 - 4?", "12 7 3 4", "127 * 34"),
        ("12 + 7 * 3 - 4", "12+7*3-4", "12+7+3+4"),
    ],
)
def test_numbers_are_compared_whole_with_their_operators(question, same, other, leaks):
    old = "12 + 7 * 3 - 4" if "+" in question else "12"
    rows = [chat(question.replace(old, new), "a") for new in (same, other)]
    assert leaks(rows, [{"question": question}]) == {1: 1}


@pytest.mark.parametrize(("column", "count"), [("prompt", 10), ("instruction", 1)])
def test_a_question_beside_a_fixed_prompt_is_found(column, count, leaks):
    prompt = "You are a helpful assistant who answers briefly."
    rows = [chat(f"{prompt} What is a cat?", "a"), chat(QUESTIONS[0], "a")]
    assert leaks(rows, [{column: prompt, "input": it} for it in QUESTIONS[:count]]) == {2: 1}
    with pytest.raises(trainio.DataError, match="same question"):
        leaks(rows, [{"prompt": prompt, "title": it} for it in QUESTIONS[:9]])


def test_chinese_may_lose_characters_too(leaks):
    question = "小明的妈妈在市场上买了一些苹果和香蕉回到家里以后分给了孩子们请问每人分到多少个"
    assert leaks([chat(question.replace("一些", ""), "a")], [{"question": question}]) == {1: 1}


def test_an_exhausted_iterator_is_no_test_set(pack):
    with pytest.raises(trainio.DataError, match="empty"):
        pack([chat("a", "b")], decontaminate=iter([]))


def test_rejects_replace_no_other_kind_of_file(job, dirty, tmp_path):
    mine = write_jsonl(tmp_path / "mine.jsonl", [{"text": "a"}])
    job.run(dirty[0], tmp_path / "shard", shard=(0, 1), dedup=True)
    name = job.output_name + ("_text_document" if job is TOKENIZE else "")
    with pytest.raises(trainio.ExistsError, match="not a list of rejects"):
        trainio.merge(tmp_path / "shard" / name, tmp_path / name, rejects=mine, overwrite=True)
    for overwrite in (False, True):
        filtered(job, dirty[0], tmp_path, {"overwrite": overwrite})
    with pytest.raises(trainio.ExistsError, match="not a list of rejects"):
        job.run(dirty[0], tmp_path, rejects=mine, overwrite=True)
    assert read_jsonl(mine) == [{"text": "a"}]


def test_a_test_set_without_a_known_column_asks_for_it(leaks):
    rows, tests = [chat(QUESTIONS[0], "a")], [{"title": QUESTIONS[0]}]
    with pytest.raises(trainio.DataError, match="question_key"):
        leaks(rows, tests)
    assert leaks(rows, tests, question_key="title") == {1: 1}


def test_pack_counts_duplicates_and_drops_them_on_request(pack, tmp_path):
    rows = chats("a", 50)
    other_layout = {"instruction": "Why?", "output": "Because."}
    rows += [chat("Why?", "Because."), chat("Why?", "Because!")]
    repeated = [*rows, rows[3] | {"id": 7}, rows[3], other_layout]
    report, samples = pack(repeated)
    assert (report.num_duplicates, len(samples)) == (3, 55)
    assert any("3 exact duplicates" in note for note in report.notes)
    assert pack(repeated, "a.parquet", dedup=True)[0].num_duplicates == 3
    assert pack(rows, "b.parquet")[0].num_duplicates == 0
    assert read_packs(tmp_path / "a.parquet") == read_packs(tmp_path / "b.parquet")


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    """A file with duplicates, leaks and bad rows, its clean rows, and the filter's options."""
    folder, draw = tmp_path_factory.mktemp("dirty"), random.Random(0)
    rows, clean = [], []
    for number in range(4000):
        if number % 97 == 50:
            rows.append({"text": f"{sentence(draw, 5, 9)} {QUESTIONS[number // 97].upper()}"})
        elif number % 5 == 4:
            rows.append(draw.choice(clean) if number % 1000 != 999 else {"other": 1})
        else:
            clean.append({"text": sentence(draw, 20, 60)})
            rows.append(clean[-1])
    tests = write_jsonl(folder / "test.jsonl", [{"question": it} for it in QUESTIONS])
    files = [write_jsonl(folder / f"{name}.jsonl", it) for name, it in [("a", rows), ("b", clean)]]
    return *files, {"dedup": True, "decontaminate": tests}


def data_of(job, folder):
    if job is PACK:
        return read_packs(folder / job.output_name)
    return [(folder / f"out_text_document.{it}").read_bytes() for it in ("bin", "idx")]


def filtered(job, source, folder, options, **more):
    return job.run(source, folder, rejects=folder / "rejects.jsonl", **options, **more)


def test_the_result_is_that_of_the_clean_rows_for_any_threads(job, dirty, tmp_path):
    source, clean, options = dirty
    report = filtered(job, source, tmp_path / "one", options, workers=1)
    filtered(job, source, tmp_path / "five", options, workers=5)
    job.run(clean, tmp_path / "clean")
    assert content(tmp_path / "one") == content(tmp_path / "five")
    assert data_of(job, tmp_path / "one") == data_of(job, tmp_path / "clean")
    counts = [report.num_duplicates, report.num_contaminated, report.num_skipped_rows]
    assert counts[1:] == [41, 4]
    rejects = read_jsonl(tmp_path / "one" / "rejects.jsonl")
    assert len(rejects) == sum(counts) == 4000 - len(read_jsonl(clean))
    assert filtered(job, source, tmp_path / "one", options).cached


@pytest.mark.parametrize("num_shards", [1, 4])
def test_merged_shards_have_the_same_bytes(job, dirty, num_shards, tmp_path):
    source, _, options = dirty
    filtered(job, source, tmp_path / "one", options)
    for index in range(num_shards):
        filtered(job, source, tmp_path / str(index), options, shard=(index, num_shards))
    name = job.output_name + ("_text_document" if job is TOKENIZE else "")
    shards, merged = [tmp_path / str(it) / name for it in range(num_shards)], tmp_path / "merged"
    trainio.merge(shards, merged / name, rejects=merged / "rejects.jsonl")
    assert content(merged) == content(tmp_path / "one")


def test_ray_has_the_same_bytes(job, dirty, on_ray, tmp_path):
    source, _, options = dirty
    for name, rows in {"file": source, "memory": read_jsonl(source)}.items():
        filtered(job, rows, tmp_path / name / "here", options)
        filtered(job, rows, tmp_path / name / "ray", options, backend=on_ray)
        assert content(tmp_path / name / "ray") == content(tmp_path / name / "here")


def test_a_killed_job_goes_on_to_the_same_bytes(job, dirty, tmp_path):
    source, _, options = dirty
    filtered(job, source, tmp_path / "one", options)
    folder = tmp_path / "killed"
    flags = ["--dedup", "--decontaminate", options["decontaminate"], "--save-every=0"]
    flags += ["--rejects", folder / "rejects.jsonl"]
    limit = max(map(len, content(tmp_path / "one").values())) * 3 // 4
    killed = run_until_file_size([*job.arguments(source, folder), *map(str, flags)], limit)
    assert killed.returncode == -signal.SIGXFSZ
    assert filtered(job, source, folder, options).num_resumed_rows > 0
    assert content(folder) == content(tmp_path / "one")


def test_another_test_set_is_another_job(job, dirty, tmp_path):
    tests = tmp_path / "test.jsonl"
    tests.write_text(json.dumps({"question": QUESTIONS[0]}))
    job.run(dirty[0], tmp_path, decontaminate=tests)
    tests.write_text(json.dumps({"question": QUESTIONS[1]}))
    with pytest.raises(trainio.ExistsError, match="decontaminate"):
        job.run(dirty[0], tmp_path, decontaminate=tests)


def test_tokenize_compares_rows_in_all_their_keys(tmp_path):
    rows = [{"a": a, "b": b} for a, b in [("x", "yz"), ("xy", "z"), ("x", "z"), ("x", "yz")]]
    options = {"tokenizer": EXAMPLE_TOKENIZER, "json_keys": ["a", "b"], "dedup": True}
    report = trainio.tokenize(rows, tmp_path / "out", **options)
    assert [len(trainio.TokenFile(it)) for it in report.prefixes] == [3, 3]
