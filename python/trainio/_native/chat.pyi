from collections.abc import Mapping
from typing import Any, Self, final

from trainio._native.tokenizer import Tokenizer

__all__ = ["ChatEncoder"]

@final
class ChatEncoder:
    def __new__(
        cls, tokenizer: Tokenizer, template: str | None, options: Mapping[str, object]
    ) -> Self: ...
    def render(self, chat: Mapping[str, object]) -> str: ...
    def encode(self, chat: Mapping[str, object], as_transformers: bool) -> dict[str, Any]: ...
    def describe(self) -> dict[str, Any]: ...
