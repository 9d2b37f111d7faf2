"""Each fault is named with its file, and no file can cause a panic or great cost."""

import json
import pickle
import random
import struct
import zipfile

import pytest

import trainio
from support import cli, oracle
from support.checkpoints import Net, flip_a_byte, torch
from trainio import checkpoint

safetensors = oracle("safetensors.torch")
TREE = {"a": torch.arange(500.0), "b": torch.ones(3, 4).T.contiguous()}
WRITERS = {
    "zip.pt": torch.save,
    "legacy.pt": lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
    "a.safetensors": safetensors.save_file,
}


def refusal(path, kind=trainio.DataError):
    with pytest.raises(kind) as caught:
        checkpoint.open(path).load()
    assert path.name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_off_anywhere(tmp_path, name):
    WRITERS[name](TREE, path := tmp_path / name)
    whole = path.read_bytes()
    for length in [*range(40, len(whole), 23), len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert "cut off" in refusal(path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "last.ckpt"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html><html>403 Forbidden</html>", "web page"),
        ("", "empty"),
        ("Entry not found\x1b[2J", "starts with `Entry not found\\x1b`"),
    ],
)
def test_what_a_failed_download_leaves(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    assert cause in refusal(tmp_path / name) and cause in refusal(tmp_path)
    done = cli("inspect", tmp_path / name)
    assert done.returncode == 1 and cause in done.stderr


def test_an_index_that_is_wrong(tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.save_file(TREE, folder / "one.safetensors")
    safetensors.save_file(TREE, tmp_path / "outside.safetensors")
    causes = {
        "two.safetensors": "lacks its file `two.safetensors`",
        "../outside.safetensors": "outside the folder",
        str(tmp_path / "outside.safetensors"): "outside the folder",
        "one.safetensors": "lacks `c`",
    }
    for file, cause in causes.items():
        index = {"weight_map": {"a": "one.safetensors", "c": file}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("offsets", "shape", "cause"),
    [
        ([2, 6], [4], "should start at 4"),
        ([5, 8], [3], "should start at 4"),
        ([4, 8], [5], "4 bytes do not make uint8 [5]"),
        ([4, 6], [2], "2 bytes follow"),
        ([4, 2**40], [2**40 - 4], "are needed"),
    ],
)
def test_safetensors_that_do_not_tile(tmp_path, offsets, shape, cause):
    entries = {"a": ([4], [0, 4]), "b": (shape, offsets)}
    header = {k: {"dtype": "U8", "shape": s, "data_offsets": o} for k, (s, o) in entries.items()}
    text = json.dumps(header).encode()
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(8))
    assert cause in refusal(path)


def test_a_distributed_checkpoint_that_is_wrong(tmp_path, dcp):
    dcp.save({"a": torch.zeros(4)}, checkpoint_id=tmp_path)
    original = (tmp_path / ".metadata").read_bytes()

    def edited(size=4, second_chunk=None, **place):
        metadata = pickle.loads(original)
        tensor, (stored,) = metadata.state_dict_metadata["a"], metadata.storage_data.values()
        tensor.size = torch.Size([size])
        vars(stored).update(place)
        if second_chunk is not None:
            tensor.chunks.append(type(tensor.chunks[0])(*map(torch.Size, second_chunk)))
            metadata.storage_data[dcp.metadata.MetadataIndex("a", second_chunk[0])] = stored
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
        return refusal(tmp_path)

    assert "`a`: its chunks leave gaps" in edited(6)
    assert "`a`: its chunks overlap" in edited(6, ([2], [4]))
    assert "lies outside" in edited(3)
    assert "is not float32 [2]" in edited(6, ([4], [2]))
    assert "outside the folder" in edited(relative_path="../__0_0.distcp")
    assert "lacks its file" in edited(relative_path="__1_0.distcp")
    assert "are needed" in edited(length=10**12)
    (tmp_path / ".metadata").unlink()
    assert "did not finish" in refusal(tmp_path)


class View:
    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        storage = torch.zeros(6)._typed_storage()
        return torch._utils._rebuild_tensor_v2, (storage, *self.layout, False, {})


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (View(1, (2, 3), (3, 1)), "`w`: a view of shape [2, 3]"),
        (View(0, (3,), (2**62,)), "reaches past its storage of 6"),
        (View(0, (3,), (-1,)), "shape is not described"),
        (View(0, (2**20, 2**20), (0, 0)), "far more tensor data"),
    ],
)
def test_a_view_past_its_storage(tmp_path, view, cause):
    torch.save({"w": view}, tmp_path / "a.pt")
    assert cause in refusal(tmp_path / "a.pt", trainio.TrainioError)


def test_a_small_pickle_cannot_demand_much(tmp_path):
    doubled, nested, named = [], [], {"w": 1}
    for _ in range(60):
        doubled, nested, named = [doubled] * 2, [[[nested]]], {"k" * 10**5: [named] * 2}
    causes = [
        (pickle.dumps(doubled), "far more values"),
        (pickle.dumps(nested), "nest more than"),
        (pickle.dumps(named), "far more values"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "ends in the middle"),
        (b"(" * 10**6, "nested more than"),
    ]
    for content, cause in causes:
        with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a/data.pkl", content)
        assert cause in refusal(tmp_path / "a.pt", trainio.TrainioError)


@pytest.mark.filterwarnings("ignore")
def test_kinds_that_are_not_read_are_named(tmp_path):
    unread = {
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "lazily conjugated": torch.tensor([1j]).conj(),
    }
    for kind, tensor in unread.items():
        torch.save({"odd": tensor, "model": {"w": torch.ones(1)}}, tmp_path / "a.pt")
        with pytest.raises(trainio.UnsupportedError, match=rf"a\.pt`: `odd` is a {kind}"):
            checkpoint.convert(tmp_path / "a.pt", tmp_path / "b.pt")
        with pytest.raises(trainio.UnsupportedError, match=f"`odd` is a {kind}"):
            checkpoint.open(tmp_path / "a.pt").load()
        assert list(checkpoint.open(tmp_path / "a.pt", select="model")) == ["w"]
        assert kind in checkpoint.inspect(tmp_path / "a.pt")["values"]["odd"]

    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"script/{name}", pickle.dumps(()))
    assert "TorchScript" in refusal(tmp_path / "script.pt", trainio.UnsupportedError)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/metadata.json").write_text('{"sharded_backend": "zarr"}')
    torch.save({}, tmp_path / "old/common.pt")
    assert "`zarr`" in refusal(tmp_path / "old", trainio.UnsupportedError)


def test_a_changed_byte_fails_every_whole_read(tmp_path):
    tree = {"a": torch.arange(10.0**6), "part": torch.arange(7.0, 99.0)[5:9]}
    for name, needle in {
        "a": tree["a"][900_000:900_002],
        "part": torch.tensor([50.0, 51.0, 52.0]),
    }.items():
        torch.save({name: tree[name]}, path := tmp_path / "a.pt")
        flip_a_byte(path, needle.numpy().tobytes())
        report = checkpoint.verify(path)
        assert not report.ok and f"`{name}`" in report.faults[0] and "CRC-32" in report.faults[0]
        if name == "a":
            assert "CRC-32" in refusal(path)
            assert cli("convert", path, tmp_path / "b.safetensors").returncode == 1
            assert [file.name for file in tmp_path.iterdir()] == ["a.pt"]


@pytest.mark.parametrize("name", [*WRITERS, "dcp/.metadata", "dcp/__0_0.distcp"])
def test_random_damage_is_an_error_and_never_a_panic(tmp_path, dcp, name):
    tree = {key: value.clone() for key, value in Net().state_dict().items()}
    path = target = tmp_path / name
    if name in WRITERS:
        WRITERS[name](tree, path)
    else:
        dcp.save(
            {"model": tree, "list": [1, tree["weight"]]}, checkpoint_id=(target := path.parent)
        )
    whole, rng, num_refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        content = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            content[rng.randrange(len(content))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(content)
        try:
            num_refused += not checkpoint.verify(target).ok
        except trainio.TrainioError:
            num_refused += 1
    assert num_refused > 100


@pytest.mark.parametrize("index", ["[]", '{"weight_map": {}}' * 2])
def test_an_index_that_is_not_one_object(tmp_path, index):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(trainio.DataError, match="not one JSON object"):
        trainio.inspect(tmp_path)
