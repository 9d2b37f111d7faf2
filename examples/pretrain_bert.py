"""Pretrains a small BERT on a blend under Lightning, kills it, and resumes on more ranks."""

import json
import os
import random
import shutil
import signal
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.multiprocessing.spawn import ProcessExitedException
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from transformers import BertConfig, BertForMaskedLM

import trainio
from trainio.lightning import BERTPreTrainingDataModule, CheckpointIO

TOKENIZER = "google-bert/bert-base-uncased"
OUT = Path("out/pretrain_bert")
NUM_STEPS, SAVE_EVERY, KILL_AT = 30, 10, 15
# Each sentence of a corpus takes one phrase from each of its lists.
CORPORA = {
    "farm": [["The goat", "A horse", "Our dog"], ["eats", "finds"], ["hay.", "apples.", "corn."]],
    "port": [["The ship", "A ferry", "Our boat"], ["loads", "brings"], ["coal.", "salt.", "tea."]],
}


def make_corpus(name: str) -> str:
    """Writes and tokenizes documents, and gives the prefix of the token files."""
    draw = random.Random(name)
    with (OUT / f"{name}.jsonl").open("w") as file:
        for _ in range(500):
            words = [draw.choice(phrases) for _ in range(8) for phrases in CORPORA[name]]
            print(json.dumps({"text": " ".join(words)}), file=file)
    report = trainio.tokenize(
        file.name, OUT / name, tokenizer=TOKENIZER, split_sentences=True, overwrite=True
    )
    print(f"{name}: {report.num_sequences} sentences, {report.num_tokens} tokens")
    return report.prefixes[0]


class Bert(pl.LightningModule):
    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        # Lightning does not save random states, so dropout would differ after any resume.
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        # More ranks add gradients in another order. In float64 that stays far below any real fault.
        self.model = BertForMaskedLM(
            BertConfig(num_hidden_layers=2, **shape, **no_dropout)
        ).double()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = self.model.bert(batch["text"], batch["padding_mask"], batch["types"])[0]
        is_masked = batch["loss_mask"].bool()
        logits = self.model.cls(hidden[is_masked])
        # A mean over masked tokens would depend on how a step is split into micro batches.
        return cross_entropy(logits, batch["labels"][is_masked], reduction="sum") / len(hidden)

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("loss", self.training_step(batch), batch_size=len(batch["text"]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Kill(pl.Callback):
    """Stands in for a lost machine: no handler runs, and nothing more is saved."""

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == KILL_AT:
            os.kill(os.getpid(), signal.SIGKILL)


def make_trainer(num_ranks: int, *callbacks: pl.Callback) -> pl.Trainer:
    return pl.Trainer(
        accelerator="cpu",
        devices=num_ranks,
        strategy="ddp_spawn" if num_ranks > 1 else "auto",
        max_steps=NUM_STEPS,
        limit_val_batches=4,
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
        plugins=[CheckpointIO(asynchronous=False)],
        enable_checkpointing=bool(callbacks),
        default_root_dir=OUT,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(OUT / "checkpoints", ignore_errors=True)
    blend: list[int | str] = [30, make_corpus("farm"), 70, make_corpus("port")]

    def data() -> BERTPreTrainingDataModule:
        # The module sets gradient accumulation, so a step has 24 samples on any number of ranks.
        return BERTPreTrainingDataModule(
            blend, seq_length=32, tokenizer=TOKENIZER, micro_batch_size=4, global_batch_size=24
        )

    def saver() -> pl.Callback:
        return pl.callbacks.ModelCheckpoint(every_n_train_steps=SAVE_EVERY, save_last=True)

    def validation_loss(model: Bert) -> float:
        return make_trainer(1).validate(model, data(), verbose=False)[0]["loss"]

    unbroken = Bert(seed=0)
    before = validation_loss(unbroken)
    make_trainer(1).fit(unbroken, data())
    after = validation_loss(unbroken)
    print(f"unbroken on 1 rank: validation loss {before:.1f} -> {after:.1f}")
    assert after < before / 2, "the loss did not fall"

    try:
        make_trainer(2, saver(), Kill()).fit(Bert(seed=0), data())
    except ProcessExitedException as error:
        print(f"on 2 ranks: {error.signal_name} after step {KILL_AT}")
    else:
        raise AssertionError("the run was not killed")

    # With another seed, only the checkpoint can lead to the same weights.
    resumed = Bert(seed=1)
    make_trainer(3, saver()).fit(resumed, data(), ckpt_path="last")
    ours, theirs = (parameters_to_vector(it.parameters()) for it in (resumed, unbroken))
    difference = (ours - theirs).abs().max().item()
    print(f"resumed on 3 ranks: weights differ from the unbroken run's by {difference:.1e}")
    assert difference < 1e-8, "the resumed run is another run"


if __name__ == "__main__":
    main()
