"""From text to samples with published tokenizers. The text is this project's manual."""

from itertools import pairwise

import numpy as np
import pytest

import trainio
from support import ROOT, hub_folder, oracle, write_jsonl

BERT, ROBERTA, T5 = "google-bert/bert-base-uncased", "FacebookAI/roberta-base", "google-t5/t5-small"
PHRASE = "unfathomable tokenizers of the hinterland overwhelmingly misplace a xylophonist"


def load(name):
    return oracle("transformers").AutoTokenizer.from_pretrained(hub_folder(name))


def tokenize(folder, documents, name, **options):
    rows = write_jsonl(folder / "rows.jsonl", [{"text": text} for text in documents])
    return trainio.tokenize(rows, folder / "corpus", tokenizer=name, **options).prefixes[0]


def manual():
    """Without the one sentinel that it spells out."""
    pages = [
        page.read_text().replace("<extra_id_0>", "") for page in sorted(ROOT.glob("docs/*.md"))
    ]
    return [part for page in pages for part in page.split("\n## ")]


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_bert_masks_the_words_that_transformers_sees(name, tmp_path):
    tokenizer, text = load(name), " ".join([PHRASE] * 4)
    prefix = tokenize(tmp_path, [text], hub_folder(name))
    options = {"classification_head": False, "short_sequence_probability": 0, "num_samples": 300}
    train, _, _ = trainio.build_datasets("bert", prefix, seq_length=128, split="1", **options)
    batch = train.batch(range(300))

    expected = tokenizer(text, padding="max_length", max_length=128)
    is_masked = batch["loss_mask"] == 1
    assert (np.where(is_masked, batch["labels"], batch["text"]) == expected["input_ids"]).all()
    assert (batch["padding_mask"] == expected["attention_mask"]).all()
    shown = set(batch["text"][is_masked].tolist())
    assert shown & set(tokenizer.all_special_ids) == {tokenizer.mask_token_id}
    is_same_word = [first == second for first, second in pairwise(expected.word_ids())]
    assert (is_masked[:, 1:] == is_masked[:, :-1]).all(axis=0).tolist() == is_same_word


def test_t5_uses_its_own_sentinels_and_loses_no_text(tmp_path):
    tokenizer = load(T5)
    prefix = tokenize(tmp_path, manual(), hub_folder(T5), split_sentences=True)
    train, _, _ = trainio.build_datasets("t5", prefix, seq_length=512, split="1")
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(100)])
    num_served = 0
    for sample in train:
        shown, labels = sample["text_enc"][sample["enc_mask"] == 1], sample["labels"]
        labels = labels[sample["loss_mask"] == 1]
        used = [id for id in shown if id in sentinels]
        assert used == [id for id in labels if id in sentinels] == sentinels[: len(used)] != []
        assert sample["text_dec"][0] == tokenizer.pad_token_id
        assert labels[-1] == tokenizer.eos_token_id
        num_served += len(shown) + len(labels) - 2 * len(used) - 1
    assert num_served == train.summary()[0].num_stored_tokens > 5000


def test_t5_on_berts_unused_ids(tmp_path):
    prefix = tokenize(tmp_path, manual(), hub_folder(BERT), split_sentences=True)
    with pytest.raises(trainio.UsageError, match="give `sentinels` in `special_tokens`"):
        trainio.build_datasets("t5", prefix, seq_length=512, split="1")
    ids = {"sentinels": range(104, 204)}
    train, _, _ = trainio.build_datasets(
        "t5", prefix, seq_length=512, split="1", special_tokens=ids
    )
    assert train[0]["text_dec"][:2].tolist() == [101, 104]
    assert all(
        token.startswith("[unused") for token in load(BERT).convert_ids_to_tokens([104, 203])
    )
