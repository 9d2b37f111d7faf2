"""Tokenizers from names, paths, and other libraries' objects."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, SupportsInt, TypeAlias

from trainio._native import tokenizer as native
from trainio._values import Report, StrPath, name_of, to_json
from trainio.errors import OutOfRangeError, UsageError

TokenizerLike: TypeAlias = Any
"""A Hub name, a path, a `Tokenizer`, an object of transformers, tokenizers or sentencepiece, or a
wrapper that holds one of those as `.tokenizer`, as NeMo's and Megatron's do."""

_ID_LIMIT = 2**32


class Tokenizer:
    """Encodes text to the same ids as tokenizers 0.23. It is thread-safe and picklable.

    Attributes:
        name: The name or path that it was loaded from.
        engine: `trainio` and the kind of model, or `tokenizers 0.23` for an unusual pipeline.
        fingerprint: A hash of everything that determines the ids.
        vocab_size: The largest id plus one, added tokens included.
        special_tokens: `bos_token`, `eos_token` and the other named tokens that it has.
        additional_special_tokens: The special tokens that have no such name.
        chat_templates: The source of each template by name; usually only `default`.
    """

    def __init__(
        self, name: str, files: dict[str, bytes], tiktoken: dict[str, Any] | None = None
    ) -> None:
        """Load files that are in memory, each under its usual name. `load` finds them for you."""
        self._files, self._tiktoken = files, tiktoken
        self._native = native.Tokenizer(name, files, tiktoken)
        description = self._native.describe()
        self._before: list[int] = description["wrapping"][0]
        self._after: list[int] = description["wrapping"][1]
        self.name = name
        self.engine: str = description["engine"]
        self.fingerprint: str = description["fingerprint"]
        self.vocab_size: int = description["vocab_size"]
        self.special_tokens: dict[str, str] = description["special_tokens"]
        self.additional_special_tokens: list[str] = description["additional"]
        self.chat_templates: dict[str, str] = dict(description["chat_templates"])

    @classmethod
    def load(cls, tokenizer: TokenizerLike) -> "Tokenizer":
        """Load from the Hub, a folder or a file, or copy another library's tokenizer."""
        if isinstance(tokenizer, Tokenizer):
            return tokenizer
        if isinstance(tokenizer, str | os.PathLike):
            name = name_of(tokenizer)
            return cls(str(name), native.read_files(name))
        return cls(*_files_of(tokenizer))

    @classmethod
    def from_tiktoken(
        cls,
        file: StrPath,
        *,
        pattern: str | None = None,
        vocab_size: int | None = None,
        num_special_tokens: int | None = None,
        special_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load a tiktoken file, or Megatron's JSON form. The keywords supply what it lacks."""
        options = {
            "pattern": pattern,
            "vocab_size": vocab_size,
            "num_special_tokens": num_special_tokens,
            "special_tokens": special_tokens,
        }
        return cls(str(name_of(file)), native.read_files(os.fspath(file)), options)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of `text`, never truncated or padded."""
        ids = self._native.encode(text)
        return self._before + ids + self._after if add_special_tokens else ids

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of `text`, and where each token ends as an offset in `text.encode()`."""
        return self._native.encode_with_ends(text)

    def losses(self, text: str) -> Report:
        """What encoding `text` loses: `num_dropped_chars` and `num_unknown_tokens`."""
        return Report(self._native.losses(text))

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """The text of `ids`, special tokens included."""
        numbers = [int(number) for number in ids]
        for number in numbers:
            if not 0 <= number < _ID_LIMIT:
                raise OutOfRangeError(f"the tokenizer `{self.name}` has no token {number}")
        return self._native.decode(numbers)

    def token_id(self, token: str) -> int | None:
        """The id of a token, spelled as in the vocabulary."""
        return self._native.token_id(token)

    def token(self, id: int) -> str | None:
        """A token, spelled as in the vocabulary."""
        return self._native.token(id) if 0 <= id < _ID_LIMIT else None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.name, self._files, self._tiktoken)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size}, engine={self.engine!r})"


def tokenizer_spec(tokenizer: TokenizerLike) -> str:
    """A name that the Rust loader takes.

    An object is saved to trainio's cache as it is now, with any tokens added to it in memory.
    """
    if isinstance(tokenizer, str | os.PathLike):
        return name_of(tokenizer)
    if isinstance(tokenizer, Tokenizer):
        files = dict(tokenizer._files)
        if tokenizer._tiktoken is not None:
            files["tokenizer_config.json"] = to_json(
                {"trainio_tiktoken": tokenizer._tiktoken}
            ).encode()
        return native.save_to_cache(files)
    return native.save_to_cache(_files_of(tokenizer)[1])


def _files_of(tokenizer: Any) -> tuple[str, dict[str, bytes]]:
    """The name and files of another library's tokenizer, found without importing that library."""
    name = type(tokenizer).__name__
    found = tokenizer
    for _ in range(4):
        if hasattr(found, "backend_tokenizer"):
            return found.name_or_path or name, _transformers_files(found)
        if hasattr(found, "to_str") and hasattr(found, "pre_tokenizer"):
            return name, _files_of_backend(found, {})
        if hasattr(found, "serialized_model_proto"):
            return name, {"tokenizer.model": found.serialized_model_proto()}
        if getattr(found, "special_token_to_id", None):
            break  # NeMo's SentencePiece wrapper has tokens of its own, which the model lacks.
        inner = getattr(found, "tokenizer", None)
        found = getattr(found, "_tokenizer", None) if inner is None else inner
    raise UsageError(
        f"this `{name}` cannot be used as a tokenizer",
        hint="give a Hub name, a path, or a tokenizer of transformers that has `is_fast` set",
    )


def _transformers_files(tokenizer: Any) -> dict[str, bytes]:
    config = {
        **tokenizer.special_tokens_map,
        "tokenizer_class": "TokenizersBackend",
        "extra_special_tokens": [
            str(token)
            for token in getattr(tokenizer, "additional_special_tokens", None)
            or getattr(tokenizer, "extra_special_tokens", [])
        ],
        "split_special_tokens": tokenizer.split_special_tokens,
        "chat_template": tokenizer.chat_template,
    }
    return _files_of_backend(tokenizer.backend_tokenizer, config)


def _files_of_backend(backend: Any, config: dict[str, Any]) -> dict[str, bytes]:
    # tokenizers parses scores from a file inexactly. These are already parsed, so keep them exact.
    settings = json.dumps(config | {"exact_scores": True})
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": settings.encode()}
