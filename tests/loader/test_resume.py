import json
import shutil
from pathlib import Path

import pytest

import trainio
from support.runs import gpt, group, numbered_corpus, rows, take_steps, through_json

RAMP = {"global_batch_size": 48, "rampup_batch_size": [12, 12, 240]}


def loader_of(dataset, **options):
    return trainio.Loader(dataset, **{"micro_batch_size": 4} | options)


def state_after(loader, num_steps):
    take_steps([loader], num_steps)
    return through_json(loader.state_dict())


@pytest.mark.parametrize("sampler", ["single", "batch"])
def test_stop_in_ramp_up_on_two_ranks_and_resume_on_three_for_far_longer(web, books, sampler):
    """Also MaxText pull 2656, where the ramp-up started over after a pre-emption."""
    paths = [3, web, 7, books]
    unbroken = take_steps(group(gpt(paths, 500_000), 1, micro_batch_size=12, **RAMP), 60)
    assert [len(step) for step in unbroken[:14]] == [12] * 7 + [24] * 4 + [36] * 2 + [48]

    before = group(gpt(paths, 500), 2, micro_batch_size=3, sampler=sampler, **RAMP)
    steps = take_steps(before, 9)
    # One rank has begun the next step, and both have prefetched the rest of the run.
    next(iter(before[0]))
    states = [through_json(loader.state_dict()) for loader in before]
    assert states[0] == states[1]
    assert states[0]["consumed_samples"] == 7 * 12 + 2 * 24

    after = group(gpt(paths, 500_000), 3, micro_batch_size=2, **RAMP)
    for loader in after:
        loader.load_state_dict(states[0])
    assert after[0].global_batch_size == 24, "the ramp-up does not start over"
    assert steps + take_steps(after, 51) == unbroken


def test_packs_resume_across_epochs_on_other_ranks(packs):
    dataset = trainio.PackedDataset(packs)
    unbroken = take_steps(group(dataset, 1, micro_batch_size=12), 9)
    before = group(dataset, 2, micro_batch_size=3, global_batch_size=12)
    steps = take_steps(before, 3)
    after = group(dataset, 3, micro_batch_size=1, global_batch_size=12)
    for loader in after:
        loader.load_state_dict(through_json(before[1].state_dict()))
    assert steps + take_steps(after, 6) == unbroken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 7}, "`seed` was 1234 when saved, and is 7 now"),
        ({"seq_length": 16}, "`seq_length` was 8 when saved, and is 16 now"),
        ({"num_samples": 200}, "`num_samples` was 100 when saved, and is 200 now"),
        ({"order": "stable"}, "`order` was megatron when saved, and is stable now"),
    ],
)
def test_another_stream_is_refused_with_both_values(web, change, message):
    options = {"num_samples": 100, "order": "megatron"}
    state = state_after(loader_of(gpt(web, **options)), 2)
    other = loader_of(gpt(web, **options | change))
    with pytest.raises(trainio.DataError, match=message):
        other.load_state_dict(state)
    assert other.consumed_samples == 0


def test_data_may_move_but_not_change(tmp_path):
    state = state_after(loader_of(gpt(numbered_corpus(tmp_path))), 2)
    for suffix in ("bin", "idx"):
        shutil.copy(tmp_path / f"web.{suffix}", tmp_path / f"moved.{suffix}")
    loader_of(gpt(tmp_path / "moved")).load_state_dict(state)
    with pytest.raises(trainio.DataError, match="the content of the corpus"):
        loader_of(gpt(numbered_corpus(tmp_path, first_id=1))).load_state_dict(state)


def test_a_source_added_on_resume_repeats_and_skips_nothing(web, books):
    """Megatron-Energon issue 52 and Megatron-LM issue 1002."""
    state = state_after(loader_of(gpt(web, 400)), 5)
    with pytest.raises(trainio.DataError, match="add that to `stages`"):
        loader_of(gpt([web, books], 400)).load_state_dict(state)

    loader = loader_of(gpt(web, 400, stages=[{"start": 20, "paths": [1, web, 1, books]}]))
    loader.load_state_dict(state)
    served = [row for batch in loader for row in rows(batch)]
    from_web, from_books = ([r for r in served if (r[0] < 100_000) == x] for x in (True, False))
    assert from_web == rows(gpt(web, 400).batch(range(20, 210)))
    assert from_books == rows(gpt(books, 400).batch(range(190)))


def test_a_past_stage_stays_in_the_state_and_cannot_change(web, books):
    later = {"start": 8, "paths": [1, web, 3, books]}
    unbroken = take_steps([loader_of(gpt(web, 400, stages=[later]))], 20)
    state = state_after(loader_of(gpt(web, 400, stages=[later])), 5)
    resumed = loader_of(gpt(web, 400, stages=[later, {"start": 80, "paths": books}]))
    resumed.load_state_dict(state)
    assert take_steps([resumed], 15) == unbroken[5:]
    assert all(row[0] >= 100_000 for row in take_steps([resumed], 1)[0])

    changed = loader_of(gpt(web, 400, stages=[later | {"paths": [1, web, 1, books]}]))
    with pytest.raises(trainio.DataError, match=r"weights.* was \[1, ?3\].* is \[1, ?1\] now"):
        changed.load_state_dict(state)


def test_nemos_bare_count_needs_megatrons_order(web):
    loader = loader_of(gpt(web, 100, order="megatron"))
    loader.load_state_dict({"consumed_samples": 12})
    next(iter(loader))
    assert loader.last_samples == [12, 13, 14, 15]
    with pytest.raises(trainio.DataError, match='order="megatron"'):
        loader_of(gpt(web, 100)).load_state_dict({"consumed_samples": 12})


def test_the_cyclic_sampler_resumes_but_refuses_a_resize(web):
    dataset = gpt(web, 48)
    before = group(dataset, 2, micro_batch_size=2, sampler="cyclic")
    take_steps(before, 15)
    after = group(dataset, 2, micro_batch_size=2, sampler="cyclic")
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    resized = group(dataset, 4, micro_batch_size=1, sampler="cyclic")[0]
    with pytest.raises(trainio.DataError, match="`dp_size` was 2 when saved, and is 4 now"):
        resized.load_state_dict(before[0].state_dict())
    assert take_steps(after, 15) == take_steps(before, 15)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"format": "other"}, "its format is `other`"),
        ({"consumed_samples": -1}, "not a valid"),
        ({"consumed_samples": 2**64 - 1}, "the dataset has 100 samples"),
        ({"fingerprint": "0" * 32}, "edited or damaged"),
        ({"dataset": {}}, "was unset when saved"),
    ],
)
def test_a_damaged_state_is_refused(web, damage, message):
    loader = loader_of(gpt(web, 100))
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(loader.state_dict() | damage)


def test_a_state_of_the_first_release_still_loads(web):
    """Saved states must mean the same samples in every later release."""
    state = json.loads((Path(__file__).parent / "state_v1.json").read_text())
    loader = loader_of(gpt(web, 100))
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert [row[0] for row in rows(next(iter(loader)))] == [1807, 5432, 1405, 5224]
