"""Writes fixtures/VERSION with the installed trainio. A release's folder is never written again.

cd tests && ../scripts/without-network python -m compatibility.write_fixtures
"""

import contextlib
import json
import os
import pickle
import shutil
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from compatibility import jobs
from safetensors.numpy import save_file

import trainio
from support import EXAMPLE_CHATS, EXAMPLE_TOKENIZER, cli_report
from support.faults import run_until_file_size
from support.hub import Hub
from support.web import WebServer
from trainio import _cache, checkpoint, storage

# A record keeps a local tokenizer's absolute path, so these come from a Hub on loopback.
HUB_NAME = "example/tokenizer"


def write_json(name, value):
    Path(name).write_text(json.dumps(value) + "\n")


def write_inputs():
    """Copies, so that the examples are free to change."""
    shutil.copytree(EXAMPLE_TOKENIZER, "tokenizer")
    chats = [json.loads(line) for line in EXAMPLE_CHATS.read_text().splitlines()]
    chats = [chat for chat in chats if chat.keys() == {"messages"}]
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    texts = [" ".join(message["content"] for message in chat["messages"]) for chat in chats]
    Path("texts.jsonl").write_text("".join(json.dumps({"text": it}) + "\n" for it in texts * 8))


def write_token_files():
    tokenize = ["tokenize", "texts.jsonl", "--tokenizer", HUB_NAME]
    cli_report(*tokenize, "--append-eod", "-o", "tokens/whole")
    cli_report(*tokenize, "--split-sentences", "-o", "tokens/whole")
    for shard in range(2):
        cli_report(*tokenize, "--append-eod", "-o", f"tokens/shard{shard}", "--shard", f"{shard}/2")

    limit = Path(f"{jobs.TOKENS}.bin").stat().st_size * 3 // 4
    killed = run_until_file_size([*jobs.TOKENIZE, "-o", "killed/whole", "--save-every=0"], limit)
    assert killed.returncode == -signal.SIGXFSZ


def write_packed_files():
    for task in jobs.TASKS:
        jobs.pack_task(task, "tasks", HUB_NAME)
    for layout in jobs.PACKED:
        jobs.pack(layout, HUB_NAME)
    for shard in range(2):
        shard_flags = ["--shard", f"{shard}/2", "-o", f"pack_shards/{shard}.parquet"]
        cli_report(*jobs.PACK, "--tokenizer", HUB_NAME, *shard_flags)
    killed = [*jobs.PACK, "--tokenizer=tokenizer", "--shard=0/1", "-o", "killed_pack/0.parquet"]
    limit = sum(file.stat().st_size for file in Path("pack_shards").iterdir()) // 2
    assert run_until_file_size([*killed, "--save-every=0"], limit).returncode == -signal.SIGXFSZ
    with contextlib.suppress(trainio.ClusterError):
        jobs.pack_on_cluster(finishes=False)


def write_loaders():
    for file, loaders in [("loaders", jobs.loaders()), ("unusual_loaders", jobs.unusual_loaders())]:
        states = {}
        for name, loader in loaders.items():
            batches = iter(loader)
            next(batches)
            states[name] = {"state": loader.state_dict(), "next": jobs.ids_of(next(batches))}
        write_json(f"{file}.json", states)
    packs = trainio.PackedDataset("packed/hf.parquet")
    for name, dataset in [("dataset", jobs.dataset("gpt", "stable")), ("packs", packs)]:
        # Protocol 0 holds no lengths, so the paths in it can be made relative.
        pickled = pickle.dumps(dataset, protocol=0)
        Path(f"{name}.pickle").write_bytes(pickled.replace(f"{Path.cwd()}/".encode(), b""))


def write_states():
    torch.manual_seed(0)
    training = jobs.Training(torch)
    training.step()
    with checkpoint.Run("run") as run:
        run.save(1, training.state, metrics={"loss": 0.5})
    write_json("next_weights.json", training.step())

    jobs.fit(2)[0].save_checkpoint("lightning.ckpt")
    write_json("lightning_batches.json", jobs.fit(4)[1])

    write_json("trainer_batches.json", jobs.train(5))
    shutil.rmtree("trainer")
    jobs.train(1)
    Path("trainer/checkpoint-1/training_args.bin").unlink()


def write_results():
    names = [f"self_attn.{it}_proj" for it in "qkvo"] + ["input_layernorm"]
    names += [f"mlp.{it}_proj" for it in ("gate", "up", "down")] + ["post_attention_layernorm"]
    names = [f"model.layers.0.{name}" for name in names] + ["model.embed_tokens", "model.norm"]
    draw = np.random.default_rng(0).standard_normal
    tensors = {f"{it}.weight": draw(8 if it.endswith("norm") else (8, 8), "f4") for it in names}
    Path("model").mkdir()
    save_file(tensors, "model/model.safetensors", {"format": "pt"})
    config = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 8)
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    write_json("model/config.json", {"model_type": "llama", **config})

    cli_report("export", cli_report("import", "model")["path"], "-o", "exported")
    jobs.Shout("texts.jsonl")("shout.txt")
    jobs.preprocess("cache", lambda: [3, 1, 2])

    Path("large").write_bytes(bytes(jobs.LARGE_FILE_BYTES))
    time.sleep(0.1)
    _cache.fingerprint("large")
    Path("large").unlink()


def write_lease():
    """What a writer sends first, to a server that then refuses it."""

    def keep(request):
        Path("lease.json").write_bytes(request.rfile.read(int(request.headers["content-length"])))
        request.answer(b"", 403)

    with WebServer() as server, contextlib.suppress(trainio.TrainioError):
        server.add("/bucket/.a.lock", keep)
        options = {"endpoint": server.endpoint, "timeout": 0.5, "retries": 0}
        options |= {"access_key_id": "a", "secret_access_key": "b"}
        storage.Path("s3://bucket/a", options).write_bytes(b"")


def main():
    target = jobs.FIXTURES / trainio.__version__
    if target.exists():
        sys.exit(f"`{target}` exists; delete it first, but only if that version is not released")
    with TemporaryDirectory() as home, TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TRAINIO_CACHE"] = "cache"
        write_inputs()
        with pytest.MonkeyPatch.context() as patch, Hub(patch, Path(home)) as hub:
            hub.add(HUB_NAME, {it.name: it.read_bytes() for it in EXAMPLE_TOKENIZER.iterdir()})
            write_token_files()
            write_packed_files()
        write_loaders()
        write_states()
        write_results()
        write_lease()
        files = [file for file in Path().rglob("*") if file.is_file()]
        with_paths = [str(file) for file in files if folder.encode() in file.read_bytes()]
        assert not with_paths, with_paths
        shutil.copytree(".", target)


if __name__ == "__main__":
    main()
