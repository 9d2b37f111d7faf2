"""Import then export gives the original back, whatever its spelling was."""

import json
import shutil

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, cli, cli_report, hub_folder, oracle
from support.models import (
    MODELS,
    RECENT_MODELS,
    VOCAB_SIZE,
    assert_same_tensors,
    edit_json,
    load_model,
    logits_of,
    save_model,
    tensors_in,
)
from trainio.connectors import export_checkpoint, import_checkpoint

torch, transformers = oracle("torch"), oracle("transformers")
save_file = oracle("safetensors.torch").save_file

# What a framework has no counterpart for, with the words that refuse it.
REFUSED = {
    ("bert", "bridge"): "normalises after each residual",
    ("bert", "megatron"): "normalises after each residual",
    ("qwen2-windowed", "nemo"): "`window_layers`",
    ("qwen3_moe-mixed", "nemo"): "all layers alike",
}


def round_trip(source, folder, to="nemo", **options):
    imported = import_checkpoint(source, folder / "imported", to=to, **options)
    export_checkpoint(imported.path, folder / "out")
    return folder / "out"


def with_tensors(source, folder, tensors):
    shutil.copytree(source, folder)
    save_file({name: it.clone() for name, it in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("to", ["nemo", "bridge", "megatron"])
@pytest.mark.parametrize("name", MODELS)
def test_every_family_comes_back_bit_for_bit(original, tmp_path, name, to):
    source = original(name)
    if (name, to) in REFUSED:
        with pytest.raises(trainio.errors.UnsupportedError, match=REFUSED[name, to]):
            round_trip(source, tmp_path, to)
        return
    out = round_trip(source, tmp_path, to)

    assert_same_tensors(out, source)
    before, after = load_model(source), load_model(out)
    assert type(after) is type(before) and logits_of(after).equal(logits_of(before))
    assert after.config.max_position_embeddings == before.config.max_position_embeddings
    for file in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        if (source / file).exists():
            assert (out / file).read_bytes() == (source / file).read_bytes()


def test_every_family_has_a_model_here():
    models = MODELS | RECENT_MODELS
    classes = [getattr(transformers, name).config_class for name, _ in models.values()]
    assert {it.model_type for it in classes} == set(trainio.connectors.families())


def test_the_vocabulary_is_padded_with_zeros_and_trimmed_again(original, tmp_path):
    """Bridge's report 625: exported embeddings kept their padding."""
    report = import_checkpoint(original("llama-tied-padded"), tmp_path / "in")
    rows = trainio.checkpoint.open(tmp_path / "in")["module.embedding.word_embeddings.weight"]
    assert (report.vocab_size, report.padded_vocab_size % 128) == (VOCAB_SIZE + 3, 0)
    assert rows.shape[0] == report.padded_vocab_size
    assert not rows.numpy()[VOCAB_SIZE + 3 :].any()

    assert export_checkpoint(tmp_path / "in", tmp_path / "out").vocab_size == VOCAB_SIZE + 3


def test_both_specs_find_their_norm_names_and_extra_states(original, tmp_path):
    """Megatron's report 6270: a converted MoE model failed under Transformer Engine."""
    import_checkpoint(original("qwen3_moe"), tmp_path / "in", to="megatron")
    reader = oracle("torch.distributed.checkpoint").FileSystemReader(tmp_path / "in" / "release")
    keys = set(reader.read_metadata().state_dict_metadata)
    assert keys >= {
        "decoder.layers.pre_mlp_layernorm.weight",
        "decoder.layers.mlp.linear_fc1.layer_norm_weight",
        "decoder.layers.pre_mlp_layernorm._extra_state/shard_1_2",
        "decoder.layers.self_attention.q_layernorm._extra_state/shard_0_2",
        "decoder.layers.self_attention.core_attention._extra_state/shard_0_2",
        "decoder.layers.mlp.experts.experts.linear_fc2._extra_state/shard_1.3_2.4",
        "decoder.final_layernorm._extra_state/shard_0_1",
    }


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_experts_in_one_tensor_import_as_those_apart(original, tmp_path, name):
    in_memory = load_model(original(name)).state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in in_memory
    source = with_tensors(original(name), tmp_path / "fused", in_memory)
    assert_same_tensors(round_trip(source, tmp_path), original(name))


def test_an_old_gpt2_file_has_no_prefix_and_has_masks(original, tmp_path):
    tensors = {k.removeprefix("transformer."): it for k, it in tensors_in(original("gpt2")).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 64, 64)
    source = with_tensors(original("gpt2"), tmp_path / "old", tensors)
    assert import_checkpoint(source, tmp_path / "in").left_out == ["h.0.attn.bias"]
    assert_same_tensors(round_trip(source, tmp_path), original("gpt2"))


@pytest.mark.parametrize("task", ["Model", "ForMaskedLM", "ForNextSentencePrediction"])
def test_bert_keeps_the_heads_that_it_has(original, tmp_path, task):
    model = getattr(transformers, f"Bert{task}").from_pretrained(original("bert"))
    model.save_pretrained(tmp_path / "source")
    out = round_trip(tmp_path / "source", tmp_path, tokenizer=EXAMPLE_TOKENIZER)
    again = load_model(out)
    assert type(again) is type(model) and logits_of(again).equal(logits_of(model.eval()))


def test_shards_and_torch_files_import_alike(original, tmp_path):
    model = load_model(original("llama-tied-padded"))
    model.save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    model.config.save_pretrained(tmp_path / "pickle")
    torch.save(model.state_dict(), tmp_path / "pickle" / "pytorch_model.bin")
    for name in ("shards", "pickle"):
        out = round_trip(tmp_path / name, tmp_path / f"{name}-work")
        assert_same_tensors(out, original("llama-tied-padded"))


def test_casts_round_as_torch_does_and_shards_load(original, tmp_path):
    expected = {name: it.bfloat16() for name, it in tensors_in(original("gpt2")).items()}
    assert_same_tensors(round_trip(original("gpt2"), tmp_path, dtype="bf16"), expected)

    imported = import_checkpoint(original("gpt2")).path
    out = tmp_path / "late"
    cli_report("export", imported, "-o", out, "--dtype", "bf16", "--max-shard-size", "20KB")
    assert_same_tensors(out, expected)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("name", MODELS)
def test_a_cast_gives_the_types_that_transformers_loads(original, tmp_path, name, flag, dtype):
    source, to = original(name), "nemo" if name == "bert" else "bridge"
    model = getattr(transformers, MODELS[name][0]).from_pretrained(source, dtype=dtype)
    model.save_pretrained(tmp_path / "expected")
    expected = tensors_in(tmp_path / "expected")

    early = import_checkpoint(source, to=to, dtype=flag)
    late = export_checkpoint(import_checkpoint(source, to=to), dtype=flag)
    assert_same_tensors(export_checkpoint(early).path, expected)
    assert_same_tensors(late.path, expected)
    for report in (early, late):
        assert {name for name, _ in report.kept} == {
            k for k, it in expected.items() if it.dtype != dtype
        }


def test_a_tokenizer_and_a_template_can_be_given(original, tmp_path):
    source = shutil.copytree(
        original("llama"),
        tmp_path / "bare",
        ignore=shutil.ignore_patterns("tokenizer*", "chat*", "generation*"),
    )
    report = import_checkpoint(source, tmp_path / "in", to="megatron")
    assert any("no tokenizer" in note for note in report.notes)
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")

    options = {"tokenizer": EXAMPLE_TOKENIZER, "chat_template": tmp_path / "own.jinja"}
    export_checkpoint(tmp_path / "in", tmp_path / "out", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "Hi!"
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == 2


def test_keys_that_do_not_shape_the_model_come_back(original, tmp_path):
    source = shutil.copytree(original("mistral"), tmp_path / "source")
    edit_json(source / "config.json", eos_token_id=[2, 5], own_remark="kept", sliding_window=None)
    config = json.loads((round_trip(source, tmp_path, "megatron") / "config.json").read_text())
    assert (config["model_type"], config["eos_token_id"]) == ("mistral", [2, 5])
    assert config["own_remark"] == "kept"


def trained_in_megatron(source, folder, **args):
    """Megatron's saves hold no tokenizer or config, and `args` names the tokenizer."""
    start = import_checkpoint(source, folder / "start", to="megatron").path / "release"
    step = folder / "run/iter_0000010"
    shutil.copytree(start, step, ignore=shutil.ignore_patterns("tokenizer"))
    common = torch.load(step / "common.pt", weights_only=False)
    vars(common["args"]).update({"tokenizer_model": str(start / "tokenizer")} | args)
    torch.save(common, step / "common.pt")
    return step.parent


def test_the_configs_beside_a_named_tokenizer_come_back(original, tmp_path):
    source = shutil.copytree(original("llama-tied-padded"), tmp_path / "source")
    edit_json(source / "generation_config.json", eos_token_id=[2, 5], do_sample=True, top_k=7)
    (source / "tokenizer.model").write_bytes(b"for other programs")
    out = export_checkpoint(trained_in_megatron(source, tmp_path, vocab_size=None)).path
    assert_same_tensors(out, source)
    for name in ("generation_config.json", "tokenizer.model"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_the_configs_of_another_model_are_not_taken(original, tmp_path):
    other = shutil.copytree(original("llama"), tmp_path / "other")
    edit_json(other / "config.json", hidden_size=64, own_remark="not ours")
    lengths = {"seq_length": 8192, "max_position_embeddings": 8192}
    run = trained_in_megatron(original("llama-3"), tmp_path, tokenizer_model=str(other), **lengths)
    report = export_checkpoint(run)
    assert not hasattr(load_model(report.path).config, "own_remark")
    assert "no generation config" in str(report.notes)


def test_a_small_tokenizer_cuts_no_trained_rows(tmp_path):
    source = save_model("llama", tmp_path / "source", vocab_size=1840)
    args = {"tokenizer_model": str(EXAMPLE_TOKENIZER), "vocab_size": None}
    assert_same_tensors(
        export_checkpoint(trained_in_megatron(source, tmp_path, **args)).path, source
    )


def test_dropped_tokens_at_full_experts_are_noted(original, tmp_path):
    run = trained_in_megatron(original("mixtral"), tmp_path, moe_expert_capacity_factor=0.5)
    assert "`moe_expert_capacity_factor`" in str(export_checkpoint(run).notes)


def test_the_end_token_follows_a_given_tokenizer(original, tmp_path):
    tokenizer = shutil.copytree(EXAMPLE_TOKENIZER, tmp_path / "tokenizer")
    last = json.loads((tokenizer / "tokenizer.json").read_text())["added_tokens"][-1]
    edit_json(tokenizer / "tokenizer_config.json", eos_token=last["content"])
    for out in (
        export_checkpoint(import_checkpoint(original("llama")), tokenizer=tokenizer).path,
        round_trip(original("llama"), tmp_path, tokenizer=tokenizer),
    ):
        for name in ("config.json", "generation_config.json"):
            assert json.loads((out / name).read_text())["eos_token_id"] == last["id"]


def test_a_copy_or_an_export_named_like_a_step_is_no_step(original, tmp_path):
    run = trained_in_megatron(original("llama"), tmp_path)
    other = import_checkpoint(original("qwen2"), to="megatron").path / "release"
    shutil.copytree(other, run / "iter_0000010.old")
    for name in ("iter_0000010_hf", "step=10", "again"):
        assert export_checkpoint(run, run / name).family == "llama"


def test_a_hub_snapshot_is_imported_only_once_it_is_whole(original, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    snapshot = tmp_path / "models--org--model/snapshots" / ("a" * 40)
    shutil.copytree(original("llama"), snapshot, ignore=shutil.ignore_patterns("tokenizer*"))
    uri = f"hf://org/model@{snapshot.name}"
    with pytest.raises(trainio.errors.NotFoundError, match="tokenizer"):
        import_checkpoint(uri)
    shutil.copytree(EXAMPLE_TOKENIZER, snapshot, dirs_exist_ok=True)
    (snapshot / ".gitattributes").touch()
    report = import_checkpoint(uri)
    assert (report.path / "context/nemo_tokenizer/tokenizer.json").exists()

    trainio.checkpoint.convert(uri, tmp_path / "by python")
    cli_report("convert", uri, tmp_path / "by command")
    for name in ("by python", "by command"):
        assert_same_tensors(tmp_path / name, original("llama"))


def test_a_step_is_chosen_by_the_tracker_or_by_number(original, tmp_path):
    run = tmp_path / "run"
    for step, name in [(10, "llama"), (20, "qwen2"), (30, "qwen3")]:
        imported = import_checkpoint(original(name), to="bridge").path
        shutil.copytree(f"{imported}/iter_0000000", run / f"iter_{step:07}")
    (run / "latest_checkpointed_iteration.txt").write_text("20\n")

    assert cli_report("export", run, "-o", tmp_path / "a")["family"] == "qwen2"
    assert cli_report("export", run, "--step", 10, "-o", tmp_path / "b")["family"] == "llama"
    assert "`10`, `20`, `30`" in cli("export", run, "--step", 15, "-o", tmp_path / "c").stderr


def test_the_newest_finished_nemo_step_is_chosen(original, tmp_path):
    run = tmp_path / "checkpoints"
    for step, name in [(9, "llama"), (19, "qwen2"), (109, "qwen3")]:
        folder = run / f"model--val_loss=1.00-step={step}-consumed_samples=8.0"
        shutil.copytree(import_checkpoint(original(name)).path, folder)
    folder.with_name(f"{folder.name}-unfinished").touch()

    report = cli_report("export", run, "-o", tmp_path / "out")
    assert (report["family"], report["step"]) == ("qwen2", 19)
    assert any("unfinished" in note for note in report["notes"])


def test_a_rerun_is_a_quick_success_and_other_content_needs_overwrite(original, tmp_path):
    imports = [import_checkpoint(original(name)).path for name in ("llama", "mistral")]
    export = ["export", imports[0], "-o", tmp_path / "out"]
    assert [cli_report(*export)["cached"] for _ in range(2)] == [False, True]
    for other in (["export", imports[1], "-o", tmp_path / "out"], [*export, "--dtype", "bf16"]):
        assert "--overwrite" in cli(*other).stderr
    assert cli_report(*export, "--dtype", "bf16", "--overwrite")["dtype"] == "bfloat16"


def test_one_changed_weight_is_another_source(original, tmp_path):
    tensors = tensors_in(original("llama"))
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] += 1
    changed = with_tensors(original("llama"), tmp_path / "changed", tensors)
    for source in (original("llama"), changed):
        import_checkpoint(source, tmp_path / "in", overwrite=True)
        done = cli("export", tmp_path / "in", "-o", tmp_path / "out")
    assert done.returncode == 1 and "--overwrite" in done.stderr


@pytest.mark.full("connect")
def test_the_published_bert_spells_its_norms_gamma_and_beta(tmp_path):
    source = hub_folder("google-bert/bert-base-uncased", weights=True)
    expected = transformers.BertForPreTraining.from_pretrained(source).eval()
    out = round_trip("hf://google-bert/bert-base-uncased", tmp_path)
    assert logits_of(load_model(out)).equal(logits_of(expected))
    assert transformers.AutoTokenizer.from_pretrained(out)("Hi").input_ids == [101, 7632, 102]


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "qwen3"])
def test_diff_finds_a_round_trip_equal(original, tmp_path, name):
    cli_report("import", original(name), "--to", "bridge", "-o", tmp_path / "start")
    cli_report("export", tmp_path / "start", "-o", tmp_path / "back")
    assert cli_report("diff", original(name), tmp_path / "back")["equal"]
