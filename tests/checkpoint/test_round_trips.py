"""Files of real torch, safetensors and DCP come in bit for bit, and ours go out the same way."""

import collections
import json
import shutil
import tempfile
from pathlib import Path

import pytest

from support import SMOLLM2, cli_report, hub_folder, oracle
from support.checkpoints import bits, frozen, noise, torch
from trainio import checkpoint

hypothesis = oracle("hypothesis")
st = oracle("hypothesis.strategies")
safetensors = oracle("safetensors.torch")

IN_SAFETENSORS = """float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16
    uint8 bool complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz""".split()  # noqa: SIM905
DTYPES = [*IN_SAFETENSORS, "complex128", "complex32", "float8_e8m0fnu"]
CLASSIC = ["float64", "float32", "float16", "bfloat16", "int64", "int8", "bool", "complex64"]
examples = hypothesis.settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@st.composite
def views(draw, dtypes):
    """Views of one storage: permuted, strided, offset, expanded, empty or whole."""
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    base = noise(shape, getattr(torch, draw(st.sampled_from(dtypes))), draw(st.integers(0, 99)))
    found = []
    for _ in range(draw(st.integers(1, 3))):
        cuts = [slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape]
        view = base[tuple(cuts)] if draw(st.booleans()) else base
        view = view.permute(draw(st.permutations(range(len(shape)))))
        found.append(view.expand(2, *view.shape) if draw(st.integers(0, 5)) == 0 else view)
    return found


NAMES = st.text("abcé_ ", min_size=1, max_size=3)
KEYS = NAMES | st.integers(0, 3)
SCALARS = st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats() | st.text()
SPECIALS = st.sampled_from(
    [b"\0\xff", {1, 2}, 1 + 2j, torch.bfloat16, torch.Size([2, 3]), torch.device("cpu")]
)


def trees(dtypes, values=SCALARS | SPECIALS, keys=KEYS, tuples=True):
    def grow(inner):
        dicts = st.dictionaries(keys, inner, min_size=1, max_size=3)
        lists = st.lists(inner, max_size=3)
        return dicts | dicts.map(collections.OrderedDict) | (lists.map(tuple) if tuples else lists)

    rest = st.recursive(views(dtypes) | values, grow, max_leaves=6)
    return st.fixed_dictionaries({"views": views(dtypes), "rest": rest})


@pytest.fixture
def scratch(tmp_path):
    return lambda: Path(tempfile.mkdtemp(dir=tmp_path))


@examples
@hypothesis.given(tree=trees(DTYPES), protocol=st.integers(1, 5))
def test_torch_zip_both_ways(tree, protocol, scratch):
    folder = scratch()
    torch.save(tree, folder / "a.pt", pickle_protocol=protocol)
    assert frozen(checkpoint.open(folder / "a.pt").load()) == frozen(tree)
    report = checkpoint.convert(folder / "a.pt", folder / "b.pt")
    assert report.simplified == []
    assert frozen(torch.load(folder / "b.pt", weights_only=True)) == frozen(tree)
    assert frozen(torch.load(folder / "b.pt", weights_only=True, mmap=True)) == frozen(tree)


@examples
@hypothesis.given(tree=trees(CLASSIC), protocol=st.integers(1, 5))
def test_torch_legacy(tree, protocol, scratch):
    path = scratch() / "a.pt"
    torch.save(tree, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    opened = checkpoint.open(path)
    assert (opened.format, frozen(opened.load())) == ("torch_legacy", frozen(tree))


@pytest.mark.parametrize("is_zip", [True, False])
def test_protocol_0_which_torch_writes_and_cannot_read(tmp_path, is_zip):
    tree = {"a": noise([3, 2], torch.float16).T, "n": 10**30}
    torch.save(tree, tmp_path / "a.pt", pickle_protocol=0, _use_new_zipfile_serialization=is_zip)
    assert frozen(checkpoint.open(tmp_path / "a.pt").load()) == frozen(tree)


@examples
@hypothesis.given(tensors=st.lists(views(IN_SAFETENSORS), min_size=1, max_size=4))
def test_safetensors_both_ways(tensors, scratch):
    folder = scratch()
    flat = {f"{i}.{j}": view for i, some in enumerate(tensors) for j, view in enumerate(some)}
    dense = {name: view.clone(memory_format=torch.contiguous_format) for name, view in flat.items()}
    safetensors.save_file(dense, folder / "a.safetensors", {"note": "kept"})
    assert frozen(checkpoint.open(folder / "a.safetensors").load()) == frozen(flat)

    torch.save(tensors, folder / "b.pt")
    checkpoint.convert(folder / "b.pt", folder / "b.safetensors")
    assert frozen(safetensors.load_file(folder / "b.safetensors")) == frozen(flat)
    checkpoint.convert(folder / "a.safetensors", folder / "shards", max_shard_size=40)
    joined = {}
    for file in (folder / "shards").glob("*.safetensors"):
        joined |= safetensors.load_file(file)
    assert frozen(joined) == frozen(flat)
    assert checkpoint.open(folder / "shards").metadata == {"note": "kept", "format": "pt"}


def test_packed_four_bit_floats(tmp_path):
    tree = {"a": noise([3, 4], torch.float4_e2m1fn_x2)}
    safetensors.save_file(tree, tmp_path / "a.safetensors")
    checkpoint.convert(tmp_path / "a.safetensors", tmp_path / "b.pt")
    checkpoint.convert(tmp_path / "b.pt", tmp_path / "c.safetensors")
    assert frozen(torch.load(tmp_path / "b.pt")) == frozen(tree)
    assert frozen(safetensors.load_file(tmp_path / "c.safetensors")) == frozen(tree)


def blank(tree):
    if isinstance(tree, torch.Tensor):
        return torch.zeros(tree.shape, dtype=tree.dtype)
    if isinstance(tree, dict):
        return {key: blank(value) for key, value in tree.items()}
    items = list(map(blank, tree)) if isinstance(tree, list) else []
    # DCP takes a list apart only if a tensor or a dict lies somewhere in it.
    return items if any(item is not None for item in items) else None


@examples
@hypothesis.given(tree=trees(CLASSIC, st.integers() | st.floats(), NAMES, tuples=False))
@hypothesis.example(tree={"rest": [[collections.OrderedDict(a=1.0)], 2, [3]]})
def test_dcp_both_ways(tree, dcp, scratch):
    folder = scratch()
    dcp.save(tree, checkpoint_id=folder / "theirs")
    assert frozen(checkpoint.open(folder / "theirs").load()) == frozen(tree)

    torch.save(tree, folder / "a.pt")
    checkpoint.convert(folder / "a.pt", folder / "ours", to="dcp")
    loaded = blank(tree)
    dcp.load(loaded, checkpoint_id=folder / "ours")
    assert frozen(loaded) == frozen(tree)
    oracle("torch.distributed.checkpoint.format_utils").dcp_to_torch_save(
        folder / "ours", folder / "b.pt"
    )
    assert frozen(torch.load(folder / "b.pt")) == frozen(tree)


@examples
@hypothesis.given(tree=trees(DTYPES))
def test_our_dcp_keeps_what_torchs_flattening_loses(tree, scratch):
    folder, tree = scratch(), tree | {"empty": {}, 3: [[], {}]}
    torch.save(tree, folder / "a.pt")
    checkpoint.convert(folder / "a.pt", folder / "dcp", to="dcp")
    assert frozen(checkpoint.open(folder / "dcp").load()) == frozen(tree)
    assert checkpoint.diff(folder / "a.pt", folder / "dcp").equal


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_casts_round_as_torch_does(tmp_path, dtype):
    every = torch.arange(2**16, dtype=torch.int32)
    # Each float32 that is half-way between two 16-bit floats, and those beside it.
    halves = torch.cat([(every << 16) + low for low in (0x7FFF, 0x8000, 0x8001, 0x1000, 0x3000)])
    tree = {
        "half": every.short().view(torch.float16),
        "brain": every.short().view(torch.bfloat16),
        "single": torch.cat([halves.view(torch.float32), noise([10**5], torch.float32)]),
        "double": halves.view(torch.float32).double() * (1 + 2**-40),
        "whole": torch.arange(3),
        "tiny": noise([4], torch.float8_e4m3fn),
    }
    torch.save({name: it.clone() for name, it in tree.items()}, tmp_path / "a.pt")
    report = checkpoint.convert(tmp_path / "a.pt", tmp_path / "b.safetensors", dtype=dtype)
    found, num_overflows = safetensors.load_file(tmp_path / "b.safetensors"), 0
    for name in ("half", "brain", "single", "double"):
        expected = tree[name].to(getattr(torch, dtype))
        is_nan = expected.isnan()
        assert torch.equal(found[name].isnan(), is_nan)
        is_same = bits(found[name][~is_nan]) == bits(expected[~is_nan])
        assert is_same, name
        num_overflows += int((expected.isinf() & tree[name].isfinite()).sum())
    assert (report.num_cast, report.num_overflows) == (3, num_overflows)
    assert [frozen(found[it]) == frozen(tree[it]) for it in ("whole", "tiny")] == [True, True]


@pytest.mark.parametrize("name", ["bfloat16", *(it for it in DTYPES if it.startswith("float8"))])
def test_types_that_numpy_lacks_are_widened_exactly(tmp_path, name):
    dtype = getattr(torch, name)
    every = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize])
    torch.save({"a": every.view(dtype)}, tmp_path / "a.pt")
    found = torch.from_numpy(checkpoint.open(tmp_path / "a.pt")["a"].numpy())
    torch.testing.assert_close(found, every.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_a_large_transposed_view_is_not_scrambled(tmp_path):
    tree = {
        "a": noise([3000, 3100], torch.float32).T,
        "b": noise([900, 40, 50], torch.int16)[::7, 3],
    }
    torch.save(tree, tmp_path / "a.pt")
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "b.safetensors")
    assert frozen(safetensors.load_file(tmp_path / "b.safetensors")) == frozen(tree)
    assert frozen(checkpoint.open(tmp_path / "a.pt").load()) == frozen(tree)


PUBLISHED = ["openai-community/gpt2", "google-bert/bert-base-uncased"]


@pytest.mark.parametrize(
    "name", [SMOLLM2, *(pytest.param(it, marks=pytest.mark.full("checkpoint")) for it in PUBLISHED)]
)
def test_published_models_go_through_every_format(name, dcp, tmp_path):
    source = hub_folder(name, weights=True)
    expected = frozen(safetensors.load_file(source / "model.safetensors"))
    cli_report("convert", source, tmp_path / "ours.pt")
    weights = torch.load(tmp_path / "ours.pt", weights_only=True)
    assert frozen(weights) == expected
    torch.save(weights, tmp_path / "theirs.pt")
    dcp.save(weights, checkpoint_id=tmp_path / "theirs")
    cli_report("convert", tmp_path / "theirs.pt", tmp_path / "ours", "--to", "dcp")
    weights = blank(weights)
    dcp.load(weights, checkpoint_id=tmp_path / "ours")
    assert frozen(weights) == expected
    cli_report("convert", tmp_path / "theirs", tmp_path / "back.safetensors")
    assert frozen(safetensors.load_file(tmp_path / "back.safetensors")) == expected

    cli_report("convert", source, tmp_path / "hf", "--max-shard-size", "100MB", "--dtype", "fp16")
    load = oracle("transformers").AutoModel.from_pretrained
    ours, theirs = load(tmp_path / "hf"), load(source, dtype=torch.float16)
    assert frozen(ours.state_dict()) == frozen(theirs.state_dict())
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) >= 3
    assert (tmp_path / "hf/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    shutil.rmtree(tmp_path)


@pytest.mark.full("checkpoint")
def test_one_tensor_over_4_gib(dcp, tmp_path):
    big = torch.arange(2**29 + 1001).view(-1, 1)
    tree = {"before": torch.ones(3), "big": big, "after": torch.arange(5.0)}

    def is_same(found):
        return found.keys() == tree.keys() and all(torch.equal(found[it], tree[it]) for it in tree)

    torch.save(tree, tmp_path / "theirs.pt")
    checkpoint.convert(tmp_path / "theirs.pt", tmp_path / "a.safetensors")
    (tmp_path / "theirs.pt").unlink()
    assert is_same(safetensors.load_file(tmp_path / "a.safetensors"))
    checkpoint.convert(tmp_path / "a.safetensors", tmp_path / "dcp", to="dcp")
    (tmp_path / "a.safetensors").unlink()
    loaded = blank(tree)
    dcp.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert is_same(loaded)
    del loaded
    checkpoint.convert(tmp_path / "dcp", tmp_path / "ours.pt")
    assert is_same(torch.load(tmp_path / "ours.pt", weights_only=True))
    assert checkpoint.verify(tmp_path / "ours.pt").num_checksummed == 3
    shutil.rmtree(tmp_path)
