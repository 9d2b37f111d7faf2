"""Arrow files, `save_to_disk` folders and workbooks, as the real programs write them."""

import datetime

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle, write_jsonl
from support.mixes import chats
from support.packs import marked, read_packs

datasets, pandas, polars, pyarrow = map(oracle, ["datasets", "pandas", "polars", "pyarrow"])
openpyxl = oracle("openpyxl")
ROWS = chats("a", 1500)
PAIRS = [
    {"question": f"{user['content']}\n é, 北 <b>&", "answer": reply["content"]}
    for user, reply in (row["messages"] for row in ROWS[:300])
]


@pytest.fixture
def packs_of(tmp_path):
    def run(source, **options):
        if isinstance(source, list):
            source = write_jsonl(tmp_path / "rows.jsonl", source)
        output = tmp_path / "out" / "packs.parquet"
        options |= {"tokenizer": EXAMPLE_TOKENIZER, "pack_size": 512, "overwrite": True}
        trainio.pack(source, output, **options)
        return read_packs(output)

    return run


def write_stream(path):
    table = pyarrow.Table.from_pylist(ROWS)
    with pyarrow.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 100)


WRITERS = {
    "pandas": lambda path: pandas.DataFrame(ROWS).to_feather(path),
    "zstd": lambda path: pandas.DataFrame(ROWS).to_feather(path, compression="zstd"),
    "Polars": lambda path: polars.DataFrame(ROWS).write_ipc(path),
    "Polars stream": lambda path: polars.DataFrame(ROWS).write_ipc_stream(path),
    "stream": write_stream,
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_an_arrow_file_gives_its_rows_and_a_cut_one_is_refused(write, packs_of, tmp_path):
    write(file := tmp_path / "rows.arrow")
    assert packs_of(file) == packs_of(ROWS)
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(trainio.DataError, match="cut off"):
        packs_of(file)


def test_joined_streams_are_refused(packs_of, tmp_path):
    write_stream(file := tmp_path / "rows.arrow")
    file.write_bytes(2 * file.read_bytes())
    with pytest.raises(trainio.DataError, match="several files"):
        packs_of(file)


def test_a_saved_dataset_is_read_without_the_files_that_map_leaves(packs_of, tmp_path):
    folder = tmp_path / "saved"
    dataset = datasets.Dataset.from_list(ROWS).shuffle(seed=0)
    dataset.save_to_disk(folder, num_shards=3)
    datasets.load_from_disk(folder).map(lambda _: {"extra": 1}).shuffle(seed=1)
    assert list(folder.glob("cache-*.arrow"))
    assert packs_of(folder) == packs_of(dataset.to_list())

    next(folder.glob("data-00001*")).unlink()
    with pytest.raises(trainio.DataError, match="data-00001"):
        packs_of(folder)


def test_a_saved_dataset_dict_asks_for_its_split(packs_of, tmp_path):
    parts = {"easy": ROWS[:50], "hard": ROWS[50:]}
    splits = datasets.DatasetDict({it: datasets.Dataset.from_list(parts[it]) for it in parts})
    splits.save_to_disk(folder := tmp_path / "saved")
    with pytest.raises(trainio.TrainioError, match=r"easy.*hard"):
        packs_of(folder)
    assert packs_of(folder, split="easy") == packs_of(folder / "easy") == packs_of(ROWS[:50])


@pytest.mark.parametrize("options", [{}, {"index": False}, {"startrow": 2, "startcol": 1}])
def test_a_sheet_from_pandas_gives_its_rows(options, packs_of, tmp_path):
    pandas.DataFrame(PAIRS).to_excel(file := tmp_path / "rows.xlsx", **options)
    assert packs_of(file) == packs_of(PAIRS)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_several_sheets_of_data_asks_which(packs_of, tmp_path):
    table = [["question", "answer"], *(list(it.values()) for it in PAIRS)]
    file = workbook(tmp_path / "rows.xlsx", first=table[:5], second=table)
    with pytest.raises(trainio.DataError, match=r"(?s)`first`, `second`.*`sheet`"):
        packs_of(file)
    with pytest.raises(trainio.DataError, match="no sheet `third`"):
        packs_of(file, sheet="third")
    assert not (tmp_path / "out").exists()
    assert packs_of(file, sheet="second") == packs_of(PAIRS)


def test_cells_are_text_and_rows_keep_their_numbers(packs_of, tmp_path):
    values = {
        "1234567890123456": 1234567890123456,
        "0.3": 0.1 + 0.2,
        "007": "007",
        "2024-02-29": datetime.date(2024, 2, 29),
    }
    rows = [["A title"], [], ["question", "answer"], *(["Say it.", it] for it in values.values())]
    [pack] = packs_of(workbook(tmp_path / "rows.xlsx", data=rows))
    shown = trainio.show(tmp_path / "out" / "packs.parquet").samples
    by_line = {it["line"]: marked(sample) for it, sample in zip(shown, pack, strict=True)}
    for line, text in enumerate(values, 4):
        assert f"«{text}<" in by_line[line]


@pytest.mark.parametrize("cell", ["#N/A", "=1+1"])
def test_an_error_or_a_formula_without_a_result_is_a_bad_row(cell, packs_of, tmp_path):
    file = workbook(tmp_path / "rows.xlsx", data=[["question", "answer"], ["a", "b"], ["c", cell]])
    with pytest.raises(trainio.DataError, match=r"rows\.xlsx\D*3"):
        packs_of(file)


def test_side_notes_do_not_make_titles_of_the_first_rows(packs_of, tmp_path):
    rows = [[f"Row {at}.", *["a note"] * (at % 10 == 5)] for at in range(200)]
    file = workbook(tmp_path / "rows.xlsx", data=[["text"], *rows])
    assert packs_of(file) == packs_of([{"text": row[0]} for row in rows])
