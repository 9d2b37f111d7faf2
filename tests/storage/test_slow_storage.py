"""Readers fetch ahead, side by side and only what they need. Requests are counted, never timed."""

import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle, write_jsonl
from support.corpora import WORDS, write_corpus, write_tokenizer
from support.runs import gpt

NUM_PACKS, PACK_SIZE = 1536, 1024
PACKED = ["ours.parquet", "ours.npy", "foreign.parquet", "foreign.npy"]
# A test waits this long only if it is about to fail.
PATIENCE = 60


class Store:
    """Serves the files of a folder, records the ranges asked for, and can hold answers back."""

    def __init__(self, web, folder):
        self.url, self.ranges, self.version, self.broken = web.endpoint, [], 1, range(0)
        self._turn, self._num_free, self._num_wanted, self.num_held = threading.Condition(), 0, 0, 0
        self.files = {f"/{file.name}": file.read_bytes() for file in folder.glob("*.*")}
        for name, content in self.files.items():
            web.add(name, content if name.endswith(".json") else self._answer)

    def hold_until(self, num_requests, *, after=0):
        """Lets `after` requests through, then answers none until `num_requests` are waiting."""
        self._num_free, self._num_wanted, self.num_held = after, num_requests, 0

    def _answer(self, request):
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        content = self.files[request.path]
        part = content[first : last + 1]
        with self._turn:
            self.ranges.append(range(first, first + len(part)))
            self._num_free -= 1
            if self._num_free < 0 and self.num_held < self._num_wanted:
                self.num_held += 1
                self._turn.notify_all()
                if not self._turn.wait_for(lambda: self.num_held >= self._num_wanted, PATIENCE):
                    self._num_wanted = 0
        if first < self.broken.stop and self.broken.start <= last:
            return request.answer(b"", 403)
        place = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        return request.answer(part, 206, {"content-range": place, "etag": f'"{self.version}"'})

    @property
    def num_bytes(self):
        return sum(map(len, self.ranges))

    def gets(self, num_requests):
        """Whether so many requests arrive."""
        deadline = time.monotonic() + PATIENCE
        while len(self.ranges) < num_requests and time.monotonic() < deadline:
            time.sleep(0.01)
        return len(self.ranges) >= num_requests


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("slow"), np.random.default_rng(0)
    for name in ("web", "books"):
        write_corpus(folder / name, random.integers(WORDS.start, WORDS.stop, (32_000, 2, 100)))
    write_tokenizer(folder / "words")

    ids = random.integers(10, 500, (NUM_PACKS, PACK_SIZE)).tolist()
    rows = write_jsonl(
        tmp_path_factory.mktemp("rows") / "a.jsonl", [{"input_ids": it} for it in ids]
    )
    for name in PACKED[:2]:
        trainio.pack(rows, folder / name, tokenizer=EXAMPLE_TOKENIZER, pack_size=PACK_SIZE)
    packs = [{"input_ids": it, "loss_mask": [1] * PACK_SIZE, "seq_start_id": [0]} for it in ids]
    np.save(folder / "foreign.npy", np.array(packs, object))
    table = oracle("pyarrow").Table.from_pylist(packs)
    oracle("pyarrow.parquet").write_table(table, folder / "foreign.parquet", row_group_size=16)
    return folder


@pytest.fixture(scope="module")
def versions():
    return itertools.count(1)


@pytest.fixture
def store(web, folder, versions):
    """Its files have a new version in each test, so the cache has nothing of them."""
    store = Store(web, folder)
    store.version = next(versions)
    return store


@pytest.fixture
def both(store, folder):
    """Opens a dataset from the folder and from the store, and forgets the requests of opening."""

    def opened(name, root):
        if name in PACKED:
            return trainio.PackedDataset(f"{root}/{name}", pack_size=PACK_SIZE, eos_id=0)
        options = {"seq_length": 256, "split": "1,0,0", "tokenizer": folder / "words"}
        options |= {"seq_length_decoder": 128} if name == "t5" else {}
        blend = [1, f"{root}/web", 2, f"{root}/books"]
        return trainio.build_datasets(name, blend, num_samples=5000, **options)[0]

    def both(name):
        datasets = opened(name, folder), opened(name, store.url)
        store.ranges.clear()
        return datasets

    return both


def first(num_batches, dataset, **options):
    loader = trainio.Loader(dataset, **{"micro_batch_size": 2} | options)
    return [*itertools.islice(loader, num_batches)]


def in_new_process(function, *arguments, **options):
    """The limit on requests belongs to a process, and the failures of other tests lower it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function(*arguments, **options)))
    child.start()
    sender.close()
    batches = receiver.recv()
    child.join()
    return batches


@pytest.mark.parametrize("name", [*PACKED, "gpt", "bert", "t5"])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loader_has_many_requests_in_flight_whatever_its_threads(both, store, name, num_workers):
    local, remote = both(name)
    # These files have few row groups, and their index few parts.
    wanted = {"ours.parquet": 16, "ours.npy": 4}.get(name, 30)
    store.hold_until(wanted)
    batches = in_new_process(first, 40, remote, num_workers=num_workers)
    np.testing.assert_equal(batches, first(40, local))
    assert store.num_held == wanted


@pytest.mark.parametrize("name", ["gpt", "ours.npy"])
def test_requests_in_flight_grow_beyond_a_hundred(both, store, name):
    local, remote = both(name)
    store.hold_until(120, after=150)
    # Two batches are always fetched ahead, so it does not matter which requests got through.
    batches = in_new_process(first, 2, remote, micro_batch_size=200)
    np.testing.assert_equal(batches, first(2, local, micro_batch_size=200))
    assert store.num_held == 120


def test_rows_are_found_across_pages_from_wherever_a_read_ended(both):
    local, remote = both("ours.parquet")
    in_order = [local[index] for index in range(128)]
    for step, dataset in itertools.product([3, 7, 8, 9, 17], [local, remote]):
        np.testing.assert_equal([dataset[at] for at in range(0, 128, step)], in_order[::step])


def test_samples_fetch_little_more_than_their_tokens(both, store):
    local, remote = both("gpt")
    np.testing.assert_equal(remote.batch(range(100)), local.batch(range(100)))
    # A sample has 257 tokens of 4 bytes, from two or three documents.
    assert 50 * 1028 < store.num_bytes < 100 * (1028 + 3 * 512)


def test_a_loader_that_stops_early_has_fetched_little(both, store):
    _, remote = both("gpt")
    loader = trainio.Loader(remote, micro_batch_size=2)
    next(iter(loader))
    assert store.gets(150)
    assert len(store.ranges) <= 3 * 128


WITHOUT_CACHE = """
import sys, numpy as np, trainio
local, remote = (trainio.PackedDataset(it, pack_size=1024, eos_id=0) for it in sys.argv[1:])
loaders = (trainio.Loader(it, micro_batch_size=8, evaluation=True) for it in (local, remote))
for batches in zip(*loaders):
    np.testing.assert_equal(*batches)
print(flush=True)
for indices in sys.stdin:
    np.testing.assert_equal(*(it.batch(map(int, indices.split())) for it in (local, remote)))
"""


@pytest.mark.parametrize("name", PACKED)
def test_packs_are_fetched_once_and_singly_with_no_cache_on_disk(store, folder, tmp_path, name):
    command = [sys.executable, "-c", WITHOUT_CACHE, folder / name, f"{store.url}/{name}"]
    variables = {"TRAINIO_OBJECT_CACHE_BYTES": "0", "TRAINIO_CACHE": str(tmp_path)}
    size, pipes = (
        len(store.files[f"/{name}"]),
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as reader:
        reader.stdout.readline()
        # Opening takes some blocks of 64 KiB, and scans a foreign `.npy`.
        assert store.num_bytes < size * (2.5 if name == "foreign.npy" else 1.5) + (2 << 20)
        store.ranges.clear()
        reader.communicate(b"1000 300 700 100\n")
    assert reader.returncode == 0
    # A page of ours has 8 of these packs, and a row group of the foreign file has 16.
    num_packs = {"ours.parquet": 8, "foreign.parquet": 16}.get(name, 1)
    assert 0 < store.num_bytes < 4 * (num_packs * size / NUM_PACKS + 6000)


def test_the_pages_of_a_large_row_group_are_found_by_their_headers(web, tmp_path):
    # Each pack is a row group, and each of its columns one page of over 512 KiB.
    ids = np.random.default_rng(0).integers(10, 500, (2, 600_000)).tolist()
    rows = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": it} for it in ids])
    trainio.pack(rows, tmp_path / "a.parquet", tokenizer=EXAMPLE_TOKENIZER, pack_size=600_000)
    store = Store(web, tmp_path)
    remote = trainio.PackedDataset(f"{store.url}/a.parquet")
    store.ranges.clear()
    np.testing.assert_equal(remote[1], trainio.PackedDataset(tmp_path / "a.parquet")[1])
    assert min(map(len, store.ranges)) <= 1024
    assert store.num_bytes < 0.51 * len(store.files["/a.parquet"])


@pytest.mark.parametrize("name", ["gpt", "foreign.npy"])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_data_loader_in_order_is_fetched_ahead(both, store, name, num_workers):
    def batches(dataset):
        options = {"collate_fn": getattr(dataset, "collate_fn", None), "num_workers": num_workers}
        options |= {"multiprocessing_context": "fork"} if num_workers else {}
        # The samples of rank 1 of 4, as Megatron deals them.
        loader = oracle("torch.utils.data").DataLoader(dataset, sampler=range(1, 800, 4), **options)
        return [{key: np.asarray(value) for key, value in batch.items()} for batch in loader]

    local, remote = both(name)
    # Workers inherit what their parent is fetching.
    for index in range(1400, 1410):
        remote[index]
    store.hold_until(24, after=160 if name == "gpt" else 80)
    found = batches(remote) if num_workers else in_new_process(batches, remote)
    np.testing.assert_equal(found, batches(local))
    assert store.num_held == 24


def test_a_shuffled_data_loader_fetches_each_batch_at_once_and_nothing_else(both, store):
    local, remote = both("foreign.npy")
    order = np.random.default_rng(0).permutation(range(100, 1500, 10))[:32].tolist()
    loader = oracle("torch.utils.data").DataLoader(remote, 16, sampler=order, collate_fn=list)
    store.hold_until(16)
    packs = in_new_process(lambda: [it for batch in loader for it in batch])
    np.testing.assert_equal(packs, [local[it] for it in order])
    assert (store.num_held, len(store.ranges)) == (16, 32)


def test_a_failure_is_raised_at_its_batch_and_then_forgotten(both, store):
    local, remote = both("ours.npy")
    size = len(store.files["/ours.npy"])
    store.broken = range(size // 10, size // 10 + 1)
    loader = trainio.Loader(remote, micro_batch_size=1, shuffle=False)
    batches, served = iter(loader), []
    with pytest.raises(OSError, match=r"ours.npy`, pack (\d+)") as raised:
        served.extend(batches)
    assert f"pack {len(served)}:" in str(raised.value)
    assert len(served) == loader.consumed_samples > 100
    store.broken = range(0)
    served += itertools.islice(batches, 5)
    np.testing.assert_equal(served, first(len(served), local, micro_batch_size=1, shuffle=False))


@pytest.mark.parametrize("name", ["gpt", "ours.parquet", "ours.npy"])
def test_a_replaced_object_is_refused(both, store, name):
    _, remote = both(name)
    store.version = "later"
    with pytest.raises(trainio.StorageError, match="replaced after it was opened"):
        first(10, remote)


@pytest.mark.parametrize("name", PACKED[:2])
def test_damage_is_reported_as_on_disk(store, tmp_path, name):
    content = bytearray(store.files[f"/{name}"])
    content[len(content) // 2 : len(content) // 2 + 30_000] = bytes(30_000)
    store.files[f"/{name}"] = bytes(content)
    (tmp_path / name).write_bytes(content)
    outcomes = []
    for root in (tmp_path, store.url):
        packs = trainio.PackedDataset(f"{root}/{name}", pack_size=PACK_SIZE, eos_id=0)
        loader = trainio.Loader(packs, micro_batch_size=4, shuffle=False)
        with pytest.raises(trainio.DataError) as raised:
            list(loader)
        outcomes.append((loader.consumed_samples, str(raised.value).replace(str(root), "")))
    assert outcomes[0] == outcomes[1]


def test_seeking_and_resuming_leave_what_was_fetched_behind(both):
    local, remote = both("ours.parquet")
    loader = trainio.Loader(remote, micro_batch_size=2)
    next(iter(loader))
    loader.seek(NUM_PACKS - 4)
    copy = pickle.loads(pickle.dumps(loader))
    expected = trainio.Loader(local, micro_batch_size=2)
    expected.seek(NUM_PACKS - 4)
    # The last two batches of one epoch, and the first of the next.
    around = [[*it, next(iter(it))] for it in (expected, loader, copy)]
    np.testing.assert_equal(around[1:], [around[0]] * 2)


def test_a_bucket_is_fetched_ahead_too(bucket, proxy, folder):
    for name in ("web.bin", "web.idx"):
        bucket.put(name, (folder / name).read_bytes())
    local, remote = (gpt(it / "web", seq_length=256) for it in (folder, proxy.root()))
    together = threading.Barrier(30, timeout=PATIENCE)
    turns = iter(range(together.parties))

    def hold(_):
        if next(turns, None) is not None:
            together.wait()

    proxy.fault = hold
    np.testing.assert_equal(in_new_process(first, 20, remote), first(20, local))
    assert not together.broken
    assert next(turns, None) is None
