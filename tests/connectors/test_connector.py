"""A user's own `Connector`, with a test for each way in which NeMo's goes wrong."""

import dataclasses
import os
import pickle
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import cli_report
from support.hub import Hub
from trainio import connectors
from trainio.connectors import Connector, _registry, export_checkpoint, import_checkpoint
from trainio.errors import ExistsError, NotFoundError, StorageError, UsageError

SCRIPT = Path(__file__).with_name("converters.py")
Upper = runpy.run_path(SCRIPT, run_name="converters")["Upper"]


class OneFile(Connector):
    def apply(self, output_path, **options):
        output_path.write_text(f"{self.read_text()} {options}")
        return output_path


def make_source(folder, text="one"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "text").write_text(text)
    return folder


@pytest.fixture
def source(tmp_path):
    return make_source(tmp_path / "source")


@pytest.fixture
def start(source):
    """Starts the connector in a process of its own, where it waits half-way until `release`."""
    processes = []

    def start(*args):
        (source.parent / "hold").touch()
        command = [sys.executable, SCRIPT, source, *args]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def num_runs(source):
    log = source.parent / "runs"
    return len(log.read_text().split()) if log.exists() else 0


def wait_for_run(source, number, process):
    while num_runs(source) < number:
        assert process.poll() is None
        time.sleep(0.01)


def release(source):
    (source.parent / "hold").unlink()


def text(path):
    return Path(path, "text").read_text()


@pytest.mark.parametrize("to_output", [False, True])
def test_eight_processes_convert_once(to_output, source, start, tmp_path):
    processes = [start(*[tmp_path / "out"] * to_output) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["started\n"] * 8
    wait_for_run(source, 1, processes[0])
    time.sleep(0.3)
    release(source)
    assert [process.stdout.readline() for process in processes] == ["ONE\n"] * 8
    assert num_runs(source) == 1


def test_a_caller_that_times_out_leaves_the_lock_to_its_holder(source, start, cache, caplog):
    """https://github.com/tox-dev/filelock/issues/574"""
    wait_for_run(source, 1, holder := start())
    (lock,) = cache.glob("*/.*-lock")
    inode, impatient = lock.stat().st_ino, Upper(source)
    impatient.LOCK_TIMEOUT = 0.1
    caplog.set_level("INFO", "trainio")
    for _ in range(2):
        with pytest.raises(StorageError, match=r"timed out after 0\.1 s waiting for another job"):
            impatient()
    assert "waiting for another job" in caplog.text
    release(source)
    assert holder.wait() == 0
    assert (text(impatient()), num_runs(source)) == ("ONE", 1)
    cli_report("cache", "prune")
    assert lock.stat().st_ino == inode


def test_ctrl_c_ends_a_wait(source, start):
    wait_for_run(source, 1, start())
    waiter = start()
    waiter.stdout.readline()
    time.sleep(0.2)
    waiter.send_signal(2)
    assert waiter.wait() == -2


def test_a_killed_converter_leaves_nothing_that_counts_as_cached(source, start):
    wait_for_run(source, 1, victim := start())
    victim.kill()
    victim.wait()
    release(source)
    connector = Upper(source)
    assert not connector.is_in_cache()
    assert not connector.local_path().exists()
    assert text(connector()) == "ONE"
    assert connector.is_in_cache()
    assert [item["kind"] for item in cli_report("cache", "list")["items"]] == ["result"]


def test_a_failed_converter_leaves_nothing(source, tmp_path):
    (source / "text").unlink()
    with pytest.raises(FileNotFoundError):
        Upper(source)(tmp_path / "out")
    assert [it.name for it in tmp_path.glob("*out*")] == [".out.trainio-lock"]


def test_overwrite_keeps_the_old_result_until_the_new_one_is_whole(source, start, tmp_path):
    output = Upper(source)(tmp_path / "out")
    make_source(source, "two")
    wait_for_run(source, 2, victim := start(output, "overwrite"))
    assert text(output) == "ONE"
    victim.kill()
    victim.wait()
    release(source)
    assert text(output) == "ONE"
    # The lock file of the killed process is still there, and must not cancel this.
    assert text(Upper(source)(output, overwrite=True)) == "TWO"


def test_overwrite_replaces_a_file_with_a_folder_and_back(source, tmp_path):
    output, one_file = tmp_path / "out.pt", OneFile(source / "text")
    assert one_file(output).read_text() == "one {}"
    assert one_file.convert(output).cached
    assert one_file(output, overwrite=True, seed=1).read_text() == "one {'seed': 1}"
    assert text(Upper(source)(output, overwrite=True)) == "ONE"
    assert one_file(output, overwrite=True).read_text() == "one {}"


def test_an_existing_output_is_verified_or_refused(source, tmp_path):
    """https://github.com/NVIDIA-NeMo/Speech/pull/12693"""
    other = make_source(tmp_path / "other", "mine")
    with pytest.raises(ExistsError, match="no record of a finished job"):
        Upper(source)(other)
    output = Upper(source)(tmp_path / "out")
    assert Upper(source).convert(output).cached
    with pytest.raises(ExistsError, match="`source` changed"):
        Upper(other)(output)
    assert (text(other), text(output)) == ("mine", "ONE")


def test_sources_of_one_name_do_not_collide(tmp_path):
    folders = [make_source(tmp_path / name / "final", name) for name in "ab"]
    assert [text(Upper(folder)()) for folder in folders] == ["A", "B"]
    for step in "12":
        (folders[0] / f"{step}.pt").write_text(step)
    assert [OneFile(folders[0] / f"{step}.pt")().read_text() for step in "12"] == ["1 {}", "2 {}"]


def test_the_key_has_the_source_the_options_and_the_converter(source, monkeypatch):
    first = Upper(source)()
    assert Upper(source)(suffix="") == first
    assert Upper(source).convert(suffix=".").cache_miss == '`options.suffix` changed from "" to "."'
    monkeypatch.setattr(Upper, "VERSION", 2)
    assert Upper(source).convert().cache_miss == "`converter.version` changed from 1 to 2"
    assert Upper(make_source(source, "two")).convert().cache_miss.startswith("`source` changed")
    assert text(first) == "ONE"


def test_constructor_arguments_and_the_content_of_path_options_are_in_the_key(source, tmp_path):
    @dataclasses.dataclass
    class Settings:
        sizes: tuple

    class Configured(OneFile):
        def __init__(self, path, settings):
            super().__init__(path)

    def place(sizes, **options):
        return Configured(source / "text", Settings(sizes)).local_path(**options)

    assert place((1,)) == place((1,)) != place((2,))
    vocabulary = make_source(tmp_path / "vocabulary")
    before = place((1,), vocabulary=vocabulary)
    assert place((1,), vocabulary=make_source(vocabulary, "two")) != before
    with pytest.raises(UsageError, match="`hook` is a function"):
        place((1,), hook=lambda: None)


def test_a_first_argument_that_is_not_the_source_is_in_the_key(source):
    class Typed(OneFile):
        def __init__(self, dtype, path):
            super().__init__(path)

    assert len({Typed(it, source / "text").local_path() for it in ("bf16", "fp16", "bf16")}) == 2


def test_secrets_count_in_the_key_and_are_not_stored(source, cache):
    class Signed(OneFile):
        def apply(self, output_path, **options):
            output_path.write_text("done")

    def convert(word):
        options = {"hf_token": word, "more": {"api_key": word, "url": f"https://u:{word}@host"}}
        return Signed(source / "text").convert(**options)

    assert [convert(word).cached for word in ("hush1", "hush1")] == [False, True]
    assert "hush" not in convert("hush2").cache_miss
    assert not any(b"hush" in file.read_bytes() for file in cache.rglob("*") if file.is_file())


def test_a_hub_model_is_known_by_its_commit(monkeypatch, tmp_path):
    class Copy(Connector):
        def apply(self, output_path):
            hub.add("org/model", {"text": b"pushed meanwhile"})
            output_path.write_text(text(self.fetch("t*")))

    with Hub(monkeypatch, tmp_path) as hub:
        commit = hub.add("org/model", {"text": b"one", "other": b""})
        assert str(Copy("hf://org/model")) == "org/model"
        assert Copy("hf://org/model")().read_text() == "one"
        assert Copy("hf://org/model").convert().cache_miss.startswith("`source.commit` changed")
        assert Copy(f"hf://org/model@{commit}")().read_text() == "one"
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert Copy("hf://org/model").is_in_cache()
    assert "other" not in hub.downloaded()


def test_a_result_from_part_of_a_commit_is_not_kept_for_the_whole(monkeypatch, tmp_path, caplog):
    class Listing(Connector):
        def apply(self, output_path):
            output_path.write_text(" ".join(sorted(it.name for it in self.fetch().iterdir())))

    with Hub(monkeypatch, tmp_path) as hub:
        hub.add("org/model", {"a": b"one", "b": b"two"})
        listing, own = Listing("hf://org/model"), tmp_path / "own"
        listing.fetch("a")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(NotFoundError, match=r"`b` of .* is not in the Hub cache"):
            listing()
        # Other clients store no list of a commit's files.
        next(hub.home.glob("hub/*/trees/*.json")).unlink()
        assert listing().read_text() == listing(own).read_text() == "a"
        assert listing.convert().cached
        monkeypatch.delenv("HF_HUB_OFFLINE")
        assert "made offline" in caplog.text and not listing.is_in_cache()
        whole = listing()
        assert whole.read_text() == "a b"
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert listing() == whole


def test_no_source_leads_out_of_the_cache_or_is_changed(source, cache, monkeypatch):
    monkeypatch.chdir(source)
    for name in (source, "../source", f"hf://{source}", f"mine://{source}", "mine://../../nowhere"):
        assert Upper(name).local_path().is_relative_to(cache)
    assert Upper(source)(overwrite=True).is_relative_to(cache)
    for output in (source, source / "text", source.parent):
        with pytest.raises(UsageError, match="source"):
            Upper(source)(output, overwrite=True)
    assert [(it.name, it.read_text()) for it in source.iterdir()] == [("text", "one")]


def test_outputs_as_text_inside_the_source_and_from_local_path(source, tmp_path):
    connector = Upper(source)
    assert connector(str(tmp_path / "out")) == tmp_path / "out"
    assert text(connector(connector.local_path(tmp_path / "own"))) == "ONE"
    assert (connector.is_in_cache(tmp_path / "own"), connector.is_in_cache()) == (True, False)
    assert [connector.convert(source / "out").cached for _ in range(2)] == [False, True]


def test_a_returned_path_is_returned_on_a_hit_too(source, tmp_path):
    class Inner(Upper):
        def apply(self, output_path, returned="text"):
            super().apply(output_path)
            return output_path / returned

    assert Inner(source)() == Inner(source)() == Inner(source).local_path() / "text"
    assert (
        Inner(source)(tmp_path / "out") == Inner(source)(tmp_path / "out") == tmp_path / "out/text"
    )
    with pytest.raises(UsageError, match="which is not in its `output_path`"):
        Inner(source)(returned="..")


def test_it_is_path_like_and_can_be_pickled(source, monkeypatch):
    connector = Connector[str, str](source)
    assert (Path(connector), connector.name, connector / "a") == (source, "source", source / "a")
    assert os.fspath(pickle.loads(pickle.dumps(Connector(source)))) == str(source)
    assert Connector("hf://org/name").uri == "hf://org/name"
    with pytest.raises(UsageError, match="needs a path"):
        Upper()
    monkeypatch.setattr(Upper, "default_path", source)
    assert text(Upper()()) == "ONE"


def test_mistakes_are_named(source, tmp_path):
    class Idle(Connector):
        def apply(self, output_path):
            pass

    with pytest.raises(UsageError, match="wrote nothing"):
        Idle(source)()
    with pytest.raises(NotImplementedError, match="has no `apply`"):
        Connector(source)()
    with pytest.raises(NotFoundError, match="no file or folder"):
        Upper(tmp_path / "absent")()


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(_registry, "_IMPORTERS", {})
    monkeypatch.setattr(_registry, "_EXPORTERS", {})


def test_connectors_are_found_by_scheme_and_family(source, registry, tmp_path):
    @connectors.register_importer("hf", "novel")
    @connectors.register_importer("mine", "novel")
    class Novel(Upper):
        def init(self):
            return "novel"

    with pytest.raises(UsageError, match=r"(?s)no connector is registered for `other`.*hf, mine"):
        import_checkpoint(f"other://{source}")
    with pytest.raises(UsageError, match="pass `family`, as one of novel"):
        import_checkpoint(f"mine://{source}")
    assert text(import_checkpoint(f"mine://{source}", family="novel")) == "novel"
    connectors.register_importer("mine")(Upper)
    assert text(import_checkpoint(f"mine://{source}", suffix="!")) == "ONE!"

    (source / "config.json").write_text('{"model_type": "novel"}')
    assert text(import_checkpoint(source).path) == "novel"
    (source / "config.json").write_text('{"model_type": "other"}')
    (source / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    with pytest.raises(ValueError, match="llama"):
        import_checkpoint(source)

    connectors.register_exporter("loud")(Upper)
    results = [export_checkpoint(source, tmp_path / "out", target="loud") for _ in range(2)]
    assert [(text(it), it.cached) for it in results] == [("ONE", False), ("ONE", True)]
    for wrong in ("s3", "a://", Upper):
        with pytest.raises(UsageError, match="cannot be a connector's scheme"):
            connectors.register_importer(wrong)
