"""Models and adapters that treat a row as one sample are run rightly, or are refused."""

import pytest

import trainio
from support import oracle
from support.corpora import prose, write_corpus, write_tokenizer
from support.trainers import (
    assert_same_step,
    make,
    mean_loss,
    pack,
    random_samples,
    run,
    stock_step,
    tiny,
    torch,
    transformers,
)
from trainio.errors import UnsupportedError

probe = oracle("trainio.transformers._probe")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
CPU = torch.device("cpu")
ALL = {"per_device_train_batch_size": 11, "max_steps": 1}


@pytest.fixture
def unpacked(samples, tmp_path):
    return trainio.PackedDataset(pack(samples, tmp_path / "unpacked.parquet", unpacked=True))


def experts():
    return tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)


def neo(length):
    layers = [[["global", "local"], 1]]
    return tiny("gpt_neo", attention_types=layers, max_position_embeddings=length, window_size=4)


def llama4():
    sizes = {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2}
    return tiny("llama4_text", floor_scale=8, attn_scale=1.0, no_rope_layers=[1, 0], **sizes)


def qwen_vl():
    torch.manual_seed(0)
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 1536, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rotary}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen2_5_vl",
        text_config=text | {"initializer_range": 0.3},
        vision_config=vision | {"out_hidden_size": 16},
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("Trainer", lambda: neo(24)),
        ("Trainer", llama4),
        ("Trainer", qwen_vl),
        ("SFTTrainer", qwen_vl),
    ],
)
def test_models_with_positions_of_their_own(kind, packs, samples, tmp_path, build, in_rows):
    ours = run(make(kind, build(), packs, tmp_path, **ALL))
    assert_same_step(ours, stock_step(kind, build(), samples, tmp_path))


def test_rows_that_are_too_wide_and_cannot_be_divided(packs, tmp_path):
    corpus, folder = write_corpus(tmp_path / "c", prose(20)), write_tokenizer(tmp_path / "t")
    options = {"tokenizer": folder, "seq_length": 32, "split": "1,0,0", "style": "hf"}
    windows = trainio.build_datasets("gpt", corpus, **options)[0]
    for model in (neo(32), tiny("mpt", max_seq_len=32)):
        with pytest.raises(UnsupportedError, match="a row has 33 tokens"):
            make("Trainer", model, windows, tmp_path).train()
    limits = oracle("trainio.transformers._fit").Limits(llama4())
    with pytest.raises(UnsupportedError, match="`floor_scale` is 8"):
        limits.check_width({key: torch.as_tensor(it) for key, it in packs.batch([0]).items()})


def test_a_row_is_no_wider_than_a_pack(kind, tmp_path):
    samples = random_samples(120)
    packs = trainio.PackedDataset(pack(samples, tmp_path / "a.parquet", pack_size=256))
    model, shapes = tiny(), []
    model.model.embed_tokens.register_forward_hook(lambda *call: shapes.append(call[2].shape))
    ours = run(make(kind, model, packs, tmp_path, per_device_train_batch_size=8, max_steps=1))
    assert 1 < shapes[-1][0] <= 8 and shapes[-1][1] <= 256
    assert_same_step(ours, stock_step(kind, tiny(), samples, tmp_path))


def test_a_model_that_needs_the_offsets_keeps_one_row(packs, samples, tmp_path, in_rows):
    def leak_without_offsets(module, args, kwargs):
        if "cu_seq_lens_q" not in kwargs:
            return args, kwargs | {"attention_mask": torch.ones_like(kwargs["input_ids"])}
        return None

    model = tiny()
    model.model.register_forward_pre_hook(leak_without_offsets, with_kwargs=True)
    ours = run(make("Trainer", model, packs, tmp_path, **ALL))
    assert_same_step(ours, stock_step("Trainer", tiny(), samples, tmp_path))


def test_a_model_that_misreads_positions():
    ignoring = tiny("gpt2")
    ignoring.transformer.wpe.register_forward_pre_hook(
        lambda _, it: torch.ones_like(it[0]).cumsum(1) - 1
    )
    for model in (tiny("roberta", is_decoder=True, initializer_range=0.02), ignoring):
        with pytest.raises(UnsupportedError, match="misreads the positions"):
            probe.check_keeps_apart(model, 1536, CPU, "")


def test_the_trial_also_runs_in_training_mode_and_keeps_statistics():
    def mix(module, args, output):
        module.calls += 1
        return output.cumsum(1) if module.training else output

    model = tiny("gpt2").eval()
    model.transformer.ln_f.register_buffer("calls", torch.zeros(()))
    model.transformer.ln_f.register_forward_hook(mix)
    with pytest.raises(UnsupportedError, match="does not keep"):
        probe.check_keeps_apart(model, 1536, CPU, "")
    assert model.transformer.ln_f.calls == 0


def test_running_out_of_memory_is_not_blamed_on_packs():
    def fail(module, args, kwargs):
        if "seq_idx" in kwargs:
            raise torch.cuda.OutOfMemoryError

    model = tiny()
    model.register_forward_pre_hook(fail, with_kwargs=True)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        probe.check_keeps_apart(model, 1536, CPU, "")


def test_adapters_that_act_once_on_a_row(kind, packs, unpacked, tmp_path):
    peft = oracle("peft")
    for name, config in {
        "PREFIX_TUNING": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "alora_": peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[100]),
    }.items():
        with pytest.raises(UnsupportedError, match=f"(?s)an adapter with `{name}.*--unpacked"):
            make(kind, peft.get_peft_model(tiny(), config), packs, tmp_path).train()
    model = peft.get_peft_model(tiny(), config)
    make(kind, model, unpacked, tmp_path, gradient_checkpointing=True, **ALL).train()


def test_a_loss_that_does_not_shift_the_labels(unpacked, samples, tmp_path):
    model = tiny("bart", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=32)
    with pytest.raises(UnsupportedError, match="`BartForCausalLM` does not shift"):
        make("Trainer", model, unpacked, tmp_path).train()
    loss = make("SFTTrainer", model, unpacked, tmp_path).evaluate(unpacked)["eval_loss"]
    assert loss == pytest.approx(mean_loss(model, samples), abs=1e-4)


def test_noise_on_embeddings_needs_unpacked_samples(kind, packs, unpacked, tmp_path):
    with pytest.raises(UnsupportedError, match=r"(?s)neftune_noise_alpha.*--unpacked"):
        make(kind, tiny(), packs, tmp_path, neftune_noise_alpha=5).train()
    make(kind, tiny(), unpacked, tmp_path, neftune_noise_alpha=5, **ALL).train()


@pytest.mark.parametrize(
    ("packing", "size"), [({"pack_size": 256}, 2), ({"pack_size": 40, "pad_multiple": 8}, 30)]
)
def test_the_balancing_loss_leaves_padding_out(kind, samples, tmp_path, packing, size, in_rows):
    path = pack(samples, tmp_path / "a.parquet", **packing)
    padded = trainio.PackedDataset(path, pad_to_max_length=True)
    ours = run(
        make(kind, experts(), padded, tmp_path, **ALL | {"per_device_train_batch_size": size})
    )
    assert_same_step(ours, stock_step(kind, experts(), samples, tmp_path))


def test_the_balancing_loss_is_weighed_by_trained_tokens(kind, samples, tmp_path):
    rows = [samples[0], {"input_ids": [5, 6, 7], "labels": [-100] * 3}, samples[1]]
    arrow, path = oracle("pyarrow"), tmp_path / "a.parquet"
    table = arrow.Table.from_pylist(
        [it | {"attention_mask": [1] * len(it["labels"])} for it in rows]
    )
    oracle("pyarrow.parquet").write_table(table, path)
    options = {"gradient_accumulation_steps": 3, "max_steps": 1}
    ours = run(make(kind, experts(), trainio.PackedDataset(path), tmp_path, **options))
    counts = torch.tensor([sum(id >= 0 for id in it["labels"]) for it in samples[:2]])
    alone = [stock_step(kind, experts(), [it], tmp_path).gradients[0] for it in samples[:2]]
    expected = counts / counts.sum() @ torch.stack(alone)
    torch.testing.assert_close(ours.gradients[0], expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 11])
def test_the_evaluation_loss_has_no_balancing_loss(kind, packs, samples, tmp_path, size):
    trainer = make(kind, experts(), packs, tmp_path, per_device_eval_batch_size=size)
    metrics = trainer.evaluate({"a": packs})
    assert metrics["eval_a_loss"] == pytest.approx(mean_loss(experts(), samples), abs=1e-5)
    assert all(name.startswith("eval_a_") for name in metrics.keys() - {"epoch"})
    assert kind == "Trainer" or {"eval_a_aux_loss", "eval_a_num_tokens"} < metrics.keys()


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny(use_cache=False)


class OnlyLoss(Plain):
    def forward(self, input_ids, position_ids, labels):
        return {"loss": self.inner(input_ids, position_ids=position_ids, labels=labels).loss}


class AnyKeywords(Plain):
    def forward(self, **keywords):
        return self.inner(**keywords)


class Leaky(Plain):
    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


@pytest.mark.parametrize("module", [OnlyLoss, AnyKeywords])
def test_plain_modules(packs, unpacked, samples, tmp_path, module, in_rows):
    trainer = make("Trainer", module(), packs, tmp_path, **ALL)
    for dataset in (packs, unpacked):
        loss = trainer.evaluate(dataset)["eval_loss"]
        assert loss == pytest.approx(mean_loss(tiny(), samples), abs=1e-5)
    assert_same_step(run(trainer), stock_step("Trainer", tiny(), samples, tmp_path))


def test_a_leak_shows_in_the_loss_alone(packs, tmp_path):
    with pytest.raises(UnsupportedError, match="does not keep"):
        make("Trainer", Leaky(), packs, tmp_path).train()
