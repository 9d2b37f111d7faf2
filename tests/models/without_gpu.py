"""What megatron-core needs to run on a CPU, in the releases that NeMo and Bridge use too."""

import contextlib
import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"


def patch_megatron_core():
    import torch

    vars(torch.jit).setdefault("script", lambda function: function)
    from megatron.core.fusions import fused_layer_norm
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    ones = torch.ones
    torch.ones = lambda *size, **options: ones(
        *size, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
    )
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    moe_utils.te_general_gemm = None

    class Kernel:
        """torch's kernel in place of Apex's, inside Megatron's own LayerNorm."""

        forward = staticmethod(lambda: None)

        @staticmethod
        def apply(hidden, weight, bias, shape, epsilon):
            return torch.nn.functional.layer_norm(hidden, shape, weight, bias, epsilon)

    fused_layer_norm.HAVE_FUSED_LAYER_NORM = True
    fused_layer_norm.FusedLayerNormAffineFunction = Kernel
