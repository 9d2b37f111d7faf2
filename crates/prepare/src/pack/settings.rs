//! The options that decide the output, checked, with defaults filled in and files read.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_chat::{ChatOptions, read_template};
use trainio_core::{Error, Result};
use trainio_corpus::packed::Format;
use trainio_packing::Algorithm;
use trainio_rows::{OnBadRow, ReadOptions};
use trainio_store::Location;
use trainio_text::nemo::DatasetOptions;
use trainio_text::{SampleOptions, parse_tools};

use super::{Compat, Options, Overflow};

/// Far above any context length, and small enough for the 32-bit offsets of every format.
const MAX_PACK_SIZE: u32 = 1 << 26;

/// What decides the output besides input and tokenizer. It holds no path and no thread count.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub(super) format: Format,
    pub(super) pack_size: u32,
    pub(super) max_length: Option<u32>,
    pub(super) overflow: Overflow,
    pub(super) pad_multiple: u32,
    pub(super) valid_fraction: Option<f64>,
    pub(super) algorithm: Algorithm,
    pub(super) seed: u64,
    pub(super) compat: Option<Compat>,
    pub(super) dataset_kwargs: Option<DatasetOptions>,
    pub(super) on_bad_row: OnBadRow,
    pub(super) reading: ReadOptions,
    #[serde(flatten)]
    pub(super) samples: SampleOptions,
}

impl Settings {
    pub(super) fn new(options: &Options, format: Format) -> Result<Self> {
        let no_kwargs = options.compat.map(|Compat::Nemo| serde_json::Map::new());
        let dataset_kwargs = options.dataset_kwargs.as_ref().or(no_kwargs.as_ref());
        let default_algorithm = match options.compat {
            Some(Compat::Nemo) => Algorithm::FirstFitShuffle,
            None => Algorithm::Tight,
        };
        let settings = Self {
            format,
            pack_size: options.pack_size,
            max_length: options.max_length,
            overflow: options.overflow,
            pad_multiple: options.pad_multiple.unwrap_or(1),
            valid_fraction: options.valid_fraction,
            algorithm: options.algorithm.unwrap_or(default_algorithm),
            seed: options.seed,
            compat: options.compat,
            dataset_kwargs: dataset_kwargs.map(DatasetOptions::parse).transpose()?,
            on_bad_row: options.on_bad_row,
            reading: ReadOptions {
                format: options.input_format,
                text_rows: options.text_rows,
                split: options.split.clone(),
                subset: options.subset.clone(),
                encoding: options.encoding.clone(),
                ..ReadOptions::default()
            },
            samples: sample_options(options)?,
        };
        settings.check()?;
        Ok(settings)
    }

    fn check(&self) -> Result<()> {
        let Self { pack_size, pad_multiple, .. } = *self;
        let require =
            |holds: bool, message: String| if holds { Ok(()) } else { Err(Error::usage(message)) };
        require(
            (2..=MAX_PACK_SIZE).contains(&pack_size),
            format!("the pack size must be from 2 to {MAX_PACK_SIZE}, found {pack_size}"),
        )?;
        require(
            pad_multiple > 0 && pack_size.is_multiple_of(pad_multiple),
            format!("the pad multiple {pad_multiple} does not divide the pack size {pack_size}"),
        )?;
        self.algorithm.check_seed(self.seed)?;
        if let Some(max_length) = self.max_length {
            require(
                max_length >= 2,
                format!("the longest length must be at least 2, found {max_length}"),
            )?;
            // NeMo allows it, as long as no sample turns out too long for a pack.
            require(
                max_length <= pack_size + self.num_free_tokens() || self.dataset_kwargs.is_some(),
                format!("samples of {max_length} tokens do not fit in packs of {pack_size}"),
            )?;
        }
        if let Some(fraction) = self.valid_fraction {
            require(
                fraction > 0.0 && fraction < 1.0,
                format!("the validation fraction must lie between 0 and 1, found {fraction}"),
            )?;
        }
        if let Some(dataset) = &self.dataset_kwargs {
            require(
                self.compat.is_none() || self.samples.chat.train_on == Default::default(),
                "--compat nemo trains on what NeMo does, so it takes no --train-on".to_owned(),
            )?;
            require(dataset.virtual_tokens == 0, "`virtual_tokens` cannot be packed".to_owned())?;
            require(
                self.samples.shape.is_none(),
                "NeMo's dataset options choose the shape; leave `shape` unset".to_owned(),
            )?;
        }
        Ok(())
    }

    /// NeMo and Bridge feed a sample without its last token, so that one takes no room.
    fn num_free_tokens(&self) -> u32 {
        u32::from(self.format.is_shifted())
    }

    /// The length to which NeMo cuts prompts.
    pub(super) fn nemo_max_length(&self) -> u32 {
        self.max_length.unwrap_or(self.pack_size)
    }

    /// The most tokens that a sample may have.
    pub(super) fn longest_sample(&self) -> u32 {
        let fitting = self.pack_size + self.num_free_tokens();
        // NeMo holds a chat's cost, not its length, to the limit.
        let slack = self.compat.map_or(0, |Compat::Nemo| self.num_free_tokens());
        self.max_length.map_or(fitting, |limit| limit.saturating_add(slack).min(fitting))
    }

    /// The room that a sample of `length` tokens takes in a pack.
    pub(super) fn cost(&self, length: u32) -> u32 {
        self.format.cost(length).next_multiple_of(self.pad_multiple)
    }

    /// The tokens stored for a sample of `length` tokens, padding included.
    pub(super) fn padded_length(&self, length: u32) -> u32 {
        self.cost(length) + self.num_free_tokens()
    }
}

fn sample_options(options: &Options) -> Result<SampleOptions> {
    let defaults = ChatOptions::default();
    Ok(SampleOptions {
        shape: options.shape,
        chat_template: options.chat_template.as_deref().map(read_template).transpose()?,
        chat: ChatOptions {
            template_kwargs: options.template_kwargs.clone(),
            date: options.date.clone().unwrap_or(defaults.date),
            train_on: options.train_on,
            accept_omissions: options.accept_omissions,
            append_stop_token: options.append_stop_token,
            turns: options.turns,
            special_tokens_in_text: options.special_tokens_in_text,
        },
        tools: options.tools.as_ref().map(read_tools).transpose()?,
        prompt_template: options.prompt_template.clone(),
        label_key: options.label_key.clone(),
        columns: options.columns.clone(),
        ignore_columns: options.ignore_columns.clone(),
        valid_key: options.valid_key.clone(),
    })
}

fn read_tools(tools: &Value) -> Result<Vec<Value>> {
    let Value::String(path) = tools else { return parse_tools(tools) };
    let text = Location::parse(path)?.read_text()?;
    parse_tools(&text.into()).map_err(|error| error.at(path))
}
