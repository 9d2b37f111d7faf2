"""The first-fit algorithms give NeMo's packs, in NeMo's order."""

import json
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import run_oracle_script

SHAPES = [(1, 5, 5), (9, 0, 4), (300, 7, 7), (700, 64, 64), (1500, 90, 200), (40, 3000, 4096)]
CASES = [
    (np.random.RandomState(count).randint(0, longest + 1, count).tolist(), size, algorithm, seed)
    for count, longest, size in SHAPES
    for algorithm in ("first_fit_shuffle", "first_fit_decreasing")
    for seed in (0, 2**32 - 1)
]


def our_packs(lengths, pack_size, algorithm, seed):
    plan = trainio.plan_packs(lengths, pack_size, algorithm=algorithm, seed=seed)
    return [pack.tolist() for pack in plan]


@pytest.mark.parametrize(("lengths", "pack_size", "algorithm", "seed"), CASES)
def test_packs_equal_plain_first_fit_with_numpys_generator(lengths, pack_size, algorithm, seed):
    random = np.random.RandomState(seed)
    order = sorted(lengths, reverse=algorithm == "first_fit_decreasing")
    if algorithm == "first_fit_shuffle":
        random.shuffle(order)
    packs = []
    for length in order:
        pack = next((pack for pack in packs if sum(pack) + length <= pack_size), None)
        if pack is None:
            packs.append(pack := [])
        pack.append(length)
    decks = {
        length: random.permutation(np.flatnonzero(np.equal(lengths, length))).tolist()
        for length in sorted(set(lengths))
    }
    expected = [[decks[length].pop() for length in pack] for pack in packs]
    assert our_packs(lengths, pack_size, algorithm, seed) == expected


@pytest.mark.full("pack")
def test_packs_equal_those_of_nemo_itself(tmp_path):
    cases = tmp_path / "cases.json"
    cases.write_text(json.dumps(CASES))
    printed = run_oracle_script("nemo", Path(__file__).with_name("nemo_packs.py"), cases)
    assert [our_packs(*case) for case in CASES] == json.loads(printed.splitlines()[-1])
