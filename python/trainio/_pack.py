"""Fine-tuning rows to packed files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from trainio._native import pack as native
from trainio._placement import BackendLike, placement
from trainio._tokenizer import TokenizerLike, tokenizer_spec
from trainio._values import Report, StrPath, as_paths, log_notes

Algorithm: TypeAlias = Literal["tight", "first_fit_shuffle", "first_fit_decreasing"]
Overflow: TypeAlias = Literal["error", "truncate", "drop", "split"]


class PackReport(Report):
    """What `pack` did. It has every key of `trainio pack --json`; these are the main ones."""

    output: str
    files: list[str]
    cached: bool
    shape: str
    num_samples: int
    num_packs: int
    lower_bound: int
    num_tokens: int
    num_trained_tokens: int
    num_truncated: int
    num_dropped: int
    num_skipped_rows: int
    fill: float
    valid: Report | None
    notes: list[str]
    trainer_settings: Report


def pack(
    inputs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    tokenizer: TokenizerLike,
    pack_size: int,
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
    encoding: str | None = None,
    metadata: StrPath | None = None,
    compat: Literal["nemo"] | None = None,
    dataset_kwargs: Mapping[str, Any] | None = None,
    on_bad_row: Literal["error", "skip"] = "error",
    workers: int | None = None,
    overwrite: bool = False,
    backend: BackendLike = None,
) -> PackReport:
    """Tokenize fine-tuning rows and pack them into sequences of `pack_size` tokens.

    The options are those of `trainio pack --help`. `tokenizer` may also be a transformers
    tokenizer, and `tools` a list. What was cut or left out is logged, and in the report's `notes`.

    `backend` is a `Backend`, its name or its dict. On Ray the output is the same, and `workers` is
    the number of threads in each task.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    options["tokenizer"] = tokenizer_spec(tokenizer)
    if isinstance(ignore_columns, str):
        options["ignore_columns"] = [ignore_columns]
    with placement(options.pop("backend", None)) as place:
        options["inputs"] = as_paths(map(place.reach, as_paths(inputs)))
        for name in options.keys() & {"output", "valid_output", "metadata", "tokenizer"}:
            options[name] = place.reach(options[name])
        report = PackReport(native.pack(options, place.cluster))
    log_notes(output, report.notes)
    return report
