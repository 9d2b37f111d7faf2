"""What the Python tests share."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE_CHATS = ROOT / "examples" / "chats.jsonl"
EXAMPLE_TOKENIZER = ROOT / "examples" / "tokenizer"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "trainio"]


def missing_oracle(reason):
    """Skips the test, except in CI, where every reference program must really run."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def oracle(module):
    """Imports a reference program."""
    try:
        if module.startswith("megatron"):
            # megatron-core reads this name on import, and torch 2.16 no longer has it.
            jit = importlib.import_module("torch.jit")
            vars(jit).setdefault("script", lambda function: function)
        return importlib.import_module(module)
    except ImportError as error:
        missing_oracle(f"cannot import {module}: {error}")


def hub_folder(name, *, weights=False):
    """The local folder of a Hub model, downloaded by the Hub's own client."""
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", *(["model.safetensors"] * weights)]
    try:
        download = oracle("huggingface_hub").snapshot_download
        return Path(download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except OSError as error:
        missing_oracle(f"cannot download {name}: {error}")


def run_oracle_script(environment, script, *args):
    """Runs a script in one of the environments that `scripts/test --full` builds in `.venvs`."""
    python = ROOT / ".venvs" / environment / "bin" / "python"
    if not python.exists():
        missing_oracle(f"the {environment} environment is not installed")
    variables = os.environ | {"PYTHONPATH": str(ROOT / "python"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [python, script, *map(str, args)], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def cli(*args, **options):
    """Runs the command and returns the finished process."""
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, **options)


def cli_report(*args, **options):
    """Runs the command, which must succeed, and returns its JSON report."""
    done = cli(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path
