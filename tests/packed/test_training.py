"""Packed batches in torch, transformers and TRL, against the same samples run one by one."""

import pytest
from packed.files import hf_row, plain, random_packs, write_parquet
from packed.training import one_by_one, paste, tiny_llama

import trainio
from support import EXAMPLE_TOKENIZER, SMOLLM2, hub_folder, oracle

torch = oracle("torch")
transformers = oracle("transformers")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("options", [{}, {"pack_size": 128, "pad_to_max_length": True}])
@torch.no_grad()
def test_a_packed_batch_gives_the_loss_and_logits_of_its_samples(tmp_path, attention, options):
    """huggingface/transformers pull 46634: an all-ones mask let packed samples see each other."""
    rows = list(map(hf_row, random_packs(3, vocab_size=99)))
    path = write_parquet(tmp_path / "a.parquet", rows)
    model = tiny_llama(100)
    model.set_attn_implementation(attention)
    logits, loss, _ = one_by_one(model, rows)

    batch = trainio.PackedDataset(path, eos_id=99, return_tensors="pt", **options).batch(range(3))
    packed, is_real = model(**batch), batch["input_ids"] != 99
    torch.testing.assert_close(packed.logits[is_real], logits, atol=1e-4, rtol=0)
    assert float(packed.loss) == pytest.approx(loss, rel=1e-5)
    leaking = model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))
    assert (leaking.logits[is_real] - logits).abs().max() > 0.1


@pytest.mark.parametrize("style", ["nemo", "bridge"])
@torch.no_grad()
def test_a_shifted_batch_gives_the_loss_of_its_samples(tmp_path, style):
    rows = list(map(hf_row, random_packs(3, vocab_size=99)))
    path, model = write_parquet(tmp_path / "a.parquet", rows), tiny_llama(100)
    dataset = trainio.PackedDataset(
        path, style=style, eos_id=99, pack_size=128, return_tensors="pt"
    )
    batch = dataset.batch(range(3))
    logits = model(batch["tokens"], position_ids=batch["position_ids"], use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
    loss = (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
    assert float(loss) == pytest.approx(one_by_one(model, rows)[1], rel=1e-5)


@pytest.mark.full("pack")
@torch.no_grad()
def test_a_pretrained_model_gives_the_loss_and_logits_of_chats_run_one_by_one(pack):
    folder = hub_folder(SMOLLM2, weights=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    report = pack("hf", tokenizer=folder, pack_size=320)
    dataset = trainio.PackedDataset(report.output, return_tensors="pt")
    assert len(dataset[0]["seq_lengths"]) > 1
    logits, loss, _ = one_by_one(model, [dataset[0]])
    packed = model(**dataset.batch([0]))
    torch.testing.assert_close(packed.logits[0], logits, atol=2e-3, rtol=0)
    assert float(packed.loss) == pytest.approx(loss, rel=1e-4)


def test_what_trl_packed_gives_the_batches_of_trls_collator(tmp_path):
    trl, datasets = oracle("trl"), oracle("datasets")
    samples = [hf_row([sample]) for pack in random_packs(20) for sample in pack]
    samples = datasets.Dataset.from_list(samples).remove_columns("seq_lengths")
    theirs = trl.pack_dataset(samples, 64)
    theirs.to_parquet(tmp_path / "a.parquet")
    collator = oracle("trl.trainer.sft_trainer").DataCollatorForLanguageModeling(
        0, padding_free=True
    )
    expected = plain(collator(list(theirs)))
    found = plain(trainio.PackedDataset(tmp_path / "a.parquet").batch(range(len(theirs))))
    for key in ("cu_seq_lens_q", "cu_seq_lens_k"):
        expected[key] = sorted(set(expected[key]))  # TRL repeats the last offset.
    assert found == expected


@pytest.mark.parametrize(("format", "start"), [("nemo", "fork"), ("hf", "fork"), ("hf", "spawn")])
def test_data_loader_workers(pack, format, start):
    """axolotl issue 3152: processes must agree on the packs and their number."""
    dataset = trainio.PackedDataset(pack(format).output)
    expected = [plain(dataset.batch([index])) for index in range(len(dataset))]
    loader = torch.utils.data.DataLoader(
        dataset,
        collate_fn=dataset.collate_fn,
        num_workers=2 if start == "fork" else 1,
        multiprocessing_context=start,
    )
    assert list(map(plain, loader)) == expected


@pytest.mark.parametrize("batch_size", [1, 2])
def test_trl_trains_on_every_token_with_the_printed_settings(
    pack, tmp_path, monkeypatch, batch_size
):
    trl = oracle("trl")
    report = pack("hf", pack_size=4096)
    items = list(trainio.PackedDataset(report.output))
    assert min(len(items), max(len(item["input_ids"]) for item in items) // 2000) >= 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(EXAMPLE_TOKENIZER)
    model = tiny_llama(len(tokenizer))
    _, loss, num_targets = one_by_one(model, items)
    assert num_targets == report.num_trained_tokens

    config = {
        "output_dir": tmp_path / "run",
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": -(-len(items) // batch_size),
        "max_steps": 1,
        "learning_rate": 0.0,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    pasted = paste(report, tmp_path, monkeypatch, **config)
    train = pasted["data"]["train"]
    trainer = trl.SFTTrainer(model, pasted["args"], train_dataset=train, processing_class=tokenizer)
    batches, states = [], []
    compute_loss = trainer.compute_loss

    def watched_loss(model, inputs, **options):
        batches.append(dict(inputs))
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = watched_loss
    # TRL applies the output layer itself, a chunk at a time, so its input is what can be watched.
    hook = model.model.norm.register_forward_hook(lambda *call: states.append(call[2].detach()))
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-4)
    hook.remove()

    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == num_targets
    for batch, state in zip(batches, states, strict=True):
        ids, logits = batch["input_ids"][0].tolist(), model.lm_head(state[0])
        for _ in range(min(batch_size, len(items))):
            starts = [ids[: len(item["input_ids"])] == item["input_ids"].tolist() for item in items]
            expected = one_by_one(model, [items.pop(starts.index(True))])[0]
            torch.testing.assert_close(logits[: len(expected)], expected, atol=1e-3, rtol=0)
            ids, logits = ids[len(expected) :], logits[len(expected) :]
    assert not items

    # The settings matter: TRL's defaults train on a fraction of the same file.
    cut = trl.SFTTrainer(
        model, trl.SFTConfig(**config), train_dataset=train, processing_class=tokenizer
    )
    assert (
        sum(label != -100 for row in cut.train_dataset for label in row["labels"]) < num_targets / 2
    )
