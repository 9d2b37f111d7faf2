"""Tokenizes fine-tuning rows into packed files."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from trainio._inputs import Data, Inputs
from trainio._native import pack as native
from trainio._placement import BackendLike, placement
from trainio._tokenizer import TokenizerLike
from trainio._values import Report, StrPath, keywords, log_notes

Algorithm: TypeAlias = Literal["tight", "first_fit_shuffle", "first_fit_decreasing"]
Overflow: TypeAlias = Literal["error", "truncate", "drop", "split"]


class PackReport(Report):
    """What `pack` did. It has every key of `trainio pack --json`; these are the main ones."""

    output: str
    files: list[str]
    cached: bool
    shard: str | None
    num_resumed_rows: int
    task: str
    shape: str
    num_samples: int
    num_packs: int
    lower_bound: int
    num_tokens: int
    num_trained_tokens: int
    num_truncated: int
    num_dropped: int
    num_skipped_rows: int
    num_equal_pairs: int
    num_repeated_prompts: int
    num_duplicates: int
    num_contaminated: int
    sources: list[dict[str, Any]]
    fill: float
    valid: Report | None
    notes: list[str]
    trainer_settings: Report


def pack(
    inputs: Inputs | None = None,
    output: StrPath | None = None,
    *,
    tokenizer: TokenizerLike,
    task: Literal["sft", "preference", "feedback", "prompts"] = "sft",
    pack_size: int | None = None,
    unpacked: bool = False,
    mix: StrPath | None = None,
    trained_tokens: int | None = None,
    dedup: bool = False,
    decontaminate: Data | None = None,
    question_key: str | None = None,
    rejects: StrPath | None = None,
    format: Literal["nemo", "bridge", "hf"] | None = None,
    max_length: int | None = None,
    overflow: Overflow = "error",
    pad_multiple: int = 1,
    valid_fraction: float | None = None,
    valid_output: StrPath | None = None,
    valid_key: str | None = None,
    algorithm: Algorithm | None = None,
    seed: int = 0,
    chat_template: StrPath | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    date: str | None = None,
    tools: StrPath | Sequence[Mapping[str, Any]] | None = None,
    train_on: Literal["assistant", "last", "all"] = "assistant",
    accept_omissions: bool = False,
    append_stop_token: bool = False,
    turns: Literal["auto", "separate", "together"] = "auto",
    special_tokens_in_text: Literal["error", "keep", "text"] = "error",
    columns: Mapping[str, str] | None = None,
    ignore_columns: str | Sequence[str] | None = None,
    prompt_template: str | None = None,
    label_key: str | None = None,
    shape: str | None = None,
    input_format: str | None = None,
    text_rows: Literal["line", "paragraph", "file"] | None = None,
    split: str | None = None,
    subset: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    metadata: StrPath | None = None,
    compat: Literal["nemo"] | None = None,
    dataset_kwargs: Mapping[str, Any] | None = None,
    on_bad_row: Literal["error", "skip"] = "error",
    shard: str | tuple[int, int] | None = None,
    workers: int | None = None,
    save_every: float | None = None,
    overwrite: bool = False,
    backend: BackendLike = None,
) -> PackReport:
    """Tokenize fine-tuning rows and pack them into sequences of `pack_size` tokens.

    `inputs` is a path, rows in memory, a `Source`, or a list of those. Rows in memory are a
    `datasets.Dataset`, a pandas or Polars frame, an Arrow table or stream, or an iterable of dicts.

    The options are those of `trainio pack --help`. `tokenizer` may also be a transformers
    tokenizer, and `tools` a list. What was cut or left out is logged, and in the report's `notes`.

    `shard` is `"I/N"` or `(I, N)`, counted from 0; give each shard its own `output`, then `merge`
    them. Calling again after a kill resumes from the saved progress.

    `backend` is a `Backend`, its name or its dict. On Ray the output is the same, and `workers` is
    the number of threads in each task.
    """
    options = keywords(locals(), "backend")
    with placement(backend) as place:
        report = PackReport(place.run(native.pack, inputs, options))
    log_notes(output or "", report.notes)
    return report
