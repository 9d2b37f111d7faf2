"""An open checkpoint gives the tensors of one save, or an error."""

import json
import os
import resource
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from support import cli, oracle
from support.s3 import FaultProxy, bucket, minio  # noqa: F401
from trainio import checkpoint, storage
from trainio.errors import StorageError

torch, safetensors = oracle("torch"), oracle("safetensors.torch")
REPLACED = "replaced after it was opened"


def save(folder: Path, kind: str, value: float, size: int = 9) -> Path:
    """Gives the path to open."""
    folder.mkdir()
    state = {name: torch.full((size,), value) for name in "abc"}
    source = folder.with_suffix(".pt")
    torch.save(state, source)
    options: Any = {"shards": {"max_shard_size": 1}, "dcp": {"to": "dcp"}, "bin": {"to": "torch"}}
    path = folder / kind if "." in kind else folder
    checkpoint.convert(source, path, **options.get(kind, {}))
    return path


def by_rename(new: Path, old: Path) -> None:
    new.replace(old)


def in_place(new: Path, old: Path) -> None:
    with old.open("r+b") as file:
        file.write(new.read_bytes())


def in_place_with_the_old_time(new: Path, old: Path) -> None:
    before = old.stat()
    in_place(new, old)
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


def deleted_first(new: Path, old: Path) -> None:
    old.unlink()
    shutil.copy(new, old)


@pytest.mark.parametrize("kind", ["a.safetensors", "a.pt", "shards", "dcp", "bin"])
@pytest.mark.parametrize(
    "replace", [by_rename, in_place, in_place_with_the_old_time, deleted_first]
)
def test_a_later_save_is_never_read(
    kind: str, replace: Callable[[Path, Path], None], tmp_path: Path
) -> None:
    save(tmp_path / "new", kind, 2.0)
    path = save(tmp_path / "old", kind, 1.0)
    tensors = checkpoint.open(path)
    assert tensors["a"].numpy()[0] == 1
    for file in (tmp_path / "new").iterdir():
        replace(file, tmp_path / "old" / file.name)
    if "." in kind and replace in (by_rename, deleted_first):
        assert tensors["c"].numpy()[0] == 1
    else:
        with pytest.raises(StorageError, match=REPLACED):
            tensors["c"].numpy()
    assert checkpoint.open(path)["c"].numpy()[0] == 2


@pytest.mark.parametrize("kind", ["a.safetensors", "shards"])
def test_a_backup_or_a_new_mode_is_no_new_save(kind: str, tmp_path: Path) -> None:
    tensors = checkpoint.open(save(tmp_path / "old", kind, 1.0))
    for file in (tmp_path / "old").iterdir():
        file.chmod(0o400)
        os.link(file, tmp_path / file.name)
    assert tensors["c"].numpy()[0] == 1


def test_a_folder_that_is_swapped_while_it_is_opened(tmp_path: Path) -> None:
    for name, value in (("x", 1.0), ("y", 2.0)):
        save(tmp_path / name, "shards", value)
    link, stop, seen = tmp_path / "latest", threading.Event(), set()
    link.symlink_to("x")

    def swap() -> None:
        while not stop.wait(0.0005):
            (tmp_path / "next").symlink_to("y" if link.readlink().name == "x" else "x")
            (tmp_path / "next").replace(link)

    (thread := threading.Thread(target=swap)).start()
    try:
        for _ in range(40):
            try:
                tensors = checkpoint.open(link)
            except StorageError as error:
                assert REPLACED in str(error)
                continue
            # Each tensor is tried until its own version is back, which would complete any mix.
            values: dict[str, float] = {}
            for name in [*"abc"] * 2000:
                try:
                    values[name] = values.get(name) or float(tensors[name].numpy()[0])
                except StorageError:
                    continue
            seen.add(len(set(values.values())))
    finally:
        stop.set()
        thread.join()
    assert seen == {1}


@pytest.mark.parametrize("size", [9, 1 << 20])
def test_objects_that_are_replaced_between_two_shards(
    bucket: Any,  # noqa: F811
    size: int,
    tmp_path: Path,
) -> None:
    old, new = (save(tmp_path / f"v{it}", "shards", float(it), size) for it in (1, 2))
    bucket.put_folder("model", old)
    pending = [new]

    def replace_once(request: Any) -> None:
        if "00002-of" in request.path and pending:
            bucket.put_folder("model", pending.pop())

    with FaultProxy(bucket.server, replace_once) as proxy:
        root = storage.Path(bucket.url, bucket.options | {"endpoint": proxy.endpoint})
        tensors = checkpoint.open(root / "model")
        assert not pending and {it.numpy()[-1] for it in tensors.values()} == {2}


def test_open_files_stay_few(tmp_path: Path) -> None:
    homes = {f"w{it}": f"model-{it}.safetensors" for it in range(200)}
    for name, file in homes.items():
        safetensors.save_file({name: torch.ones(1)}, tmp_path / file)
        shutil.copy(tmp_path / file, tmp_path / f"rng_state_{name}.pth")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))

    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    for command in (["verify", tmp_path], ["diff", tmp_path, tmp_path]):
        done = cli(*command, preexec_fn=limit)
        assert done.returncode == 0 and "400" in done.stdout, done.stderr
