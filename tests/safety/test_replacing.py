"""What replacing a file keeps, and how writers share a folder."""

import contextlib
import json
import os
import resource
import shutil
import signal
import stat
import struct
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

import trainio
from support import COMMAND, EXAMPLE_TOKENIZER, cli, cli_report, write_jsonl
from support.faults import LOCAL_FLOCK, contents, each_failure, each_kill, hidden_names, traced

TOKENIZER = f"--tokenizer={EXAMPLE_TOKENIZER}"
PACK = f"pack {TOKENIZER} --pack-size=64 --workers=1"
TOKENIZE = f"tokenize {TOKENIZER} --workers=1"
# Each job, with the name that a reader gives.
JOBS = {
    "npy": (f"{PACK} -o out/t.npy", "out/t.npy"),
    "parquet": (f"{PACK} -o out/t.parquet", "out/t.parquet"),
    "tokens": (f"{TOKENIZE} -o out/t", "out/t_text_document"),
}
COLLEAGUE = 1234
# Root without the rights that set it apart from other users.
AS_A_USER = [
    "setpriv",
    "--bounding-set=-dac_override,-dac_read_search,-fowner,-chown",
    "--inh-caps=-all",
]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can play two users")
each_job = pytest.mark.parametrize(("job", "result"), JOBS.values(), ids=JOBS)


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch) -> Iterator[Path]:
    monkeypatch.chdir(tmp_path)
    for name, count in [("old", 20), ("new", 30), ("other", 40)]:
        write_jsonl(Path(f"{name}.jsonl"), [{"text": f"The {name} row {n}."} for n in range(count)])
    (tmp_path / "out").mkdir()
    umask = os.umask(0o022)
    yield tmp_path / "out"
    os.umask(umask)


def command(line: str) -> list[str]:
    return [*COMMAND, *line.split()]


def run(line: str) -> None:
    cli_report(*line.split())


def finish(arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(arguments, capture_output=True, text=True, timeout=100)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def result_of(job: str, source: str) -> dict[str, bytes]:
    """What the job writes when nothing disturbs it."""
    run(f"{job.replace('out/', f'{source}/')} {source}.jsonl")
    return contents(Path(source))


class Paused:
    """A job that stops after a system call, until it is told to go on."""

    def __init__(self, line: str, call: str, number: int = 1, *injections: str, before=()) -> None:
        log, stop = Path("calls.log"), f"{call}:signal=STOP:when={number}"
        log.write_text("")
        arguments = traced([*before, *command(line)], stop, *injections, log=log)
        self.process = subprocess.Popen(arguments, stdout=-1, stderr=-1, text=True)
        wait_until(lambda: "stopped by SIGSTOP" in log.read_text())
        self.pid = next(int(it.split()[0]) for it in log.open() if "stopped by SIGSTOP" in it)

    def end(self, signal_number: int = signal.SIGCONT) -> tuple[int, str]:
        os.kill(self.pid, signal_number)
        errors = self.process.communicate(timeout=100)[1]
        return self.process.returncode, errors

    def __enter__(self) -> "Paused":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                self.end(signal.SIGKILL)


def kill_half_way(line: str, out: Path) -> None:
    """Leaves the new `.bin` in place, and no `.idx`."""
    with Paused(line, "renameat2") as job:
        job.end(signal.SIGKILL)
    assert list(contents(out)) == ["t_text_document.bin"]


def mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


@each_job
@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o440], ids=oct)
def test_the_mode_is_kept_and_is_never_wider(out, job, result, wanted):
    run(f"{job} old.jsonl")
    names = list(contents(out))
    for name in names:
        (out / name).chmod(wanted)
    with Paused(f"{job} new.jsonl --overwrite", "fsync") as writer:
        data = [it for it in out.glob(".*") if not it.read_bytes().startswith(b"trainio.lock")]
        assert data and {mode(file) & 0o077 for file in data} == {wanted & 0o077}
        assert writer.end()[0] == 0
    assert {name: mode(out / name) for name in names} == dict.fromkeys(names, wanted)


def test_an_access_list_is_kept(out):
    file, name = out / "t.parquet", "system.posix_acl_access"
    run(f"{PACK} old.jsonl -o {file}")
    # The owner writes and a colleague reads, but the file's group does neither.
    entries = [(1, 6, -1), (2, 4, COLLEAGUE), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    rights = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *it) for it in entries)
    try:
        os.setxattr(file, name, rights)
    except OSError:
        pytest.skip("this file system has no access lists")
    run(f"{PACK} new.jsonl -o {file} --overwrite")
    assert os.getxattr(file, name) == rights


@needs_root
def test_a_group_that_cannot_be_kept_hands_no_right_to_another(out):
    file = out / "t.parquet"
    run(f"{PACK} old.jsonl -o {file}")
    os.chown(file, COLLEAGUE, COLLEAGUE)
    file.chmod(0o640)
    run(f"{PACK} new.jsonl -o {file} --overwrite")
    assert (file.stat().st_uid, file.stat().st_gid, mode(file)) == (COLLEAGUE, COLLEAGUE, 0o640)
    assert finish([*AS_A_USER, *command(f"{PACK} old.jsonl -o {file} --overwrite")]).returncode == 0
    assert (file.stat().st_gid, mode(file)) == (0, 0o600)


@each_job
@pytest.mark.parametrize("is_dangling", [False, True], ids=["link", "dangling link"])
def test_links_are_followed(out, job, result, is_dangling):
    big = Path("big")
    run(f"{job.replace('out/', 'big/')} old.jsonl")
    linked = [name for name in contents(big) if "json" not in name]
    for name in linked:
        (out / name).symlink_to(f"../big/{name}")
    if is_dangling:
        shutil.rmtree(big)
        big.mkdir()
    run(f"{job} new.jsonl" + " --overwrite" * (not is_dangling))
    new = result_of(job, "new")
    for name in linked:
        assert (out / name).is_symlink() and (big / name).read_bytes() == new[name]
    run(f"verify {result}")
    run(f"verify {result.replace('out/', 'big/')}")
    assert hidden_names(out) == hidden_names(big) == []


def test_half_of_another_token_file_is_not_replaced_through_a_link(out):
    run(f"{TOKENIZE} old.jsonl -o big/t")
    before = contents(Path("big"))
    (out / "t_text_document.bin").symlink_to("../big/t_text_document.bin")
    done = cli(*f"{TOKENIZE} new.jsonl -o out/t --overwrite".split())
    assert done.returncode and "would no longer match" in done.stderr
    assert contents(Path("big")) == before


def test_two_outputs_that_lead_to_one_file_are_refused(out):
    (out / "valid.parquet").symlink_to("t.parquet")
    line = (
        f"{PACK} new.jsonl -o out/t.parquet --valid-fraction=0.3 --valid-output=out/valid.parquet"
    )
    assert "named for two outputs" in finish(command(line)).stderr


def test_a_storage_path_keeps_the_mode_and_the_link(out):
    (out / "file").write_text("old")
    (out / "file").chmod(0o600)
    (out / "link").symlink_to("file")
    trainio.storage.Path(out / "link").write_bytes(b"new")
    assert (out / "link").is_symlink() and mode(out / "file") == 0o600
    assert contents(out, hidden=True) == {"file": b"new", "link": b"new"}


@needs_root
@pytest.mark.parametrize("folder_mode", [0o2775, 0o1777], ids=["group folder", "sticky folder"])
@pytest.mark.parametrize("file_mode", [0o644, 0o600], ids=oct)
def test_what_a_colleagues_killed_job_left_does_not_block(out, folder_mode, file_mode):
    job = f"{TOKENIZE} -o out/t new.jsonl --save-every=0"
    with Paused(job, "renameat2") as killed:
        killed.end(signal.SIGKILL)
    assert (out / ".t_text_document.progress").exists()
    for file in out.iterdir():
        file.chmod(file_mode)
        os.chown(file, COLLEAGUE, 0)
        os.utime(file, (0, 0))
    os.chown(out, COLLEAGUE, 0)
    out.chmod(folder_mode)
    done = finish([*AS_A_USER, *command(job)])
    assert done.returncode == 0, done.stderr
    assert contents(out) == result_of(f"{TOKENIZE} -o out/t", "new")


@each_job
@pytest.mark.parametrize("overwrite", [False, True], ids=["keep", "overwrite"])
def test_two_jobs_take_turns_where_flock_is_local(out, job, result, overwrite):
    second = traced(command(f"{job} other.jsonl" + " --overwrite" * overwrite), LOCAL_FLOCK)
    with (
        Paused(f"{job} new.jsonl", "fsync", 1, LOCAL_FLOCK) as first,
        subprocess.Popen(second, stdout=-1, stderr=-1, text=True) as process,
    ):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        assert first.end()[0] == 0
        errors = process.communicate()[1]
    assert (process.returncode == 0) == overwrite, errors
    assert contents(out, hidden=True) == result_of(job, "other" if overwrite else "new")


@each_job
def test_a_job_that_was_given_up_harms_nothing(out, job, result):
    with Paused(f"{job} new.jsonl --overwrite", "fsync", 1, LOCAL_FLOCK) as first:
        for file in out.iterdir():
            os.utime(file, (0, 0))
        assert finish(traced(command(f"{job} other.jsonl"), LOCAL_FLOCK)).returncode == 0
        status, errors = first.end()
    assert status and "taken it over" in errors
    assert contents(out, hidden=True) == result_of(job, "other")


@each_job
@pytest.mark.parametrize("overwrite", [False, True], ids=["keep", "overwrite"])
def test_a_file_that_appears_meanwhile_is_replaced_only_on_request(out, job, result, overwrite):
    file = Path(result + ".idx" * job.startswith("tokenize"))
    with Paused(f"{job} new.jsonl" + " --overwrite" * overwrite, "fsync") as writer:
        file.write_text("theirs")
        status, errors = writer.end()
    if overwrite:
        assert status == 0 and contents(out) == result_of(job, "new")
    else:
        assert status and "while this one ran" in errors
        assert contents(out, hidden=True) == {file.name: b"theirs"}


def test_a_lone_bin_beside_saved_progress_is_not_ours(out):
    job = f"{TOKENIZE} -o out/t new.jsonl --save-every=0"
    with Paused(job, "renameat2") as killed:
        killed.end(signal.SIGKILL)
    (out / "t_text_document.bin").write_text("theirs")
    assert "has no index" in cli(*job.split()).stderr
    assert contents(out) == {"t_text_document.bin": b"theirs"}


def test_leftovers_do_not_pile_up(out):
    for number in range(4):
        line = f"{PACK} new.jsonl -o out/t.npy --valid-fraction=0.3 --valid-output=out/{number}.npy"
        with Paused(line, "fsync") as killed:
            killed.end(signal.SIGKILL)
        # Five outputs have two names each. So has the spill, which another thread is deleting.
        assert 10 <= len(hidden_names(out)) <= 12
    run(f"{PACK} new.jsonl -o out/t.npy")
    assert hidden_names(out) == []


def test_a_reader_waits_for_a_live_writer(out):
    job, result = JOBS["tokens"]
    run(f"{job} old.jsonl")
    reader = traced(command(f"inspect {result} --json"), LOCAL_FLOCK)
    with (
        Paused(f"{job} new.jsonl --overwrite", "renameat2", 1, LOCAL_FLOCK) as writer,
        subprocess.Popen(reader, stdout=-1, text=True) as process,
    ):
        # Other files of the folder can be written and read meanwhile.
        run(f"{TOKENIZE} -o out/u other.jsonl")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        assert writer.end()[0] == 0
        assert json.loads(process.communicate()[0])["num_documents"] == 30


@needs_root
@pytest.mark.full("tokenize")
def test_a_reader_that_cannot_write_gets_a_whole_result_or_an_error(out):
    job, result = JOBS["tokens"]
    run(f"{job} old.jsonl")
    outcomes = set()
    for point in each_kill(command(f"{job} new.jsonl --overwrite"), out):
        for path in [out, *out.rglob("*")]:
            os.chown(path, COLLEAGUE, COLLEAGUE)
        before = contents(out, hidden=True)
        done = finish([*AS_A_USER, *command(f"inspect {result} --json")])
        assert done.returncode == 0 or "who can write there" in done.stderr, point
        outcomes.add(None if done.returncode else json.loads(done.stdout)["num_documents"])
        assert contents(out, hidden=True) == before
    assert outcomes == {20, None, 30}


def test_a_file_that_changed_after_the_kill_is_left_alone(out):
    job, result = JOBS["tokens"]
    run(f"{job} old.jsonl")
    old = contents(out)
    kill_half_way(f"{job} new.jsonl --overwrite", out)
    Path(f"{result}.bin").write_text("theirs")
    done = cli("verify", result)
    assert done.returncode and "t_text_document.bin` has changed since" in done.stderr
    assert contents(out) == {"t_text_document.bin": b"theirs"}
    Path(f"{result}.bin").rename("theirs")
    run(f"verify {result}")
    assert contents(out, hidden=True) == old


def test_a_folder_that_was_moved_after_the_kill_recovers(out):
    job, _ = JOBS["tokens"]
    run(f"{job} old.jsonl")
    old = contents(out)
    kill_half_way(f"{job} new.jsonl --overwrite", out)
    shutil.copytree(out, "copy")
    assert trainio.TokenFile("copy/t_text_document").num_documents == 20
    assert contents(Path("copy"), hidden=True) == old


def test_a_journal_reaches_no_file_outside_its_folder(out):
    job, result = JOBS["tokens"]
    kill_half_way(f"{job} new.jsonl", out)
    Path(f"{result}.bin").rename("precious")
    (journal,) = out.glob(".trainio-replacing/*")
    journal.write_text(journal.read_text().replace("t_text_document.bin", "../precious"))
    assert "outside its folder" in cli("verify", result).stderr
    assert Path("precious").exists()


@needs_root
@pytest.mark.full("tokenize")
def test_a_job_on_another_node_is_waited_for_until_its_lease_lapses(out):
    another_node = ["unshare", "--pid", "--fork", "--mount-proc"]
    if finish([*another_node, "true"]).returncode:
        pytest.skip("there is no other namespace to stand for another node")
    job, result = JOBS["tokens"]
    run(f"{job} old.jsonl")
    old = contents(out)
    with Paused(
        f"{job} new.jsonl --overwrite", "renameat2", 1, LOCAL_FLOCK, before=another_node
    ) as it:
        started = time.monotonic()
        run(f"verify {result}")
        assert time.monotonic() - started > 20 and contents(out) == old
        status, errors = it.end()
    assert status and "taken it over" in errors
    assert contents(out, hidden=True) == old


@pytest.mark.full("pack")
def test_a_long_job_keeps_its_turn_where_flock_is_local(out):
    job, _ = JOBS["parquet"]
    slow = traced(command(f"{job} new.jsonl"), LOCAL_FLOCK, "fsync:delay_enter=25s:when=1")
    with subprocess.Popen(slow, stdout=-1) as first:
        wait_until(lambda: hidden_names(out))
        second = finish(traced(command(f"{job} other.jsonl"), LOCAL_FLOCK))
    assert first.returncode == 0 and "was made from other input" in second.stderr


@pytest.mark.parametrize("error", ["ESTALE", "EACCES"])
@pytest.mark.parametrize("name", ["npy", "tokens"])
def test_a_failed_stat_never_lets_a_job_replace_its_output(out, name, error):
    job, _ = JOBS[name]
    run(f"{job} old.jsonl")
    old, line = contents(out), f"{job.replace('out/', f'{out}/')} new.jsonl"
    for call in ("statx", "newfstatat"):
        for when in ("1+", "2+", "3+", "5+", "8+"):
            paths = [f"--trace-path={out / name}" for name in old]
            done = finish(traced([*paths, *command(line)], f"{call}:error={error}:when={when}"))
            assert done.returncode and contents(out) == old, (call, when)


@pytest.mark.full("tokenize")
@pytest.mark.parametrize("pattern", ["shards", "shards/*/*.jsonl", "*/**/a.jsonl"])
def test_a_failed_stat_never_drops_an_input(out, pattern):
    paths = []
    for name in ("old", "new"):
        Path("shards", name).mkdir(parents=True)
        paths += [Path("shards", name), shutil.copy(f"{name}.jsonl", f"shards/{name}/a.jsonl")]
    line = command(f"{TOKENIZE} {pattern} -o out/t --json")
    for point, done in each_failure(line, out, ["statx"], "ESTALE", paths[:2]):
        assert done.returncode or json.loads(done.stdout)["outputs"][0]["num_documents"] == 50, (
            point
        )
        assert not done.returncode or "Stale file handle" in done.stderr, point


@pytest.mark.full("tokenize")
def test_thousands_of_inputs_take_few_descriptors(out):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    Path("rows").mkdir()
    Path("shards").mkdir()
    run(f"{TOKENIZE} old.jsonl -o one")
    tokens = Path("one_text_document.bin").read_bytes()
    for number in range(1500):
        write_jsonl(Path(f"rows/{number}.jsonl"), [{"text": f"Row {number}."}])
        shutil.copy("one_text_document.idx", f"shards/{number}.idx")
        Path(f"shards/{number}.bin").write_bytes(struct.pack("<H", number) + tokens[2:])
    for line in (f"{PACK} rows -o out/t.npy", f"{TOKENIZE} rows -o out/t"):
        cli_report(*line.split(), preexec_fn=limit)
    assert cli_report("merge", "shards", "-o", "out/all", preexec_fn=limit)["num_inputs"] == 1500
