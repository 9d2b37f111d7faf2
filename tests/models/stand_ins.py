"""Plain torch in place of the packages that need a GPU: Transformer Engine and mamba-ssm.

The classes have the names of megatron-core's wrappers, because Bridge chooses by name how to split
a weight between ranks. They have the wrappers' parameters and checkpoint keys.
"""

import sys
from importlib import import_module, reload
from types import ModuleType

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn import functional


def parameter(config, *shape):
    return torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))


def norm_parameters(config, width):
    has_bias = config.normalization == "LayerNorm"
    return parameter(config, width), parameter(config, width) if has_bias else None


def normalise(config, hidden, weight, bias, epsilon):
    gain = weight + 1 if config.layernorm_zero_centered_gamma else weight
    if bias is None:
        return functional.rms_norm(hidden, gain.shape, gain, epsilon)
    return functional.layer_norm(hidden, gain.shape, gain, bias, epsilon)


def known_to_local_layers(options):
    names = {"config", "init_method", "bias", "skip_bias_add", "is_expert", "tp_group", "stride"}
    return {name: value for name, value in options.items() if name in names}


class ExtraState:
    """Every module of Transformer Engine has one, and a checkpoint without it does not load."""

    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass


class TENorm(ExtraState, torch.nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.config, self.eps = config, eps
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, hidden):
        return normalise(self.config, hidden, self.weight, self.bias, self.eps)


class TELinear(ExtraState, torch.nn.Module):
    """Every rank holds the whole weight."""

    parallel_mode = None

    def __init__(self, input_size, output_size, *, config, bias, parallel_mode, **_):
        super().__init__()
        assert parallel_mode == "duplicated"
        self.weight = parameter(config, output_size, input_size)
        self.bias = parameter(config, output_size) if bias else None

    def forward(self, hidden):
        return functional.linear(hidden, self.weight, self.bias), None

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, None, sharded_offsets)


class TEColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **known_to_local_layers(options))


class TERowParallelLinear(RowParallelLinear):
    def __init__(self, input_size, output_size, **options):
        options = known_to_local_layers(options)
        super().__init__(input_size, output_size, input_is_parallel=True, **options)


class TELayerNormColumnParallelLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, **options):
        super().__init__(input_size, output_size, **known_to_local_layers(options))
        self.layer_norm_weight, self.layer_norm_bias = norm_parameters(self.config, input_size)

    def forward(self, hidden):
        norm = self.layer_norm_weight, self.layer_norm_bias, self.config.layernorm_epsilon
        return super().forward(normalise(self.config, hidden, *norm))


class TEDotProductAttention(ExtraState, DotProductAttention):
    """Megatron's own attention, which also takes narrower values, packed sequences and a bias."""

    def __init__(
        self, config, layer_number, attn_mask_type, attention_type, attention_dropout=None, **more
    ):
        shared = {name: more.get(name) for name in ("softmax_scale", "pg_collection")}
        super().__init__(
            config, layer_number, attn_mask_type, attention_type, attention_dropout, **shared
        )
        if width := more.get("v_channels"):
            self.hidden_size_per_partition = width * self.num_attention_heads_per_partition

    def forward(self, query, key, value, attention_mask, attn_mask_type=None, **options):
        parts = [it.contiguous() for it in (query, key, value)]
        if (bias := options.get("attention_bias")) is not None:
            parts = [it.permute(1, 2, 0, 3) for it in parts]
            heads = functional.scaled_dot_product_attention(
                *parts, bias, scale=self.softmax_scale, enable_gqa=True
            )
            return heads.permute(2, 0, 1, 3).flatten(2)
        if (packed := options.pop("packed_seq_params", None)) is None:
            return super().forward(*parts, attention_mask, attn_mask_type, **options)
        lengths = packed.cu_seqlens_q.diff().tolist()
        attend = super().forward
        sequences = zip(*(it.unsqueeze(1).split(lengths) for it in parts), strict=True)
        return torch.cat(
            [attend(*it, None, attn_mask_type, **options) for it in sequences]
        ).squeeze(1)


class GatedNorm(torch.nn.Module):
    """mamba-ssm's RMSNorm, which normalises each group of channels alone."""

    def __init__(self, hidden_size, eps, group_size, dtype=None, **_):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=dtype))

    def forward(self, hidden):
        groups = hidden.unflatten(-1, (-1, self.group_size))
        return (
            functional.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight
        )


def mamba_scan(joined, kernel, bias, step_bias, decay, D, *, headdim, ngroups, **_):
    """mamba-ssm's convolution, selective scan and gate, one token at a time."""
    heads, (channels, reach) = len(decay), kernel.shape
    inner = heads * headdim
    gate, mixed, steps = joined.split([inner, channels, heads], -1)
    padded = functional.pad(mixed.mT, (reach - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, kernel[:, None], bias, groups=channels)).mT
    values = mixed[..., :inner].unflatten(-1, (heads, headdim))
    writes, reads = (
        it.unflatten(-1, (ngroups, -1)).repeat_interleave(heads // ngroups, -2)
        for it in mixed[..., inner:].chunk(2, -1)
    )
    steps, state, outputs = functional.softplus(steps + step_bias), 0, []
    for at in range(joined.shape[1]):
        step, value = steps[:, at], values[:, at]
        written = torch.einsum("bh,bhp,bhn->bhpn", step, value, writes[:, at])
        state = (step * decay).exp()[..., None, None] * state + written
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, reads[:, at]) + D[:, None] * value)
    return torch.stack(outputs, 1).flatten(-2) * functional.silu(gate)


def core(module):
    return import_module(f"megatron.core.{module}")


def stand_in_for_transformer_engine():
    """Call this before importing Bridge, whose classes derive from the wrappers."""
    classes = [TENorm, TELinear, TEColumnParallelLinear, TERowParallelLinear]
    classes += [TELayerNormColumnParallelLinear, TEDotProductAttention]
    wrappers = core("extensions.transformer_engine")
    provider = core("extensions.transformer_engine_spec_provider")
    latent = core("transformer.multi_latent_attention")
    # A config that spells out a layer names these classes, when it is read and when it is saved.
    for stand_in in classes:
        stand_in.__module__ = wrappers.__name__
    # Some dataclasses have already taken the real class as a default.
    wrappers.TENorm.__new__ = lambda _, *args, **options: TENorm(*args, **options)
    for name, module in list(sys.modules.items()):
        for stand_in in classes if name.startswith("megatron.core") else []:
            if stand_in.__name__ in vars(module) or module is latent:
                setattr(module, stand_in.__name__, stand_in)
    core("transformer.moe.moe_layer").HAVE_TE = True
    core("transformer.transformer_block").LayerNormImpl = TENorm
    provider.is_te_min_version = lambda *_, **__: True
    core("models.backends").require = lambda *_, **__: None
    latent.QuantizedTensor = type("QuantizedTensor", (), {})
    prediction = core("transformer.multi_token_prediction")
    prediction.is_inference_column_parallel_linear = lambda _: False


def stand_in_for_recurrent_kernels():
    # The delta net then runs Megatron's own torch code, if its config asks for that.
    core("ssm.gated_delta_net.common").HAVE_FLA = True
    norms, scans = (
        ModuleType(f"mamba_ssm.ops.triton.{it}") for it in ("layernorm_gated", "ssd_combined")
    )
    norms.RMSNorm = GatedNorm
    scans.mamba_split_conv1d_scan_combined, scans.mamba_chunk_scan_combined = (
        mamba_scan,
        lambda: None,
    )
    sys.modules.update({it.__name__: it for it in (norms, scans)})
    # These two modules took their classes when they were first imported.
    reload(core("ssm.mamba_mixer"))
    reload(core("models.hybrid.hybrid_layer_specs"))
