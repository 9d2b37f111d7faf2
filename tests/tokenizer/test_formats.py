"""Vocabulary files other than `tokenizer.json`, against the programs that they were made for."""

import base64
import io
import json
import shutil

import pytest

import trainio
from support import hub_folder, oracle, texts, write_jsonl
from support import tokenizer_kinds as kinds
from trainio import Tokenizer


def sample(extra=()):
    hard = texts.mixes(800, extra) + texts.in_contexts(texts.scalars(step=2003))
    return ["", *texts.real(60_000), *hard]


def assert_same_ids(ours, encode, documents):
    assert ours.engine.startswith("trainio ")
    for text in sorted(documents, key=len):
        assert ours.encode(text) == encode(text), ascii(text[:300])


def copied(model, names, folder):
    return [shutil.copy(hub_folder(model) / name, folder) for name in names]


@pytest.mark.parametrize("case", ["cased", "uncased"])
def test_vocab_txt(tmp_path, case):
    [file] = copied(f"google-bert/bert-base-{case}", ["vocab.txt"], tmp_path)
    theirs = kinds.tokenizers.BertWordPieceTokenizer(file, lowercase=case == "uncased")
    ours = Tokenizer.load(file)
    documents = sample(["[MASK]", "[SEP]"])
    assert_same_ids(ours, lambda text: theirs.encode(text, add_special_tokens=False).ids, documents)
    assert ours.encode("Hello", add_special_tokens=True) == theirs.encode("Hello").ids


def test_vocab_json_with_merges(tmp_path):
    files = copied("openai-community/gpt2", ["vocab.json", "merges.txt"], tmp_path)
    theirs = kinds.tokenizers.ByteLevelBPETokenizer(*files)
    theirs.add_special_tokens(["<|endoftext|>"])
    ours = Tokenizer.load(tmp_path)
    assert_same_ids(ours, lambda text: theirs.encode(text).ids, sample(["<|endoftext|>"]))
    assert ours.fingerprint == Tokenizer.load(files[0]).fingerprint


USER_PIECES = ["<sep>", "\ufb01", "he", "====", "the"]
LLAMA = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "byte_fallback": True,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
}
TRAINED = {
    "bpe": {"model_type": "bpe"},
    "bpe-llama": {"model_type": "bpe", **LLAMA},
    "bpe-across-words": {"model_type": "bpe", "split_by_whitespace": False},
    "bpe-user": {"model_type": "bpe", "user_defined_symbols": USER_PIECES, "pad_id": 3},
    "unigram-llama": {"model_type": "unigram", **LLAMA, "add_dummy_prefix": False},
    "unigram-user": {"user_defined_symbols": USER_PIECES, "normalization_rule_name": "nfkc_cf"},
}
PUBLISHED = {
    "t5": ("google-t5/t5-small", "spiece.model"),
    "xlm-roberta": ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"),
}


def train(**options):
    model = io.BytesIO()
    lines = (line for text in texts.real(100_000) for line in text.splitlines())
    oracle("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=model,
        vocab_size=1000,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@pytest.mark.parametrize("kind", [*TRAINED, *PUBLISHED])
def test_sentencepiece(tmp_path, kind):
    if kind in TRAINED:
        file = tmp_path / "trained.model"
        file.write_bytes(train(**TRAINED[kind]))
    else:
        file = hub_folder(PUBLISHED[kind][0]) / PUBLISHED[kind][1]
    theirs = oracle("sentencepiece").SentencePieceProcessor(str(file))
    ours = Tokenizer.load(file)
    # Over a long text the sum of scores loses precision, which settles ties.
    long = "".join(texts.real(200_000))
    assert_same_ids(ours, theirs.encode, [*sample([*USER_PIECES, "<s>", "</s>"]), long])
    assert ours.vocab_size == theirs.vocab_size()
    for role in ["bos", "eos", "pad", "unk"]:
        token = ours.special_tokens.get(f"{role}_token")
        assert (ours.token_id(token) if token else -1) == getattr(theirs, f"{role}_id")()
    ids = theirs.encode("It is what it is.")
    assert ours.decode(ids) == theirs.decode(ids)
    assert Tokenizer.load(theirs).fingerprint == ours.fingerprint


def test_sentencepiece_merges_equal_scores_from_the_left(tmp_path):
    """Llama 2 gives all its runs of spaces one score."""
    oracle("sentencepiece")
    model = oracle("sentencepiece.sentencepiece_model_pb2").ModelProto()
    model.ParseFromString(train(**TRAINED["bpe-llama"]))
    for piece in model.pieces:
        piece.score = -1e9 if set(piece.piece) == {"▁"} else piece.score // 50
    (tmp_path / "tied.model").write_bytes(model.SerializeToString())
    theirs = oracle("sentencepiece").SentencePieceProcessor(str(tmp_path / "tied.model"))
    spaces = [" " * length + "x" for length in range(100)]
    assert_same_ids(Tokenizer.load(tmp_path / "tied.model"), theirs.encode, sample() + spaces)


def ranks():
    """The trained byte-level vocabulary, as tiktoken's list of byte strings."""
    byte_of = {letter: byte for byte, letter in enumerate(kinds.byte_letters())}
    vocabulary = json.loads(kinds.trained_bytes())["model"]["vocab"]
    return [bytes(byte_of[c] for c in token) for token in sorted(vocabulary, key=vocabulary.get)]


@pytest.mark.parametrize("pattern", ["llama3", "o200k", "v1"])
def test_tiktoken_lines(tmp_path, pattern):
    tokens, file = ranks(), tmp_path / "ranks.tiktoken"
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    file.write_bytes(b"".join(lines))
    theirs = oracle("tiktoken").Encoding(
        "test",
        pat_str=kinds.PATTERNS[pattern],
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={"<|endoftext|>": len(tokens)},
    )
    ours = Tokenizer.from_tiktoken(file, pattern=pattern)
    documents = sample(["<|endoftext|>"])
    assert_same_ids(ours, lambda text: theirs.encode(text, allowed_special="all"), documents)
    # A job gets the tokenizer with its pattern, which the file does not hold.
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": (text := "It's 12345  Apples\n\n")}])
    [prefix] = trainio.tokenize(source, tmp_path / "a", tokenizer=ours).prefixes
    assert trainio.TokenFile(prefix).tokens.tolist() == theirs.encode(text)


def test_tiktoken_json_reserves_the_first_ids(tmp_path):
    tokens, file = ranks(), tmp_path / "ranks.json"
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    file.write_text(json.dumps(entries))
    theirs = oracle("tiktoken").Encoding(
        "test",
        pat_str=kinds.PATTERNS["v2"],
        mergeable_ranks={token: 10 + rank for rank, token in enumerate(tokens[:2990])},
        special_tokens={"<unk>": 0, "<s>": 1, "</s>": 2},
    )
    ours = Tokenizer.from_tiktoken(file, vocab_size=3000, num_special_tokens=10)
    assert_same_ids(ours, lambda text: theirs.encode(text, allowed_special="all"), sample(["</s>"]))
    assert ours.vocab_size == 3000
