"""`verify`, `diff` and `inspect` on the folders that `Trainer` and Accelerate write."""

import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path
from typing import Any

import pytest

import trainio
from support import cli, oracle
from support.adapters import load_model, peft, save_model, torch, transformers
from support.ranks import run_script
from trainio import checkpoint
from trainio.errors import DataError, StorageError

accelerate = oracle("accelerate")
TRAINER = [
    "optimizer.pt",
    "rng_state.pth",
    "scheduler.pt",
    "trainer_state.json",
    "training_args.bin",
]
ACCELERATE = [
    "custom_checkpoint_0.pkl",
    "model_1.safetensors",
    "optimizer.bin",
    "optimizer_1.bin",
    "random_states_0.pkl",
    "scheduler.bin",
]
FILES = [f"trainer/checkpoint-2/{it}" for it in [*TRAINER, "config.json"]]
FILES += [f"accelerate/{it}" for it in ACCELERATE] + ["lora/checkpoint-2/optimizer.pt"]


def train(model: Any, folder: Path) -> None:
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 60, (8, 8))]
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=2, save_steps=1, logging_steps=1, use_cpu=True, report_to=[]
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()


@pytest.fixture(scope="module")
def saves(tmp_path_factory: pytest.TempPathFactory) -> Path:
    root = tmp_path_factory.mktemp("saves")
    base = save_model(root / "base")
    train(load_model(base), root / "trainer")
    train(peft.get_peft_model(load_model(base), peft.LoraConfig(r=2)), root / "lora")

    accelerator = accelerate.Accelerator(cpu=True)
    for _ in range(2):
        model = torch.nn.Linear(4, 4)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.register_for_checkpointing(torch.nn.LayerNorm(4))
    accelerator.save_state(root / "accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return root


@pytest.fixture
def step(saves: Path) -> Path:
    return saves / "trainer/checkpoint-2"


@pytest.fixture
def copy(step: Path, tmp_path: Path) -> Path:
    return Path(shutil.copytree(step, tmp_path / "copy"))


def edit(file: Path, **fields: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("name", ["trainer/checkpoint-2", "lora/checkpoint-2", "accelerate"])
def test_every_file_is_read_or_named(saves: Path, name: str, tmp_path: Path) -> None:
    folder = saves / name
    listed, verified = checkpoint.inspect(folder), checkpoint.verify(folder)
    others = sorted({it.name for it in folder.iterdir()} - {Path(it).name for it in listed.files})
    unread = [name for name, _ in verified.not_read]
    assert [it["name"] for it in listed.other_files] == others
    assert verified.ok and sorted(verified.other_files + unread) == others
    assert unread == (["README.md"] if name.startswith("lora") else [])
    same = checkpoint.diff(folder, shutil.copytree(folder, tmp_path / "copy"))
    assert same.equal and same.equal_files == others and not same.not_read


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_file_that_is_cut_off_is_a_fault(
    saves: Path, path: str, keep: float, tmp_path: Path
) -> None:
    file = saves / path
    broken = shutil.copytree(file.parent, tmp_path / "copy") / file.name
    os.truncate(broken, int(file.stat().st_size * keep))
    report = checkpoint.verify(broken.parent)
    assert not report.ok and [file.name in it for it in report.faults] == [True]
    compared = checkpoint.diff(file.parent, broken.parent)
    assert not compared.equal and compared.different_files == [file.name]


def test_the_optimizers_values_are_checked_and_compared(step: Path, copy: Path) -> None:
    state = torch.load(step / "optimizer.pt")
    torch.save(state, copy / "other-name.pt")
    (copy / "other-name.pt").replace(copy / "optimizer.pt")
    assert (copy / "optimizer.pt").read_bytes() != (step / "optimizer.pt").read_bytes()
    assert checkpoint.diff(step, copy).equal

    state["state"][1]["exp_avg"][0, 0] = float("nan")
    state["param_groups"][0]["lr"] = 0.5
    torch.save(state, copy / "optimizer.pt")
    name = "optimizer.pt/state.1.exp_avg"
    verified, compared = checkpoint.verify(copy), checkpoint.diff(step, copy)
    assert not verified.ok and [it["name"] for it in verified.non_finite] == [name]
    assert [it["name"] for it in compared.different] == [name]
    assert [it[::2] for it in compared.different_values] == [
        ["optimizer.pt/param_groups.0.lr", "0.5"]
    ]

    narrow = checkpoint.diff(step, copy, weights_only=True)
    assert narrow.equal and "optimizer.pt" in dict(narrow.not_read)
    assert "apart from what was not read" in cli("diff", step, copy / "model.safetensors").stdout


def test_a_flipped_bit_shows_in_the_command_and_on_the_page(copy: Path, tmp_path: Path) -> None:
    content = bytearray((copy / "optimizer.pt").read_bytes())
    moment = torch.load(copy / "optimizer.pt")["state"][1]["exp_avg"].numpy().tobytes()
    content[content.index(moment) + 8] ^= 1
    (copy / "optimizer.pt").write_bytes(content)
    (copy / "trainer_state.json").write_text("{")
    (copy / "<b>notes.txt").write_text("text")
    done = cli("verify", copy)
    assert done.returncode == 1 and "CRC-32" in done.stdout and "`<b>notes.txt`" in done.stdout
    report = trainio.write_html(copy, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "trainer_state.json" in report.faults[0] and "optimizer.pt" in report.faults[1]
    assert "rng_state.pth" in page and "Not read: `&lt;b&gt;notes.txt`" in page


@pytest.mark.parametrize("name", TRAINER)
def test_a_missing_file_is_a_difference(step: Path, copy: Path, name: str) -> None:
    (copy / name).unlink()
    report = checkpoint.diff(step, copy)
    assert not report.equal and report.only_in_a == [name]
    assert checkpoint.verify(copy).ok == (name in ["rng_state.pth", "training_args.bin"])


def test_a_save_that_was_killed_after_its_weights_is_a_fault(step: Path, tmp_path: Path) -> None:
    state = shutil.ignore_patterns(*TRAINER[:-1])
    killed = shutil.copytree(step, tmp_path / "checkpoint-2", ignore=state)
    assert "trainer_state.json" in checkpoint.verify(killed).faults[0]
    assert checkpoint.verify(killed.rename(tmp_path / "final")).ok


def test_accelerates_save_needs_its_optimizer(saves: Path, tmp_path: Path) -> None:
    optimizers = shutil.ignore_patterns("optimizer*")
    copy = shutil.copytree(saves / "accelerate", tmp_path / "copy", ignore=optimizers)
    assert "optimizer.bin" in checkpoint.verify(copy).faults[0]


def test_inspect_lists_the_state_beside_the_weights(step: Path) -> None:
    report, text = checkpoint.inspect(step), cli("inspect", step).stdout
    optimizer = next(it for it in report.other_files if it["name"] == "optimizer.pt")
    assert report.step == 2 and len(optimizer["tensors"]) == 3 * report.num_tensors
    assert all(name in text for name in TRAINER) and "exp_avg_sq" in text


def test_other_steps_are_named(saves: Path, step: Path) -> None:
    report = checkpoint.verify(saves / "trainer")
    assert report.step == 2 and "optimizer.pt" in report.other_files
    assert [name for name, _ in report.not_read] == ["checkpoint-1"]
    assert checkpoint.diff(saves / "trainer", step).equal
    changed = checkpoint.diff(saves / "trainer/checkpoint-1", step).different_values
    assert ["trainer_state.json/global_step", "1", "2"] in changed


def test_a_models_config_and_tokenizer_count(saves: Path, tmp_path: Path) -> None:
    a, b = (shutil.copytree(saves / "base", tmp_path / it) for it in "ab")
    edit(b / "config.json", transformers_version="1.0", new_default=1)
    (a / "README.md").write_text("A model")
    report = checkpoint.diff(a, b)
    assert report.equal and report.unmatched_values == ["config.json/new_default"]
    assert report.not_read == [["README.md", "only A has it"]]

    edit(b / "config.json", rms_norm_eps=0.1)
    for folder, size in ((a, 2), (b, 3)):
        (folder / "tokenizer.model").write_bytes(bytes([size]))
        (folder / "vocab.json").write_text(json.dumps({str(it): it for it in range(size)}))
    report = checkpoint.diff(a, b)
    assert report.different_files == ["config.json", "tokenizer.model", "vocab.json"]
    assert not report.equal

    checkpoint.convert(a, tmp_path / "half", dtype="bf16")
    assert checkpoint.diff(a, tmp_path / "half", tolerance=0.01).equal


def test_an_added_setting_or_adapter_makes_another_model(saves: Path, tmp_path: Path) -> None:
    base = saves / "base"
    scaled, adapted = (shutil.copytree(base, tmp_path / it) for it in ("scaled", "adapted"))
    edit(scaled / "config.json", rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert checkpoint.diff(base, scaled).different_files == ["config.json"]
    edit(scaled / "config.json", transformers_version="1.0")
    assert "apart from values that only one has" in cli("diff", base, scaled).stdout

    for file in (saves / "lora/checkpoint-2").glob("adapter_*"):
        shutil.copy(file, adapted)
    report = checkpoint.diff(base, adapted)
    assert not report.equal and report.only_in_b == ["adapter_config.json"]


def test_a_tensor_that_the_index_leaves_out_is_not_vouched_for(saves: Path, tmp_path: Path) -> None:
    folder = tmp_path / "shards"
    checkpoint.convert(saves / "base", folder, max_shard_size=40_000)
    index = folder / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    name = "model.layers.0.input_layernorm.weight"
    unread = [[f"{homes.pop(name)}/{name}", "the index does not list it"]]
    edit(index, weight_map=homes)
    assert checkpoint.verify(folder).not_read == unread
    assert checkpoint.diff(folder, folder).not_read == unread


def test_leftovers_beside_whole_weights_are_no_faults(copy: Path) -> None:
    stale = {"weight_map": {"w": "pytorch_model-00001-of-00002.bin"}}
    (copy / "pytorch_model.bin.index.json").write_text(json.dumps(stale))
    (copy / "search.index.json").write_text("{}")
    (copy / "debug.log").symlink_to("nowhere")
    report = checkpoint.verify(copy)
    assert report.ok and "search.index.json" in report.other_files
    assert sorted(dict(report.not_read)) == ["debug.log", "pytorch_model.bin.index.json"]
    assert checkpoint.diff(copy, copy).equal


def test_json_with_comments_is_no_damage(step: Path, copy: Path) -> None:
    (copy / "ds_config.json").write_text('{"stage": 2} // ZeRO')
    report = checkpoint.verify(copy)
    assert report.ok and "ds_config.json" in dict(report.not_read)
    assert checkpoint.diff(copy, copy).equal


def test_odd_files_are_neither_faults_nor_called_sound(copy: Path) -> None:
    edit(copy / "trainer_state.json", log_history=[{"grad_norm": float("nan")}])
    (copy / "log.json").write_text('{"a": 1}\n{"a": 2}\n')
    (copy / "plain.pkl").write_bytes(pickle.dumps({"seen": {1, 2}}))
    torch.save({"w": torch.eye(2).to_sparse()}, copy / "sparse.pt")
    (copy / "openvino_model.bin").write_bytes(b"1234")
    (copy / ".git").mkdir()
    (copy / "loop").symlink_to(".")
    os.mkfifo(copy / "pipe")
    report = checkpoint.verify(copy)
    unread = sorted(dict(report.not_read))
    assert report.ok and unread == [".git", "loop", "openvino_model.bin", "pipe", "sparse.pt"]
    assert "is sound, apart from what was not read" in cli("verify", copy).stdout
    assert checkpoint.diff(copy, copy).equal

    (copy / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    (copy / "ema.pt").symlink_to("nowhere")
    faults = checkpoint.verify(copy).faults
    assert len(faults) == 2 and "ema.pt" in faults[0] and "Git LFS" in faults[1]


def test_the_members_of_an_archive_count(copy: Path, tmp_path: Path) -> None:
    os.truncate(copy / "optimizer.pt", 100)
    with tarfile.open(tmp_path / "step.tar", "w") as archive:
        archive.add(copy, ".")
    report = checkpoint.verify(tmp_path / "step.tar")
    assert len(report.faults) == 1 and "optimizer.pt" in report.faults[0]
    assert "scheduler.pt" in report.other_files and "model.safetensors" not in report.other_files


def test_state_without_weights_is_not_taken_for_them(saves: Path, copy: Path) -> None:
    for name in ("model.safetensors", "optimizer.pt", "rng_state.pth"):
        (copy / name).unlink()
    with pytest.raises(DataError, match="no weights"):
        checkpoint.verify(copy)
    shares = copy / "global_step2"
    shares.mkdir()
    (shares / "zero_pp_rank_0_mp_rank_00_optim_states.pt").write_bytes(b"PK\x03\x04")
    assert "optim_states.pt" in checkpoint.verify(copy).faults[0]


@pytest.mark.full("checkpoint")
def test_the_folders_of_fsdp(copy: Path, tmp_path: Path) -> None:
    for name in ("model.safetensors", "optimizer.pt"):
        (copy / name).unlink()
    run_script(Path(__file__).with_name("save_with_fsdp.py"), copy)
    report = checkpoint.verify(copy)
    assert report.ok and "optimizer_0" in report.other_files and not report.not_read
    assert report.num_tensors > 8 and sorted(checkpoint.open(copy)) == [
        "model.bias",
        "model.weight",
    ]

    broken = shutil.copytree(copy, tmp_path / "broken")
    assert checkpoint.diff(copy, broken).equal
    os.truncate(broken / "optimizer_0/__1_0.distcp", 100)
    assert "__1_0.distcp" in checkpoint.verify(broken).faults[0]
    assert checkpoint.diff(copy, broken).different_files == ["optimizer_0"]
    (broken / "optimizer_0/.metadata").unlink()
    assert "did not finish" in checkpoint.verify(broken).faults[0]


@pytest.mark.parametrize(
    "name", ["checkpoint-2", "checkpoint-2-unfinished", "checkpoint-2/model.safetensors"]
)
def test_a_failed_stat_is_neither_absence_nor_damage(
    saves: Path, tmp_path: Path, name: str
) -> None:
    run = shutil.copytree(saves / "trainer", tmp_path / "run")
    if (run / name).exists():
        (run / name).rename(tmp_path / "aside")
    (run / name).symlink_to(Path(name).name)
    with pytest.raises(StorageError, match="symbolic links"):
        checkpoint.open(run)


def test_the_newest_step_of_a_run_with_the_users_files(tmp_path: Path) -> None:
    with checkpoint.Run(tmp_path) as run:
        for number in (1, 2):
            run.save(number, {"w": torch.ones(2)})
    for path in (tmp_path, tmp_path / "step-000000002"):
        (tmp_path / "step-000000002/metadata.json").write_text("{}")
        report = checkpoint.verify(path)
        assert report.ok and report.format == "dcp" and report.other_files == ["metadata.json"]
        assert ("step-000000001" in dict(report.not_read)) == (path == tmp_path)
        (tmp_path / "step-000000002/metadata.json").write_text("{")
        assert not checkpoint.verify(path).ok


def test_megatrons_train_state_wins_over_its_tracker_file(step: Path, tmp_path: Path) -> None:
    for number in (1, 2):
        checkpoint.convert(step / "model.safetensors", tmp_path / f"iter_{number:07}", to="dcp")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1")
    assert checkpoint.open(tmp_path).step == 1
    torch.save({"step": torch.tensor(2)}, tmp_path / "latest_train_state.pt")
    assert checkpoint.open(tmp_path).step == 2
