"""Runs the preference trainers on gloo ranks. It takes their number, and the packs' folder."""

import gc
import pickle
import sys
from pathlib import Path

from transformers.distributed import DistributedConfig

import trainio
import trainio.trl
from support.preferences import Case, tiny_model, torch, train
from support.ranks import run_ranks

GLOBAL_BATCH_SIZE = 6
SPLITS = ["micro batches", "one batch"]
CASES = {
    "dpo": Case("DPO", {"loss_type": ["sigmoid", "sft"], "activation_checkpointing": True}),
    "dpo, sorted": Case("DPO", {"loss_type": "aot"}),
    "dpo, lora": Case("DPO", reference="adapter"),
    "kto": Case("KTO"),
    "reward": Case("Reward", {"center_rewards_coefficient": 0.3}),
}


def evaluate_and_train(folder):
    num_ranks = torch.distributed.get_world_size()
    results, share = {}, GLOBAL_BATCH_SIZE // num_ranks
    for name, case in CASES.items():
        dataset = trainio.PackedDataset(folder / f"{case.kind}.parquet")
        for split, size in zip(SPLITS, (1, share), strict=True):
            trainer = case.ours(
                dataset,
                folder,
                ddp_backend="gloo",
                per_device_train_batch_size=size,
                per_device_eval_batch_size=size,
                gradient_accumulation_steps=share // size,
                train_sampling_strategy="batch_rebalance" if size == 1 else "random",
            )
            metrics = trainer.evaluate(dataset)
            results[name, split] = train(trainer), metrics
        if case.reference == "model":
            saved, sharding = folder / case.kind, DistributedConfig(fsdp_size=num_ranks)
            model = type(trainer.model).from_pretrained(saved, distributed_config=sharding)
            sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": share}
            trainer = case.ours(
                dataset, folder, given={"model": model}, ddp_backend="gloo", **sizes
            )
            trainer.train()
            results[name, "sharded"] = trainer.state.log_history[:-1]
    return results


if __name__ == "__main__":
    num_ranks, folder = int(sys.argv[1]), Path(sys.argv[2])
    for kind in ("DPO", "KTO", "Reward"):
        # Imported once, before the ranks fork.
        getattr(trainio.trl, f"{kind}Trainer")
        tiny_model(kind).save_pretrained(folder / kind)
    # A trainer collects garbage before it starts, which takes longer than these runs.
    gc.freeze()
    results = run_ranks(num_ranks, evaluate_and_train, folder)
    assert all(isinstance(it, dict) for it in results), results
    (folder / "results").write_bytes(pickle.dumps(results))
