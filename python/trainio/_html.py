"""A report as one web page."""

import os

from trainio._native import report as native
from trainio._tokenizer import TokenizerLike, tokenizer_spec
from trainio._values import Report, StrPath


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
    spec = None if tokenizer is None else tokenizer_spec(tokenizer)
    return Report(native.write_html(os.fspath(path), os.fspath(output), spec, overwrite))
