//! From a row of any shape to a sample.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_chat::{ChatEncoder, ChatOptions, TrainOn};
use trainio_core::{Error, Result};
use trainio_rows::RawRow;
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::columns::{Columns, ParsedRow};
use crate::conversation::Conversation;
use crate::prompt_template::{DEFAULT_LABEL, DEFAULT_TEMPLATE, PromptTemplate};
use crate::shape::COMPLETION_COLUMNS;
use crate::{Sample, SampleCounts, Shape, tokenized};

/// How rows become samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SampleOptions {
    /// The shape of every row, instead of detecting each one's.
    pub shape: Option<Shape>,
    /// The source of a chat template to use instead of the tokenizer's.
    pub chat_template: Option<String>,
    /// How chats are rendered and masked.
    #[serde(flatten)]
    pub chat: ChatOptions,
    /// Tool definitions for the chats that bring none.
    pub tools: Option<Vec<Value>>,
    /// A template that places the row's columns in one text.
    pub prompt_template: Option<String>,
    /// The template's column from which on the text is trained.
    pub label_key: Option<String>,
    /// The column that holds each part of a chat, such as `problem` for `user`.
    pub columns: BTreeMap<String, String>,
    /// Columns and message keys that may be left out.
    pub ignore_columns: Vec<String>,
    /// The column whose value keeps rows on one side of the validation split.
    pub valid_key: Option<String>,
}

/// Turns rows into samples. Threads share one, and each brings its own [`Encoder`].
pub struct SampleEncoder {
    tokenizer: Tokenizer,
    options: SampleOptions,
    shape: Option<Shape>,
    prompt_template: PromptTemplate,
    /// Built for the first chat, since other rows need no template and a base model has none.
    chat_encoder: OnceLock<Result<ChatEncoder>>,
}

impl SampleEncoder {
    /// Checks the options and prepares their templates.
    pub fn new(tokenizer: &Tokenizer, options: &SampleOptions) -> Result<Self> {
        options.chat.check()?;
        let label_key = options.label_key.as_deref();
        let default_template =
            DEFAULT_TEMPLATE.replace(DEFAULT_LABEL, label_key.unwrap_or(DEFAULT_LABEL));
        let template = options.prompt_template.as_deref().unwrap_or(&default_template);
        let is_templated = options.prompt_template.is_some() || label_key.is_some();
        let shape = match options.shape {
            Some(shape) if is_templated && shape != Shape::PromptTemplate => {
                return Err(Error::usage(format!(
                    "rows of shape `{shape}` take no prompt template or label key"
                )));
            }
            shape => shape.or(is_templated.then_some(Shape::PromptTemplate)),
        };
        let encoder = Self {
            tokenizer: tokenizer.clone(),
            options: options.clone(),
            shape,
            prompt_template: PromptTemplate::parse(template, label_key)?,
            chat_encoder: OnceLock::new(),
        };
        if options.chat_template.is_some() {
            encoder.chat_encoder()?;
        }
        Ok(encoder)
    }

    /// The encoder of chats. It fails if there is no usable chat template.
    pub fn chat_encoder(&self) -> Result<&ChatEncoder> {
        let Self { tokenizer, options, .. } = self;
        let build = || {
            if options.chat_template.is_none() && tokenizer.chat_templates().is_empty() {
                let name = tokenizer.name();
                return Err(Error::unsupported(format!(
                    "the rows are chats, but `{name}` has no chat template"
                ))
                .with_hint(
                    "give one with --chat-template FILE, or place the columns yourself, as in \
                         --prompt-template 'Q: {question}\\nA: {answer}'",
                ));
            }
            ChatEncoder::new(tokenizer, options.chat_template.as_deref(), &options.chat)
        };
        self.chat_encoder.get_or_init(build).as_ref().map_err(Error::clone)
    }

    /// Replaces `sample` with the sample of `row`. A row that fails leaves `counts` unchanged.
    pub fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        self.encode_columns(&Columns::new(&ParsedRow::new(row)?), encoder, sample, counts)
    }

    pub(crate) fn encode_columns(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        sample.clear();
        // A row that failed may have left some.
        encoder.take_losses();
        let shape = self.shape.map_or_else(|| Shape::detect(columns), Ok)?;
        let content = self.read(shape, columns)?;
        // A chat's encoder does this itself, sparing the messages of weight 0.
        let trains_all =
            self.options.chat.train_on == TrainOn::All && !matches!(content, Content::Chat(_));
        match content {
            Content::Chat(conversation) => {
                let chat = conversation.as_chat(self.options.tools.as_deref());
                let Sample { ids, trained } = sample;
                counts.chats +=
                    self.chat_encoder()?.encode(&chat, encoder, ids, trained, &mut Vec::new())?;
                counts.num_chats += 1;
            }
            Content::Text { text, label_start } => {
                self.encode_text(&text, label_start, encoder, sample)?;
                let has_no_answer = label_start > 0 && text[label_start..].trim().is_empty();
                counts.chats.num_empty_replies += u64::from(has_no_answer);
            }
            Content::Ids => {
                let vocab_size = self.tokenizer.vocab_size();
                counts.num_removed_padding_tokens += tokenized::read(columns, vocab_size, sample)?;
            }
        }
        if trains_all {
            sample.trained.fill(true);
        }
        counts.add_row(shape, columns, encoder.take_losses());
        Ok(())
    }

    fn read<'a>(&self, shape: Shape, columns: &Columns<'a>) -> Result<Content<'a>> {
        match shape {
            Shape::Tokenized => Ok(Content::Ids),
            Shape::Messages => Conversation::from_messages(columns).map(Content::Chat),
            Shape::Sharegpt => Conversation::from_sharegpt(columns).map(Content::Chat),
            Shape::Alpaca => Conversation::from_alpaca(columns).map(Content::Chat),
            Shape::QuestionAnswer => Conversation::from_question_answer(columns).map(Content::Chat),
            Shape::PromptCompletion => {
                let completion =
                    columns.first_of(COMPLETION_COLUMNS).unwrap_or(COMPLETION_COLUMNS[0]);
                if columns.require("prompt")?.is_array() || columns.require(completion)?.is_array()
                {
                    let trains_all = self.options.chat.train_on == TrainOn::All;
                    return Conversation::from_prompt_completion(columns, completion, trains_all)
                        .map(Content::Chat);
                }
                let prompt = columns.text("prompt")?;
                let text = format!("{prompt}{}", columns.text(completion)?);
                Ok(Content::Text { text, label_start: prompt.len() })
            }
            Shape::PromptTemplate => {
                let (text, label_start) = self.prompt_template.fill(columns)?;
                Ok(Content::Text { text, label_start })
            }
            Shape::Text => {
                Ok(Content::Text { text: columns.text("text")?.into_owned(), label_start: 0 })
            }
            Shape::NemoChat => Err(Error::usage("NeMo's chat format needs its dataset options")
                .with_hint(r#"pass --dataset-kwargs '{"chat": true}'"#)),
        }
    }

    /// Encodes the text whole, so its ids are those that the model meets at inference. A token is
    /// trained if it reaches into the label. The tokenizer's opening tokens and a stop are added.
    fn encode_text(
        &self,
        text: &str,
        label_start: usize,
        encoder: &mut Encoder,
        sample: &mut Sample,
    ) -> Result<()> {
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        if label_start == 0 {
            encoder.encode(text, &mut ids)?;
        } else {
            encoder.encode_with_ends(text, &mut ids, &mut ends)?;
        }
        if ids.is_empty() {
            return Ok(());
        }
        let (opening, closing) = self.tokenizer.wrapping();
        let eos = self.tokenizer.special_tokens().eos.as_ref().map(|eos| [eos.id]);
        let stop = Some(closing).filter(|ids| !ids.is_empty()).or(eos.as_ref().map(|id| &id[..]));
        let Some(stop) = stop else {
            let name = self.tokenizer.name();
            return Err(Error::unsupported(format!(
                "`{name}` names no token to end a sample with"
            ))
            .with_hint("give a folder whose tokenizer_config.json has an `eos_token`"));
        };

        let num_prompt_tokens = ends.partition_point(|&end| end as usize <= label_start);
        if !ids.starts_with(opening) {
            sample.extend(opening, false);
        }
        sample.extend(&ids[..num_prompt_tokens], false);
        sample.extend(&ids[num_prompt_tokens..], true);
        if !ids[num_prompt_tokens..].ends_with(stop) {
            sample.extend(stop, true);
        }
        Ok(())
    }
}

enum Content<'a> {
    Chat(Conversation<'a>),
    Text { text: String, label_start: usize },
    Ids,
}
