"""Packs under transformers' own `Trainer`, against the same samples run one by one."""

from functools import partial

import pyarrow.parquet as pq
import pytest
from packed.files import hf_row, random_packs, write_parquet
from packed.training import one_by_one, paste, tiny_llama

import trainio
from support import EXAMPLE_TOKENIZER, oracle, write_jsonl

torch = oracle("torch")
transformers = oracle("transformers")
VOCAB_SIZE = 1536
ON_CPU = {"use_cpu": True, "learning_rate": 0.0, "report_to": "none", "save_strategy": "no"}


@pytest.fixture
def report(pack, tmp_path):
    samples = [sample for it in random_packs(8, vocab_size=VOCAB_SIZE) for sample in it]
    rows = [{key: hf_row([it])[key] for key in ("input_ids", "labels")} for it in samples]
    split = {"valid_fraction": 0.4, "valid_output": tmp_path / "valid.parquet"}
    return pack("hf", rows=write_jsonl(tmp_path / "rows.jsonl", rows), pack_size=64, **split)


def watch_logits(model):
    seen = []
    model.lm_head.register_forward_hook(lambda *call: seen.append(call[2].detach()[0]))
    return seen


def check_training_and_evaluation(model, report, make_trainer, **arguments):
    train, valid = (list(trainio.PackedDataset(it)) for it in (report.output, report.valid_output))
    (_, loss, _), (logits, _, _) = one_by_one(model, train), one_by_one(model, valid)
    trainer = make_trainer(gradient_accumulation_steps=len(train), max_steps=1, **arguments)
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)
    seen = watch_logits(model)
    assert trainer.evaluate()["eval_loss"] > 0
    torch.testing.assert_close(torch.cat(seen), logits, atol=1e-4, rtol=0)


def plain_trainer(model, report, folder, monkeypatch, parts=(), **arguments):
    data = paste(report, folder, monkeypatch)["data"]
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    args = transformers.TrainingArguments(folder / "run", **ON_CPU | sizes | arguments)
    splits = {"train_dataset": data["train"], "eval_dataset": data["validation"]}
    return transformers.Trainer(model, args, **splits, **dict(parts))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("removes", [True, False])
def test_load_dataset_and_the_default_collator(report, tmp_path, monkeypatch, attention, removes):
    model = tiny_llama(VOCAB_SIZE)
    model.set_attn_implementation(attention)
    make = partial(plain_trainer, model, report, tmp_path, monkeypatch)
    check_training_and_evaluation(model, report, make, remove_unused_columns=removes)


@pytest.mark.parametrize("has_column", [True, False])
def test_a_packed_dataset_and_the_default_collator(report, tmp_path, has_column):
    model, paths = tiny_llama(VOCAB_SIZE), [report.output, report.valid_output]
    if not has_column:
        rows = [pq.read_table(path).drop_columns("position_ids").to_pylist() for path in paths]
        paths = [write_parquet(tmp_path / f"{n}.parquet", it) for n, it in enumerate(rows)]
    train, valid = (trainio.PackedDataset(path, return_tensors="pt") for path in paths)

    def make(**arguments):
        sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
        args = transformers.TrainingArguments(tmp_path / "run", **ON_CPU | sizes | arguments)
        return transformers.Trainer(model, args, train_dataset=train, eval_dataset=valid)

    check_training_and_evaluation(model, report, make)


def test_the_default_collator_fails_on_packs_of_different_lengths(report, tmp_path, monkeypatch):
    model = tiny_llama(VOCAB_SIZE)
    trainer = plain_trainer(model, report, tmp_path, monkeypatch, per_device_train_batch_size=8)
    with pytest.raises(ValueError, match="expected sequence of length"):
        trainer.train()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_printed_recipe(report, tmp_path, monkeypatch, attention, batch_size):
    model = tiny_llama(VOCAB_SIZE)
    model.set_attn_implementation(attention)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)

    def make(**arguments):
        pasted = paste(report, tmp_path, monkeypatch, **ON_CPU, **arguments)
        args = pasted["trainer_args"]
        args.per_device_train_batch_size = args.per_device_eval_batch_size = batch_size
        return transformers.Trainer(
            model, args, processing_class=tokenizer, **pasted["trainer_data"]
        )

    # Neither a tokenizer nor the cache makes the recipe leak.
    check_training_and_evaluation(model, report, make, use_cache=True)


@pytest.mark.parametrize(
    "name", ["WithPadding", "ForSeq2Seq", "ForLanguageModeling", "WithFlattening"]
)
def test_the_collators_that_are_named_do_leak(report, tmp_path, monkeypatch, name):
    name, model = f"DataCollator{name}", tiny_llama(VOCAB_SIZE)
    assert name in report.trainer_settings.text
    tokenizer = transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    tokenizer.pad_token = tokenizer.eos_token
    options = {} if "Flattening" in name else {"tokenizer": tokenizer}
    options |= {"mlm": False} if "Language" in name else {}
    parts = {"data_collator": getattr(transformers, name)(**options)}
    logits = one_by_one(model, trainio.PackedDataset(report.valid_output))[0]
    seen = watch_logits(model)
    plain_trainer(model, report, tmp_path, monkeypatch, parts).evaluate()
    assert (torch.cat(seen) - logits).abs().max() > 0.1


TINY = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 32}


@pytest.mark.parametrize(
    ("architecture", "options", "outcome"),
    [
        ("qwen3", HEADS, "apart"),
        ("gemma3_text", HEADS, "apart"),
        ("gpt2", {"n_head": 4}, "apart"),
        ("bloom", {}, "leaks"),
        ("mpt", {"n_heads": 4}, "leaks"),
        ("mamba", {}, "leaks"),
        ("rwkv", {}, "leaks"),
        ("lfm2", HEADS | {"layer_types": ["conv", "full_attention"]}, "fails"),
    ],
)
@torch.no_grad()
def test_which_architectures_keep_samples_apart(tmp_path, architecture, options, outcome):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **TINY, **options)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    rows = list(map(hf_row, random_packs(2, vocab_size=99)))
    path = write_parquet(tmp_path / "a.parquet", rows)
    batch = trainio.PackedDataset(path, return_tensors="pt").batch(range(2))
    if outcome == "fails":
        with pytest.raises(ValueError, match="causal_conv1d"):
            model(**batch)
    else:
        error = (model(**batch).logits[0] - one_by_one(model, rows)[0]).abs().max()
        assert error < 1e-3 if outcome == "apart" else error > 0.05


@pytest.mark.parametrize("pack_size", [130, 5000])
def test_positions_count_from_zero_in_samples_of_any_length(pack, tmp_path, pack_size):
    lengths = [*range(2, 131), *[2] * 200, *[3, 32, 33, 128, 129] * 5, pack_size]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [7] * n} for n in lengths])
    path = pack("hf", rows=rows, pack_size=pack_size).output
    for row in pq.read_table(path, page_checksum_verification=True).to_pylist():
        assert row["position_ids"] == [at for n in row["seq_lengths"] for at in range(n)]
    verdict = trainio.verify(path)
    assert verdict.ok and verdict.has_position_ids


def test_positions_take_little_room(pack):
    group = pq.read_metadata(pack("hf").output).row_group(0)
    sizes = [group.column(number).total_compressed_size for number in range(4)]
    assert sizes[3] < 0.08 * sum(sizes)


def test_verify_finds_wrong_and_missing_positions(tmp_path):
    rows = list(map(hf_row, random_packs(9)))
    verdict = trainio.verify(write_parquet(tmp_path / "a.parquet", rows))
    assert verdict.ok and not verdict.has_position_ids and "Trainer" in str(verdict)
    for row in rows:
        row["position_ids"] = [at for n in row["seq_lengths"] for at in range(n)]
    rows[6]["position_ids"][-1] += 1
    [fault] = trainio.verify(write_parquet(tmp_path / "b.parquet", rows, row_group_size=4)).faults
    assert "pack 6: `position_ids` do not count" in fault["message"]
