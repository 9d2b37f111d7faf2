"""Times one engine's loading and encoding, then compares its ids with a `.bin` file.

It runs in the engine's own environment, so it needs nothing but the standard library.
"""

import json
import sys
import time
from array import array
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

Encode = Callable[[list[str]], Any]
# From what `Encode` returns to all ids, piece by piece. It is not timed.
Unpack = Callable[[Any], Iterable[Iterable[int]]]


def tokenizers(file: str) -> tuple[Encode, Unpack]:
    module = import_module("tokenizers")
    tokenizer = module.Tokenizer.from_file(file)
    is_rewritten = not module.__version__.startswith("0.")
    encode = tokenizer.compile().encode_batch if is_rewritten else tokenizer.encode_batch_fast
    # Whatever the first call sets up is loading, and not encoding.
    encode(["a"], add_special_tokens=False)
    return (
        lambda texts: encode(texts, add_special_tokens=False),
        lambda encodings: (encoding.ids for encoding in encodings),
    )


def gigatoken(file: str) -> tuple[Encode, Unpack]:
    flatten = import_module("awkward").flatten
    tokenizer = import_module("gigatoken").Tokenizer(file)
    tokenizer.encode_batch(["a"])
    return tokenizer.encode_batch, lambda rows: [memoryview(flatten(rows).to_numpy())]


def fastokens(file: str) -> tuple[Encode, Unpack]:
    tokenizer = import_module("fastokens").Tokenizer.from_file(file)
    tokenizer.encode_batch_flat(["a"])
    return tokenizer.encode_batch_flat, lambda flat: [memoryview(flat[0]).cast("I")]


def has_ids(our_bin: str, typecode: str, ids: Iterable[Iterable[int]], is_whole: bool) -> bool:
    """Whether the file begins with `ids`, and has no others if they are those of the whole text."""

    def as_bytes(piece: Iterable[int]) -> bytes:
        is_ready = isinstance(piece, memoryview) and piece.itemsize == array(typecode).itemsize
        return bytes(piece if is_ready else array(typecode, piece))

    with Path(our_bin).open("rb") as ours:
        is_same = all(piece == ours.read(len(piece)) for piece in map(as_bytes, ids))
        return is_same and ours.tell() > 0 and not (is_whole and ours.read(1))


def main(
    engine: str,
    tokenizer_file: str,
    corpus: str,
    max_bytes: str,
    our_bin: str = "",
    typecode: str = "H",
) -> None:
    """`typecode` is `H` if our ids have two bytes, and `I` if they have four."""
    load = {function.__name__: function for function in (tokenizers, gigatoken, fastokens)}
    # Importing is not a part of loading.
    for module in [engine, "awkward"] if engine == "gigatoken" else [engine]:
        import_module(module)
    started = time.perf_counter()
    encode, unpack = load[engine](tokenizer_file)
    load_seconds = time.perf_counter() - started

    texts, num_bytes = [], 0
    with Path(corpus).open("rb") as lines:
        while num_bytes < float(max_bytes) and (line := lines.readline()):
            texts.append(json.loads(line)["text"])
            num_bytes += len(line)

    started = time.perf_counter()
    encoded = encode(texts)
    seconds = time.perf_counter() - started

    is_whole = num_bytes == Path(corpus).stat().st_size
    is_same = has_ids(our_bin, typecode, unpack(encoded), is_whole) if our_bin else None
    times = {"seconds": seconds, "load_seconds": load_seconds}
    print(json.dumps(times | {"num_bytes": num_bytes, "is_same": is_same}))


if __name__ == "__main__":
    main(*sys.argv[1:])
