"""A Lightning model that records what it is fed, and a check that any checkpoint resumes."""

import lightning.pytorch as pl
import torch

from support.runs import rows

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def loss_of(weight, samples):
    """Depends on the weight, so that the result depends on how samples are grouped into steps."""
    targets = torch.tensor([sum(sample) % 17 for sample in samples], dtype=torch.float64)
    return ((weight - targets) ** 2).mean()


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.steps, self.evaluations = {}, []

    def training_step(self, batch):
        self.steps.setdefault((self.global_step, self.current_epoch), []).extend(rows(batch))
        return loss_of(self.weight, rows(batch))

    def on_validation_start(self):
        self.evaluations.append((self.global_step, []))

    def validation_step(self, batch):
        real = batch["loss_mask"].any(1).tolist() if "loss_mask" in batch else None
        self.evaluations[-1][1].extend(
            r for at, r in enumerate(rows(batch)) if not real or real[at]
        )

    on_test_start, test_step = on_validation_start, validation_step

    def configure_optimizers(self):
        # As learning rate schedules do. It makes Lightning ask for a loader before it has resumed.
        self.estimate = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)


class Manual(Recorder):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        if self.trainer.train_dataloader.loader.at_step_boundary:
            self.optimizers().step()


def fit(module, ckpt_path=None, model=None, **settings):
    model = model or Recorder()
    trainer = pl.Trainer(**QUIET | {"num_sanity_val_steps": 0} | settings)
    trainer.fit(model, datamodule=module, ckpt_path=ckpt_path)
    return model


class SaveEverywhere(pl.Callback):
    """Saves at every kind of moment, inside steps and validations too."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, *_):
        path = self.folder / f"{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved.append((path, trainer.global_step))

    on_train_batch_start = on_train_batch_end = on_validation_batch_end = save
    on_validation_end = on_train_epoch_start = on_train_epoch_end = on_train_end = save


def check_every_checkpoint_resumes(folder, make_module, **settings):
    """Resumes from each moment of a fit, with alternating micro batch sizes. Gives that fit."""
    saver = SaveEverywhere(folder)
    unbroken = fit(make_module(2), callbacks=[saver], **settings)
    for number, (path, step) in enumerate(saver.saved):
        resumed = fit(make_module(2 - number % 2), path, **settings)
        expected = {at: samples for at, samples in unbroken.steps.items() if at[0] >= step}
        assert resumed.steps == expected, path
        assert resumed.trainer.global_step == unbroken.trainer.global_step, path
        assert abs(resumed.weight - unbroken.weight) < 1e-12, path
        if number % 2 == 0:
            later = [[at for at in run.evaluations if at[0] > step] for run in (resumed, unbroken)]
            assert later[0] == later[1], path
    return unbroken
