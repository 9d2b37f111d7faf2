"""A stopped job goes on to the bytes and totals of one that never stopped."""

import gzip
import random
import signal
import subprocess
import sys
import time

import pytest

import trainio
from support import COMMAND, EXAMPLE_TOKENIZER, cli, cli_report
from support.faults import DYING_COMMAND, run_until_file_size
from support.pretraining import folder_content, jsonl, manual, pair

TEXTS = ["", *manual()[:400]]
CONTENT = b"{}\n" + jsonl(TEXTS)


class Job:
    """One input, written both to a folder that is interrupted and to a fresh one."""

    def __init__(self, folder):
        self.sources, self.out, self.fresh = (folder / name for name in ("in", "out", "fresh"))
        self.sources.mkdir()
        self.flags = ["--append-eod", "--on-bad-row", "skip"]

    def write(self, name, content):
        (self.sources / name).write_bytes(gzip.compress(content) if ".gz" in name else content)

    def arguments(self, folder):
        usual = [self.sources, "--tokenizer", EXAMPLE_TOKENIZER, "-o", folder / "corpus"]
        return list(map(str, ["tokenize", *usual, *self.flags]))

    def saving(self):
        return [*self.arguments(self.out), "--save-every", "0"]

    def run_up_to(self, num_bytes, command):
        return run_until_file_size(self.saving(), num_bytes, command)

    def kill_at(self, num_bytes):
        assert self.run_up_to(num_bytes, DYING_COMMAND).returncode == -signal.SIGXFSZ
        assert self.visible() == []

    def visible(self):
        return [name for name in folder_content(self.out) if not name.startswith(".")]

    def finish(self):
        """Checks the rerun against a fresh run, and returns its report."""
        report = cli_report(*self.arguments(self.out))
        fresh = cli_report(*self.arguments(self.fresh))
        assert folder_content(self.out) == folder_content(self.fresh)
        totals = {name for name in fresh if name.startswith("num_")} - {"num_resumed_rows"}
        assert [report[name] for name in totals] == [fresh[name] for name in totals]
        return report


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(
    "flags", [[], ["--split-sentences"], ["--shard", "1/2"], ["--json-keys", "text", "Text"]]
)
def test_a_job_killed_twice_goes_on(job, flags):
    job.write("a.jsonl", CONTENT)
    job.flags += flags
    job.kill_at(12_000)
    job.kill_at(24_000)
    report = job.finish()
    assert 0 < report["num_resumed_rows"] < len(TEXTS)


def test_a_job_goes_on_inside_an_archive(job):
    job.write("a.jsonl.gz", CONTENT * 8)
    job.kill_at(int(0.8 * len(CONTENT) * 8 / 2))
    assert 0 < job.finish()["num_resumed_rows"] < 8 * len(TEXTS)


def test_a_job_goes_on_inside_an_archive_that_is_hashed_while_it_is_read(job):
    content = CONTENT * (6_000_000 // len(CONTENT))
    for name in ("a", "b"):
        stored = gzip.compress(jsonl([name]) + content, compresslevel=0)
        (job.sources / f"{name}.jsonl.gz").write_bytes(stored)
    job.flags += ["--workers", "2"]
    job.kill_at(len(content) // 2)
    # One worker hashes each part before its rows, so the two ways must give the same hash.
    job.flags[-1] = "1"
    assert job.finish()["num_resumed_rows"] > 0
    job.flags[-1] = "2"
    cli_report(*job.arguments(job.fresh), "--overwrite")
    assert folder_content(job.out) == folder_content(job.fresh)


def test_a_full_disk_keeps_the_progress(job):
    job.write("a.jsonl", CONTENT)
    done = job.run_up_to(24_000, COMMAND)
    assert (done.returncode, job.visible()) == (1, [])
    assert "cannot write" in done.stderr and "a rerun goes on" in done.stderr
    assert job.finish()["num_resumed_rows"] > 0


def change_a_finished_row(job):
    job.write("a.jsonl", CONTENT.replace(b"statement", b"STATEMENT", 1))


def change_an_option(job):
    job.flags.remove("--append-eod")


def change_the_saved_tokens(job):
    (partial,) = job.out.glob(".*.corpus_text_document.bin.partial")
    with partial.open("r+b") as file:
        file.write(b"\xff\xff")


def cut_the_journal(job):
    (job.out / ".corpus_text_document.progress").write_text('{"format": ')


@pytest.mark.parametrize(
    "change", [change_a_finished_row, change_an_option, change_the_saved_tokens, cut_the_journal]
)
def test_a_change_starts_the_job_over(job, change):
    job.write("a.jsonl", CONTENT)
    job.kill_at(24_000)
    change(job)
    report = job.finish()
    assert (report["num_resumed_rows"], "started over" in report["notes"][-1]) == (0, True)


def test_replacing_a_cut_archive_keeps_the_work_on_those_before_it(job):
    job.write("a.jsonl.gz", CONTENT)
    (job.sources / "b.jsonl.gz").write_bytes(gzip.compress(jsonl(TEXTS) * 8)[:-100])
    done = cli(*job.saving())
    assert (done.returncode, "cut off" in done.stderr, job.visible()) == (1, True, [])

    job.write("b.jsonl.gz", jsonl(reversed(TEXTS)))
    assert job.finish()["num_resumed_rows"] == 1 + len(TEXTS)


def test_a_lone_cut_archive_leaves_nothing(job):
    (job.sources / "a.jsonl.gz").write_bytes(gzip.compress(CONTENT * 8)[:-100])
    assert (cli(*job.saving()).returncode, folder_content(job.out)) == (1, {})


def test_a_job_that_stopped_at_a_bad_row_goes_on_when_told_to_skip(job):
    job.write("a.jsonl", jsonl(TEXTS) + b"{}\n" + jsonl(TEXTS[:20]))
    job.flags = []
    assert cli(*job.saving()).returncode == 1
    job.flags = ["--on-bad-row", "skip"]
    assert job.finish()["num_resumed_rows"] > len(TEXTS) / 2


def test_rows_skipped_before_a_kill_stop_a_strict_rerun(job):
    job.write("a.jsonl", CONTENT)
    job.kill_at(24_000)
    job.flags = ["--append-eod"]
    assert "a.jsonl:1: there is no key" in cli(*job.arguments(job.out)).stderr


@pytest.mark.parametrize("num_kills", [5, pytest.param(150, marks=pytest.mark.full("tokenize"))])
def test_kills_at_any_time_leave_a_whole_output_or_none(job, num_kills):
    job.write("a.jsonl", jsonl(TEXTS[:60]))
    job.write("b.jsonl.gz", CONTENT)
    job.flags.append("--overwrite")
    started = time.monotonic()
    cli_report(*job.saving())
    seconds = time.monotonic() - started
    prefix = job.out / "corpus_text_document"
    whole = pair(prefix)

    draw = random.Random(0)
    for _ in range(num_kills):
        with subprocess.Popen([*COMMAND, *job.saving()], stdout=subprocess.DEVNULL) as process:
            time.sleep(draw.uniform(0.3, 1.0) * seconds)
            process.send_signal(draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
        if prefix.with_suffix(".idx").exists():
            assert pair(prefix) == whole
            assert trainio.TokenFile(prefix).record is not None
    job.finish()


def test_a_finished_job_is_a_quick_success_and_any_other_needs_overwrite(tmp_path):
    source, out = tmp_path / "a.jsonl", tmp_path / "out"
    source.write_bytes(jsonl(TEXTS))

    def run(source=source, **options):
        return trainio.tokenize(source, out / "corpus", tokenizer=EXAMPLE_TOKENIZER, **options)

    first, before = run(), folder_content(out)
    moved = source.rename(tmp_path / "moved.jsonl")
    first = first | {"files": [str(moved)]}
    assert run(moved, workers=3) == first | {"cached": True}

    source.write_bytes(jsonl(TEXTS).replace(b"statement", b"STATEMENT", 1))
    with pytest.raises(trainio.ExistsError, match="made from other input"):
        run()
    with pytest.raises(trainio.ExistsError, match="`eod_id` changed from null to 2"):
        run(moved, append_eod=True)
    assert folder_content(out) == before

    with (out / "corpus_text_document.bin").open("r+b") as file:
        file.seek(5000)
        file.write(b"\xff\xff")
    with pytest.raises(trainio.ExistsError, match="not intact"):
        run(moved)
    assert (run(moved, overwrite=True), folder_content(out)) == (first, before)


def test_processes_that_race_for_one_output_tokenize_once(job):
    job.write("a.jsonl", CONTENT)
    command = [*COMMAND, *job.arguments(job.out)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    first_words = sorted(process.communicate()[0].split()[0] for process in processes)
    assert first_words == ["Already", "Already", "Already", "Tokenized"]
    assert job.finish()["cached"]


def test_ctrl_c_stops_the_python_call(job):
    job.write("a.jsonl.gz", jsonl(TEXTS) * 20)
    call = "trainio.tokenize([sys.argv[1]] * 100, sys.argv[2], tokenizer=sys.argv[3])"
    paths = [job.sources, job.out / "corpus", EXAMPLE_TOKENIZER]
    command = [sys.executable, "-c", f"import sys, trainio; {call}", *paths]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not (job.out / ".corpus_text_document.bin.partial").exists():
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
    assert job.visible() == []
