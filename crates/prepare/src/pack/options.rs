//! The options of `pack`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use trainio_chat::{SpecialTokensInText, TrainOn, Turns};
use trainio_corpus::packed::Format;
use trainio_packing::Algorithm;
use trainio_rows::{OnBadRow, TextRows};
use trainio_store::Location;
use trainio_text::Shape;

/// Everything that `pack` can be told. Each field is named as its flag is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// Files, globs and folders of rows; `-` for standard input.
    pub inputs: Vec<String>,
    /// The packed file to write, ending in `.npy` or `.parquet`.
    pub output: String,
    /// A Hub name, a folder or a file.
    pub tokenizer: String,
    /// The most tokens that the model sees in one pack.
    pub pack_size: u32,
    /// The layout of the output. Unset, it follows the output's extension.
    pub format: Option<Format>,
    /// The most tokens in one sample. Unset, as many as fit in a pack.
    pub max_length: Option<u32>,
    /// What becomes of a longer sample.
    pub overflow: Overflow,
    /// Pads every sample to a multiple of this length, for context parallelism.
    pub pad_multiple: Option<u32>,
    /// The share of samples that goes to `valid_output`.
    pub valid_fraction: Option<f64>,
    /// The packed file for validation.
    pub valid_output: Option<Location>,
    /// The column whose value keeps rows on one side of the split. Unset, the first prompt.
    pub valid_key: Option<String>,
    /// How samples are put in packs. Unset, `tight`, or NeMo's default under `compat`.
    pub algorithm: Option<Algorithm>,
    /// Decides the order of packs and which samples share one.
    pub seed: u64,
    /// A file, folder or Hub model with a chat template to use instead of the tokenizer's.
    pub chat_template: Option<String>,
    /// Variables for the chat template. A row's own `chat_template_kwargs` win.
    pub template_kwargs: Map<String, Value>,
    /// Today's date as `YYYY-MM-DD`, for templates that print it. Unset, a fixed day.
    pub date: Option<String>,
    /// Tool definitions for the chats that bring none: the path of a JSON file, or the list itself.
    pub tools: Option<Value>,
    /// Which tokens are trained.
    pub train_on: TrainOn,
    /// Whether a chat may lose what its template cannot show, such as tool calls.
    pub accept_omissions: bool,
    /// Whether to add the tokenizer's EOS after the final reply if the template has no stop token.
    pub append_stop_token: bool,
    /// How many samples a chat with several replies gives.
    pub turns: Turns,
    /// What a special token in a row's text means.
    pub special_tokens_in_text: SpecialTokensInText,
    /// The column that holds each part of a chat, such as `problem` for `user`.
    pub columns: BTreeMap<String, String>,
    /// Columns and message keys that may be left out.
    pub ignore_columns: Vec<String>,
    /// A template such as `{input} {output}`, which places any columns in one text.
    pub prompt_template: Option<String>,
    /// The template's column where training starts.
    pub label_key: Option<String>,
    /// The shape of every row, instead of detecting each one's.
    pub shape: Option<Shape>,
    /// The format of every input file, instead of detecting each one's.
    pub input_format: Option<trainio_rows::Format>,
    /// How a plain text file is cut into rows.
    pub text_rows: TextRows,
    /// The split to read from a folder that holds several.
    pub split: Option<String>,
    /// The subset to read from a folder that holds several.
    pub subset: Option<String>,
    /// The encoding of text files that have no byte-order mark. Unset, UTF-8.
    pub encoding: Option<String>,
    /// NeMo's metadata file. Unset, `<output>_metadata.jsonl` for the formats whose readers use one.
    pub metadata: Option<Location>,
    /// Reproduces another program's output, defects included.
    pub compat: Option<Compat>,
    /// NeMo's dataset options. With them, samples are made in NeMo's way.
    pub dataset_kwargs: Option<Map<String, Value>>,
    /// What becomes of a row that cannot be used.
    pub on_bad_row: OnBadRow,
    /// The number of threads. Unset, one per core. It never changes the output.
    pub workers: Option<usize>,
    /// Whether to replace an existing output.
    pub overwrite: bool,
}

/// What becomes of a sample that is too long.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Overflow {
    /// The job fails, and says how many there are.
    #[default]
    Error,
    /// Its end is cut off.
    Truncate,
    /// It is left out.
    Drop,
    /// It is cut into several samples.
    Split,
}

trainio_core::choice!(Overflow);

/// A program whose output can be reproduced exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compat {
    /// NeMo 2's `prepare_packed_sequence_data`, after `numpy.random.seed(seed)`.
    Nemo,
}

trainio_core::choice!(Compat);
