//! The options of `pack`.

use serde::{Deserialize, Serialize};
use trainio_core::options::{Table, json_object};
use trainio_packing::Algorithm;
use trainio_rows::ReadOptions;
use trainio_samples::SampleOptions;
use trainio_store::Location;
use trainio_token_files::packed::Layout;

use super::MixOptions;
use crate::{FilterOptions, RunOptions};

/// Everything that `pack` can be told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct PackOptions {
    /// Files, globs or folders of rows, or hf://datasets/org/name. Use - for standard input
    #[arg(required_unless_present = "mix", value_name = "INPUT")]
    pub inputs: Vec<String>,

    /// The model's tokenizer: a Hub name, a folder or a file
    #[arg(long)]
    pub tokenizer: String,

    /// The packed file, ending in .npy or .parquet
    #[arg(short, long, value_name = "FILE")]
    pub output: Location,

    /// The files besides `output`.
    #[command(flatten)]
    #[serde(flatten)]
    pub other_outputs: OtherOutputs,

    /// How samples are put in packs.
    #[command(flatten)]
    #[serde(flatten)]
    pub packing: PackingOptions,

    /// How much of each source is used.
    #[command(flatten)]
    #[serde(flatten)]
    pub mixing: MixOptions,

    /// Which rows are left out.
    #[command(flatten)]
    #[serde(flatten)]
    pub filtering: FilterOptions,

    /// How rows become samples.
    #[command(flatten)]
    #[serde(flatten)]
    pub samples: SampleOptions,

    /// How the input is read.
    #[command(flatten)]
    #[serde(flatten)]
    pub reading: ReadOptions,

    /// How the work is done.
    #[command(flatten)]
    #[serde(flatten)]
    pub running: RunOptions,
}

/// The files that are written with the training packs, by `pack` or by a `merge` of its shards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct OtherOutputs {
    /// The packed file for validation, which --valid-fraction needs
    #[arg(long, value_name = "FILE")]
    pub valid_output: Option<Location>,

    /// NeMo's metadata file [default: <output>_metadata.jsonl, except for the hf format]
    #[arg(long, value_name = "FILE")]
    pub metadata: Option<Location>,

    /// List every row that was skipped, dropped or cut in this file, with the reason
    #[arg(long, value_name = "FILE.jsonl")]
    pub rejects: Option<Location>,
}

/// How samples are put in packs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Packing")]
pub struct PackingOptions {
    /// The trainer that will read the output [default: nemo for .npy, hf for .parquet. Every task
    /// but sft has one format, of its own name]
    #[arg(long)]
    pub format: Option<Layout>,

    /// The length of a pack in tokens, such as 4096
    #[arg(long, value_name = "P", help_heading = None::<&str>)]
    #[arg(required_unless_present_any = ["unpacked", "task"], default_value_t, hide_default_value = true)]
    pub pack_size: u32,

    /// Write one row for each sample instead of packs, as Parquet
    #[arg(long)]
    pub unpacked: bool,

    /// The most tokens in one sample, or in one side of a pair [default: as many as fit in a pack]
    #[arg(long, value_name = "S")]
    pub max_length: Option<u32>,

    /// What to do with a sample that is too long
    #[arg(long, default_value_t)]
    pub overflow: Overflow,

    /// Pad each sample to a multiple of M, for context parallelism
    #[arg(long, value_name = "M")]
    pub pad_multiple: Option<u32>,

    /// The share of rows to hold out for validation, such as 0.01. Rows with the same first prompt
    /// stay on one side
    #[arg(long, value_name = "F")]
    pub valid_fraction: Option<f64>,

    /// How samples are put in packs [default: tight; first_fit_shuffle with --compat nemo]
    #[arg(long)]
    pub algorithm: Option<Algorithm>,

    /// The seed for the order of the packs, and for which samples share a pack
    #[arg(long, value_name = "N", default_value_t)]
    pub seed: u64,

    /// Write exactly what NeMo would, its defects included
    #[arg(long, help_heading = "NeMo")]
    pub compat: Option<Compat>,

    /// Make samples as NeMo does, with its dataset options, such as '{"add_bos": true}'
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "NeMo")]
    pub dataset_kwargs: Option<Table>,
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
