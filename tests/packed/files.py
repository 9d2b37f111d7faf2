"""Packed files written by NumPy and pyarrow, as other programs write them."""

import pickle
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EOS = 9
# Each sample is its ids, and whether each is a target.
SMALL = [
    [([6, 7, 8, 6, 9], [0, 0, 0, 1, 1]), ([4, 5, 9], [0, 1, 1])],
    [([1, 2, 3, 9], [0, 0, 1, 1])],
]


def random_packs(num_packs, *, max_length=30, vocab_size=150_000, seed=0):
    random = np.random.default_rng(seed)

    def sample():
        length = random.integers(2, max_length)
        ids = random.integers(0, vocab_size, length)
        return ids.tolist(), [0, *random.integers(0, 2, length - 1).tolist()]

    return [[sample() for _ in range(random.integers(1, 5))] for _ in range(num_packs)]


def nemo_row(pack):
    return {
        "input_ids": [token for ids, _ in pack for token in ids],
        "loss_mask": [flag for _, mask in pack for flag in [*mask[1:], 0]],
        "seq_start_id": list(accumulate((len(ids) for ids, _ in pack[:-1]), initial=0)),
    }


def hf_row(pack):
    pairs = [pair for sample in pack for pair in zip(*sample, strict=True)]
    return {
        "input_ids": [token for token, _ in pairs],
        "labels": [token if flag else -100 for token, flag in pairs],
        "seq_lengths": [len(ids) for ids, _ in pack],
    }


def write_npy(path, rows, protocol=4):
    array = np.empty(len(rows), object)
    array[:] = rows
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        pickle.dump(array, file, protocol)
    return path


def write_parquet(path, rows, schema=None, **options):
    pq.write_table(pa.Table.from_pylist(rows, schema), path, **options)
    return path


def plain(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}
