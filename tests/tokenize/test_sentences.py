"""`--split-sentences`."""

import pytest

import trainio
from support import EXAMPLE_TOKENIZER, hub_folder
from support.pretraining import (
    UNUSUAL_TEXTS,
    documents_of,
    encoder_of,
    jsonl,
    manual,
    pair,
    write_with_megatron,
)


@pytest.fixture
def split(tokenize):
    def run(texts, **options):
        decode = trainio.Tokenizer.load(EXAMPLE_TOKENIZER).decode
        report = tokenize(jsonl(texts), split_sentences=True, **options)
        return [list(map(decode, document)) for document in documents_of(report.prefixes[0])]

    return run


@pytest.mark.parametrize(
    ("lang", "sentences"),
    [
        ("english", ["Dr. Lee met Mr. J. Ray at 3 p.m. on Friday.", " Was it 2.5 km?", " No!"]),
        ("english", ["See example.com, e.g. the FAQ.", " The U.S. edition differs."]),
        ("english", ["A heading", "\n\nA sentence that is\nwrapped over lines.", "\nAnother."]),
        ("english", ["数据要先分词。", "然后呢？", "写入文件！"]),
        ("ja", ["今日は晴れです。", "明日は雨でしょう。"]),
        ("german", ["Das gilt z.B. am 3. Oktober.", " Dann ist frei."]),
        ("hi", ["यह पहला वाक्य है।", " यह दूसरा है।"]),
    ],
)
def test_known_sentences(split, lang, sentences):
    assert split(["".join(sentences)], lang=lang) == [sentences]


def test_no_text_is_lost(split):
    texts = ["\n\n".join(manual()[:500]), *manual()[500:600], *UNUSUAL_TEXTS]
    documents = split(texts)
    assert list(map("".join, documents)) == texts
    assert len(documents[0]) > 500


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_the_files_are_megatrons_for_the_same_sentences(tokenize, split, tmp_path, name):
    folder, texts = hub_folder(name), [*manual()[:150], *UNUSUAL_TEXTS]
    report = tokenize(jsonl(texts), tokenizer=folder, split_sentences=True, append_eod=True)
    options = {"eod": report.eod_id, "vocab_size": 32_100}
    theirs = write_with_megatron(tmp_path / "theirs", split(texts), encoder_of(folder), **options)
    assert pair(report.prefixes[0]) == pair(theirs)
