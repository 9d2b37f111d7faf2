"""A run deletes only what it wrote, and never takes a wrong folder for a new one."""

import math
import os
import random
import shutil
import stat
from pathlib import Path

import pytest

import trainio
from support.checkpoints import flip_a_byte, nn, torch
from trainio import checkpoint

DATA = "__0_0.distcp"


def save(run, *steps, value=None, **options):
    with run:
        for step in steps:
            run.save(step, {"w": torch.full([500], step if value is None else value)}, **options)
    return run


def resumed(folder, step=None, **options):
    run = checkpoint.Run(folder, **options)
    run.restore({}, step)
    return run


def value_in(folder):
    return checkpoint.open(folder)["w"].numpy()[0]


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


def test_a_job_that_restored_nothing_prunes_only_its_own_steps(tmp_path, caplog):
    save(checkpoint.Run(tmp_path), 1, 2, 3)
    assert save(checkpoint.Run(tmp_path, keep_last=1), 10, 11, 12).steps == [1, 2, 3, 12]
    assert caplog.text.count("neither saved nor restored") == 1
    assert save(resumed(tmp_path, keep_last=1), 13).steps == [1, 2, 3, 13]


def test_a_history_reaches_back_through_every_restart(tmp_path):
    for step in range(1, 5):
        save(resumed(tmp_path), step)
    assert save(resumed(tmp_path, keep_last=2), 5).steps == [4, 5]


def test_two_jobs_from_one_step_share_nothing_after_it(tmp_path):
    save(checkpoint.Run(tmp_path), 1, 2, 3)
    first, second = resumed(tmp_path, 2, keep_last=1), resumed(tmp_path, 2, keep_last=1)
    assert save(first, 10).steps == [3, 10]
    assert save(second, 11, 12).steps == [3, 10, 12]


def test_a_refused_restore_adopts_no_steps(tmp_path):
    save(checkpoint.Run(tmp_path), 1)
    run = checkpoint.Run(tmp_path, keep_last=1)
    with pytest.raises(trainio.DataError):
        run.restore({"model": nn.Linear(1, 1)})
    assert save(run, 2).steps == [1, 2]


def test_steps_of_the_first_release_are_pruned_once_they_are_restored(tmp_path):
    shutil.copytree(Path(__file__).with_name("run_v1"), tmp_path, dirs_exist_ok=True)
    assert save(checkpoint.Run(tmp_path, keep_last=1), 8).steps == [7, 8]
    assert save(resumed(tmp_path, 7, keep_last=1), 9).steps == [8, 9]


def test_a_step_without_the_metric_stays_until_it_has_one(tmp_path):
    run = save(checkpoint.Run(tmp_path, keep_best=1, metric="loss"), 1, 2, 3)
    assert run.steps == [1, 2, 3]
    before = {it.name: it.stat().st_ctime_ns for it in run.path(1).iterdir()}
    evaluator = checkpoint.Run(tmp_path)
    evaluator.add_metrics(1, {"loss": 9, "accuracy": float("nan")})
    evaluator.add_metrics(1, {"loss": torch.tensor(0.5)})
    evaluator.add_metrics(2, {"loss": 2})
    touched = [it.name for it in run.path(1).iterdir() if it.stat().st_ctime_ns != before[it.name]]
    assert touched == ["trainio.json"] and checkpoint.verify(run.path(1)).ok
    assert run.metrics(1)["loss"] == 0.5 and math.isnan(run.metrics(1)["accuracy"])
    assert (save(run, 4).steps, run.best_step) == ([1, 3, 4], 1)


def test_metrics_need_a_step_and_numbers(tmp_path):
    with pytest.raises(trainio.NotFoundError, match="no step 1"):
        checkpoint.Run(tmp_path / "none").add_metrics(1, {"loss": 1})
    assert names_in(tmp_path) == []
    with pytest.raises(trainio.UsageError, match="`loss` must be one number"):
        save(checkpoint.Run(tmp_path), 1).add_metrics(1, {"loss": "low"})


def edit_and_keep_the_date(file):
    status = file.stat()
    flip_a_byte(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def move_and_link(entry):
    moved = entry.parents[1 if entry.is_dir() else 2] / "cold"
    entry.rename(moved)
    entry.symlink_to(os.path.relpath(moved, entry.parent))


CHANGES = {
    "edited": lambda step: edit_and_keep_the_date(step / DATA),
    "a linked file": lambda step: move_and_link(step / DATA),
    "a linked step": move_and_link,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_that_the_user_changed_stays_whole(tmp_path, change):
    run = save(checkpoint.Run(tmp_path / "run", keep_last=1), 1)
    CHANGES[change](run.path(1))
    before = {it.name: it.read_bytes() for it in run.path(1).iterdir()}
    save(run, 2, 3)
    assert {it.name: it.read_bytes() for it in run.path(1).iterdir()} == before
    assert not run.path(2).exists()


def test_a_copy_of_a_run_is_pruned_like_the_original(tmp_path):
    save(checkpoint.Run(tmp_path / "a"), 1, 2)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save(resumed(tmp_path / "b", keep_last=1), 3)
    assert names_in(tmp_path / "b") == ["step-000000003"]


def test_the_users_files_outlive_their_step_and_are_no_step(tmp_path):
    run = checkpoint.Run(tmp_path, keep_last=1)
    run.path(5).mkdir()
    (run.path(5) / "metadata.json").write_text("mine")
    save(run, 5)
    assert run.restore({"w": (found := torch.zeros(500))}) == 5 and found[0] == 5
    save(run, 6)
    assert names_in(run.path(5)) == ["metadata.json"]
    save(run, 2)
    assert (run.restore({}), run.passed_over, run.steps) == (2, {}, [2])
    assert names_in(run.path(5)) == ["metadata.json"] and checkpoint.open(tmp_path).notes == []


def test_saving_again_keeps_modes_links_and_other_files(tmp_path):
    run = save(checkpoint.Run(tmp_path / "run"), 1)
    step = run.path(1)
    move_and_link(step)
    (step / "samples").mkdir()
    (step / "samples/a.txt").write_text("mine")
    modes = {step: 0o750, step / DATA: 0o600, step / "trainio.json": 0o640}
    for entry, mode in modes.items():
        entry.chmod(mode)
    save(run, 1, value=7).add_metrics(1, {"loss": 1})
    assert step.is_symlink() and value_in(tmp_path / "cold") == 7
    assert {entry: stat.S_IMODE(entry.stat().st_mode) for entry in modes} == modes
    assert (step / "samples/a.txt").read_text() == "mine" and names_in(run.folder) == [step.name]
    save(run, 0)
    assert value_in(run.folder / "superseded" / step.name) == 7


def test_saving_again_with_fewer_entries_is_refused(tmp_path):
    state = {"model": torch.ones(2), "optimizer": torch.ones(2), "rng": torch.Generator()}
    with checkpoint.Run(tmp_path) as run:
        run.save(1, state)
    for job in (run, resumed(tmp_path)):
        with pytest.raises(trainio.UsageError, match=r"(?s)`optimizer`, `rng`.*add_metrics"):
            job.save(1, {"model": torch.zeros(2)})
    assert run.restore(state) == 1 and state["model"].tolist() == [1, 1]


def test_an_earlier_save_that_held_more_is_set_aside(tmp_path):
    with checkpoint.Run(tmp_path) as run:
        run.save(1, {"ema": {"a": torch.ones(1), "b": torch.ones(1)}}, metrics={"loss": 1})
        run.save(1, {"ema": {"a": torch.zeros(1)}})
    aside = tmp_path / "superseded" / run.path(1).name
    assert list(checkpoint.open(aside, select="ema")) == ["a", "b"] and checkpoint.verify(aside).ok
    assert run.metrics(1) == {"loss": 1}


def test_a_save_that_another_job_or_the_user_made_is_never_replaced(tmp_path):
    first = save(checkpoint.Run(tmp_path), 1)
    save(resumed(tmp_path), 1, value=2)
    save(first, 1, value=3)
    assert value_in(tmp_path / "superseded/step-000000001") == 2
    edit_and_keep_the_date(first.path(1) / DATA)
    edited = (first.path(1) / DATA).read_bytes()
    save(first, 1, value=4)
    assert (tmp_path / "superseded/step-000000001.2" / DATA).read_bytes() == edited
    assert value_in(tmp_path) == 4


def test_saving_a_restored_step_again_is_no_rollback(tmp_path):
    save(checkpoint.Run(tmp_path), 1, 2, 3)
    assert save(resumed(tmp_path, 1), 1).steps == [1, 2, 3]


FOREIGN = ["notes.txt", ".hidden", "model.pt", "old.distcp", "eval/a.json", ".unpublished-notes"]


@pytest.mark.parametrize("seed", range(8))
def test_foreign_files_survive_whatever_a_run_does(tmp_path, seed):
    rng, planted = random.Random(seed), set()
    run = save(checkpoint.Run(tmp_path), step := 5)
    for turn in range(25):
        file = rng.choice([tmp_path, run.path(step), run.path(step + 1)]) / rng.choice(FOREIGN)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text := f"planted {turn}")
            planted.add(text.encode())
        options = rng.choice([{"keep_last": 1}, {"keep_every": 3}, {"keep_best": 1, "metric": "x"}])
        run = rng.choice([run, run, checkpoint.Run(tmp_path, **options)])
        if rng.random() < 0.4:
            assert run.restore({}) == step and not run.passed_over
        step = max(0, step + rng.choice([-2, 0, 0, 1, 1, 2]))
        save(run, step, value=turn, metrics={"x": rng.random()})
        assert run.restore({"w": (found := torch.zeros(500))}) == step and found[0] == turn
    assert planted <= {it.read_bytes() for it in tmp_path.rglob("*") if it.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "step-1000/.metadata",
        "step-000001000/model.safetensors",
        "checkpoint-500/trainer_state.json",
        "iter_0000010/mp_rank_00/model_optim_rng.pt",
        "latest_checkpointed_iteration.txt",
        "global_step5/states.pt",
        "lightning_logs/version_0/checkpoints/last.ckpt",
        "1000/_CHECKPOINT_METADATA",
        "pytorch_model-00001-of-00002.bin",
        "a/step-000000001/.metadata",
        ".metadata",
        "model.bin",
        "best.pth.tar",
        "step_100.pkl",
    ],
)
def test_other_checkpoints_are_no_fresh_start(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("theirs")
    with pytest.raises(trainio.DataError, match=name.partition("/")[0]):
        checkpoint.Run(tmp_path).restore({})


def test_data_and_settings_are_no_checkpoints(tmp_path):
    for name in ("model_config.pkl", "class_weights.npz", "tokenizer_model.bin", "train_pt.bin"):
        (tmp_path / name).write_text("theirs")
    assert checkpoint.Run(tmp_path).restore({}) is None


def test_a_step_a_file_and_a_dead_link_are_no_fresh_start(tmp_path):
    step = save(checkpoint.Run(tmp_path), 7).path(7)
    (tmp_path / "scratch").symlink_to("unmounted")
    causes = {step: r"restore\(state, 7\)", step / DATA: DATA, tmp_path / "scratch/run": "nowhere"}
    for folder, cause in causes.items():
        with pytest.raises(trainio.TrainioError, match=cause):
            checkpoint.Run(folder).restore({})


def test_logs_and_configs_do_not_stop_a_fresh_start(tmp_path):
    for name in ("config.yaml", "logs/events.out", "tokenizer/tokenizer.json", "data/web.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("")
    assert checkpoint.Run(tmp_path).restore({}) is None
