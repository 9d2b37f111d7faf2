"""Files that trainio did not write survive every job, wherever they are and whatever their names.

Each round runs a job, scatters files through all that exists, and runs the job's other forms in a
random order. A job may be refused, but then it must name a file that is in its way.
"""

import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli_report, corpora, oracle, write_jsonl
from support.results import write_llama
from trainio import _cache, checkpoint
from trainio._tokenizer import tokenizer_spec
from trainio.connectors import Connector, export_checkpoint, import_checkpoint

HASH = "0123456789abcdef" * 2
HARMLESS = [
    "README.md",
    "notes with spaces é.txt",
    ".gitattributes",
    ".git/HEAD",
    ".git/objects/ab/cdef",
    "eval/deep/results.json",
    "other/model.safetensors",
    "optimizer.pt",
]
# None is a name that a job below writes, since `overwrite` replaces those.
LIKE_OURS = [
    "model-00007-of-00009.safetensors",
    "model.safetensors.bak",
    "__7_0.distcp",
    "iter_0001000/__0_0.distcp",
    "step-000000077/notes.txt",
    "wiki.index",
    f"rows-v1-{HASH}.index",
    f"{HASH}.json",
    f"{HASH}/tokenizer.json",
    f"model-{HASH}/model.safetensors",
    "mine.whole",
    ".mine.partial",
    ".mine.index.partial",
    ".mine.previous",
    ".out.trainio-work/notes.txt",
    ".trainio-work-mine/notes.txt",
    "out.lock",
    "out_text_document.bin.bak",
    ".mine.parquet.shards/0-of-1.json",
]
AREAS = ["results-v1", "indexes", "objects-v1", "uploads-v1", "tokenizers-v1", "fingerprints-v1"]


class Foreign:
    """The files, links and empty folders that a user has put among trainio's."""

    def __init__(self, random, elsewhere):
        self.random, self.elsewhere, self.placed = random, elsewhere, {}
        (elsewhere / "folder").mkdir(parents=True)
        self.write(elsewhere / "file")
        self.write(elsewhere / "folder" / "data")

    def write(self, path):
        path.write_bytes(self.random.randbytes(self.random.choice([0, 40, 5000])))
        self.placed[path] = self.describe(path)

    def scatter(self, root, names, count):
        folders = [Path(folder) for folder, _, _ in os.walk(root)]
        for _ in range(count):
            path = self.random.choice(sorted(folders)) / self.random.choice(names)
            if any(os.path.lexists(it) and it in self.placed for it in (path, *path.parents)):
                continue
            with suppress(FileExistsError, NotADirectoryError):
                self.place(path)

    def place(self, path):
        if os.path.lexists(path):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        kind = self.random.choice(["file"] * 5 + ["link", "empty folder"])
        if kind == "file":
            return self.write(path)
        if kind == "link":
            path.symlink_to(self.elsewhere / self.random.choice(["file", "folder", "nothing"]))
        else:
            path.mkdir()
        self.placed[path] = self.describe(path)

    @staticmethod
    def describe(path):
        if path.is_symlink():
            return path.readlink()
        return path.read_bytes() if path.is_file() else path.is_dir()

    def follow_steps(self, run):
        """Saving an earlier step moves the later ones, with all that they hold, to `superseded`."""
        for path, content in list(self.placed.items()):
            if not path.is_relative_to(run) or os.path.lexists(path):
                continue
            step, *rest = path.relative_to(run).parts
            for moved in (it.joinpath(*rest) for it in run.glob(f"superseded/{step}*")):
                if moved not in self.placed and self.describe(moved) == content:
                    self.placed[moved] = self.placed.pop(path)
                    break

    def harmed(self):
        return [path for path, content in self.placed.items() if self.describe(path) != content]

    def is_named_in(self, message):
        return any(
            path.name in message or f"{path.parent.name}`" in message for path in self.placed
        )


class Files(Connector):
    def apply(self, output_path, names=("a",)):
        for name in names:
            (output_path / name).parent.mkdir(parents=True, exist_ok=True)
            (output_path / name).write_text(name)


def importing(inputs, place):
    for output in (place / "out", None):
        yield lambda output=output: import_checkpoint(inputs / "a", output, to="megatron")
    for model, to in [("a", "megatron"), ("b", "nemo"), ("b", "bridge"), ("a", "nemo")]:
        for output in (place / "out", None):
            yield lambda model=model, to=to, output=output: import_checkpoint(
                inputs / model, output, to=to, overwrite=True
            )


def exporting(inputs, place):
    source = import_checkpoint(inputs / "a", inputs / "imported").path
    for output in (place / "out", None):
        yield lambda output=output: export_checkpoint(source, output, max_shard_size="6KB")
    for options in [{}, {"max_shard_size": "4KB"}, {"max_shard_size": "6KB", "dtype": "bf16"}]:
        for output in (place / "out", None):
            yield lambda output=output, options=options: export_checkpoint(
                source, output, overwrite=True, **options
            )


def converting(inputs, place):
    folder, file = place / "out", place / "out.safetensors"
    yield lambda: checkpoint.convert(inputs / "a", folder, max_shard_size="6KB")
    yield lambda: checkpoint.convert(inputs / "a", file)
    for source in (inputs / "b", folder):
        for options in [{}, {"max_shard_size": "4KB"}, {"to": "torch"}, {"dtype": "bf16"}]:
            yield lambda source=source, options=options: checkpoint.convert(
                source, folder, overwrite=True, **options
            )
    yield lambda: checkpoint.convert(inputs / "b", file, overwrite=True)
    yield lambda: checkpoint.convert(inputs / "b", place / "dcp", to="dcp", overwrite=True)


def connecting(inputs, place):
    connector = Files(inputs / "a")
    for output in (place / "out", None):
        yield lambda output=output: connector(output, names=["a", "deep/b"])
    for names in (["a", "deep/b"], ["c"], ["deep/er/d", "a"], ["a/now a folder"]):
        for output in (place / "out", None):
            yield lambda output=output, names=names: connector(output, True, names=names)


def packing(inputs, place):
    def pack(name, **options):
        options = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512} | options
        return lambda: trainio.pack(EXAMPLE_CHATS, place / name, **options)

    yield pack("out.parquet")
    yield pack("out.npy", format="nemo")
    yield pack("out.parquet", pack_size=600, overwrite=True)
    yield pack("out.parquet", format="bridge", overwrite=True)
    yield pack("out.npy", format="nemo", pack_size=600, overwrite=True)


def tokenizing(inputs, place):
    def tokenize(name, **options):
        texts = inputs / "texts.jsonl"
        return lambda: trainio.tokenize(texts, place / name, tokenizer=EXAMPLE_TOKENIZER, **options)

    first, second = (place / f"{name}_text_document" for name in ("out", "more"))
    yield tokenize("out")
    yield tokenize("more", append_eod=True)
    yield tokenize("out", append_eod=True, overwrite=True)
    yield lambda: trainio.merge([first], place / "merged", overwrite=True)
    yield lambda: trainio.merge([second], place / "merged", overwrite=True)


def training(inputs, place):
    torch = oracle("torch")

    def save(*steps, **retention):
        def job():
            with checkpoint.Run(place / "run", rng=False, **retention) as run:
                state = {"weight": torch.zeros(4)}
                run.restore(state)
                for step in steps:
                    run.save(step, state, metrics={"loss": 1 / step})

        return job

    yield save(1, 2, 3)
    yield save(4)
    yield save(4, 4)
    yield save(2)
    yield save(5, 6, keep_last=1)
    yield save(7, 8, keep_every=4, keep_best=1, metric="loss")


def caching(inputs, place):
    def entry(name, **options):
        def job():
            with _cache.result(name, {}, **options) as result:
                if not result.cached:
                    (result.aside / "data").write_bytes(bytes(2 << 20))

        return job

    prefix = corpora.write_corpus(inputs / "corpus", [[range(10)]] * 20)
    yield lambda: (
        trainio.build_datasets("gpt", prefix, seq_length=8, split="1"),
        tokenizer_spec(trainio.Tokenizer.load(EXAMPLE_TOKENIZER)),
    )
    yield entry("a")
    yield entry("a", overwrite=True)
    yield entry("b")
    for options in (["--max-size", "1KB"], ["--older-than", "0s"]):
        yield lambda options=options: cli_report("cache", "prune", *options)


KINDS = [importing, exporting, converting, connecting, packing, tokenizing, training, caching]
SEEDS = [0, 1, *(pytest.param(it, marks=pytest.mark.full("checkpoint")) for it in range(2, 16))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_foreign_files_survive(kind, seed, tmp_path, monkeypatch):
    inputs, place = tmp_path / "inputs", tmp_path / "project"
    # The cache is the user's own project folder, which holds the outputs too.
    monkeypatch.setenv("TRAINIO_CACHE", str(place))
    write_llama(inputs / "a")
    write_llama(inputs / "b", seed=1)
    write_jsonl(inputs / "texts.jsonl", [{"text": f"Document {it}."} for it in range(20)])
    for area in AREAS:
        (place / area).mkdir(parents=True)
    draws = random.Random(f"{kind.__name__} {seed}")
    foreign, jobs = Foreign(draws, tmp_path / "elsewhere"), list(kind(inputs, place))
    # With harmless names only, a job has no reason to refuse, and so does all its deleting.
    is_harmless = seed % 2 == 0
    names = HARMLESS if is_harmless else HARMLESS + LIKE_OURS

    jobs[0](), jobs[1]()
    foreign.scatter(place, names, 30)
    num_done = 0
    for job in jobs[:2] + draws.sample(jobs[2:], len(jobs) - 2):
        try:
            job()
            num_done += 1
        except trainio.TrainioError as error:
            assert foreign.is_named_in(str(error)), error
        foreign.follow_steps(place / "run")
        assert foreign.harmed() == []
        foreign.scatter(place, names, 4)
    cli_report("cache", "prune")
    assert foreign.harmed() == []
    assert len(foreign.placed) > 20 and num_done >= (len(jobs) - 2 if is_harmless else 1)
