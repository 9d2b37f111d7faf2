"""Fits that stop inside a step, resize late, or are set up in ways that would lose data."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import trainio
from support.fits import QUIET, Manual, Recorder, SaveEverywhere, fit
from support.runs import gpt, rows, write_packs
from trainio.lightning import GPTPreTrainingDataModule, PackedFineTuningDataModule

NO_VALIDATION = {"limit_val_batches": 0}


def module(web, micro_batch_size=2, **options):
    options = {"split": "5,5,90", "num_workers": 0, "global_batch_size": 6} | options
    return GPTPreTrainingDataModule(web, 8, micro_batch_size=micro_batch_size, **options)


def test_a_checkpoint_inside_a_manual_step_repeats_that_step(web, tmp_path):
    saver = SaveEverywhere(tmp_path)
    fit(module(web), model=Manual(), callbacks=[saver], max_steps=3, **NO_VALIDATION)
    for path, step in saver.saved:
        assert torch.load(path)["GPTPreTrainingDataModule"]["consumed_samples"] == 6 * step


@pytest.mark.parametrize("failing_batch", [2, 4, 5, 6])
def test_fitting_again_after_an_error_equals_an_unbroken_fit(web, failing_batch):
    class FailsOnce(Recorder):
        num_batches = 0

        def training_step(self, batch):
            self.num_batches += 1
            if self.num_batches == failing_batch:
                raise RuntimeError("out of memory")
            return super().training_step(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    unbroken = FailsOnce()
    unbroken.num_batches = 100
    fit(module(web), model=unbroken, max_steps=4, **NO_VALIDATION)
    trainer, model, data = (
        pl.Trainer(**QUIET, max_steps=4, **NO_VALIDATION),
        FailsOnce(),
        module(web),
    )
    with pytest.raises(RuntimeError, match="out of memory"):
        trainer.fit(model, data)
    trainer.fit(model, data)
    assert (model.weight, data.state_dict()["consumed_samples"]) == (unbroken.weight, 24)


@pytest.mark.parametrize("as_nemo_does", [False, True])
def test_a_resize_that_only_past_batch_sizes_do_not_suit(web, tmp_path, as_nemo_does):
    ramp = {"rampup_batch_size": [2, 2, 10]}
    lengths = (
        [{"max_steps": 6}, {"max_steps": 8}]
        if as_nemo_does
        else [{"max_epochs": it} for it in (2, 3)]
    )
    first = fit(module(web, **ramp), **lengths[0], **NO_VALIDATION)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    early = LambdaCallback(
        setup=lambda trainer, *_, **__: trainer.datamodule.reconfigure_limit_batches()
    )
    settings = lengths[1] | NO_VALIDATION | {"callbacks": [early] * as_nemo_does}
    second = fit(module(web, 3, **ramp), tmp_path / "a.ckpt", **settings)
    served = [row for run in (first, second) for step in run.steps.values() for row in step]
    assert second.steps and served == rows(gpt(web, 999, split="5,5,90").batch(range(len(served))))


def test_what_cannot_work_is_refused_early(web, tmp_path):
    trainer = pl.Trainer(**QUIET, max_steps=1)
    trainer.fit(Recorder(), module(web).train_dataloader())
    with pytest.raises(trainio.UsageError, match="datamodule=module"):
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(trainio.UsageError, match="set `max_steps`"):
        fit(module(web, order="megatron"), max_epochs=2)


def test_an_epoch_that_is_shorter_than_the_validation_interval(tmp_path):
    packs = write_packs(tmp_path / "packs.parquet", 11)
    data = PackedFineTuningDataModule(packs, packs, micro_batch_size=2, global_batch_size=6)
    assert len(fit(data, max_epochs=8, val_check_interval=5).evaluations) == 8


def test_the_trainer_gets_its_settings_back(web):
    trainer = fit(module(web), max_steps=6, limit_train_batches=0.5, **NO_VALIDATION).trainer
    assert (trainer.accumulate_grad_batches, trainer.limit_train_batches) == (1, 0.5)
