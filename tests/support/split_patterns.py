"""The expressions with which byte-level tokenizers split text, as their makers spell them."""

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"


def _cased(capital, small, ending):
    return f"{PREFIX}{capital}*{small}+{ending}|{PREFIX}{capital}+{small}*{ending}"


def _without_han(characters):
    return characters.removesuffix("]") + r"&&[^\p{Han}]]"


def _with_real_breaks(pattern):
    """Some files hold the line breaks themselves, and not their escapes."""
    return pattern.replace(r"\r\n", "\r\n")


PATTERNS = {
    # Also GLM-4.5 and Granite 4.
    "llama3": rf"{CONTRACTIONS}|{PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}",
    "qwen": rf"{CONTRACTIONS}|{PREFIX}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}",
    "qwen35": rf"{CONTRACTIONS}|{PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}",
    "v1": rf"{PREFIX}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}",
    # Also Llama 4, gpt-oss and MiniMax.
    "o200k": _cased(CAPITAL, SMALL, f"{CONTRACTIONS}?")
    + rf"|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n/]*|{SPACES}",
    # Also Tekken and Nemotron.
    "v2": _cased(CAPITAL, SMALL, "") + rf"|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}",
    "kimi": r"[\p{Han}]+|"
    + _cased(_without_han(CAPITAL), _without_han(SMALL), f"{CONTRACTIONS}?")
    + rf"|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}",
    "seed": _with_real_breaks(
        rf"{CONTRACTIONS}|{PREFIX}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{SPACES}"
    ),
    "ling": rf"'(?i:[sdmt]|ll|ve|re)|{PREFIX}+\p{{L}}+|\p{{N}}|{SYMBOLS}+[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+",
    "bloom": " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+",
}

# These apply one after the other, each to the pieces that the one before it left.
STAGES = {
    # Also DeepSeek V4.
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        _with_real_breaks(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
            rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
        ),
    ],
    # Then it cuts at every digit.
    "deepseek-coder": [
        "[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    ],
    "cohere": [r"\d{1,3}(?=(?:\d{3})*\b)", PATTERNS["o200k"]],
}
