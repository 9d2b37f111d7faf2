"""`style="hf"`: transformers' own loss on a batch equals that of the Megatron-style samples."""

import pickle
from itertools import pairwise

import numpy as np
import pytest

import trainio
from support import corpora, oracle
from support.trainers import PLAIN, QUIET, tiny
from support.trainers import tokenizer as padding_tokenizer

torch, transformers = oracle("torch"), oracle("transformers")
cross_entropy = torch.nn.functional.cross_entropy

LENGTH = 48
APART = {"reset_position_ids": True, "reset_attention_mask": True}


def both_styles(kind, paths, tokenizer, split=0, **options):
    options = {"seq_length": LENGTH, "tokenizer": tokenizer, "split": "9,1,0"} | options
    plain, hf = (
        trainio.build_datasets(kind, paths, style=style, **options)[split] for style in (None, "hf")
    )
    assert (plain.style, hf.style) == (None, "hf")
    assert (plain.identity(), len(plain)) == (hf.identity(), len(hf))
    return plain, hf


def tensors(batch):
    return {key: torch.as_tensor(value) for key, value in batch.items()}


def loss_of_windows(model, batch):
    """The mean loss of Megatron's batch, with a run of the model for each run of positions."""
    batch, losses = tensors(batch), []
    for row, positions in enumerate(batch["position_ids"]):
        for start, end in pairwise([*(positions == 0).nonzero().flatten().tolist(), LENGTH]):
            scores = model(batch["tokens"][row, None, start:end]).logits[0]
            losses.append(cross_entropy(scores, batch["labels"][row, start:end], reduction="none"))
    mask = batch["loss_mask"].flatten()
    return (torch.cat(losses) * mask).sum() / mask.sum()


@pytest.mark.parametrize("order", ["stable", "megatron"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eod_mask_loss": True, "special_tokens": {"pad": corpora.PAD}},
        {"create_attention_mask": True},
        {"add_extra_token_to_sequence": False},
        {"drop_last_partial_validation_sequence": False},
        APART,
        APART | {"eod_mask_loss": True, "add_extra_token_to_sequence": False},
        {"inter_document_masking": True, "drop_last_partial_validation_sequence": False},
    ],
)
@torch.no_grad()
def test_gpt_has_the_loss_of_megatrons_windows(texts, tokenizer, options, order):
    plain, hf = both_styles("gpt", texts[0], tokenizer, split=1, order=order, **options)
    numbers = [*range(8), None, *range(len(hf) - 2, len(hf))]
    if "drop_last_partial_validation_sequence" in options:
        numbers += [at for at in range(len(hf)) if not plain[at]["loss_mask"][-1]]
    batch, reference = hf.batch(numbers), plain.batch(numbers)
    assert (batch["labels"] != -100).sum() == reference["loss_mask"].sum()
    assert ((batch["labels"] == batch["input_ids"]) | (batch["labels"] == -100)).all()
    # GPT-2 has no position beyond `seq_length`.
    for model in [tiny("gpt2", n_positions=LENGTH), tiny(attn_implementation="eager")]:
        model.eval()
        torch.testing.assert_close(model(**tensors(batch)).loss, loss_of_windows(model, reference))


@pytest.mark.parametrize("options", [{}, APART])
def test_items_collate_into_the_batch_and_survive_pickling(texts, tokenizer, options):
    _, hf = both_styles("gpt", texts[:2], tokenizer, **options)
    expected = hf.batch(range(4))
    assert "dataset_id" not in expected
    copy = pickle.loads(pickle.dumps(hf))
    assert copy.style == "hf" and copy[2]["input_ids"].shape == (LENGTH + 1,)
    loader = torch.utils.data.DataLoader(copy, batch_size=4, collate_fn=copy.collate_fn)
    served = next(iter(trainio.Loader(copy, micro_batch_size=4, tensors=True)))
    for batch in [next(iter(loader)), copy.collate(hf[at] for at in range(4)), served]:
        assert batch.keys() == expected.keys() and torch.is_tensor(batch["labels"])
        assert all(np.array_equal(batch[key], expected[key]) for key in batch)


def test_separate_documents_have_the_boundaries_that_transformers_would_make(texts, tokenizer):
    batch = both_styles("gpt", texts[0], tokenizer, **APART)[1].batch(range(6))
    starts = [*np.flatnonzero(batch["position_ids"] == 0), batch["input_ids"].size]
    rows = [{"input_ids": batch["input_ids"][0, a:b].tolist()} for a, b in pairwise(starts)]
    assert len(rows) > 12
    options = {"return_flash_attn_kwargs": True, "return_seq_idx": True}
    theirs = transformers.DataCollatorWithFlattening(**options)(rows, return_tensors="np")
    for key in theirs.keys() - {"labels"}:
        assert np.array_equal(batch[key], theirs[key]), key


@pytest.mark.parametrize("options", [{"eod_mask_loss": True}, APART])
def test_a_stock_trainer_learns_every_target(texts, tokenizer, tmp_path, options):
    plain, hf = both_styles("gpt", texts[:2], tokenizer, num_samples=8, **options)
    expected, model = tiny(), tiny()
    loss_of_windows(expected, plain.batch(range(8))).backward()
    torch.optim.SGD(expected.parameters(), PLAIN["learning_rate"]).step()
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 1}
    args = transformers.TrainingArguments(tmp_path, save_strategy="no", **QUIET, **PLAIN, **sizes)
    parts = {"data_collator": hf.collate_fn} if options == APART else {}
    parts |= {"processing_class": padding_tokenizer()}
    transformers.Trainer(model, args, train_dataset=hf, **parts).train()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("options", [APART, {"inter_document_masking": True}])
def test_collators_that_would_join_documents_fail(texts, tokenizer, tmp_path, options):
    _, hf = both_styles("gpt", texts[0], tokenizer, **options)
    args = transformers.TrainingArguments(tmp_path, max_steps=1, save_strategy="no", **QUIET)
    for parts in [{}, {"processing_class": padding_tokenizer()}]:
        with pytest.raises(Exception) as caught:
            transformers.Trainer(tiny(), args, train_dataset=hf, **parts).train()
        assert "dataset's `collate_fn`" in f"{caught.value} {caught.value.__cause__}"
    with pytest.raises(TypeError, match="NeedsDatasetCollateFn"):
        next(iter(torch.utils.data.DataLoader(hf, batch_size=2)))


@pytest.mark.parametrize("option", ["reset_position_ids", "reset_attention_mask"])
def test_one_reset_without_the_other_is_refused(texts, tokenizer, option):
    with pytest.raises(trainio.UsageError, match=f"`{option}` needs `reset_"):
        both_styles("gpt", texts[0], tokenizer, **{option: True})


def test_a_run_file_has_the_style_and_resumes_from_the_other(texts, tmp_path):
    run = tmp_path / "run.toml"
    text = f'kind = "gpt"\npaths = "{texts[0]}"\nseq_length = 8\nmicro_batch_size = 2\n'
    run.write_text(text)
    plain = trainio.RunFile(run).loader()
    next(iter(plain))
    run.write_text(text + 'style = "hf"')
    hf = trainio.RunFile(run).loader()
    hf.load_state_dict(plain.state_dict())
    assert hf.dataset.style == "hf"
    assert np.array_equal(next(iter(hf))["input_ids"][:, :-1], next(iter(plain))["tokens"])
    run.write_text(text + 'style = "nemo"')
    with pytest.raises(trainio.UsageError, match=r"`style`.*`hf`"):
        trainio.RunFile(run)


@pytest.mark.parametrize("order", ["stable", "megatron"])
@pytest.mark.parametrize("has_head", [True, False])
@torch.no_grad()
def test_bert_has_the_loss_of_megatrons_rows(prose, tokenizer, order, has_head):
    plain, hf = both_styles("bert", prose[0], tokenizer, order=order, classification_head=has_head)
    numbers = [*range(60), None]
    rows = tensors(plain.batch(numbers))
    assert not rows["padding_mask"].all()
    model = tiny("bert", "AutoModelForPreTraining" if has_head else "AutoModelForMaskedLM").eval()
    scores = model(rows["text"], rows["padding_mask"], rows["types"])
    is_trained = rows["loss_mask"].bool()
    expected = cross_entropy(scores[0][is_trained], rows["labels"][is_trained])
    if has_head:
        expected += cross_entropy(scores[1], rows["is_random"], ignore_index=-1)
    torch.testing.assert_close(model(**tensors(hf.batch(numbers))).loss, expected)


def test_berts_masks_and_sentence_label_have_transformers_sense(prose, tokenizer):
    # Megatron's own masks are wrong with this pad id.
    options = {"order": "megatron", "special_tokens": {"pad": corpora.BOS}}
    _, hf = both_styles("bert", prose[0], tokenizer, **options)
    labels = set()
    for number in range(40):
        item, stored = hf[number], [id for span in hf.origin(number).spans for id in span["ids"]]
        ids = np.where(item["labels"] == -100, item["input_ids"], item["labels"])
        assert np.array_equal(item["attention_mask"], ids != corpora.BOS)
        assert set(item["token_type_ids"][ids == corpora.BOS]) <= {0}
        text = [id for id in ids if id not in (corpora.CLS, corpora.SEP, corpora.BOS)]
        if len(text) == len(stored):
            assert item["next_sentence_label"] == (text != stored)
            labels.add(item["next_sentence_label"])
    assert labels == {0, 1}


@pytest.mark.parametrize("order", ["stable", "megatron"])
@torch.no_grad()
def test_t5_has_the_loss_of_megatrons_rows(prose, tokenizer, order):
    plain, hf = both_styles("t5", prose[0], tokenizer, order=order, seq_length_decoder=24)
    numbers = [*range(6), None]
    rows = tensors(plain.batch(numbers))
    config = transformers.T5Config(vocab_size=1024, d_model=16, d_ff=16, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    scores = model(rows["text_enc"], rows["enc_mask"], rows["text_dec"], rows["dec_mask"]).logits
    is_trained = rows["loss_mask"].bool()
    expected = cross_entropy(scores[is_trained], rows["labels"][is_trained])
    torch.testing.assert_close(model(**tensors(hf.batch(numbers))).loss, expected)
