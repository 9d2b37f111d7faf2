"""Runs on two gloo ranks. Its arguments are the packs and a folder for the results."""

import gc
import os
import pickle
import signal
import sys
from pathlib import Path

from transformers.distributed import DistributedConfig

import trainio
from support.ranks import run_ranks
from support.trainers import ADAM, SPLITS, make, run, tiny, transformers
from trainio.errors import UnsupportedError
from trainio.transformers import Trainer
from trainio.trl import SFTTrainer


def on_ranks(kind, path, folder, size, num_micro_batches, **options):
    options |= {"per_device_train_batch_size": size, "ddp_backend": "gloo"}
    packs = trainio.PackedDataset(path, return_sources=True)
    model = options.pop("model", None) or tiny()
    return make(
        kind, model, packs, folder, gradient_accumulation_steps=num_micro_batches, **options
    )


def steps_and_evaluations(path, folder):
    results = {}
    for kind in (Trainer.__name__, SFTTrainer.__name__):
        for split in SPLITS:
            options = {"max_steps": 1, "per_device_eval_batch_size": split[0]}
            trainer = on_ranks(kind, path, folder, *split, **options)
            # In the stock class, an evaluation before training turns DDP off.
            metrics = trainer.evaluate(trainer.train_dataset)
            labels = trainer.predict(trainer.train_dataset).label_ids
            results[kind, split] = run(trainer), metrics, labels
        sharding = DistributedConfig(fsdp_size=2)
        saved = folder.parent / "model"
        model = transformers.AutoModelForCausalLM.from_pretrained(
            saved, distributed_config=sharding
        )
        options = {"model": model, "max_steps": 2, "max_grad_norm": 100}
        trainer = on_ranks(kind, path, folder, 1, 6, **options)
        trainer.train()
        results[kind, "sharded"] = trainer.state.log_history[:2]
    for strategy in ("random", "batch_rebalance"):
        options = {"max_steps": 1, "train_sampling_strategy": strategy}
        results[strategy] = run(on_ranks("Trainer", path, folder, 1, 5, **options))
    for name, options in {
        "leaky": {"model": tiny("bloom")},
        "local": {"average_tokens_across_devices": False},
    }.items():
        try:
            on_ranks("Trainer", path, folder, 1, 1, **options).train()
        except UnsupportedError as error:
            results[name] = str(error)
    # As if Accelerate had renamed its mark of a prepared model.
    trainer = on_ranks("Trainer", path, folder, 1, 6)
    trainer.evaluate(trainer.train_dataset)
    trainer._undo_evaluation_setup = lambda: None
    try:
        trainer.train()
    except UnsupportedError as error:
        results["unwrapped"] = str(error)
    return results


def killed(path, folder):
    class Kill(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                os.kill(os.getpid(), signal.SIGKILL)

    options = {"save_strategy": "steps", "save_steps": 2, "parts": {"callbacks": [Kill]}}
    on_ranks("Trainer", path, folder, 1, 2, **ADAM | options).train()


if __name__ == "__main__":
    gc.collect = lambda *_: 0
    path, folder = sys.argv[1], Path(sys.argv[2])
    tiny().save_pretrained(folder / "model")
    results = [
        run_ranks(2, work, path, folder / work.__name__) for work in (steps_and_evaluations, killed)
    ]
    (folder / "results").write_bytes(pickle.dumps(results))
