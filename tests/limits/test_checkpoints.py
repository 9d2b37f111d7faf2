"""The limits on pickles, checkpoints and models, and small files that stand for far more."""

import copy
import gzip
import json
import pickle
import struct
import zipfile
from pathlib import Path

import pytest
from limits import files
from limits.capped import Cap, accepts, put, refuses, report, tries
from limits.files import RECALL, REMEMBER, dcp_folder, tensor, text, torch_file, zipped

from support import oracle
from trainio import checkpoint

DEFLATED = zipfile.ZIP_DEFLATED


def inspect(value, **options):
    return ["inspect", torch_file(value, **options)]


def repeated(value, count):
    """A list that holds one object many times."""
    return b"](" + value + REMEMBER + RECALL * (count - 1) + b"e"


@tries("Open containers in a pickle")
def test_the_depth_of_a_pickle():
    accepts(inspect(b"(" * 10_000 + b"1" * 10_000 + b"N"))
    refuses(inspect(b"(" * 10_001), "nested more than 10000 deep")
    refuses(["inspect", files.npy_file([b"(" * 10**6])], "nested more than 10000 deep")


@tries("Objects in a pickle")
@pytest.mark.full("checkpoint")
def test_the_objects_of_a_pickle():
    cap = Cap(megabytes=3000, cpu_seconds=120)
    cap.accepts(inspect(b")" * (1 << 24)))
    cap.refuses(inspect(b")" * (4 << 24)), "more than 16777216 objects")


@pytest.mark.full("checkpoint")
def test_the_chunks_of_an_index_do_not_count_as_objects():
    # A place is 8 objects: the instance, its class, its arguments, its state and four strings.
    place = files.instance(relative_path=text("data"), offset=b"K\0", length=b"K\0")
    folder = dcp_folder(zipped(b"N"), ["a"], extra=(place + b"0") * (3 << 20))
    Cap(megabytes=300, cpu_seconds=120).accepts(["inspect", folder])
    folder = dcp_folder(zipped(b"N"), ["a"], extra=b")" * (1 << 24))
    Cap(megabytes=3000, cpu_seconds=120).refuses(["inspect", folder], "more than 16777216 objects")


def test_an_index_pays_for_a_shared_name_at_each_use():
    key = files.instance(fqn=RECALL) + b"0"
    name = text("a" * 200_000) + REMEMBER + b"0"
    accepts(["inspect", dcp_folder(zipped(b"N"), ["a"], extra=name + key * 20)])
    folder = dcp_folder(zipped(b"N"), ["a"], extra=name + key * 100_000)
    refuses(["inspect", folder], "is not described")


@tries("A string in a pickle that is streamed")
def test_a_streamed_string():
    name = files.npy_file([b"\x8e" + struct.pack("<Q", 2**31)], size=2**32)
    refuses(["inspect", name], "the limit is 2147483648")
    magic = pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2) + pickle.dumps({}, 2)
    old = put("old.pt", magic + b"\x80\x04\x8e" + struct.pack("<Q", 2**31), size=2**32)
    refuses(["inspect", old], "the limit is 2147483648")


@tries("A number or name of a pickle's text protocol")
def test_long_decimal_integers():
    numbers = [sign * (7**digits + 1) for digits in (0, 21, 22, 23, 43, 900) for sign in (1, -1)]
    numbers += [2**63, 2**63 - 1, -(2**63), -(2**63) - 1, 10**18, -(10**36)]
    torch_file(b"](" + b"".join(b"L%dL\n" % it for it in numbers) + b"e")
    assert checkpoint.open("a.pt").tree() == numbers

    Cap(cpu_seconds=3).accepts(inspect((b"L" + b"9" * 8191 + b"\n") * 200))
    refuses(inspect(b"L" + b"9" * 8192 + b"\n"), "a number or name has no end")


@tries("Nesting of a checkpoint's values")
def test_the_depth_of_a_checkpoint():
    accepts(inspect(b"N" + b"\x85" * 128))
    for depth in (129, 200_000):
        refuses(inspect(b"N" + b"\x85" * depth), "nest more than 128 deep")


@tries("A checkpoint's pickle, index or JSON file")
def test_the_size_of_an_index():
    put("dcp/.metadata", b"\x80\x02", size=2**31 + 1)
    refuses(["inspect", "dcp"], "the limit is 2147483648")
    put("model/model.safetensors.index.json", "{", size=2**31 + 1)
    refuses(["inspect", "model"], "the limit is 2147483648")


@tries("The same, if it is compressed")
def test_a_compressed_pickle():
    def long_string(size):
        return b"B" + struct.pack("<I", size) + bytes(size)

    accepts(inspect(long_string(8 << 20), compression=DEFLATED))
    refuses(inspect(long_string(9 << 20), compression=DEFLATED), "store it without compression")
    # Each of these bytes would take sixteen in memory, however the file is compressed.
    bomb = b"N" * (32 << 20)
    refuses(inspect(bomb, compression=DEFLATED), "has a header of 33554433 bytes")
    refuses(["inspect", put("a.pt", gzip.compress(zipped(bomb)))], "has a header of")
    squeezed = oracle("zstandard").compress(zipped(bomb))
    refuses(["inspect", dcp_folder(squeezed, ["a"], is_zstd=True)], "has a header of")


LONG = text("a" * 200_000)
SHARED = {
    "a string": LONG,
    "the name of a tensor that is not read": text("torch._utils")
    + text("_rebuild_" + "a" * 200_000)
    + b"\x93)R",
    "the name of a class": LONG + text("bytes") + b"\x93)R",
    "the flags of a tensor": tensor([1], [1], more=b"}(" + b"NN" * 100_000 + b"u"),
}


@tries("The tree of a pickle's values")
@pytest.mark.parametrize("name", SHARED)
def test_what_is_shared_is_paid_for_at_each_use(name):
    accepts(inspect(repeated(SHARED[name], 20)))
    refuses(inspect(repeated(SHARED[name], 100_000)), "far more values")


@tries("The key of a storage")
def test_the_key_of_a_storage():
    refuses(inspect(tensor([1], [1], key="1" * 256)), "is missing")
    for value in (tensor([1], [1], key="1" * 257), text("a, b, 0, d, 1, " + "e" * 257) + b"Q"):
        refuses(inspect(value), "a storage is not described")


@tries("Tensor data that compression or repeated views stand for")
def test_repeated_elements():
    assert report(inspect(tensor([2**30], [0])))["num_bytes"] == 2**30
    refuses(inspect(tensor([2**30 + 2**21], [0])), "far more tensor data")
    # Two layers of compression must not each multiply the limit.
    padded = zipped(tensor([2**33], [0]), storages=[b"\0", bytes(8 << 20)])
    refuses(["inspect", put("a.pt", gzip.compress(padded))], "far more tensor data")


@tries("The members of a zip, expanded")
def test_members_that_overlap():
    with zipfile.ZipFile("a.pt", "w", DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"N.")
        archive.writestr("a/data/0", bytes(16 << 20))
        for key in range(1, 1000):
            archive.filelist.append(twin := copy.copy(archive.filelist[1]))
            twin.filename = f"a/data/{key}"
    refuses(["verify", "a.pt"], "far more bytes")


@tries("Uses of the same bytes in a distributed checkpoint")
def test_an_index_that_repeats_its_data():
    names, value = [f"v{at}" for at in range(2000)], zipped(b"](" + b"N" * 100_000 + b"e")
    accepts(["inspect", dcp_folder(value, names[:1])])
    refuses(["inspect", dcp_folder(value, names)], "repeats the same data")
    chunk = zipped(b"N" * 100_000 + tensor([1], [1]))
    accepts(["verify", dcp_folder(chunk, names[:64], shape=[1])])
    refuses(["verify", dcp_folder(chunk, names, shape=[1])], "repeats the same data")


def test_a_compressed_chunk_expands_to_little_more_than_its_tensor():
    zeros, squeeze = bytes(16 << 20), oracle("zstandard").compress
    whole = zipped(tensor([len(zeros)], [1], num_stored=len(zeros)), storages=[zeros])
    accepts(["verify", dcp_folder(squeeze(whole), ["a"], shape=[len(zeros)], is_zstd=True)])
    padded = zipped(tensor([1], [1]), storages=[b"\0", zeros])
    dcp_folder(squeeze(padded), ["a"], shape=[1], is_zstd=True)
    assert "expands to more than" in Cap().run(["verify", "dcp"]).stdout


def test_a_long_state_that_an_index_shares_is_not_searched():
    fields = {"fqn": text("b"), "relative_path": text("data"), "length": b"K\0"}
    state = files.instance(**fields).removesuffix(b"ub") + b"NN" * 100_000 + b"ub"
    place = files.instance(**fields, offset=b"K\0") + b"q\x01"
    extra = state + REMEMBER + place + (RECALL + b"h\x01") * 100_000
    refuses(["inspect", dcp_folder(zipped(b"N"), ["a"], extra=extra)], "is not described")


def test_a_long_name_is_not_copied_to_every_member():
    value = zipped(b"N", storages=[b""] * 3000)
    accepts(["inspect", dcp_folder(value, ["a" * 300_000])])


def safetensors(shape, size=None):
    header = json.dumps({"a": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}).encode()
    header = header.ljust(size or 0)
    return ["inspect", put("a.safetensors", struct.pack("<Q", len(header)) + header)]


@tries("A tensor's shape")
def test_the_shape_of_a_tensor():
    accepts(safetensors([0] * 64))
    accepts(safetensors([0, 2**62 - 1]))
    for shape in ([0] * 65, [0, 2**62], [0, 2**63, 2**63]):
        refuses(safetensors(shape), "is too large")


@tries("A safetensors header")
def test_the_header_of_safetensors():
    accepts(safetensors([0], 100_000_000))
    put("a.safetensors", struct.pack("<Q", 100_000_001) + b"{", size=2**28)
    refuses(["inspect", "a.safetensors"], "its header claims 100000001 bytes")


@tries("Folders that lead to a checkpoint")
def test_folders_within_folders():
    folder = Path("a", *["weights"] * 7)
    put(folder / "a.pt", zipped(b"N"))
    accepts(["inspect", "a"])
    (folder / "weights").symlink_to(".")
    refuses(["inspect", "a"], "its folders lead in a circle")


def beside_weights(name, content, **options):
    """Puts a file into a folder of weights, and returns the folder."""
    folder = Path(name).parts[0]
    put(f"{folder}/model.safetensors", struct.pack("<Q", 2) + b"{}")
    put(name, content, **options)
    return folder


@tries("A JSON file or bare pickle beside the weights")
@pytest.mark.parametrize("name", ["trainer_state.json", "state.pkl"])
def test_a_large_file_beside_the_weights(name):
    folder = beside_weights(f"a/{name}", b"\x80", size=(256 << 20) + 1)
    assert report(["verify", folder])["not_read"] == [[name, "it is too large to parse"]]


@tries("Folders below a checkpoint's folder")
def test_folders_below_the_weights():
    for depth in (7, 8):
        beside_weights(f"a/{'b/' * depth}c.json", "{}")
    found = report(["verify", "a"])
    assert found["other_files"] == ["b/" * 7 + "c.json"]
    assert [name for name, _ in found["not_read"]] == ["b/" * 7 + "b"]


@tries("Differing values that `diff` names in such a file")
def test_many_differing_values():
    a, b = (beside_weights(f"{it}/c.json", json.dumps(dict.fromkeys(range(23), it))) for it in "ab")
    found = checkpoint.diff(a, b)
    assert len(found.different_values) == 20 and "3 more" in " ".join(found.notes)


@tries("A model's config file", "A size in a model's config", "Layers times experts")
def test_the_config_of_a_model():
    def job(**config):
        put("model/config.json", json.dumps({"model_type": "mixtral", **config}))
        put("model/model.safetensors", struct.pack("<Q", 2) + b"{}")
        return ["import", "model", "-o", "out"]

    # Within the limits, it gets as far as the weights.
    cap = Cap(megabytes=600, cpu_seconds=30)
    cap.refuses(job(hidden_size=2**31, num_hidden_layers=2**9, num_local_experts=2**9), "model.")
    refuses(job(hidden_size=2**31 + 1), "which no model has")
    refuses(job(num_hidden_layers=2**9, num_local_experts=2**9 + 1), "layers and experts in all")
    put("model/config.json", "{", size=(64 << 20) + 1)
    refuses(["import", "model"], "too large for a config")


def context(leaf, depth, width):
    """NeMo's `io.json`, whose model is lists of `width` times the same list, down to `leaf`."""

    def node(kind, items, **more):
        module, name = kind.split(".")
        kind = {"type": "pyref", "module": module, "name": name}
        return {"type": kind, "items": [["", item] for item in items], **more}

    def ref(level):
        return {"type": "ref", "key": str(level)}

    objects = {str(at): node("builtins.list", [ref(at + 1)] * width) for at in range(depth)}
    metadata = node("a.Metadata", [{}, node("builtins.tuple", ["model"])])
    root = node("a.Config", [ref(0)], metadata=metadata)
    put("nemo/context/io.json", json.dumps({"root": root, "objects": objects | {str(depth): leaf}}))
    return ["export", "nemo", "-o", "out"]


@tries("The model in NeMo's `io.json`")
def test_the_graph_of_a_context():
    refuses(context(0, 48, 1), "architecture")
    refuses(context(0, 49, 1), "nest over 48 deep")
    long = "a" * 100_000
    leaves = [0, long, {"type": "leaf", "value": [0] * 10_000}, {"type": "pyref", "name": long}]
    for leaf in leaves:
        refuses(context(leaf, 40, 2), "unfolds to over 67108864 bytes")


def test_yaml_that_unfolds():
    lines = [f"a{at + 1}: &a{at + 1} [*a{at}, *a{at}]" for at in range(60)]
    put("nemo/context/model.yaml", "\n".join(["a0: &a0 " + "a" * 10_000, *lines]))
    refuses(["export", "nemo", "-o", "out"], "model.yaml` is cut off or damaged")
