//! The options that decide the output, checked, with defaults filled in and files read.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::options::{Table, to_table};
use trainio_core::{Error, Result, Task};
use trainio_packing::Algorithm;
use trainio_rows::ReadOptions;
use trainio_samples::nemo::{DatasetOptions, NemoEncoder};
use trainio_samples::{RowEncoder, SampleOptions, encoder_for};
use trainio_token_files::packed::Layout;
use trainio_tokenizer::Tokenizer;

use super::draw::check_shares;
use super::mix::{self, SourceSettings};
use super::{Compat, Overflow, PackOptions, PackingOptions};

/// Far above any context length, and small enough for the 32-bit offsets of every format.
const MAX_PACK_SIZE: u32 = 1 << 26;

/// What decides the output besides input and tokenizer. It holds no path and no thread count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    pub packing: PackingOptions,
    pub samples: SampleOptions,
    pub reading: ReadOptions,
    /// `dataset_kwargs` with their defaults, if samples are made in NeMo's way.
    pub dataset: Option<DatasetOptions>,
    /// The sources, if the input is a mix.
    pub mix: Vec<SourceSettings>,
    pub trained_tokens: Option<u64>,
    pub dedup: bool,
}

impl Settings {
    pub(super) fn new(options: &PackOptions, layout: Layout) -> Result<Self> {
        let mut packing = options.packing.clone();
        packing.format = Some(layout);
        packing.pad_multiple.get_or_insert(1);
        packing.unpacked |= layout.is_unpacked();
        if packing.unpacked && packing.pack_size == 0 {
            let longest = packing.max_length.unwrap_or(MAX_PACK_SIZE);
            let num_sequences = layout.task().num_sequences() as u32;
            packing.pack_size = longest.saturating_mul(num_sequences).clamp(2, MAX_PACK_SIZE);
        }
        packing.algorithm.get_or_insert(match packing.compat {
            Some(Compat::Nemo) => Algorithm::FirstFitShuffle,
            None => Algorithm::Tight,
        });
        let kwargs = packing.dataset_kwargs.take().or(packing.compat.map(|_| Table::new()));
        let samples = options.samples.with_files_read()?;
        let settings = Self {
            dataset: kwargs.as_ref().map(DatasetOptions::parse).transpose()?,
            packing,
            mix: mix::settings_of(options, &samples.chat_template)?,
            samples,
            reading: options.reading.clone(),
            trained_tokens: options.mixing.trained_tokens,
            dedup: options.filtering.dedup,
        };
        settings.check().map(|()| settings)
    }

    /// The settings as a packed file records them. Every field of every group is in it.
    pub(super) fn record(&self) -> Table {
        let mut record = to_table(&self.packing);
        record["dataset_kwargs"] = json!(self.dataset);
        // The format of samples for SFT says so too.
        if self.task() == Task::Sft {
            record.shift_remove("unpacked");
        }
        // Version 1 of the record lists the reading options in this shape.
        let mut reading = to_table(&self.reading);
        let mut take = |key| reading.shift_remove(key).unwrap_or_default();
        record.insert("on_bad_row".into(), take("on_bad_row"));
        let first = json!({"format": take("input_format"), "text_rows": take("text_rows"), "columns": null});
        reading.retain(|_, value| !value.is_null());
        record.insert(
            "reading".into(),
            Value::from_iter(to_table(&first).into_iter().chain(reading)),
        );
        record.extend(to_table(&self.samples));
        record.extend(self.dedup.then(|| ("dedup".to_owned(), true.into())));
        record.extend(self.trained_tokens.map(|total| ("trained_tokens".to_owned(), total.into())));
        let shared = [to_table(&self.reading), to_table(&self.samples)];
        let sources = self.mix.iter().map(|source| {
            let all = [to_table(&source.reading), to_table(&source.samples)].into_iter().flatten();
            // JSON objects are equal in any order of their keys, but a template prints them in order.
            let is_shared = |key: &String, value: &Value| {
                let text = Some(value.to_string());
                shared.iter().any(|table| table.get(key).map(Value::to_string) == text)
            };
            let own = all.filter(|(key, value)| !is_shared(key, value));
            (
                source.name.clone(),
                Value::from_iter(own.chain([("amount".into(), json!(source.amount))])),
            )
        });
        record.extend((!self.mix.is_empty()).then(|| ("sources".into(), sources.collect())));
        record
    }

    /// Whether rows may be left undrawn or be repeated.
    pub(super) fn draws(&self) -> bool {
        !self.mix.is_empty() || self.trained_tokens.is_some()
    }

    /// Names the source in `error`, if the input is a mix.
    pub(super) fn at_source(&self, source: usize, error: Error) -> Error {
        match self.mix.get(source) {
            Some(source) => error.at(mix::place_of(&source.name)),
            None => error,
        }
    }

    /// The encoder of each source of a mix, or else the one of all input. Sources with equal options
    /// share one, and so compile the template once.
    pub(super) fn encoders(&self, tokenizer: &Tokenizer) -> Result<Vec<Arc<dyn RowEncoder>>> {
        if self.mix.is_empty() {
            return Ok(vec![self.encoder(tokenizer, &self.samples)?]);
        }
        let (mut all, mut made) = (Vec::new(), HashMap::new());
        for (at, SourceSettings { samples, .. }) in self.mix.iter().enumerate() {
            all.push(match made.entry(json!(samples).to_string()) {
                Entry::Occupied(made) => Arc::clone(made.get()),
                Entry::Vacant(vacant) => {
                    let encoder = self.encoder(tokenizer, samples);
                    vacant.insert(encoder.map_err(|error| self.at_source(at, error))?).clone()
                }
            });
        }
        Ok(all)
    }

    /// The encoder of the task that the options ask for.
    fn encoder(
        &self,
        tokenizer: &Tokenizer,
        samples: &SampleOptions,
    ) -> Result<Arc<dyn RowEncoder>> {
        let is_split = self.packing.valid_fraction.is_some();
        Ok(match &self.dataset {
            None => encoder_for(tokenizer, samples, is_split)?,
            Some(dataset) => {
                let (length, keep_defects) =
                    (self.nemo_max_length(), self.packing.compat.is_some());
                let nemo = NemoEncoder::new(tokenizer, dataset, samples, length, keep_defects)?;
                Arc::new(nemo.with_split_keys(is_split))
            }
        })
    }

    pub(super) fn layout(&self) -> Layout {
        self.packing.format.unwrap_or(Layout::Hf)
    }

    pub(super) fn task(&self) -> Task {
        self.samples.task
    }

    /// Whether each row of the output is one sample.
    pub(super) fn is_unpacked(&self) -> bool {
        self.packing.unpacked || self.layout().is_unpacked()
    }

    pub(super) fn algorithm(&self) -> Algorithm {
        self.packing.algorithm.unwrap_or(Algorithm::Tight)
    }

    pub(super) fn pad_multiple(&self) -> u32 {
        self.packing.pad_multiple.unwrap_or(1)
    }

    fn check(&self) -> Result<()> {
        let (pack_size, pad_multiple) = (self.packing.pack_size, self.pad_multiple());
        let require =
            |holds: bool, message: String| if holds { Ok(()) } else { Err(Error::usage(message)) };
        require(
            pack_size > 0,
            "`--pack-size` is needed for packs, and it must be at least 2".to_owned(),
        )?;
        self.check_sft_options()?;
        require(
            !self.is_unpacked() || pad_multiple == 1,
            "`--unpacked` leaves padding to the collator, so it takes no `--pad-multiple`"
                .to_owned(),
        )?;
        check_shares(&Vec::from_iter(self.mix.iter().map(|it| it.amount)), self.trained_tokens)?;
        require(
            (2..=MAX_PACK_SIZE).contains(&pack_size),
            format!("the pack size must be from 2 to {MAX_PACK_SIZE}, found {pack_size}"),
        )?;
        require(
            pad_multiple > 0 && pack_size.is_multiple_of(pad_multiple),
            format!("the pad multiple {pad_multiple} does not divide the pack size {pack_size}"),
        )?;
        self.algorithm().check_seed(self.packing.seed)?;
        if let Some(max_length) = self.packing.max_length {
            require(
                max_length >= 2,
                format!("the longest length must be at least 2, found {max_length}"),
            )?;
            // NeMo allows it, as long as no sample turns out too long for a pack.
            require(
                max_length <= pack_size + self.num_free_tokens() || self.dataset.is_some(),
                format!("samples of {max_length} tokens do not fit in packs of {pack_size}"),
            )?;
        }
        if let Some(fraction) = self.packing.valid_fraction {
            require(
                fraction > 0.0 && fraction < 1.0,
                format!("the validation fraction must lie between 0 and 1, found {fraction}"),
            )?;
        }
        if let Some(dataset) = &self.dataset {
            require(
                self.packing.compat.is_none() || self.samples.chat.train_on == Default::default(),
                "`--compat nemo` trains on what NeMo does, so it takes no `--train-on`".to_owned(),
            )?;
            require(dataset.virtual_tokens == 0, "`virtual_tokens` cannot be packed".to_owned())?;
            require(
                self.samples.shape.is_none(),
                "NeMo's dataset options choose the shape; leave out `--shape`".to_owned(),
            )?;
        }
        Ok(())
    }

    /// Refuses the options that only SFT can honour.
    fn check_sft_options(&self) -> Result<()> {
        let (task, overflow) = (self.task(), self.packing.overflow);
        let (option, remedy) = match task {
            Task::Sft => return Ok(()),
            _ if self.dataset.is_some() => ("`--compat` or `--dataset-kwargs`", "leave it out"),
            _ if self.pad_multiple() > 1 => ("`--pad-multiple`", "leave it out"),
            Task::Prompts if self.trained_tokens.is_some() => {
                ("`--trained-tokens`", "give `rows` for each source of a mix")
            }
            Task::Prompts if matches!(overflow, Overflow::Truncate | Overflow::Split) => (
                "`--overflow truncate` or split",
                "a prompt that is cut loses its question; use `--overflow drop`",
            ),
            _ if overflow == Overflow::Split => (
                "`--overflow split`",
                "a reply is judged as a whole; use `--overflow drop` or truncate",
            ),
            _ => return Ok(()),
        };
        Err(Error::usage(format!("`--task {task}` takes no {option}")).with_hint(remedy))
    }

    /// NeMo and Bridge feed a sample without its last token, so that one takes no room.
    fn num_free_tokens(&self) -> u32 {
        u32::from(self.layout().style().is_shifted())
    }

    /// The length to which NeMo cuts prompts.
    fn nemo_max_length(&self) -> u32 {
        self.packing.max_length.unwrap_or(self.packing.pack_size)
    }

    /// The most tokens that a sample, or one side of a pair, may have.
    pub(super) fn longest_sample(&self) -> u32 {
        let fitting = self.packing.pack_size + self.num_free_tokens();
        // NeMo holds a chat's cost, not its length, to the limit.
        let slack = self.packing.compat.map_or(0, |Compat::Nemo| self.num_free_tokens());
        self.packing.max_length.map_or(fitting, |limit| limit.saturating_add(slack).min(fitting))
    }

    /// The room that a sample of `length` tokens takes in a pack.
    pub(super) fn cost(&self, length: u32) -> u32 {
        self.layout().style().cost(length).next_multiple_of(self.pad_multiple())
    }

    /// The tokens stored for a sample of `length` tokens, padding included.
    pub(super) fn padded_length(&self, length: u32) -> u32 {
        self.cost(length) + self.num_free_tokens()
    }
}
