import functools
import json
from pathlib import Path

import pytest

from support import run_oracle_script
from support.models import TOKENS, save_model
from support.ranks import run_script


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Gives the folder of a tiny model by name. Tests leave it as it is."""
    root = tmp_path_factory.mktemp("originals")
    return functools.cache(lambda name: save_model(name, root / name))


@pytest.fixture(scope="session")
def in_megatron(tmp_path_factory):
    """Runs a list of jobs in one process, because importing megatron-core is slow."""

    def run(jobs):
        file = tmp_path_factory.mktemp("jobs") / "jobs.json"
        file.write_text(json.dumps(jobs, default=str))
        run_script(Path(__file__).with_name("in_megatron.py"), file)

    return run


@pytest.fixture(scope="session")
def in_bridge_environment(tmp_path_factory):
    """Runs a script's jobs where Bridge 0.8 and Megatron-LM 0.21 are installed."""

    def run(script, jobs):
        file = tmp_path_factory.mktemp("jobs") / "jobs.json"
        file.write_text(json.dumps([TOKENS, jobs], default=str))
        run_oracle_script("bridge", Path(__file__).with_name(script), file)

    return run
