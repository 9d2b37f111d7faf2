"""What a packed file, a token file, a run file or a checkpoint holds."""

import os
from typing import Any

from trainio._native import report as native
from trainio._tokenizer import TokenizerLike, tokenizer_spec
from trainio._values import Report, StrPath, as_names, keywords


class Description(Report):
    """A report that prints as the command's text, with control codes escaped."""

    _text: str

    def __str__(self) -> str:
        return self._text


def inspect(path: StrPath) -> Description:
    """Describes a packed file, a token file, a run file or a checkpoint, as `trainio inspect`."""
    return _described(*native.inspect(os.fspath(path)))


def show(
    path: StrPath, *, index: int = 0, tokenizer: TokenizerLike | None = None, **options: Any
) -> Description:
    """One pack, document or raw row as text, with trained tokens marked, as `trainio show`.

    Raw rows need a `tokenizer`, and take the `options` of `pack` for reading, rows and chats.
    """
    given = keywords(options | {"index": index, "tokenizer": _spec(tokenizer)})
    if "ignore_columns" in given:
        given["ignore_columns"] = as_names(given["ignore_columns"])
    return _described(*native.show(os.fspath(path), given))


def verify(
    path: StrPath, *, tokenizer: TokenizerLike | None = None, allow_non_finite: bool = False
) -> Description:
    """Reads everything, as `trainio verify`. A fault is not raised: the verdict is `report.ok`."""
    return _described(*native.verify(os.fspath(path), _spec(tokenizer), allow_non_finite))


def write_html(
    path: StrPath,
    output: StrPath,
    *,
    tokenizer: TokenizerLike | None = None,
    overwrite: bool = False,
) -> Report:
    """Writes a page about a packed file, a token file, a run file or a checkpoint.

    This is `trainio inspect PATH --html OUTPUT`. `tokenizer` decodes the samples, in place of the
    one recorded with the data. The report lists the page's `faults` and `warnings`.
    """
    return Report(
        native.write_html(os.fspath(path), os.fspath(output), _spec(tokenizer), overwrite)
    )


def _spec(tokenizer: TokenizerLike | None) -> str | None:
    return None if tokenizer is None else tokenizer_spec(tokenizer)


def _described(values: dict[str, Any], text: str) -> Description:
    description = Description(values)
    description._text = text
    return description
