"""`CheckpointIO` under a real `Trainer`."""

import pickle

import numpy as np
import pytest

import trainio
from support import oracle
from support.checkpoints import frozen, nn, torch
from trainio import checkpoint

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
