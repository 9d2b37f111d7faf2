"""Encodes one chat with a chat template, as `trainio pack` would."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from trainio._native.chat import ChatEncoder, read_template
from trainio._tokenizer import Tokenizer, TokenizerLike
from trainio._values import Report, as_paths, keywords

Objects: TypeAlias = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class EncodedChat:
    """The tokens of one chat. `print` shows its text with the targets between `⟦` and `⟧`."""

    ids: list[int]
    mask: list[bool]
    """Whether each token is a target. It is not shifted."""
    stretches: list[tuple[str, bool]]
    """The decoded text, split wherever the mask changes, and whether each span is trained."""
    counts: Report
    """What the template left out, and what was added or corrected."""
    notes: list[str]
    """One sentence for each count that is not zero."""

    def __str__(self) -> str:
        return "".join(f"⟦{text}⟧" if trained else text for text, trained in self.stretches)


class ChatTemplate:
    """A chat template bound to a tokenizer.

    `template` is Jinja source, a file, a model's folder, a Hub name, or the name of one of the
    tokenizer's templates. By default the tokenizer's own is used. The options are those of
    `trainio.pack`.
    """

    def __init__(
        self,
        tokenizer: TokenizerLike,
        template: str | os.PathLike[str] | None = None,
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        date: str | None = None,
        train_on: Literal["assistant", "last", "all"] = "assistant",
        accept_omissions: bool = False,
        append_stop_token: bool = False,
        turns: Literal["auto", "separate", "together"] = "auto",
        special_tokens_in_text: Literal["error", "keep", "text"] = "error",
    ) -> None:
        given = keywords(locals(), "tokenizer", "template")
        self._native = ChatEncoder(Tokenizer.load(tokenizer)._native, _source(template), given)

    def render(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The text that `encode` tokenizes."""
        chat = {"messages": messages, "tools": tools, "template_kwargs": template_kwargs}
        return self._native.render(chat)

    def encode(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        as_transformers: bool = False,
    ) -> EncodedChat:
        """The whole chat as one sequence, as `pack` gives it with `turns="together"`.

        If the template hides the reasoning of earlier replies, it is missing here. Train on
        `samples` instead.

        `as_transformers` gives what `--compat nemo` starts from: the mask of the template's
        generation tags unchanged, or every token if it has none, and no check for omissions.
        """
        chat = {"messages": messages, "tools": tools, "template_kwargs": template_kwargs}
        return _encoded(self._native.encode(chat, as_transformers))

    def samples(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EncodedChat]:
        """The samples that `pack` makes of the chat, in order. Each has the whole chat's counts."""
        chat = {"messages": messages, "tools": tools, "template_kwargs": template_kwargs}
        return [_encoded(sample) for sample in self._native.samples(chat)]

    def describe(self) -> Report:
        """The template's `stop_tokens` and `warnings`, and the other facts that `pack` reports."""
        return Report(self._native.describe())


def _encoded(found: Mapping[str, Any]) -> EncodedChat:
    stretches = [(text, trained) for text, trained in found["stretches"]]
    counts = Report(found["counts"])
    return EncodedChat(found["ids"], found["mask"], stretches, counts, found["notes"])


def _source(template: str | os.PathLike[str] | None) -> str | None:
    if template is None or (isinstance(template, str) and not _is_place(template)):
        return template
    return read_template(as_paths(template)[0])


def _is_place(text: str) -> bool:
    """Whether this names a file, a folder, a URL or a Hub model, and so is not Jinja source."""
    # `Path.exists` raises on text that is too long for a path.
    return bool(re.fullmatch(r"[^\s{]*/[^\s{]*", text)) or os.path.exists(text)  # noqa: PTH110
