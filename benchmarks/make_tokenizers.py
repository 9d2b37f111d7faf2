"""Writes the large tokenizers that a folder lacks, each as NAME/tokenizer.json.

The vocabularies come from their makers' packages. `qwen35` and `deepseek` put those models' split
patterns over Qwen3's vocabulary, so they stand for the patterns and not for the models.
"""

import argparse
import base64
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from harness import ROOT

PACKAGES = ROOT / ".venvs" / "vocabularies"
END = "<|endoftext|>"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = rf"{CONTRACTIONS}|{PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN3 = rf"{CONTRACTIONS}|{PREFIX}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}"
QWEN35 = (
    rf"{CONTRACTIONS}|{PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
TEKKEN = (
    rf"{PREFIX}{CAPITAL}*{SMALL}+|{PREFIX}{CAPITAL}+{SMALL}*|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"
)
# DeepSeek's file holds the line breaks themselves, and not their escapes.
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
    ).replace(r"\r\n", "\r\n"),
]


def packaged(name: str) -> bytes:
    for file in PACKAGES.glob(f"lib/*/site-packages/{name}"):
        return file.read_bytes()
    sys.exit(f"`{PACKAGES}` has no `{name}`: `scripts/benchmark large_tokenizers` installs it")


def ranks_in_lines(name: str) -> list[str]:
    return packaged(name).decode().split()[::2]


def llama3_ranks() -> list[str]:
    return ranks_in_lines("llama_models/llama3/tokenizer.model")


def qwen_ranks() -> list[str]:
    return ranks_in_lines("qwen_agent/utils/qwen.tiktoken")


def tekken_ranks() -> list[str]:
    file = json.loads(packaged("mistral_common/data/tekken_240911.json"))
    num_ranks = file["config"]["default_vocab_size"] - file["config"]["default_num_special_tokens"]
    return [entry["token_bytes"] for entry in file["vocab"][:num_ranks]]


@dataclass(frozen=True)
class Recipe:
    # Each token in Base64, by rank.
    ranks: Callable[[], list[str]]
    patterns: list[str]
    # Qwen normalizes to NFC and always merges. The others take a known word whole.
    is_qwen: bool = False


RECIPES = {
    "llama3": Recipe(llama3_ranks, [LLAMA3]),
    "qwen3": Recipe(qwen_ranks, [QWEN3], is_qwen=True),
    "qwen35": Recipe(qwen_ranks, [QWEN35], is_qwen=True),
    "deepseek": Recipe(qwen_ranks, DEEPSEEK),
    "tekken": Recipe(tekken_ranks, [TEKKEN]),
}


def spelled(ranks: list[str]) -> list[str]:
    """The tokens in the byte-level alphabet, where unprintable bytes are moved to U+0100 and on."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    unprintable = (byte for byte in range(256) if chr(byte) not in alphabet)
    moved = {byte: code for code, byte in enumerate(unprintable, 0x100)}
    return [base64.b64decode(token).decode("latin-1").translate(moved) for token in ranks]


def merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """Any two tokens that spell a third, in the order of the third and then of the first."""
    found = []
    for token in ids:
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        known = (pair for pair in halves if pair[0] in ids and pair[1] in ids)
        found += sorted(known, key=lambda pair: ids[pair[0]])
    return found


def build(recipe: Recipe) -> Tokenizer:
    ids = {token: rank for rank, token in enumerate(spelled(recipe.ranks()))}
    tokenizer = Tokenizer(models.BPE(ids, merges(ids), ignore_merges=not recipe.is_qwen))
    if recipe.is_qwen:
        tokenizer.normalizer = normalizers.NFC()
    stages = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in recipe.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*stages, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    for name, recipe in RECIPES.items():
        folder = root / name
        if (folder / "tokenizer.json").exists():
            continue
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
        build(recipe).save(str(folder / "tokenizer.partial"))
        (folder / "tokenizer.partial").rename(folder / "tokenizer.json")


if __name__ == "__main__":
    main()
