"""Saves GPT samples with `cu_seqlens`, which megatron-core has from 0.19 on."""

import sys
from types import SimpleNamespace

import numpy as np
import torch

vars(torch.jit).setdefault("script", lambda function: function)

from megatron.core.datasets import blended_megatron_dataset_builder, gpt_dataset  # noqa: E402

prefix, folder = sys.argv[1:]
for has_extra in (True, False):
    config = gpt_dataset.GPTDatasetConfig(
        random_seed=1234,
        sequence_length=100,
        blend=([prefix], None),
        split="1,1",
        path_to_cache=f"{folder}/cache-{has_extra}",
        tokenizer=SimpleNamespace(unique_identifiers={}, vocab_size=2**20, eod=6),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
        inter_document_masking=True,
        drop_last_partial_validation_sequence=False,
        add_extra_token_to_sequence=has_extra,
    )
    datasets = blended_megatron_dataset_builder.BlendedMegatronDatasetBuilder(
        gpt_dataset.GPTDataset, [300, None, None], lambda: True, config
    ).build()
    for split, dataset in enumerate(datasets[:2]):
        dataset.masks_and_position_ids_are_cacheable = False
        batch = torch.utils.data.default_collate([dataset[at] for at in range(len(dataset))])
        np.savez(f"{folder}/{has_extra}-{split}.npz", **batch)
