"""Compares a trainer's dataset with ours, under each option."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import trainio

OPTIONS = [
    {},
    {"pad_to_max_length": True},
    {"pad_seq_length_to_mult": 8},
    {"ceil_to_power_2": True},
    {"pad_to_max_length": True, "pad_cu_seqlens": True},
    {"max_num_samples": 50, "seed": 7},
    {"answer_only_loss": False},
    {"return_cu_seqlen": False},
]


def stand_in_tokenizer(eos_id):
    return SimpleNamespace(eos_id=eos_id, eod=eos_id)


def their_packs(packing, eos_id, multiple=1):
    """Packs and metadata from the trainer's own packer, of samples with EOS in any place."""
    random = np.random.RandomState(0)
    samples = []
    for _ in range(90):
        length = random.randint(2, 60)
        padding = -(length - 1) % multiple
        ids = [*random.choice([eos_id, 5, 300, 70_000, 8], length - 1).tolist(), eos_id]
        mask = [*(random.rand(length - 1) < 0.6).astype(float).tolist(), 1.0]
        samples.append({"input_ids": ids + [eos_id] * padding, "loss_mask": mask + [0.0] * padding})
    sequences, histogram = packing.create_hist(np.array(samples), 128)
    assignments, metadata = packing.create_packing_strategy(histogram, 128, "first_fit_shuffle")
    return packing.fill_packing_strategy(assignments, sequences, 128, eos_id), metadata


def check_metadata(packing, path, metadata_path):
    """The trainer's packer, given our packs as its bins, writes the entry that we wrote."""
    dataset = trainio.PackedDataset(path)
    bins = [(np.diff(item["seq_boundaries"]) - 1).tolist() for item in dataset]
    histogram = np.bincount(np.concatenate(bins)).tolist()
    real, packing.first_fit_shuffle = packing.first_fit_shuffle, lambda *_, **__: bins
    _, expected = packing.create_packing_strategy(histogram, dataset.pack_size, "first_fit_shuffle")
    packing.first_fit_shuffle = real
    entry = json.loads(Path(metadata_path).read_text())[0]
    assert {key: entry[key] for key in expected} == expected


def compare(theirs, ours, ignored=()):
    """Returns the number of batches that were compared."""
    assert len(theirs) == len(ours)
    groups = [[index] for index in range(len(ours))] + [[0, 1], [len(ours) - 1, -1, 0]]
    for indices in groups:
        expected = theirs.collate_fn([theirs[index] for index in indices])
        found = ours.collate_fn([ours[index] for index in indices])
        assert found.keys() == expected.keys(), (found.keys(), expected.keys())
        for key in expected.keys() - ignored:
            if hasattr(expected[key], "numpy"):
                np.testing.assert_array_equal(found[key], expected[key].numpy(), key, strict=True)
            else:
                assert found[key] == expected[key], key
    return len(groups)
