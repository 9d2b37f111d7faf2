"""The index cache, and datasets in other processes."""

import pickle
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import corpora, oracle

CASES = pytest.mark.parametrize(
    ("kind", "order"),
    [("gpt", "stable"), ("gpt", "megatron"), ("bert", "stable"), ("bert", "megatron")],
)


def stamps(folder):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in folder.iterdir()}


@CASES
def test_an_index_is_built_once_and_a_damaged_one_again(kind, order, prose, tokenizer, tmp_path):
    def labels():
        train, _, _ = trainio.build_datasets(
            kind,
            [2, prose[0], 1, prose[1]],
            tokenizer=tokenizer,
            seq_length=16,
            split="1",
            num_samples=20_000,
            order=order,
            cache_dir=tmp_path,
        )
        return train.batch(range(0, 20_000, 50))["labels"]

    expected, built = labels(), stamps(tmp_path)
    assert len(built) == (2 if order == "stable" else 3)
    assert np.array_equal(labels(), expected) and stamps(tmp_path) == built

    intact = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for damage in [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:9] + bytes([data[9] ^ 1]) + data[10:],
        lambda data: next(other for other in intact.values() if other != data),
    ]:
        for file, data in intact.items():
            file.write_bytes(damage(data))
        assert np.array_equal(labels(), expected)
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == intact


def test_the_stable_index_serves_any_length_of_run_and_sample(texts, tmp_path):
    options = {"split": "1", "cache_dir": tmp_path}
    trainio.build_datasets("gpt", texts[0], seq_length=64, **options)
    built = stamps(tmp_path)
    trainio.build_datasets("gpt", texts[0], seq_length=99, num_samples=10**14, **options)[0][-1]
    assert stamps(tmp_path) == built


@pytest.mark.parametrize("order", ["stable", "megatron"])
def test_a_corpus_rewritten_in_place_gets_a_new_index(order, tmp_path):
    for copies in (1, 2):
        prefix = corpora.write_corpus(tmp_path / "a", [[range(100)]] * 10 * copies)
        options = {"seq_length": 10, "split": "1", "order": order}
        assert len(trainio.build_datasets("gpt", prefix, **options)[0]) == 100 * copies - 1


BUILD = """
import sys, trainio
train, _, _ = trainio.build_datasets(
    "gpt", sys.argv[1], seq_length=8, split="1", num_samples=2_000_000, order="megatron",
    cache_dir=sys.argv[2])
print(train[1_999_999]["tokens"])
"""


def test_processes_that_start_together_need_no_barrier(texts, tmp_path):
    """Megatron-LM issues 795, 907 and 1051: ranks waited for rank 0, or could not see its cache."""

    def build(cache):
        command = [sys.executable, "-c", BUILD, texts[0], tmp_path / cache]
        return subprocess.run(command, check=True, capture_output=True).stdout

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(build, ["shared", "shared", "shared", "other node"]))) == 1
    assert len(stamps(tmp_path / "shared")) == 1


def test_what_a_killed_builder_left_is_cleared(texts, tmp_path):
    options = {"seq_length": 8, "split": "1", "cache_dir": tmp_path}
    trainio.build_datasets("gpt", texts[0], **options)
    (index,) = tmp_path.iterdir()
    intact = index.read_bytes()
    index.rename(tmp_path / f".{index.name}.partial").write_bytes(b"half")
    trainio.build_datasets("gpt", texts[0], **options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {index: intact}


def test_thousands_of_shards_need_few_descriptors(tmp_path):
    for shard in range(2000):
        corpora.write_corpus(tmp_path / f"s{shard:04}", [[range(3 * shard, 3 * shard + 3)]])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Earlier tests in this process may have left descriptors open.
    num_open = len(list(Path("/dev/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (num_open + 240, limits[1]))
    try:
        train, _, _ = trainio.build_datasets(
            "gpt", tmp_path, seq_length=10, split="1", num_samples=600
        )
        tokens = train.batch(range(600))["tokens"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(np.sort(tokens, axis=None), np.arange(6000))


def test_tokens_past_32_bits(tmp_path):
    """Megatron-LM issues 1056 and 1672: offsets overflowed. The `.bin` here is mostly a hole."""
    prefix = corpora.write_corpus(tmp_path / "a", [[[0]]] * 5, np.uint16)
    length, index = 2**31 - 1, Path(f"{prefix}.idx")
    arrays = (
        np.full(5, length, "<i4").tobytes() + (np.arange(5, dtype="<i8") * 2 * length).tobytes()
    )
    stored = index.read_bytes()
    index.write_bytes(stored[:34] + arrays + stored[34 + len(arrays) :])
    with Path(f"{prefix}.bin").open("r+b") as file:
        file.truncate(2 * 5 * length)
    for order in ("stable", "megatron"):
        options = {"seq_length": 4096, "split": "1", "order": order}
        train, _, _ = trainio.build_datasets("gpt", prefix, **options)
        assert len(train) == (5 * length - 1) // 4096
        spans = (train.origin(index).spans[0] for index in range(100))
        index, span = next((at, span) for at, span in enumerate(spans) if span["document"] == 4)
        with Path(f"{prefix}.bin").open("r+b") as file:
            file.seek(2 * (4 * length + span["tokens"]["start"]))
            file.write(np.uint16(777).tobytes())
        assert train[index]["tokens"][0] == 777


def test_a_pickle_needs_neither_the_working_folder_nor_the_tokenizer(prose, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(prose[0]).parent)
    tokenizer = corpora.write_tokenizer(tmp_path / "tokenizer")
    _, valid, _ = trainio.build_datasets("t5", "prose*", tokenizer=tokenizer, seq_length=64)
    monkeypatch.chdir(tmp_path)
    Path(tokenizer).rename("gone")
    assert np.array_equal(pickle.loads(pickle.dumps(valid))[3]["labels"], valid[3]["labels"])


@pytest.mark.parametrize(
    "start", [None, "fork", pytest.param("spawn", marks=pytest.mark.full("loader"))]
)
def test_a_plain_data_loader(prose, tokenizer, start):
    torch = oracle("torch")
    train, _, _ = trainio.build_datasets(
        "bert", prose, tokenizer=tokenizer, seq_length=64, num_samples=(22, 0, 0)
    )
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    batches = list(torch.utils.data.DataLoader(train, batch_size=4, **workers))
    for key, expected in train.batch(range(22)).items():
        found = torch.cat([batch[key] for batch in batches]).numpy()
        assert found.dtype == expected.dtype and np.array_equal(found, expected)


def test_indexing(texts):
    train, _, _ = trainio.build_datasets("gpt", texts[0], seq_length=8, num_samples=5)
    assert len(list(train)) == 5
    assert np.array_equal(train[np.int64(-5)]["tokens"], train[0]["tokens"])
    assert train.batch([])["tokens"].shape == (0, 8)
    assert train.batch([1])["tokens"].flags.writeable
    for index in (5, -6, 2**70):
        with pytest.raises(IndexError, match="the dataset has 5"):
            train[index]
