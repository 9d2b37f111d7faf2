"""Rows that a program holds give the packs and tokens of the same rows in JSON lines."""

import datetime
import itertools
import sqlite3
import subprocess
import sys

import numpy as np
import pytest

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, oracle, write_jsonl
from support.mixes import chats, read_jsonl
from support.packs import read_packs

datasets, pandas, polars, pyarrow = map(oracle, ["datasets", "pandas", "polars", "pyarrow"])
ROWS = [
    row | {"text": row["messages"][1]["content"] + ' é\u2028北"\\\t\r\x01'}
    for row in chats("a", 2500)
]
OPTIONS = {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512, "shape": "messages"}


class OnlyAStream:
    def __init__(self, rows):
        self.__arrow_c_stream__ = pyarrow.Table.from_pylist(rows).__arrow_c_stream__


HOLDERS = {
    "list": list,
    "generator": lambda rows: (row for row in rows),
    "Dataset": datasets.Dataset.from_list,
    "Dataset for torch": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "IterableDataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(3),
    "DatasetDict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "pandas": pandas.DataFrame,
    "pandas from Arrow": lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(),
    "pandas Series": pandas.Series,
    "Polars": polars.DataFrame,
    "lazy Polars": polars.LazyFrame,
    "Table": pyarrow.Table.from_pylist,
    "sliced Table": lambda rows: pyarrow.Table.from_pylist(rows[:7] + rows).slice(7),
    "RecordBatchReader": lambda rows: pyarrow.Table.from_pylist(rows).to_reader(100),
    "stream": OnlyAStream,
}


def packs_of(rows, output, **options):
    trainio.pack(rows, output, **OPTIONS | options)
    return read_packs(output)


def tokens_of(rows, output):
    [prefix] = trainio.tokenize(rows, output, tokenizer=EXAMPLE_TOKENIZER).prefixes
    file = trainio.TokenFile(prefix)
    return file.tokens.tolist(), file.sequence_lengths.tolist()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    file = write_jsonl(folder / "rows.jsonl", ROWS)
    return packs_of(file, folder / "out.parquet"), tokens_of(file, folder / "out")


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_each_kind_gives_the_result_of_json_lines(hold, expected, tmp_path):
    assert packs_of(hold(ROWS), tmp_path / "out.parquet") == expected[0]
    assert tokens_of(hold(ROWS), tmp_path / "out") == expected[1]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("hold", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_chats_with_tools_and_reasoning_keep_their_meaning(hold, tmp_path):
    rows = hold([{"tools": None} | row for row in read_jsonl(EXAMPLE_CHATS)])
    found = packs_of(rows, tmp_path / "a.parquet", pack_size=1024)
    assert found == packs_of(EXAMPLE_CHATS, tmp_path / "b.parquet", pack_size=1024)


FROM_ARROW = {
    "streaming": lambda table: datasets.Dataset(table).to_iterable_dataset(),
    "mapped stream": lambda table: datasets.Dataset(table).to_iterable_dataset().map(dict),
    "transform": lambda table: datasets.Dataset(table).with_transform(dict),
    "pandas": lambda table: table.to_pandas(),
    "pandas on Arrow": lambda table: table.to_pandas(types_mapper=pandas.ArrowDtype),
    "Polars": polars.from_arrow,
    "lazy Polars": lambda table: polars.from_arrow(table).lazy(),
}


@pytest.mark.parametrize("hold", FROM_ARROW.values(), ids=FROM_ARROW)
def test_the_nulls_that_arrow_adds_are_not_trained(hold, tmp_path):
    def call(arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        reply = {"role": "assistant", "content": "", "tool_calls": calls, "name": None}
        return {"messages": [{"role": "user", "content": "Go."}, reply], "z": None, "y": []}

    rows = [call({"city": "Paris", "n": 3}), call({"x": 1.5})]
    found = packs_of(hold(pyarrow.Table.from_pylist(rows)), tmp_path / "a.parquet")
    assert found == packs_of(rows, tmp_path / "b.parquet")


def test_a_dataset_keeps_its_selection_order_and_transform(tmp_path):
    def shout(batch):
        return {"text": [text.upper() for text in batch["text"]]}

    chosen = datasets.Dataset.from_list(ROWS).shuffle(seed=1).select(range(5, 1500))
    chosen = chosen.filter(lambda row: len(row["text"]) % 2)
    for name, dataset in {"plain": chosen, "upper": chosen.with_transform(shout)}.items():
        file = write_jsonl(tmp_path / f"{name}.jsonl", dataset)
        assert tokens_of(dataset, tmp_path / name) == tokens_of(file, tmp_path / f"{name}-file")


def test_a_dataset_dict_asks_for_its_split(expected, tmp_path):
    parts = {"train": ROWS, "test": ROWS[:3]}
    splits = datasets.DatasetDict({it: datasets.Dataset.from_list(parts[it]) for it in parts})
    with pytest.raises(trainio.UsageError, match=r"(?s)several splits.*train, test"):
        packs_of(splits, tmp_path / "out.parquet")
    assert packs_of(splits, tmp_path / "out.parquet", split="train") == expected[0]


def test_rows_are_known_by_their_content(tmp_path):
    output = tmp_path / "out.parquet"
    assert not trainio.pack(pyarrow.Table.from_pylist(ROWS), output, **OPTIONS).cached
    assert trainio.pack(HOLDERS["RecordBatchReader"](ROWS), output, **OPTIONS).cached
    with pytest.raises(trainio.ExistsError, match="other input"):
        trainio.pack(pyarrow.Table.from_pylist(ROWS[:-1] + ROWS[:1]), output, **OPTIONS)


def test_paths_and_rows_can_be_listed_together(expected, tmp_path):
    file = write_jsonl(tmp_path / "middle.jsonl", ROWS[100:200])
    inputs = [ROWS[:100], file, pandas.DataFrame(ROWS[200:])]
    assert packs_of(inputs, tmp_path / "out.parquet") == expected[0]


def test_a_column_of_paths_is_paths(expected, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    assert packs_of(pandas.Series([str(file)]), tmp_path / "out.parquet") == expected[0]


@pytest.mark.parametrize("job", [packs_of, tokens_of])
@pytest.mark.parametrize("error", [KeyError("the shelf is empty"), KeyboardInterrupt()])
def test_an_iterable_that_raises_leaves_nothing(job, error, tmp_path):
    def rows():
        yield from ROWS * 3
        raise error

    with pytest.raises(type(error)) as raised:
        job(rows(), tmp_path / "out.parquet")
    assert raised.value is error
    assert not list(tmp_path.iterdir())


def test_an_arrow_stream_that_fails_gives_its_cause(tmp_path):
    batch = pyarrow.RecordBatch.from_pylist(ROWS)

    def batches():
        yield batch
        raise ValueError("the shelf is empty")

    stream = pyarrow.RecordBatchReader.from_batches(batch.schema, batches())
    with pytest.raises(trainio.DataError, match="the shelf is empty"):
        packs_of(stream, tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())


def test_rows_are_read_on_the_callers_thread(tmp_path):
    cursor = sqlite3.connect(":memory:").execute("select 'one' union all select 'two'")
    assert len(tokens_of(({"text": text} for (text,) in cursor), tmp_path / "out")[1]) == 2


def test_missing_values_and_other_types(tmp_path):
    rows = [{"instruction": "Add.", "input": it, "output": "4"} for it in ("2+2", None)]
    frame = pandas.DataFrame(rows).assign(day=datetime.date(2020, 1, 1), score=[np.nan, 1])
    frame = frame.assign(raw=b"\xff", took=datetime.timedelta(1))
    found = packs_of(frame, tmp_path / "a.parquet", shape=None)
    assert found == packs_of(rows, tmp_path / "b.parquet", shape=None)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a"}, {"text": b"\xff"}], "<rows>:2"),
        ([[{"role": "user", "content": "a"}]] * 2, "lists of messages"),
        ([{"text": "a"}, {"text": 5}], "<rows>:2"),
        ([{"text": "a"}, "b"], "<rows>:2"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns"),
        (pandas.DataFrame({"text": []}), "no rows"),
        (iter([]), "no input"),
    ],
)
def test_bad_rows_are_named(rows, message, tmp_path):
    with pytest.raises(trainio.TrainioError, match=message):
        tokens_of(rows, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_long_stream_is_not_held_in_memory(tmp_path):
    script = f"""
import trainio
rows = ({{"text": "yes", "other": str(n) * 10_000}} for n in range(10_000))
trainio.tokenize(rows, {str(tmp_path / "out")!r}, tokenizer={str(EXAMPLE_TOKENIZER)!r}, workers=2)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
    peak_kb = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert int(peak_kb) < 200_000  # The rows are 390 MB.


def test_a_wrong_tokenizer_stops_an_endless_stream(tmp_path):
    with pytest.raises(trainio.NotFoundError, match="absent"):
        packs_of(itertools.cycle(ROWS), tmp_path / "out.parquet", tokenizer=tmp_path / "absent")
