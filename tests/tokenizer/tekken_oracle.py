"""Prints what mistral-common's Tekkenizer makes of each `tekken.json`, or null if it refuses one.

Usage: tekken_oracle.py QUESTIONS FILE...
QUESTIONS is a JSON object with `texts` to encode and `ids` to decode.
"""

import json
import sys
from pathlib import Path
from typing import Any

from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer


def answers(file: str, texts: list[str], ids: list[list[int]]) -> dict[str, Any] | None:
    try:
        tokenizer = Tekkenizer.from_file(file)
    except (AssertionError, KeyError, ValueError):
        return None
    return {
        "vocab_size": tokenizer.n_words,
        "specials": [tokenizer.id_to_piece(id) for id in range(tokenizer.num_special_tokens)],
        "roles": {role: getattr(tokenizer, f"{role}_id") for role in ["bos", "eos", "pad", "unk"]},
        "encoded": [tokenizer.encode(text, bos=True, eos=False) for text in texts],
        "decoded": [tokenizer.decode(some, SpecialTokenPolicy.KEEP) for some in ids],
    }


if __name__ == "__main__":
    questions = json.loads(Path(sys.argv[1]).read_bytes())
    print(json.dumps([answers(file, **questions) for file in sys.argv[2:]]))
