"""Output to an object store: whole or absent, whatever the network and other writers do."""

import itertools
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trainio
from support import COMMAND, EXAMPLE_TOKENIZER, write_jsonl
from support.corpora import write_corpus
from support.s3 import FaultProxy
from trainio import storage

# Three parts.
LARGE = np.random.default_rng(0).bytes(17 << 20)
NAMES = ["web.bin", "web.idx", "web.trainio.json"]


def is_part(request):
    return "partNumber=" in request.path


def is_completion(request):
    return request.method == "POST" and "uploadId=" in request.path


def is_commit(request):
    return is_completion(request) or (request.method == "PUT" and not is_part(request))


def once(fault, is_wanted):
    numbers = itertools.count()
    return lambda request: fault if is_wanted(request) and next(numbers) == 0 else None


def content(bucket):
    assert bucket.uploads() == []
    return {key: bucket.get(key) for key in bucket.keys()}  # noqa: SIM118


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Two corpora whose tokens take two parts, each with the files that merging it gives."""
    folder, made = tmp_path_factory.mktemp("corpora"), []
    for name in (1, 2):
        prefix = write_corpus(folder / f"{name}", [[np.full(9 << 18, name)]] + [[[3]]] * name)
        trainio.merge([prefix], folder / f"merged{name}/web")
        made.append((prefix, {it: (folder / f"merged{name}" / it).read_bytes() for it in NAMES}))
    return made


@pytest.mark.parametrize("num_bytes", [0, 1, 8 << 20, (8 << 20) + 1, 16 << 20])
def test_sizes_around_a_part(bucket, root, num_bytes):
    (root / "a").write_bytes(LARGE[:num_bytes])
    assert content(bucket) == {"a": LARGE[:num_bytes]}
    assert (root / "a").read_bytes() == LARGE[:num_bytes]


def test_parts_travel_together_and_nothing_shows_before_the_end(bucket, proxy):
    together, seen = threading.Barrier(3, timeout=60), []

    def watch(request):
        if is_part(request):
            together.wait()
        elif is_completion(request):
            seen.append(bucket.keys())

    proxy.fault = watch
    (proxy.root(retries=0) / "a").write_bytes(LARGE)
    assert seen == [[".a.lock"]]
    assert content(bucket) == {"a": LARGE}


@pytest.mark.parametrize(
    "is_wanted",
    [is_part, is_completion, lambda request: ".lock" in request.path],
    ids=["part", "completion", "lease"],
)
def test_a_lost_answer_is_no_failure(bucket, proxy, is_wanted):
    proxy.fault = once("lose", is_wanted)
    (proxy.root() / "a").write_bytes(LARGE)
    assert (proxy.faults, content(bucket)) == (["lose"], {"a": LARGE})


@pytest.mark.parametrize("fault", ["503", "drop"])
@pytest.mark.parametrize("is_wanted", [is_part, is_completion])
def test_a_lasting_fault_leaves_the_old_object_and_no_parts(bucket, proxy, fault, is_wanted):
    bucket.put("a", b"old")
    proxy.fault = lambda request: fault if is_wanted(request) else None
    with pytest.raises(trainio.StorageError, match=f"`{bucket.url}/a`: .*(503|broke)"):
        (proxy.root(retries=1) / "a").write_bytes(LARGE)
    assert content(bucket) == {"a": b"old"}


def test_half_a_set_is_taken_back(bucket, proxy, corpora):
    proxy.fault = lambda it: "503" if it.method == "PUT" and it.path.endswith("/web.idx") else None
    with pytest.raises(trainio.StorageError, match=r"cannot publish `.*web\.idx`"):
        trainio.merge([corpora[0][0]], proxy.root(retries=1) / "web")
    assert content(bucket) == {}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", ["503", "lose"])
def test_a_failed_replacement_puts_the_old_set_back(bucket, root, proxy, corpora, name, fault):
    (first, old), (second, new) = corpora
    trainio.merge([first], root / "web")
    proxy.fault = once(
        fault, lambda it: is_commit(it) and it.path.split("?")[0].endswith(f"/{name}")
    )
    try:
        trainio.merge([second], proxy.root(retries=0) / "web", overwrite=True)
    except trainio.StorageError:
        assert content(bucket) == old
    else:
        assert (fault, content(bucket)) == ("lose", new)
    assert proxy.faults == [fault]


def test_a_reader_never_finds_an_index_with_other_tokens(bucket, root, proxy, corpora):
    (first, old), (second, new) = corpora
    trainio.merge([first], root / "web")
    states = []

    def look(request):
        if ".lock" not in request.path and not is_part(request):
            files = {key: bucket.get(key) for key in bucket.keys("web")}
            states.append("none" if "web.idx" not in files else [old, new].index(files))

    proxy.fault = look
    trainio.merge([second], proxy.root() / "web", overwrite=True)
    assert [state for state, _ in itertools.groupby(states)] == [0, "none", 1]
    assert content(bucket) == new


def test_a_job_gives_the_right_bytes_through_every_fault(bucket, proxy, tmp_path):
    rows = [{"text": f"document {number} " * 40} for number in range(3000)]
    bucket.put("in/a.jsonl", write_jsonl(tmp_path / "a.jsonl", rows).read_bytes())
    trainio.tokenize(tmp_path / "a.jsonl", tmp_path / "web", tokenizer=EXAMPLE_TOKENIZER)
    faults = itertools.cycle(FaultProxy.FAULTS)
    proxy.fault = lambda request: next(faults) if request.number % 5 == 1 else None
    root = proxy.root(timeout=0.5)
    trainio.tokenize(root / "in", root / "web", tokenizer=EXAMPLE_TOKENIZER)
    assert set(proxy.faults) == set(FaultProxy.FAULTS)
    for name in ("web_text_document.bin", "web_text_document.idx"):
        assert bucket.get(name) == (tmp_path / name).read_bytes()
    assert bucket.uploads() == []


def merging(prefix, bucket, variables, cache):
    """A job in a process of its own. With a cache of its own, it might be on another machine."""
    command = [*COMMAND, "merge", prefix, "-o", f"{bucket.url}/web", "--overwrite"]
    variables = variables | {"TRAINIO_CACHE": str(cache)}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def held_at_a_part(proxy):
    """Holds back the parts. The first event says that one has come, and the second lets them go."""
    has_come, may_go = threading.Event(), threading.Event()

    def hold(request):
        if is_part(request):
            has_come.set()
            may_go.wait(60)

    proxy.fault = hold
    return has_come, may_go


@pytest.mark.full("backend")
def test_writers_on_several_machines_take_turns(bucket, proxy, corpora, tmp_path):
    jobs = [merging(corpora[n % 2][0], bucket, proxy.env, tmp_path / f"{n}") for n in range(4)]
    assert [(job.communicate()[1], job.returncode) for job in jobs] == [(b"", 0)] * 4
    assert content(bucket) in [files for _, files in corpora]
    names = [it.path.split("?")[0].rpartition("/")[2] for it in proxy.requests if is_commit(it)]
    names = [name for name in names if name in ("web.bin", "web.idx")]
    assert names == ["web.bin", "web.idx"] * max(len(names) // 2, 1)


@pytest.mark.full("backend")
def test_a_live_writer_keeps_its_lease_beyond_the_term(bucket, root, proxy):
    has_come, may_go = held_at_a_part(proxy)
    with ThreadPoolExecutor() as pool:
        first = pool.submit((proxy.root(timeout=2) / "a").write_bytes, LARGE)
        assert has_come.wait(60)
        second = pool.submit((root / "a").write_bytes, b"second")
        threading.Timer(3, may_go.set).start()
        first.result(), second.result()
    assert content(bucket) == {"a": b"second"}


@pytest.mark.parametrize(("machine", "term"), [("same", "10000"), ("other", "1")])
def test_a_killed_writer_is_cleared_up_after(bucket, proxy, corpora, tmp_path, machine, term):
    has_come, may_go = held_at_a_part(proxy)
    variables = proxy.env | {"TRAINIO_STORAGE_TIMEOUT": term}
    with merging(corpora[0][0], bucket, variables, tmp_path / "same") as killed:
        assert has_come.wait(60)
        killed.kill()
    assert (bucket.keys("web"), bucket.uploads()) == ([], ["web.bin"])
    may_go.set()
    rerun = merging(corpora[1][0], bucket, proxy.env, tmp_path / machine)
    assert rerun.communicate(timeout=120)[1] == b""
    assert content(bucket) == corpora[1][1]


LOOKS = {
    "read": lambda root: (root / "web.idx").read_bytes(),
    "exists": lambda root: (root / "web.idx").exists(),
    "list": lambda root: [*root.iterdir()],
    "open": lambda root: trainio.TokenFile(root / "web"),
    "glob": lambda root: trainio.build_datasets(
        "gpt", root / "we*.idx", seq_length=2, split="100,0,0"
    ),
}


def test_a_kill_at_each_request_leaves_the_old_set_or_the_new(
    bucket, root, proxy, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / "cache"))
    first, second = (write_corpus(tmp_path / f"{n}", [[[n] * 9 * n]]) for n in (1, 2))
    sets, found = [], []
    for prefix in (second, first):
        trainio.merge([prefix], root / "web", overwrite=True)
        sets.insert(0, content(bucket))
    for point, look in enumerate(itertools.cycle(LOOKS.values())):
        writes = itertools.count()

        def kill(request, point=point, writes=writes):
            if request.method != "GET" and ".lock" not in request.path and next(writes) == point:
                job.kill()
                return "drop"

        proxy.fault = kill
        with merging(second, bucket, proxy.env, tmp_path / "cache") as job:
            job.communicate()
        if job.returncode == 0:
            break
        proxy.fault = lambda request: None
        look(proxy.root())
        found.append(sets.index({key: bucket.get(key) for key in bucket.keys("web")}))
        trainio.merge([first], proxy.root() / "web", overwrite=True)
        assert content(bucket) == sets[0], point
    assert [state for state, _ in itertools.groupby(found)] == [0, 1]


def test_the_old_set_returns_if_a_killed_jobs_uploads_have_expired(
    bucket, root, proxy, corpora, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path))
    (first, old), (second, _) = corpora
    trainio.merge([first], root / "web")

    def kill(request):
        if is_completion(request) and "/web.idx?" in request.path:
            job.kill()
            return "drop"

    proxy.fault = kill
    with merging(second, bucket, proxy.env, tmp_path) as job:
        job.communicate()
    proxy.fault = lambda request: None
    [*_, member] = json.loads(bucket.get(".web.idx.replacing"))["files"]
    bucket.abort(member["key"], member["upload"]["id"])
    assert (proxy.root() / "web.idx").exists()
    assert {key: bucket.get(key) for key in bucket.keys("web")} == old


def test_a_writer_that_was_given_up_for_dead_publishes_nothing(bucket, root, proxy):
    has_come, may_go = threading.Event(), threading.Event()

    def cut_off(request):
        """The first request wins the lease, and none gets through after it."""
        if request.number > 0:
            has_come.set()
            may_go.wait(60)

    proxy.fault = cut_off
    with ThreadPoolExecutor() as pool:
        late = pool.submit((proxy.root(timeout=1, retries=100) / "a").write_bytes, b"late")
        assert has_come.wait(60)
        (root / "a").write_bytes(b"successor")
        may_go.set()
        with pytest.raises(trainio.StorageError, match="another job has taken it over"):
            late.result()
    assert content(bucket) == {"a": b"successor"}


def test_ctrl_c_leaves_nothing(bucket, proxy, corpora, tmp_path):
    def interrupt(request):
        if "partNumber=1" in request.path:
            os.kill(process, signal.SIGINT)
        return "stall" if is_part(request) else None

    proxy.fault = interrupt
    with merging(corpora[0][0], bucket, proxy.env, tmp_path) as job:
        process = job.pid
    assert (job.returncode, content(bucket)) == (130, {})
    assert [*tmp_path.rglob("*.partial")] == []

    process = os.getpid()
    with pytest.raises(KeyboardInterrupt):
        trainio.merge([corpora[0][0]], proxy.root() / "web")
    assert content(bucket) == {}


def test_what_cannot_be_written(root, web):
    with pytest.raises(trainio.UsageError, match="only reads"):
        storage.Path(web.add("/a", b"a")).write_bytes(b"b")
    for folder in (root, storage.Path(os.fspath(root) + "/a/")):
        with pytest.raises(trainio.UsageError, match="not a regular file"):
            folder.write_bytes(b"b")
    assert web.requests == []


def test_folders(bucket, root):
    for key in ("a/b/c", "a/d", "a.txt", "ab", "marked/"):
        bucket.put(key, b"")
    assert [path.name for path in root.iterdir()] == ["a", "a.txt", "ab", "marked"]
    assert [*(root / "marked").iterdir()] == []
    assert [(root / name).is_dir() for name in ("a", "ab", "z", "marked")] == [1, 0, 0, 1]
    assert root / "a/b/../d" == (root / "a/b").parent / "d"
    with pytest.raises(FileNotFoundError):
        (root / "z").iterdir()
    for name in ("a", "z"):
        (root / name).remove()
    assert bucket.keys() == ["a.txt", "ab", "marked/"]
