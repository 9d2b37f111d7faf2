"""Runs in NeMo's or Bridge's environment, and prints what their own classes do with some cases."""

import json
import sys


def step_schedule(schedule, seq_length, num_steps):
    import torch

    vars(torch.jit).setdefault("script", lambda function: function)
    from megatron.core import num_microbatches_calculator as calculator

    calculator.init_num_microbatches_calculator(
        rank=1,
        micro_batch_size=2,
        data_parallel_size=2,
        step_batch_size_schedule=schedule,
        seq_length=seq_length,
    )
    consumed, counts = 0, []
    for _ in range(num_steps):
        calculator.update_num_microbatches(consumed)
        counts.append(calculator.get_num_microbatches())
        consumed += calculator.get_current_global_batch_size()
    calculator.destroy_num_microbatches_calculator()
    return counts


def sampler(kind, num_samples, consumed, micro, size, dp_size, num_passes):
    from nemo.lightning.data import add_megatron_sampler
    from torch.utils.data import DataLoader

    def indices(rank):
        loader = DataLoader(range(num_samples))
        options = {"consumed_samples": consumed, "rank": rank, "world_size": dp_size}
        loader = add_megatron_sampler(loader, micro, size, dataloader_type=kind, **options)
        return [index for _ in range(num_passes) for batch in loader for index in batch.tolist()]

    return [indices(rank) for rank in range(dp_size)]


function = {"step_schedule": step_schedule, "sampler": sampler}[sys.argv[1]]
print("\n" + json.dumps([function(*case) for case in json.loads(sys.argv[2])]))
