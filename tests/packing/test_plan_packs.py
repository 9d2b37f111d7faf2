"""`trainio.plan_packs` as a caller meets it."""

import numpy as np
import pytest

import trainio

LENGTHS = np.random.RandomState(0).randint(1, 100, 4000)


def packs_of(plan):
    return [pack.tolist() for pack in plan]


def test_a_plan_is_two_arrays_and_a_sequence_of_packs():
    plan = trainio.plan_packs([5, 4, 4, 3, 2, 2], 10)
    assert repr(plan) == "PackPlan(num_samples=6, num_packs=2, lower_bound=2)"
    assert plan.offsets.tolist() == [0, 3, 6]
    assert packs_of(plan) == [plan.indices[:3].tolist(), plan[-1].tolist()]
    assert not plan.indices.flags.owndata
    with pytest.raises(IndexError, match="no pack 2"):
        plan[2]


def test_no_samples_make_no_packs():
    plan = trainio.plan_packs([], 8)
    assert (plan.num_packs, plan.lower_bound, plan.offsets.tolist()) == (0, 0, [0])


def test_any_way_to_store_the_lengths_gives_one_plan():
    unaligned = np.frombuffer(b"x" + LENGTHS.astype("u4").tobytes(), "u4", offset=1)
    strided = LENGTHS.astype("u4").repeat(2)[::2]
    typed = [LENGTHS.astype(dtype) for dtype in [*"bBhHiIQdO", ">u4", ">i8"]]
    expected = packs_of(trainio.plan_packs(LENGTHS, 256))
    for lengths in [LENGTHS.tolist(), tuple(LENGTHS), unaligned, strided, *typed]:
        assert packs_of(trainio.plan_packs(lengths, np.int64(256))) == expected


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, -1], "index 1, -1, is negative"),
        (np.array([3, -1], "i1"), "index 1, -1, is negative"),
        ([3, 2.5], "index 1, 2.5, is not a whole number"),
        (np.array([np.nan]), "index 0, nan, is not a whole number"),
        ([3, "4"], "index 1, '4', is not a whole number"),
        ([3, None], "index 1, None, is not a whole number"),
        ([3, 2**32 + 1], "index 1, 4294967297, cannot fit"),
        ([3, 2**70], "index 1, .* cannot fit"),
        ([9, 3, 12], "2 samples cannot fit in a pack of 8; the longest, at index 2, has length 12"),
    ],
)
def test_a_bad_length_is_named(lengths, message):
    with pytest.raises(trainio.DataError, match=message):
        trainio.plan_packs(lengths, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [[1, 2], [3, 4]]}, r"has shape \(2, 2\)"),
        ({"lengths": [[1, 2], [3]]}, "is nested"),
        ({"lengths": 3}, "is of type int"),
        ({"pack_size": 0}, "`pack_size` must be an integer from 1"),
        ({"pack_size": 8.5}, "not 8.5"),
        ({"seed": -1}, "`seed` must be an integer from 0"),
        ({"seed": 2**32, "algorithm": "first_fit_shuffle"}, "has no seed 4294967296"),
        ({"algorithm": "best"}, "first_fit_decreasing"),
    ],
)
def test_wrong_usage_is_explained(options, message):
    with pytest.raises(trainio.UsageError, match=message):
        trainio.plan_packs(**{"lengths": [1], "pack_size": 8, **options})


def test_the_seed_changes_who_shares_a_pack_but_not_the_number_of_packs():
    first, second = (trainio.plan_packs(LENGTHS, 512, seed=seed) for seed in (0, 1))
    assert first.num_packs == second.num_packs
    assert not set(map(frozenset, packs_of(first))) & set(map(frozenset, packs_of(second)))


def test_packs_are_a_fair_mix_in_no_order():
    packs = list(trainio.plan_packs(LENGTHS, 1024))
    means = np.array([LENGTHS[pack].mean() for pack in packs])
    # Twenty lengths drawn at random have means that spread by 6.4; sorted ones, by about 25.
    assert means.std() < 9
    for trait in (means, [pack.mean() for pack in packs]):
        assert abs(np.corrcoef(trait, np.arange(len(packs)))[0, 1]) < 0.25
