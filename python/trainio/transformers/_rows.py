"""Lays the one row of a packed batch out as several.

`sdpa` and `eager` attention build a mask over the whole row, so its cost grows with the square of
the micro batch. With a row for each pack, it grows with the square of the pack only.
"""

from bisect import bisect_left

import torch
from torch.nn.utils.rnn import pad_sequence

from trainio._packed import PackedDataset
from trainio.transformers._batches import IGNORED, Batch, Served

# Up to here the mask is cheap, and one row needs no padding.
_MAX_JOINED = 1024
# With the position 0, each padding token is a sequence of its own.
_PADDING = {"input_ids": 0, "position_ids": 0, "labels": IGNORED, "source_ids": -1}


def folded(batch: Batch, num_rows: int, max_width: int | None) -> Batch:
    """The sequences in `num_rows` rows that are as narrow as can be, or in more if too wide."""
    lengths = batch["cu_seq_lens_q"].diff().tolist()
    if sum(lengths) <= _MAX_JOINED:
        num_rows = 1
    width = bisect_left(
        range(sum(lengths)), True, max(lengths), key=lambda it: len(_fill(lengths, it)) <= num_rows
    )
    widths = _fill(lengths, min(width, max_width or width))
    if len(widths) == 1:
        return batch
    rows = {
        key: pad_sequence(list(torch.split(batch[key][0], widths)), True, _PADDING[key])
        for key in batch.keys() & _PADDING
    }
    return rows | {"use_cache": False}


def _fill(lengths: list[int], width: int) -> list[int]:
    """The tokens in each row. A sequence longer than `width` has a row to itself."""
    rows: list[int] = []
    for length in filter(None, lengths):
        if not rows or rows[-1] + length > width:
            rows.append(0)
        rows[-1] += length
    return rows


def real_tokens(batch: Batch, dataset: Served) -> torch.Tensor:
    """For each token of a packed batch, whether it is not padding.

    Padding is a sequence with nothing to train, or untrained padding tokens at the end of one.
    """
    record = dataset.record if isinstance(dataset, PackedDataset) else None
    pad_id = record["pad_id"] if record and record["pad_multiple"] > 1 else None
    ids, is_trained = batch["input_ids"].flatten(), batch["labels"].flatten() != IGNORED
    numbers = (batch["position_ids"].flatten()[: len(ids)] == 0).cumsum(0)
    index = torch.arange(1, len(ids) + 1, device=ids.device)

    def last(is_wanted: torch.Tensor) -> torch.Tensor:
        ends = index.new_zeros(len(ids) + 1).scatter_reduce(0, numbers, index * is_wanted, "amax")
        return ends[numbers]

    is_kept = is_trained | (ids != (-1 if pad_id is None else pad_id))
    return (last(is_trained) > 0) & (index <= last(is_kept))
