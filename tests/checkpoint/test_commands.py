"""`inspect`, `convert`, `diff` and `verify`."""

import json
import resource
import signal
import subprocess
import time

import numpy as np
import pytest

import trainio
from support import COMMAND, cli, cli_report, oracle
from support.checkpoints import Net, frozen, torch
from trainio import checkpoint

safetensors = oracle("safetensors.torch")


@pytest.fixture
def saved(tmp_path):
    tree = {"state_dict": Net().state_dict(), "global_step": 12, "note": "\x1b[2J"}
    torch.save(tree, tmp_path / "last.ckpt")
    return tmp_path / "last.ckpt"


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_inspect_lists_the_tree_without_reading_a_tensor(saved):
    model = Net()
    content = saved.read_bytes().replace(model.weight.detach().numpy().tobytes(), bytes(32))
    saved.write_bytes(content)
    assert not checkpoint.verify(saved).ok
    report = cli_report("inspect", saved)
    assert (report["format"], report["step"], report["num_tensors"]) == ("torch", 12, 12)
    assert report["num_bytes"] == sum(it.nbytes for it in [*model.parameters(), *model.buffers()])
    assert report["tensors"][-1]["tied_to"] == "state_dict.embed.weight"
    text = cli("inspect", saved).stdout
    assert "\nstate_dict\n  weight " in text and "\n  conv_module\n    0\n      weight " in text
    assert "float32 [5, 8], 160 bytes" in text and "\x1b" not in text


def test_what_safetensors_cannot_hold_is_reported(saved, tmp_path):
    report = cli_report("convert", saved, tmp_path / "all.safetensors")
    assert report["left_out"] == ["global_step", "note"]
    assert report["untied"] == [["state_dict.head.weight", "state_dict.embed.weight"]]
    assert len(report["notes"]) == 2


def test_select_and_strip_take_whole_components(saved, tmp_path):
    def names(**options):
        checkpoint.convert(saved, tmp_path / "out.safetensors", overwrite=True, **options)
        return sorted(safetensors.load_file(tmp_path / "out.safetensors"))

    assert names(select="state_dict.module") == ["bias", "weight"]
    assert names(select="state_dict.conv_module", strip_prefix="0")[-2:] == ["bias", "weight"]
    renamed = names(select="state_dict.module", rename={"weight": "w", "": "head"})
    assert renamed == ["head.bias", "head.w"]
    for options, cause in [
        ({"select": "state_dict.conv"}, "`state_dict` holds `weight`, `module`, `conv_module`"),
        ({"select": "state_dict", "strip_prefix": "module."}, "both be named `weight`"),
        ({"strip_prefix": "state"}, "no name starts with `state.`"),
        ({"select": "global_step"}, "no tensor"),
    ]:
        with pytest.raises(trainio.DataError, match=cause):
            names(**options)


@pytest.mark.parametrize(
    "options",
    [
        "a.pt --to dcp",
        "a.safetensors --max-shard-size 1GB",
        "a.pt --dtype int8",
        "a.pt --dtype bf61",
        "a --max-shard-size lots",
        "a.gguf",
    ],
)
def test_wrong_usage(saved, tmp_path, options):
    assert cli("convert", saved, *options.split(), cwd=tmp_path).returncode == 2
    assert list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize(
    "options", ["a.pt", "a.safetensors", "a --max-shard-size 200", "a --to dcp"]
)
def test_an_existing_output_is_verified_or_refused(saved, tmp_path, options):
    command = ["convert", saved, *options.split()]
    first = cli_report(*command, cwd=tmp_path)
    again = cli_report(*command, cwd=tmp_path)
    assert again == first | {"cached": True}
    refused = cli(*command, "--dtype", "fp16", cwd=tmp_path)
    assert refused.returncode == 1 and "--overwrite" in refused.stderr
    assert cli_report(*command, "--dtype", "fp16", "--overwrite", cwd=tmp_path)["num_cast"] == 11


def test_a_file_converts_onto_itself_unless_something_would_be_lost(saved):
    before = frozen(torch.load(saved))
    checkpoint.convert(saved, saved, overwrite=True)
    assert frozen(torch.load(saved)) == before
    with pytest.raises(trainio.DataError, match="would lose 2 values outside the selection"):
        checkpoint.convert(saved, saved, select="state_dict", overwrite=True)
    assert frozen(torch.load(saved)) == before and list(saved.parent.iterdir()) == [saved]


def test_a_folder_is_resharded_in_place_and_keeps_its_other_files(saved, tmp_path):
    folder = tmp_path / "model"
    checkpoint.convert(saved, folder, select="state_dict", max_shard_size=100)
    (folder / "config.json").write_text('{"torch_dtype": "float32"}')
    (folder / "optimizer.pt").write_text("mine")
    for size in (400, 400, "1GB", 300):
        report = checkpoint.convert(folder, folder, max_shard_size=size, overwrite=True)
        assert checkpoint.diff(saved, folder, select_a="state_dict").equal
        assert len(files(folder)) == len(report.files) + 3
    checkpoint.convert(folder, folder, dtype="bf16", overwrite=True)
    kept = [".trainio-result.json", "config.json", "model.safetensors", "optimizer.pt"]
    assert sorted(files(folder)) == kept
    assert json.loads(files(folder)["config.json"]) == {"torch_dtype": "bfloat16"}


def test_a_failed_or_stopped_conversion_keeps_the_old_output(saved, tmp_path):
    torch.save({"a": torch.zeros(1).expand(2**27)}, tmp_path / "large.pt")
    checkpoint.convert(saved, tmp_path / "out.safetensors")
    before = files(tmp_path)
    command = ["convert", "large.pt", "out.safetensors", "--overwrite"]

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    done = cli(*command, cwd=tmp_path, preexec_fn=limit_files)
    assert done.returncode == 1 and "out.safetensors" in done.stderr and files(tmp_path) == before
    for number in (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen([*COMMAND, *command], cwd=tmp_path) as process:
            while not (tmp_path / ".out.safetensors.partial").exists():
                assert process.poll() is None
                time.sleep(0.001)
            process.send_signal(number)
        visible = {name: it for name, it in files(tmp_path).items() if name[0] != "."}
        assert (files(tmp_path) if number == signal.SIGINT else visible) == before


def test_diff(tmp_path):
    nan, base = float("nan"), torch.tensor([1.0, 2.0, 3.0])
    same = {"same": torch.tensor([nan, 1.0]), "lr": 0.1}
    pairs = {
        "values": (base, base + torch.tensor([0, 0.5, -0.25])),
        "shape": (base, base[:2].clone()),
        "type": (base, base.bfloat16()),
        "nan": (base, torch.tensor([1.0, nan, 3.0])),
        "long": (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
        "step": (1, 2),
    }
    for side, name in enumerate("ab"):
        tree = same | {key: pair[side] for key, pair in pairs.items()} | {f"only_{name}": base}
        torch.save(tree, tmp_path / f"{name}.pt")
    checkpoint.convert(tmp_path / "b.pt", tmp_path / "b", to="dcp")
    done = cli("diff", tmp_path / "a.pt", tmp_path / "b", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["num_equal"], report["max_difference"]) == (1, 1, 1.0)
    assert (report["only_in_a"], report["only_in_b"]) == (["only_a"], ["only_b"])
    assert report["different_values"] == [["step", "1", "2"]]
    counts = {it["name"]: (it["num_different"], it["num_non_finite"]) for it in report["different"]}
    assert counts == {
        "values": (2, 0),
        "shape": (None, 0),
        "type": (0, 0),
        "nan": (1, 1),
        "long": (1, 0),
    }
    loose = checkpoint.diff(tmp_path / "a.pt", tmp_path / "b", tolerance=0.5)
    assert [it["name"] for it in loose.different] == ["shape", "nan", "long"]
    assert "values: 2 elements, by up to 5.000e-1" in cli("diff", "a.pt", "b", cwd=tmp_path).stdout
    assert cli("diff", "b.pt", "b", cwd=tmp_path).returncode == 0


def test_verify_counts_what_is_not_finite(tmp_path):
    values = torch.tensor([1, float("nan"), float("inf"), -float("inf")])
    types = [torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.float8_e5m2]
    tree = {str(it): values.to(it) for it in types} | {"whole": values.view(torch.int32).clone()}
    safetensors.save_file(tree, path := tmp_path / "a.safetensors")
    done = cli("verify", path, "--json")
    report = json.loads(done.stdout)
    found = {it["name"]: (it["num_nan"], it["num_infinite"]) for it in report["non_finite"]}
    assert (done.returncode, report["num_checksummed"]) == (1, 0)
    assert found == {str(it): (1, 2) for it in types}
    assert cli("verify", path, "--allow-non-finite").returncode == 0


def test_other_losses_that_a_conversion_in_place_would_cause(saved, tmp_path):
    with checkpoint.Run(tmp_path / "run") as run:
        run.save(1, {"model": Net()})
    torch.save({"a": np.ones(2)}, tmp_path / "numpy.pt")
    checkpoint.convert(saved, tmp_path / "hf", select="state_dict")
    torch.save({"other": torch.ones(1)}, tmp_path / "hf/pytorch_model.bin")
    cases = [
        (run.path(1), {"to": "dcp"}, "beside these tensors"),
        (tmp_path / "hf", {"dtype": "bf16"}, "pytorch_model.bin"),
        (saved, {"strip_prefix": "state_dict"}, "its nesting"),
        (tmp_path / "numpy.pt", {}, "NumPy arrays"),
    ]
    for path, options, loss in cases:
        before = files(path if path.is_dir() else path.parent)
        with pytest.raises(trainio.DataError, match=f"would lose .*{loss}"):
            checkpoint.convert(path, path, overwrite=True, **options)
        assert files(path if path.is_dir() else path.parent) == before
