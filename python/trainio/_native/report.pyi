from typing import Any

__all__ = ["write_html"]

def write_html(
    path: str, output: str, tokenizer: str | None, overwrite: bool
) -> dict[str, Any]: ...
