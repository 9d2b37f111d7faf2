"""megatron-core expects a GPU. Importing this first lets it run a small model without one."""

import contextlib
import os
from typing import Any

import torch

os.environ["TORCHDYNAMO_DISABLE"] = "1"
# megatron-core reads this name on import, and torch 2.16 no longer has it.
vars(torch.jit).setdefault("script", lambda function: function)

from megatron.core.tensor_parallel.random import CudaRNGStatesTracker  # noqa: E402

cuda: Any = torch.cuda
cuda.current_device = lambda: "cpu"
cuda.synchronize = lambda *_: None
CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
