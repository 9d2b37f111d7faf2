"""Checkpoints and runs in an object store."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trainio
from support import oracle
from support.checkpoints import Net, frozen, torch
from support.ranks import run_script
from trainio import checkpoint
from trainio.compat import megatts


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{n}.weight": torch.rand(600, 1024, generator=generator) for n in range(4)}


def save(run, *steps, seed=None):
    with run:
        for step in steps:
            run.save(step, {"model": Net(step if seed is None else seed)})


def restored_seed(run, step=None):
    model = Net(99)
    step = run.restore({"model": model}, step)
    held = frozen(model.state_dict())
    return step, next(n for n in range(100) if frozen(Net(n).state_dict()) == held)


def folders(bucket):
    return sorted({key.rpartition("/")[0] for key in bucket.keys()})  # noqa: SIM118


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.safetensors", {}),
        ("a.pt", {}),
        ("dcp", {"to": "dcp"}),
        ("shards", {"to": "safetensors", "max_shard_size": "5MB"}),
    ],
)
def test_convert_gives_the_bytes_that_it_gives_on_disk(bucket, root, tmp_path, name, options):
    torch.save(weights(), tmp_path / "source.pt")
    bucket.put("source.pt", (tmp_path / "source.pt").read_bytes())
    checkpoint.convert(tmp_path / "source.pt", tmp_path / "out" / name, **options)
    source, output = root / "source.pt", root / "out" / name
    assert [checkpoint.convert(source, output, **options).cached for _ in range(2)] == [False, True]
    local = filter(Path.is_file, (tmp_path / "out").rglob("*"))
    local = {str(file.relative_to(tmp_path)): file.read_bytes() for file in local}
    assert bucket.keys("out") == sorted(local)
    # Only in a store does the record hold ETags.
    assert all(bucket.get(key) == local[key] for key in local if "trainio-result" not in key)
    assert frozen(checkpoint.open(output).load()) == frozen(weights())

    with pytest.raises(FileExistsError):
        checkpoint.convert(source, output, dtype="bf16", **options)
    checkpoint.convert(output, output, dtype="bf16", overwrite=True, **options)
    halved = {key: tensor.bfloat16() for key, tensor in weights().items()}
    assert frozen(checkpoint.open(output).load()) == frozen(halved)
    assert bucket.uploads() == []


def test_one_tensor_is_read_without_the_rest(bucket, proxy, tmp_path):
    torch.save(weights(), tmp_path / "a.pt")
    bucket.put("a.pt", (tmp_path / "a.pt").read_bytes())
    loaded = checkpoint.open(proxy.root() / "a.pt", select="layer1").load()
    assert frozen(loaded) == frozen({"weight": weights()["layer1.weight"]})
    assert sum(it.num_answered_bytes for it in proxy.requests) < (tmp_path / "a.pt").stat().st_size


def test_a_run_is_saved_pruned_and_restored(bucket, root, tmp_path):
    run = checkpoint.Run(root / "run", keep_last=2)
    assert (run.steps, run.restore({})) == ([], None)
    save(run, 1, 2, 3)
    assert folders(bucket) == ["run/step-000000002", "run/step-000000003"]
    assert len(bucket.keys()) == 6
    assert restored_seed(checkpoint.Run(root / "run")) == (3, 3)
    assert checkpoint.open(root / "run").step == 3
    assert bucket.server.secret not in repr(run) + repr(run.path(3))

    state = {"model": Net(9).state_dict()}
    with checkpoint.staged(run.path(2), folder=tmp_path) as local:
        oracle("torch.distributed.checkpoint").load(state, checkpoint_id=local, no_dist=True)
    assert frozen(state["model"]) == frozen(Net(2).state_dict())
    assert not Path(local).exists()

    [data] = bucket.keys("run/step-000000003/__")
    bucket.put(data, bucket.get(data)[::-1])
    assert (restored_seed(run), [*run.passed_over]) == ((2, 2), [3])


def test_a_rollback_keeps_the_earlier_attempt_and_a_repeat_replaces(bucket, root):
    save(checkpoint.Run(root), 1, 2, 3)
    run = checkpoint.Run(root)
    assert restored_seed(run, 1) == (1, 1)
    save(run, 2, seed=7)
    save(run, 2, seed=8)
    aside = ["superseded/step-000000002", "superseded/step-000000003"]
    assert folders(bucket) == ["step-000000001", "step-000000002", *aside]
    assert len(bucket.keys()) == 12
    assert restored_seed(run) == (2, 8)
    assert restored_seed(checkpoint.Run(root / "superseded"), 2) == (2, 2)


def test_a_store_that_is_down_is_not_an_empty_run(root, proxy):
    save(checkpoint.Run(root), 1, 2)
    run = checkpoint.Run(proxy.root(retries=0))
    for broken in ("", "step-000000002/trainio.json", "step-000000002/.metadata"):
        proxy.fault = lambda request, broken=broken: "503" if broken in request.path else None
        for question in (lambda: run.restore({"model": Net()}), lambda: run.steps):
            with pytest.raises(trainio.StorageError, match="503"):
                question()


def test_a_failed_save_leaves_the_run_as_it_was(bucket, root, proxy):
    save(checkpoint.Run(root), 1)
    before = bucket.keys()
    for name in ("distcp", "2/.metadata", "2/trainio.json"):
        proxy.fault = lambda it, name=name: (
            "503" if it.method == "PUT" and it.path.endswith(name) else None
        )
        with pytest.raises(trainio.StorageError, match="503"):
            save(checkpoint.Run(proxy.root(retries=0), keep_last=1), 2)
        assert bucket.keys() == before


def test_a_step_survives_a_second_save_of_it_that_fails(root, proxy):
    save(checkpoint.Run(root), 1)

    def fail_once(request):
        is_manifest = request.path.endswith("1/trainio.json") and "superseded" not in request.path
        return "503" if request.method == "PUT" and is_manifest and not proxy.faults else None

    proxy.fault = fail_once
    with pytest.raises(trainio.StorageError, match="503"):
        save(checkpoint.Run(proxy.root(retries=0), keep_last=1), 1, seed=7)
    assert restored_seed(checkpoint.Run(root)) == (1, 1)


SAVER = """
import sys
from trainio._native import checkpoint as native
from trainio.checkpoint._values import Tensor
history = native.History()
history.continue_from(native.Step(sys.argv[1], 1, 0, 1))
save = native.Save(sys.argv[1], int(sys.argv[2]), history)
tensor = Tensor(native.Tensor("uint8", [9 << 20], bytes(9 << 20)))
state = {"weight": tensor, "trainio_rank_0": {"state": {}, "buffers": {}}}
native.write_part(save.folder, 0, state, set(), {})
save.commit(1, {}, {"keep_last": 1})
"""


@pytest.mark.parametrize(
    ("method", "mark", "steps"),
    [
        ("PUT", "partNumber=1", [1]),
        ("PUT", "part-0.json", [1]),
        ("PUT", "2/trainio.json", [1]),
        ("DELETE", "1/trainio.json", [1, 2]),
        ("DELETE", "1/__0_0", [2]),
    ],
)
@pytest.mark.full("backend")
def test_a_killed_save_leaves_a_whole_step(bucket, root, proxy, method, mark, steps):
    def kill(request):
        if request.method == method and mark in request.path and ".lock" not in request.path:
            saver.kill()
            return "drop"

    save(checkpoint.Run(root), 1)
    proxy.fault = kill
    variables = proxy.env | {"TRAINIO_STORAGE_TIMEOUT": "1000"}
    saver = subprocess.Popen([sys.executable, "-c", SAVER, bucket.url, "2"], env=variables)
    assert saver.wait() == -signal.SIGKILL
    proxy.fault = lambda _: None
    run = checkpoint.Run(proxy.root(), keep_last=1)
    assert run.steps == steps
    assert checkpoint.verify(run.path(steps[-1])).ok
    assert run.restore({}) == steps[-1]
    save(run, 3)
    assert (folders(bucket), bucket.uploads()) == (["step-000000003"], [])


@pytest.mark.parametrize(
    ("method", "mark", "is_new"),
    [
        ("PUT", "replaced.json", False),
        ("PUT", "/step-000000001/trainio.json", False),
        ("PUT", "/step-000000001/.metadata", True),
        ("DELETE", "1/__0_0", True),
        ("DELETE", "1/.index-", True),
    ],
)
@pytest.mark.full("backend")
def test_a_killed_replacement_leaves_the_old_step_or_the_new(
    bucket, root, proxy, method, mark, is_new
):
    def kill(request):
        is_other = ".lock" in request.path or "superseded" in request.path
        if request.method == method and mark in request.path and not is_other:
            saver.kill()
            return "drop"

    with checkpoint.Run(root, rng=False) as run:
        run.save(1, {"weight": torch.ones(3, dtype=torch.uint8)})
    proxy.fault = kill
    variables = proxy.env | {"TRAINIO_STORAGE_TIMEOUT": "1000"}
    saver = subprocess.Popen([sys.executable, "-c", SAVER, bucket.url, "1"], env=variables)
    assert saver.wait() == -signal.SIGKILL
    proxy.fault = lambda _: None
    run, state = checkpoint.Run(proxy.root(), rng=False), {"weight": None}
    assert (run.restore(state), len(state["weight"])) == (1, 9 << 20 if is_new else 3)
    save(run, 2)
    assert len(bucket.keys("step-000000001")) == 3 and checkpoint.verify(run.path(1)).ok
    assert len(checkpoint.open(run.path(1))["weight"].numpy()) == len(state["weight"])


def test_a_run_deletes_only_its_own_unchanged_objects(bucket, root):
    save(checkpoint.Run(root), 1)
    run = checkpoint.Run(root, keep_last=1)
    save(run, 2)
    [changed] = bucket.keys("step-000000002/__")
    bucket.put(changed, bucket.get(changed)[::-1])
    save(run, 3)
    notes = ["step-000000003/eval.json", "step-000000003/samples/a.txt"]
    for key in notes:
        bucket.put(key, b"mine")
    save(run, 3, seed=7)
    run.add_metrics(3, {"loss": 0.5})
    assert (restored_seed(run), run.metrics(3)) == ((3, 7), {"loss": 0.5})
    assert len(bucket.keys("step-000000003")) == 5
    save(run, 4)
    assert (run.steps, bucket.keys("step-000000003")) == ([1, 2, 4], notes)
    assert bucket.keys("superseded") == []


def test_other_checkpoints_in_a_bucket_are_no_fresh_start(bucket, root):
    bucket.put("new/logs/train.log", b"")
    assert checkpoint.Run(root / "new").restore({}) is None
    bucket.put("theirs/step-1000/.metadata", b"")
    save(checkpoint.Run(root / "ours"), 1)
    for name, cause in (("theirs", "step-1000"), ("ours/step-000000001", "one step")):
        with pytest.raises(trainio.DataError, match=cause):
            checkpoint.Run(root / name).restore({})


@pytest.mark.full("backend")
def test_ranks_save_together_and_another_number_restores(bucket, monkeypatch, tmp_path):
    (tmp_path / "ranks.py").write_text("""
import sys
from support.checkpoints import Net, frozen
from support.ranks import run_ranks
from trainio import checkpoint

def work(seed):
    model = Net(seed)
    with checkpoint.Run(sys.argv[1], rng=False) as run:
        run.save((run.restore({"model": model}) or 0) + 1, {"model": model})
    return frozen(model.state_dict())

assert run_ranks(2, work, 1) == run_ranks(3, work, 2)[1:]
""")
    for name, value in bucket.env.items():
        monkeypatch.setenv(name, value)
    run_script(tmp_path / "ranks.py", bucket.url)
    assert [len(bucket.keys(f"step-00000000{step}/__")) for step in (1, 2)] == [2, 3]
    assert restored_seed(checkpoint.Run(bucket.url, rng=False)) == (2, 1)


def test_staging_downloads_once_and_again_after_a_change(bucket, proxy, web, tmp_path):
    files = {"a.bin": os.urandom(300_000), "sub/b#1": b"b", "empty": b""}
    for name, content in files.items():
        bucket.put(f"model/{name}", content)
    model = proxy.root() / "model"
    with checkpoint.staged(model, folder=tmp_path) as first:
        assert {name: Path(first, name).read_bytes() for name in files} == files
        proxy.requests.clear()
        with checkpoint.staged(model, folder=tmp_path) as second:
            assert (second, Path(second).name) == (first, "model")
        assert not any("a.bin" in request.path for request in proxy.requests)
        bucket.put("model/sub/b#1", b"c")
        with checkpoint.staged(model, folder=tmp_path) as third:
            assert Path(third, "sub/b#1").read_bytes() == b"c"
    for file in (model / "a.bin", web.add("/a.bin?sig=1", files["a.bin"])):
        with checkpoint.staged(file, folder=tmp_path) as local:
            assert (Path(local).name, Path(local).read_bytes()) == ("a.bin", files["a.bin"])
    with pytest.raises(FileNotFoundError), checkpoint.staged(model / "absent", folder=tmp_path):
        pass
    assert [*tmp_path.rglob("a.bin")] == []


@pytest.mark.full("backend")
def test_lightnings_and_megatts_files(bucket, root):
    oracle("lightning")
    from trainio.lightning import CheckpointIO

    plugin = CheckpointIO(asynchronous=False)
    for step in (1, 2):
        saved = {"state_dict": {"model": Net(step).state_dict()}}
        plugin.save_checkpoint(saved, root / f"model_ckpt_steps_{step}.ckpt")
    plugin.remove_checkpoint(root / "model_ckpt_steps_1.ckpt")
    assert bucket.keys() == ["model_ckpt_steps_2.ckpt"]
    megatts.load_ckpt(model := Net(9), root)
    assert frozen(model.state_dict()) == frozen(Net(2).state_dict())
