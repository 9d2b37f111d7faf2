"""What the real DeepSpeed, `Trainer`, FSDP and Accelerate save on 3 ranks."""

import shutil
from pathlib import Path

import pytest
import torch

import trainio
from support import ROOT, missing_oracle, oracle
from support.checkpoints import bits, flip_a_byte, frozen
from support.ranks import run_script
from trainio import DataError, checkpoint

pytestmark = pytest.mark.full("checkpoint")

RUNS = [
    *["stage0", "stage1", "stage1-fp32-gradients", "stage3", "stage3-fp32", "trainer"],
    *["stage2-fp32", "stage2-fp16", "stage2-aligned", "stage2-round-robin"],
    *["verl", "accelerate", "accelerate-ranks"],
]
FROZEN = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    if not (ROOT / ".venvs/deepspeed").exists():
        missing_oracle("scripts/install-deepspeed has not run")
    folder = tmp_path_factory.mktemp("trainers")
    run_script(Path(__file__).with_name("save_with_trainers.py"), folder)
    return folder


@pytest.fixture
def copy(saves, tmp_path):
    return lambda name: shutil.copytree(saves / name, tmp_path / name)


def optimizer_file(rank):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(rank):
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


@pytest.mark.parametrize("name", RUNS)
def test_the_weights_are_those_of_the_live_model(saves, tmp_path, name):
    select = "model" if name == "accelerate" else None
    checkpoint.convert(saves / name, tmp_path / "out.pt", select=select)
    found = torch.load(tmp_path / "out.pt")
    assert FROZEN in found and frozen(found) == frozen(torch.load(saves / f"{name}.pt"))
    report = checkpoint.verify(saves / name)
    assert report.ok, report.faults


@pytest.mark.parametrize("name", RUNS)
def test_transformers_loads_the_converted_folder(saves, tmp_path, name):
    checkpoint.convert(saves / name, tmp_path / "out", exclude=["counter"] * has_counter(name))
    model, report = oracle("transformers").AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values()), report
    live = torch.load(saves / f"{name}.pt")
    for key, tensor in model.state_dict().items():
        assert bits(tensor) == bits(live[key].float()), key


def has_counter(name):
    return name.startswith(("stage0", "stage1", "stage3"))


@pytest.mark.parametrize("name", ["stage2-aligned", "accelerate"])
def test_load_into(saves, name):
    transformers = oracle("transformers")
    config = transformers.AutoConfig.from_pretrained(saves / name, dtype="float32")
    model = transformers.LlamaForCausalLM(config)
    checkpoint.load_into(model, saves / name)
    live = torch.load(saves / f"{name}.pt")
    assert frozen(model.state_dict()) == frozen({key: it.float() for key, it in live.items()})


@pytest.mark.parametrize("name", ["stage1", "stage3"])
def test_ties_stay_tied(saves, name):
    ties = {
        it["name"]: it["tied_to"]
        for it in checkpoint.inspect(saves / name).tensors
        if it["tied_to"]
    }
    assert ties == {"lm_head.weight": "model.embed_tokens.weight"}


def test_a_save_with_a_tag_and_no_frozen_parameters(saves):
    opened = checkpoint.open(saves / "stage3-unfrozen")
    assert set(opened) == set(torch.load(saves / "stage3.pt")) - {FROZEN}
    assert opened.step == 2 and "frozen" in opened.notes[0]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("stage1", optimizer_file(0)),
        ("stage1", optimizer_file(2)),
        ("stage1", "mp_rank_00_model_states.pt"),
        ("stage3", optimizer_file(2)),
        ("stage3", model_file(0)),
        ("stage3", model_file(2)),
    ],
)
def test_a_missing_or_older_file_is_named(copy, name, file):
    run = copy(name)
    (run / "global_step2" / file).unlink()
    with pytest.raises(DataError, match=f"{file}` is missing"):
        checkpoint.open(run / "global_step2")
    assert checkpoint.open(run).step == 1 and file in checkpoint.open(run).notes[0]
    shutil.copy(run / "global_step1" / file, run / "global_step2")
    with pytest.raises(DataError, match=f"{file}.*not from one save"):
        checkpoint.open(run / "global_step2")


def test_stage_1_without_its_optimizer_has_the_weights_in_the_training_dtype(copy):
    step = copy("stage1") / "global_step2"
    for rank in range(3):
        (step / optimizer_file(rank)).unlink()
    assert "training dtype" in checkpoint.open(step).notes[0]
    assert set(checkpoint.inspect(step).bytes_by_dtype) == {"bfloat16", "int64"}


@pytest.mark.parametrize("name", ["stage1", "stage3"])
def test_converting_checks_the_padded_partition_of_the_last_rank(saves, copy, tmp_path, name):
    last_of_group = torch.load(saves / f"{name}.pt")["model.norm.weight"][-3:-1]
    flip_a_byte(copy(name) / "global_step2" / optimizer_file(2), bits(last_of_group))
    with pytest.raises(DataError, match="CRC-32"):
        checkpoint.convert(tmp_path / name, tmp_path / "out.pt")


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("layer_01-model_states.pt", "pipeline parallelism"),
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("zero/optimizer_state.pt", "universal"),
        ("offloaded_tensors/rank0", "NVMe"),
    ],
)
def test_other_kinds_of_save_are_refused_by_name(copy, file, kind):
    run = copy("stage1")
    (run / "global_step2" / file).parent.mkdir(exist_ok=True)
    (run / "global_step2" / file).touch()
    with pytest.raises(trainio.UnsupportedError, match=kind):
        checkpoint.open(run)
