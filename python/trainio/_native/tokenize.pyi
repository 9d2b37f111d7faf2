from collections.abc import Mapping, Sequence
from typing import Any

__all__ = ["merge", "tokenize"]

def tokenize(
    inputs: Sequence[str],
    output: str,
    options: Mapping[str, object],
    run_options: Mapping[str, object],
    cluster: object = None,
) -> dict[str, Any]: ...
def merge(inputs: Sequence[str], output: str, overwrite: bool) -> dict[str, Any]: ...
