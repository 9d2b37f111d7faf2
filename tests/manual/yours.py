"""What each page leaves to its reader, such as `model`. Each function runs in the page's folder."""

import os
from pathlib import Path

from manual.inputs import Net

import trainio
from support import SMOLLM2, models, oracle

torch = oracle("torch")


def loss_of(model, batch):
    return model(batch["tokens"]).square().mean()


def _training():
    model = Net()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01)}


def _dataset(num_samples):
    return trainio.build_datasets(
        "gpt", "web_text_document", seq_length=8, num_samples=num_samples
    )[0]


def _for_runs():
    names = _training()
    return names | {
        "scheduler": torch.optim.lr_scheduler.ConstantLR(names["optimizer"]),
        "loader": trainio.Loader(_dataset(1001), micro_batch_size=1),
        "train_step": len,
    }


def _for_backends():
    return _training() | {
        "dataset": _dataset(512),
        "loss_of": loss_of,
        "longest_batch": lambda size: {"tokens": torch.zeros(size, 8)},
    }


def _for_lightning():
    class Module(oracle("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch["text"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return {"model": Module()}


def _for_the_guide():
    has_small_hub = "127.0.0.1" in os.environ.get("HF_ENDPOINT", "")
    return {"local_model": "my-model" if has_small_hub else SMOLLM2}


NAMES = {
    "docs/backends.md": _for_backends,
    "docs/checkpoints.md": lambda: {"model": Net()},
    "docs/fine-tuning.md": _for_the_guide,
    "docs/lightning.md": _for_lightning,
    "docs/packed-files.md": lambda: {"model": models.load_model(Path("my-model"))},
    "docs/pretraining.md": lambda: _training() | {"loss_of": loss_of},
    "docs/runs.md": _for_runs,
    "docs/trainers.md": lambda: {
        "model": models.load_model(Path("my-model")),
        "tokenizer": oracle("transformers").AutoTokenizer.from_pretrained("examples/tokenizer"),
    },
}
