//! Everything between storage and the training step of a language model.
//!
//! This is the one crate to depend on. It has the verbs of the `trainio` command and of the Python
//! package, and each takes the same options. The other `trainio-*` crates are internal.
//! Values that may be any JSON, such as a blend's `paths`, are those of [`serde_json`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use trainio::data::{BatchOptions, Field, Loader, LoaderOptions, PackedDataset};
//! use trainio::pack::PackOptions;
//! use trainio::{Result, Silent};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
//! # let folder = tempfile::tempdir()?;
//! # let output = folder.path().join("chats.parquet").display().to_string();
//! let mut options = PackOptions {
//!     inputs: vec!["examples/chats.jsonl".into()],
//!     tokenizer: "examples/tokenizer".into(),
//!     output: output.parse()?,
//!     ..PackOptions::default()
//! };
//! options.packing.pack_size = 512;
//! let report = trainio::pack(&options, &Silent)?;
//!
//! let packs = PackedDataset::open(&[output], &BatchOptions::default(), &Silent)?;
//! let sizes = LoaderOptions { micro_batch_size: 1, ..LoaderOptions::default() };
//! let batches = Loader::new(Arc::new(packs), &sizes)?.pass()?.collect::<Result<Vec<_>>>()?;
//! assert_eq!(batches.len() as u64, report.totals.train.num_packs);
//! assert!(matches!(batches[0].get("input_ids"), Some(Field::I64(..))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Features
//!
//! Without a feature, trainio reads local files and the Hub's local cache, and compiles no HTTP
//! client. `remote` adds object stores and web servers, and `hub` adds downloads from the Hub.

pub use serde_json;
pub use trainio_checkpoint::{average, convert, diff};
pub use trainio_core::options::Table;
pub use trainio_core::{
    Error, ErrorKind, Progress, Result, Silent, Unit, VERSION, is_panic_caught,
};
pub use trainio_datasets::build_datasets;
pub use trainio_jobs::pack::pack;
pub use trainio_jobs::tokenize::tokenize;
pub use trainio_jobs::{
    FilterOptions, Findings, MergeOptions, MergeReport, RunOptions, Shard, merge,
};
pub use trainio_loader::{explain, plan};
pub use trainio_models::{export, import};
use trainio_report::Subject;
pub use trainio_report::{Outcome, PageOptions, Report as PageReport, ShowOptions, show};
#[cfg(feature = "remote")]
pub use trainio_store::StorageOptions;
pub use trainio_store::{Fingerprint, Location, Mark, OpenFile};

/// Describes a packed file, a token file, a run file or a checkpoint.
pub fn inspect(path: &str, progress: &dyn Progress) -> Result<Outcome> {
    Subject::of(path)?.inspect(path, progress)
}

/// Reads all of a packed file, a token file or a checkpoint, and checks it.
pub fn verify(
    path: &str,
    tokenizer: Option<&str>,
    allow_non_finite: bool,
    progress: &dyn Progress,
) -> Result<Outcome> {
    Subject::of(path)?.verify(path, tokenizer, allow_non_finite, progress)
}

/// Writes what [`inspect`] finds as one web page, with charts.
pub fn write_html(
    path: &str,
    output: &Location,
    options: &PageOptions,
    progress: &dyn Progress,
) -> Result<PageReport> {
    Subject::of(path)?.write_html(path, output, options, progress)
}

/// How rows are read, for both [`pack()`] and [`tokenize()`].
pub mod rows {
    pub use trainio_rows::{
        Format, GivenRows, OnBadRow, ReadOptions, RowChunk, SkippedRow, SkippedRows, TextRows,
    };
}

/// The options and the report of [`pack()`], and packed files.
pub mod pack {
    pub use trainio_core::Task;
    pub use trainio_jobs::pack::{
        Compat, Counts, FileTotals, MixOptions, OtherOutputs, Overflow, PackOptions, PackReport,
        PackingOptions, Source, SourceTotals, Totals, TrainerSettings,
    };
    pub use trainio_packing::{Algorithm, PackPlan, plan_packs};
    pub use trainio_samples::{PairCounts, PromptCounts, SampleCounts, SampleOptions, Shape};
    pub use trainio_token_files::packed::{
        Checksum, IGNORED_LABEL, Layout, NemoMetadata, Pack, PackCounts, PackedFile, PackedRecord,
        RowOrigin, Verification,
    };
}

/// The options and the report of [`tokenize()`], and Megatron's token files.
pub mod tokenize {
    pub use trainio_jobs::tokenize::{
        DocumentOptions, MergedTokens, OutputReport, Tally, TokenizeOptions, TokenizeReport, Totals,
    };
    pub use trainio_token_files::indexed::{
        Counts, TokenFile, TokenRecord, TokenType, TokenizerRecord, Tokens,
    };
}

/// Tokenizers and chat templates.
pub mod text {
    pub use trainio_chat::{
        Chat, ChatCounts, ChatEncoder, ChatInfo, ChatOptions, MaskMethod, SpecialTokensInText,
        TrainOn, Turns, read_template,
    };
    pub use trainio_samples::Conversation;
    pub use trainio_tokenizer::{
        Encoder, Files, Losses, Special, SpecialTokens, TiktokenOptions, Tokenizer,
        TokenizerOptions, TokenizerType,
    };
}

/// Datasets, loaders and run files.
pub mod data {
    pub use trainio_core::{Column, Origin, Sample};
    pub use trainio_datasets::{
        Batch, BatchOptions, BatchStyle, Counts, Dataset, DocumentSpan, Field, Identity, Kind,
        LeftOut, Measure, NemoRelease, Order, PackedDataset, PackedPaths, PretrainingDataset,
        PretrainingOptions, PretrainingStyle, Provenance, SourceSummary, SpecialIds, Stage, Traits,
    };
    pub use trainio_loader::{
        Cursor, Data, Explanation, Loader, LoaderOptions, MicroBatch, Next, PackedOptions, Passage,
        Phase, PlannedPhase, RunFile, RunPlan, SampleOrigin, Sampler, SamplerKind, Schedule,
        SplitPlan, Splits, State,
    };
    pub use trainio_store::Prefetch;
}

/// Opens, compares and converts checkpoints.
pub mod checkpoint {
    pub use trainio_checkpoint::{
        AverageOptions, AverageReport, AveragedInput, Checkpoint, ConvertOptions, ConvertReport,
        Dict, Diff, DiffOptions, Difference, Dtype, Format, KeptBecause, MergeReport, Node, Region,
        Target, Tensor, convert_merged, open,
    };
}

/// The options and the report of [`import`] and [`export`].
pub mod models {
    pub use trainio_models::{
        AdapterOutput, Content, ExportOptions, Framework, ImportOptions, Layout, Mtp, Report,
        families, family_of,
    };
}

/// The cache of imported models and other results.
pub mod cache {
    pub use trainio_cache::{
        Build, BuildOptions, Cache, CacheClaim, Entry, Item, ItemKind, Key, PruneOptions, Pruned,
    };
}
