"""Runs in NeMo's environment: its `MegatronStrategy` on a CPU, and the oldest Lightning we allow.

Only the CUDA calls and the sharded checkpoint format are replaced.
"""

# ruff: noqa: E402

import contextlib
import logging
import os
import sys
from pathlib import Path
from types import ModuleType

# The package's own `__init__` needs pytest, which this environment lacks.
sys.modules["support"] = ModuleType("support")
sys.modules["support"].__path__ = [str(Path(__file__).parents[1] / "support")]

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import (
    destroy_num_microbatches_calculator,
    get_current_global_batch_size,
)
from megatron.core.transformer import TransformerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers import AutoTokenizer
from nemo.collections.llm.bert.model.base import bert_data_step
from nemo.collections.llm.gpt.model.base import gpt_data_step
from nemo.collections.llm.t5.data import PreTrainingDataModule as T5DataModule
from nemo.collections.llm.t5.model.t5 import t5_data_step
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronLossReduction

import trainio
import trainio.lightning as ours
from support.fits import QUIET, check_every_checkpoint_resumes
from support.runs import numbered_corpus

folder, (corpus, other_corpus, tokenizer) = Path(sys.argv[1]), sys.argv[2:]
chats = Path(__file__).parents[2] / "examples" / "chats.jsonl"
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
RAMP = {"global_batch_size": 6, "rampup_batch_size": [2, 2, 10]}

# First, because NeMo's strategy patches Lightning's loops for good.
web = numbered_corpus(folder)
for settings in ({"val_check_interval": 4}, {"limit_train_batches": 1.0, "max_epochs": 1}):
    check_every_checkpoint_resumes(
        folder,
        lambda micro: ours.GPTPreTrainingDataModule(web, 8, micro_batch_size=micro, **RAMP),
        **{"max_steps": 6, "limit_val_batches": 2} | settings,
    )

os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
torch.distributed.init_process_group(
    "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
)
parallel_state.initialize_model_parallel()
torch.cuda.current_device = lambda: "cpu"
torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
torch.cuda.Stream = lambda: None
torch.cuda.stream = contextlib.nullcontext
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
    training_loss_reduction = validation_loss_reduction = property(lambda _: Mean())

    def __init__(self, data_step, key):
        super().__init__()
        self.config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
        self.module = torch.nn.Linear(1, 1)
        self.module.config = self.config
        self.module.model_type = None
        self.module.set_input_tensor = lambda tensor: None
        self.data_step, self.key, self.seen = data_step, key, {}

    def training_step(self, batch, batch_idx=None):
        key = (self.trainer.state.stage.value, self.global_step)
        self.seen.setdefault(key, []).extend(batch[self.key].tolist())
        assert len(self.seen[key]) <= get_current_global_batch_size() or not self.training
        return self.module(torch.ones(1)).sum()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Save(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(folder / f"nemo-{trainer.global_step}.ckpt")


STEPS = {
    "bert": (bert_data_step, "text"),
    "gpt": (gpt_data_step, "tokens"),
    "t5": (t5_data_step, "text_enc"),
}


def fit(kind, data, from_step=None, **limits):
    """What each step and evaluation read. A fit from the start saves after every step."""
    destroy_num_microbatches_calculator()
    limits = {"max_steps": 8, "val_check_interval": 3, "limit_val_batches": 2} | limits
    callbacks = [] if from_step else [Save()]
    strategy = Strategy(ckpt_async_save=False)
    trainer = nl.Trainer(**QUIET, **limits, strategy=strategy, devices=1, callbacks=callbacks)
    model = Model(*STEPS[kind])
    trainer.fit(model, data, ckpt_path=from_step and folder / f"nemo-{from_step}.ckpt")
    assert trainer.global_step == 8
    return model.seen


def check_resumed(resumed, unbroken, step):
    expected = {at: rows for at, rows in unbroken.items() if at[1] > step or at == ("train", step)}
    assert {at: resumed.get(at) for at in expected} == expected, step
    assert ("train", step - 1) not in resumed


def bert(micro_batch_size):
    return ours.BERTPreTrainingDataModule(corpus, 32, tokenizer, micro_batch_size, **RAMP)


# Ramp-up, evaluation, and resuming with another micro batch size.
seen = fit("bert", data := bert(2))
options = {"seq_length": 32, "tokenizer": tokenizer}
train, valid, _ = trainio.build_datasets("bert", corpus, **options)
steps = [seen["train", step] for step in range(8)]
assert [len(step) for step in steps] == [2, 2, 2, 4, 6, 6, 6, 6]
assert [row for step in steps for row in step] == train.batch(range(34))["text"].tolist()
for key in [("sanity_check", 0), ("validate", 3), ("validate", 6)]:
    assert seen[key] == valid.batch(range(12))["text"].tolist(), key
for step in (2, 3, 4):
    check_resumed(fit("bert", bert(1), step), seen, step)

# The constructor's arguments come back from the context that NeMo saves with a checkpoint.
context = io.TrainerContext(
    model=llm.GPTModel(llm.GPTConfig126M(apply_rope_fusion=False)),
    trainer=nl.Trainer(accelerator="cpu"),
    extra=io.TrainerContext.construct_extra(data.trainer),
)
context.io_dump(folder / "context", yaml_attrs=[])
rebuilt = io.load_context(folder / "context").extra["datamodule"]
assert (type(rebuilt), rebuilt.rampup_batch_size) == (type(data), [2, 2, 10])
assert rebuilt.tokenizer.vocab_size == data.tokenizer.vocab_size

# Full validation, which NeMo's own module cannot do.
seen = fit("bert", bert(2), limit_val_batches=1.0)
everything = trainio.build_datasets("bert", corpus, **options, full_validation=True)[1]
rows = everything.batch(range(len(everything)))["text"].tolist()
assert len(seen["validate", 3]) - len(rows) in range(6)
assert {*map(tuple, seen["validate", 3])} >= {*map(tuple, rows)}


class SortedTokenizer(AutoTokenizer):
    """NeMo draws random tokens from this table, whose order otherwise differs in each process."""

    @property
    def inv_vocab(self):
        return dict(sorted(super().inv_vocab.items()))


# In Megatron's order, NeMo's own modules give the same steps, and their checkpoints move over.
wrapped = SortedTokenizer(tokenizer)
blend = ["3", corpus, "7", other_corpus]
for kind, paths, theirs, mine in [
    ("bert", blend, llm.BERTPreTrainingDataModule, ours.BERTPreTrainingDataModule),
    ("gpt", ["1", corpus], llm.PreTrainingDataModule, ours.GPTPreTrainingDataModule),
    ("t5", [corpus], T5DataModule, ours.T5PreTrainingDataModule),
]:
    arguments = {"seq_length": 32, "tokenizer": wrapped, "split": "8,1,1", "num_workers": 0}
    arguments |= {"micro_batch_size": 2, "global_batch_size": 4}
    seen = fit(kind, theirs(paths, **arguments))
    check_resumed(fit(kind, mine(paths, **arguments, order="megatron"), 4), seen, 4)
    found = fit(kind, mine(paths, **arguments, order="megatron"))
    # Ours may also validate after the last step, because its data ends there.
    assert found.keys() - seen.keys() <= {("validate", 8)} and found | seen == found, kind

# Packs, through NeMo's GPT step, across epochs.
packs = folder / "packs.npy"
trainio.pack([chats], packs, tokenizer=chats.with_name("tokenizer"), pack_size=256)
dataset = trainio.PackedDataset(packs)


def packed():
    return ours.PackedFineTuningDataModule(packs, packs, global_batch_size=2)


seen = fit("gpt", packed(), val_check_interval=1, limit_val_batches=1.0)
served = [row for step in range(8) for row in seen["train", step]]
stored = [dataset.batch([at])["tokens"][0].tolist() for at in range(len(dataset))]
assert len(stored) < 8 and sorted(served[: len(stored)]) == sorted(stored)
assert seen["validate", 1][: len(stored)] == stored
check_resumed(fit("gpt", packed(), 5, val_check_interval=1, limit_val_batches=1.0), seen, 5)
print("ok")
