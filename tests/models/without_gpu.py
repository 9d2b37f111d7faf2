"""What megatron-core needs to run on a CPU, in the releases that NeMo and Bridge use too."""

import contextlib
import datetime
import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"


def patch_megatron_core():
    import torch

    vars(torch.jit).setdefault("script", lambda function: function)
    from megatron.core.fusions import fused_layer_norm
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    def on_cpu(make):
        return lambda *args, **options: make(
            *args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
        )

    for name in ("arange", "empty", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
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


def start_rank(folder, rank=0, size=1, **parallel_sizes):
    """Starts the process groups of megatron-core 0.21."""
    import torch
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

    # This release keeps the table of angles on a GPU.
    RotaryEmbedding._get_cached_emb = lambda rotary, length, offset, *_: rotary._get_emb_and_scale(
        length, offset
    )

    torch.cuda.get_rng_state = torch.get_rng_state
    torch.nn.Module.cuda = lambda module, *_, **__: module
    store = torch.distributed.FileStore(str(folder / "store"), size)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # If one rank fails, the other stops waiting for it.
    place = {"rank": rank, "world_size": size, "timeout": datetime.timedelta(minutes=1)}
    torch.distributed.init_process_group("gloo", store=store, **place)
    parallel_state.initialize_model_parallel(distributed_timeout_minutes=1, **parallel_sizes)


def logits_of(model, tokens, is_bert):
    import torch

    tokens = torch.tensor(tokens)
    with torch.no_grad():
        if is_bert:
            return model.eval()(tokens, torch.ones_like(tokens), torch.zeros_like(tokens))[0]
        return model.eval()(tokens, torch.arange(tokens.shape[1]).expand_as(tokens), None)
