"""Every later version opens and uses what each release wrote. See `write_fixtures.py`."""

import json
import pickle
import re
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from compatibility import jobs

import trainio
from support import COMMAND, ROOT, cli_report, oracle
from support.s3 import bucket as bucket
from support.s3 import minio as minio
from trainio import _cache, checkpoint

RELEASES = sorted(folder.name for folder in jobs.FIXTURES.iterdir() if folder.is_dir())
OPENED = set()
# Copies of others' bytes, which hold no record of ours, and are checked by hash or not kept.
UNRECORDED = {"objects-v1", "uploads-v1", "tokenizers-v1"}
# A journal knows its files by their dates, which git does not keep. tests/safety makes real ones.
UNRECORDED |= {"trainio.replacement"}
# This one names uploads, which live only in their server. tests/storage makes real ones.
UNRECORDED |= {"trainio.object-replacement"}


def opens(*formats):
    OPENED.update(formats)
    return lambda test: test


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """The version that wrote the files in the working folder."""
    monkeypatch.chdir(shutil.copytree(jobs.FIXTURES / request.param, tmp_path / "moved"))
    monkeypatch.setenv("TRAINIO_CACHE", str(Path("cache").absolute()))
    return request.param


def read_json(path):
    return json.loads(Path(path).read_text())


def same_tokens(prefix):
    pairs = [(Path(prefix + it), Path(jobs.TOKENS + it)) for it in (".bin", ".idx")]
    return all(ours.read_bytes() == stored.read_bytes() for ours, stored in pairs)


@opens("trainio.tokens")
def test_token_files(release):
    verdict = cli_report("verify", jobs.TOKENS)
    assert verdict["ok"] and verdict["has_checksums"]
    tokenizer, file = trainio.Tokenizer.load("tokenizer"), trainio.TokenFile(jobs.TOKENS)
    assert [tokenizer.decode(ids[:-1]) for ids in file] == jobs.texts()
    assert cli_report(*jobs.TOKENIZE, "-o", "tokens/whole")["cached"]


def test_shards_are_merged_in_their_own_order_and_only_as_a_whole_set(release):
    shards = [f"tokens/shard{number}_text_document" for number in (1, 0)]
    trainio.merge(shards, "merged")
    assert same_tokens("merged")
    with pytest.raises(trainio.TrainioError, match="shard"):
        trainio.merge(shards[:1], "half")


@opens("trainio.tokenize-progress")
def test_a_killed_job_goes_on(release):
    assert cli_report(*jobs.TOKENIZE, "-o", "killed/whole")["num_resumed_rows"] > 0
    assert same_tokens("killed/whole_text_document")


@opens("trainio.packed", "trainio.index.v1", "trainio.origins.v1")
@pytest.mark.parametrize("layout", jobs.PACKED)
def test_packed_files(release, layout):
    path = f"packed/{jobs.PACKED[layout]}"
    verdict = cli_report("verify", path)
    assert verdict["ok"] and verdict["has_checksums"]
    # Nothing but the record gives the size and the id that pads.
    padded = trainio.PackedDataset(path, style="nemo", pad_to_max_length=True)
    assert padded.batch([0])["tokens"].shape == (1, 256)

    found = []
    for pack in trainio.PackedDataset(path, style="hf"):
        parts = np.split(pack["labels"], np.cumsum(pack["seq_lengths"])[:-1])
        found += [labels.tolist() for labels in parts]
    template, lines = trainio.ChatTemplate("tokenizer"), Path("chats.jsonl").read_text()
    chats = [template.encode(json.loads(line)["messages"]) for line in lines.splitlines()]
    assert sorted(found) == sorted(np.where(it.mask, it.ids, -100).tolist() for it in chats)


@pytest.mark.parametrize("task", jobs.TASKS)
@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_pairs_labelled_replies_and_prompts(release, task):
    stored, fresh = f"tasks/{task}.parquet", jobs.pack_task(task, "fresh")
    assert trainio.verify(stored).ok
    for index in range(fresh.num_packs):
        shown = [
            trainio.show(it, index=index, tokenizer="tokenizer") for it in (stored, fresh.output)
        ]
        assert shown[0] == shown[1]


@opens("trainio.shards", "trainio.pack-shard")
def test_the_shards_of_a_failed_cluster_job(release):
    report = jobs.pack_on_cluster(finishes=True)
    # The version is part of a packing job, so another one may only redo the shards.
    assert any("went on from" in it for it in report["notes"]) == (release == trainio.__version__)
    ours, stored = (trainio.PackedDataset(f"{it}/hf.parquet") for it in ("spread", "packed"))
    assert [it["labels"].tolist() for it in ours] == [it["labels"].tolist() for it in stored]


@opens("trainio.pack-progress")
@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_the_shards_of_pack_and_one_that_was_killed(release):
    trainio.merge("pack_shards", "merged.parquet")
    pack = [*jobs.PACK, "--tokenizer=tokenizer"]
    report = cli_report(*pack, "--shard=0/1", "-o", "killed_pack/0.parquet")
    # The version is part of a packing job, so another one starts over.
    assert (report["num_resumed_rows"] > 0) == (release == trainio.__version__)
    trainio.merge("killed_pack", "resumed.parquet")
    merged, resumed = (trainio.PackedDataset(f"{it}.parquet") for it in ("merged", "resumed"))
    assert [it["labels"].tolist() for it in merged] == [it["labels"].tolist() for it in resumed]


@opens("trainio.loader", "trainio.index")
def test_loaders_resume_on_the_stored_indexes(release):
    def indexes():
        return {(file.name, file.stat().st_mtime_ns) for file in Path("indexes").iterdir()}

    before, saved = indexes(), read_json("loaders.json") | read_json("unusual_loaders.json")
    loaders = jobs.loaders() | jobs.unusual_loaders()
    for name, entry in saved.items():
        loaders[name].load_state_dict(entry["state"])
        assert jobs.ids_of(next(iter(loaders[name]))) == entry["next"], name
    assert indexes() == before


@opens("trainio.dataset")
def test_a_pickled_dataset(release):
    dataset = pickle.loads(Path("dataset.pickle").read_bytes())
    assert jobs.ids_of(dataset.batch([2, 3])) == read_json("loaders.json")["gpt stable"]["next"]


def test_pickled_packs(release):
    packs, opened = (
        pickle.loads(Path("packs.pickle").read_bytes()),
        trainio.PackedDataset("packed/hf.parquet"),
    )
    assert jobs.ids_of(packs.batch([0, 1])) == jobs.ids_of(opened.batch([0, 1]))
    with pytest.raises(trainio.DataError, match="a later trainio"):
        packs.__setstate__(opened.__getstate__() | {"_version": 3})


@pytest.mark.parametrize("layout", ["nemo", "bridge"])
def test_packing_again_replaces_a_stored_entry_of_the_metadata(release, layout):
    metadata = f"packed/{layout}_metadata.jsonl"
    [stored] = read_json(metadata)
    options = {"tokenizer": "tokenizer", "pack_size": 300, "format": layout, "overwrite": True}
    trainio.pack("chats.jsonl", f"packed/{jobs.PACKED[layout]}", **options)
    [entry] = read_json(metadata)
    assert entry != stored and entry["file"] == stored["file"]


@opens("trainio.step")
def test_a_run_goes_on(release):
    training = jobs.Training(oracle("torch"))
    with checkpoint.Run("run") as run:
        assert run.restore(training.state) == 1
        assert training.step() == pytest.approx(read_json("next_weights.json"), rel=1e-5)
        run.save(2, training.state)
    assert run.steps == [1, 2] and checkpoint.verify(run.path(1)).ok


def test_a_lightning_data_module_goes_on(release):
    assert jobs.fit(4, "lightning.ckpt")[1] == read_json("lightning_batches.json")[4:]


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_transformers_trainer_goes_on(release):
    assert jobs.train(5, "trainer/checkpoint-1") == read_json("trainer_batches.json")[1:]


@opens("trainio.result", "results-v1")
def test_finished_results_are_found_listed_and_pruned(release):
    imported = cli_report("import", "model")
    assert imported["cached"] and imported["family"] == "llama"
    assert cli_report("export", imported["path"], "-o", "exported")["cached"]
    cli_report("export", imported["path"], "-o", "again")
    cli_report("diff", "again", "model")
    assert jobs.Shout("texts.jsonl").convert("shout.txt")["cached"]

    assert imported["path"] in json.dumps(cli_report("cache", "list"))
    cli_report("cache", "prune")
    assert not Path(imported["path"]).exists()


@opens("trainio.preprocessed")
def test_preprocessed_frames(release):
    """The key has the version and the bytecode, so the stored entry is given today's key."""
    [stored] = Path("cache/results-v1").glob("build-*")
    entry = jobs.preprocess("other", lambda: [9]).path
    record = read_json(stored / _cache.RECORD) | {"key": read_json(entry / _cache.RECORD)["key"]}
    shutil.copytree(stored, entry, dirs_exist_ok=True)
    (entry / _cache.RECORD).write_text(json.dumps(record))
    value = jobs.preprocess("other", lambda: [9]).value
    assert (value["rows"]["length"].tolist(), value["longest"]) == ([3, 1, 2], 3)


@opens("trainio.fingerprint", "fingerprints-v1")
def test_a_remembered_hash(release):
    """No file has the stored status any more, so the record is given that of another file."""
    [stored] = Path("cache/fingerprints-v1").iterdir()
    path, size = Path("large"), jobs.LARGE_FILE_BYTES
    path.write_bytes(bytes(size))
    of_zeros = _cache.fingerprint(path, folder="other")
    path.write_bytes(b"1" * size)
    time.sleep(0.1)
    assert _cache.fingerprint(path, folder="other") != of_zeros
    [memo] = Path("other/fingerprints-v1").iterdir()
    memo.write_text(json.dumps(read_json(stored) | {"status": read_json(memo)["status"]}))
    assert _cache.fingerprint(path, folder="other") == of_zeros


@opens("trainio.lease")
def test_the_lease_of_a_dead_writer_lapses_after_its_own_term(release, bucket, monkeypatch):
    """One that cannot be read lapses only after the reader's term."""
    bucket.put(".merged.idx.lock", Path("lease.json").read_bytes())
    for name, value in (bucket.env | {"TRAINIO_STORAGE_TIMEOUT": "10000"}).items():
        monkeypatch.setenv(name, value)
    merge = [*COMMAND, "merge", jobs.TOKENS, "-o", f"{bucket.url}/merged"]
    subprocess.run(merge, check=True, timeout=120)
    assert bucket.keys() == ["merged.bin", "merged.idx", "merged.trainio.json"]


def formats_in_the_code():
    """Each as its name and version. The name of a cache's folder or of an index has its own."""
    patterns = [
        r'const \w*FORMAT: &(?:\'static )?str = "(.+)";\s+const \w*VERSION: u32 = (\d+)',
        r'"format": "(trainio\.[\w-]+)", "version": (\d+)',
        r'"(?!deberta-v2")(\w+-v\d+)"()',  # That one is a model type of transformers.
        r'b"(trainio\.\w+\.v\d)()',
    ]
    sources = [*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("python/**/*.py")]
    code = "".join(file.read_text() for file in sources)
    # Saved progress has one `impl Versioned`, which takes its name and version from each `Job`.
    declared = re.findall(r"impl\b.* (?:Versioned|Job) for ", code)
    assert len(re.findall(patterns[0], code)) == len(declared) - 1
    return {found for pattern in patterns for found in re.findall(pattern, code)}


def test_every_format_has_a_fixture_and_a_test():
    files = [file for file in jobs.FIXTURES.rglob("*") if file.is_file()]
    stored = b"".join(str(file).encode() + file.read_bytes() for file in files).decode("latin-1")
    formats = {it for it in formats_in_the_code() if it[0] not in UNRECORDED}
    assert {name for name, _ in formats} == OPENED

    def is_stored(name, version):
        return re.search(
            rf'"{name}",.{{0,12}}"version": ?{version}\b' if version else name, stored, re.S
        )

    assert [it for it in formats if not is_stored(*it)] == [], "run write_fixtures.py"
