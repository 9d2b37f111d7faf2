"""Which weights a trainer's folder stands for, and what is said if they are not whole."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

from support import cli_report
from support.checkpoints import frozen
from support.models import save_model, tensors_in
from trainio import DataError, UnsupportedError, checkpoint


def build():
    """Like a model of transformers, it has a body called `model` beside its head."""
    return torch.nn.ModuleDict({"model": torch.nn.Linear(2, 3), "lm_head": torch.nn.Linear(3, 4)})


@pytest.fixture
def accelerate(tmp_path, dcp):
    """A folder as Accelerate saves it under FSDP, and the model's state dict."""
    state, folder = build().state_dict(), tmp_path / "step"
    dcp.save({"model": state}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    return folder, state


def test_selecting_model_in_accelerates_folder_gives_the_whole_model(accelerate, tmp_path):
    folder, state = accelerate
    assert set(checkpoint.open(folder)) == {f"model.{name}" for name in state}
    for output in ("out.safetensors", "out"):
        checkpoint.convert(folder, tmp_path / output, select="model")
        assert set(checkpoint.open(tmp_path / output)) == set(state)


def test_what_makes_a_model_of_accelerates_folder_uses_the_models_names(accelerate, tmp_path):
    folder, state = accelerate
    checkpoint.convert(folder, tmp_path / "out")
    checkpoint.average([folder, tmp_path / "out"], tmp_path / "mean.pt")
    assert frozen(dict(torch.load(tmp_path / "mean.pt"))) == frozen(dict(state))
    for wrap in (
        lambda it: it,
        lambda it: {"model": it},
        lambda it: torch.nn.ModuleDict({"model": it}),
    ):
        model = build()
        checkpoint.load_into(wrap(model), folder)
        assert frozen(model.state_dict()) == frozen(state)


def test_one_file_of_weights_comes_before_the_steps_beside_it(tmp_path, dcp):
    dcp.save({"early": torch.ones(2)}, checkpoint_id=tmp_path / "step-500", no_dist=True)
    torch.save({"final": torch.ones(2)}, tmp_path / "final.pt")
    opened = checkpoint.open(tmp_path)
    assert list(opened) == ["final"] and "step-500" in opened.notes[0]


def save_stage_3(step, frozen_dtype=torch.bfloat16):
    """A step of `Trainer` on two ranks, with the keys that DeepSpeed writes."""
    save = step / "global_step1"
    save.mkdir(parents=True)
    (step / "trainer_state.json").write_text("{}")
    for rank in range(2):
        model = {
            "module": {
                name: torch.empty(0, dtype=torch.bfloat16) for name in ("trained", "frozen")
            },
            "param_shapes": [{"trained": torch.Size([4])}],
            "frozen_param_shapes": {"frozen": torch.Size([4])},
            "frozen_param_fragments": {"frozen": torch.ones(2, dtype=frozen_dtype)},
        }
        state = {"partition_count": 2, "fp32_flat_groups": [torch.ones(2)]}
        torch.save(model, save / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save(
            {"optimizer_state_dict": state},
            save / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )
    return save


def test_the_codes_of_zero_plus_plus_are_refused_but_can_be_verified(tmp_path):
    assert set(checkpoint.open(save_stage_3(tmp_path / "plain"))) == {"trained", "frozen"}
    run = tmp_path / "run"
    save_stage_3(run / "checkpoint-1", torch.int8)
    for path in (run, run / "checkpoint-1"):
        with pytest.raises(UnsupportedError, match=r"ZeRO\+\+"):
            checkpoint.open(path)
        report = checkpoint.verify(path)
        assert report.ok and len(report.other_files) == 5 and "ZeRO++" in report.notes[0]
        assert not checkpoint.diff(path, tmp_path / "plain").equal


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 100)])
def test_a_harmed_file_of_deepspeed_is_a_fault_of_its_step(tmp_path, harm):
    name, step = "zero_pp_rank_1_mp_rank_00_optim_states.pt", tmp_path / "checkpoint-2"
    save_stage_3(tmp_path / "checkpoint-1")
    harm(save_stage_3(step) / name)
    for path in (step, tmp_path):
        (fault,) = checkpoint.verify(path).faults
        assert name in fault
    with pytest.raises(DataError, match=name):
        checkpoint.open(step)
    assert checkpoint.open(tmp_path).step == 1


def test_master_weights_that_cannot_be_placed_get_a_note(tmp_path):
    torch.save({"module": {"w": torch.ones(2).half()}}, tmp_path / "mp_rank_00_model_states.pt")
    state = {"partition_count": 1, "single_partition_of_fp32_groups": [torch.ones(2)]}
    torch.save(
        {"optimizer_state_dict": state}, tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    )
    assert "master weights" in checkpoint.open(tmp_path).notes[0]


def write_shards(folder, num_ranks, *files):
    """Cuts the rows of each file's tensors, and names the shards as torch's writer does."""
    for rank in range(num_ranks):
        for number, shapes in enumerate(files, 1):
            shards, places = {}, {}
            for name, shape in shapes.items():
                step = -(-shape[0] // num_ranks)
                shards[name] = torch.ones(shape)[rank * step :][:step].clone()
                offsets = [min(rank * step, shape[0])] + [0] * (len(shape) - 1)
                places[name] = {"saved_offsets": offsets}
            file = folder / shard_name(rank + 1, number, len(files))
            save_file(shards, file, {"DCP_SHARDING_INFO": json.dumps(places)})


def shard_name(rank, file=1, num_files=1):
    return f"shard-{rank:05}-model-{file:05}-of-{num_files:05}.safetensors"


@pytest.mark.parametrize(("num_ranks", "num_left"), [(2, 1), (3, 2), (4, 3), (8, 4)])
def test_the_final_norm_shows_that_the_last_ranks_are_missing(tmp_path, num_ranks, num_left):
    shapes = {"model.embed_tokens.weight": (101, 64), "model.norm.weight": (64,)}
    write_shards(tmp_path, num_ranks, shapes)
    assert {name: it.shape for name, it in checkpoint.open(tmp_path).items()} == shapes
    for rank in range(num_left, num_ranks):
        (tmp_path / shard_name(rank + 1)).unlink()
    with pytest.raises(DataError, match=f"of its 64 rows.*{shard_name(num_left + 1)}` is missing"):
        checkpoint.open(tmp_path)


def test_the_config_shows_that_the_last_rank_is_missing(tmp_path):
    write_shards(tmp_path, 4, {"embed_tokens.weight": (101, 3), "norm.weight": (3,)})
    (tmp_path / "config.json").write_text('{"vocab_size": 101}')
    assert checkpoint.verify(tmp_path).ok
    (tmp_path / shard_name(4)).unlink()
    with pytest.raises(DataError, match=f"78 of its 101 rows.*{shard_name(4)}` is missing"):
        checkpoint.open(tmp_path)


def test_two_last_ranks_lack_one_of_their_files(tmp_path):
    write_shards(tmp_path, 4, {"a": (16, 2)}, {"b": (16, 2)})
    for rank in (3, 4):
        (tmp_path / shard_name(rank, 2, 2)).unlink()
    with pytest.raises(DataError, match=f"{shard_name(3, 2, 2)}` is missing"):
        checkpoint.open(tmp_path)


@pytest.mark.full("checkpoint")
def test_import_reads_accelerates_folder(tmp_path, dcp):
    model, step = save_model("llama", tmp_path / "model"), tmp_path / "step"
    shutil.copytree(model, step, ignore=shutil.ignore_patterns("*.safetensors"))
    state = {"model": tensors_in(model)}
    dcp.save(state, checkpoint_id=step / "pytorch_model_fsdp_0", no_dist=True)
    found, wanted = (cli_report("import", it, "--to", "megatron")["path"] for it in (step, model))
    assert found != wanted and checkpoint.diff(found, wanted).equal
