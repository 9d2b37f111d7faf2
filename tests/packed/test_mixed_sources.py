"""What may stand for the paths of packed files, and which folders and globs are refused."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packed.files import hf_row, random_packs, write_parquet

import trainio
from support import EXAMPLE_TOKENIZER, oracle, write_jsonl
from trainio.errors import DataError, UsageError


def foreign(path, *seeds):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [hf_row(pack) for seed in seeds for pack in random_packs(3, seed=seed)]
    return write_parquet(path, rows)


@pytest.mark.parametrize("pattern", ["", "*", "*.parquet"])
def test_a_training_file_with_its_validation_file_whatever_their_names(pack, tmp_path, pattern):
    report = pack("hf", "a", valid_fraction=0.3, valid_output=tmp_path / "b.parquet")
    with pytest.raises(DataError, match=r"training data \(`a.parquet`\) .* \(`b.parquet`\)") as it:
        trainio.PackedDataset(tmp_path / pattern)
    assert "one by one" in it.value.hint
    total = report.num_packs + report.valid.num_packs
    assert len(trainio.PackedDataset([report.output, report.valid_output])) == total
    assert trainio.inspect(tmp_path / pattern).num_packs == total
    assert trainio.verify(tmp_path / pattern).ok and trainio.show(tmp_path / pattern).samples


def test_a_run_file_and_a_data_module_refuse_that_folder_too(pack, tmp_path):
    pack("hf", "p/a", valid_fraction=0.3, valid_output=tmp_path / "p" / "b.parquet")
    (tmp_path / "run.toml").write_text('kind = "packed"\npaths = "p"\nmicro_batch_size = 1\n')
    with pytest.raises(DataError, match="mix training data"):
        trainio.inspect(tmp_path / "run.toml")
    oracle("lightning")
    with pytest.raises(DataError, match="mix training data"):
        oracle("trainio.lightning").PackedFineTuningDataModule(tmp_path / "p")


def test_a_training_folder_that_holds_the_file_given_for_validation(tmp_path):
    files = [foreign(tmp_path / "p" / f"{n}.parquet", n) for n in range(2)]
    run = tmp_path / "run.toml"
    run.write_text(
        'kind = "packed"\npaths = {train = "p", validation = "p/1.parquet"}\nmicro_batch_size = 1\n'
    )
    oracle("lightning")
    module = oracle("trainio.lightning").PackedFineTuningDataModule
    for call in (
        lambda: trainio.inspect(run),
        trainio.RunFile(run).loader,
        lambda: module(tmp_path / "p", files[1]),
    ):
        with pytest.raises(DataError, match=r"1.parquet`, which is also validation"):
            call()


@pytest.mark.parametrize("num_rows", [2, 40])
def test_the_sides_of_files_whose_records_do_not_name_them(pack, tmp_path, num_rows):
    """With two rows of one length, both sides have the same totals."""
    for first in range(10, 50):
        rows = [{"input_ids": [first, 5, 6 + number]} for number in range(num_rows)]
        source = write_jsonl(tmp_path / "rows.jsonl", rows)
        split = {"valid_fraction": 0.4, "valid_output": tmp_path / "b.npy"}
        try:
            report = pack("nemo", "a", source, **split)
            break
        except DataError:  # Both rows fell on one side.
            continue
    for sidecar in tmp_path.glob("*.trainio.json"):
        record = json.loads(sidecar.read_text())
        del record["is_validation"]
        sidecar.write_text(json.dumps(record))
    with pytest.raises(DataError, match=r"training data \(`a.npy`\) .* \(`b.npy`\)"):
        trainio.PackedDataset(tmp_path / "*.npy")
    loader = trainio.Loader(trainio.PackedDataset(report.valid_output), micro_batch_size=1)
    assert loader.state_dict()["sampler"] == {"sampler": "evaluation"}


@pytest.mark.parametrize("kind", ["copy", "link", "rewritten", "another size", "with more rows"])
def test_the_same_data_twice(pack, chats, tmp_path, kind):
    first, second = Path(pack("hf", "a").output), tmp_path / "b.parquet"
    if kind == "copy":
        shutil.copy(first, second)
    elif kind == "link":
        second.symlink_to(first)
    elif kind == "rewritten":
        pq.write_table(pq.read_table(first), second)
    elif kind == "another size":
        pack("hf", "b", pack_size=1024)
    else:
        more = write_jsonl(tmp_path / "more.jsonl", [{"text": "One more."}])
        trainio.pack([more, chats], second, tokenizer=EXAMPLE_TOKENIZER, pack_size=768)
    with pytest.raises(DataError, match=r"a.parquet` and `.*b.parquet` .* read twice"):
        trainio.PackedDataset(tmp_path)
    assert len(trainio.PackedDataset([first, second])) > len(trainio.PackedDataset(first))


def test_another_programs_merge_beside_its_parts(tmp_path):
    for name, seeds in {"a": [1], "b": [2], "all": [1, 2]}.items():
        foreign(tmp_path / f"{name}.parquet", *seeds)
    with pytest.raises(DataError, match=r"a.parquet` and `.*all.parquet` overlap"):
        trainio.PackedDataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train-00000-of-00001 test-00000-of-00001", "mix training data"),
        ("training_4096 validation_4096", "mix training data"),
        ("train-00000-of-00003 train-00002-of-00003", "`1/3`"),
        ("train-00000-of-00001 train-00000-of-00002 train-00001-of-00002", "two divisions"),
        ("train-00000-of-00002-0123456789abcdef train-00001-of-00002-fedcba9876543210", None),
        ("chat maths", None),
    ],
)
def test_other_programs_files_are_known_by_their_names(tmp_path, names, cause):
    files = [foreign(tmp_path / f"{it}.parquet", seed) for seed, it in enumerate(names.split())]
    assert len(trainio.PackedDataset(files)) == 3 * len(files)
    if cause is None:
        assert len(trainio.PackedDataset(tmp_path)) == 3 * len(files)
    else:
        with pytest.raises(DataError, match=cause):
            trainio.PackedDataset(tmp_path)


def test_one_set_of_shards_may_come_from_several_patterns(tmp_path):
    files = [foreign(tmp_path / str(n) / f"a-{n}-of-3.parquet", n) for n in range(3)]
    assert len(trainio.PackedDataset([tmp_path / "0", tmp_path / "1" / "*", files[2]])) == 9


def test_a_file_that_is_named_and_also_in_a_given_folder(tmp_path):
    files = [foreign(tmp_path / "x" / f"{n}.parquet", n) for n in range(2)]
    with pytest.raises(DataError, match=r"1.parquet` is named, .* read twice"):
        trainio.PackedDataset([tmp_path, files[1]])
    assert len(trainio.PackedDataset([files[1], files[1]])) == 6


NOT_PATHS = {
    "dict": lambda path: {path: 0.3},
    "set": lambda path: {path},
    "bytes": str.encode,
    "list of bytes": lambda path: [path.encode()],
    "weights": lambda path: [70, path],
    "nested": lambda path: [[path]],
    "open file": io.StringIO,
    "none": lambda _: None,
    "table": lambda path: pa.table({path: [1]}),
    "data frame": lambda path: oracle("pandas").DataFrame({path: [1]}),
    "series of weights": lambda path: oracle("pandas").Series({path: 0.3}),
    "dataset": lambda path: oracle("datasets").Dataset.from_dict({"text": [path]}),
}

# These are a blend, or rows in memory.
TAKEN_BY = {"weights": {"blend"}, "nested": {"blend"}}
TAKEN_BY |= {it: {"pack", "tokenize"} for it in ("table", "data frame", "dataset")}


@pytest.mark.parametrize("kind", NOT_PATHS)
def test_other_objects_are_not_paths(tmp_path, kind):
    paths = NOT_PATHS[kind](str(foreign(tmp_path / "a.parquet", 0)))
    calls = {
        "blend": lambda: trainio.PackedDataset(paths),
        "pack": lambda: trainio.pack(
            paths, tmp_path / "b.npy", tokenizer=EXAMPLE_TOKENIZER, pack_size=99
        ),
        "tokenize": lambda: trainio.tokenize(paths, tmp_path / "b", tokenizer=EXAMPLE_TOKENIZER),
        "merge": lambda: trainio.merge(paths, tmp_path / "b"),
    }
    for name in calls.keys() - TAKEN_BY.get(kind, set()):
        with pytest.raises(UsageError, match=r"paths|no input" if kind == "none" else "paths"):
            calls[name]()


def test_any_ordered_collection_of_paths_is_taken(tmp_path):
    path = foreign(tmp_path / "a.parquet", 0)
    for paths in ((path,), tmp_path.glob("*"), np.array([str(path)]), {path: 1}.keys()):
        assert len(trainio.PackedDataset(paths)) == 3
