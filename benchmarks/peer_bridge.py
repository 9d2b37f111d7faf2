"""Imports a Hugging Face folder with Megatron-Bridge's own code, on the CPU.

Usage: .venvs/bridge/bin/python peer_bridge.py SOURCE OUTPUT

It uses the tests' stand-ins for the packages that need a GPU. The report gives the seconds from
opening the source until the output is synced, which leaves out Python's imports.
"""

import json
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path


def main(source: str, output: str) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "models"))
    on_cpu, families = import_module("without_gpu"), import_module("in_bridge_families")
    on_cpu.patch_megatron_core()
    families.import_bridge()
    with tempfile.TemporaryDirectory() as folder:
        on_cpu.start_rank(Path(folder))
        started = time.perf_counter()
        config, model = families.import_model(source, {})
        model.model_config = config
        families.bridge("training.model_load_save").save_megatron_model([model], output)
        subprocess.run(["sync", *Path(output).rglob("*")], check=True)
        print(json.dumps({"seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
