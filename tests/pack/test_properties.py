"""What holds for any input."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.packs import chat, read_packs

FORMATS = {"nemo": "out.npy", "bridge": "out.parquet", "hf": "out.parquet"}
ALGORITHMS = ["tight", "first_fit_shuffle", "first_fit_decreasing"]


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    samples=st.lists(st.lists(st.integers(3, 255), min_size=2, max_size=32), min_size=1),
    pack_size=st.integers(32, 80),
    layout=st.sampled_from(list(FORMATS)),
    algorithm=st.sampled_from(ALGORITHMS),
    seed=st.integers(0, 2**32 - 1),
)
def test_each_sample_is_in_one_pack_and_no_pack_overflows(
    pack, tmp_path, samples, pack_size, layout, algorithm, seed
):
    options = {"pack_size": pack_size, "format": layout, "algorithm": algorithm, "seed": seed}
    report, found = pack([{"input_ids": ids} for ids in samples], FORMATS[layout], **options)
    assert sorted(ids for ids, _ in found) == sorted(samples)
    assert all(trained == [False] + [True] * (len(ids) - 1) for ids, trained in found)

    packs = read_packs(tmp_path / FORMATS[layout])
    costs = [sum(len(ids) - (layout != "hf") for ids, _ in samples) for samples in packs]
    assert max(costs) <= pack_size
    assert sum(costs) / pack_size <= report.lower_bound <= report.num_packs == len(packs)
    assert report.num_tokens == sum(map(len, samples))


@pytest.mark.parametrize("layout", FORMATS)
def test_bytes_depend_on_the_seed_and_never_on_workers(pack, tmp_path, layout):
    draw = random.Random(0)

    def text():
        return "".join(draw.choices("abcdeé 語\n", k=draw.randrange(1, 200)))

    # Several batches of rows, with some that are skipped and some that are split.
    rows = [chat(text(), text()) if n % 500 else {} for n in range(3000)]

    def content(**options):
        policies = {"overflow": "split", "on_bad_row": "skip", "pack_size": 384}
        pack(rows, FORMATS[layout], format=layout, **policies, **options)
        return (tmp_path / FORMATS[layout]).read_bytes()

    assert content(workers=1) == content(workers=2) == content(workers=7) != content(seed=1)
