"""Blends that change during a run, and what a resume accepts."""

import json
import pickle
import shutil

import numpy as np
import pytest

import trainio
from support import corpora


def train(paths, *stages, kind="gpt", **options):
    options = {"seq_length": 32, "split": "1", "num_samples": 3000} | options
    stages = [{"start": start, "paths": blend} for start, blend in stages]
    return trainio.build_datasets(kind, paths, stages=stages, **options)[0]


def tokens(dataset):
    return dataset.batch(range(len(dataset)))["tokens"]


def saved(dataset):
    return json.loads(json.dumps(dataset.identity(), sort_keys=True))


def test_a_source_goes_on_where_it_was(texts):
    """Energon issue 52 and Megatron-LM issue 1002: adding a source repeated data."""
    a, b, c = texts
    blend = train([3, a, 1, b], (400, [1, c, 1, a]), (1001, b), (1500, [2, b, 2, c, 1, a]))
    batch = blend.batch(range(3000))
    counts = [
        np.bincount(ids, minlength=3) for ids in np.split(batch["dataset_id"], [400, 1001, 1500])
    ]
    assert np.array_equal(counts, [[300, 100, 0], [300, 0, 301], [0, 499, 0], [300, 600, 600]])
    for number, path in enumerate(texts):
        own = batch["tokens"][batch["dataset_id"] == number]
        assert np.array_equal(own, tokens(train(path, num_samples=len(own))))


def test_a_stage_can_be_added_on_resume(texts):
    a, b, _ = texts
    before = train(a, num_samples=500)
    after = train(a, (123, [1, a, 2, b])).resumed(saved(before), 123)
    assert np.array_equal(tokens(after)[:123], tokens(before)[:123])
    assert [source.num_samples for source in after.summary(123, 423)] == [100, 200]


def test_begun_stages_are_kept_and_later_ones_replaced(texts):
    a, b, _ = texts
    first, second, dropped, new = [1, a, 1, b], (100, [9, a, 1, b]), (900, a), (700, b)
    resumed = train(first, new).resumed(saved(train(first, second, dropped)), 500)
    unbroken = train(first, second, new)
    assert resumed.identity() == unbroken.identity()
    assert np.array_equal(tokens(resumed), tokens(unbroken))
    assert np.array_equal(tokens(pickle.loads(pickle.dumps(resumed))), tokens(unbroken))


def test_moved_data_and_rescaled_weights_resume(texts, tmp_path):
    for suffix in (".bin", ".idx"):
        shutil.copy(texts[0] + suffix, tmp_path / f"moved{suffix}")
    before = train([30, texts[0], 70, texts[1]])
    after = train(["0.3", tmp_path / "moved", "0.7", texts[1]]).resumed(saved(before), 1000)
    assert np.array_equal(tokens(after), tokens(before))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "`seed` was 1234 when saved, and is 5 now"),
        ({"seq_length": 64}, "`seq_length` was 32 when saved, and is 64 now"),
        ({"order": "megatron"}, "`order` was stable when saved, and is megatron now"),
        ({"split": "3,1,0"}, r"`split` was \[0.0,1.0\] when saved, and is \[0.0,0.75\] now"),
        ({"kind": "gpt"}, "`kind` was bert when saved, and is gpt now"),
        ({"masking_probability": 0.2}, "`masking_probability` was 0.15 when saved, and is 0.2"),
        ({"special_tokens": {"mask": 1}}, "`mask` was 4 when saved, and is 1 now"),
    ],
)
def test_a_changed_option_is_refused(prose, tokenizer, change, message):
    options = {"kind": "bert", "tokenizer": tokenizer}
    with pytest.raises(trainio.DataError, match=message):
        train(prose[0], **options | change).resumed(saved(train(prose[0], **options)), 10)


def test_a_changed_length_is_refused_in_megatrons_order(texts):
    before = saved(train(texts[0], order="megatron"))
    train(texts[0], order="megatron").resumed(before, 10)
    with pytest.raises(trainio.DataError, match="`num_samples` was 3000 when saved, and is 9000"):
        train(texts[0], order="megatron", num_samples=9000).resumed(before, 10)


@pytest.mark.parametrize("order", ["stable", "megatron"])
def test_a_changed_corpus_is_refused(tmp_path, order):
    before = train(corpora.write_corpus(tmp_path / "a", [[[1] * 99]]), order=order)
    state, pickled = saved(before), pickle.dumps(before)
    del before
    after = train(corpora.write_corpus(tmp_path / "a", [[[1] * 98 + [2]]]), order=order)
    message = r"corpus `.*/a` .* was [0-9a-f]{32} when saved, and is [0-9a-f]{32} now"
    with pytest.raises(trainio.DataError, match=message):
        after.resumed(state, 0)
    with pytest.raises(trainio.DataError, match=message):
        pickle.loads(pickled)


def test_a_changed_past_is_refused(texts):
    a, b, c = texts
    state = saved(train([3, a, 7, b], (100, c)))
    for dataset, message in [
        (train([1, a, 1, b], (100, c)), r"weights.* was \[3,7\] when saved, and is \[1,1\] now"),
        (train(texts), "was 2 sources when saved, and is 3 sources now"),
        (train([3, a, 7, b], (100, [a, c])), "the blend from sample 100, was 1 source"),
        (train([3, a, 7, b], (100, c), (199, a)), "from sample 199, but the run is at sample 200"),
        (train([3, a, 7, b]), "from sample 100 has a corpus .* in neither `paths` nor `stages`"),
    ]:
        with pytest.raises(trainio.DataError, match=message):
            dataset.resumed(state, 200)


def test_damaged_stages_are_refused(texts):
    dataset = train(texts[0])
    (first,) = dataset.identity()["stages"]
    later = [first | {"start": 5, "weights": weights} for weights in ([0], [], [2**63], None, [-1])]
    for stages in [None, [], "x", [first, first], *([first, stage] for stage in later)]:
        with pytest.raises(trainio.DataError, match="damaged"):
            dataset.resumed(saved(dataset) | {"stages": stages}, 10)
