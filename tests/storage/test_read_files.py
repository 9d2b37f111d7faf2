"""Many files read at once, from every kind of place."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import trainio
from support.s3 import FaultProxy
from support.web import WebServer
from trainio.storage import iter_files, read_files

ODD_NAMES = ["x", "x#1", "x?1", "p q", "p%20q", "a[1]", "a1", "*", "é+&=", "empty"]


def content_of(name):
    return b"" if name == "empty" else f"I am {name}".encode()


def write(path, content):
    path.write_bytes(content)
    return path


def test_rows_of_every_kind_keep_their_order(tmp_path, bucket, root, web):
    rows, expected = [], []
    for number in range(60):
        content = os.urandom(number * 37)
        rows += [
            None,
            write(tmp_path / f"{number}", content + b"l"),
            bucket.put(f"{number}", content + b"s"),
            web.add(f"/{number}?id={number}", content + b"w"),
            root / f"{number}",
            content,
        ]
        expected += [None, *(content + end for end in (b"l", b"s", b"w", b"s", b""))]
    assert read_files(rows, options=bucket.options) == expected
    assert read_files([]) == []


def test_more_rows_than_are_looked_ahead(tmp_path):
    files = [str(write(tmp_path / f"{number}", b"%d" % number)) for number in range(700)]
    assert read_files(files * 10) == [b"%d" % number for number in range(700)] * 10


def test_names_are_names(tmp_path, bucket):
    expected = [*map(content_of, ODD_NAMES)]
    local = [str(write(tmp_path / name, content_of(name))) for name in ODD_NAMES]
    remote = [bucket.put(name, content_of(name)) for name in ODD_NAMES]
    assert read_files(local + remote, options=bucket.options) == expected * 2
    assert read_files([str(write(tmp_path / os.fsdecode(b"\xff"), b"latin"))]) == [b"latin"]


def test_a_file_that_changed_is_read_again(tmp_path, bucket):
    for content in (b"old", b"new"):
        paths = [write(tmp_path / "a", content), bucket.put("a", content)]
        assert read_files(paths, options=bucket.options) == [content] * 2


def test_failures_are_raised_in_order_or_reported_by_row(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    good = write(tmp_path / "good", b"good")
    rows = [
        good,
        tmp_path / "absent",
        tmp_path,
        tmp_path / "pipe",
        1.5,
        "",
        "ftp://a/b",
        "\0",
        good,
    ]
    with pytest.raises(FileNotFoundError, match=r"row 1: cannot read `.*absent`"):
        read_files(rows)
    first, *failures, last = pickle.loads(pickle.dumps(read_files(rows, on_error="report")))
    assert first == last == b"good"
    assert [type(failure).__name__.removesuffix("Error") for failure in failures] == [
        *("NotFound", "Storage", "Storage", "Usage", "Usage", "Unsupported", "Storage")
    ]


@pytest.mark.parametrize(
    "wrong",
    [
        {"concurrency": 0},
        {"concurrency": -1},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"retries": -1},
        {"on_error": "skip"},
        {"options": {"acess_key_id": "a"}},
        {"options": [1]},
    ],
)
def test_wrong_arguments(wrong):
    with pytest.raises(trainio.UsageError):
        read_files([], **wrong)


def test_one_path_is_not_a_list_of_letters():
    with pytest.raises(trainio.UsageError, match="put it in a list"):
        read_files("abc")


@pytest.mark.parametrize("status", [204, 206, 304, 400, 401, 403, 404, 410, 429, 500, 503])
def test_an_error_page_is_never_content(web, status):
    url = web.add("/a", lambda request: request.answer(b"<h1>Sorry</h1>", status))
    [failure] = read_files([url], on_error="report", retries=1)
    assert isinstance(failure, OSError)
    assert f"answered {status}" in str(failure)
    assert isinstance(failure, FileNotFoundError) == (status in (404, 410))
    assert len(web.requests) == (2 if status in (429, 500, 503) else 1)


def test_redirects_chunks_and_cut_answers(web):
    def cut(request):
        request.answer(b"half", headers={"content-length": 8})
        request.close_connection = True

    def chunked(request):
        head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
        request.wfile.write(head + b"2\r\nin\r\n6\r\nchunks\r\n0\r\n\r\n")

    moved = web.add("/moved?sig=1", lambda it: it.answer(b"", 302, {"location": "/chunked"}))
    loop = web.add("/loop", lambda request: request.answer(b"", 302, {"location": "/loop"}))
    web.add("/chunked", chunked)
    found = read_files([moved, web.add("/cut", cut), loop], on_error="report", retries=1)
    assert found[0] == b"inchunks"
    assert "broke" in str(found[1])
    assert "redirects" in str(found[2])
    assert not any("referer" in headers for _, headers in web.requests)


def test_headers_and_passwords_stay_with_the_server_that_was_named(web):
    with WebServer() as other:
        elsewhere = other.add("/last", b"found")
        second = web.add("/second", lambda it: it.answer(b"", 302, {"location": elsewhere}))
        first = web.add("/first", lambda it: it.answer(b"", 307, {"location": second}))
        options = {"headers": {"X-Api-Key": "key"}}
        assert read_files([first.replace("://", "://user:word@")], options=options) == [b"found"]
    sent = [("x-api-key" in it, "authorization" in it) for _, it in web.requests + other.requests]
    assert sent == [(True, True), (True, True), (False, False)]


def test_one_bad_url_costs_only_its_own_row(web):
    """https://github.com/Eventual-Inc/Daft/issues/4518"""

    def drip(request):
        request.answer(b"", headers={"content-length": 1 << 20})
        while not web.closing.wait(0.02):
            request.wfile.write(b".")

    good = web.add("/good", b"good")
    silent = web.add("/silent", lambda _: web.closing.wait())
    busy = web.add("/busy", lambda request: request.answer(b"", 503))
    rows = [good, silent, good, web.add("/drip", drip), good, busy, good]
    found = read_files(rows, on_error="report", timeout=1.5, retries=1000)
    assert found[::2] == [b"good"] * 4
    assert all("longer than the timeout of 1.5s" in str(failure) for failure in found[1::2])


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 64), (3, 3)])
def test_concurrency_does_not_depend_on_cores(bucket, proxy, concurrency, expected):
    """https://github.com/ray-project/ray/issues/26383"""
    together, threads = threading.Barrier(expected, timeout=60), set()

    def meet(_):
        threads.add(threading.get_ident())
        together.wait()

    proxy.fault = meet
    script = f"""
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
from trainio.storage import read_files
found = read_files(sys.argv[1:] * {2 * expected}, concurrency={concurrency}, retries=0)
assert set(found) == {{b"a"}}
"""
    subprocess.run([sys.executable, "-c", script, bucket.put("a", b"a")], env=proxy.env, check=True)
    # The proxy has a thread for each connection, so connections were also used again.
    assert expected <= len(threads) < 2 * expected


def test_passing_faults_are_ridden_out(bucket, proxy):
    contents = [os.urandom(3000) for _ in range(30)]
    urls = [bucket.put(f"{number}", content) for number, content in enumerate(contents)]
    faults = itertools.chain(FaultProxy.FAULTS * 5, itertools.repeat(None))
    proxy.fault = lambda _: next(faults)
    options = bucket.options | {"endpoint": proxy.endpoint, "timeout": 1}
    assert read_files(urls, options=options) == contents
    assert len(proxy.faults) == 30


def test_the_stream_is_lazy_and_its_memory_bounded(tmp_path, web):
    script = """
import itertools, sys, time
from trainio.storage import iter_files
def peak():
    return next(int(it.split()[1]) for it in open("/proc/self/status") if "VmHWM" in it) << 10
paths = sys.argv[1:]
list(iter_files(paths, max_buffered_bytes=0))
before, files = peak(), iter_files(itertools.cycle(paths), max_buffered_bytes=20 << 20)
assert len(next(files)) == 8 << 20
time.sleep(0.5)
assert sum(map(len, itertools.islice(files, 50))) == 400 << 20
print((peak() - before) >> 20)
"""
    paths = [write(tmp_path / "a", bytes(8 << 20)), web.add("/a", bytes(8 << 20))]
    # Otherwise the allocator keeps what was freed, for a while.
    variables = os.environ | {"MIMALLOC_PURGE_DELAY": "0"}
    megabytes = subprocess.check_output([sys.executable, "-c", script, *paths], env=variables)
    # Each of 64 threads holding a file would take 512.
    assert int(megabytes) < 200


def test_a_signal_ends_the_wait(web):
    def stall(_):
        os.kill(os.getpid(), signal.SIGINT)
        web.closing.wait()

    url = web.add("/a", stall)
    for wait in (lambda: read_files([url]), trainio.storage.Path(url).read_bytes):
        with pytest.raises(KeyboardInterrupt):
            wait()
    with pytest.raises(KeyboardInterrupt):
        trainio.PackedDataset(url)
    assert len(web.requests) == 3
    assert read_files([web.add("/b", b"b")]) == [b"b"]


def test_a_forked_child_refuses_its_parents_stream_and_starts_its_own(web):
    url = web.add("/a", b"a")
    files = iter_files([url, Path(__file__)] * 2000, concurrency=1, max_buffered_bytes=0)
    assert next(files) == b"a"
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(trainio.UsageError, match="forked"):
                list(files)
            os._exit(read_files([url]) != [b"a"])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert [*itertools.islice(files, 2)] == [Path(__file__).read_bytes(), b"a"]
