"""A command line of `preprocess_data.py` gives the files of Megatron's own tokenizers."""

import argparse
import base64
import json

import pytest

from support import EXAMPLE_TOKENIZER, SMOLLM2, cli, cli_report, hub_folder, oracle
from support.pretraining import UNUSUAL_TEXTS, jsonl, manual, pair, write_with_megatron

TEXTS = [*manual()[:100], *UNUSUAL_TEXTS]


def megatron_tokenizer(flags):
    parser = argparse.ArgumentParser()
    for name in ["type", "model", "metadata", "special-tokens"]:
        parser.add_argument(f"--tokenizer-{name}")
    for name in ["--vocab-file", "--merge-file", "--tiktoken-pattern"]:
        parser.add_argument(name)
    for name in ["hf-use-fast", "hf-include-special-tokens", "sentencepiece-legacy"]:
        parser.add_argument(f"--tokenizer-{name}", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--vocab-size", type=int)
    parser.add_argument("--tiktoken-num-special-tokens", type=int, default=1000)
    module = oracle("megatron.core.tokenizers.text.utils.build_tokenizer")
    return module.build_tokenizer(parser.parse_args(list(map(str, flags))))


@pytest.fixture
def compare(tmp_path):
    def run(*flags, texts=TEXTS):
        tokenizer = megatron_tokenizer(flags)
        options = {"eod": tokenizer.eod, "vocab_size": tokenizer.vocab_size}
        theirs = write_with_megatron(tmp_path / "theirs", texts, tokenizer.tokenize, **options)
        (tmp_path / "in.json").write_bytes(jsonl(texts))
        usual = ["--input", tmp_path / "in.json", "--output-prefix", tmp_path / "ours"]
        report = cli_report("tokenize", *usual, *flags, "--workers", 2, "--append-eod")
        assert pair(tmp_path / "ours_text_document") == pair(theirs)
        return report

    return run


@pytest.fixture
def vocabulary_folder(monkeypatch):
    """Megatron starts these types from a Hub model of its own choice; this gives it a local one."""

    def use(kind, name):
        module = oracle("megatron.core.tokenizers.text.libraries.megatron_hf_tokenizer")
        folder = hub_folder(name)
        monkeypatch.setitem(module.MEGATRON_CONFIG_MAP[kind], "tokenizer_name", str(folder))
        return folder

    return use


@pytest.mark.parametrize("name", [SMOLLM2, "google-bert/bert-base-uncased"])
@pytest.mark.parametrize("flags", [[], ["--tokenizer-hf-include-special-tokens"]])
def test_hugging_face(compare, name, flags):
    model = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", hub_folder(name)]
    report = compare(*model, "--tokenizer-hf-use-fast", *flags)
    assert any("no BOS or CLS was added" in note for note in report["notes"]) == (not flags)


def test_vocab_json_and_merges(compare, vocabulary_folder):
    folder = vocabulary_folder("GPT2BPETokenizer", "openai-community/gpt2")
    files = ["--vocab-file", folder / "vocab.json", "--merge-file", folder / "merges.txt"]
    compare("--tokenizer-type", "GPT2BPETokenizer", *files)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("BertWordPieceLowerCase", "google-bert/bert-base-uncased"),
        ("BertWordPieceCase", "google-bert/bert-base-cased"),
    ],
)
def test_vocab_txt(compare, vocabulary_folder, kind, name):
    compare("--tokenizer-type", kind, "--vocab-file", vocabulary_folder(kind, name) / "vocab.txt")


def test_sentencepiece_unigram(compare):
    model = hub_folder("google-t5/t5-small") / "spiece.model"
    compare("--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model)


@pytest.mark.parametrize("kind", ["GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_sentencepiece_bpe(compare, tmp_path, kind):
    oracle("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(manual()[:300]),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    compare("--tokenizer-type", kind, "--tokenizer-model", tmp_path / "tokenizer.model")


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_tiktoken(compare, tmp_path, pattern):
    words = sorted({f" {word}".encode() for word in " ".join(manual()[:60]).split()})
    starts = sorted({word[:end] for word in words for end in range(2, len(word) + 1)}, key=len)
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate([bytes([byte]) for byte in range(256)] + starts)
    ]
    (tmp_path / "ranks.json").write_text(json.dumps(entries))
    model = ["--tokenizer-type", "TikTokenizer", "--tokenizer-model", tmp_path / "ranks.json"]
    sizes = ["--vocab-size", 1200, "--tiktoken-num-special-tokens", 20]
    compare(*model, *sizes, "--tiktoken-pattern", pattern)


@pytest.mark.parametrize(("size", "dtype"), [(65_498, "uint16"), (65_499, "int32")])
def test_null_tokenizer_on_both_sides_of_megatrons_choice_of_type(compare, size, dtype):
    flags = ["--tokenizer-type", "NullTokenizer", "--vocab-size", size]
    assert compare(*flags, texts=["1 2 3", "65497 0"])["dtype"] == dtype


def test_flags_that_change_no_token_are_taken_and_differences_are_noted(tokenize, tmp_path):
    expected = pair(tokenize(jsonl(TEXTS), split_sentences=True).prefixes[0])
    command = (
        f"tokenize --input {tmp_path}/in*.jsonl --output-prefix {tmp_path}/ours --json-key text "
        f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {EXAMPLE_TOKENIZER} "
        "--tokenizer-hf-no-include-special-tokens --trust-remote-code --split-sentences "
        "--keep-newlines --lang english --workers 4 --partitions 2 --log-interval 10 "
        "--dataset-impl mmap --chunk-size 25"
    ).split()
    dealt = cli_report(*command)["notes"]
    sequential = cli_report(*command, "--keep-sequential-samples")["notes"]

    assert pair(tmp_path / "ours_text_sentence") == expected
    assert any("Punkt" in note for note in sequential)
    assert [note for note in dealt if note not in sequential] == [
        "documents keep their order; Megatron would deal them over its partitions"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", "v.json"], "--merge-file"),
        (["--tokenizer-type", "NullTokenizer"], "--vocab-size"),
        (["--tokenizer-type", "MultimodalTokenizer"], "HuggingFaceTokenizer"),
    ],
)
def test_an_incomplete_command_line_is_wrong_usage(tmp_path, flags, message):
    done = cli("tokenize", "--input", "-", "-o", tmp_path / "out", *flags, input="1 2 3")
    assert (done.returncode, message in done.stderr) == (2, True)
