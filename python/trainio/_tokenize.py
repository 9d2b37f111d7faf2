"""Tokenizes pretraining text into Megatron token files."""

from collections.abc import Iterable
from typing import Any, Literal

from trainio._inputs import Data
from trainio._native import tokenize as native
from trainio._placement import BackendLike, placement
from trainio._tokenizer import TokenizerLike
from trainio._values import Report, StrPath, as_paths, keywords, log_notes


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
    num_duplicates: int
    num_contaminated: int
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
    inputs: Data,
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
    dedup: bool = False,
    decontaminate: Data | None = None,
    question_key: str | None = None,
    rejects: StrPath | None = None,
    on_bad_row: Literal["error", "skip"] = "error",
    input_format: str | None = None,
    text_rows: Literal["line", "paragraph", "file"] = "line",
    split: str | None = None,
    subset: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    shard: str | tuple[int, int] | None = None,
    workers: int | None = None,
    save_every: float | None = None,
    overwrite: bool = False,
    backend: BackendLike = None,
    **tokenizer_options: object,
) -> TokenizeReport:
    """Writes `{output}_{key}_document.bin` and `.idx` for each key, as `trainio tokenize` does.

    `inputs` is a path, rows in memory as for `pack`, or a list of those.

    `tokenizer` is a Hub name, a folder, a file or a tokenizer object. `tokenizer_options` say what
    a bare file does not, under Megatron's names: `tokenizer_type`, `merge_file`, `vocab_size`,
    `tiktoken_pattern`, `tiktoken_num_special_tokens` and `tokenizer_special_tokens`.

    `split` and `subset` choose among the files of a data set's folder, as in `split="train"`.
    `encoding` is that of text files without a byte-order mark, such as `"windows-1252"`.

    `shard` is `"I/N"` or `(I, N)`, counted from 0; give each shard its own `output`, then `merge`
    them. Calling again after a kill resumes from the saved progress.

    `backend` is a `Backend`, its name or its dict. On Ray the output is the same, and `workers` is
    the number of threads in each task.
    """
    options = keywords(locals(), "backend", "tokenizer_options") | tokenizer_options
    with placement(backend) as place:
        report = TokenizeReport(place.run(native.tokenize, inputs, options))
    log_notes(output, report.notes)
    return report


def merge(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    valid_output: StrPath | None = None,
    metadata: StrPath | None = None,
    rejects: StrPath | None = None,
    overwrite: bool = False,
) -> Report:
    """Joins the shards of `pack` into packed files, or token files into `{output}.bin` and `.idx`.

    Shards are sorted by number and must all be present. Other token files keep the order given.
    `valid_output` and `metadata` are for shards of `pack`, whose merge gives `pack`'s report.
    """
    options = keywords(locals())
    report = Report(native.merge(options | {"inputs": as_paths(inputs)}))
    if "num_packs" in report:
        log_notes(output, report.notes)
    return report
