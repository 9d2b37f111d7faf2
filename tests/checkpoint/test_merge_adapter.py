"""`convert --merge-adapter`, against the logits of PEFT running the adapter unmerged."""

import json
import os
import shutil

import pytest

from support import EXAMPLE_TOKENIZER, SMOLLM2, cli, cli_report, hub_folder, oracle
from support.adapters import load_model, outputs, peft, save_adapter, save_model, shake, torch
from support.hub import Hub
from trainio import checkpoint
from trainio.errors import DataError, ExistsError, NotFoundError, UnsupportedError, UsageError

safetensors = oracle("safetensors.torch")
LLAMA, GPT2, BERT = "LlamaForCausalLM", "GPT2LMHeadModel", "BertForMaskedLM"
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
ALL, ENDS = {"target_modules": "all-linear"}, ["embed_tokens", "lm_head"]
EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"]}
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"]}
KEPT_TIED = {"ensure_weight_tying": True}
PATTERNS = {
    "rank_pattern": {
        "layers.1.self_attn.q_proj": 2,
        "q_proj": 7,
        r"^model\.layers\.0\..*up_proj": 3,
    },
    "alpha_pattern": {"proj": 99, "down_proj": 20, "layers.0.self_attn.(k|v)_proj": 1.5},
}
# The architecture, its config, the adapter's config, and whether the result's head is tied.
CASES = {
    "lora": (LLAMA, {}, ALL, False),
    "rslora": (LLAMA, {}, ALL | {"use_rslora": True}, False),
    "dora": (LLAMA, BIASED, ALL | {"use_dora": True}, False),
    "patterns": (LLAMA, {}, ALL | PATTERNS, False),
    "patterns, rslora, dora": (
        LLAMA,
        {},
        ALL | PATTERNS | {"use_rslora": True, "use_dora": True},
        False,
    ),
    "some layers": (LLAMA, TIED, {"layers_to_transform": [1], "layers_pattern": "layers"}, True),
    "look-around": (LLAMA, {}, {"target_modules": r"^(?!.*mlp).*_proj"}, False),
    "mica": (LLAMA, {}, {"init_lora_weights": "mica"}, False),
    "orthogonal": (LLAMA, {}, {"init_lora_weights": "orthogonal"}, False),
    "embeddings": (LLAMA, {}, {"target_modules": ENDS}, False),
    "embeddings, dora": (LLAMA, {}, {"target_modules": ENDS, "use_dora": True}, False),
    "tied embedding": (LLAMA, TIED, EMBEDDING, False),
    "tied head": (LLAMA, TIED, {"target_modules": ["lm_head"]}, False),
    "tied, both": (LLAMA, TIED, {"target_modules": ENDS}, False),
    "kept tied": (LLAMA, TIED, EMBEDDING | KEPT_TIED, True),
    "saved": (LLAMA, {}, {"modules_to_save": [*ENDS, "norm", "mlp"]}, False),
    "saved embedding": (LLAMA, TIED, {"modules_to_save": ["embed_tokens"]}, False),
    "saved head": (LLAMA, TIED, {"modules_to_save": ["lm_head"]}, False),
    "saved, kept tied": (LLAMA, TIED, {"modules_to_save": ["embed_tokens"]} | KEPT_TIED, True),
    "resized": (LLAMA, {}, {"vocab_size": 70, "modules_to_save": ENDS}, False),
    "resized, tied": (LLAMA, TIED, {"vocab_size": 70}, True),
    "resized, tied, adapted": (LLAMA, TIED, EMBEDDING | {"vocab_size": 70}, False),
    "all biases": (LLAMA, BIASED, {"bias": "all"}, False),
    "own biases": (LLAMA, BIASED, {"bias": "lora_only", "lora_bias": True}, False),
    "conv1d": (GPT2, {}, CONV1D | {"fan_in_fan_out": True}, True),
    "not tied by that name": (GPT2, {}, CONV1D | {"modules_to_save": ["wte"]} | KEPT_TIED, False),
    "conv1d, dora": (GPT2, {}, CONV1D | {"use_dora": True}, True),
    "conv1d and linear": (GPT2, {}, {"target_modules": ["c_proj", "lm_head", "wpe"]}, False),
    "bert": (BERT, {}, {"target_modules": ["query", "dense"], "bias": "all"}, True),
    "classifier": ("BertForSequenceClassification", {}, {"task_type": "SEQ_CLS"}, True),
}


def merge(folder, output="merged", **options):
    base, adapter = folder / "base", folder / "adapter"
    return checkpoint.convert(base, folder / output, merge_adapter=adapter, **options)


def assert_merged(folder, expected, architecture=LLAMA):
    assert (outputs(load_model(folder, architecture)) - expected).abs().max() < 1e-4


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(path, edit):
    tensors = {name: it.clone() for name, it in safetensors.load_file(path).items()}
    safetensors.save_file(edit(tensors), path, {"format": "pt"})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, save_adapter(folder / "adapter", save_model(folder / "base"))


@pytest.fixture
def pair(saved, tmp_path):
    """A folder with `base` and `adapter`."""
    return shutil.copytree(saved[0], tmp_path / "pair")


@pytest.mark.parametrize(("architecture", "config", "lora", "is_tied"), CASES.values(), ids=CASES)
def test_merged_weights_give_pefts_logits(architecture, config, lora, is_tied, tmp_path):
    base = save_model(tmp_path / "base", architecture, **config)
    expected = save_adapter(tmp_path / "adapter", base, architecture, **lora)
    before = outputs(load_model(base, architecture))
    assert (expected[..., : before.shape[-1]] - before).abs().max() > 1e-2
    assert "has nothing for" not in str(merge(tmp_path).notes)
    assert_merged(tmp_path / "merged", expected, architecture)
    assert load_model(tmp_path / "merged", architecture).config.tie_word_embeddings == is_tied


@pytest.mark.parametrize("targets", [["c_attn", "c_proj"], ["c_attn", "wte"]])
def test_a_checkpoint_without_the_bodys_name(targets, tmp_path):
    """Published GPT-2 is stored so."""
    base = save_model(tmp_path / "base", GPT2)
    edit_tensors(
        base / "model.safetensors",
        lambda all: {name.removeprefix("transformer."): it for name, it in all.items()},
    )
    expected = save_adapter(tmp_path / "adapter", base, GPT2, target_modules=targets)
    merge(tmp_path)
    assert_merged(tmp_path / "merged", expected, GPT2)


def test_an_adapter_of_the_body_alone(tmp_path):
    base = save_model(tmp_path / "base", BERT)
    expected = save_adapter(tmp_path / "adapter", base, "BertModel", bias="lora_only")
    merge(tmp_path)
    assert (outputs(load_model(tmp_path / "merged", BERT).bert) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("use_dora", [False, True])
def test_tensors_of_many_blocks_on_any_number_of_cores(use_dora, tmp_path):
    base = save_model(tmp_path / "base", vocab_size=9001, hidden_size=40)
    expected = save_adapter(tmp_path / "adapter", base, target_modules=ENDS, use_dora=use_dora)
    merge(tmp_path)
    assert_merged(tmp_path / "merged", expected)
    command = ["convert", base, tmp_path / "merged", "--merge-adapter", tmp_path / "adapter"]
    assert cli_report(*command, preexec_fn=use_one_core)["cached"]


def use_one_core():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


@pytest.mark.parametrize(("stored", "asked"), [("bf16", None), ("fp32", "bf16"), ("bf16", "fp16")])
def test_values_are_rounded_once(stored, asked, pair):
    checkpoint.convert(pair / "base", pair / "base", dtype=stored, overwrite=True)
    merge(pair, "exact", dtype="fp32")
    merge(pair, "rounded", dtype=asked)
    exact, rounded = (
        safetensors.load_file(pair / it / "model.safetensors") for it in ("exact", "rounded")
    )
    dtype = torch.float16 if asked == "fp16" else torch.bfloat16
    assert all(torch.equal(exact[name].to(dtype), it) for name, it in rounded.items())
    weight = exact["model.layers.0.self_attn.q_proj.weight"]
    assert (weight != weight.bfloat16()).float().mean() > 0.9


def save_tokenizer(folder, size, added=()):
    tokenizers = oracle("tokenizers")
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(size)}, "w0")
    )
    core.add_special_tokens(list(added))
    oracle("transformers").PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


@pytest.mark.parametrize("kind", ["vocabulary", "added", "named", "vocab.txt", "tokenizer.model"])
def test_a_tokenizer_with_more_ids_than_rows_is_refused(pair, kind):
    adapter = pair / "adapter"
    save_tokenizer(pair / "base", 61)
    if kind == "vocab.txt":
        (adapter / kind).write_text("".join(f"w{i}\n" for i in range(62)))
    elif kind == "named":
        save_tokenizer(adapter, 61)
        edit_json(adapter / "tokenizer_config.json", pad_token="[PAD]")
    elif kind == "tokenizer.model":
        text = iter([" ".join(f"w{i}" for i in range(200))])
        with (adapter / kind).open("wb") as file:
            oracle("sentencepiece").SentencePieceTrainer.train(
                sentence_iterator=text, model_writer=file, vocab_size=62, model_type="bpe"
            )
    else:
        save_tokenizer(adapter, *((61, ["<new>"]) if kind == "added" else (62,)))
    with pytest.raises(DataError, match="62 ids, but the merged model would have 61 rows"):
        merge(pair)
    assert not (pair / "merged").exists()


def test_a_token_that_the_base_has_no_row_for_either_is_no_obstacle(pair):
    for name in ("base", "adapter"):
        save_tokenizer(pair / name, 61, ["<image>"])
    assert "saved with the adapter" in merge(pair).notes[-1]
    save_tokenizer(pair / "adapter", 61, ["<image>", "<new>"])
    with pytest.raises(DataError, match="none for `<new>`"):
        merge(pair, "other")


def test_the_tokenizer_must_fit_the_resized_embedding(tmp_path):
    base = save_model(tmp_path / "base", **TIED)
    save_tokenizer(base, 61)
    save_adapter(tmp_path / "adapter", base, vocab_size=50)
    with pytest.raises(DataError, match="61 ids, but the merged model would have 50 rows"):
        merge(tmp_path)
    save_adapter(tmp_path / "adapter", base, vocab_size=70)
    save_tokenizer(tmp_path / "adapter", 70)
    merge(tmp_path)
    assert len(oracle("transformers").AutoTokenizer.from_pretrained(tmp_path / "merged")) == 70


def test_the_command_with_shards_a_pickle_and_the_adapters_tokenizer(pair, saved):
    base, adapter, merged = pair / "base", pair / "adapter", pair / "merged"
    checkpoint.convert(base, base, max_shard_size="20KB", overwrite=True)
    weights = adapter / "adapter_model.safetensors"
    torch.save(safetensors.load_file(weights), adapter / "adapter_model.bin")
    weights.unlink()
    (base / "tokenizer.model").write_text("the base's")
    save_tokenizer(adapter, 61)
    shutil.copy(EXAMPLE_TOKENIZER / "chat_template.jinja", adapter)

    done = cli("convert", base, merged, "--merge-adapter", adapter)
    assert "4 weights" in done.stdout
    assert "tokenizer is the one that was saved with the adapter" in done.stdout
    assert_merged(merged, saved[1])
    assert (merged / "chat_template.jinja").exists()
    assert not (merged / "tokenizer.model").exists()
    assert merge(pair).cached
    edit_json(adapter / "adapter_config.json", lora_alpha=12)
    with pytest.raises(ExistsError):
        merge(pair)


def test_an_adapter_from_the_hub(pair, saved, monkeypatch):
    with Hub(monkeypatch, pair) as hub:
        hub.add("org/adapter", pair / "adapter")
        checkpoint.convert(pair / "base", pair / "merged", merge_adapter="hf://org/adapter")
    assert_merged(pair / "merged", saved[1])
    assert "README.md" not in hub.downloaded()


def test_an_adapter_tensor_that_matches_nothing_is_an_error(pair):
    """https://github.com/NVIDIA-NeMo/Automodel/issues/1755"""
    module = "base_model.model.model.layers.0.mlp.experts.0.q_proj"
    factors = {"lora_A": torch.ones(4, 32), "lora_B": torch.ones(32, 4)}
    surplus = {f"{module}.{name}.weight": it for name, it in factors.items()}
    surplus["base_model.model.score.weight"] = torch.ones(2, 32)
    edit_tensors(pair / "adapter" / "adapter_model.safetensors", lambda all: all | surplus)
    with pytest.raises(DataError, match=r"no place for 2 tensors: .*experts.*score\.weight"):
        merge(pair)
    assert not (pair / "merged").exists()


@pytest.mark.parametrize(
    ("field", "value", "kind"),
    [
        ("peft_type", "IA3", UnsupportedError),
        ("init_lora_weights", "pissa_niter_4", UnsupportedError),
        ("init_lora_weights", "olora", UnsupportedError),
        ("layer_replication", [[0, 2], [1, 2]], UnsupportedError),
        ("alora_invocation_tokens", [5], UnsupportedError),
        ("trainable_token_indices", [0], DataError),
        ("trainable_token_indices", [-1], DataError),
        ("use_qalora", True, UnsupportedError),
        ("a_field_of_the_future", 0, UnsupportedError),
        ("alpha_pattern", {"(?<!k)_proj": 2}, UnsupportedError),
        ("alpha_pattern", {"q_proj": "big"}, DataError),
        ("r", 8, DataError),
        ("rank_pattern", {"v_proj": 0}, DataError),
        ("use_dora", True, DataError),
        ("lora_bias", True, DataError),
        ("target_modules", ["q_proj"], DataError),
        ("target_modules", "q_proj", DataError),
        ("exclude_modules", ".*v_proj", DataError),
        ("layers_to_transform", 0, DataError),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(field, value, kind, pair):
    edit_json(pair / "adapter" / "adapter_config.json", **{field: value})
    with pytest.raises(kind, match=f"`{field}`"):
        merge(pair)


def test_another_model_is_refused(pair):
    save_model(pair / "base", hidden_size=16)
    with pytest.raises(DataError, match=r"q_proj.weight`: factors of shapes \[4, 32\] and"):
        merge(pair)


def test_quantised_weights_are_refused(pair):
    narrow = lambda all: {name: it.to(torch.int8) for name, it in all.items()}  # noqa: E731
    edit_tensors(pair / "base" / "model.safetensors", narrow)
    with pytest.raises(UnsupportedError, match=r"quantised.*int8"):
        merge(pair)
    edit_json(pair / "base" / "config.json", quantization_config={"bits": 4})
    with pytest.raises(UnsupportedError, match="quantization_config"):
        merge(pair)


@pytest.mark.parametrize("lora", [{}, KEPT_TIED])
def test_a_tie_that_cannot_be_undone_is_refused(lora, tmp_path):
    base = save_model(tmp_path / "base", BERT)
    save_adapter(tmp_path / "adapter", base, BERT, target_modules=["word_embeddings"], **lora)
    with pytest.raises(UnsupportedError, match="head that is tied to it"):
        merge(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", task_type="FEATURE_EXTRACTION")
    assert "changes with it" in str(merge(tmp_path).notes)


def test_incomplete_adapters_are_refused(pair):
    weights = pair / "adapter" / "adapter_model.safetensors"
    edit_tensors(weights, lambda all: dict(sorted(all.items())[1:]))
    with pytest.raises(DataError, match="q_proj` lacks its `lora_A`"):
        merge(pair)
    edit_tensors(weights, lambda all: dict(sorted(all.items())[1:]))
    assert (
        merge(pair).notes[0].endswith("nothing for them: `model.layers.0.self_attn.q_proj.weight`")
    )
    edit_tensors(weights, lambda all: {})
    with pytest.raises(DataError, match="holds no tensor"):
        merge(pair)
    weights.unlink()
    with pytest.raises(DataError, match=r"lacks `adapter_model\.safetensors`"):
        merge(pair)
    shutil.rmtree(pair / "adapter")
    with pytest.raises(NotFoundError, match="there is no adapter at"):
        merge(pair)


@pytest.mark.parametrize("output", ["base", "adapter", "adapter/adapter_model.safetensors"])
def test_neither_input_is_overwritten(output, pair):
    with pytest.raises(UsageError, match="cannot merge into"):
        merge(pair, output, overwrite=True)


@pytest.mark.full("connect")
@pytest.mark.parametrize(
    ("name", "architecture"), [(SMOLLM2, LLAMA), ("openai-community/gpt2", GPT2)]
)
def test_published_models(name, architecture, tmp_path):
    base = hub_folder(name, weights=True)
    model = load_model(base, architecture).float()
    config = peft.LoraConfig(r=16, use_dora=True, **ALL, fan_in_fan_out=architecture == GPT2)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    shake((it for it in model.parameters() if it.requires_grad), 0.01)
    model.save_pretrained(tmp_path / "adapter")
    checkpoint.convert(base, tmp_path / "merged", merge_adapter=tmp_path / "adapter", dtype="fp32")
    ours, expected = load_model(tmp_path / "merged", architecture), outputs(model)
    theirs = model.merge_and_unload()
    for key, weight in theirs.state_dict().items():
        assert (ours.state_dict()[key] - weight).abs().max() <= 1e-6 * weight.abs().max()
    # In a model this deep, float32's rounding moves the logits of PEFT's own merge by over 1e-4.
    gaps = [(outputs(it) - expected).abs().max() for it in (ours, theirs)]
    assert gaps[0] < max(1e-4, 2 * gaps[1])
