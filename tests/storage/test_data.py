"""Rows, corpora and packs in an object store give what they give on disk."""

import gzip
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report, oracle, write_jsonl
from support.corpora import write_corpus
from support.pretraining import pair
from support.runs import gpt, numbered_corpus, rows, write_packs


def tokens_of(inputs, prefix):
    trainio.tokenize(inputs, prefix, tokenizer=EXAMPLE_TOKENIZER, overwrite=True)
    return pair(f"{prefix}_text_document")


def downloaded(proxy, ending):
    return [it.num_answered_bytes for it in proxy.requests if it.path.endswith(ending)]


def test_globs_and_folders_find_the_same_files_in_the_same_order(bucket, root, tmp_path):
    names = ["a/1", "a/b/2", "a/b/c/3", "a.b/4", "a-/5", "a/.hid/6", "a/.7", "x[1]", "x1", "x#?%41"]
    for name in names:
        (file := tmp_path / f"in/{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(file, [{"text": name}])
    (tmp_path / "in/a/README.md").write_text("not data")
    bucket.put_folder("in", tmp_path / "in")
    patterns = ["", "/", "/a", "/*", "/a*/*.jsonl", "/**/*.jsonl", "/a/**", "/*/b/2.jsonl", "/*/"]
    patterns += ["/x[1].jsonl", "/x[0-9].jsonl", "/x?.jsonl", "/x#?%41.jsonl"]
    for pattern in patterns:
        local = tokens_of(f"{tmp_path}/in{pattern}", tmp_path / "local")
        assert tokens_of(os.fspath(root) + f"/in{pattern}", tmp_path / "remote") == local, pattern
    for pattern, cause in [("in/*.csv", "matches no file"), ("i", "does not exist")]:
        with pytest.raises(FileNotFoundError, match=f"`{bucket.url}/.*` {cause}"):
            tokens_of(root / pattern, tmp_path / "remote")


def test_a_remote_folder_has_splits_and_refuses_copies(bucket, root, tmp_path):
    for name in ("fit", "holdout"):
        bucket.put(f"set/data/{name}.jsonl", json.dumps({"text": name}).encode())
    splits = "[{split: train, path: data/fit*}, {split: test, path: data/holdout*}]"
    bucket.put(
        "set/README.md", f"---\nconfigs:\n- config_name: a\n  data_files: {splits}\n---".encode()
    )

    def files(source, **options):
        options |= {"tokenizer": EXAMPLE_TOKENIZER, "overwrite": True}
        return trainio.tokenize(os.fspath(root) + source, tmp_path / "out", **options).files

    for source in ("/set", "/set/", "/set/data", "/set/data/*.jsonl"):
        with pytest.raises(trainio.DataError, match="several splits: `test`, `train`"):
            files(source)
        assert files(source, split="train") == [f"{bucket.url}/set/data/fit.jsonl"]
    bucket.put("set/data/fit.jsonl.gz", gzip.compress(b'{"text": "fit"}'))
    with pytest.raises(trainio.DataError, match="hold the same rows"):
        files("/set", split="train")


@pytest.mark.full("backend")
def test_every_kind_of_input_is_read_from_a_bucket_and_a_web_server(bucket, root, web, tmp_path):
    texts = [f"text {number} " * (number % 50) for number in range(9000)]
    plain = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 0))
    table, parquet = oracle("pyarrow").table({"text": texts}), oracle("pyarrow.parquet")
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=2000, compression="none")
    expected = tokens_of(plain, tmp_path / "local")
    for name in ("a.jsonl", "a.jsonl.gz", "a.parquet"):
        content = (tmp_path / name).read_bytes()
        bucket.put(name, content)
        assert tokens_of(root / name, tmp_path / f"s3-{name}") == expected
        assert tokens_of(web.add(f"/{name}?a=1", content), tmp_path / f"web-{name}") == expected
    web.serves_ranges = False
    assert tokens_of(f"{web.endpoint}/a.parquet?a=1", tmp_path / "whole") == expected


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A foreign corpus of 32 MiB."""
    documents = np.arange(8 << 20).reshape(-1, 1, 1024) % 50_000
    return Path(write_corpus(tmp_path_factory.mktemp("large") / "web", documents))


def test_a_sequential_read_is_fetched_ahead_and_only_once(bucket, proxy, large, tmp_path):
    bucket.put_folder("c", large.parent)
    trainio.merge([proxy.root() / "c/web"], tmp_path / "copy")
    assert pair(tmp_path / "copy") == pair(large)
    # It is read in 128 pieces or more, after some samples for its fingerprint.
    long = [size for size in downloaded(proxy, "web.bin") if size > 256 << 10]
    assert len(long) < 30
    assert 30 << 20 < sum(long) <= 32 << 20


def test_a_corpus_is_read_by_ranges_and_from_the_cache_after_that(bucket, proxy, large):
    bucket.put_folder("c", large.parent)
    local, remote = gpt(large, seq_length=512), gpt(proxy.root() / "c", seq_length=512)
    assert rows(remote.batch(range(16))) == rows(local.batch(range(16)))
    assert 0 < sum(downloaded(proxy, "web.bin")) < 10 << 20
    proxy.requests.clear()
    assert rows(remote.batch(range(16))) == rows(local.batch(range(16)))
    assert proxy.requests == []
    assert remote.origin(3).spans[0]["ids"] == local.origin(3).spans[0]["ids"]

    # A run that began on disk goes on from the bucket.
    began = trainio.Loader(local, micro_batch_size=4)
    next(iter(began))
    resumed = trainio.Loader(pickle.loads(pickle.dumps(remote)), micro_batch_size=4)
    resumed.load_state_dict(began.state_dict())
    assert rows(next(iter(resumed))) == rows(next(iter(began)))


@pytest.mark.full("backend")
def test_the_cache_keeps_to_its_limit_and_survives_damage(bucket, large, tmp_path):
    script = """
import sys, trainio
assert all(trainio.TokenFile(it)[5][0] == 5120 for it in sys.argv[2:])
local, remote = map(trainio.TokenFile, sys.argv[1:3])
assert all((local[n] == remote[n]).all() for n in range(0, 8192, 257))
"""
    prefixes = [bucket.put_folder(f"{number}", large.parent) + "/web" for number in range(4)]
    limit = {"TRAINIO_OBJECT_CACHE_BYTES": "800000", "TRAINIO_CACHE": str(tmp_path / "cache")}
    for _ in range(2):
        command = [sys.executable, "-c", script, large, *prefixes]
        subprocess.run(command, env=os.environ | bucket.env | limit, check=True)
        files = [*(tmp_path / "cache/objects-v1").iterdir()]
        assert 400_000 < sum(file.stat().st_size for file in files) <= 800_000
        blocks = tmp_path / "cache/objects-v1/blocks"
        blocks.write_bytes(blocks.read_bytes().replace(b"\x01", b"\x02"))


def test_an_object_that_is_replaced_is_never_mixed_with_its_successor(bucket, root, large):
    bucket.put_folder("c", large.parent)
    opened = trainio.TokenFile(root / "c/web")
    assert opened.document(1).tolist() == [*range(1024, 2048)]
    with pytest.raises(trainio.UnsupportedError, match="not one array"):
        opened.tokens  # noqa: B018
    bucket.put("c/web.bin", bytes(32 << 20))
    with pytest.raises(trainio.StorageError, match="replaced after it was opened"):
        opened[4000]
    assert not trainio.TokenFile(root / "c/web")[1].any()


def test_forked_workers_read_beside_their_parent(bucket, root, large):
    bucket.put_folder("c", large.parent)
    local, remote = gpt(large, 4000), gpt(root / "c/web", 4000)
    # Its threads and connections are busy when the workers fork.
    busy = iter(trainio.Loader(remote, micro_batch_size=4))
    seen = rows(next(busy))
    workers = oracle("torch.utils.data").DataLoader(
        remote, 8, sampler=range(3000, 3064), num_workers=2, multiprocessing_context="fork"
    )
    assert [row for batch in workers for row in rows(batch)] == rows(local.batch(range(3000, 3064)))
    seen += [row for _ in range(39) for row in rows(next(busy))]
    assert seen == rows(local.batch(range(160)))


@pytest.mark.parametrize("name", ["train.npy", "train.parquet"])
def test_packs(bucket, root, tmp_path, name):
    bucket.put("chats.jsonl", EXAMPLE_CHATS.read_bytes())
    options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 256}
    trainio.pack(EXAMPLE_CHATS, tmp_path / name, **options)
    jobs = [trainio.pack(root / "chats.jsonl", root / name, **options) for _ in range(2)]
    assert [job.cached for job in jobs] == [False, True]
    # A Parquet file names its input, so these two have the same one.
    trainio.pack(root / "chats.jsonl", tmp_path / "from-s3" / name, **options)
    assert bucket.get(name) == (tmp_path / "from-s3" / name).read_bytes()
    local = trainio.PackedDataset(tmp_path / name)
    remote = pickle.loads(pickle.dumps(trainio.PackedDataset(root / "train.*")))
    np.testing.assert_equal([*remote], [*local])


@pytest.mark.full("backend")
def test_the_commands_that_look_at_data(bucket, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "Hello there"}] * 99)
    trainio.tokenize(tmp_path / "a.jsonl", tmp_path / "web", tokenizer=EXAMPLE_TOKENIZER)
    trainio.pack(EXAMPLE_CHATS, tmp_path / "a.npy", tokenizer=EXAMPLE_TOKENIZER, pack_size=256)
    (tmp_path / "run.toml").write_text(
        'kind = "gpt"\npaths = "web*"\nseq_length = 8\nsplit = "1,0,0"\nmicro_batch_size = 2\n'
    )
    url, variables = bucket.put_folder("d", tmp_path), os.environ | bucket.env
    commands = [["plan", "run.toml"], ["explain", "run.toml", "--step", 1]]
    for name in ("web_text_document.bin", "a.npy"):
        commands += [["inspect", name], ["verify", name], ["show", name, "--index", 1]]
    for command, name, *flags in commands:
        local = json.dumps(cli_report(command, tmp_path / name, *flags))
        remote = json.dumps(cli_report(command, f"{url}/{name}", *flags, env=variables))
        assert remote == local.replace(str(tmp_path), url)
    bucket.put("d/web_text_document.bin", b"cut")
    assert "cut off" in cli("verify", f"{url}/web_text_document", env=variables).stdout


def test_a_run_file_hands_its_options_on(bucket, root, tmp_path):
    numbered_corpus(tmp_path)
    write_packs(tmp_path / "a.parquet", 8)
    common = "\nmicro_batch_size = 2\n"
    (tmp_path / "gpt.toml").write_text('kind = "gpt"\npaths = "w*"\nseq_length = 8' + common)
    (tmp_path / "packed.toml").write_text('kind = "packed"\npaths = "*.parquet"' + common)
    bucket.put_folder("d", tmp_path)
    for name in ("gpt.toml", "packed.toml"):
        local, remote = (trainio.RunFile(it / name).loader() for it in (tmp_path, root / "d"))
        assert rows(next(iter(remote))) == rows(next(iter(local)))
