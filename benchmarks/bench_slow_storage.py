"""Packs and GPT samples from a server that takes 20 ms for each request, with empty caches."""

import argparse
import asyncio
import importlib
import itertools
import json
import multiprocessing
import os
import socket
import tempfile
import time
import urllib.request
from functools import partial
from pathlib import Path
from typing import Any, cast

import harness

TOKENIZER = "openai-community/gpt2"
PACK_SIZE, SEQ_LENGTH, MICRO_BATCH_SIZE = 4096, 2048, 8
# Short documents are the hard case, because each one takes a request.
MEAN_DOCUMENT_TOKENS = 460
DATA = {
    "Parquet packs": "packs.parquet",
    "`.npy` packs": "packs.npy",
    "GPT samples": "corpus",
}


class SlowFiles(asyncio.Protocol):
    """Serves ranges of the files in a folder, as a web server or as S3 with that one bucket."""

    def __init__(self, folder: Path, delay: float, counts: dict[str, int]) -> None:
        self.folder, self.delay, self.counts, self.received = folder, delay, counts, b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            request, self.received = self.received.decode().lower(), b""
            asyncio.get_running_loop().call_later(self.delay, self.answer, request)

    def answer(self, request: str) -> None:
        target, status, headers, body = request.split(" ", 2)[1], 200, "", b""
        path = f"{self.folder}/{target.rpartition('/')[2]}"
        if target == "/counts":
            body = json.dumps(self.counts).encode()
        elif "list-type=" in target:
            body = b"<ListBucketResult></ListBucketResult>"
        elif not os.path.isfile(path):  # noqa: PTH113
            status = 404
        else:
            wanted = request.partition("range: bytes=")[2].partition("\r")[0]
            file = os.open(path, os.O_RDONLY)
            size = os.fstat(file).st_size
            first, last = map(int, wanted.split("-")) if wanted else (0, size - 1)
            body = os.pread(file, last + 1 - first, first)
            os.close(file)
            headers = 'etag: "1"\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n'
            if wanted:
                status = 206
                headers += f"content-range: bytes {first}-{first + len(body) - 1}/{size}\r\n"
            self.counts["requests"] += 1
            self.counts["bytes"] += len(body)
        if not self.transport.is_closing():
            head = f"HTTP/1.1 {status} \r\n{headers}content-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)


def serve(listener: socket.socket, folder: Path, delay: float) -> None:
    async def forever() -> None:
        loop, counts = asyncio.get_running_loop(), {"requests": 0, "bytes": 0}
        server = await loop.create_server(
            lambda: SlowFiles(folder, delay, counts), sock=listener, backlog=1024
        )
        await server.serve_forever()

    asyncio.run(forever())


def write_inputs(folder: str, num_packs: int, num_tokens: int) -> None:
    np, trainio = importlib.import_module("numpy"), importlib.import_module("trainio")
    random, rows = np.random.default_rng(0), Path(folder, "rows.jsonl")
    with rows.open("w") as file:
        for _ in range(num_packs):
            ids = random.integers(1, 50_000, PACK_SIZE).tolist()
            print(json.dumps({"input_ids": ids}), file=file)
    for name in ("packs.parquet", "packs.npy"):
        trainio.pack(rows, Path(folder, name), tokenizer=TOKENIZER, pack_size=PACK_SIZE)
    rows.unlink()

    count = num_tokens // MEAN_DOCUMENT_TOKENS
    lengths = random.geometric(1 / MEAN_DOCUMENT_TOKENS, count).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8")
    random.integers(1, 50_000, ends[-1], dtype="<u2").tofile(Path(folder, "corpus.bin"))
    # Megatron's index: version 1, the code of `uint16`, the counts, then three arrays.
    parts = [np.int64(1), np.uint8(8), np.int64([count, count + 1]), lengths, 2 * (ends - lengths)]
    index = b"".join(part.tobytes() for part in [*parts, np.arange(count + 1, dtype="<i8")])
    Path(folder, "corpus.idx").write_bytes(b"MMIDIDX\0\0" + index)


def read(server: str, url: str, reader: str, num_samples: int) -> dict[str, float]:
    """The time from making the loader to its last batch, and what the server sent meanwhile."""

    def counts() -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{server}/counts") as answer:
            return json.load(answer)

    trainio = importlib.import_module("trainio")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRAINIO_CACHE"] = cache
        options = {"endpoint": server, "access_key_id": "name", "secret_access_key": "secret"}
        path = trainio.storage.Path(url, options) if url.startswith("s3") else url
        if url.endswith("corpus"):
            dataset = trainio.build_datasets("gpt", path, seq_length=SEQ_LENGTH, split="1,0,0")[0]
        else:
            dataset = trainio.PackedDataset(path)
        torch_data: Any = reader != "Loader" and importlib.import_module("torch.utils.data")
        before, started = counts(), time.perf_counter()
        if reader == "Loader":
            batches = trainio.Loader(dataset, micro_batch_size=MICRO_BATCH_SIZE)
        else:
            batches = torch_data.DataLoader(
                dataset,
                MICRO_BATCH_SIZE,
                shuffle=reader == "shuffled",
                num_workers=2,
                collate_fn=getattr(dataset, "collate_fn", None),
            )
        num_batches = sum(1 for _ in itertools.islice(batches, num_samples // MICRO_BATCH_SIZE))
        seconds, after = time.perf_counter() - started, counts()
    totals = {name: after[name] - before[name] for name in after} | {"seconds": seconds}
    return {name: total / (num_batches * MICRO_BATCH_SIZE) for name, total in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay-ms", type=float, default=20)
    parser.add_argument("--packs", type=int, default=20_000, help="the packs in each file")
    parser.add_argument("--tokens", type=int, default=500_000_000, help="the size of the corpus")
    parser.add_argument("--samples", type=int, default=8000, help="how many each run reads")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    harness.download_tokenizers(TOKENIZER)

    rows = []
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        harness.in_child(write_inputs, folder, arguments.packs, arguments.tokens)
        address = f"http://127.0.0.1:{port.getsockname()[1]}"
        served = port, Path(folder), arguments.delay_ms / 1000
        server = multiprocessing.get_context("fork").Process(target=serve, args=served, daemon=True)
        server.start()
        readers = [
            ("`trainio.Loader`, HTTP", address, "Loader", arguments.samples),
            ("`trainio.Loader`, S3", "s3://bucket", "Loader", arguments.samples),
            ("`DataLoader` in order, HTTP", address, "in order", arguments.samples),
            ("`DataLoader` shuffled, HTTP", address, "shuffled", arguments.samples // 8),
        ]
        for (data, name), (title, root, *how) in itertools.product(DATA.items(), readers):
            once = partial(harness.in_child, read, address, f"{root}/{name}", *how)
            run = harness.median_run(once, arguments.repeats, lambda it: it.report["seconds"])
            each = run.report
            figures = f"{1 / each['seconds']:,.0f}", f"{each['requests']:.1f}"
            rows.append([data, title, *figures, f"{each['bytes'] / 1e3:.1f}", f"{run.peak_mb:.0f}"])
        server.terminate()
    harness.print_table(
        "Slow storage",
        f"A loopback server on the same cores takes {arguments.delay_ms:g} ms for each request. "
        f"Each run starts with empty caches, and reads batches of {MICRO_BATCH_SIZE} from "
        f"{arguments.packs:,} packs of {PACK_SIZE:,} tokens, or samples of {SEQ_LENGTH:,} from "
        f"{arguments.tokens:,} tokens in documents of about {MEAN_DOCUMENT_TOKENS}. Opening is not "
        "timed. `trainio.Loader` has its defaults, and torch's `DataLoader` has 2 workers. "
        "Requests and bytes include what was fetched ahead and not used. "
        f"Median of {arguments.repeats}.",
        ["Data", "Reader", "Samples a second", "Requests a sample", "kB a sample", "Peak MB"],
        rows,
    )


if __name__ == "__main__":
    harness.start(main)
