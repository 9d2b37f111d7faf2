"""Megatron-Bridge 0.8 checks the recent families both ways, with stand-ins for GPU packages.

Bridge runs only the jobs of the selected tests, so `-k gpt_oss` is quick.
"""

import re
import shutil

import pytest

import trainio
from support import oracle
from support.models import (
    RECENT_MODELS,
    assert_same_logits,
    assert_same_tensors,
    imported_length,
    inputs_for,
    largest_difference,
    logits_in,
    tensors_in,
)
from trainio.connectors import export_checkpoint, import_checkpoint

torch, checkpoints = oracle("torch"), oracle("torch.distributed.checkpoint")
pytestmark = [
    pytest.mark.full("connect"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]

NO_BRIDGE = ("ministral3", "nemotron", "phi3", "qwen2_moe", "smollm3")
BRIDGED = [name for name in RECENT_MODELS if name.split("-")[0] not in NO_BRIDGE]
# Bridge ignores `rope_interleave: false`, and no field of its config can put that right.
HALVES = "deepseek_v3-halves"
WITH_MTP = ["deepseek_v3-mtp", "glm4_moe-mtp", "glm4_moe_lite", "nemotron_h-mtp", "qwen3_next-mtp"]
WITH_MTP += ["qwen3_5", "qwen3_5_moe", "qwen3_5_moe-stacked", "qwen3_5_text-mtp"]
SPARSE = ["deepseek_v3-mtp", "glm4_moe", "gpt_oss", "minimax_m2", "nemotron_h", "qwen3_5_moe"]
SPARSE += ["qwen3_next"]

# The models of each kind of run. Bridge imports the original in the first two, and loads our
# import in the others. Its OLMoE does not run with tensor parallelism.
RUNS = {
    "theirs": [name for name in BRIDGED if name != HALVES and not name.endswith("-exact")],
    "gpt_model": ["qwen3_5_text", "qwen3_5_text-mtp", "qwen3_5_moe_text"],
    "ours": list(RECENT_MODELS),
    "tp2": [*SPARSE, HALVES, "gemma3", "gemma3-exact", "qwen2_5_vl", "qwen3_vl"],
    "ep2": [*SPARSE, "olmoe", "qwen3_vl_moe"],
}
SIZES = {"tp2": {"tensor_model_parallel_size": 2}, "ep2": {"expert_model_parallel_size": 2}}

FLOAT32 = {"bf16": False, "params_dtype": "torch.float32", "autocast_dtype": "torch.float32"}
YARN = {"yarn_rotary_scaling_factor": 8.0, "yarn_original_max_position_embeddings": 8}
# The settings that Bridge's import ignores, as the overrides that put them right. Our import has to
# set each by itself. A model's variants have its corrections, unless they have their own.
CORRECTIONS = {
    # Bridge builds one shared expert, whatever `n_shared_experts` is.
    "glm4_moe-two-shared": {"moe_shared_expert_intermediate_size": 40},
    # For the rest, Bridge assumes the values and the dtype of the published models.
    "qwen2_5_vl": {"mrope_section": [3, 2, 1]},
    "gpt_oss": FLOAT32,
    "gpt_oss-yarn": FLOAT32 | YARN | {"yarn_correction_range_round_to_int": True},
    "gemma3": FLOAT32
    | {
        "vision_projector_config.image_size": 16,
        "vision_projector_config.patch_dim": 4,
        "vision_projector_config.tokens_per_image": 4,
    },
    "nemotron_h": FLOAT32,
    "mistral3": YARN | {"layernorm_epsilon": 1e-3},
}


def cases(*runs, names=None):
    pairs = [(name, run) for run in runs for name in names or RUNS[run]]
    return pytest.mark.parametrize(("name", "run"), pairs)


@pytest.fixture(scope="module")
def ours(tmp_path_factory, original):
    root = tmp_path_factory.mktemp("ours")
    return lambda name: import_checkpoint(original(name), root / name, to="bridge").path


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory, original, ours, in_bridge_environment):
    """Gives the folder that Bridge saved for a model and a kind of run."""
    root, jobs, refusals = tmp_path_factory.mktemp("bridge-families"), [], {}
    selected = [it.callspec.params for it in request.session.items if it.module is request.module]
    for name, run in sorted({(it["name"], it["run"]) for it in selected}):
        job = {"save": root / run / name, "tokenizer": original(name), "inputs": root / name}
        torch.save(inputs_for(name), job["inputs"])
        if run in ("theirs", "gpt_model"):
            fields = CORRECTIONS.get(name) or CORRECTIONS.get(name.split("-")[0], {})
            job |= {"source": original(name), "fields": fields}
            jobs.append(job | {"as_gpt_model": run == "gpt_model"})
            continue
        sizes = SIZES.get(run, {})
        if (name, run) == ("gpt_oss", "tp2"):
            # megatron-core cannot split experts that have biases.
            sizes = sizes | {"expert_tensor_parallel_size": 1}
        try:
            jobs.append(job | {"load": ours(name), "sizes": sizes})
        except trainio.errors.TrainioError as error:
            refusals[name, run] = error
    in_bridge_environment("in_bridge_families.py", jobs)

    def folder(name, run):
        if (name, run) in refusals:
            raise refusals[name, run]
        if (error := root / run / name / "error.txt").exists():
            pytest.fail(error.read_text(), pytrace=False)
        return root / run / name

    return folder


def stored_tensors(root):
    """The tensors of a `torch_dist` checkpoint, as torch reads them."""
    reader = checkpoints.FileSystemReader(root / "iter_0000000")
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.read_metadata().state_dict_metadata.items()
        if hasattr(entry, "size")
    }
    checkpoints.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def without_other_norm_names(found, expected):
    """Our import also has each norm under the name that the other layer spec gives it.

    For Gemma it has a buffer of ones too, and a tower's head that Bridge does not build.
    """
    is_extra = re.compile(r"norm|\.layer_scalar$|^vision_tower\.head\.").search
    return {key: it for key, it in found.items() if key in expected or not is_extra(key)}


def all_values(folder):
    return torch.cat([it.flatten() for it in tensors_in(folder).values()]).sort().values


def gap(run, folder, name):
    length = imported_length(name)
    found, expected = torch.load(run / "logits.pt"), logits_in(folder, name)
    return largest_difference(found[:, :length], expected[:, :length])


@cases("theirs", "gpt_model")
def test_bridge_agrees_with_transformers(saved, original, name, run):
    """Without this, the stand-ins or the corrections are wrong, and the other tests mislead."""
    assert gap(saved(name, run), original(name), name) < 1e-4


@cases("theirs")
def test_our_import_has_the_tensors_of_bridges(saved, ours, name, run):
    expected = stored_tensors(saved(name, run))
    assert_same_tensors(without_other_norm_names(stored_tensors(ours(name)), expected), expected)
    assert any("mtp.layers" in key for key in expected) == (name in WITH_MTP)


@cases("theirs", names=[HALVES])
def test_we_reorder_the_rotary_rows_that_bridge_copies(saved, ours, original, tmp_path, name, run):
    theirs, found = stored_tensors(saved(name, run)), stored_tensors(ours(name))
    differing = {key.split(".")[-2] for key, it in theirs.items() if not it.equal(found[key])}
    assert differing == {"linear_q_up_proj", "linear_kv_down_proj"}
    assert gap(saved(name, run), original(name), name) > 1

    # A run that began with Bridge's import exports to the model that it trained.
    export_checkpoint(saved(name, run), tmp_path / "out")
    assert gap(saved(name, run), tmp_path / "out", name) < 1e-4


@cases("ours", "tp2", "ep2")
def test_bridge_loads_our_import_and_gives_the_logits(saved, ours, original, name, run):
    assert gap(saved(name, run), original(name), name) < 1e-4
    # Bridge saves again what it took, so a tensor that it left behind shows here.
    taken = stored_tensors(saved(name, run))
    assert_same_tensors(without_other_norm_names(stored_tensors(ours(name)), taken), taken)


@cases(*RUNS)
def test_what_bridge_saved_exports_to_the_original(saved, original, tmp_path, name, run):
    export_checkpoint(saved(name, run), out := tmp_path / "out")
    built = {key: it for key, it in tensors_in(original(name)).items() if "tower.head" not in key}
    assert_same_tensors(out, built)
    assert_same_logits(out, original(name), name)


@cases("theirs", "gpt_model")
def test_the_saved_config_is_enough_without_the_source(saved, original, tmp_path, name, run):
    moved, out = shutil.copytree(saved(name, run), tmp_path / "run"), tmp_path / "out"
    config = moved / "iter_0000000" / "run_config.yaml"
    assert str(original(name)) in config.read_text()
    config.write_text(config.read_text().replace(str(original(name)), str(tmp_path / "gone")))
    export_checkpoint(moved, out)

    assert gap(moved, out, name) < 1e-4
    # These families have several spellings, and nothing then says which one the source had.
    if name.split("-")[0] in ("gemma3", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe"):
        assert all_values(out).equal(all_values(original(name)))
    else:
        assert_same_tensors(out, original(name))
