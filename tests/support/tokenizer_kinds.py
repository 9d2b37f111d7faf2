"""Every kind of tokenizer, as `tokenizer.json`: from the Hub, or trained here in a model's form."""

import functools
import itertools
import json

from support import SMOLLM2, hub_folder, oracle, texts
from support.split_patterns import PATTERNS, STAGES

tokenizers = oracle("tokenizers")

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def hub(name):
    return json.loads((hub_folder(name) / "tokenizer.json").read_text("utf-8"))


def training_lines():
    lines = [line for text in texts.real(60_000) for line in text.splitlines(keepends=True)]
    return lines + texts.mixes(1000, seed=1)


@functools.cache
def trained_bytes():
    """Trained on text that was not cut, so that a cut in the wrong place changes ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=alphabet, max_token_length=20, show_progress=False
    )
    tokenizer.train_from_iterator(training_lines(), trainer)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer.to_str()


def byte_letters():
    """The character that stands for each byte in a byte-level vocabulary."""
    alphabet, moved = set(tokenizers.pre_tokenizers.ByteLevel.alphabet()), itertools.count(256)
    return [chr(byte if chr(byte) in alphabet else next(moved)) for byte in range(256)]


@functools.cache
def bytes_with_joints():
    """The same, with a last merge for each pair of bytes at the edge of a character beyond ASCII.

    Training never sees most characters, so without these a wrong cut beside one changes no id.
    """
    file, letters = json.loads(trained_bytes()), byte_letters()
    vocabulary, merges = file["model"]["vocab"], file["model"]["merges"]
    firsts, lasts, neighbours = range(0xC2, 0xF5), range(0x80, 0xC0), b"abeABc12 \n.'"
    for left, right in [
        *itertools.product([*neighbours, *lasts], firsts),
        *itertools.product(lasts, neighbours),
    ]:
        if (token := letters[left] + letters[right]) not in vocabulary:
            vocabulary[token] = len(vocabulary)
            merges.append([letters[left], letters[right]])
    for id, token in enumerate(file["added_tokens"], len(vocabulary)):
        token["id"] = id
    return json.dumps(file)


@functools.cache
def trained_marks(across_words):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    if not across_words:
        words = tokenizers.Regex("▁*[^▁]*")
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(words, "isolated")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000,
        limit_alphabet=130,
        max_token_length=16,
        special_tokens=["<unk>", "<s>", "</s>"],
        show_progress=False,
    )
    lines = [line.replace("<0x41>", "").replace("<unk>", "") for line in training_lines()]
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer.to_str()


def sequence(*stages):
    return {"type": "Sequence", "pretokenizers": stages, "normalizers": stages}


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def split_at(text, behavior):
    return split("", behavior) | {"pattern": {"String": text}}


def digits(individual):
    return {"type": "Digits", "individual_digits": individual}


def punctuation(behavior):
    return {"type": "Punctuation", "behavior": behavior}


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def byte_level(*stages, normalizer=None, last=BYTES, **model):
    file = json.loads(bytes_with_joints())
    file["model"] |= model
    return file | {"normalizer": normalizer, "pre_tokenizer": sequence(*stages, last)}


def marks(normalizer, pre_tokenizer, num_bytes=256, across_words=False, **model):
    file = json.loads(trained_marks(across_words))
    vocabulary = file["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(num_bytes)}
    file["model"] |= {"byte_fallback": num_bytes > 0} | model
    return file | {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}


def with_added_tokens(file):
    """Adds tokens with every flag, some of which overlap."""
    tokenizer, token = tokenizers.Tokenizer.from_str(json.dumps(file)), tokenizers.AddedToken
    tokenizer.add_tokens(
        [
            token("<l>", lstrip=True, normalized=False),
            token("<r>", rstrip=True, normalized=False),
            token("<lr>", lstrip=True, rstrip=True, normalized=True),
            token("<l><r>", normalized=False),
            token("the", single_word=True, normalized=False),
            token("HTTP", single_word=True, normalized=True),
            token("e\u0301", normalized=True),
            token("b a", normalized=True),
        ]
    )
    return json.loads(tokenizer.to_str())


def t5_with_bytes():
    file = hub("google-t5/t5-small")
    file["model"]["vocab"] += [[f"<0x{byte:02X}>", 0.0] for byte in range(0xF0)]
    file["model"]["byte_fallback"] = True
    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    normalizer = sequence(*({"type": kind} for kind in ["Nmt", "NFKD", "StripAccents"]), strip)
    return file | {"normalizer": normalizer, "pre_tokenizer": metaspace("always", False)}


LEGACY = sequence({"type": "Prepend", "prepend": "▁"}, TO_MARKS)
NO_SPLIT = split_at(" ", "MergedWithPrevious")
NFC = {"type": "NFC"}
# It matches single characters, so that matches are often neighbours.
DELIMITER = r"[\s\p{P}]"

# Byte-level pipelines that no published model has, so that no splitter can be written for them.
INVENTED = {
    "own-pattern": lambda: byte_level(
        split(r" ?\p{Lu}?\p{Ll}+| ?\p{Lu}+| ?\p{L}+|\d{1,2}| ?[^\s\p{L}\d]+|\s+(?!\S)|\s+")
    ),
    "gaps": lambda: byte_level(split(r"\p{L}+|\p{N}{1,2}")),
    "look-behind": lambda: byte_level(split(r"(?<=\s)\p{L}+|(\S)\1+|(?<![a-z])\d")),
    "anchors": lambda: byte_level(split(r"\p{N}"), split(r"^.|\s+$|(?i:ss|k)|\b\w+?\p{M}*\b")),
    "empty-matches": lambda: byte_level(split(r"(?=\p{Lu})|[\p{L}\p{M}]*")),
    "removed": lambda: byte_level(split(DELIMITER, "Removed")),
    "merged-with-previous": lambda: byte_level(split(DELIMITER, "MergedWithPrevious")),
    "merged-with-next": lambda: byte_level(split(DELIMITER, "MergedWithNext")),
    "contiguous": lambda: byte_level(split(DELIMITER, "Contiguous")),
    "inverted": lambda: byte_level(
        split(r"[^\t\p{Sc}]+", "Removed", invert=True),
        split(r"\S+", "MergedWithNext", invert=True),
        split(r"\P{N}", "MergedWithPrevious", invert=True),
        split(r"\p{L}", "Contiguous", invert=True),
    ),
    "whitespace-bytes": lambda: byte_level({"type": "Whitespace"}, digits(False)),
    "prefix-space": lambda: byte_level(
        split_at(". ", "MergedWithNext"),
        punctuation("Isolated"),
        last=BYTES | {"add_prefix_space": True, "use_regex": True},
    ),
    "prefix-each-word": lambda: byte_level(
        {"type": "WhitespaceSplit"}, last=BYTES | {"add_prefix_space": True}
    ),
}

BY_ENGINE = {
    "trainio byte-level BPE": {
        "gpt2": lambda: hub("openai-community/gpt2"),
        "smollm2": lambda: hub(SMOLLM2),
        "roberta": lambda: hub("FacebookAI/roberta-base"),
        # Also GLM-4.5.
        "llama3": lambda: byte_level(split(PATTERNS["llama3"]), ignore_merges=True),
        "qwen": lambda: byte_level(split(PATTERNS["qwen"]), normalizer=NFC),
        "qwen35": lambda: byte_level(split(PATTERNS["qwen35"]), normalizer=NFC),
        "deepseek-v3": lambda: byte_level(
            *map(split, STAGES["deepseek-v3"]), normalizer=sequence()
        ),
        "kimi": lambda: byte_level(split(PATTERNS["kimi"]), ignore_merges=True),
        "llama4": lambda: byte_level(split(PATTERNS["o200k"]), ignore_merges=True),
        "seed": lambda: byte_level(split(PATTERNS["seed"]), normalizer=NFC),
        "ling": lambda: byte_level(split(PATTERNS["ling"])),
        "bloom": lambda: byte_level(split(PATTERNS["bloom"])),
        "cohere": lambda: byte_level(*map(split, STAGES["cohere"])),
        "deepseek-coder": lambda: byte_level(*map(split, STAGES["deepseek-coder"]), digits(True)),
        # Its last two stages see the letters that stand for bytes, some of which are numbers.
        "falcon": lambda: byte_level(
            punctuation("Contiguous"),
            BYTES | {"use_regex": True},
            digits(False),
            last=split("[0-9][0-9][0-9]"),
        ),
        "o200k": lambda: byte_level(split(PATTERNS["o200k"], "Removed", invert=True)),
        "tekken": lambda: byte_level(split(PATTERNS["v2"]), ignore_merges=True),
        "bytes-added": lambda: with_added_tokens(
            byte_level(
                normalizer=sequence({"type": "NFKC"}, {"type": "Lowercase"}),
                last=BYTES | {"add_prefix_space": True, "use_regex": True},
            )
        ),
        **INVENTED,
    },
    "trainio WordPiece": {
        "bert-uncased": lambda: hub("google-bert/bert-base-uncased"),
        "bert-cased": lambda: hub("google-bert/bert-base-cased"),
        "bert-added": lambda: with_added_tokens(hub("google-bert/bert-base-uncased")),
    },
    "trainio Unigram": {
        "t5": lambda: hub("google-t5/t5-small"),
        "flan-t5": lambda: with_added_tokens(hub("google/flan-t5-small")),
        "xlm-roberta": lambda: hub("FacebookAI/xlm-roberta-base"),
        "unigram-bytes": t5_with_bytes,
    },
    "trainio SentencePiece BPE": {
        "llama2": lambda: marks(LEGACY, None),
        "llama2-added": lambda: with_added_tokens(marks(LEGACY, None, num_bytes=0xE0)),
        "mistral": lambda: with_added_tokens(marks(None, metaspace("first", False))),
        "gemma": lambda: marks(TO_MARKS, NO_SPLIT, across_words=True),
        "marks-unknown": lambda: marks(None, metaspace("always", True), 0, fuse_unk=False),
        "marks-dropped": lambda: marks(None, metaspace("never", True), 0, unk_token=None),
    },
    "tokenizers 0.23": {
        "whitespace": lambda: marks(NFC, {"type": "Whitespace"}),
    },
}
ENGINES = {kind: engine for engine, kinds in BY_ENGINE.items() for kind in kinds}


def source(kind):
    return json.dumps(BY_ENGINE[ENGINES[kind]][kind]() | {"truncation": None, "padding": None})
