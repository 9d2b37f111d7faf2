"""Many small files: `read_binary_files` beside Ludwig, a plain loop, Daft and Ray Data."""

import argparse
import importlib
import json
import os
import random
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
from harness import ROOT

LUDWIG = ROOT / ".venvs" / "ludwig" / "bin" / "python"
QUIET = {"DAFT_ANALYTICS_ENABLED": "0", "DAFT_PROGRESS_BAR": "0", "SCARF_NO_ANALYTICS": "true"}
Reader = Callable[[list[str]], Sequence[bytes]]
# Each reader by name, with its number of runs.
Readers = dict[str, tuple[Callable[[], Reader], int]]


def on_a_column(backend: Any) -> Reader:
    pandas = importlib.import_module("pandas")
    return lambda paths: list(backend.read_binary_files(pandas.Series(paths)))


def ours() -> Reader:
    return on_a_column(importlib.import_module("trainio.backend").LocalBackend())


def ours_on_a_list() -> Reader:
    read: Reader = importlib.import_module("trainio.storage").read_files
    return read


def ludwig() -> Reader:
    return on_a_column(importlib.import_module("ludwig.backend").LocalBackend())


def plain_loop() -> Reader:
    def read(path: str) -> bytes:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()

    return lambda paths: [read(path) for path in paths]


def daft() -> Reader:
    library = importlib.import_module("daft")
    store = library.io.S3Config(
        endpoint_url=os.environ["AWS_ENDPOINT_URL"],
        region_name=os.environ["AWS_REGION"],
        key_id=os.environ["AWS_ACCESS_KEY_ID"],
        access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        use_ssl=False,
    )
    content = library.col("path").download(io_config=library.io.IOConfig(s3=store))
    return lambda paths: library.from_pydict({"path": paths}).select(content).to_pydict()["path"]


def ray_data() -> Reader:
    ray, data = importlib.import_module("ray"), importlib.import_module("ray.data")
    ray.init(address="local", num_cpus=harness.NUM_CORES, include_dashboard=False)
    data.DataContext.get_current().enable_progress_bars = False
    store = importlib.import_module("pyarrow.fs").S3FileSystem(
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
        region=os.environ["AWS_REGION"],
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    )

    def read(paths: list[str]) -> list[bytes]:
        rows = data.read_binary_files(paths, filesystem=store, include_paths=True).take_all()
        return [row["bytes"] for row in sorted(rows, key=lambda row: row["path"])]

    return read


def measure(reader: str, listing: str, repeats: int) -> None:
    """Stores the median time, after a few files have started whatever the reader starts."""
    read, paths = globals()[reader](), json.loads(Path(listing).read_text())
    read(paths[:64])
    times = []
    for _ in range(repeats):
        contents: Sequence[bytes] = []
        started = time.perf_counter()
        contents = read(paths)
        times.append(time.perf_counter() - started)
    report = {"seconds": sorted(times)[repeats // 2], "checksum": checksum(contents)}
    Path(f"{listing}.result").write_text(json.dumps(report))


def checksum(contents: Sequence[bytes]) -> int:
    return zlib.crc32(json.dumps([*map(zlib.crc32, contents)]).encode())


def compare(
    title: str,
    readers: Readers,
    files: dict[str, bytes],
    folder: Path,
    variables: dict[str, str],
) -> None:
    listing = folder / "paths.json"
    listing.write_text(json.dumps([*files]))
    seconds = {}
    for name, (reader, repeats) in readers.items():
        call = json.dumps([measure.__name__, reader.__name__, str(listing), repeats])
        python = LUDWIG if reader is ludwig else sys.executable
        harness.run([python, __file__, "--call", call], env=QUIET | variables)
        report = json.loads(Path(f"{listing}.result").read_text())
        if report["checksum"] != checksum([*files.values()]):
            sys.exit(f"{name} read other bytes than were written")
        seconds[name] = report["seconds"]
    first = next(iter(seconds.values()))
    harness.print_table(
        title,
        f"{len(files):,} files of 1 to 7 KiB, {harness.NUM_CORES} cores, every byte checked. The "
        "median of the runs, without imports and start-up.",
        ["Reader", "Runs", "Seconds", "Files/s", "Time against trainio"],
        [
            [name, readers[name][1], f"{it:.2f}", f"{len(files) / it:,.0f}", f"{it / first:.1f}x"]
            for name, it in seconds.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--local", type=int, default=50_000, help="how many local files")
    parser.add_argument("--s3", type=int, default=5_000, help="how many objects")
    arguments = parser.parse_args()
    draws = random.Random(0)

    def contents(place: object, count: int) -> dict[str, bytes]:
        names = (f"{place}/{number // 1000:03}/{number:06}" for number in range(count))
        return {name: draws.randbytes(draws.randint(1 << 10, 7 << 10)) for name in names}

    sys.path.append(str(ROOT / "tests"))
    s3, cluster = (importlib.import_module(f"support.{name}") for name in ("s3", "cluster"))
    peers: Readers
    both: Readers = {
        "trainio `read_binary_files`": (ours, 5),
        "trainio `read_files`": (ours_on_a_list, 5),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if files := contents(folder, arguments.local):
            for name, content in files.items():
                Path(name).parent.mkdir(exist_ok=True)
                Path(name).write_bytes(content)
            os.sync()
            peers = {"`open().read()` in a loop": (plain_loop, 5), "Ludwig": (ludwig, 1)}
            compare("Local files in the page cache", both | peers, files, folder, {})
        if not arguments.s3:
            return
        with s3.running_minio(folder) as server, cluster.private_environment():
            bucket = server.new_bucket()
            files = contents(bucket.url, arguments.s3)
            keys = [url.removeprefix(f"{bucket.url}/") for url in files]
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(bucket.put, keys, files.values()))
            peers = {"Daft `download`": (daft, 5), "Ray Data": (ray_data, 1)}
            compare("MinIO on the same cores", both | peers, files, folder, bucket.env)


if __name__ == "__main__":
    harness.start(main)
