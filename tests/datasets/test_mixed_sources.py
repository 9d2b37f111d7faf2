"""A folder or glob of token files is refused if it repeats data, lacks shards or mixes splits."""

import pickle
import shutil

import numpy as np
import pytest

import trainio
from support import EXAMPLE_TOKENIZER, corpora, write_jsonl
from trainio.errors import DataError, UsageError


def build(paths):
    paths = paths if isinstance(paths, list | dict) else str(paths)
    return trainio.build_datasets("gpt", paths, seq_length=8, split="1,0,0")[0]


def write(folder, name, *seeds, dtype=np.int32):
    """A file without a sidecar, as Megatron writes it, with the documents of each seed."""
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    documents = [document for seed in seeds for document in corpora.texts(20, seed=seed)]
    return corpora.write_corpus(folder / name, documents, dtype)


@pytest.fixture
def tokenize(tmp_path):
    """Tokenizes one input into the folder `q`, and returns the prefix."""
    rows = [
        {"text": f"Line {n} is here. It has {n * n} boats.", "title": f"T{n}"} for n in range(600)
    ]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)

    def tokenize(name, **options):
        output = tmp_path / "q" / name
        return trainio.tokenize(source, output, tokenizer=EXAMPLE_TOKENIZER, **options).prefixes[0]

    return tokenize


@pytest.mark.parametrize("pattern", ["q", "q/*", "q/*.idx"])
def test_shards_with_their_merge(tokenize, tmp_path, pattern):
    shards = [tokenize(f"s{n}", shard=f"{n}/3") for n in range(3)]
    length = len(build(tmp_path / pattern))
    trainio.merge(shards, tmp_path / "q" / "all")
    with pytest.raises(DataError, match=r"s0_text_document` and `.*all` overlap") as caught:
        build(tmp_path / pattern)
    assert "one by one" in caught.value.hint
    assert len(build(tmp_path / "q" / "s*")) == len(build(tmp_path / "q" / "all")) == length


@pytest.mark.parametrize(
    "others",
    [
        [{"split_sentences": True}],
        [{"append_eod": True}],
        [{"dtype": "int32"}],
        [{"shard": "0/2", "append_eod": True}, {"shard": "1/2", "append_eod": True}],
    ],
)
def test_the_same_text_tokenized_in_two_ways(tokenize, tmp_path, others):
    tokenize("a")
    for number, options in enumerate(others):
        tokenize(f"b{number}", **options)
    with pytest.raises(DataError, match="read twice"):
        build(tmp_path / "q")


def test_two_keys_of_one_input_are_different_text(tokenize, tmp_path):
    tokenize("a", json_keys=["text", "title"])
    assert len(build(tmp_path / "q")) > len(build(tmp_path / "q" / "a_text_document"))


def test_missing_shards_are_named_and_a_list_says_that_they_are_meant(tokenize, tmp_path):
    shards = [tokenize(f"s{n}", shard=f"{n}/4") for n in (0, 2)]
    with pytest.raises(DataError, match=r"one of 4 shards, .* lacks 2 of them: `1/4`, `3/4`"):
        build(tmp_path / "q")
    assert len(build(shards[0])) < len(build(shards))
    (tmp_path / "run.toml").write_text(
        'kind = "gpt"\npaths = "q/s*"\nseq_length = 8\nmicro_batch_size = 1\n'
    )
    with pytest.raises(DataError, match="lacks 2"):
        trainio.RunFile(tmp_path / "run.toml").loader()


def test_an_inner_list_is_the_source_that_its_folder_is(tmp_path):
    """So a run that began on a folder which is now refused can go on."""
    files, other = [write(tmp_path, f"q/{n}", n) for n in range(3)], write(tmp_path, "other", 9)
    by_folder, by_list = (build([3, it, 1, other]) for it in (str(tmp_path / "q"), files))
    assert by_list.identity() == by_folder.identity()
    by_list = pickle.loads(pickle.dumps(by_list))
    assert (by_list.batch(range(9))["tokens"] == by_folder.batch(range(9))["tokens"]).all()


@pytest.mark.parametrize("kind", ["copy", "link", "copy without its sidecar"])
def test_the_same_file_twice(tokenize, tmp_path, kind):
    prefix, second = tokenize("a"), tmp_path / "q" / "backup" / "b"
    second.parent.mkdir()
    for ending in [".bin", ".idx", ".trainio.json"][: 2 if "sidecar" in kind else 3]:
        if kind == "link":
            second.with_suffix(ending).symlink_to(prefix + ending)
        else:
            shutil.copy(prefix + ending, second.with_suffix(ending))
    with pytest.raises(DataError, match=r"a_text_document` and `.*backup/b` .* read twice"):
        build(tmp_path / "q")
    assert len(build([[prefix, second]])) >= 2 * len(build(prefix))


@pytest.mark.parametrize("seeds", [(1,), (3,), (1, 2, 3)])
def test_another_programs_merge_with_a_part_or_in_another_type(tmp_path, seeds):
    write(tmp_path, "q/all", 1, 2, 3)
    write(tmp_path, "q/part", *seeds, dtype=np.uint16)
    write(tmp_path, "q/other", 4)
    with pytest.raises(DataError, match=r"q/part`.* read twice"):
        build(tmp_path / "q")


def test_our_merge_of_unrelated_files_with_one_from_its_middle(tmp_path):
    inputs = [write(tmp_path, name, seed) for seed, name in enumerate(["a", "q/b", "c"])]
    trainio.merge(inputs, tmp_path / "q" / "all")
    with pytest.raises(DataError, match=r"q/b` and `.*q/all` overlap"):
        build(tmp_path / "q")


def test_files_that_only_start_alike_are_read(tmp_path):
    write(tmp_path, "q/a", 1, 2)
    write(tmp_path, "q/b", 1, 3)
    assert len(build(tmp_path / "q")) > len(build(tmp_path / "q" / "a"))


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("web_train_text_document web_valid_text_document", "mix training data"),
        ("train/0 train/1 test/0", r"\(`train/0`, `train/1`\) with .* \(`test/0`\)"),
        ("Train0 dev", "mix training data"),
        ("web web_val", "mix training data"),
        ("chats chats_eval", "mix training data"),
        ("web web_dev", "mix training data"),
        ("web dev_web", "mix training data"),
        ("web_text_document dev_text_document", "mix training data"),
        ("train/x valid/x_train_dist", "mix training data"),
        ("train/a val_test/a", "mix training data"),
        ("web testset", "mix training data"),
        ("w-00000-of-00003_text_document w-00002-of-00003_text_document", "lacks 1 .*`1/3`"),
        ("w-00002-of-00002", "`1/2`"),
        ("en/w-0-of-2 en/w-1-of-2 de/w-0-of-2", "de/w-0-of-2` is one of 2"),
        ("w-00000-of-00001 w", "two divisions"),
        ("w_text_document w_text_sentence", "by document and by sentence"),
        ("w-00001-of-00002 w-00002-of-00002", None),
        ("node0/w-0-of-2 node1/w-1-of-2", None),
        ("valid_0 valid_1", None),
        ("web dev_blogs contest pytest_docs", None),
        ("test/train_0 test/train_1", None),
    ],
)
def test_other_programs_files_are_known_by_their_names(tmp_path, names, cause):
    files = [write(tmp_path / "q", name, seed) for seed, name in enumerate(names.split())]
    named = build([sorted(files)])
    if cause is None:
        assert build(tmp_path / "q").identity() == named.identity()
    else:
        with pytest.raises(DataError, match=cause):
            build(tmp_path / "q")


def test_a_training_folder_that_holds_the_validation_file(tmp_path):
    files, folder = [write(tmp_path, f"q/{n}", n) for n in range(3)], str(tmp_path / "q")
    with pytest.raises(DataError, match=r"holds `.*q/2`, which is also validation"):
        trainio.build_datasets("gpt", {"train": folder, "validation": files[2]}, seq_length=8)
    for train, valid in (([files], files[2]), (folder, folder)):
        built = trainio.build_datasets("gpt", {"train": train, "validation": valid}, seq_length=8)
        assert len(built[0]) == len(build(folder))


def test_a_file_that_is_named_and_also_in_a_given_folder(tmp_path):
    files, folder = [write(tmp_path, f"q/{n}", n) for n in range(2)], str(tmp_path / "q")
    for paths in ([folder, files[0]], [f"{files[1]}.idx", f"{folder}/*"]):
        with pytest.raises(DataError, match="read twice"):
            build([paths])
    assert len(build([[folder, write(tmp_path, "other", 9)]])) > len(build(folder))
    assert len(build([[files[0], files[0]]])) > len(build(files[0]))


def test_a_dict_of_weights_is_an_error(texts):
    weights = {texts[0]: 3, texts[1]: 1}
    for paths in (weights, {"train": weights}, [weights], set(texts), [[3, texts[0]]], [[]]):
        with pytest.raises(UsageError):
            trainio.build_datasets("gpt", paths, seq_length=8)
