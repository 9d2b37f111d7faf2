from collections.abc import Iterator, Mapping
from typing import Any

__all__ = ["merge", "tokenize"]

def tokenize(
    options: Mapping[str, object], rows: Mapping[str, Iterator[object]], cluster: object = None
) -> dict[str, Any]: ...
def merge(options: Mapping[str, object]) -> dict[str, Any]: ...
