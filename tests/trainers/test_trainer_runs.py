"""Which samples each step gets, over epochs and after a resume."""

import json
import shutil
from functools import partial

import pytest

import trainio
from support.corpora import numbered_documents, write_corpus, write_tokenizer
from support.trainers import make, pack, random_samples, run, samples_in, tiny, torch, transformers
from trainio.errors import DataError, UsageError

SAVING = {"save_strategy": "steps", "save_steps": 1}


def sizes(micro_batch_size, num_micro_batches):
    return {
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": num_micro_batches,
    }


def firsts(items):
    return sorted(sample["input_ids"][0] for sample in samples_in(items))


def joined(steps):
    return sorted(first for step in steps for first in step)


@pytest.fixture
def train(tmp_path):
    def train(dataset, resume=None, folder="run", kind="Trainer", **options):
        resume = str(tmp_path / resume) if isinstance(resume, str) else resume
        return run(make(kind, tiny(), dataset, tmp_path / folder, **options), resume)

    return train


@pytest.fixture
def windows(tmp_path):
    corpus = write_corpus(tmp_path / "corpus", numbered_documents(12))
    options = {"seq_length": 8, "split": "1,0,0", "tokenizer": write_tokenizer(tmp_path / "t")}
    return lambda count: trainio.build_datasets(
        "gpt", corpus, num_samples=count, style="hf", **options
    )[0]


def test_each_epoch_has_each_sample_once_and_the_stock_schedule(train, packs, samples):
    options = sizes(2, 2) | {"num_train_epochs": 2.5, "warmup_steps": 2}
    ours, stock = train(packs, **options), train(samples[:11], is_stock=True, **options)
    assert joined(ours.steps[:3]) == joined(ours.steps[3:6]) == firsts(packs)
    assert ours.steps[:3] != ours.steps[3:6]
    for name in ("learning_rate", "epoch", "step"):
        assert [it[name] for it in ours.logs] == [it[name] for it in stock.logs]


def test_the_order_is_the_loaders_and_follows_the_seeds(train, packs):
    steps = partial(train, packs, max_steps=2, **sizes(2, 2))
    loader = trainio.Loader(packs, micro_batch_size=4, seed=7)
    expected = [firsts(packs[at] for at in loader.last_samples) for _ in loader][:2]
    assert steps(seed=7).steps == steps(data_seed=7).steps == expected != steps().steps
    assert steps(seed=7, train_sampling_strategy="batch_rebalance").steps == expected
    assert steps(train_sampling_strategy="sequential").steps[1] == firsts(list(packs)[4:8])


def test_the_short_step_is_dropped_only_on_request(train, packs):
    assert (
        len(train(packs, num_train_epochs=2, dataloader_drop_last=True, **sizes(2, 2)).steps) == 4
    )
    with pytest.raises(UsageError, match="`dataloader_drop_last` would drop all 11"):
        train(packs, dataloader_drop_last=True, **sizes(4, 3))


@pytest.mark.parametrize("step", [1, 3, 5, 6])
def test_a_resumed_run_equals_an_unbroken_one(train, kind, packs, step):
    options = {"kind": kind, "num_train_epochs": 2, "optim": "adamw_torch", "learning_rate": 1e-3}
    whole = train(packs, **SAVING | sizes(2, 2) | options)
    rest = train(packs, f"run/checkpoint-{step}", "rest", **sizes(1, 4) | options)
    assert rest.steps == whole.steps[step:]
    torch.testing.assert_close(rest.weights, whole.weights, atol=1e-4, rtol=0)


def test_dropout_resumes_with_the_same_random_numbers(packs, tmp_path):
    def trainer():
        return make("Trainer", tiny("gpt2"), packs, tmp_path, max_steps=3, **SAVING)

    assert run(trainer()).weights.equal(run(trainer(), tmp_path / "checkpoint-1").weights)


@pytest.mark.parametrize("after", [sizes(1, 2), sizes(2, 2), sizes(1, 5), sizes(4, 4)])
def test_another_global_batch_size_goes_on_from_the_next_sample(train, packs, after):
    first = train(packs, max_steps=1, **SAVING | sizes(3, 1))
    rest = train(packs, True, num_train_epochs=2, **after)
    size = after["per_device_train_batch_size"] * after["gradient_accumulation_steps"]
    count = -(-8 // size)
    assert joined(first.steps + rest.steps[:count]) == joined(rest.steps[count:]) == firsts(packs)
    assert len(rest.steps) == count + -(-11 // size)
    assert train(packs, True, max_steps=9, **after).logs[-1]["step"] == 9


def test_a_finished_run_takes_no_further_step(train, packs):
    train(packs, max_steps=2, **SAVING)
    assert train(packs, True, max_steps=2).steps == []


def test_a_gpt_dataset_is_read_in_order_and_may_grow(train, windows):
    expected = [int(windows(14)[at]["input_ids"][0]) for at in range(14)]
    first = train(windows(7), num_train_epochs=2, **SAVING | sizes(2, 2))
    assert first.steps == [sorted(expected[:4]), sorted(expected[4:7])] * 2
    assert train(windows(7), "run/checkpoint-3", "b", num_train_epochs=2, **sizes(4, 1)).steps == [
        first.steps[3]
    ]
    longer = train(windows(14), "run/checkpoint-2", "c", num_train_epochs=1, **sizes(4, 1))
    assert longer.steps == [sorted(expected[7:11]), sorted(expected[11:])]


@pytest.mark.parametrize("packing", [{}, {"format": "bridge"}, {"unpacked": True}])
def test_each_epoch_of_a_blend_goes_on_with_its_stream(train, tmp_path, packing):
    parts = random_samples(9)[:6], random_samples(9)[6:]
    a, b = (pack(it, tmp_path / f"{len(it)}.parquet", **packing) for it in parts)
    blend = trainio.PackedDataset([2, a, 1, b])
    steps = train(blend, num_train_epochs=3, **sizes(2, 4)).steps
    stream = trainio.PackedDataset([2, a, 1, b], style="hf", max_num_samples=3 * len(blend))
    assert joined(steps) == firsts(stream)


@pytest.mark.parametrize("options", [{}, {"max_num_samples": 9}])
def test_a_blend_resumes(train, packs_file, tmp_path, options):
    other = pack(random_samples(40, seed=1)[30:], tmp_path / "other.parquet")
    blend = trainio.PackedDataset([2, packs_file, 1, other], **options)
    whole = train(blend, max_steps=6, **SAVING | sizes(3, 2))
    assert whole.steps[0] == firsts(blend[at] for at in range(6))
    assert (
        train(blend, "run/checkpoint-4", "b", max_steps=6, **sizes(2, 3)).steps == whole.steps[4:]
    )


def test_other_data_is_refused_before_any_weight_is_loaded(train, packs, samples, tmp_path):
    train(packs, max_steps=1, **SAVING)
    other = trainio.PackedDataset(pack(random_samples(30, seed=1), tmp_path / "other.parquet"))
    for dataset, options, cause in [
        (other, {}, "when saved"),
        (packs, {"seed": 1}, "`seed` was 42"),
        (samples, {}, "`train_dataset` is not one"),
    ]:
        trainer = make("Trainer", tiny(), dataset, tmp_path / "run", max_steps=2, **options)
        with pytest.raises(DataError, match=f"(?s){cause}.*ignore_data_skip"):
            trainer.train(True)
        assert trainer.model.lm_head.weight.equal(tiny().lm_head.weight)
    afresh = train(other, True, max_steps=2, ignore_data_skip=True)
    assert afresh.steps == train(other, max_steps=1).steps


def test_a_stock_checkpoint_does_not_say_where_to_go_on(train, packs, samples):
    train(samples, is_stock=True, max_steps=1, **SAVING)
    with pytest.raises(DataError, match="has no loader state"):
        train(packs, True, max_steps=3)
    second = train(packs, True, max_steps=2, ignore_data_skip=True, **SAVING)
    assert second.steps + train(packs, True, max_steps=3).steps == train(packs, max_steps=2).steps


def test_every_kind_of_checkpoint_has_the_position(train, packs, tmp_path):
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 1}
    options = {"save_only_model": True, "max_steps": 3, "parts": {"eval_dataset": packs}}
    train(packs, **SAVING | sizes(2, 1) | best | options)
    [file] = (tmp_path / "run").glob("checkpoint-*/trainer_state.json")
    state = json.loads(file.read_text())
    loader = trainio.Loader(packs, micro_batch_size=1, seed=42)
    loader.load_state_dict(state["stateful_callbacks"]["trainio"]["loader"])
    assert loader.consumed_samples == 2 * state["global_step"]


def test_a_half_written_checkpoint_is_passed_over(train, packs, tmp_path):
    whole = train(packs, max_steps=3, **SAVING)
    (tmp_path / "run/checkpoint-3/trainer_state.json").unlink()
    (tmp_path / "run/checkpoint-2/trainer_state.json").write_text('{"best')
    options = {"max_steps": 3, "restore_callback_states_from_checkpoint": True}
    assert train(packs, True, **options).steps == whole.steps[1:]


def test_a_checkpoint_in_mid_step_repeats_that_step(train, packs, tmp_path):
    trainer = make("Trainer", tiny(), packs, tmp_path / "run", max_steps=3, **sizes(1, 2))

    class AsOnSigterm(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            trainer._save_checkpoint(trainer.model, trial=None)

    trainer.add_callback(AsOnSigterm)
    whole = run(trainer)
    shutil.rmtree(tmp_path / "run/checkpoint-2")
    assert train(packs, True, max_steps=3, **sizes(2, 1)).steps == whole.steps[1:]


def test_a_callback_may_look_at_the_data_or_end_an_epoch(train, packs):
    class Meddler(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **kwargs):
            next(iter(train_dataloader))
            control.should_epoch_stop = state.global_step == 2

    options = {"num_train_epochs": 2} | sizes(2, 2)
    whole = train(packs, **options).steps
    meddled = train(packs, parts={"callbacks": [Meddler]}, **SAVING | options)
    assert meddled.steps == whole[:2] + whole[3:]
    assert train(packs, "run/checkpoint-4", **options).steps == whole[5:]


def test_training_twice_starts_the_data_again(kind, packs, tmp_path):
    trainer = make(kind, tiny(), packs, tmp_path, max_steps=2, **SAVING)
    first = run(trainer)
    assert run(trainer, tmp_path / "checkpoint-1").steps == first.steps[1:]
    assert run(trainer).steps == first.steps


def test_a_state_saved_after_training_has_the_last_position(train, packs, tmp_path):
    trainer = make("Trainer", tiny(), packs, tmp_path / "run", max_steps=3)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    assert train(packs, "run", max_steps=5).steps == train(packs, max_steps=5).steps[3:]


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_another_global_batch_size_keeps_the_learning_rate_on_its_curve(
    train, packs, before, after
):
    def rates(*args, size):
        logs = train(packs, *args, num_train_epochs=2, **SAVING | sizes(size, 1)).logs
        return [it["learning_rate"] for it in logs]

    done, left = -(-11 // before), -(-11 // after)
    rates(size=before)
    expected = pytest.approx([0.05 * (1 - step / left) for step in range(left)])
    assert rates(f"run/checkpoint-{done}", "b", size=after)[done:] == expected
    assert rates(f"b/checkpoint-{done + 1}", "c", size=after)[done:] == expected


def test_starting_the_data_anew_needs_steps_to_take(train, packs):
    train(packs, max_steps=3, **SAVING)
    with pytest.raises(UsageError, match=r"(?s)nothing would be trained.*`max_steps`"):
        train(packs, True, num_train_epochs=1, ignore_data_skip=True, **sizes(4, 1))


def test_a_position_that_a_stock_trainer_carried_along_is_not_used(train, packs, samples):
    train(packs, max_steps=1, **SAVING)
    train(samples, True, is_stock=True, max_steps=2, **SAVING)
    with pytest.raises(DataError, match="has no loader state"):
        train(packs, True, max_steps=4)
    assert len(train(samples, True, max_steps=3).steps) == 1
