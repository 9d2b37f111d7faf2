"""Real Megatron-Bridge reads what we write, and we read what it writes."""

import json
from pathlib import Path

import pytest

from support import cli_report, oracle, run_oracle_script
from support.models import (
    MODELS,
    TOKENS,
    assert_same_tensors,
    largest_difference,
    load_model,
    logits_of,
)

torch = oracle("torch")
pytestmark = pytest.mark.full("connect")
NAMES = [name for name in MODELS if name != "bert"]


@pytest.fixture(scope="module")
def work(tmp_path_factory, original):
    folder = tmp_path_factory.mktemp("bridge")
    for name in NAMES:
        cli_report("import", original(name), "--to", "bridge", "-o", folder / name)
    script = Path(__file__).with_name("in_bridge.py")
    run_oracle_script("bridge", script, json.dumps(TOKENS), *(folder / name for name in NAMES))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_bridges_provider_loads_our_import(work, original, name):
    expected = logits_of(load_model(original(name)))
    assert largest_difference(torch.load(work / f"{name}.pt"), expected) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_we_export_what_bridge_saved(work, original, tmp_path, name):
    report = cli_report("export", work / f"{name}-saved", "-o", tmp_path / "out")
    assert (report["from"], report["step"]) == ("bridge", 5)
    assert_same_tensors(tmp_path / "out", original(name))
    assert logits_of(load_model(tmp_path / "out")).equal(logits_of(load_model(original(name))))
