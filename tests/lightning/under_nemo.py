"""Runs in NeMo's environment: its `MegatronStrategy` on a CPU, and the oldest Lightning we allow.

Only the CUDA calls and the sharded checkpoint format are replaced.
"""

# ruff: noqa: E402

import logging
import os
import sys
from pathlib import Path
from types import ModuleType

# The package's own `__init__` needs pytest, which this environment lacks.
sys.modules["support"] = ModuleType("support")
sys.modules["support"].__path__ = [str(Path(__file__).parents[1] / "support")]

import fiddle
import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.transformer import TransformerConfig
from nemo import lightning as nl
from nemo.collections.llm.bert.model.base import bert_data_step
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronLossReduction

import trainio
from support.fits import QUIET, check_every_checkpoint_resumes
from support.runs import numbered_corpus
from trainio.lightning import BERTPreTrainingDataModule, GPTPreTrainingDataModule

folder, corpus, _, tokenizer = map(Path, sys.argv[1:])
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
RAMP = {"global_batch_size": 6, "rampup_batch_size": [2, 2, 10]}

# First, because NeMo's strategy patches Lightning's loops for good.
web = numbered_corpus(folder)
for settings in ({"val_check_interval": 4}, {"limit_train_batches": 1.0, "max_epochs": 1}):
    check_every_checkpoint_resumes(
        folder,
        lambda micro: GPTPreTrainingDataModule(web, 8, micro_batch_size=micro, **RAMP),
        **{"max_steps": 6, "limit_val_batches": 2} | settings,
    )

os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
parallel_state.initialize_model_parallel()
torch.cuda.current_device = lambda: "cpu"
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
zeros = torch.zeros
torch.zeros = lambda *args, **kwargs: zeros(*args, **kwargs | {"device": "cpu"})


class Strategy(nl.MegatronStrategy):
    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        TorchCheckpointIO().save_checkpoint(checkpoint, filepath)

    def load_checkpoint(self, checkpoint_path, selective_restore=False):
        return torch.load(checkpoint_path, weights_only=False)

    def load_model_state_dict(self, checkpoint, strict=True):
        pass

    def load_optimizer_state_dict(self, checkpoint, selective_restore=False):
        pass


class Mean(MegatronLossReduction):
    def forward(self, batch, forward_out):
        return forward_out, {"avg": forward_out.detach()}

    def reduce(self, losses):
        return torch.stack([loss["avg"] for loss in losses]).mean()


class Model(pl.LightningModule):
    training_loss_reduction = validation_loss_reduction = test_loss_reduction = Mean()

    def __init__(self):
        super().__init__()
        self.config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
        self.module = torch.nn.Linear(1, 1)
        self.module.config = self.config
        self.module.model_type = None
        self.module.set_input_tensor = lambda tensor: None
        self.seen = {}

    def data_step(self, dataloader_iter):
        return bert_data_step(dataloader_iter)

    def training_step(self, batch, batch_idx=None):
        key = (self.trainer.state.stage.value, self.global_step)
        self.seen.setdefault(key, []).extend(batch["text"].tolist())
        assert len(self.seen[key]) <= get_current_global_batch_size() or not self.training
        return self.module(torch.ones(1)).sum()

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Save(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(folder / f"nemo-{trainer.global_step}.ckpt")


def fit(micro_batch_size, ckpt_path=None, callbacks=None):
    data = BERTPreTrainingDataModule(str(corpus), 32, str(tokenizer), micro_batch_size, **RAMP)
    limits = {"max_steps": 8, "val_check_interval": 3, "limit_val_batches": 2}
    strategy = Strategy(ckpt_async_save=False)
    trainer = nl.Trainer(**QUIET, **limits, strategy=strategy, devices=1, callbacks=callbacks)
    trainer.fit(model := Model(), data, ckpt_path=ckpt_path)
    assert trainer.global_step == 8
    return model.seen, trainer


seen, trainer = fit(2, callbacks=[Save()])
train, valid, _ = trainio.build_datasets("bert", corpus, seq_length=32, tokenizer=tokenizer)
steps = [seen["train", step] for step in range(8)]
assert [len(step) for step in steps] == [2, 2, 2, 4, 6, 6, 6, 6]
assert [row for step in steps for row in step] == train.batch(range(34))["text"].tolist()
for key in [("sanity_check", 0), ("validate", 3), ("validate", 6)]:
    assert seen[key] == valid.batch(range(12))["text"].tolist(), key
assert trainer.datamodule.tokenizer.vocab_size > 0

for step in (2, 3, 4):
    resumed, _ = fit(1, folder / f"nemo-{step}.ckpt")
    expected = {key: rows for key, rows in seen.items() if key[1] > step or key == ("train", step)}
    assert {key: resumed.get(key) for key in expected} == expected, step
    assert ("train", step - 1) not in resumed

extra = io.TrainerContext.construct_extra(trainer)
io.TrainerContext(
    model=nl.Trainer(accelerator="cpu"), trainer=nl.Trainer(accelerator="cpu"), extra=extra
).io_dump(folder / "context", yaml_attrs=[])
rebuilt = io.load_context(folder / "context").extra["datamodule"]
rebuilt = fiddle.build(rebuilt)
assert (type(rebuilt), rebuilt.rampup_batch_size) == (BERTPreTrainingDataModule, [2, 2, 10])
print("ok")
