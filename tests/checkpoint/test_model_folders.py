"""Steps and other saves as folders that transformers and PEFT load."""

import json
import shutil

import pytest

import trainio
from support import adapters, cli, cli_report, models, oracle
from support.hub import Hub
from trainio import checkpoint

torch, transformers, peft = oracle("torch"), oracle("transformers"), oracle("peft")
ALL_MODELS = models.MODELS | models.RECENT_MODELS
QUICK = ["llama-tied-padded", "mixtral", "gpt2", "bert", "gemma3"]
# These folders are edited after transformers has saved them.
EDITED = ("-mtp", "-published", "-stacked", "kimi_k2")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def save_step(folder, state):
    with checkpoint.Run(folder) as run:
        run.save(1, state)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model("llama", tmp_path_factory.mktemp("base"))


@pytest.fixture
def weights(base):
    return models.tensors_in(base)


def convert_tree(tree, tmp_path, **options):
    torch.save(tree, tmp_path / "save.pt")
    return checkpoint.convert(tmp_path / "save.pt", tmp_path / "out", overwrite=True, **options)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.full("checkpoint"))
        for name in ALL_MODELS
        if not name.endswith(EDITED)
    ],
)
def test_a_step_and_a_sharded_save_give_what_save_pretrained_writes(name, dcp, tmp_path):
    class_name, settings = ALL_MODELS[name]
    kind = getattr(transformers, class_name)
    model = models.randomise(kind(kind.config_class(**json.loads(json.dumps(settings)))))
    save_step(tmp_path / "run", {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    model.save_pretrained(base := tmp_path / "base")
    # Torch stores a tie as two tensors.
    dcp.save({"model": model.state_dict(), "step": 1}, checkpoint_id=tmp_path / "dcp", no_dist=True)

    assert checkpoint.convert(tmp_path / "run", tmp_path / "a").left_out == ["optimizer"]
    assert checkpoint.convert(tmp_path / "dcp", tmp_path / "b", config=base).left_out == ["step"]
    for folder in (tmp_path / "a", tmp_path / "b"):
        models.assert_same_tensors(folder, base)
        assert config_in(folder) == config_in(base)
        assert {it.name for it in folder.glob("[!.]*")} == {it.name for it in base.iterdir()}
    models.load_model(tmp_path / "a")


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.module.", "state_dict.model.", "app.model.", "policy."]
)
@pytest.mark.parametrize("name", ["llama", "llama-tied-padded"])
def test_wrappers_and_training_state_are_taken_off(name, prefix, tmp_path):
    base = models.save_model(name, tmp_path / "base")
    tree = {
        prefix + key.replace(".mlp", "._checkpoint_wrapped_module.mlp"): it
        for key, it in models.tensors_in(base).items()
    }
    state = {"optimizer": {"model.embed_tokens.weight": torch.ones(2)}, "epoch": 3}
    assert convert_tree(tree | state, tmp_path, config=base).left_out == ["epoch", "optimizer"]
    models.assert_same_tensors(tmp_path / "out", base)
    assert (tmp_path / "out" / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 100}, "`vocab_size` is 100"),
        ({"hidden_size": 64}, "`hidden_size` is 64"),
        ({"intermediate_size": 7}, "`intermediate_size` is 7"),
        ({"num_key_value_heads": 4}, "`num_key_value_heads` is 4"),
        ({"num_hidden_layers": 1}, "they have `model.layers"),
        ({"num_hidden_layers": 2**62}, "they have no `model.layers"),
        ({"model_type": "qwen3"}, "no `model.layers.0.self_attn.q_norm.weight`"),
        ({"attention_bias": True}, "no `model.layers.0.self_attn.q_proj.bias`"),
        ({"model_type": None}, "not a config of transformers"),
    ],
)
def test_the_config_of_another_model_is_refused(changes, cause, base, weights, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(config_in(base) | changes))
    with pytest.raises(trainio.DataError, match=cause):
        convert_tree(weights, tmp_path, config=tmp_path / "other.json")
    assert not (tmp_path / "out").exists()


def test_a_missing_head_is_refused_and_a_further_one_can_be_excluded(base, weights, tmp_path):
    tree = {f"module.{name}": it for name, it in (weights | {"v_head.bias": torch.ones(1)}).items()}
    assert "no place for `v_head`" in convert_tree(tree, tmp_path, config=base).notes[0]
    convert_tree(tree, tmp_path, config=base, exclude="v_head")
    models.assert_same_tensors(tmp_path / "out", base)
    convert_tree(tree, tmp_path, config=base, exclude=["module.v_head", "lm_head"])
    del weights["lm_head.weight"]
    models.assert_same_tensors(tmp_path / "out", weights)
    with pytest.raises(trainio.DataError, match=r"no `lm_head\.weight`"):
        convert_tree(weights, tmp_path, config=base)


def test_a_head_that_differs_from_its_tie_is_kept(base, weights, tmp_path):
    (tmp_path / "tied.json").write_text(json.dumps(config_in(base) | {"tie_word_embeddings": True}))
    report = convert_tree(weights, tmp_path, config=tmp_path / "tied.json")
    assert "`tie_word_embeddings` is false" in report.notes[0]
    models.assert_same_tensors(models.load_model(tmp_path / "out").state_dict(), weights)


def test_the_config_names_the_type_that_loses_nothing(base, weights, tmp_path):
    half = {name: it.bfloat16() for name, it in weights.items()}
    master = half | {"lm_head.weight": weights["lm_head.weight"]}
    for tree, dtype, named in [
        (half, None, "bfloat16"),
        (master, None, "float32"),
        (master, "fp16", "float16"),
    ]:
        convert_tree(tree, tmp_path, config=base, dtype=dtype)
        assert config_in(tmp_path / "out")["dtype"] == named


def test_the_saves_own_tokenizer_stays_and_the_trainers_files_do_not(base, weights, dcp, tmp_path):
    save = tmp_path / "checkpoint-5"
    dcp.save({"model": weights}, checkpoint_id=save / "pytorch_model_fsdp_0", no_dist=True)
    (save / "trainer_state.json").write_text("{}")
    (save / "tokenizer.json").write_text('{"own": true}')
    cli_report("convert", tmp_path, tmp_path / "out", "--config", base)
    files = {it.name for it in (tmp_path / "out").glob("[!.]*")}
    assert files == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert (tmp_path / "out" / "tokenizer.json").read_text() == '{"own": true}'


def test_a_config_on_the_hub_comes_without_its_weights(base, weights, tmp_path, monkeypatch):
    with Hub(monkeypatch, tmp_path) as hub:
        hub.add("org/base", base)
        convert_tree(weights, tmp_path, config="org/base")
        assert "tokenizer.json" in hub.downloaded() and "model.safetensors" not in hub.downloaded()
    assert config_in(tmp_path / "out") == config_in(base)


def test_bad_options_say_what_is_wrong(base, weights, tmp_path):
    (tmp_path / "empty").mkdir()
    for options, cause in [
        ({"config": tmp_path / "absent"}, "does not exist"),
        ({"config": tmp_path / "empty"}, "has no `config.json`"),
        ({"config": base, "to": "dcp"}, "needs a Hugging Face folder"),
        ({"exclude": "lm"}, "no name starts with `lm`"),
        ({"exclude": ["model", "lm_head"]}, "no tensor to convert"),
    ]:
        with pytest.raises(trainio.TrainioError, match=cause):
            convert_tree(weights, tmp_path, **options)
    step = save_step(tmp_path / "run", {"model": models.load_model(base)}) / "step-000000001"
    with pytest.raises(trainio.UsageError, match="holds its source"):
        checkpoint.convert(step, step, overwrite=True)


def test_exclude_keeps_the_nesting_and_the_other_names(tmp_path):
    one = torch.ones(1)
    torch.save(
        {"a": {"b.c": one, "b.cd": one}, "list": [one, one], "optimizer": 1}, tmp_path / "a.pt"
    )
    prefixes = ["--exclude=a.b.c", "--exclude=list.0", "--exclude=optimizer."]
    cli_report("convert", tmp_path / "a.pt", tmp_path / "b.pt", *prefixes)
    assert torch.load(tmp_path / "b.pt") == {"a": {"b.cd": one}, "list": {1: one}}
    done = cli("convert", tmp_path / "a.pt", tmp_path / "a.pt", "--overwrite", *prefixes)
    assert done.returncode and "would lose" in done.stderr


def test_other_conversions_of_a_step_keep_its_names(base, tmp_path):
    model = models.load_model(base)
    wrapped = torch.nn.ModuleDict({"lm": model, "head": torch.nn.Linear(1, 1)})
    run = save_step(tmp_path / "run", {"policy": model, "critic": wrapped})
    for at, (options, name) in enumerate(
        [
            ({}, "policy.lm_head.weight"),
            ({"to": "torch", "select": "policy"}, "lm_head.weight"),
            ({"select": "policy.model"}, "norm.weight"),
            ({"select": "policy", "strip_prefix": "model"}, "norm.weight"),
            ({"select": "critic"}, "head.bias"),
        ]
    ):
        checkpoint.convert(run, out := tmp_path / str(at), **options)
        assert name in checkpoint.open(out) and not (out / "config.json").exists()
    checkpoint.convert(run, tmp_path / "out", select="critic.lm")
    models.assert_same_tensors(tmp_path / "out", base)


def test_a_steps_only_transformers_model_is_not_taken_for_all_its_weights(base, tmp_path):
    teacher = models.load_model(base)
    run = save_step(tmp_path / "run", {"teacher": teacher, "model": torch.nn.Linear(1, 1)})
    report = checkpoint.convert(run, tmp_path / "both")
    assert {"model.bias", "teacher.lm_head.weight"} <= set(checkpoint.open(tmp_path / "both"))
    assert any("`select` it: `teacher`" in note for note in report.notes)

    adam = torch.optim.Adam(teacher.parameters())
    teacher.lm_head.weight.sum().backward()
    adam.step()
    run = save_step(tmp_path / "alone", {"policy": teacher, "adam": [adam]})
    assert checkpoint.convert(run, tmp_path / "out").left_out == ["adam"]
    models.assert_same_tensors(tmp_path / "out", teacher.state_dict())


def test_a_step_that_makes_no_folder_still_gives_its_tensors(base, tmp_path):
    pruned = models.load_model(base)
    del pruned.model.layers[1:]
    loha = peft.get_peft_model(models.load_model(base), peft.LoHaConfig(target_modules=["q_proj"]))
    for at, (model, cause) in enumerate([(pruned, "num_hidden_layers"), (loha, "`LOHA`")]):
        run = save_step(tmp_path / f"run{at}", {"model": model})
        for select, below in [(None, "model"), ("model", None)]:
            out = tmp_path / f"{at}-{select}"
            assert cause in checkpoint.convert(run, out, select=select).notes[0]
            assert set(checkpoint.open(out, select=below)) == set(model.state_dict())
            assert not (out / "config.json").exists()
        with pytest.raises(trainio.TrainioError, match=cause):
            checkpoint.convert(run, tmp_path / "refused", config=base)


def test_a_detector_keeps_the_heads_beside_its_body(tmp_path):
    names = ["model.backbone.conv.weight", "model.decoder.norm.weight", "bbox_predictor.weight"]
    weights = {name: torch.ones(2) for name in names}
    transformers.PretrainedConfig().to_json_file(config := tmp_path / "config.json")
    models.edit_json(config, model_type="detr", architectures=["DetrForObjectDetection"])
    for prefix in ("", "model."):
        convert_tree({prefix + name: it for name, it in weights.items()}, tmp_path, config=config)
        assert set(checkpoint.open(tmp_path / "out")) == set(names)


ADAPTERS = {
    "plain": ("LlamaForCausalLM", {}, {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "dora": ("LlamaForCausalLM", {}, {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
    "biases": ("Qwen2ForCausalLM", {"num_key_value_heads": 2}, {"bias": "lora_only"}),
    "tokens": (
        "LlamaForCausalLM",
        {"tie_word_embeddings": True},
        {"trainable_token_indices": [4, 9]},
    ),
    "experts": ("MixtralForCausalLM", {"num_key_value_heads": 2}, {"target_modules": "all-linear"}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_step_of_a_peft_model_gives_its_adapter_and_merges(name, tmp_path):
    architecture, settings, lora = ADAPTERS[name]
    base = adapters.save_model(tmp_path / "base", architecture, **settings)
    tuned = peft.get_peft_model(
        adapters.load_model(base, architecture), peft.LoraConfig(r=2, **lora)
    )
    adapters.shake((it for it in tuned.parameters() if it.requires_grad), 0.1)
    run = save_step(tmp_path / "run", {"model": tuned})
    tuned.save_pretrained(tmp_path / "expected")

    checkpoint.convert(run, tmp_path / "adapter")
    models.assert_same_tensors(tmp_path / "adapter", tmp_path / "expected")
    ours, theirs = (
        peft.PeftConfig.from_pretrained(tmp_path / it) for it in ("adapter", "expected")
    )
    # PEFT writes a set in any order.
    theirs.target_parameters = theirs.target_parameters and sorted(theirs.target_parameters)
    assert ours == theirs
    for source in (base, run):
        checkpoint.convert(source, out := tmp_path / f"merged-{source.name}", merge_adapter=run)
        merged = adapters.outputs(adapters.load_model(out, architecture))
        assert (merged - adapters.outputs(tuned)).abs().max() < 1e-4


def test_an_adapter_has_the_resized_and_the_unfrozen_weights(tmp_path):
    base = adapters.save_model(tmp_path / "base")
    model = adapters.load_model(base)
    model.resize_token_embeddings(70, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2))
    model.model.norm.requires_grad_()
    adapters.shake((it for it in tuned.parameters() if it.requires_grad), 0.1)
    run = save_step(tmp_path / "run", {"model": tuned})
    checkpoint.convert(base, tmp_path / "merged", merge_adapter=run)
    merged = adapters.outputs(adapters.load_model(tmp_path / "merged"))
    assert (merged - adapters.outputs(tuned)).abs().max() < 1e-4


def test_another_save_of_a_peft_model_needs_the_adapters_config(base, tmp_path):
    tuned = peft.get_peft_model(models.load_model(base), peft.IA3Config())
    tuned.save_pretrained(expected := tmp_path / "expected")
    with pytest.raises(trainio.DataError, match=r"has no `adapter_config\.json`"):
        convert_tree({"module": tuned.state_dict()}, tmp_path, config=base)
    convert_tree({"module": tuned.state_dict()}, tmp_path, config=expected / "adapter_config.json")
    models.assert_same_tensors(tmp_path / "out", expected)


def test_merging_into_the_save_itself_keeps_unfrozen_weights(base, tmp_path):
    tuned = peft.get_peft_model(model := models.load_model(base), peft.LoraConfig(r=2))
    model.model.norm.requires_grad_()
    adapters.shake((it for it in tuned.parameters() if it.requires_grad), 0.1)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    convert_tree({"module": tuned.state_dict()}, tmp_path, config=base, merge_adapter=adapter)
    merged = adapters.outputs(models.load_model(tmp_path / "out"))
    assert (merged - adapters.outputs(tuned)).abs().max() < 1e-4


def test_an_adapter_with_unknown_parts_is_refused(base, tmp_path):
    for at, (kind, cause) in enumerate([(peft.LoHaConfig, "`LOHA`"), (peft.LoraConfig, "variant")]):
        tuned = peft.get_peft_model(models.load_model(base), kind(target_modules=["q_proj"]))
        tuned.peft_config["default"].save_pretrained(config := tmp_path / str(at))
        odd = "base_model.model.model.layers.0.self_attn.q_proj.lora_gate.default"
        with pytest.raises(trainio.UnsupportedError, match=cause):
            convert_tree(tuned.state_dict() | {odd: torch.ones(1)}, tmp_path, config=config)


def test_import_takes_the_newest_step_of_a_trainers_folder(base, tmp_path):
    shutil.copytree(base, tmp_path / "output" / "checkpoint-10")
    models.save_model("qwen2", tmp_path / "output" / "checkpoint-9")
    (tmp_path / "output" / "checkpoint-11").mkdir()
    report = cli_report("import", tmp_path / "output", "--to", "megatron", "-o", tmp_path / "a")
    assert any("passed over `checkpoint-11`" in note for note in report["notes"])
    cli_report("export", tmp_path / "a", "-o", tmp_path / "back")
    models.assert_same_tensors(tmp_path / "back", base)
