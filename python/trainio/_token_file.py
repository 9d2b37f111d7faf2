"""Megatron token files as NumPy arrays."""

import operator
import os
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from trainio._native.token_file import MappedTokens
from trainio._values import Report, StrPath, name_of
from trainio.errors import OutOfRangeError, UnsupportedError


class TokenFile:
    """A `.bin` and `.idx` pair, given by their prefix or by either name.

    Like Megatron's `IndexedDataset`, it is a list of sequences. Every array is a read-only view
    of the mapped files, and stays valid after the `TokenFile` is gone. A pickle holds the path.
    For a file in an object store, sequences and documents are fetched on demand.

    Attributes:
        sequence_lengths: The number of tokens in each sequence.
        sequence_pointers: The byte offset of each sequence in the `.bin`.
        document_indices: The first sequence of each document, then the number of sequences.
        sequence_modes: The modality of each sequence, or None.
    """

    def __init__(self, path: StrPath) -> None:
        self._mapped = MappedTokens(os.fspath(path))
        tokens, lengths, pointers, documents, modes = self._mapped.arrays()
        self.prefix = name_of(self._mapped.prefix)
        self.dtype = np.dtype(self._mapped.dtype).newbyteorder("<")
        self._tokens: NDArray[Any] = tokens.view(self.dtype)
        self.sequence_lengths: NDArray[np.int32] = lengths.view("<i4")
        self.sequence_pointers: NDArray[np.int64] = pointers.view("<i8")
        self.document_indices: NDArray[np.int64] = documents.view("<i8")
        self.sequence_modes = modes.view(np.int8) if len(modes) else None
        self.num_tokens = self._mapped.num_tokens
        self.num_sequences = len(self.sequence_lengths)
        self.num_documents = len(self.document_indices) - 1

    @property
    def tokens(self) -> NDArray[Any]:
        """All tokens of a local file, back to back."""
        if len(self._tokens) < self.num_tokens:
            raise UnsupportedError(
                f"`{self.prefix}` is remote, so its tokens are not one array",
                hint="read sequences or documents, or copy the files to this machine",
            )
        return self._tokens

    def _between(self, start: int, end: int) -> NDArray[Any]:
        if end <= len(self._tokens):
            return self._tokens[start:end]
        return np.frombuffer(self._mapped.read(start, end), self.dtype)

    def __len__(self) -> int:
        return self.num_sequences

    def __getitem__(self, index: SupportsIndex) -> NDArray[Any]:
        start, end = self._mapped.token_range(self._position(index, len(self), "sequence"))
        return self._between(start, end)

    def document(self, index: SupportsIndex) -> NDArray[Any]:
        """The tokens of all sequences of one document."""
        position = self._position(index, self.num_documents, "document")
        start, end = self._mapped.document_token_range(position)
        return self._between(start, end)

    @property
    def record(self) -> Report | None:
        """The sidecar, with the tokenizer, options, counts and checksums, if there is one."""
        record = self._mapped.record()
        return None if record is None else Report(record)

    @property
    def fingerprint(self) -> str:
        """A hash of the content, which moving the files does not change."""
        return self._mapped.fingerprint()

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.prefix,)

    def __repr__(self) -> str:
        counts = f"{self.num_documents:,} documents, {self.num_tokens:,} {self.dtype.name} tokens"
        return f"<TokenFile {self.prefix!r}: {counts}>"

    def _position(self, index: SupportsIndex, count: int, noun: str) -> int:
        position = operator.index(index)
        if not -count <= position < count:
            raise OutOfRangeError(f"no {noun} {position}: `{self.prefix}` has {count:,}")
        return position % count
