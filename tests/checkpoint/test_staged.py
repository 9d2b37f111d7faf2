"""One copy on a machine, which goes with its last user."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import trainio
from trainio import checkpoint

USER = """import os, sys
from trainio import checkpoint
with checkpoint.staged(sys.argv[1], folder=sys.argv[2]) as path:
    print(os.stat(path).st_ino, os.path.getsize(path), flush=True)
    sys.stdin.read()
    os.stat(path)"""


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "my run; $(touch x) [1].ckpt").write_bytes(b"w" * 10**7)
    return path


def copies(folder):
    return [file for file in folder.rglob("*") if file.is_file() and "whole" in file.parts]


def start(source, folder):
    command = [sys.executable, "-c", USER, source, folder]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_processes_share_one_copy_and_leave_in_any_order(source, tmp_path):
    users = [start(source, tmp_path / "local") for _ in range(4)]
    (seen,) = {user.stdout.readline() for user in users}
    assert seen.split()[1] == str(10**7)
    for user in users:
        assert [file.name for file in copies(tmp_path / "local")] == [source.name]
        user.communicate()
        assert user.returncode == 0
    assert copies(tmp_path / "local") == []


def test_a_killed_user_is_cleaned_up_after(source, tmp_path):
    with start(source, tmp_path / "local") as user:
        user.stdout.readline()
        assert copies(tmp_path / "local")
        user.kill()
    deadline = time.monotonic() + 60
    while any(entry.is_dir() for entry in tmp_path.glob("local/*/*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_exception_cleans_up_and_a_changed_source_is_copied_anew(source, tmp_path):
    local = tmp_path / "local"
    with pytest.raises(KeyError), checkpoint.staged(source, folder=local) as old:
        source.write_bytes(b"new")
        with (
            checkpoint.staged(source, folder=local) as new,
            checkpoint.staged(new, folder=local) as same,
        ):
            assert (Path(old).stat().st_size, Path(new).read_bytes(), same) == (10**7, b"new", new)
        raise KeyError
    assert copies(local) == []


def test_a_folder_with_links_goes_to_shared_memory(source, tmp_path):
    (tmp_path / "model/inner").mkdir(parents=True)
    (tmp_path / "model/inner/.metadata").symlink_to(source)
    with checkpoint.staged(tmp_path / "model") as path:
        copy = Path(path, "inner/.metadata")
        assert path.startswith("/dev/shm/") and not copy.is_symlink()
        assert copy.read_bytes() == source.read_bytes()
    assert not Path(path).exists()


def test_a_source_that_is_missing_or_too_large(tmp_path):
    with pytest.raises(trainio.NotFoundError), checkpoint.staged(tmp_path / "none"):
        pass
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2**43)
    with (
        pytest.raises(trainio.StorageError, match="takes 8,796,093,022,208 bytes"),
        checkpoint.staged(tmp_path / "sparse", folder=tmp_path / "local"),
    ):
        pass
    assert copies(tmp_path / "local") == []
