"""Four ranks in megatron-core's groups at TP 2 and DP 2. Prints what each one's loader gives."""

import json
import sys

import trainio
from support import oracle
from support.ranks import run_ranks
from support.runs import gpt, rows

groups = oracle("megatron.core.parallel_state")


def work():
    dataset = gpt(sys.argv[1], 64)
    refusal = None
    try:
        trainio.Loader(dataset, micro_batch_size=2)
    except trainio.UsageError as error:
        refusal = str(error)
    groups.initialize_model_parallel(tensor_model_parallel_size=2)
    loader = trainio.Loader(dataset, micro_batch_size=2, global_batch_size=8)
    return {
        "refusal": refusal,
        "tp_rank": groups.get_tensor_model_parallel_rank(),
        "rows": [row for batch in loader for row in rows(batch)],
        "state": loader.state_dict(),
    }


print("\n" + json.dumps(run_ranks(4, work)))
