from collections.abc import Iterator, Mapping
from typing import Any

__all__ = ["pack", "tokenize_dataset"]

def pack(
    options: Mapping[str, object], rows: Mapping[str, Iterator[object]], cluster: object = None
) -> dict[str, Any]: ...
def tokenize_dataset(
    path: str,
    tokenizer: str,
    max_seq_length: int,
    dataset_kwargs: Mapping[str, object],
    compat: str | None,
) -> list[Any]: ...
