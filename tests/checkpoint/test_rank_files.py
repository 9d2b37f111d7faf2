"""Saves with a file for each rank: verl's layout, and torch's `HuggingFaceStorageWriter`."""

import os
import resource
import shutil
from pathlib import Path

import pytest
import torch

import trainio
from support import cli
from support.checkpoints import bits, flip_a_byte, frozen
from support.ranks import run_script
from trainio import DataError, checkpoint

FSDP = ["fsdp1", "fsdp1-hybrid", "fsdp1-no-mesh", "fsdp2", "fsdp2-hybrid", "fsdp2-tp", "two-axes"]
WRITER = ["writer-default", "writer-shards", "writer-two-files"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_script(Path(__file__).with_name("save_each_rank.py"), folder)
    return folder


@pytest.fixture
def copy(saves, tmp_path):
    return lambda name: shutil.copytree(saves / name, tmp_path / name)


def rank_file(rank, kind="model"):
    return f"{kind}_world_size_4_rank_{rank}.pt"


@pytest.mark.parametrize("name", FSDP + WRITER)
def test_the_shards_join_to_the_whole_model(saves, tmp_path, name):
    checkpoint.convert(saves / name, tmp_path / "out.pt")
    assert frozen(torch.load(tmp_path / "out.pt")) == frozen(torch.load(saves / "whole.pt"))
    report = checkpoint.verify(saves / name)
    assert report.ok, report.faults


def test_a_consolidated_folder_is_read_from_its_whole_file(saves):
    opened = checkpoint.open(saves / "writer-consolidated")
    assert opened.format == "hugging_face" and set(opened) == set(torch.load(saves / "whole.pt"))


def test_ties_stay_tied(saves):
    ties = {
        it["name"]: it["tied_to"]
        for it in checkpoint.inspect(saves / "fsdp2").tensors
        if it["tied_to"]
    }
    assert ties == {"head.weight": "embedding.weight"}


def test_a_converted_copy_is_not_marked_as_a_shard(saves, tmp_path):
    checkpoint.convert(saves / "writer-default", tmp_path / "out.safetensors")
    assert checkpoint.open(tmp_path / "out.safetensors").metadata == {"format": "pt"}


def test_a_run_gives_its_newest_whole_step(copy):
    run = copy("run")
    for path in (run, run / "global_step_10", run / "global_step_10/actor"):
        assert checkpoint.open(path).step == 10
    tracker = run / "latest_checkpointed_iteration.txt"
    tracker.write_text("9")
    assert checkpoint.open(run).step == 9 and "global_step_10" in checkpoint.open(run).notes[0]
    tracker.write_text("10")
    (run / "global_step_10/actor" / rank_file(2)).unlink()
    assert checkpoint.open(run).step == 9 and rank_file(2) in checkpoint.open(run).notes[0]
    shutil.rmtree(run / "global_step_9/actor")
    torch.save({"seed": torch.ones(1)}, run / "global_step_9/data.pt")
    with pytest.raises(DataError, match="no whole step"):
        checkpoint.open(run)


def test_the_steps_of_torchtitan(tmp_path, dcp):
    for step in (500, 1000, 1500):
        dcp.save(
            {"w": torch.full((2,), step)}, checkpoint_id=tmp_path / f"step-{step}", no_dist=True
        )
    (tmp_path / "step-1500/.metadata").unlink()
    assert checkpoint.open(tmp_path).step == 1000


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *[("fsdp2-hybrid", rank_file(rank)) for rank in (0, 3)],
        *[("writer-shards", f"shard-0000{n}-model-00001-of-00001.safetensors") for n in (1, 2)],
        ("writer-two-files", "shard-00004-model-00002-of-00002.safetensors"),
    ],
)
def test_a_missing_rank_is_named(copy, name, file):
    folder = copy(name)
    (folder / file).unlink()
    with pytest.raises(DataError, match=f"{file}` is missing"):
        checkpoint.open(folder)


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("run/global_step_10/actor/" + rank_file(2), rank_file(2), "copies of `counts` differ"),
        ("run/global_step_10/actor/" + rank_file(2, "extra_state"), None, "step is 10 and 1"),
        ("partial/" + rank_file(2), None, "only one has"),
        ("fsdp2/" + rank_file(1), rank_file(2), "saved by rank 1"),
        ("fsdp2/" + rank_file(1), "model_world_size_2_rank_1.pt", "numbers of ranks"),
    ],
)
def test_a_file_from_elsewhere_is_named(saves, copy, source, target, cause):
    folder, target = copy("fsdp2"), target or Path(source).name
    shutil.copy(saves / source, folder / target)
    with pytest.raises(DataError, match=f"{target}.*{cause}"):
        checkpoint.open(folder)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("partial", "Partial"),
        ("fsdp2/" + rank_file(0), "DTensor"),
        ("writer-overwritten", "one rank's share"),
        ("writer-shards/shard-00001-model-00001-of-00001.safetensors", "one rank's share"),
    ],
)
def test_a_part_is_never_taken_for_the_whole(saves, tmp_path, path, cause):
    with pytest.raises(trainio.UnsupportedError, match=cause):
        checkpoint.convert(saves / path, tmp_path / "out.pt")


def test_damage_is_found_in_padded_shards_replicas_and_optimizers(saves, copy, tmp_path):
    whole = torch.load(saves / "whole.pt")
    flip_a_byte(copy("fsdp2") / rank_file(3), bits(whole["embedding.weight"][9]))
    with pytest.raises(DataError, match="CRC-32"):
        checkpoint.convert(tmp_path / "fsdp2", tmp_path / "out.pt")
    flip_a_byte(copy("fsdp2-hybrid") / rank_file(3), bits(whole["up.weight"][-1]))
    assert rank_file(3) in checkpoint.verify(tmp_path / "fsdp2-hybrid").faults[0]
    moments = copy("run") / "global_step_10/actor" / rank_file(0, "optim")
    flip_a_byte(moments, bits(whole["up.weight"][0] * 3))
    assert moments.name in checkpoint.verify(tmp_path / "run").faults[0]


def test_a_cut_off_rank_is_named(copy):
    folder = copy("fsdp2")
    os.truncate(folder / rank_file(1), 500)
    with pytest.raises(DataError, match=rank_file(1)):
        checkpoint.open(folder)


def test_more_ranks_than_files_that_may_be_open(tmp_path):
    for rank in range(300):
        torch.save({"w": torch.arange(3)}, tmp_path / f"model_world_size_300_rank_{rank}.pt")
    done = cli(
        "verify", tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    )
    assert done.returncode == 0, done.stderr
