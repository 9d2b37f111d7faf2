"""`--html` and `completions` as a user types them."""

import shutil
import subprocess

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report


def test_a_page_is_replaced_only_by_itself_or_with_overwrite(packs, tmp_path):
    page = tmp_path / "new folder" / "page.html"
    report = cli_report("inspect", packs, "--html", page)
    assert report.pop("html") == {
        "output": str(page),
        "num_bytes": page.stat().st_size,
        "cached": False,
        "faults": [],
        "warnings": [],
    }
    assert report == cli_report("inspect", packs)
    assert cli("inspect", packs, "--html", page).stdout.startswith(f"Up to date: {page} (")

    whole = page.read_bytes()
    for content, reason in [(whole[:-1], "is another report"), (b"", "is not a report")]:
        page.write_bytes(content)
        done = cli("inspect", packs, "--html", page)
        assert (done.returncode, page.read_bytes()) == (1, content)
        assert reason in done.stderr and "--overwrite" in done.stderr
        assert cli("inspect", packs, "--html", page, "--overwrite").stdout.startswith("Wrote")
        assert page.read_bytes() == whole
    assert list(page.parent.iterdir()) == [page]


def test_python_gives_the_reports_of_the_command(packs, tokenized):
    for path in (packs, tokenized("text", ["one", "two \x1b[31m"])):
        for verb, flags, options in [
            ("inspect", [], {}),
            ("show", ["--index", 1], {"index": 1}),
            ("verify", ["--tokenizer", EXAMPLE_TOKENIZER], {"tokenizer": EXAMPLE_TOKENIZER}),
        ]:
            report = getattr(trainio, verb)(path, **options)
            assert report == cli_report(verb, path, *flags)
            assert f"{report}\n" == cli(verb, path, *flags).stdout
    assert "\x1b" not in str(trainio.show(path, index=1))
    with pytest.raises(trainio.OutOfRangeError):
        trainio.show(packs, index=99)
    with pytest.raises(trainio.UsageError):
        trainio.show(packs, index=-1)
    packs.write_bytes(packs.read_bytes()[:1000])
    assert not trainio.verify(packs).ok


def test_python_logs_what_a_job_leaves_out(tmp_path, caplog):
    options = {"tokenizer": EXAMPLE_TOKENIZER, "on_bad_row": "skip"}
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "one"}\nno JSON\n{"text": "two"}\n')
    for report in (
        trainio.pack(rows, tmp_path / "a.npy", pack_size=64, **options),
        trainio.tokenize(rows, tmp_path / "b", **options),
    ):
        assert report.notes
    assert caplog.text.count("skipped") == 2


def test_what_cannot_be_inspected_says_what_can(tokenized, tmp_path):
    tokenized("folder/a", ["one"])
    for path in (tmp_path / "folder", tmp_path / "folder/*"):
        assert "give the prefix of one: `a_text_document`" in cli("inspect", path).stderr
    assert "trainio convert" in cli("inspect", "hf://org/name").stderr


def test_show_gives_ids_when_the_tokenizer_has_moved(tmp_path):
    copy = shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text("one\n")
    [prefix] = trainio.tokenize(tmp_path / "a.txt", tmp_path / "a", tokenizer=copy).prefixes
    shutil.rmtree(copy)
    report = trainio.show(prefix)
    assert report.text.split() == [str(id) for id in trainio.TokenFile(prefix)[0]]
    assert "`--tokenizer` shows the text" in report.note


def test_a_page_never_replaces_data(packs):
    named_as_page = shutil.copy(packs, packs.with_name("packs.html"))
    for path in (packs, named_as_page):
        with pytest.raises(trainio.ExistsError, match="may be data"):
            trainio.write_html(path, path, overwrite=True)
    assert packs.read_bytes()[:4] == named_as_page.read_bytes()[:4] == b"PAR1"


def test_a_failure_keeps_the_old_page(packs, tmp_path):
    page = tmp_path / "out" / "page.html"
    trainio.write_html(packs, page)
    before = page.read_bytes()
    packs.write_bytes(packs.read_bytes()[:1000])
    with pytest.raises(trainio.DataError, match=r"train\.parquet"):
        trainio.write_html(packs, page, overwrite=True)
    assert (page.read_bytes(), list(page.parent.iterdir())) == (before, [page])


def test_plan_and_inspect_write_the_same_page(packs, tmp_path):
    run, page = tmp_path / "run.toml", tmp_path / "run.html"
    run.write_text(f'kind = "packed"\npaths = "{packs.name}"\nmicro_batch_size = 2')
    assert not cli_report("plan", run, "--html", page)["html"]["cached"]
    assert cli_report("inspect", run, "--html", page)["html"]["cached"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect a.npy --overwrite", "--html <FILE>"),
        ("inspect a.npy --tokenizer t", "--html <FILE>"),
        ("inspect a.npy --html .", "it is not a regular file"),
        ("inspect run.toml --html a.html --tokenizer t", "has no samples to decode"),
        ("show run.toml", "trainio explain"),
        ("verify run.toml", "trainio plan"),
        ("completions csh", "possible values: bash"),
    ],
)
def test_wrong_usage(line, message, tmp_path):
    done = cli(*line.split(), cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in done.stderr


@pytest.mark.parametrize(
    ("job", "output"),
    [
        ("pack chats.jsonl --pack-size 256 -o out.npy", "out.npy"),
        ("pack chats.jsonl --pack-size 256 -o out.parquet", "out.parquet"),
        ("tokenize chats.jsonl --input-format text -o out", "out_text_document"),
    ],
)
def test_a_relative_tokenizer_is_found_from_another_folder(job, output, tmp_path):
    shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "here" / "tokenizer")
    shutil.copy(EXAMPLE_CHATS, tmp_path / "here")
    cli_report(*job.split(), "--tokenizer", "tokenizer", cwd=tmp_path / "here")
    assert "user" in cli("show", f"here/{output}", cwd=tmp_path).stdout
    report = cli_report("inspect", f"here/{output}", "--html", "page.html", cwd=tmp_path)
    assert report["html"]["warnings"] == []


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ins", "inspect"), ("inspect --ht", "--html"), ("pack --overflow tr", "truncate")],
)
def test_bash_completes(typed, offered):
    ask = """
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _trainio trainio "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
        echo "${COMPREPLY[@]}"
    """
    script = cli("completions", "bash").stdout + ask
    command = ["bash", "-s", "trainio", *typed.split()]
    done = subprocess.run(command, input=script, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{offered}\n", "")
