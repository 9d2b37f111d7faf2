"""Every command that writes is killed at each rename and unlink in turn.

Once the next command has looked, the old result or the new one is there, and a rerun succeeds.
"""

import json
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytest

import trainio
from support import COMMAND, EXAMPLE_TOKENIZER, cli, cli_report, oracle, write_jsonl
from support.faults import PLAIN_RENAMES, contents, each_failure, each_kill, hidden_names

TOKENIZER = f"--tokenizer={EXAMPLE_TOKENIZER}"
PACK = f"pack {TOKENIZER} --pack-size=64 --workers=1"
SPLIT = "--valid-fraction=0.3 --valid-output"
TOKENIZE = f"tokenize {TOKENIZER} --workers=1"


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch) -> Path:
    """The folder of all outputs. The inputs are beside it, in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINIO_CACHE", str(tmp_path / "out" / "cache"))
    for name, count in [("old", 20), ("new", 30)]:
        rows = [{"text": f"The {name} row {n}.", "title": f"{name} {n}"} for n in range(count)]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def run(line: str) -> None:
    cli_report(*line.split())


def write_llama(folder: str, seed: int) -> None:
    random, width = np.random.default_rng(seed), 8
    layer = [f"self_attn.{it}_proj" for it in "qkvo"]
    layer += [f"mlp.{it}_proj" for it in ("gate", "up", "down")]
    shapes = {f"model.layers.0.{name}": (width, width) for name in layer}
    shapes |= {f"model.layers.0.{it}_layernorm": (width,) for it in ("input", "post_attention")}
    shapes |= {"model.embed_tokens": (16, width), "lm_head": (16, width), "model.norm": (width,)}
    tensors = {f"{name}.weight": random.random(it, np.float32) for name, it in shapes.items()}
    Path(folder).mkdir()
    oracle("safetensors.numpy").save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 16,
        "max_position_embeddings": 64 + seed,
        "tie_word_embeddings": False,
    }
    Path(folder, "config.json").write_text(json.dumps(config))


@pytest.fixture
def models() -> None:
    write_llama("old", 0)
    write_llama("new", 1)


def results(out: Path) -> dict[str, bytes]:
    return {name: it for name, it in contents(out).items() if not name.startswith("cache/")}


def leftovers(out: Path) -> set[str]:
    return {name for name in hidden_names(out) if not name.startswith("cache/")}


def check_kills(
    line: str,
    out: Path,
    look: Sequence[str] | Callable[[], object],
    *injections: str,
    rerun: str | None = None,
) -> None:
    """`look` is a reader, or the paths to verify. It may fail where there was no old result."""
    old = results(out)
    shutil.copytree(out, "before", symlinks=True)
    run(line)
    new, tidy = results(out), leftovers(out)
    assert new != old
    shutil.rmtree(out)
    shutil.move("before", out)

    outcomes = set()
    for point in each_kill([*COMMAND, *line.split()], out, *injections):
        if callable(look):
            look()
        else:
            verdicts = [cli("verify", path) for path in look]
            assert not old or not any(it.returncode for it in verdicts), (point, verdicts)
        found = results(out)
        assert found in (old, new), f"{point}: a mix, with {sorted(found)}"
        outcomes.add("new" if found == new else "old")
        done = cli(*(rerun or line).split())
        assert done.returncode == 0, f"{point}: {done.stderr}"
        assert results(out) == new, point
        assert leftovers(out) <= tidy, point
    assert outcomes == {"old", "new"}


@pytest.mark.parametrize(
    "injections",
    [(), pytest.param((PLAIN_RENAMES,), marks=pytest.mark.full("pack"))],
    ids=["ext4", "nfs"],
)
def test_pack_with_a_validation_file_in_another_folder(out, injections):
    outputs = f"-o out/train.npy {SPLIT} out/held/valid.npy"
    run(f"{PACK} old.jsonl {outputs}")

    def look():
        trainio.PackedDataset("out/held/valid.npy")
        trainio.PackedDataset("out/train.npy")

    check_kills(f"{PACK} new.jsonl {outputs} --overwrite", out, look, *injections)


@pytest.mark.full("pack")
@pytest.mark.parametrize("name", ["train.npy", "train.parquet"])
def test_a_first_pack(out, name):
    check_kills(f"{PACK} new.jsonl -o out/{name}", out, [f"out/{name}"])


@pytest.mark.full("pack")
def test_pack_through_a_link(out):
    run(f"{PACK} old.jsonl -o out/big/train.npy")
    (out / "train.npy").symlink_to("big/train.npy")
    check_kills(f"{PACK} new.jsonl -o out/train.npy --overwrite", out, ["out/train.npy"])


@pytest.mark.full("tokenize")
@pytest.mark.parametrize("reader", ["out/c_text_document", "o*/c_ti*.idx"])
def test_tokenize_of_two_keys(out, reader):
    keys = "--json-keys text title"
    run(f"{TOKENIZE} old.jsonl -o out/c {keys}")
    line = f"{TOKENIZE} new.jsonl -o out/c --overwrite {keys}"
    check_kills(line, out, lambda: run(f"merge {reader} -o read --overwrite"))


@pytest.mark.full("tokenize")
def test_a_first_tokenize_that_saves_its_progress(out):
    check_kills(f"{TOKENIZE} new.jsonl -o out/c --save-every=0", out, ["out/c_text_document"])


@pytest.mark.full("tokenize")
def test_merge(out):
    run(f"{TOKENIZE} old.jsonl -o a")
    run(f"{TOKENIZE} new.jsonl -o b")
    run("merge a_text_document -o out/all")
    check_kills("merge a_text_document b_text_document -o out/all --overwrite", out, ["out/all"])


def test_a_page(out):
    run(f"{PACK} old.jsonl -o old.parquet")
    run(f"{PACK} new.jsonl -o new.parquet")
    run("inspect old.parquet --html out/page.html")
    check_kills("inspect new.parquet --html out/page.html --overwrite", out, [])


def test_convert_to_a_file(out, models):
    run("convert old out/model.safetensors")
    check_kills("convert new out/model.safetensors --overwrite", out, ["out/model.safetensors"])


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("options", ["--max-shard-size=1KB", "--to=dcp"])
def test_convert_to_a_new_folder(out, models, options):
    check_kills(f"convert new out/model {options}", out, ["out/model"])


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("options", ["--max-shard-size=1KB", "--max-shard-size=1GB"])
def test_convert_over_another_model(out, models, options):
    run("convert old out/model --max-shard-size=2KB")
    check_kills(f"convert new out/model {options} --overwrite", out, ["out/model"])


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("injections", [(), (PLAIN_RENAMES,)], ids=["ext4", "nfs"])
def test_convert_in_place(out, models, injections):
    run("convert old out/model --max-shard-size=2KB")
    line = "convert out/model out/model --dtype=bf16 --max-shard-size=600 --overwrite"
    check_kills(line, out, ["out/model"], *injections)


@pytest.mark.full("connect")
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "overwrite"])
@pytest.mark.parametrize("injections", [(), (PLAIN_RENAMES,)], ids=["ext4", "nfs"])
def test_import(out, models, is_first, injections):
    if not is_first:
        run("import old --to megatron -o out/model")
    line = "import new --to megatron -o out/model" + " --overwrite" * (not is_first)
    check_kills(line, out, ["out/model"], *injections)


@pytest.mark.full("connect")
@pytest.mark.parametrize("is_first", [True, False], ids=["first", "overwrite"])
def test_export(out, models, is_first):
    run("import old --to megatron -o old-import")
    run("import new --to megatron -o new-import")
    if not is_first:
        run("export old-import -o out/model")
    line = "export new-import -o out/model" + " --overwrite" * (not is_first)
    check_kills(line, out, ["out/model"])


@pytest.mark.full("connect")
@pytest.mark.parametrize("line", ["import new --to megatron", "cache prune"])
def test_the_cache_serves_only_whole_results(out, models, line):
    wanted = contents(Path(cli_report("import", "new", "--to", "megatron")["path"]))
    if line != "cache prune":
        shutil.rmtree(out / "cache")
    for point in each_kill([*COMMAND, *line.split()], out):
        path = Path(cli_report("import", "new", "--to", "megatron")["path"])
        assert contents(path) == wanted, point
        run("cache prune")
        assert sum(map(len, contents(out, hidden=True).values())) == 0, point


SAVE = """
import sys, torch
from trainio import checkpoint
step, value = map(int, sys.argv[1:])
with checkpoint.Run("out/run", keep_last=1) as run:
    state = {"weight": torch.zeros(4), "value": 0}
    run.restore(state)
    run.save(step, {"weight": torch.full((4,), float(value)), "value": value})
"""


@pytest.mark.full("checkpoint")
@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "the next step"])
def test_saving_a_run(out, step):
    torch = oracle("torch")

    def save(step, value):
        with trainio.checkpoint.Run("out/run", keep_last=1) as run:
            run.restore({"weight": torch.zeros(4), "value": 0})
            run.save(step, {"weight": torch.full((4,), float(value)), "value": value})

    def restored():
        state = {"weight": torch.zeros(4), "value": 0}
        with trainio.checkpoint.Run("out/run") as run:
            found = run.restore(state)
        assert state["weight"].tolist() == [state["value"]] * 4
        return found, state["value"]

    save(1, 10)
    outcomes = set()
    for point in each_kill([sys.executable, "-c", SAVE, step, 20], out):
        outcomes.add(restored())
        assert outcomes <= {(1, 10), (step, 20)}, point
        save(step, 20)
        assert restored() == (step, 20), point
    assert len(outcomes) == 2


@pytest.mark.full("pack")
def test_a_reader_that_is_killed_while_it_recovers(out):
    outputs = f"-o out/train.npy {SPLIT} out/held/valid.npy"
    run(f"{PACK} old.jsonl {outputs}")
    old = results(out)
    for _ in each_kill([*COMMAND, *f"{PACK} new.jsonl {outputs} --overwrite".split()], out):
        is_new = results(out).get("held/valid.npy") not in (None, old["held/valid.npy"])
        if is_new and not (out / "train.npy").exists():
            break
    assert (out / "held/valid.npy").exists() and not (out / "train.npy").exists()
    for point in each_kill([*COMMAND, "verify", "out/held/valid.npy"], out):
        run("verify out/train.npy")
        run("verify out/held/valid.npy")
        assert results(out) == old, point


@pytest.mark.full("pack")
def test_a_failed_call_leaves_the_old_files_at_once(out):
    outputs = f"-o out/train.npy {SPLIT} out/held/valid.npy"
    run(f"{PACK} old.jsonl {outputs}")
    old, line = results(out), f"{PACK} new.jsonl {outputs} --overwrite"
    calls = ["rename", "renameat", "renameat2", "link", "linkat", "unlink", "unlinkat", "fsync"]
    for point, done in each_failure([*COMMAND, *line.split()], out, calls):
        found = results(out)
        run(line)
        assert found == (old if done.returncode else results(out)), f"{point}: {done.stderr}"
        assert done.returncode == 0 or "Input/output error" in done.stderr, point
