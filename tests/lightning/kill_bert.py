"""Trains a small BERT under DDP: unbroken, killed inside a step, resumed, and resumed resized."""

import json
import os
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForPreTraining

import trainio
from support.corpora import TOKENS
from support.fits import QUIET
from support.ranks import run_ranks
from trainio.lightning import BERTPreTrainingDataModule

folder, first, second, tokenizer = sys.argv[1:]
DATA = {
    "paths": ["3", first, "7", second],
    "tokenizer": tokenizer,
    "seq_length": 32,
    "split": "97,3,0",
}


class Bert(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        # Lightning does not save the random state, so dropout would differ after any resume.
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = BertConfig(vocab_size=len(TOKENS), num_hidden_layers=1, **shape, **no_dropout)
        self.bert = BertForPreTraining(config).double()
        self.num_validated = 0

    def training_step(self, batch):
        out = self.bert(batch["text"], batch["padding_mask"], batch["types"])
        logits, labels = out.prediction_logits.flatten(0, 1), batch["labels"].flatten()
        masked = cross_entropy(logits, labels, ignore_index=-1, reduction="sum") / len(labels)
        return masked + cross_entropy(out.seq_relationship_logits, batch["is_random"])

    def on_validation_start(self):
        self.num_validated = 0

    def validation_step(self, batch):
        self.num_validated += int(batch["loss_mask"].any(1).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def weights(self):
        return torch.cat([weight.detach().flatten() for weight in self.parameters()]).numpy()


class Kill(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step == 5 and not trainer.train_dataloader.loader.at_step_boundary:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def train(micro_batch_size, ckpt_path=None, is_killed=False):
    sizes = {"global_batch_size": 36, "rampup_batch_size": [12, 12, 72]}
    data = BERTPreTrainingDataModule(**DATA, micro_batch_size=micro_batch_size, **sizes)
    saver = pl.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=4)
    trainer = pl.Trainer(
        **QUIET | {"enable_checkpointing": is_killed},
        strategy="ddp",
        devices=torch.distributed.get_world_size(),
        max_steps=8,
        callbacks=[saver, Kill()] if is_killed else [],
    )
    trainer.fit(model := Bert(), datamodule=data, ckpt_path=ckpt_path)
    return model.weights(), model.num_validated


unbroken = run_ranks(2, train, 3)
exit_codes = run_ranks(2, train, 3, None, True)
resumed = run_ranks(2, train, 3, Path(folder, "last.ckpt"))
resized = run_ranks(3, train, 2, Path(folder, "last.ckpt"))
final = unbroken[0][0]
report = {
    "exit_codes": exit_codes,
    "learnt": abs(final - Bert().weights()).max(),
    "resumed": max(abs(final - weights).max() for weights, _ in resumed),
    "resized": max(abs(final - weights).max() for weights, _ in resized),
    "num_validated": [sum(count for _, count in run) for run in (unbroken, resumed, resized)],
    "num_validation_samples": len(trainio.build_datasets("bert", **DATA, full_validation=True)[1]),
}
print("\n" + json.dumps(report))
