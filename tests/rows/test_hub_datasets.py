"""`hf://datasets/...` on a loopback Hub, which the real `datasets` library reads too."""

import io
import json
import subprocess
import sys

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle, write_jsonl
from support.hub import Hub
from support.mixes import chats
from support.packs import read_packs

NAME = "hf://datasets/org/sums"
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: other
  data_files:
  - {split: train, path: other/train-*}
---
"""
FILES = {
    "main/train-00000-of-00002.parquet": chats("a", 1500),
    "main/train-00001-of-00002.parquet": chats("b", 20),
    "main/test-00000-of-00001.parquet": chats("c", 20),
    "other/train-00000-of-00001.parquet": chats("d", 20),
}
MAIN = {"subset": "main", "split": "train"}


def parquet(rows):
    file = io.BytesIO()
    oracle("pyarrow.parquet").write_table(oracle("pyarrow").Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub(monkeypatch, tmp_path) as hub:
        files = {name: parquet(rows) for name, rows in FILES.items()}
        hub.add("datasets/org/sums", files | {"README.md": CARD.encode()})
        yield hub


@pytest.fixture
def packs_of(tmp_path):
    def run(source, **options):
        if isinstance(source, list):
            source = write_jsonl(tmp_path / "rows.jsonl", source)
        options |= {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512, "overwrite": True}
        trainio.pack(source, tmp_path / "out.parquet", **options)
        return read_packs(tmp_path / "out.parquet")

    return run


def load_dataset(*arguments):
    """In a process of its own, since `datasets` reads the Hub's address when it is imported."""
    oracle("datasets")
    script = "import datasets, json, sys; "
    script += "print(json.dumps(datasets.load_dataset(*sys.argv[1:], split='train').to_list()))"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def data_downloads(hub):
    return [name for name in hub.downloaded() if name.endswith(".parquet")]


def test_the_rows_and_the_cache_are_those_of_datasets(hub, packs_of):
    ours = packs_of(NAME, **MAIN)
    assert sorted(data_downloads(hub)) == list(FILES)[:2]
    hub.requests.clear()
    rows = load_dataset("org/sums", "main")
    assert len(rows) == 1520
    assert packs_of(rows) == ours
    assert data_downloads(hub) == list(FILES)[2:3]


def test_what_datasets_downloaded_is_not_fetched_again(hub, packs_of):
    rows = load_dataset("org/sums", "other")
    hub.requests.clear()
    assert packs_of(NAME, subset="other") == packs_of(rows)
    assert data_downloads(hub) == []


def test_a_revision_a_file_and_the_cache_without_the_hub(hub, packs_of, monkeypatch):
    first, expected = hub.models["datasets/org/sums"].main, packs_of(NAME, **MAIN)
    assert packs_of(f"{NAME}/{list(FILES)[2]}") == packs_of(chats("c", 20))
    rows = chats("e", 9)
    hub.add("datasets/org/sums", {"train.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    assert packs_of(NAME) == packs_of(rows)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert packs_of(f"{NAME}@{first}", **MAIN) == expected
    assert packs_of(NAME) == packs_of(rows)
    with pytest.raises(trainio.TrainioError, match="other/train"):
        packs_of(f"{NAME}@{first}", subset="other")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (NAME, {}, "`main`, `other`"),
        (NAME, {"subset": "main"}, "`test`, `train`"),
        (f"{NAME}@absent", MAIN, "no revision `absent`"),
        ("hf://datasets/org/absent", {}, "no data set `org/absent`"),
        ("hf://org/sums", {}, "hf://datasets/"),
    ],
)
def test_nothing_is_downloaded_for_a_wrong_choice(name, options, message, hub, packs_of):
    with pytest.raises(trainio.TrainioError, match=message):
        packs_of(name, **options)
    assert data_downloads(hub) == []


def test_a_sample_records_its_file_on_the_hub(hub, packs_of, tmp_path):
    packs_of(NAME, subset="other")
    file = f"{NAME}@{hub.models['datasets/org/sums'].main}/{list(FILES)[3]}"
    assert trainio.show(tmp_path / "out.parquet").samples[0]["file"] == file


def test_a_test_set_stands_for_its_test_split(hub, packs_of):
    rows = chats("a", 30)
    assert packs_of(rows + chats("c", 20), decontaminate=NAME) == packs_of(rows)
    assert data_downloads(hub) == list(FILES)[2:3]


def test_a_saved_dataset_dict_is_read_as_its_folder_is(hub, packs_of, tmp_path):
    datasets, folder = oracle("datasets"), tmp_path / "saved"
    splits = {name: datasets.Dataset.from_list(chats(name, 5)) for name in ("sft", "rl")}
    datasets.DatasetDict(splits).save_to_disk(folder)
    datasets.load_from_disk(folder).map(lambda _: {"extra": 1})
    hub.add(
        "datasets/org/saved",
        {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*.*")},
    )
    assert packs_of("hf://datasets/org/saved", split="sft") == packs_of(chats("sft", 5))


def test_files_that_are_not_read_are_named(hub, tmp_path):
    hub.add("datasets/org/odd", {"a.jsonl": b'{"text": "a"}', "part-00000": b'{"text": "b"}'})
    options = {"tokenizer": EXAMPLE_TOKENIZER, "overwrite": True}
    report = trainio.tokenize("hf://datasets/org/odd", tmp_path / "a", **options)
    assert "part-00000" in str(report.notes)
    options["input_format"] = "jsonl"
    assert trainio.tokenize("hf://datasets/org/odd", tmp_path / "a", **options).num_documents == 2
