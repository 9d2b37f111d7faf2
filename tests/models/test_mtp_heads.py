"""A multi-token prediction head is kept, dropped or copied, and never lost in silence."""

import json
import shutil

import pytest

from support.models import assert_same_tensors, edit_json, save_model, save_tensors, tensors_in
from trainio.connectors import export_checkpoint, import_checkpoint
from trainio.errors import TrainioError, UsageError

# Each model, and the start of the names of its head's tensors.
HEADS = {
    "deepseek_v3-mtp": "model.layers.3.",
    "qwen3_5_moe-stacked": "mtp.",
    "qwen3_next-mtp": "mtp.",
    "nemotron_h-mtp": "mtp.",
}
every_head = pytest.mark.parametrize("name", HEADS)


def without_head(folder, name):
    return {key: it for key, it in tensors_in(folder).items() if not key.startswith(HEADS[name])}


def num_announced(folder):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    return text.get("num_nextn_predict_layers", 0) + text.get("mtp_num_hidden_layers", 0)


@every_head
def test_an_export_drops_the_head_on_request(original, name):
    imported = import_checkpoint(original(name), to="bridge")
    report = export_checkpoint(imported.path, mtp="drop")

    assert_same_tensors(report.path, without_head(original(name), name))
    assert report.left_out and all(key.startswith("mtp.") for key in report.left_out)
    assert (num_announced(report.path), num_announced(export_checkpoint(imported.path).path)) == (
        0,
        1,
    )


@every_head
def test_a_head_that_an_import_dropped_is_missed_and_copied_back(original, name):
    source = original(name)
    imported = import_checkpoint(source, to="bridge", mtp="drop")
    assert set(imported.left_out) == set(tensors_in(source)) - set(without_head(source, name))

    bare = export_checkpoint(imported.path)
    assert_same_tensors(bare.path, without_head(source, name))
    assert "the original model has an MTP head" in str(bare.notes)
    whole = export_checkpoint(imported.path, mtp="copy", config=source)
    assert_same_tensors(whole.path, source)
    assert num_announced(whole.path) == 1


def test_a_copied_head_repeats_the_trained_embedding_and_is_in_the_cache_key(original, tmp_path):
    source = original("deepseek_v3-mtp")
    imported = import_checkpoint(source, to="bridge")
    base = shutil.copytree(source, tmp_path / "base")
    export_checkpoint(imported.path, mtp="copy", config=base)
    save_tensors({name: it + 1 for name, it in tensors_in(source).items()}, base)
    found = tensors_in(export_checkpoint(imported.path, mtp="copy", config=base).path)

    for name, origin in [("eh_proj", base), ("embed_tokens", source)]:
        key = f"model.layers.3.{name}.weight"
        assert found[key].equal(tensors_in(origin)[key])


def test_a_copied_head_has_the_type_and_the_row_order_of_the_rest(tmp_path):
    source = save_model("deepseek_v3-mtp", tmp_path / "source", rope_interleave=False)
    whole = import_checkpoint(source, to="bridge", dtype="bf16").path
    bare = import_checkpoint(source, tmp_path / "bare", to="bridge", dtype="bf16", mtp="drop").path
    (bare / "iter_0000000" / "tokenizer" / "config.json").unlink()
    copied = export_checkpoint(bare, mtp="copy", config=source).path
    assert_same_tensors(copied, export_checkpoint(whole).path)


def test_a_head_that_the_config_only_announces_is_noted(original, tmp_path):
    source = shutil.copytree(original("deepseek_v3"), tmp_path / "source")
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    imported = import_checkpoint(source, to="bridge")
    report = export_checkpoint(imported.path)
    assert "announces an MTP head" in str(imported.notes) and "MTP" not in str(report.notes)
    assert num_announced(report.path) == 0


def test_a_head_with_an_embedding_of_its_own_is_refused(original, tmp_path):
    source = shutil.copytree(original("deepseek_v3-mtp"), tmp_path / "source")
    tensors = tensors_in(source)
    tensors["model.layers.3.embed_tokens.weight"][0] += 1
    save_tensors(tensors, source)
    with pytest.raises(TrainioError, match=r"(?s)embed_tokens.weight` differs.*drop"):
        import_checkpoint(source, to="bridge")


def test_copying_needs_a_model_with_a_head(original):
    imported = import_checkpoint(original("deepseek_v3"), to="bridge")
    with pytest.raises(UsageError, match="needs the model that has the head"):
        export_checkpoint(imported.path, mtp="copy")
    with pytest.raises(TrainioError, match="has no MTP head"):
        export_checkpoint(imported.path, mtp="copy", config=original("deepseek_v3"))
    with pytest.raises(UsageError, match="an option of `export`"):
        import_checkpoint(original("deepseek_v3"), to="bridge", mtp="copy")
