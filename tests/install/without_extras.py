"""Run where only trainio and NumPy can be imported. Its argument is the examples folder.

What needs no extra must work, and what needs one must give its install line.
"""

import importlib
import importlib.util
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import trainio
from trainio import backend, checkpoint, connectors

for name in ("torch", "lightning", "ray", "pandas", "pyarrow", "transformers", "trl"):
    assert importlib.util.find_spec(name) is None, f"{name} is installed"

chats, tokenizer = Path(sys.argv[1], "chats.jsonl"), Path(sys.argv[1], "tokenizer")
packing = {"tokenizer": tokenizer, "pack_size": 512}
assert trainio.pack(chats, "packs.parquet", **packing).num_samples == 12
packs = trainio.PackedDataset("packs.parquet")
assert isinstance(next(iter(trainio.Loader(packs, micro_batch_size=1)))["input_ids"], np.ndarray)

Path("text.txt").write_text("Some words for a small corpus.\n" * 100)
corpus = trainio.tokenize("text.txt", "text", tokenizer=tokenizer).prefixes[0]
assert trainio.build_datasets("gpt", corpus, seq_length=8)[0][0]["tokens"].shape == (8,)

header = b'{"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}'
values = np.float32([1, 2]).tobytes()
Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values)
checkpoint.convert("w.safetensors", "w.pt")
weights = checkpoint.open("w.pt")
assert weights["w"].numpy().tolist() == [1, 2]

local = backend.LocalBackend()
assert local.get_available_resources().gpus == 0

MODULES = {
    "trainio.lightning": "trainio[lightning]",
    "trainio.transformers": "trainio[transformers]",
    "trainio.trl": "trainio[trl]",
    "trainio.compat.megatts": "trainio[torch]",
    "trainio.compat.ludwig": "ludwig>=0.17",
}
CALLS = {
    "trainio[torch]": [
        lambda: trainio.PackedDataset("packs.parquet", return_tensors="pt"),
        lambda: trainio.Loader(packs, micro_batch_size=1, tensors=True),
        lambda: checkpoint.Run,
        lambda: checkpoint.load_into,
        weights.load,
        weights["w"].torch,
        local.initialize_pytorch,
        lambda: local.create_trainer({}, print),
    ],
    "trainio[pandas]": [lambda: local.df_engine.concat([])],
    "trainio[ray]": [
        lambda: backend.RayBackend(address="127.0.0.1:1").initialize(),
    ],
    "trainio[transformers]": [
        lambda: connectors.load("."),
        lambda: connectors.ModelConnector(".").setup(print),
        lambda: connectors.ModelConnector(tokenizer).tokenizer,
    ],
    "megatron-bridge": [lambda: importlib.import_module("trainio.megatron").BridgeDatasetProvider],
}


def check_names(requirement, call, *args):
    try:
        call(*args)
    except ModuleNotFoundError as error:
        assert str(error).endswith(f"hint: pip install '{requirement}'"), error
    else:
        raise AssertionError(f"{call} ran without {requirement}")


for module in pkgutil.walk_packages(trainio.__path__, "trainio."):
    if module.name in MODULES:
        check_names(MODULES.pop(module.name), importlib.import_module, module.name)
    elif "._" not in module.name:
        importlib.import_module(module.name)
assert not MODULES

for requirement, calls in CALLS.items():
    for call in calls:
        check_names(requirement, call)

flags = ["--tokenizer", tokenizer, "--pack-size=512", "-o", "ray.parquet", "--ray=127.0.0.1:1"]
command = [sys.executable, *["-S"] * sys.flags.no_site, "-m", "trainio", "pack", chats, *flags]
done = subprocess.run(command, capture_output=True, text=True)
assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
assert "hint: pip install 'trainio[ray]'" in done.stderr, done.stderr
