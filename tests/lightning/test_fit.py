"""The data modules under a stock `Trainer`."""

import json
import pickle
from functools import partial
from itertools import islice
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner

import trainio
from support import oracle, run_oracle_script
from support.fits import QUIET, Manual, Recorder, check_every_checkpoint_resumes, fit, loss_of
from support.ranks import run_script
from support.runs import gpt, rows, write_packs
from trainio.lightning import GPTPreTrainingDataModule, PackedFineTuningDataModule

HERE = Path(__file__).parent
RAMP = {"global_batch_size": 6, "rampup_batch_size": [2, 2, 10]}


def gpt_module(web, micro_batch_size=2, **options):
    options = {"split": "98,2,0", "num_workers": 1} | RAMP | options
    return GPTPreTrainingDataModule(web, 8, micro_batch_size=micro_batch_size, **options)


def packed_module(packs, micro_batch_size=2):
    return PackedFineTuningDataModule(
        packs, packs, micro_batch_size=micro_batch_size, num_workers=1, **RAMP
    )


def test_accumulation_follows_the_ramp_up_and_equals_a_plain_loop(web):
    model = fit(gpt_module(web), max_steps=9)
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.05, momentum=0.5)
    dataset, consumed = gpt(web, 100, split="98,2,0"), 0
    for step, size in enumerate([2, 2, 2, 4, 6, 6, 6, 6, 6]):
        samples = rows(dataset.batch(range(consumed, consumed := consumed + size)))
        assert model.steps[step, 0] == samples
        optimizer.zero_grad()
        loss_of(weight, samples).backward()
        optimizer.step()
    assert abs(model.weight - weight) < 1e-12
    assert model.trainer.datamodule.state_dict()["consumed_samples"] == consumed


SCENARIOS = {
    "one long epoch": ("gpt", {"max_steps": 7, "val_check_interval": 4, "limit_val_batches": 2}),
    "epochs of packs": ("packed", {"max_epochs": 3, "limit_val_batches": 1}),
    "packs to a step": ("packed", {"max_steps": 7, "limit_val_batches": 1}),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_checkpoint_resumes_exactly(web, tmp_path, name):
    """Also NeMo issue 11481, where a resumed run stopped before `max_steps`."""
    kind, settings = SCENARIOS[name]
    data = web if kind == "gpt" else write_packs(tmp_path / "packs.parquet", 11)
    make = {"gpt": gpt_module, "packed": packed_module}[kind]
    assert check_every_checkpoint_resumes(tmp_path, partial(make, data), **settings).evaluations


def test_a_finished_run_is_extended_from_its_checkpoint_or_in_place(web, tmp_path):
    unbroken = fit(gpt_module(web), max_steps=12, val_check_interval=9)
    first = fit(gpt_module(web), max_steps=10, val_check_interval=9)
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    second = fit(gpt_module(web), tmp_path / "last.ckpt", max_steps=12, val_check_interval=9)
    assert first.steps | second.steps == unbroken.steps
    assert first.evaluations + second.evaluations == unbroken.evaluations

    model = fit(gpt_module(web), max_steps=4)
    model.trainer.fit_loop.epoch_loop.max_steps = 12
    model.trainer.fit(model, datamodule=model.trainer.datamodule)
    assert list(model.steps.values()) == list(unbroken.steps.values())


@pytest.mark.parametrize(("limit", "epochs"), [(7, [0] * 4 + [1, 1, 2, 2]), (1, list(range(8)))])
def test_a_limit_cuts_epochs_at_whole_steps_and_skips_nothing(web, limit, epochs):
    limited = fit(gpt_module(web), max_steps=8, limit_train_batches=limit)
    assert list(limited.steps.values()) == list(fit(gpt_module(web), max_steps=8).steps.values())
    assert [epoch for _, epoch in limited.steps] == epochs


def test_without_max_steps_an_epoch_is_one_pass_over_the_corpus(web):
    options = {"split": "5,0,95", "rampup_batch_size": None}
    model = fit(gpt_module(web, **options), max_epochs=2)
    served = [row for samples in model.steps.values() for row in samples]
    length = len(gpt(web, split="5,0,95"))
    assert 2 * length <= len(served) < 2 * length + 6
    assert served == rows(gpt(web, 999, split="5,0,95").batch(range(len(served))))


def test_a_look_at_the_batches_does_not_move_the_fit(web):
    module = gpt_module(web)
    module.setup("fit")
    first = rows(next(iter(module.train_dataloader())))
    assert fit(module, max_steps=1).steps == {(0, 0): first}


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_start", "on_train_batch_end"])
@pytest.mark.parametrize("make_model", [Recorder, Manual])
def test_a_look_during_a_fit_takes_nothing_away(tmp_path, hook, make_model):
    def look(trainer, *_):
        before = trainer.datamodule.state_dict()
        list(islice(trainer.datamodule.train_dataloader(), 4))
        assert trainer.datamodule.state_dict() == before

    packs, callbacks = write_packs(tmp_path / "packs.parquet", 11), [LambdaCallback(**{hook: look})]
    looked = fit(packed_module(packs), model=make_model(), max_epochs=2, callbacks=callbacks)
    assert looked.steps == fit(packed_module(packs), max_epochs=2).steps


def test_the_estimate_of_steps_covers_the_run_and_survives_a_resume(tmp_path):
    packs = write_packs(tmp_path / "packs.parquet", 23)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    model = fit(packed_module(packs), max_epochs=3, callbacks=[saver], enable_checkpointing=True)
    assert 0 <= model.estimate - len(model.steps) < 3
    resumed = fit(packed_module(packs, 1), tmp_path / "step=9.ckpt", max_epochs=3)
    assert resumed.estimate == model.estimate


def test_a_quick_check_and_a_search_for_the_learning_rate(web, tmp_path):
    assert len(fit(gpt_module(web), fast_dev_run=True).steps) == 1
    model, module = Recorder(), gpt_module(web)
    model.lr = 0.05
    trainer = pl.Trainer(**QUIET, max_steps=6, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, datamodule=module, num_training=5, update_attr=False)
    model.steps.clear()
    trainer.fit(model, datamodule=module)
    assert list(model.steps.values()) == list(fit(gpt_module(web), max_steps=6).steps.values())


def test_a_pickled_module_keeps_its_position(web):
    module = fit(gpt_module(web), max_steps=3).trainer.datamodule
    module.trainer = None
    rest = fit(pickle.loads(pickle.dumps(module)), max_steps=2)
    unbroken = fit(gpt_module(web), max_steps=5)
    assert list(rest.steps.values()) == list(unbroken.steps.values())[3:]


def test_manual_optimization_and_steps_that_pull_their_own_batches(web):
    class Pulling(Recorder):
        def training_step(self, dataloader_iter):
            count = self.trainer.datamodule.data_sampler.num_microbatches
            return sum(Recorder.training_step(self, next(dataloader_iter)[0]) for _ in range(count))

    expected = fit(gpt_module(web), max_steps=7).steps
    assert fit(gpt_module(web), model=Manual(), max_steps=7).steps == expected
    assert fit(gpt_module(web), model=Pulling(), max_steps=7).steps == expected


def test_what_would_lose_the_position_is_refused(web, tmp_path):
    with pytest.raises(trainio.UsageError, match=r"`accumulate_grad_batches` is 2, but .* takes 3"):
        fit(gpt_module(web), max_steps=2, accumulate_grad_batches=2)

    class Meddling(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            trainer.accumulate_grad_batches = 1

    with pytest.raises(trainio.UsageError, match="2 optimiser steps on one global batch"):
        fit(gpt_module(web), max_steps=9, callbacks=[Meddling()])

    fit(gpt_module(web), max_steps=2).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    checkpoint = torch.load(path)
    del checkpoint["GPTPreTrainingDataModule"]
    torch.save(checkpoint, path)
    with pytest.raises(trainio.DataError, match="at step 2, but has no position"):
        fit(gpt_module(web), path, max_steps=4)


def test_a_checkpoint_of_nemos_class_moves_over_in_megatrons_order(web, tmp_path):
    class Stop(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 4

    unbroken = fit(gpt_module(web, order="megatron"), max_steps=8)
    first = fit(gpt_module(web, order="megatron"), max_steps=8, callbacks=[Stop()])
    first.trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    checkpoint = torch.load(path)
    del checkpoint["GPTPreTrainingDataModule"]
    torch.save(checkpoint | {"PreTrainingDataModule": {"consumed_samples": 10}}, path)
    second = fit(gpt_module(web, order="megatron"), path, max_steps=8)
    assert [*first.steps.values(), *second.steps.values()] == [*unbroken.steps.values()]
    with pytest.raises(trainio.DataError, match='order="megatron"'):
        fit(gpt_module(web), path, max_steps=8)
    # Evaluating it has nothing to do with the training order.
    pl.Trainer(**QUIET).validate(Recorder(), gpt_module(web), ckpt_path=path, verbose=False)


def test_bert_on_two_processes_is_killed_and_ends_with_the_weights_of_an_unbroken_run(
    sentences, tmp_path
):
    oracle("transformers")
    found = json.loads(run_script(HERE / "kill_bert.py", tmp_path, *sentences).splitlines()[-1])
    assert found["exit_codes"] == [-9, -9]
    assert found["learnt"] > 1e-2
    assert found["resumed"] == 0
    assert found["resized"] < 1e-9
    assert found["num_validated"] == [found["num_validation_samples"]] * 3


@pytest.mark.full("loader")
def test_nemos_strategy_trains_and_resumes(sentences, tmp_path):
    assert run_oracle_script("nemo", HERE / "under_nemo.py", tmp_path, *sentences).endswith("ok\n")
