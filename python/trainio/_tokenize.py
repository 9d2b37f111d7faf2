"""Pretraining text to Megatron token files."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from trainio._native import tokenize as native
from trainio._placement import BackendLike, placement
from trainio._tokenizer import TokenizerLike, tokenizer_spec
from trainio._values import Report, StrPath, as_paths, log_notes


class TokenizeReport(Report):
    """What `trainio tokenize --json` prints. The counts are sums over all keys."""

    files: list[str]
    outputs: list[dict[str, Any]]
    num_documents: int
    num_sequences: int
    num_tokens: int
    num_empty_documents: int
    num_dropped_chars: int
    num_unknown_tokens: int
    num_special_tokens_in_text: int | None
    num_skipped_rows: int
    num_resumed_rows: int
    dtype: str
    engine: str
    cached: bool
    notes: list[str]

    @property
    def prefixes(self) -> list[str]:
        """The files of each key, as `TokenFile`, `merge` and Megatron take them."""
        return [output["prefix"] for output in self.outputs]


def tokenize(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    tokenizer: TokenizerLike = "",
    json_keys: str | Iterable[str] = "text",
    append_eod: bool = False,
    eod_token: str | None = None,
    add_special_tokens: bool = False,
    split_sentences: bool = False,
    lang: str = "english",
    dtype: str | None = None,
    on_bad_row: Literal["error", "skip"] = "error",
    input_format: str | None = None,
    text_rows: Literal["line", "paragraph", "file"] = "line",
    split: str | None = None,
    subset: str | None = None,
    encoding: str | None = None,
    shard: str | tuple[int, int] | None = None,
    workers: int | None = None,
    save_every: float | None = None,
    overwrite: bool = False,
    backend: BackendLike = None,
    **tokenizer_options: object,
) -> TokenizeReport:
    """Writes `{output}_{key}_document.bin` and `.idx` for each key, as `trainio tokenize` does.

    `tokenizer` is a Hub name, a folder, a file or a tokenizer object. `tokenizer_options` say what
    a bare file does not, under Megatron's names: `tokenizer_type`, `merge_file`, `vocab_size`,
    `tiktoken_pattern`, `tiktoken_num_special_tokens` and `tokenizer_special_tokens`.

    `split` and `subset` choose among the files of a data set's folder, as in `split="train"`.
    `encoding` is that of text files without a byte-order mark, such as `"windows-1252"`.

    `shard` is `"I/N"` or `(I, N)`, counted from 0; give each shard its own `output`, then `merge`
    them. Calling again after a kill goes on from the saved progress.

    `backend` is a `Backend`, its name or its dict. On Ray the output is the same, and `workers` is
    the number of threads in each task.
    """
    options: dict[str, object] = {
        "tokenizer_options": tokenizer_options,
        "json_keys": [json_keys] if isinstance(json_keys, str) else list(json_keys),
        "append_eod": append_eod,
        "eod_token": eod_token,
        "add_special_tokens": add_special_tokens,
        "split_sentences": split_sentences,
        "lang": lang,
        "dtype": dtype,
        "on_bad_row": on_bad_row,
        "input_format": input_format,
        "text_rows": text_rows,
        "split": split,
        "subset": subset,
        "encoding": encoding,
    }
    run_options = {
        "shard": "/".join(map(str, shard)) if isinstance(shard, tuple) else shard,
        "workers": workers,
        "save_every": save_every,
        "overwrite": overwrite,
    }
    with placement(backend) as place:
        options["tokenizer"] = place.reach(tokenizer_spec(tokenizer))
        paths, prefix = as_paths(map(place.reach, as_paths(inputs))), os.fspath(place.reach(output))
        report = TokenizeReport(native.tokenize(paths, prefix, options, run_options, place.cluster))
    log_notes(output, report.notes)
    return report


def merge(
    inputs: StrPath | Iterable[StrPath], output: StrPath, *, overwrite: bool = False
) -> Report:
    """Joins token files, given as prefixes or globs, into `{output}.bin` and `.idx`.

    Shards go in their own order and must be a whole set. Other files go in the order given.
    """
    return Report(native.merge(as_paths(inputs), os.fspath(output), overwrite))
