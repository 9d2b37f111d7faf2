"""Digests of the ids that tokenizers gives, kept on disk because it is slow on much text."""

import hashlib
import json
import os
from array import array

from support import ROOT, oracle

tokenizers = oracle("tokenizers")

FOLDER = ROOT / ".venvs" / "known-ids"
DIGEST_BYTES = 8
BATCH_SIZE = 256


def digest(ids):
    return hashlib.blake2b(array("I", ids), digest_size=DIGEST_BYTES).digest()


def digests(source, documents):
    """For each document, the digest of its ids with the `tokenizer.json` in `source`.

    The file's name is a hash of all that decides them, so a change to any of it computes them anew.
    """
    key = hashlib.sha256(json.dumps([tokenizers.__version__, source, documents]).encode())
    file = FOLDER / key.hexdigest()
    if not file.exists() or file.stat().st_size != DIGEST_BYTES * len(documents):
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}")
        partial.write_bytes(b"".join(_compute(source, documents)))
        partial.rename(file)
    known = file.read_bytes()
    return [known[at : at + DIGEST_BYTES] for at in range(0, len(known), DIGEST_BYTES)]


def _compute(source, documents):
    encode = tokenizers.Tokenizer.from_str(source).encode_batch_fast
    for start in range(0, len(documents), BATCH_SIZE):
        for encoding in encode(documents[start : start + BATCH_SIZE], add_special_tokens=False):
            yield digest(encoding.ids)
