"""What else checkpoints hold, and the folders and archives that they come in."""

import argparse
import collections
import gzip
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import oracle
from support.checkpoints import Net, frozen, nn, torch
from support.ranks import run_script
from trainio import checkpoint

Pair = collections.namedtuple("Pair", "left right")


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_objects_become_records_and_nothing_runs(tmp_path, protocol):
    loop = [1]
    loop.append(loop)
    tree = {
        "args": argparse.Namespace(lr=0.1, scale=torch.ones(2)),
        "trap": Command(tmp_path / "made"),
        "loop": loop,
        "pair": Pair(torch.zeros(1), 2),
    }
    torch.save(tree, tmp_path / "a.pt", pickle_protocol=protocol)
    opened = checkpoint.open(tmp_path / "a.pt")
    found = opened.tree()
    assert (found["args"].class_name, found["args"].content["lr"]) == ("argparse.Namespace", 0.1)
    assert found["trap"] == checkpoint.Record("posix.mkdir", (str(tmp_path / "made"),))
    assert found["loop"] == [1, checkpoint.Record("cycle", None)]
    assert np.asarray(opened["args.scale"]).tolist() == [1, 1] and len(opened) == 2

    report = checkpoint.convert(tmp_path / "a.pt", tmp_path / "b.pt")
    assert [name for name, _ in report.simplified] == ["args", "trap", "loop.1", "pair"]
    assert torch.load(tmp_path / "b.pt", weights_only=True)["args"]["lr"] == 0.1
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values(tmp_path, protocol):
    grid = np.arange(6).reshape(2, 3)
    arrays = {"c": grid, "f": np.asfortranarray(grid / 2), "big": grid.astype(">i4"), "b": grid > 1}
    tree = arrays | {"loss": np.float32(0.5), "step": np.int64(7)}
    torch.save(tree, tmp_path / "a.pt", pickle_protocol=protocol)
    opened = checkpoint.open(tmp_path / "a.pt")
    assert {k: v.numpy().tolist() for k, v in opened.items()} == {
        k: v.tolist() for k, v in arrays.items()
    }
    assert (opened.tree()["loss"], opened.step) == (0.5, 7)


def test_parameters_subclasses_and_a_pickled_module(tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model[0].weight.note = "state"
    tagged = torch.ones(2)
    tagged.note = "state"
    torch.save({"model": model, "tagged": tagged}, tmp_path / "a.pt")
    opened = checkpoint.open(tmp_path / "a.pt")
    found = {name: tensor.torch() for name, tensor in opened.select("model").items()}
    assert frozen(found) == frozen(model.state_dict())
    assert torch.equal(opened["tagged"], tagged)


def test_module_versions_and_ties_survive_torch_and_dcp(tmp_path):
    state = Net().state_dict()
    torch.save(state, tmp_path / "a.pt")
    checkpoint.convert(tmp_path / "a.pt", tmp_path / "dcp", to="dcp", dtype="bf16")
    checkpoint.convert(tmp_path / "dcp", tmp_path / "b.pt")
    found = torch.load(tmp_path / "b.pt")
    assert found._metadata == state._metadata
    assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()


def test_lazy_tensors_serve_numpy_and_torch(tmp_path):
    source, target = Net(1), Net(2)
    torch.save(source.state_dict(), tmp_path / "a.pt")
    tensors = checkpoint.open(tmp_path / "a.pt")
    target.load_state_dict(tensors)
    assert frozen(target.state_dict()) == frozen(source.state_dict())
    assert torch.equal(tensors["module.weight"][2:, -3:], source.module.weight[2:, -3:])
    with pytest.raises(TypeError, match="only slices"):
        tensors["weight"][0]


def test_a_repacked_zip(tmp_path):
    tree = {"a": torch.arange(10**5), "b": torch.ones(2, 2)}
    torch.save(tree, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "odd name", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert frozen(checkpoint.open(tmp_path / "odd name").load()) == frozen(tree)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("weights", ["model_weights.ckpt", "model_weights"])
def test_nemo_archives(tmp_path, dcp, mode, weights):
    tree, folder = {"encoder.weight": torch.arange(3e4)}, tmp_path / "content"
    folder.mkdir()
    (folder / "model_config.yaml").write_text("a: 1")
    (folder / "outside").symlink_to("/etc/passwd")
    if weights == "model_weights":
        dcp.save(tree, checkpoint_id=folder / weights)
    else:
        torch.save(tree, folder / weights)
    with tarfile.open(tmp_path / "a.nemo", mode) as archive:
        archive.add(folder, ".")
    opened = checkpoint.open(tmp_path / "a.nemo")
    assert (opened.format, frozen(opened.load())) == ("nemo", frozen(tree))


def test_a_gzipped_file(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "a.pt")
    (tmp_path / "a.pt.gz").write_bytes(gzip.compress((tmp_path / "a.pt").read_bytes()))
    assert checkpoint.diff(tmp_path / "a.pt", tmp_path / "a.pt.gz").equal


def test_compressed_dcp(tmp_path, dcp):
    tree = {"a": torch.arange(10**5), "step": 3}
    zstd = oracle("torch.distributed.checkpoint._extension").ZStandard()
    dcp.save(tree, storage_writer=dcp.FileSystemWriter(tmp_path, _extensions=[zstd]))
    assert frozen(checkpoint.open(tmp_path).load()) == frozen(tree)


def test_a_nemo_2_folder_and_its_unfinished_marker(tmp_path, dcp):
    dcp.save({"module.w": torch.ones(2)}, checkpoint_id=tmp_path / "last/weights")
    assert list(checkpoint.open(tmp_path / "last.ckpt")) == ["module.w"]
    (tmp_path / "last-unfinished").touch()
    with pytest.raises(trainio.DataError, match="unfinished save"):
        checkpoint.open(tmp_path / "last")


def test_megatrons_tracker_leads_to_each_ranks_file(tmp_path):
    for rank in range(2):
        (folder := tmp_path / f"iter_0000030/mp_rank_0{rank}").mkdir(parents=True)
        torch.save({"model": {"w": torch.full([1], rank)}}, folder / "model_optim_rng.pt")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("30\n")
    opened = checkpoint.open(tmp_path)
    assert (opened.step, list(opened)) == (30, ["mp_rank_00.model.w", "mp_rank_01.model.w"])


def test_megatrons_torch_dist_from_two_tensor_parallel_ranks(tmp_path):
    run_script(Path(__file__).with_name("save_with_megatron.py"), tmp_path)
    opened = checkpoint.open(tmp_path / "saved")
    assert (opened.format, opened.step) == ("torch_dist", 12)
    assert opened.tree()["args"].content == {"hidden_size": 4}
    found = {name: tensor.torch() for name, tensor in opened.items()}
    assert frozen(found) == frozen(torch.load(tmp_path / "whole.pt"))
    assert checkpoint.verify(tmp_path / "saved").ok


def test_transformers_shards_are_found_by_their_index(tmp_path):
    transformers = oracle("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "hf", max_shard_size="9KB")
    (tmp_path / "hf/model-00009-of-00009.safetensors").write_text("left over from another save")
    assert len(checkpoint.inspect(tmp_path / "hf").files) > 3
    target = transformers.GPT2LMHeadModel(config)
    assert "lm_head.weight" in checkpoint.load_into(target, tmp_path / "hf").loaded
    assert frozen(target.state_dict()) == frozen(model.state_dict())

    report = checkpoint.convert(tmp_path / "hf", tmp_path / "bin", to="torch")
    assert "model-00009" in report.notes[0]
    checkpoint.convert(tmp_path / "bin", tmp_path / "again")
    for folder in ("bin", "again"):
        found = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / folder)
        assert frozen(found.state_dict()) == frozen(model.state_dict())


def test_reading_and_converting_need_no_torch(tmp_path):
    torch.save({"a": torch.ones(2).bfloat16()}, tmp_path / "a.pt")
    code = """import sys
from trainio import checkpoint
checkpoint.convert("a.pt", "b", to="dcp")
assert checkpoint.open("b")["a"].numpy().tolist() == [1, 1] and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_files_are_never_mapped(tmp_path):
    """Mapping crawls on network disks."""
    torch.save({"a": torch.ones(10**6)}, tmp_path / "a.pt")
    opened = checkpoint.open(tmp_path / "a.pt")
    assert opened["a"].numpy().sum() == 10**6
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_trainers_half_written_folder_is_passed_over(tmp_path):
    for step in (9, 10, 11):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        torch.save({"w": torch.ones(99)}, folder / "pytorch_model.bin")
    os.truncate(folder / "pytorch_model.bin", 300)
    opened = checkpoint.open(tmp_path)
    assert opened.step == 10 and "passed over `checkpoint-11`" in opened.notes[0]
