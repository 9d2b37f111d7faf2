"""Megatron-LM 0.21 builds the recent families from the flags that we print, and loads them."""

import pytest

import trainio
from support import oracle
from support.models import assert_same_tensors, imported_length, largest_difference, logits_in
from trainio.connectors import export_checkpoint, import_checkpoint

torch = oracle("torch")
pytestmark = pytest.mark.full("connect")

NAMES = ["deepseek_v3", "deepseek_v3-yarn", "deepseek_v3-mtp", "glm4_moe"]
NAMES += ["gpt_oss", "qwen3_next", "qwen2_moe", "smollm3", "phi3-partial", "nemotron"]
NAMES += ["ministral3"]
NAMES += ["qwen3_5_text-mtp", "qwen3_5_moe_text", "glm4_moe_lite", "nemotron_h-mtp"]
NAMES += ["qwen2-yarn", "qwen3-yarn", "llama-yarn"]
WITH_STAND_INS = ["--transformer-impl", "transformer_engine", "--gdn-kernel-backend", "torch"]


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory, original, in_bridge_environment):
    """Gives the run that Megatron-LM saved for a model. Only the selected models run."""
    root, jobs, refusals = tmp_path_factory.mktemp("megatron-lm-families"), [], {}
    selected = [it for it in request.session.items if it.module is request.module]
    for name in sorted({it.callspec.params["name"] for it in selected}):
        try:
            start = import_checkpoint(original(name), root / f"{name}-start", to="megatron")
            jobs.append({"flags": [*start.megatron_flags, *WITH_STAND_INS], "save": root / name})
        except trainio.errors.TrainioError as error:
            refusals[name] = error
    in_bridge_environment("in_megatron_lm.py", jobs)

    def folder(name):
        if name in refusals:
            raise refusals[name]
        return root / name

    return folder


@pytest.mark.parametrize("name", NAMES)
def test_the_printed_flags_build_the_imported_model(saved, original, name):
    found, length = torch.load(saved(name) / "logits.pt"), imported_length(name)
    expected = logits_in(original(name), name)
    assert largest_difference(found[:, :length], expected[:, :length]) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_a_run_from_an_import_exports_to_the_original(saved, original, tmp_path, name):
    export_checkpoint(saved(name), out := tmp_path / "out")
    assert_same_tensors(out, original(name))
    assert logits_in(out, name).equal(logits_in(original(name), name))
