"""A step's loss and gradients, against the stock trainers on the same samples unpacked."""

import inspect

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, oracle
from support.corpora import prose, write_corpus, write_tokenizer
from support.trainers import (
    assert_same_step,
    make,
    mean_loss,
    pack,
    run,
    stock_step,
    tiny,
    torch,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
WHOLE = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6, "max_steps": 1}


def assert_equals_stock(kind, build, dataset, samples, folder, split=WHOLE, **options):
    ours = run(make(kind, build(), dataset, folder, **split | options))
    assert_same_step(ours, stock_step(kind, build(), samples, folder, **options))
    return ours


@pytest.mark.parametrize(("size", "num_micro_batches"), [(1, 11), (11, 1), (3, 4), (4, 50)])
def test_any_split_of_a_step(kind, packs, samples, tmp_path, size, num_micro_batches):
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": num_micro_batches}
    assert_equals_stock(kind, tiny, packs, samples, tmp_path, WHOLE | split, use_cache=True)


@pytest.mark.parametrize(
    ("name", "packing", "reading"),
    [
        ("a.npy", {}, {}),
        ("a.npy", {"pad_multiple": 4, "pack_size": 40}, {"pad_to_max_length": True}),
        ("a.parquet", {"format": "bridge"}, {"return_tensors": "pt"}),
        ("a.parquet", {}, {"style": "nemo", "return_cu_seqlen": False, "pack_size": 33}),
        ("a.parquet", {}, {"pad_to_max_length": True, "return_tensors": "pt"}),
        ("a.parquet", {"unpacked": True}, {}),
    ],
)
def test_any_layout_and_style(samples, tmp_path, name, packing, reading, in_rows):
    dataset = trainio.PackedDataset(pack(samples, tmp_path / name, **packing), **reading)
    split = WHOLE | {"gradient_accumulation_steps": 15}
    assert_equals_stock("Trainer", tiny, dataset, samples, tmp_path, split)


def test_padding_is_not_counted_as_tokens(packs_file, samples, tmp_path):
    padded = trainio.PackedDataset(packs_file, pad_to_max_length=True)
    ours = assert_equals_stock("SFTTrainer", tiny, padded, samples, tmp_path)
    assert {"entropy", "mean_token_accuracy"} < ours.logs[0].keys()
    assert ours.logs[0]["num_tokens"] == sum(len(it["input_ids"]) for it in samples)


def summed(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].mT, labels[:, 1:]
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses.square().sum() / 10 / num_items_in_batch


@pytest.mark.parametrize(
    "options", [{"label_smoothing_factor": 0.2}, {"parts": {"compute_loss_func": summed}}]
)
def test_other_losses(kind, packs, samples, tmp_path, options):
    assert_equals_stock(kind, tiny, packs, samples, tmp_path, **options)


@pytest.mark.parametrize("loss_type", ["dft", "chunked_nll"])
def test_trls_loss_types(packs, samples, tmp_path, loss_type):
    assert_equals_stock("SFTTrainer", tiny, packs, samples, tmp_path, loss_type=loss_type)


def test_lora(kind, packs, samples, tmp_path):
    peft = oracle("peft")

    def build():
        return peft.get_peft_model(tiny(), peft.LoraConfig(task_type="CAUSAL_LM", r=2))

    assert_equals_stock(kind, build, packs, samples, tmp_path)


def test_experts_and_their_balancing_loss(kind, packs, samples, tmp_path, in_rows):
    def build():
        return tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)

    split = {"per_device_train_batch_size": 11, "max_steps": 1}
    assert_equals_stock(kind, build, packs, samples, tmp_path, split)


def test_prompt_tuning_needs_unpacked_samples(kind, packs, samples, tmp_path):
    peft = oracle("peft")

    def build():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return peft.get_peft_model(tiny(), config)

    with pytest.raises(trainio.UnsupportedError, match="--unpacked"):
        make(kind, build(), packs, tmp_path).train()
    dataset = trainio.PackedDataset(pack(samples[:8], tmp_path / "a.parquet", unpacked=True))
    assert_equals_stock(kind, build, dataset, samples[:8], tmp_path)


def test_mixed_precision_and_a_model_made_for_each_run(packs, samples, tmp_path):
    parts = {"model_init": lambda: tiny()}
    ours = run(make("Trainer", None, packs, tmp_path, parts=parts, bf16=True, **WHOLE))
    exact = stock_step("Trainer", tiny(), samples, tmp_path).gradients[0]
    assert ours.logs[0]["loss"] == pytest.approx(mean_loss(tiny(), samples), abs=0.005)
    assert 1e-4 < (ours.gradients[0] - exact).norm() / exact.norm() < 0.05


def test_a_model_that_takes_no_loss_keywords(kind, packs, samples, tmp_path):
    def build():
        model = tiny()
        model.accepts_loss_kwargs = False
        return model

    assert_equals_stock(kind, build, packs, samples, tmp_path)


def test_a_plain_module_gets_only_the_keys_that_it_names(packs, samples, tmp_path):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny(use_cache=False)

        def forward(self, input_ids, labels=None, position_ids=None, attention_mask=None):
            return self.inner(input_ids, attention_mask, position_ids, labels=labels)

    assert_equals_stock("Trainer", Plain, packs, samples, tmp_path)


@pytest.mark.parametrize("architecture", ["bloom", "mamba", "lfm2"])
def test_unpacked_samples_suit_any_model(kind, samples, tmp_path, architecture):
    dataset = trainio.PackedDataset(pack(samples[:8], tmp_path / "a.parquet", unpacked=True))
    split = WHOLE | {"per_device_train_batch_size": 3}
    assert_equals_stock(kind, lambda: tiny(architecture), dataset, samples[:8], tmp_path, split)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_pack_with_nothing_to_train(kind, samples, tmp_path, smoothing):
    arrow, parquet = oracle("pyarrow"), oracle("pyarrow.parquet")
    rows = [samples[0], {"input_ids": [5, 6, 7], "labels": [-100] * 3}, samples[1]]
    rows = [it | {"attention_mask": [1] * len(it["labels"])} for it in rows]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    dataset = trainio.PackedDataset(tmp_path / "a.parquet")
    split = WHOLE | {"per_device_train_batch_size": 1}
    options = {"label_smoothing_factor": smoothing}
    ours = run(make(kind, tiny(), dataset, tmp_path, **split | options))
    stock = stock_step(kind, tiny(), samples[:2], tmp_path, **options)
    stock.logs[0].pop("num_tokens", None)
    assert_same_step(ours, stock)


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus", prose(40)), write_tokenizer(tmp_path / "tokenizer")


def rows_of(dataset):
    return [{key: it.tolist() for key, it in dataset[at].items()} for at in range(len(dataset))]


def test_gpt_windows_are_shifted_once(kind, corpus, tmp_path):
    options = {"seq_length": 12, "split": "1,0,0", "num_samples": 11, "tokenizer": corpus[1]}
    windows = trainio.build_datasets("gpt", corpus[0], style="hf", **options)[0]
    plain = rows_of(trainio.build_datasets("gpt", corpus[0], **options)[0])
    ids = [it["tokens"] + it["labels"][-1:] for it in plain]
    samples = [{"input_ids": it, "labels": it} for it in ids]
    ours = run(make(kind, tiny(), windows, tmp_path, **WHOLE))
    stock = stock_step(kind, tiny(), samples, tmp_path)
    stock.logs[0].pop("num_tokens", None)
    assert_same_step(ours, stock)


@pytest.mark.parametrize("auto", ["AutoModelForMaskedLM", "AutoModelForPreTraining"])
def test_bert_samples(corpus, tmp_path, auto):
    options = {"seq_length": 32, "split": "1,0,0", "num_samples": 11, "tokenizer": corpus[1]}
    dataset = trainio.build_datasets("bert", corpus[0], style="hf", **options)[0]
    model = tiny("bert", auto, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    loss = model(**{key: torch.from_numpy(it) for key, it in dataset.batch(range(11)).items()}).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    trainer = make("Trainer", model, dataset, tmp_path, per_device_eval_batch_size=4, **WHOLE)
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    ours = run(trainer)
    assert ours.logs[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    expected = torch.cat([it.flatten() for it in gradients])
    torch.testing.assert_close(ours.gradients[0], expected, atol=1e-5, rtol=1e-4)


def test_the_loss_of_each_source(kind, samples, tmp_path, in_rows):
    parts = {"maths": samples[:20], "chat": samples[20:]}
    sources = [trainio.Source(rows, name=name) for name, rows in parts.items()]
    for name, options in {"a": {"pack_size": 33}, "b": {"unpacked": True}}.items():
        path = tmp_path / f"{name}.parquet"
        trainio.pack(sources, path, tokenizer=EXAMPLE_TOKENIZER, **options)
        dataset = trainio.PackedDataset(path, return_sources=True)
        split = WHOLE | {"gradient_accumulation_steps": 15}
        trainer = make(kind, tiny(), dataset, tmp_path, **split)
        metrics, [log] = trainer.evaluate(dataset), run(trainer).logs
        for source, rows in parts.items():
            expected = pytest.approx(mean_loss(tiny(), rows), abs=1e-4)
            assert (log[f"loss/{source}"], metrics[f"eval_loss/{source}"]) == (expected, expected)


def test_any_other_dataset_is_trained_as_by_the_stock_class(kind, samples, tmp_path):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 2}
    ours, stock = (
        run(make(kind, tiny(), samples, tmp_path, is_stock=it, **options)) for it in (False, True)
    )
    assert ours.logs == stock.logs and ours.weights.equal(stock.weights)


def test_the_signatures_are_the_stock_ones(kind):
    stock = transformers if kind == "Trainer" else oracle("trl")
    ours, stock = getattr(oracle(f"trainio.{stock.__name__}"), kind), getattr(stock, kind)
    assert issubclass(ours, stock) and inspect.signature(ours) == inspect.signature(stock)
    for name in ("train", "evaluate", "predict", "compute_loss", "log"):
        found, expected = (inspect.signature(getattr(it, name)).parameters for it in (ours, stock))
        assert list(found) == list(expected)
