"""`CheckpointIO` under a real `Trainer`."""

import pickle
import time
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import oracle
from support.checkpoints import frozen, nn, torch
from trainio import checkpoint
from trainio._native import checkpoint as native

lightning = oracle("lightning.pytorch")
CheckpointIO = oracle("trainio.lightning").CheckpointIO
pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self, seed=0, sizes=(3, 1)):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.layer = nn.Linear(*sizes)

    def training_step(self, batch, _):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


def fit(folder, num_epochs, plugins, seed=0, resume=None):
    saver = lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=num_epochs, callbacks=[saver], plugins=plugins, **quiet
    )
    batches = torch.utils.data.DataLoader(torch.arange(12.0).reshape(4, 3), 2)
    trainer.fit(model := Model(seed), batches, ckpt_path=resume)
    return frozen(model.state_dict())


@pytest.mark.parametrize(
    ("writer", "reader"), [("ours", "ours"), ("ours", "stock"), ("stock", "ours")]
)
def test_a_fit_resumes_from_either_ones_files(tmp_path, writer, reader):
    plugins = {"ours": [pickle.loads(pickle.dumps(CheckpointIO()))], "stock": []}
    fit(tmp_path / "a", 3, plugins[writer])
    assert sorted(file.name for file in (tmp_path / "a").iterdir()) == ["epoch=2.ckpt", "last.ckpt"]
    last = tmp_path / "a/last.ckpt"
    assert checkpoint.open(last).step == 6
    assert Model.load_from_checkpoint(last).hparams.sizes == (3, 1)
    assert fit(tmp_path / "a", 5, plugins[reader], 1, last) == fit(tmp_path / "b", 5, [])


def test_a_failed_save_keeps_the_file_that_it_was_to_replace(tmp_path):
    io = CheckpointIO()
    io.save_checkpoint({"w": torch.ones(1)}, tmp_path / "old.ckpt")
    io.save_checkpoint({"w": torch.ones(1)}, tmp_path / "old.ckpt/new.ckpt")
    io.remove_checkpoint(tmp_path / "old.ckpt")
    with pytest.raises(trainio.StorageError):
        io.teardown()
    assert io.load_checkpoint(tmp_path / "old.ckpt")["w"] == 1


def test_torch_reads_a_numpy_scalar_as_a_number(tmp_path):
    CheckpointIO(asynchronous=False).save_checkpoint({"lr": np.float64(0.1)}, tmp_path / "a.ckpt")
    assert torch.load(tmp_path / "a.ckpt") == {"lr": 0.1}


class Scored(Model):
    def training_step(self, batch, index):
        self.log("loss", [3.0, 4.0, 5.0, 1.0, 6.0, 2.0][self.global_step])
        return super().training_step(batch, index)


def files_after_a_fit(folder, plugins, settings, kind=lightning.callbacks.ModelCheckpoint):
    savers = [kind(folder, every_n_train_steps=1, **it) for it in settings]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=6, callbacks=savers, plugins=plugins, **quiet
    )
    trainer.fit(Scored(), torch.utils.data.DataLoader(torch.ones(6, 3)))
    return {it.name: (checkpoint.open(it).step, it.is_symlink()) for it in folder.iterdir()}


@pytest.fixture
def slow_disk(monkeypatch):
    """Makes each save outlast a training step. Gives what `last.ckpt` led to during each."""
    save, seen = native.save_torch, []

    def slowly(tree, path):
        time.sleep(0.05)
        link = Path(path).with_name("last.ckpt")
        seen.append(link.exists() if link.is_symlink() else None)
        save(tree, path)

    monkeypatch.setattr(native, "save_torch", slowly)
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        [{"filename": "best", "monitor": "loss", "save_top_k": 3}],
        [{"filename": "{epoch}", "monitor": "loss", "save_top_k": 2, "save_last": True}],
        [{"filename": "all", "save_top_k": -1}],
        [{"monitor": "loss", "save_top_k": 2, "save_last": "link"}],
        [{"save_last": "link"}],
        [{"monitor": "loss"}, {"monitor": "loss", "mode": "max", "save_top_k": 2}],
    ],
)
def test_top_k_keeps_the_files_that_it_keeps_without_the_plugin(tmp_path, slow_disk, settings):
    ours = files_after_a_fit(tmp_path / "ours", [CheckpointIO()], settings)
    assert ours == files_after_a_fit(tmp_path / "stock", [], settings)
    assert slow_disk and False not in slow_disk


def test_saving_over_lightnings_link_spares_the_file_that_it_led_to(tmp_path):
    io = CheckpointIO(asynchronous=False)
    io.save_checkpoint({"global_step": 1}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    io.save_checkpoint({"global_step": 2}, tmp_path / "last.ckpt")
    steps = {it.name: checkpoint.open(it).step for it in tmp_path.iterdir()}
    assert steps == {"best.ckpt": 1, "last.ckpt": 2}


def test_top_k_under_a_subclass_that_looks_for_files_itself(tmp_path, slow_disk):
    class Saver(lightning.callbacks.ModelCheckpoint):
        def file_exists(self, filepath, trainer):
            return Path(filepath).exists()

    settings = [{"filename": "all", "monitor": "loss", "save_top_k": -1}]
    files = files_after_a_fit(tmp_path, [CheckpointIO()], settings, Saver)
    assert sorted(step for step, _ in files.values()) == [1, 2, 3, 4, 5, 6], files
