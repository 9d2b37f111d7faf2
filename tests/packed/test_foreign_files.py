"""Opening what other programs wrote, sound or not."""

import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from packed.files import SMALL, hf_row, nemo_row, plain, random_packs, write_npy, write_parquet

import trainio

PACKS = random_packs(60)


def read(path, order=None):
    dataset = trainio.PackedDataset(path, style="hf")
    rows = [plain(dataset[index]) for index in order or range(len(dataset))]
    for row in rows:
        assert row.pop("position_ids") == [at for n in row["seq_lengths"] for at in range(n)]
    return rows


SPELLINGS = {
    "ints": lambda key, values: values,
    "bools": lambda key, values: list(map(bool, values)) if key == "loss_mask" else values,
    "floats": lambda key, values: [*map(float, values[:-1]), False] if "mask" in key else values,
    "scalars": lambda key, values: list(np.array(values, bool if "mask" in key else np.int64)),
    "arrays": lambda key, values: np.array(values, np.float32 if "mask" in key else ">i4"),
    "tuples": lambda key, values: tuple(values),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("protocol", range(6))
def test_npy_in_every_protocol_and_spelling(tmp_path, protocol, spelling):
    spell = SPELLINGS[spelling]
    rows = [{key: spell(key, values) for key, values in nemo_row(p).items()} for p in PACKS]
    assert read(write_npy(tmp_path / "a.npy", rows, protocol)) == list(map(hf_row, PACKS))


@pytest.mark.parametrize("protocol", [3, 4])
@pytest.mark.parametrize("num_packs", [0, 1, 1001, 2500])
def test_npy_across_batches_and_frames_with_shared_objects(tmp_path, protocol, num_packs):
    packs = random_packs(num_packs)
    rows = list(map(nemo_row, packs))
    for at in range(7, num_packs, 7):
        packs[at] = packs[at // 2]
        rows[at] = rows[at // 2] if at % 2 else dict(rows[at // 2])
    assert read(write_npy(tmp_path / "a.npy", rows, protocol)) == list(map(hf_row, packs))


def test_a_pickle_is_never_run(tmp_path):
    made = tmp_path / "made"

    class MakesAFolder:
        def __reduce__(self):
            return made.mkdir, ()

    row = nemo_row(SMALL[0])
    path = write_npy(tmp_path / "a.npy", [row | {"extra": MakesAFolder()}])
    assert read(path) == [hf_row(SMALL[0])]
    assert not made.exists()
    np.load(path, allow_pickle=True)
    assert made.exists()


@pytest.mark.parametrize(
    ("ids", "mask", "options"),
    [
        (pa.int64(), pa.int8(), {"row_group_size": 25}),
        # With these, pyarrow writes a page that has no values.
        (pa.int32(), pa.bool_(), {"data_page_size": 64, "write_batch_size": 7}),
        (
            pa.int32(),
            pa.int8(),
            {"data_page_version": "1.0", "data_page_size": 64, "write_batch_size": 7},
        ),
        (pa.uint32(), pa.float32(), {"data_page_version": "2.0", "data_page_size": 64}),
        (pa.int64(), pa.float64(), {"compression": "zstd", "use_dictionary": False}),
    ],
)
def test_bridge_parquet_in_any_order(tmp_path, ids, mask, options):
    types = {"seq_start_id": ids, "loss_mask": mask, "input_ids": ids}
    table = pa.Table.from_pylist(list(map(nemo_row, PACKS))).select(list(types))
    schema = pa.schema({key: pa.large_list(item) for key, item in types.items()})
    path = write_parquet(tmp_path / "a.parquet", table.cast(schema).to_pylist(), schema, **options)
    order = [*range(60), *range(0, 60, 3), *np.random.default_rng(0).integers(0, 60, 200)]
    assert read(path, order) == [hf_row(PACKS[index]) for index in order]


def test_a_folder_or_glob_is_read_in_the_order_of_names(tmp_path):
    packs = random_packs(140)
    for number, pack in enumerate(packs):
        write_parquet(tmp_path / f"{number:03}.{'pq' if number % 2 else 'parquet'}", [hf_row(pack)])
    (tmp_path / "000.json").write_text("{}")
    assert read(tmp_path) == list(map(hf_row, packs))
    assert read(tmp_path / "00*") == list(map(hf_row, packs[:10]))
    write_parquet(tmp_path / "other.parquet", [nemo_row(packs[0])])
    with pytest.raises(trainio.DataError, match="differ in their format"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("masks", "labels"),
    [
        ({}, [-100, 2, 3, -100, 5]),
        ({"completion_mask": [1, 0, 1, 1, 1]}, [-100, -100, 3, -100, 5]),
        (
            {"completion_mask": [1, 0, 1, 1, 1], "assistant_masks": [1, 1, 1, 1, 0]},
            [-100, -100, 3, -100, -100],
        ),
    ],
)
def test_trl_masks_stand_in_for_labels(tmp_path, masks, labels):
    row = {"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [3, 2]}
    assert read(write_parquet(tmp_path / "a.parquet", [row | masks])) == [row | {"labels": labels}]


@pytest.mark.parametrize("write", [write_npy, write_parquet])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"loss_mask": [1, 1]}, "4 tokens, but a mask of length 2"),
        ({"loss_mask": [0, 2, 1, 0]}, r"`loss_mask\[1\]` is 2"),
        ({"loss_mask": [0, 0.5, 1, 0]}, "fraction|0.5"),
        ({"input_ids": [1, -2, 3, 9]}, r"`input_ids\[1\]` is -2"),
        ({"input_ids": [1, None, 3, 9]}, "null|None"),
        ({"seq_start_id": [1]}, "no sample starts at its first token"),
        ({"seq_start_id": [0, 3, 2]}, "sample 1 starts at token 3 and ends at 2"),
        ({"seq_start_id": [0, 4]}, "sample 1 starts at token 4 and ends at 4"),
    ],
)
def test_a_bad_pack_is_named_with_its_cause(tmp_path, write, change, cause):
    path = write(tmp_path / "a", [nemo_row(SMALL[0]), nemo_row(SMALL[1]) | change])
    with pytest.raises(trainio.DataError, match=f"a`, pack 1: .*({cause})"):
        read(path)


def test_other_kinds_of_file_say_what_they_hold(tmp_path):
    np.save(tmp_path / "numbers.npy", np.arange(4))
    (tmp_path / "empty.npy").touch()
    shifted = {"input_ids": [1, 2], "labels": [2, -100], "seq_lengths": [2]}
    for path, cause in [
        (tmp_path / "numbers.npy", "not a packed file: its header"),
        (tmp_path / "empty.npy", "neither"),
        (write_npy(tmp_path / "keys.npy", [{"ids": [1]}]), "no `input_ids`; found `ids`"),
        (write_parquet(tmp_path / "text.parquet", [{"text": "a"}]), "its columns are `text`"),
        (write_parquet(tmp_path / "shifted.parquet", [shifted]), "id 1, but label 2"),
    ]:
        with pytest.raises(trainio.DataError, match=cause):
            read(path)


@pytest.mark.parametrize("write", [write_npy, write_parquet])
def test_damage_is_an_error_and_never_a_panic(tmp_path, capfd, write):
    path = write(tmp_path / "a", list(map(nemo_row, PACKS[:3])))
    whole = path.read_bytes()

    def replace(content):
        path.unlink()  # Some file systems sync a file that is written over.
        path.write_bytes(content)

    num_refused = 0
    for at in range(len(whole)):
        replace(whole[:at])
        with pytest.raises(trainio.DataError):
            read(path)
        for byte in (0xFF, whole[at] ^ 1):
            replace(whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                read(path)
            except (trainio.DataError, trainio.UnsupportedError):
                num_refused += 1
    assert num_refused > len(whole) // 4
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("write", [write_npy, partial(write_parquet, row_group_size=1500)])
def test_a_large_file_is_not_loaded(tmp_path, write):
    """NVIDIA-NeMo/Nemotron issue 71: loading a large `.npy` runs out of memory."""
    ids, mask = list(range(70_000, 74_096)), [1.0] * 4096
    rows = [{"input_ids": ids[:], "loss_mask": mask[:], "seq_start_id": [0]} for _ in range(1500)]
    path = write(tmp_path / "a", rows)
    script = """
import ctypes, re, sys, trainio
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
open_dataset = trainio.PackedDataset
# How much of the extension's own code gets mapped depends on the page cache, so map it all first.
for start, end in re.findall(r"(\\w+)-(\\w+) r.*trainio/_native", open("/proc/self/maps").read()):
    for page in range(int(start, 16), int(end, 16), 4096):
        ctypes.string_at(page, 1)
before = peak()
assert sum(len(item["input_ids"]) for item in open_dataset(sys.argv[1], style="hf")) == 1500 * 4096
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", script, path]))
    assert growth < 1500 * 4096 * 4, "less than the ids alone, as int32"
