"""Folders and globs give one split of one subset, and each row once. `datasets` is the oracle."""

import gzip
import json
import shutil

import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli, cli_report, oracle
from support.pretraining import documents_of, jsonl

TOKENIZER = trainio.Tokenizer.load(EXAMPLE_TOKENIZER)


def texts_of(report):
    return [TOKENIZER.decode(ids) for [ids] in documents_of(report.prefixes[0])]


@pytest.fixture
def folder(tmp_path):
    """Has `datasets` write the named files, each with its own name as its one row."""

    def write(names, readme=None):
        root = tmp_path / "set"
        for name in names.split():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            rows = oracle("datasets").Dataset.from_dict({"text": [name]})
            (rows.to_parquet if name.endswith(".parquet") else rows.to_json)(root / name)
        if readme:
            (root / "README.md").write_text(f"---\n{readme}\n---\n# A data set\n")
        return root

    return write


def loaded(root, **options):
    found = oracle("datasets").load_dataset(str(root), streaming=True, **options)
    return {split: sorted(row["text"] for row in rows) for split, rows in found.items()}


def pushed(folder, *splits):
    return " ".join(f"{folder}/{split}-00000-of-00001.parquet" for split in splits)


BY_NAME = [
    pushed("data", "train", "validation", "test"),
    pushed("data", "train_sft", "test_sft", "train_gen"),
    pushed("data", "math", "code") + " extra.parquet",
    "data/train-00000-of-00002-a1.parquet data/train-00001-of-00002-b2.parquet "
    + pushed("data", "dev"),
    "train.jsonl valid.jsonl dev.jsonl test.jsonl contest.jsonl",
    "my_train_file.jsonl train2.jsonl a/my-eval.jsonl",
    "en/c4-train.00000-of-00001.json en/c4-validation.00000-of-00001.json",
    "train/chunk1/a.jsonl train/chunk2/a.jsonl train/test_utils.jsonl testing/chunk1/a.jsonl",
    "data/training_set/a.jsonl data/val2/a.jsonl",
]


@pytest.mark.parametrize("names", BY_NAME)
def test_splits_by_name_are_those_of_datasets(tokenize, folder, names):
    expected = loaded(root := folder(names))
    assert len(expected) > 1
    for source in (root, root / "*", root / "**" / f"*.{names.rpartition('.')[2]}"):
        listed = ", ".join(f"`{split}`" for split in sorted(expected))
        with pytest.raises(trainio.DataError, match=f"(?s)several splits: {listed}.*`split"):
            tokenize(source)
        for split, texts in expected.items():
            report = tokenize(source, split=split)
            assert sorted(texts_of(report)) == texts
            assert sorted(report.files) == [str(root / name) for name in texts]
    assert sorted(texts_of(tokenize(root, split="all"))) == sorted(names.split())


CARD = """
license: mit
configs:
- config_name: "2020"
  data_files: [a.jsonl, "b*.jsonl"]
- config_name: one
  data_files: c.jsonl
- config_name: listed
  data_files:
  - {split: fit, path: [a.jsonl, "deep/**"]}
  - {split: holdout, path: ./c.jsonl}
- config_name: by_name
  data_dir: more
- config_name: within
  data_dir: more
  data_files: [{split: test, path: "tr*"}, {split: train, path: "te*"}]
"""
CARD_FILES = "a.jsonl b1.jsonl b2/c.jsonl c.jsonl deep/x/y.jsonl more/train.jsonl more/test.jsonl"


@pytest.mark.parametrize("subset", ["2020", "one", "listed", "by_name", "within"])
def test_subsets_by_readme_are_those_of_datasets(tokenize, folder, subset):
    root = folder(CARD_FILES, CARD)
    for split, texts in loaded(root, name=subset).items():
        report = tokenize(root, subset=subset, split=split)
        assert sorted(texts_of(report)) == texts
        assert "part of no split" in report.notes[-1] and "b2/c.jsonl" in report.notes[-1]


def test_the_errors_list_the_choices(tokenize, folder):
    root = folder(CARD_FILES, CARD)
    subsets = "`2020`, `one`, `listed`, `by_name`, `within`"
    for options, message in [
        ({}, f"several subsets: {subsets}.*`subset.*`split"),
        ({"split": "train"}, "several subsets"),
        ({"subset": "two"}, f"no subset `two`; found {subsets}"),
        ({"subset": "listed"}, "several splits: `fit`, `holdout`"),
        ({"subset": "listed", "split": "train"}, "no split `train`; found `fit`, `holdout`"),
    ]:
        with pytest.raises(trainio.DataError, match=f"(?s){message}"):
            tokenize(root, **options)


@pytest.mark.parametrize("default", ["config_name: default", "config_name: b\n  default: true"])
def test_the_default_subset_needs_no_flag(tokenize, folder, default):
    card = f"configs:\n- config_name: a\n  data_files: a.jsonl\n- {default}\n  data_files: b.jsonl"
    report = tokenize(root := folder("a.jsonl b.jsonl", card))
    assert texts_of(report) == loaded(root)["train"] == ["b.jsonl"]
    assert "read the default subset" in report.notes[-1]
    assert texts_of(tokenize(root / "a*")) == ["a.jsonl"]
    assert texts_of(tokenize(root, subset="all")) == ["a.jsonl", "b.jsonl"]


def test_the_readme_also_describes_the_folders_beside_it(tokenize, folder):
    splits = "[{split: train, path: data/a*}, {split: holdout, path: data/b*}]"
    configs = "".join(f"\n- config_name: {name}\n  data_files: {splits}" for name in ("x", "y"))
    data = folder("data/a.jsonl data/b.jsonl", f"configs:{configs}") / "data"
    for source in (data, data / "*.jsonl"):
        with pytest.raises(trainio.DataError, match="several splits: `holdout`, `train`"):
            tokenize(source)
        report = tokenize(source, split="train")
        assert (texts_of(report), report.notes) == (["data/a.jsonl"], [])


def test_a_card_that_datasets_wrote(tokenize, folder):
    root = folder(pushed("no", "train", "test") + " " + pushed("1.10", "train"))
    configs = {
        name: {"data_files": [{"split": it, "path": f"{name}/{it}-*"} for it in splits]}
        for name, splits in [("no", ["train", "test"]), ("1.10", ["train"]), ("absent", ["train"])]
    }
    data = oracle("huggingface_hub").DatasetCardData()
    oracle("datasets.utils.metadata").MetadataConfigs(configs).to_dataset_card_data(data)
    (root / "README.md").write_text(f"\ufeff---\n{data}\n---\n".replace("\n", "\r\n"))
    assert texts_of(tokenize(root, subset="no", split="test")) == [pushed("no", "test")]
    assert texts_of(tokenize(root, subset="1.10")) == [pushed("1.10", "train")]
    with pytest.raises(trainio.DataError, match=r"several subsets: `1\.10`, `no`\n"):
        tokenize(root)


def test_a_readme_without_usable_configs(tokenize, folder):
    for card in ("title: [not: yaml", "configs:\n- en\n- fr", "configs:"):
        assert texts_of(tokenize(folder("a.jsonl", card))) == ["a.jsonl"]
    for card in ("configs: [", "configs:\n- data_files: a.jsonl"):
        with pytest.raises(trainio.DataError, match=r"README\.md: invalid YAML"):
            tokenize(folder("a.jsonl", card))


def test_a_readme_with_thousands_of_subsets(tokenize, folder):
    config = "- config_name: l{0}\n  data_files:\n  - split: train\n    path: l{0}/*\n"
    card = "configs:\n" + "".join(map(config.format, range(3000))) + f"tags: {[1] * 300_000}"
    root = folder("l7/a.jsonl l8/a.jsonl", card)
    assert texts_of(tokenize(root, subset="l8")) == ["l8/a.jsonl"]


def test_subset_folders_without_a_readme(tokenize, folder):
    root = folder(pushed("main", "train", "test") + " " + pushed("socratic", "train", "test"))
    for source in (root, root / "*" / "train-*"):
        with pytest.raises(trainio.DataError, match="several subsets: `main`, `socratic`"):
            tokenize(source, split="train")
    expected = loaded(root, data_dir="main")["train"]
    assert texts_of(tokenize(root, subset="main", split="train")) == expected
    assert texts_of(tokenize(root / "main", split="train")) == expected
    assert len(tokenize(root, subset="all", split="train").files) == 2


@pytest.mark.parametrize(
    ("names", "train"),
    [
        ("chats.jsonl chats_valid.jsonl", "chats.jsonl"),
        ("Train.jsonl TEST.jsonl", "Train.jsonl"),
        ("a/train.jsonl b/test.jsonl", "a/train.jsonl"),
        ("training_data/a.jsonl training_data/a.val.jsonl", "training_data/a.jsonl"),
        ("train_test/train.jsonl train_test/test.jsonl", "train_test/train.jsonl"),
        ("train_data/a.jsonl train_data_val/a.jsonl", "train_data/a.jsonl"),
        ("train/x.jsonl valid/x_train_dist.jsonl", "train/x.jsonl"),
        ("train/a.jsonl test/train/a.jsonl", "train/a.jsonl"),
        ("train/train.jsonl train/valid.jsonl test/test.jsonl", "train/train.jsonl"),
        ("train/a.jsonl train/a_val.jsonl train/test_set.jsonl test/a.jsonl", "train/a.jsonl"),
        ("training/train.jsonl training/val.jsonl eval/bench.jsonl", "training/train.jsonl"),
        ("a.jsonl eval/val.jsonl eval/test.jsonl eval/bench.jsonl", "a.jsonl"),
        *(
            (f"train/a.jsonl {name}/a.jsonl", "train/a.jsonl")
            for name in ("val_test", "dev-test", "train_eval", "testset")
        ),
        *(
            (f"a.jsonl {name}.jsonl", "a.jsonl")
            for name in ("heldout", "held_out", "holdout", "testset", "valset", "DevSet")
        ),
    ],
)
def test_a_training_file_with_its_validation_file(tokenize, folder, names, train):
    with pytest.raises(trainio.DataError, match="several splits"):
        tokenize(root := folder(names))
    assert texts_of(tokenize(root, split="train")) == [train]
    assert texts_of(tokenize([root / name for name in names.split()])) == names.split()


def test_a_folder_with_splits_of_its_own_is_a_subset(tokenize, folder):
    names = "eval_tasks/train.jsonl eval_tasks/test.jsonl qa/train.jsonl qa/test.jsonl"
    root = folder(names)
    assert texts_of(tokenize(root, subset="all", split="train")) == names.split()[::2]
    for split in ("train", "test"):
        expected = [f"eval_tasks/{split}.jsonl"]
        assert texts_of(tokenize(root, subset="eval_tasks", split=split)) == expected
        assert texts_of(tokenize(root / "e*", split=split)) == expected


@pytest.mark.parametrize("train", ["train.jsonl", "train/a.jsonl"])
def test_a_file_in_no_split_beside_the_training_file(tokenize, folder, train):
    with pytest.raises(trainio.DataError, match=r'(?s)`other.jsonl`.*split="train".*split="all"'):
        tokenize(root := folder(f"other.jsonl {train}"))
    assert texts_of(tokenize(root, split="train")) == loaded(root)["train"] == [train]
    assert texts_of(tokenize(root, split="all")) == ["other.jsonl", train]


def test_a_split_may_be_asked_for_by_any_of_its_words(tokenize, folder):
    root = folder("train.jsonl val.jsonl")
    for split in ("val", "valid", "validation", "dev"):
        assert texts_of(tokenize(root, split=split)) == ["val.jsonl"]


def card(**splits):
    listed = [{"split": split, "path": path} for split, path in splits.items()]
    return f"configs:\n- config_name: default\n  data_files: {json.dumps(listed)}"


def test_a_readme_far_above_or_below_the_input(tokenize, folder):
    root = folder("x/y/a.jsonl x/y/b.jsonl", card(train="x/y/a*", test="x/y/b*"))
    (root / "x" / "README.md").write_text("No YAML here.")
    inner, outer = root / "x" / "y", root.parent
    for source in (inner, inner / "*.jsonl", inner / ".." / "y", outer / "s*" / "**" / "*.jsonl"):
        with pytest.raises(trainio.DataError, match="several splits"):
            tokenize(source)
        assert texts_of(tokenize(source, split="train")) == ["x/y/a.jsonl"]


def test_a_folder_of_data_sets_with_their_own_readmes(tokenize, folder):
    root = folder("one/a.jsonl one/b.jsonl two/a.jsonl two/b.jsonl web/c.jsonl")
    (root / "one" / "README.md").write_text(f"---\n{card(train='a*', test='b*')}\n---")
    (root / "two" / "README.md").write_text(f"---\n{card(train='b*', test='a*')}\n---")
    with pytest.raises(trainio.DataError, match="several splits"):
        tokenize(root)
    assert texts_of(tokenize(root, split="train")) == ["one/a.jsonl", "two/b.jsonl", "web/c.jsonl"]
    assert texts_of(tokenize(root, subset="two", split="test")) == ["two/a.jsonl"]


def test_a_file_that_the_readme_puts_in_train_and_test(tokenize, folder):
    root = folder("a.jsonl b.jsonl", card(train="*.jsonl", test="b.jsonl"))
    with pytest.raises(trainio.DataError, match=r"`b.jsonl` in both `train` and `test`"):
        tokenize(root, split="train")
    assert texts_of(tokenize(root, split="test")) == ["b.jsonl"]


def test_a_file_that_the_readme_lists_is_missing(tokenize, folder):
    splits = {"train": ["a.jsonl", "b.jsonl"], "test": ["c.jsonl", "d.jsonl"]}
    root = folder("a.jsonl b.jsonl c.jsonl", card(**splits))
    with pytest.raises(trainio.DataError, match=r"d.jsonl` in the split `test`, but it does not"):
        tokenize(root, split="test")
    assert texts_of(tokenize(root, split="train")) == ["a.jsonl", "b.jsonl"]
    assert texts_of(tokenize(root / "a*")) == ["a.jsonl"]


def test_a_set_of_shards_in_thousands_of_folders(tokenize, tmp_path):
    for number in range(3000):
        (path := tmp_path / "set" / str(number) / f"a-{number}-of-3000.jsonl").parent.mkdir(
            parents=True
        )
        path.write_bytes(jsonl([f"row {number}"]))
    assert tokenize(tmp_path / "set").num_documents == 3000
    path.unlink()
    with pytest.raises(trainio.DataError, match="lacks 1 shard; the first is number 2999"):
        tokenize(tmp_path / "set")


def test_a_file_that_is_named_and_also_in_a_given_folder(tokenize, folder):
    root = folder("a.jsonl b.jsonl")
    for sources in ([root, root / "a.jsonl"], [root / "a*", root]):
        with pytest.raises(trainio.DataError, match=r"two inputs hold `.*a.jsonl`"):
            tokenize(sources)


def test_files_of_several_splits_that_are_named_get_a_note(tokenize, folder):
    root = folder("test/a.jsonl train/a.jsonl")
    assert "several splits together" in tokenize([root / "test", root / "train"]).notes[0]


def test_a_glob_or_folder_inside_a_data_set(tokenize, folder):
    data = folder(pushed("data", "train_sft", "train_gen", "test_sft")) / "data"
    for source in (data, data / "*.parquet", data / "train*"):
        with pytest.raises(trainio.DataError, match=r"several splits: .*`train_gen`, `train_sft`"):
            tokenize(source)
    assert texts_of(tokenize(data / "*.parquet", split="train_sft")) == [
        pushed("data", "train_sft")
    ]
    assert texts_of(tokenize(data / "test*")) == [pushed("data", "test_sft")]


def test_relative_paths(tokenize, folder, monkeypatch):
    monkeypatch.chdir(folder(pushed("data", "a", "b")))
    for source in (".", "./", "*", "./*", "./data/../*", "**/*.parquet", "../set"):
        assert texts_of(tokenize(source, split="b")) == [pushed("data", "b")], source


def test_a_lone_test_split_must_be_asked_for(tokenize, folder):
    with pytest.raises(trainio.DataError, match=r'(?s)only split is `test`.*split="test"'):
        tokenize(root := folder(pushed("data", "test")))
    assert tokenize(root, split="test").num_documents == 1


@pytest.mark.parametrize(
    "names",
    [
        "a.jsonl b/c.jsonl latest.jsonl",
        "wiki/train.jsonl books/train.jsonl",
        "train_test_split/a.jsonl train_test_split/b.jsonl",
        "all.jsonl dataset.jsonl full_text.jsonl layout.jsonl",
        "wiki-00000-of-00001.jsonl books-00001-of-00002.jsonl books-00002-of-00002.jsonl",
        "0/part-0-of-2.jsonl 1/part-1-of-2.jsonl",
        "a-0-of-1.en.jsonl a-0-of-1.fr.jsonl top_500_of_9000.jsonl",
    ],
)
def test_an_ordinary_folder_needs_no_flag(tokenize, folder, names):
    report = tokenize(folder(names))
    assert (texts_of(report), report.notes) == (sorted(names.split()), [])


def test_a_flag_that_selects_nothing(tokenize, folder):
    root = folder("a.jsonl b.jsonl")
    assert tokenize(root, split="train", subset="default").num_documents == 2
    with pytest.raises(trainio.DataError, match="no split `test`"):
        tokenize(root, split="test")
    for source, options in [(root / "a.jsonl", {"split": "train"}), (root, {"subset": "main"})]:
        with pytest.raises(trainio.UsageError, match="selects nothing"):
            tokenize(source, **options)


def test_files_of_other_splits_are_not_opened(tokenize, folder):
    root = folder("train.jsonl")
    (root / "test-00001-of-00009.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    assert texts_of(tokenize(root, split="train")) == ["train.jsonl"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a-00000-of-00003.jsonl a-00002-of-00003.jsonl", "lacks 1 shard.* number 00001"),
        ("a.00000-of-01024.json", "lacks 1,023 shards"),
        ("x/a-0-of-2.jsonl x/a-1-of-2.jsonl y/a-0-of-2.jsonl", "y/a-0-of-2.jsonl` lacks 1"),
        ("a-00000-of-00001.jsonl a-00000-of-00002.jsonl a-00001-of-00002.jsonl", "two sets"),
        ("a-0-of-1-6ef3991c06080e14.parquet a-0-of-1-a09b74b3ef9c3b56.parquet", "the same shard"),
        ("a-00000-of-00001.jsonl a.jsonl", "`a.jsonl` is there beside its shards"),
    ],
)
def test_a_set_of_shards_is_whole_and_there_once(tokenize, folder, names, message):
    root = folder(names)
    for source in (root, root / "**" / "a*"):
        with pytest.raises(trainio.DataError, match=f"(?s){message}.*one by one"):
            tokenize(source)
    assert texts_of(tokenize([root / name for name in names.split()])) == names.split()


ROWS = [f"row {number}" for number in range(3000)]


def write_rows(path, texts):
    rows = oracle("datasets").Dataset.from_dict({"text": texts, "n": range(len(texts))})
    writers = {".parquet": rows.to_parquet, ".csv": rows.to_csv}
    writers.get(path.suffix, rows.to_json)(path)


COPIES = {
    "link.jsonl": lambda old, new: new.symlink_to(old),
    "hard link.jsonl": lambda old, new: new.hardlink_to(old),
    "part-7.jsonl": shutil.copy,
    "part-1.jsonl.gz": lambda old, new: new.write_bytes(gzip.compress(old.read_bytes())),
    "windows.jsonl": lambda old, new: new.write_text(old.read_text(), "utf-16", newline="\r\n"),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_file_beside_its_copy(tokenize, tmp_path, name):
    (root := tmp_path / "set").mkdir()
    write_rows(root / "part-0.jsonl", ["other"])
    write_rows(root / "part-1.jsonl", ROWS)
    COPIES[name](root / "part-1.jsonl", root / name)
    for source in (root, root / "*.jsonl*"):
        with pytest.raises(trainio.DataError, match=f"(?=.*{name}).*hold the same rows"):
            tokenize(source)
    assert tokenize([root / "part-1.jsonl", root / name]).num_documents == 2 * len(ROWS)


@pytest.mark.parametrize("merged", ["jsonl", "parquet", "csv"])
@pytest.mark.parametrize("shards", ["jsonl", "parquet"])
def test_shards_beside_their_merge(tokenize, tmp_path, shards, merged):
    (root := tmp_path / "set").mkdir()
    write_rows(root / f"part-0.{shards}", ROWS[:2000])
    write_rows(root / f"part-1.{shards}", ROWS[2000:])
    assert tokenize(root).num_documents == len(ROWS)
    write_rows(root / f"all.{merged}", ROWS)
    with pytest.raises(trainio.DataError, match=f"all.{merged}` starts with all rows of .*part-0"):
        tokenize(root)


MERGES = {
    "the last part": {"p1.jsonl": ROWS[2000:], "z.jsonl": ROWS},
    "a middle part": {"p1.parquet": ROWS[1000:2500], "all.jsonl": ROWS},
    "reordered": {"p0.jsonl": ROWS[:2000], "p1.jsonl": ROWS[2000:], "z.jsonl": ROWS[::-1]},
    "short text": {"p0.txt": ROWS[:3], "p1.txt": ROWS[3:6], "z.txt": ROWS[:6]},
    "twenty lines": {"p0.txt": ROWS[:20], "z.txt": ROWS[:40]},
    "converted": {
        "2023_01.jsonl": ["a"],
        "2023_01.json": ["b"],
        "2023_02.jsonl": ROWS,
        "2023_02.json": ROWS,
    },
}


@pytest.mark.parametrize("kind", MERGES)
def test_other_merges_and_copies(tokenize, tmp_path, kind):
    (root := tmp_path / "set").mkdir()
    for name, texts in (MERGES[kind] | {"other.jsonl": ["Unrelated."]}).items():
        path, rows = root / name, [{"text": text} for text in texts]
        if path.suffix == ".parquet":
            write_rows(path, texts)
        else:
            forms = {".txt": "\n".join([*texts, ""]), ".json": json.dumps(rows, indent=1)}
            path.write_text(forms.get(path.suffix, jsonl(texts).decode()))
    with pytest.raises(trainio.DataError, match=r"(?s)(all|same) rows.*read twice"):
        tokenize(root)


def test_files_that_only_begin_alike_are_read(tokenize, tmp_path):
    (root := tmp_path / "set").mkdir()
    files = {"a.jsonl": jsonl([*ROWS, "a"]), "b.jsonl": jsonl([*ROWS, "b"])}
    files |= {"c.txt": b"Title\n", "d.txt": b"Title\nBody\n", "e.jsonl": b"", "f.jsonl": b""}
    files |= {"g.jsonl": b"broken\n", "h.jsonl": b"also broken\n"}
    for name, content in files.items():
        (root / name).write_bytes(content)
    assert tokenize(root, on_bad_row="skip").num_documents == 2 * 3001 + 3


def test_both_commands_take_the_flags(tmp_path):
    chats = EXAMPLE_CHATS.read_text().splitlines(keepends=True)[:6]
    for number, name in enumerate(["a/train", "a/test", "b/train", "b/test"]):
        (path := tmp_path / "set" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        rows = [json.loads(chat) | {"text": name} for chat in chats[: number + 1]]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = [tmp_path / "set", "--tokenizer", EXAMPLE_TOKENIZER, "--subset", "b"]
    pack = ["pack", *common, "--pack-size", 4096, "-o", tmp_path / "a.parquet"]
    assert "--split train" in cli(*pack).stderr
    assert cli_report(*pack, "--split", "train")["num_rows"] == 3
    done = cli("tokenize", *common, "--split", "test", "-o", tmp_path / "out")
    assert "4 documents" in done.stdout and f"`{tmp_path}/set/b/test.jsonl`" in done.stdout
