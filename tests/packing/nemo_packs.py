"""Prints NeMo's packs for each case in a JSON file. Runs in NeMo's environment."""

import json
import sys
from pathlib import Path

import numpy as np
from nemo.utils import sequence_packing_utils as nemo


def packs(lengths, pack_size, algorithm, seed):
    # Each sample is made of its own number, so a pack's tokens tell which samples it holds.
    samples = [
        {"input_ids": [number] * (length + 1), "loss_mask": [True] * (length + 1)}
        for number, length in enumerate(lengths)
    ]
    np.random.seed(seed)
    sequences, histogram = nemo.create_hist(samples, pack_size)
    assignments, _ = nemo.create_packing_strategy(histogram, pack_size, algorithm)
    filled = nemo.fill_packing_strategy(assignments, sequences, pack_size, -1)
    return [[pack["input_ids"][start] for start in pack["seq_start_id"]] for pack in filled]


print(json.dumps([packs(*case) for case in json.loads(Path(sys.argv[1]).read_text())]))
