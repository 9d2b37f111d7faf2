"""`read_binary_files`: the contract of both backends."""

import itertools
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import trainio
from trainio.backend import BackendCapabilities, LocalBackend, RayBackend


@pytest.fixture
def files(tmp_path):
    """Fifty paths. File `k` holds the text of `k`."""
    for number in range(50):
        (tmp_path / f"{number}.bin").write_text(str(number))
    return [str(tmp_path / f"{number}.bin") for number in range(50)]


@pytest.fixture
def site():
    """An HTTP server with good, refused and endless pages."""
    ended = threading.Event()

    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/stalls":
                return ended.wait()
            self.send_response(int(self.path[1:]))
            self.send_header("Content-Length", "4")
            self.end_headers()
            self.wfile.write(b"page")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        ended.set()
        server.shutdown()


def test_order_index_and_name_are_kept(backend, files):
    column = pd.Series(files, index=[f"row {n % 7}" for n in range(50)], name="image")
    expected = pd.Series(range(50), index=column.index, name="image", dtype=object)
    pd.testing.assert_series_equal(backend.read_binary_files(column, int, 16 << 20), expected)


def test_an_empty_column_gives_an_empty_one(backend):
    read = backend.read_binary_files(pd.Series([], name="image", dtype=object), int)
    assert read.empty and read.name == "image"
    assert backend.read_binary_files([]) == []
    assert len(backend.read_binary_files(pa.array([], "string"))) == 0


@pytest.mark.parametrize("kind", [list, pd.Series])
def test_nulls_paths_and_bytes_mix_in_any_order(backend, files, tmp_path, kind):
    column = kind([None, files[1], np.nan, tmp_path / "2.bin", b"3", pd.NA])
    assert list(backend.read_binary_files(column)) == [None, b"1", None, b"2", b"3", None]
    assert list(backend.read_binary_files(column, int)) == [None, 1, None, 2, 3, None]


def test_arrays_that_map_fn_returns_stay_whole(backend, files):
    read = backend.read_binary_files(pd.Series(files[:2]), lambda it: np.full((2, 2), int(it)))
    assert read.shape == (2,) and read[1].tolist() == [[1, 1], [1, 1]]


def test_arrow_columns_give_arrow_columns(backend, files):
    column = pa.chunked_array([[None, files[1]], [files[2] + "x"]])
    first, second, third = backend.read_binary_files(column, on_error="report").to_pylist()
    assert (first, second) == ({"value": None, "error": None}, {"value": b"1", "error": None})
    assert third["value"] is None and "2.binx" in third["error"]
    assert backend.read_binary_files(column[:2], int) == pa.array([None, 1])


@pytest.mark.parametrize("order", [[None, 0, 0, 0], ["", 0, 0, 0], [0, 0, "", None]])
def test_arrays_keep_their_type_beside_nulls_and_failures(backend, files, order):
    image, engine = np.eye(2, dtype=np.uint8), backend.df_engine
    column = pa.array([{0: files[0], "": files[0] + "x"}.get(it) for it in order])
    if engine.partitioned:
        column = engine.parallelize(column)
    read = backend.read_binary_files(column, lambda _: image, on_error="report")
    frame = engine.compute(read if engine.partitioned else pa.Table.from_struct_array(read))
    assert frame["error"].notna().tolist() == [it == "" for it in order]
    for cell, kind in zip(frame["value"], order, strict=True):
        np.testing.assert_array_equal(cell, image if kind == 0 else None, strict=True)


def test_local_names_are_not_urls(backend, tmp_path, monkeypatch):
    names = ["x", "x#1", "x?1", "p q", "p%20q", "x[1]", "x1"]
    for name in names:
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)
    assert backend.read_binary_files(names, bytes.decode) == names


def test_a_changed_file_is_read_again(backend, tmp_path):
    for content in (b"old", b"new"):
        (tmp_path / "a").write_bytes(content)
        assert backend.read_binary_files([tmp_path / "a"]) == [content]


def test_a_failure_is_raised_with_its_row_or_reported_in_it(backend, files):
    column = [*files[:40], files[40] + "x", None, b"no number"]
    with pytest.raises(FileNotFoundError, match=r"(?s)40\.binx.*row 40 "):
        backend.read_binary_files(column, int, 16 << 20)
    *good, missing, null, unmapped = backend.read_binary_files(column, int, on_error="report")
    assert good == list(range(40)) and null is None
    assert isinstance(missing, trainio.NotFoundError) and isinstance(unmapped, ValueError)


def test_error_pages_and_stalls_are_failures_of_their_own_rows(backend, site):
    column = [f"{site}/{page}" for page in ("200", "403", "stalls", "500", "200")]
    first, *failed, last = backend.read_binary_files(
        column, on_error="report", timeout=2, retries=1
    )
    assert first == last == b"page"
    assert all(isinstance(it, trainio.StorageError) for it in failed)


def test_a_stream_reads_only_a_little_ahead(backend, files):
    numbers = itertools.count()
    stream = backend.iter_binary_files((files[n % 50] for n in numbers), int, 1 << 20)
    assert list(itertools.islice(stream, 120)) == [n % 50 for n in range(120)]
    assert next(numbers) < 50_000


@pytest.mark.parametrize(
    ("column", "options", "cause"),
    [
        ("a.png", {}, "a column is"),
        (pd.DataFrame({"a": ["x"]}), {}, "a column is"),
        ([], {"on_error": "null"}, "`on_error`"),
    ],
)
def test_wrong_arguments_are_refused(column, options, cause):
    with pytest.raises(trainio.UsageError, match=cause):
        LocalBackend().read_binary_files(column, **options)


def test_on_ray_the_workers_read_and_map(make_ray_backend, files):
    backend = make_ray_backend()
    assert os.getpid() not in backend.read_binary_files(files, lambda _: os.getpid())
    column = backend.df_engine.parallelize(pd.Series([None, *files, "/no/such/file"], name="image"))
    read = backend.read_binary_files(column, int, on_error="report").take_all()
    assert [row["image"] for row in read] == [None, *range(50), None]
    assert [bool(row["error"]) for row in read] == [False] * 51 + [True]


def test_on_ray_large_files_make_small_tasks(make_ray_backend, tmp_path):
    (tmp_path / "large").write_bytes(bytes(1 << 20))
    numbers = itertools.count()
    stream = make_ray_backend().iter_binary_files(tmp_path / "large" for _ in numbers)
    assert set(map(len, itertools.islice(stream, 200))) == {1 << 20}
    assert next(numbers) <= 200 + 4 * 64


def test_without_async_execution_no_task_runs_ahead(make_ray_backend, files):
    class OnDemand(RayBackend):
        capabilities = BackendCapabilities(distributed=True)

    def rows_taken(backend):
        numbers = itertools.count()
        next(backend.iter_binary_files((files[0] for _ in numbers), file_size=32 << 20))
        return next(numbers)

    backend = make_ray_backend()
    assert (rows_taken(OnDemand(backend.address)), rows_taken(backend)) == (2, 8)
