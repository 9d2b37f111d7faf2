"""Small models as files, and ways to watch what a job does to a folder."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from support import COMMAND, oracle
from support.faults import traced

RECORD = ".trainio-result.json"
TRACKER = "latest_checkpointed_iteration.txt"


def write_llama(folder, seed=0, *, num_layers=1, vocab_size=64):
    """A Llama of width 16 with random weights. It needs no torch."""
    width, random = 16, np.random.default_rng(seed)
    shapes = {
        "model.embed_tokens.weight": (vocab_size, width),
        "lm_head.weight": (vocab_size, width),
        "model.norm.weight": (width,),
    }
    for layer in range(num_layers):
        start = f"model.layers.{layer}"
        matrices = [f"self_attn.{it}" for it in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
        shapes |= {f"{start}.{it}_proj.weight": (width, width) for it in matrices}
        shapes |= {f"{start}.{it}_layernorm.weight": (width,) for it in ("input", "post_attention")}
    tensors = {name: random.random(shape, dtype=np.float32) for name, shape in shapes.items()}
    folder.mkdir(parents=True)
    oracle("safetensors.numpy").save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": vocab_size,
        "max_position_embeddings": 64,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tree(folder):
    """The content of each file below `folder`, and the target of each link, by relative name."""
    paths = (it for it in Path(folder).rglob("*") if it.is_symlink() or it.is_file())
    return {
        str(it.relative_to(folder)): it.readlink() if it.is_symlink() else it.read_bytes()
        for it in paths
    }


def edit_in_place(file):
    """Changes one byte, and keeps the file's size, inode and modification time."""
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(-1, 2)
        last = stream.read(1)[0]
        stream.seek(-1, 2)
        stream.write(bytes([last ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def start_traced(injections, *args, **options):
    """Starts the command under strace, with injections such as `flock:retval=0`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(traced([*COMMAND, *args], *injections), **pipes, **options)
