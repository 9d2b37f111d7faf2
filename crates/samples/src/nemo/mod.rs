//! Samples as NeMo's fine-tuning datasets make them.
//!
//! NeMo's options and its way of tokenizing always apply. Its defects apply only with
//! `keep_defects`: training on prompts when a template has no generation tags, a second EOS after
//! a chat, EOS after a cut answer, an empty answer for a missing label, templates read as Latin-1,
//! unmapped ShareGPT speakers, and speakers matched by substring.

mod dataset;
mod options;
mod own_chat;
mod prompt;
mod template;

use serde_json::{Map, Value};
use trainio_chat::{Chat, ChatEncoder};
use trainio_core::{Column, Error, Result, Sample, Task};
use trainio_rows::{RawRow, Row};
use trainio_tokenizer::{Encoder, Tokenizer};

pub use self::dataset::{Example, tokenize_dataset};
pub use self::options::{DatasetOptions, Markers, Side};
use self::own_chat::OwnChatFormat;
use self::prompt::PromptFormat;
use crate::columns::{Columns, ParsedRow, wrong_type};
use crate::encoder::{separate_replies, set_split_key, split_by_tokens, start_row};
use crate::messages::message;
use crate::shape::CHAT_COLUMNS;
use crate::{
    CUT_TARGETS, CUT_TOKENS, RowEncoder, SampleCounts, SampleOptions, SftEncoder, Shape, Texts,
    parse_tools, row_flags, unused,
};

/// What NeMo knows of a sample besides its tokens.
#[derive(Clone, Debug, Default, PartialEq)]
struct Details {
    /// Where the answer lies among the tokens. Chats have none.
    pub answer: Option<std::ops::Range<usize>>,
    /// The number of tokens cut to fit the maximum length.
    pub num_cut_tokens: u64,
    /// How many of the cut tokens belonged to the answer.
    pub num_cut_answer_tokens: u64,
    /// The row's other columns.
    pub metadata: Map<String, Value>,
}

/// Turns rows into NeMo's samples.
pub struct NemoEncoder {
    options: DatasetOptions,
    keep_defects: bool,
    eos_id: Option<u32>,
    tools: Option<Vec<Value>>,
    /// An error here is deferred, because chats ignore the prompt template, even an invalid one.
    prompt_format: Result<PromptFormat>,
    own_chat_format: OwnChatFormat,
    chats: SftEncoder,
    ignore_columns: Vec<String>,
    valid_key: Option<String>,
    gives_split_keys: bool,
}

impl NemoEncoder {
    /// `dataset` wins over `general` where both have a setting. Prompts are cut to `max_length`.
    pub fn new(
        tokenizer: &Tokenizer,
        dataset: &DatasetOptions,
        general: &SampleOptions,
        max_length: u32,
        keep_defects: bool,
    ) -> Result<Self> {
        if !general.columns.is_empty() {
            return Err(Error::usage(
                "NeMo's dataset options choose the columns; leave out `--columns`",
            ));
        }
        if keep_defects && general.valid_key.is_some() {
            return Err(Error::usage(
                "`--compat nemo` splits by each sample's tokens, so it takes no `--valid-key`",
            ));
        }
        let mut options = dataset.clone();
        options.prompt_template = options.prompt_template.or(general.prompt_template.clone());
        options.label_key = options.label_key.or(general.label_key.clone());
        options.answer_only_loss &= general.chat.train_on != trainio_chat::TrainOn::All;
        let tools = options.tool_schemas.as_ref().map(parse_tools).transpose()?.or(general
            .tools
            .as_ref()
            .and_then(Value::as_array)
            .cloned());
        let chat_options = SampleOptions {
            chat_template: options.chat_template.clone().or(general.chat_template.clone()),
            chat: general.chat.clone(),
            tools: tools.clone().map(Value::from),
            ignore_columns: general.ignore_columns.clone(),
            valid_key: general.valid_key.clone(),
            ..SampleOptions::default()
        };
        let prompt_format = PromptFormat::new(tokenizer, &options, max_length, keep_defects);
        if let (Err(error), Some(false)) = (&prompt_format, options.chat) {
            return Err(error.clone());
        }
        let markers = options.special_tokens.clone().unwrap_or_default();
        Ok(Self {
            keep_defects,
            eos_id: eos_id(tokenizer),
            tools,
            prompt_format,
            own_chat_format: OwnChatFormat::new(tokenizer, markers, keep_defects)?,
            chats: SftEncoder::new(tokenizer, &chat_options)?,
            ignore_columns: general.ignore_columns.clone(),
            valid_key: general.valid_key.clone(),
            gives_split_keys: false,
            options,
        })
    }

    /// Makes each sample come with its [`SPLIT_KEY`](crate::SPLIT_KEY).
    pub fn with_split_keys(self, gives_split_keys: bool) -> Self {
        Self { gives_split_keys, chats: self.chats.with_split_keys(gives_split_keys), ..self }
    }

    /// Fills the empty `sample` with the tokens of a row.
    fn encode_row(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<Details> {
        encoder.take_losses();
        let row = columns.row;
        let is_chat = self.options.chat.unwrap_or_else(|| columns.first_of(CHAT_COLUMNS).is_some());
        let uses_template =
            self.options.use_hf_tokenizer_chat_template || self.options.chat.is_none();
        let (shape, details) = if !is_chat {
            let format = self.prompt_format.as_ref().map_err(Error::clone)?;
            (Shape::PromptTemplate, format.encode(columns, encoder, sample, counts)?)
        } else if !uses_template {
            self.own_chat_format.encode(columns, encoder, sample, counts)?;
            (Shape::NemoChat, self.chat_details(row))
        } else if self.keep_defects {
            (
                self.encode_chat_with_defects(columns, encoder, sample, counts)?,
                self.chat_details(row),
            )
        } else {
            columns.require(columns.first_of(CHAT_COLUMNS).unwrap_or(CHAT_COLUMNS[0]))?;
            self.chats.encode_columns(columns, encoder, sample, counts)?;
            return Ok(self.chat_details(row));
        };
        if !self.keep_defects {
            unused::check_task(Task::Sft, columns, Some(shape))?;
            if !row_flags::is_row_trained(columns, shape)? {
                sample.trained.fill(false);
            }
        }
        if self.gives_split_keys {
            self.set_split_key(shape, columns, sample)?;
        }
        counts.add_row(shape, columns, encoder.take_losses());
        Ok(details)
    }

    fn set_split_key(&self, shape: Shape, columns: &Columns, sample: &mut Sample) -> Result<()> {
        let key = match (&self.valid_key, &self.prompt_format) {
            (Some(name), _) => columns.split_key(name)?,
            _ if self.keep_defects => String::new(),
            (None, Ok(format)) if shape == Shape::PromptTemplate => {
                format.prompt_values(columns)?
            }
            _ => {
                let turns = columns.list("conversations")?;
                turns.first().and_then(|turn| turn["value"].as_str()).unwrap_or_default().to_owned()
            }
        };
        match key.trim() {
            "" => split_by_tokens(sample, sample.ids.len()),
            key => set_split_key(sample, key),
        }
        Ok(())
    }

    fn chat_details(&self, row: &Row) -> Details {
        let is_kept =
            |name: &str| self.options.output_original_text || !CHAT_COLUMNS[..2].contains(&name);
        let kept = row.iter().filter(|(name, _)| is_kept(name));
        let metadata = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        Details { metadata, ..Details::default() }
    }

    fn encode_chat_with_defects(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<Shape> {
        let (shape, messages) = match columns.optional_list("conversations")? {
            Some(turns) if !turns.is_empty() => {
                let system =
                    columns.optional_text("system")?.map(|text| Ok(message("system", &text)));
                let convert = |turn| {
                    speaker_and_text(turn).map(|(from, text)| message(&from.to_lowercase(), text))
                };
                (
                    Shape::Sharegpt,
                    system.into_iter().chain(turns.iter().map(convert)).collect::<Result<_>>()?,
                )
            }
            _ => (Shape::Messages, columns.list("messages")?),
        };
        let own_tools = columns.optional_list("tools")?.filter(|tools| !tools.is_empty());
        let tools = own_tools.as_deref().or(self.tools.as_deref());
        let chat = Chat { messages: &messages, tools, template_kwargs: None };
        let Sample { ids, trained, .. } = sample;
        let is_masked =
            self.chat_encoder()?.encode_as_transformers(&chat, encoder, ids, trained)?;
        counts.num_chats += 1;
        counts.num_unmasked_chats += u64::from(!is_masked);
        if let Some(eos_id) = self.eos_id.filter(|&id| id != 0 && sample.ids.last() != Some(&id)) {
            sample.extend(&[eos_id], true);
        }
        Ok(shape)
    }
}

impl RowEncoder for NemoEncoder {
    fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        samples: &mut Vec<Sample>,
        counts: &mut SampleCounts,
        texts: Option<Texts<'_>>,
    ) -> Result<()> {
        let row = ParsedRow::new(row)?;
        let columns = Columns::new(&row, &self.ignore_columns);
        let details = self.encode_row(&columns, encoder, start_row(samples), counts)?;
        texts.into_iter().for_each(|each| columns.visit_used_texts(each));
        separate_replies(samples);
        if details.num_cut_tokens > 0 {
            samples[0].set(CUT_TOKENS, Column::Count(details.num_cut_tokens));
            samples[0].set(CUT_TARGETS, Column::Count(details.num_cut_answer_tokens));
        }
        Ok(())
    }

    fn chat_encoder(&self) -> Result<&ChatEncoder> {
        self.chats.chat_encoder()
    }
}

/// The `from` and `value` of a turn.
fn speaker_and_text(turn: &Value) -> Result<(&str, &str)> {
    let field = |name| turn[name].as_str().ok_or_else(|| wrong_type(name, "text", &turn[name]));
    Ok((field("from")?, field("value")?))
}

/// NeMo lets BERT's separator stand in for a missing EOS.
fn eos_id(tokenizer: &Tokenizer) -> Option<u32> {
    let special = tokenizer.special_tokens();
    special.eos.as_ref().or(special.sep.as_ref()).map(|token| token.id)
}

fn encode(encoder: &mut Encoder, text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    encoder.encode(text, &mut ids)?;
    Ok(ids)
}
