import pytest

import trainio
from support import cli, cli_report
from support.corpora import TOKENS, prose, write_corpus, write_tokenizer
from support.runs import gpt, numbered_corpus, rows, write_packs

GPT_RUN = """
kind = "gpt"
paths = [3, "web", 1, "books"]
seq_length = 8
split = "8,2,0"
seed = 5
num_samples = 1003
micro_batch_size = 2
global_batch_size = 12
rampup_batch_size = [4, 4, 40]
"""

BERT_RUN = """
kind = "bert"
paths = "prose"
tokenizer = "tokenizer"
split = "1,0,0"
seq_length = 64
micro_batch_size = 4
"""


def write_run(folder, text):
    (folder / "run.toml").write_text(text)
    return folder / "run.toml"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "runs [1]").mkdir()
    numbered_corpus(folder)
    numbered_corpus(folder, "books", 50, first_id=100_000)
    return folder


def test_the_plan_is_what_the_loader_then_serves(folder):
    run = write_run(folder, GPT_RUN)
    plan, loader = cli_report("plan", run), trainio.RunFile(run).loader()
    steps = [[row for batch in step for row in rows(batch)] for step in loader.steps()]
    served = [row for step in steps for row in step]
    paths = [3, folder / "web", 1, folder / "books"]
    assert served == rows(gpt(paths, 1003, split="8,2,0", seed=5).batch(range(len(served))))

    assert (plan["num_steps"], plan["num_samples"]) == (len(steps), len(served))
    assert plan["num_left_over"] == 1003 - len(served) > 0
    sizes = [at["global_batch_size"] for at in plan["schedule"] for _ in range(at["num_steps"])]
    assert sizes == [len(step) for step in steps]
    num_from_web = sum(row[0] < 100_000 for row in served)
    counts = [source["num_samples"] for source in plan["splits"][0]["sources"]]
    assert counts == [num_from_web, len(served) - num_from_web]
    assert [split["name"] for split in plan["splits"]] == ["train", "validation"]
    lines = [line.split() for line in cli("plan", run).stdout.splitlines()]
    assert " ".join(lines[0]) == "The run takes 87 steps and reads 992 samples"
    assert ["5", "to", "7", "20", "8", "4"] in lines
    assert ["web", "744", "75.00%", "5,952", "1.14"] in lines


def test_the_plan_counts_what_is_left_out(folder):
    documents = prose(60)
    write_corpus(folder / "prose", documents)
    write_tokenizer(folder / "tokenizer")
    run = write_run(folder, BERT_RUN + 'order = "megatron"')
    too_long = [at for at in documents if len(at) > 1 and max(map(len, at)) > 512]
    (source,) = cli_report("plan", run)["splits"][0]["sources"]
    (part,) = [part for part in source["left_out"] if "512" in part["cause"]]
    assert part["num_documents"] == len(too_long) > 0
    assert part["num_tokens"] == sum(len(sentence) for at in too_long for sentence in at)
    assert f"left out of prose: {part['num_tokens']:,} tokens" in cli("plan", run).stdout


def test_explain_gives_the_tokens_of_each_rank(folder):
    run = write_run(folder, GPT_RUN + "dp_size = 2")
    report = cli_report("explain", run, "--step", 6)
    assert (report["first_sample"], report["global_batch_size"]) == (28, 8)
    assert "name a `tokenizer`" in report["notes"][0]
    for rank in range(2):
        step = list(trainio.RunFile(run).loader(dp_rank=rank).steps())[6]
        samples = [sample for sample in report["samples"] if sample["dp_rank"] == rank]
        stored = [[id for part in sample["documents"] for id in part["ids"]] for sample in samples]
        assert [tuple(ids[:-1]) for ids in stored] == [row for at in step for row in rows(at)]
    with pytest.raises(trainio.UsageError, match=r"`dp_size` is 2 .* group has 1"):
        trainio.RunFile(run).loader()

    done = cli("explain", run, "--step", 10**19)
    assert (done.returncode, "the run has 87 steps" in done.stderr) == (1, True), done.stderr


def test_explain_shows_the_text_of_documents(folder):
    documents = prose(40)
    write_corpus(folder / "prose", documents)
    write_tokenizer(folder / "tokenizer")
    run = write_run(folder, BERT_RUN)
    text = cli("explain", run, "--step", 3).stdout
    for sample in cli_report("explain", run, "--step", 3)["samples"]:
        (part,) = sample["documents"]
        ids = [id for sentence in documents[part["document"]] for id in sentence]
        words = [TOKENS[id] for id in ids[part["tokens"]["start"] : part["tokens"]["end"]]]
        assert part["text"] == " ".join(words)
        assert f"document {part['document']}," in text and f"  | {part['text']}\n" in text


def test_explain_escapes_control_codes_in_the_text(folder):
    write_corpus(folder / "prose", prose(40))
    write_tokenizer(folder / "tokenizer", [token.replace("w", "\x1b[2J") for token in TOKENS])
    text = cli("explain", write_run(folder, BERT_RUN), "--step", 0).stdout
    assert "\\u{1b}[2J" in text and "\x1b" not in text


def test_a_packed_run(folder):
    write_packs(folder / "train.parquet", 22)
    write_packs(folder / "valid.parquet", 3)
    paths = 'paths = {train = "tr*.parquet", validation = "valid.parquet"}'
    run = write_run(folder, f'kind = "packed"\n{paths}\nseed = 3\nmicro_batch_size = 4')
    plan = cli_report("plan", run)
    assert (plan["num_steps"], plan["has_more_epochs"]) == (6, True)
    assert plan["splits"][0]["sources"][0]["num_stored_tokens"] == 22 * 5

    loader = trainio.RunFile(run).loader()
    steps = [rows(batch) for _ in range(2) for batch in loader]
    samples = cli_report("explain", run, "--step", 8)["samples"]
    assert [(sample["documents"][0]["ids"][0],) for sample in samples] == steps[8]
    assert loader.state_dict()["sampler"]["seed"] == 3
    assert len(trainio.RunFile(run).loader("validation")) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seed = 5", "sead = 5", "the key `sead` is unknown"),
        ("seed = 5", "seed = '5'", "`seed` is wrong: invalid type"),
        ("seed = 5", "seed = ", "line 6"),
        ('kind = "gpt"', "", "`kind` is missing"),
        ("size = 2", "size = 5", "not divisible by `micro_batch_size` 5"),
        ("size = 2", "size = 3", "size 4, due at sample 0"),
        ("1003", "0", "no training data"),
    ],
)
def test_a_wrong_file_is_a_usage_error(folder, old, new, message):
    done = cli("plan", write_run(folder, GPT_RUN.replace(old, new)))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_size_left_over_from_a_larger_job_is_refused(tmp_path, monkeypatch):
    for name in ("web", "books"):
        numbered_corpus(tmp_path, name)
    (tmp_path / "run.toml").write_text(GPT_RUN + "dp_size = 2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert trainio.RunFile(tmp_path / "run.toml").loader(dp_rank=1).dp_size == 2
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(trainio.UsageError, match="there are 3 processes"):
        trainio.RunFile(tmp_path / "run.toml").loader(dp_rank=1)
