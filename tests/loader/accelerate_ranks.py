"""The manual's Accelerate loop on two gloo ranks, and the wrappings that would shard twice."""

import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import trainio
from support.packs import mixed_packs
from support.ranks import run_ranks
from support.trainers import tiny

FOLDER = Path(sys.argv[1])
PACKS = mixed_packs(FOLDER / "a.parquet", 80)[0]
tiny()


def loader_of(**options):
    dataset = trainio.PackedDataset(PACKS)
    return trainio.Loader(dataset, global_batch_size=8, tensors=True, **options)


def train(num_steps, *, resume=False):
    accelerator, model = Accelerator(cpu=True), tiny()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = loader_of(micro_batch_size=2, balance=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert (loader.dp_rank, loader.dp_size) == (accelerator.process_index, 2)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(FOLDER / "saved")
    for _, micro_batches in zip(range(num_steps), loader.steps(), strict=False):
        count = loader.step_counts.num_trained_tokens / loader.dp_size
        for batch in micro_batches:
            accelerator.backward(model(**batch, num_items_in_batch=count).loss)
        optimizer.step()
        optimizer.zero_grad()
    if not resume:
        accelerator.save_state(FOLDER / "saved")
    accelerator.wait_for_everyone()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


class Around(IterableDataset):
    def __iter__(self):
        for batch in loader_of(micro_batch_size=1):
            yield batch["input_ids"][0, :2]


def work():
    for config in [{}, {"dispatch_batches": False}, {"use_stateful_dataloader": True}]:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**config))
        for wrapped in [
            DataLoader(loader_of(micro_batch_size=1), batch_size=None),
            DataLoader(loader_of(micro_batch_size=1), collate_fn=lambda batches: batches[0]),
            StatefulDataLoader(loader_of(micro_batch_size=1), batch_size=None),
            skip_first_batches(loader_of(micro_batch_size=1), 2),
        ]:
            with pytest.raises(trainio.UsageError, match="already serves one rank"):
                list(accelerator.prepare(wrapped))
        # By default only rank 0 iterates, and the other would wait for it.
        if not accelerator.process_index or "dispatch_batches" in config:
            with pytest.raises(trainio.UsageError, match="already serves one rank"):
                list(accelerator.prepare(DataLoader(Around())))
    train(1)
    return train(2, resume=True)


results = run_ranks(2, work)
model = tiny()
for _, batch in zip(range(3), loader_of(micro_batch_size=8), strict=False):
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()
for weights in results:
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.testing.assert_close(torch.from_numpy(weights), expected)
