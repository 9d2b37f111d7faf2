"""Trees of tensors and small models, for the checkpoint tests."""

import random

from support import oracle

torch = oracle("torch")
nn = torch.nn


def bits(tensor):
    dense = tensor.detach().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if dense.numel() else b""


def frozen(tree):
    """A tree that compares with `==`, bit for bit and type for type."""
    if isinstance(tree, torch.Tensor):
        return str(tree.dtype), tuple(tree.shape), bits(tree)
    if isinstance(tree, dict):
        return {key: frozen(value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(frozen, tree))
    return type(tree), sorted(map(repr, tree)) if isinstance(tree, set) else repr(tree)


def noise(shape, dtype, seed=0):
    """Random bits, NaNs included."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype)
    raw = torch.frombuffer(bytearray(random.Random(seed).randbytes(size)), dtype=torch.uint8)
    return (raw % 2 if dtype == torch.bool else raw).view(dtype).reshape(shape)


class Net(nn.Module):
    """Has names that a careless removal of `module.` would mangle, buffers, dropout and a tie."""

    def __init__(self, seed=0, width=8):
        super().__init__()
        torch.manual_seed(seed)
        self.weight = nn.Parameter(torch.randn(width))
        self.module = nn.Linear(width, width)
        self.conv_module = nn.Sequential(nn.Linear(width, 5), nn.BatchNorm1d(5), nn.Dropout(0.3))
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.module(self.embed(ids) * self.weight)
        return self.conv_module(hidden).square().mean() + self.head(hidden).square().mean()


def flip_a_byte(path, needle=None):
    """Damages the file within `needle`, or else in its middle, and keeps its size."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if needle is None else content.index(needle) + 1] ^= 0x10
    path.write_bytes(content)
