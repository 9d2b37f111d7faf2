"""What `import`, `export`, `convert` and `cache prune` do to a folder that others use too."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import trainio
from support import COMMAND, EXAMPLE_TOKENIZER, cli, cli_report, corpora
from support.faults import LOCAL_FLOCK, each_failure, each_kill, traced
from support.results import RECORD, TRACKER, edit_in_place, start_traced, tree, write_llama
from trainio import _cache, checkpoint
from trainio.connectors import ModelConnector, export_checkpoint, import_checkpoint
from trainio.errors import ExistsError, UsageError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    return write_llama(tmp_path / "model")


@pytest.fixture
def other(tmp_path):
    return write_llama(tmp_path / "other", seed=1)


@pytest.fixture(params=["export", "convert"])
def write(request):
    """Writes a model as a Hugging Face folder, through one of the two jobs that can."""

    def export(source, output, **options):
        return export_checkpoint(import_checkpoint(source).path, output, **options)

    return export if request.param == "export" else checkpoint.convert


def same(a, b):
    return checkpoint.diff(a, b).equal


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def mode(path):
    return path.stat().st_mode & 0o777


def work_folders(folder):
    return list(folder.glob("**/*.trainio-work*"))


@pytest.mark.parametrize("vocab_size", [64, 20_000])
def test_an_edit_of_the_same_size_is_never_served(tmp_path, vocab_size):
    model = write_llama(tmp_path / "model", vocab_size=vocab_size)
    imported = import_checkpoint(model).path
    output, entry = (export_checkpoint(imported, it).path for it in (tmp_path / "out", None))
    edit_in_place(output / "model.safetensors")
    edit_in_place(entry / "model.safetensors")
    edited = tree(entry)

    with pytest.raises(ExistsError, match=r"model\.safetensors` has changed"):
        export_checkpoint(imported, output)
    again = export_checkpoint(imported)
    assert not again.cached and "left as it is" in again.cache_miss and same(again.path, model)
    assert export_checkpoint(imported).cached
    assert export_checkpoint(imported, overwrite=True).path == again.path
    [spared] = cli_report("cache", "prune")["spared"]
    assert "model.safetensors" in spared["reason"]
    assert tree(entry) == edited and not again.path.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes read")
def test_a_hit_reads_no_weights_and_survives_a_copy_a_move_and_a_touch(tmp_path):
    model = write_llama(tmp_path / "model", vocab_size=100_000)
    size = (model / "model.safetensors").stat().st_size
    time.sleep(0.05)

    def hit(output):
        before = bytes_read()
        assert import_checkpoint(model, output).cached
        return bytes_read() - before

    before = bytes_read()
    output = import_checkpoint(model, tmp_path / "out").path
    assert bytes_read() - before < 2.5 * size, "the source is hashed and converted, and no more"
    assert hit(output) < size / 10
    copied = shutil.copytree(output, tmp_path / "copied", copy_function=shutil.copy)
    moved = output.rename(tmp_path / "moved")
    for file in moved.rglob("*"):
        os.utime(file)
    time.sleep(0.05)
    for folder in (copied, moved):
        hit(folder)
        assert hit(folder) < size / 10


def test_a_file_that_would_be_loaded_first_ends_the_hit(model, other, write, tmp_path):
    output = tmp_path / "out"
    write(model, output, max_shard_size="4KB")
    (output / "README.md").write_text("mine")
    assert write(model, output, max_shard_size="4KB").cached
    shutil.copy(other / "model.safetensors", output)
    for overwrite in (False, True):
        with pytest.raises(ExistsError, match=r"model\.safetensors`"):
            write(model, output, max_shard_size="4KB", overwrite=overwrite)
    assert same(output, other)


@pytest.mark.parametrize("is_old", [False, True], ids=["with hashes", "from 0.1.0"])
@pytest.mark.parametrize("to", ["megatron", "bridge"])
@pytest.mark.parametrize("name", [None, "out"])
def test_steps_that_megatron_saved_survive(model, other, tmp_path, name, to, is_old):
    output = name and tmp_path / name
    folder = import_checkpoint(model, output, to=to).path
    if is_old:
        record = json.loads((folder / RECORD).read_text())
        del record["hashes"]
        (folder / RECORD).write_text(json.dumps(record))
    # The tracker keeps its size: `release` has seven letters, and Bridge's says `0`.
    step = 1_000_000 if to == "megatron" else 5
    [first] = (it for it in folder.iterdir() if it.is_dir())
    shutil.copytree(first, folder / f"iter_{step:07}")
    assert import_checkpoint(model, output, to=to).cached, "it still loads the import"
    (folder / TRACKER).write_text(str(step))
    trained = tree(folder)

    jobs = [(model, to, False), (model, to, True)] + [(other, "nemo", True)] * bool(output)
    for source, framework, overwrite in jobs:
        with pytest.raises(ExistsError, match=f"`iter_{step:07}` was saved there"):
            import_checkpoint(source, output, to=framework, overwrite=overwrite)
    cli_report("cache", "prune")
    assert tree(folder) == trained
    folder.rename(tmp_path / "run")
    assert not import_checkpoint(model, output, to=to).cached


def test_a_clone_keeps_all_that_is_not_replaced(model, other, write, tmp_path):
    clone = shutil.copytree(other, tmp_path / "clone")
    for name in (".git/HEAD", "README.md", "other/model.safetensors", "model.fp16.safetensors"):
        (clone / name).parent.mkdir(exist_ok=True)
        (clone / name).write_text("mine")
    mine = {name: it for name, it in tree(clone).items() if it == b"mine"}
    for size in ("1GB", "4KB", "6KB", "1GB"):
        write(model, clone, max_shard_size=size, overwrite=True)
        assert same(clone, model) and mine.items() <= tree(clone).items()
    assert not list(clone.glob("model-*")) and not work_folders(tmp_path)


def test_convert_copies_no_document_over_one_of_the_users(model, other, tmp_path):
    for source in (model, other):
        for name in ("README.md", "LICENSE", "USE_POLICY.md"):
            (source / name).write_text(source.name)
    (clone := tmp_path / "clone").mkdir()
    (clone / "README.md").write_text("mine")
    assert any("README.md" in note for note in checkpoint.convert(model, clone).notes)
    (clone / "LICENSE").write_text("edited")
    assert checkpoint.convert(model, clone).cached
    checkpoint.convert(other, clone, overwrite=True)
    expected = {"README.md": b"mine", "LICENSE": b"edited", "USE_POLICY.md": b"other"}
    assert same(clone / "model.safetensors", other / "model.safetensors")
    assert expected.items() <= tree(clone).items()


@pytest.mark.parametrize(
    "name",
    [
        "pytorch_model.bin",
        "model-00001-of-00002.safetensors",
        "model.safetensors.index.json",
        "adapter_config.json",
        ".metadata",
    ],
)
def test_weights_that_would_be_left_behind_are_named(model, other, write, tmp_path, name):
    write(other, output := tmp_path / "out")
    (output / name).write_text("mine")
    before = tree(output)
    with pytest.raises(ExistsError, match=f"`{name}` would be left"):
        write(model, output, overwrite=True)
    assert tree(output) == before


@pytest.mark.parametrize("name", ["chat_template.jinja", "special_tokens_map.json"])
def test_settings_of_another_model_are_named(model, other, write, tmp_path, name):
    shutil.copy(EXAMPLE_TOKENIZER / "tokenizer.json", model)
    (model / "tokenizer_config.json").write_text('{"chat_template": "new"}')
    clone = shutil.copytree(other, tmp_path / "clone")
    (clone / name).write_text("old")
    before = tree(clone)
    with pytest.raises(ExistsError, match=f"`{name}` would be left beside the new model"):
        write(model, clone, overwrite=True)
    assert tree(clone) == before


def test_the_old_models_generation_config_is_named(model, other, tmp_path):
    clone = shutil.copytree(other, tmp_path / "clone")
    (clone / "generation_config.json").write_text('{"eos_token_id": 7}')
    with pytest.raises(ExistsError, match=r"`generation_config\.json` would be left"):
        checkpoint.convert(model, clone, overwrite=True)


def test_an_edited_file_of_the_earlier_result_is_not_deleted(model, other, write, tmp_path):
    write(other, output := tmp_path / "out", max_shard_size="4KB")
    edit_in_place(shard := next(output.glob("model-00002-*")))
    before = tree(output)
    with pytest.raises(ExistsError, match=shard.name):
        write(model, output, overwrite=True)
    assert tree(output) == before


def test_a_cast_in_place_keeps_the_models_own_settings(model):
    (settings := model / "generation_config.json").write_text("{}")
    checkpoint.convert(model, model, dtype="bf16", overwrite=True)
    assert settings.read_text() == "{}"


def test_a_file_of_the_users_stays_theirs_if_the_source_has_the_same(model, other, tmp_path):
    (output := tmp_path / "out").mkdir()
    for folder in (model, output):
        (folder / "train.py").write_text("mine")
    checkpoint.convert(model, output)
    checkpoint.convert(other, output, overwrite=True)
    assert (output / "train.py").read_text() == "mine"


def test_an_old_record_vouches_only_for_files_that_are_not_newer(model):
    entry = import_checkpoint(model).path
    record = json.loads((entry / RECORD).read_text())
    del record["hashes"]
    (entry / RECORD).write_text(json.dumps(record))
    os.utime(entry / "weights/common.pt", (time.time() + 60,) * 2)
    assert import_checkpoint(model).cached
    assert "common.pt" in cli("cache", "prune").stdout and import_checkpoint(model).cached


def test_a_record_cannot_name_a_file_outside_its_folder(model, tmp_path):
    (tmp_path / "precious").write_text("mine")
    output = import_checkpoint(model, tmp_path / "out").path
    record = json.loads((output / RECORD).read_text())
    record["files"]["../precious"] = 4
    (output / RECORD).write_text(json.dumps(record))
    import_checkpoint(model, output, overwrite=True)
    assert (tmp_path / "precious").exists()


def test_modes_and_links_are_kept(model, other, write, tmp_path):
    write(other, real := tmp_path / "real")
    (output := tmp_path / "out").symlink_to(real)
    large_disk = (real / "model.safetensors").rename(tmp_path / "weights.safetensors")
    (real / "model.safetensors").symlink_to(large_disk)
    modes = {real: 0o700, real / "config.json": 0o640, large_disk: 0o600}
    for path, value in modes.items():
        path.chmod(value)
    write(model, output, overwrite=True)
    assert output.is_symlink() and (real / "model.safetensors").is_symlink()
    assert same(large_disk, model / "model.safetensors")
    assert {path: mode(path) for path in modes} == modes
    assert write(model, output).cached


def test_private_weights_stay_private_under_new_names(model):
    (model / "model.safetensors").chmod(0o600)
    checkpoint.convert(model, model, max_shard_size="4KB", overwrite=True)
    assert {mode(it) for it in model.glob("model*")} == {0o600}


def test_no_link_leads_a_job_into_its_source_or_the_hubs_cache(model, tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "model.safetensors").symlink_to(model / "model.safetensors")
    before = tree(model)
    with pytest.raises(UsageError, match="a part of the source"):
        checkpoint.convert(model, output, dtype="bf16", overwrite=True)
    with pytest.raises(UsageError, match="a part of the source"):
        checkpoint.convert(model, output / "model.safetensors", dtype="bf16", overwrite=True)
    assert tree(model) == before

    blobs = shutil.copytree(model, tmp_path / "models--org--name/blobs")
    (snapshot := blobs.parent / "snapshots/main").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    with pytest.raises(UsageError, match="the Hub's cache"):
        checkpoint.convert(snapshot, snapshot, dtype="bf16", overwrite=True)
    (file := snapshot / "model.safetensors").unlink()
    file.symlink_to("../../blobs/model.safetensors")
    with pytest.raises(UsageError, match="the Hub's cache"):
        checkpoint.convert(file, file, dtype="bf16", overwrite=True)
    with (
        pytest.raises(UsageError, match="the Hub's cache"),
        _cache.result("job", {}, output=file, overwrite=True) as result,
    ):
        result.aside.write_text("new")
    assert tree(blobs) == before


def test_links_that_a_builder_made_are_replaced_and_pruned_as_links(model, other):
    def link_to(source, **options):
        with _cache.result("links", {}, **options) as result:
            (result.aside / "folder").symlink_to(source)
            (result.aside / "file").symlink_to(source / "config.json")
            (result.aside / "empty").mkdir()
        return result.path

    before = tree(model), tree(other)
    link_to(model)
    entry = link_to(other, overwrite=True)
    assert tree(entry)["folder"] == other
    cli_report("cache", "prune")
    assert not entry.exists() and (tree(model), tree(other)) == before


def test_a_folder_becomes_a_file_only_if_nothing_is_lost(tmp_path):
    with _cache.result("job", {}, output=(output := tmp_path / "out")) as result:
        result.aside.mkdir()
        (result.aside / "data").write_text("old")
    (output / "notes").write_text("mine")
    with (
        pytest.raises(ExistsError, match="`notes` would be lost"),
        _cache.result("job", {}, output=output, overwrite=True) as result,
    ):
        result.aside.write_text("new")
    assert tree(output).keys() == {"data", "notes", RECORD}


def test_prune_spares_an_edited_index_and_an_edited_copy(cache, model, tmp_path):
    prefix = corpora.write_corpus(tmp_path / "corpus", [[range(10)]] * 20)
    trainio.build_datasets("gpt", prefix, seq_length=8, split="1", order="megatron")
    [index] = (cache / "indexes").iterdir()
    index.write_bytes(edited := b"\xff" + index.read_bytes()[1:])
    assert "has changed" in cli("cache", "prune").stdout and index.read_bytes() == edited

    with checkpoint.staged(model, folder=tmp_path / "local") as first:
        Path(first, "config.json").write_text("edited")
        Path(first, "saved.pt").write_text("mine")
    with checkpoint.staged(model, folder=tmp_path / "local") as second:
        assert tree(second) == tree(model)
    assert tree(first) == {"config.json": b"edited", "saved.pt": b"mine"}
    assert not Path(second).exists()


def test_open_files_do_not_grow_with_the_shards(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))

    model = write_llama(tmp_path / "model", num_layers=8)
    for job in [
        "convert model shards --max-shard-size 1",
        "convert shards shards --max-shard-size 1 --dtype bf16 --overwrite",
        "import shards -o imported",
        "export imported -o exported --max-shard-size 1",
        "export imported -o exported --max-shard-size 1 --dtype fp32 --overwrite",
    ]:
        cli_report(*job.split(), cwd=tmp_path, preexec_fn=limit)
    assert len(list(tmp_path.glob("exported/model-*"))) == len(checkpoint.open(model)) > 48


def wait_for_work(folder, process, pattern="**/*.trainio-work-*/new/*/*"):
    while not list(folder.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


SLOW = "fsync:delay_enter=1500000:when=1"


def test_two_jobs_for_one_new_folder_take_turns(model, other, tmp_path):
    first = start_traced([SLOW], "convert", model, output := tmp_path / "out")
    wait_for_work(tmp_path, first)
    second = cli("convert", other, output)
    assert (first.wait(), second.returncode) == (0, 1) and "--overwrite" in second.stderr
    assert same(output, model) and not list(tmp_path.glob(".out*"))


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("is_same_job", [False, True])
@pytest.mark.parametrize("state", ["new", "empty", "replaced"])
@pytest.mark.parametrize("command", ["convert", "import"])
def test_jobs_that_no_lock_keeps_apart(model, other, tmp_path, command, state, is_same_job):
    output = tmp_path / "out"
    target = [output] if command == "convert" else ["-o", output]
    if state == "empty":
        output.mkdir()
    elif state == "replaced":
        cli_report(command, write_llama(tmp_path / "third", seed=2), *target)
        target.append("--overwrite")
    slow = start_traced([LOCAL_FLOCK, "fsync:delay_enter=4000000:when=1"], command, model, *target)
    wait_for_work(tmp_path, slow)
    quick = start_traced([LOCAL_FLOCK], command, model if is_same_job else other, *target)
    assert quick.wait() == 0 and slow.poll() is None, quick.communicate()
    wins = is_same_job or state == "replaced"
    assert slow.wait() == (0 if wins else 1), slow.communicate()
    found = output if command == "convert" else export_checkpoint(output).path
    assert same(found, model if wins else other) and not work_folders(tmp_path)


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "failing"])
@pytest.mark.parametrize("command", ["convert", "import"])
def test_a_fault_at_any_rename_leaves_the_old_folder_or_the_new(
    model, tmp_path, command, is_killed
):
    output = tmp_path / "place" / "out"
    if command == "convert":
        checkpoint.convert(model, output, max_shard_size="12KB")
        options = {"max_shard_size": "6KB", "dtype": "bf16"}
        job = ["convert", output, output, "--max-shard-size=6KB", "--dtype=bf16", "--overwrite"]
        rerun = partial(checkpoint.convert, output, output, overwrite=True, **options)
    else:
        import_checkpoint(model, output, to="megatron")
        job = ["import", model, "-o", output, "--to=nemo", "--overwrite"]
        rerun = partial(import_checkpoint, model, output, to="nemo", overwrite=True)
    (output / "README.md").write_text("mine")
    start, outcomes = shutil.copytree(output, tmp_path / "start"), set()
    rerun()
    old, new = tree(start), tree(output)
    shutil.rmtree(output)
    start.rename(output)

    def is_scratch(name):
        return ".trainio-work" in name or name.endswith(".partial")

    calls = ["rename", "renameat", "renameat2"]
    faults = each_kill if is_killed else partial(each_failure, calls=calls)
    for point in faults([*COMMAND, *job], output.parent):
        assert checkpoint.verify(output).ok, point
        found = {name: it for name, it in tree(output).items() if not is_scratch(name)}
        assert found in (old, new), point
        outcomes.add(found == new)
        rerun()
        assert checkpoint.verify(output).ok and not work_folders(tmp_path), point
    assert outcomes >= ({False, True} if is_killed else {False})


@pytest.mark.full("checkpoint")
def test_a_killed_prune_leaves_nothing_that_is_served_or_that_stays(model, cache):
    whole = tree(entry := import_checkpoint(model).path)
    for point in each_kill([*COMMAND, "cache", "prune"], cache):
        assert (import_checkpoint(model).path, tree(entry)) == (entry, whole), point
        assert cli_report("cache", "prune")["num_bytes_left"] == 0 and not entry.exists(), point


def test_an_import_that_is_killed_in_an_empty_folder_is_simply_run_again(model, tmp_path):
    (output := tmp_path / "out").mkdir()
    # The job's first rename to this name is the one that publishes the file.
    kill = [f"--trace-path={output / TRACKER}", *COMMAND, "import", model, "-o", output]
    killed = subprocess.run(traced([*kill, "--to=megatron"], "renameat2:signal=KILL"))
    assert killed.returncode == -signal.SIGKILL and (output / "release").is_dir()
    assert not import_checkpoint(model, output, to="megatron").cached
    assert checkpoint.verify(output).ok


def test_a_hit_deletes_what_a_killed_job_left(model, tmp_path):
    job = ["import", model, "-o", tmp_path / "out"]
    cli_report(*job)
    start_traced(["fsync:signal=KILL"], *job, "--overwrite").communicate()
    assert work_folders(tmp_path)
    assert cli_report(*job)["cached"] and not work_folders(tmp_path)


def test_a_connector_that_saves_into_a_folder_follows_the_same_rules(model, other, tmp_path):
    connector, output = ModelConnector(model), tmp_path / "out"
    loaded = connector.load()
    shutil.copytree(other, output).joinpath("config.json").chmod(0o600)
    connector.save(output, loaded)
    assert same(output, model) and mode(output / "config.json") == 0o600

    connector.save(output, loaded, to="megatron")
    shutil.copytree(output / "release", output / "iter_0000007")
    (output / TRACKER).write_text("7")
    with pytest.raises(ExistsError, match="iter_0000007"):
        connector.save(output, loaded, to="megatron")
    assert (output / TRACKER).read_text() == "7"


def test_an_interrupt_leaves_no_work_folder(tmp_path):
    model = write_llama(tmp_path / "model", num_layers=200)
    command = [*COMMAND, "convert", model, tmp_path / "out", "--max-shard-size", "1"]
    with subprocess.Popen(command) as process:
        wait_for_work(tmp_path, process)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and not work_folders(tmp_path)


def test_the_work_of_another_machine_stays_until_it_has_been_silent_for_a_day(model, tmp_path):
    (work := tmp_path / ".out.trainio-work-00000000000000ab-1-2-00000003").mkdir()
    import_checkpoint(model, tmp_path / "out")
    assert work.exists()
    os.utime(work, (time.time() - 2 * 86400,) * 2)
    import_checkpoint(model, tmp_path / "out", overwrite=True)
    assert not work.exists()


@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="it takes root to play two users"
)
def test_what_a_colleague_left_does_not_block(model, tmp_path):
    def as_user(*args):
        rights = "--bounding-set=-dac_override,-dac_read_search,-fowner"
        command = ["setpriv", rights, "--inh-caps=-all", *COMMAND, *args]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    entry = import_checkpoint(model).path
    shutil.rmtree(entry)
    for place in (entry, tmp_path / "imported", tmp_path / "converted"):
        for role in ("lock", "users", "work", "work-00000000000000ab-1-2-00000003"):
            file = place.with_name(f".{place.name}.trainio-{role}")
            if role.startswith("work"):
                (file / "new").mkdir(parents=True)
            else:
                file.touch()
            file.chmod(0o700)
            os.chown(file, 1234, 1234)
    for area in ("objects-v1", "uploads-v1"):
        (private := entry.parents[1] / area).mkdir(0o700)
        os.chown(private, 1234, 1234)
    as_user("import", model)
    as_user("import", model, "-o", tmp_path / "imported")
    as_user("convert", model, tmp_path / "converted")
    as_user("cache", "prune")

    # A folder of one's own, inside one that belongs to someone else.
    (output := tmp_path / "theirs/mine").mkdir(parents=True)
    os.chown(output.parent, 1234, 1234)
    as_user("convert", model, output)
    assert same(output, model)
