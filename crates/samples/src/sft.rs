//! The encoder for supervised fine-tuning: a row of any shape becomes a chat or a text.

use std::borrow::Cow;
use std::sync::OnceLock;

use serde_json::Value;
use trainio_chat::{Chat, ChatCounts, ChatEncoder, TrainOn};
use trainio_core::{Error, Result, Sample, Task};
use trainio_rows::RawRow;
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::chat_row::ChatRow;
use crate::column_names::ColumnNames;
use crate::columns::{Columns, ParsedRow, is_empty, is_printed_chat, printed_by_python};
use crate::encoder::{separate_replies, set_split_key, start_row};
use crate::messages::{Rules, role_name, text_of};
use crate::plain_text::PlainText;
use crate::prompt_template::{DEFAULT_LABEL, DEFAULT_TEMPLATE, PromptTemplate};
use crate::shape::{COMPLETION_COLUMNS, is_plain_text};
use crate::unused::{Unused, check_task};
use crate::{
    Conversation, RowEncoder, SampleCounts, SampleOptions, Shape, Texts, copies, media, row_flags,
    tokenized, tools,
};

/// Message keys that hold calls, results or context, so a template that skips them loses meaning.
const NEEDED_MESSAGE_KEYS: &[&str] = &[
    "function_calls",
    "functions",
    "tools",
    "tool_responses",
    "tool_results",
    "context",
    "documents",
];

/// Turns rows into samples. Threads share it, and each passes its own [`Encoder`].
pub struct SftEncoder {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) options: SampleOptions,
    shape: Option<Shape>,
    pub(crate) column_names: ColumnNames,
    prompt_template: PromptTemplate,
    gives_split_keys: bool,
    /// Built on first use, since only chats need a template and a base model has none.
    chat_encoder: OnceLock<Result<ChatEncoder>>,
}

impl SftEncoder {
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
        let column_names = ColumnNames::parse(
            &options.columns.iter().cloned().collect(),
            &options.ignore_columns,
        )?;
        if let Some(shape) = shape.filter(|_| column_names.makes_chat()) {
            let fits = match shape {
                Shape::QuestionAnswer => column_names.messages.is_none(),
                Shape::Messages | Shape::Sharegpt => column_names.user.is_none(),
                Shape::Alpaca | Shape::PromptCompletion | Shape::Responses => {
                    column_names.user.is_none() && column_names.messages.is_none()
                }
                _ => false,
            };
            if !fits {
                return Err(Error::usage(format!(
                    "rows of shape `{shape}` cannot take these `--columns`"
                ))
                .with_hint(
                    "`--columns` makes a chat; leave out `--shape`, `--prompt-template` and `--label-key`",
                ));
            }
        }
        let mut options = options.clone();
        if let Some(Value::Array(given)) = &mut options.tools {
            *given = tools::normalise(Cow::Borrowed(given), false)?.into_owned();
        }
        let encoder = Self {
            tokenizer: tokenizer.clone(),
            options,
            shape,
            column_names,
            prompt_template: PromptTemplate::parse(template, label_key)?,
            gives_split_keys: false,
            chat_encoder: OnceLock::new(),
        };
        if encoder.options.chat_template.is_some() {
            encoder.chat_encoder()?;
        }
        Ok(encoder)
    }

    /// Makes each sample come with its [`SPLIT_KEY`](crate::SPLIT_KEY).
    pub fn with_split_keys(self, gives_split_keys: bool) -> Self {
        Self { gives_split_keys, ..self }
    }

    pub(crate) fn has_chat_template(&self) -> bool {
        self.options.chat_template.is_some() || !self.tokenizer.chat_templates().is_empty()
    }

    /// Fills the empty `sample` with one sequence, or with one for each reply that needs its own.
    pub(crate) fn encode_columns(
        &self,
        columns: &Columns,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        // Discard the counts of dropped characters and unknown tokens left by a row that failed.
        encoder.take_losses();
        let detect = || Shape::detect(columns, &self.column_names, self.has_chat_template());
        let shape =
            self.shape.map_or_else(detect, Ok).map_err(|it| self.root_cause(it, columns, None))?;
        let content =
            self.read(shape, columns).map_err(|it| self.root_cause(it, columns, Some(shape)))?;
        let num_padding_tokens = match content {
            Content::Ids => tokenized::read(columns, self.tokenizer.vocab_size(), sample)?,
            _ => 0,
        };
        self.check(self.options.task, shape, columns, &content)?;
        let is_trained = row_flags::is_row_trained(columns, shape)?;
        self.set_split_key(columns, &content, sample)?;
        self.encode_content(&content, encoder, sample, counts)?;
        counts.num_removed_padding_tokens += num_padding_tokens;
        // A chat's encoder trains everything itself, except the messages of weight 0.
        if !is_trained || self.trains_all() && !matches!(content, Content::Chat(_)) {
            sample.trained.fill(is_trained);
        }
        self.count_row(shape, columns, encoder, counts);
        Ok(())
    }

    pub(crate) fn set_split_key(
        &self,
        columns: &Columns,
        content: &Content,
        sample: &mut Sample,
    ) -> Result<()> {
        match (&self.options.valid_key, content) {
            _ if !self.gives_split_keys => {}
            (Some(name), _) => set_split_key(sample, &columns.split_key(name)?),
            (None, Content::Chat(chat)) => set_split_key(sample, &chat.split_key()),
            (None, Content::Text(text)) => set_split_key(sample, &text.split_key()),
            (None, Content::Ids) => tokenized::set_split_key(sample),
        }
        Ok(())
    }

    /// Tokenizes a chat or a text into the empty `sample`. Ids are in it already.
    pub(crate) fn encode_content(
        &self,
        content: &Content,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        match content {
            Content::Chat(chat) => self.encode_chat(chat, encoder, sample, counts)?,
            Content::Text(text) => {
                let special_tokens = self.options.chat.special_tokens_in_text;
                text.encode(&self.tokenizer, special_tokens, encoder, sample, counts)?;
                let has_own_template = !self.tokenizer.chat_templates().is_empty();
                counts.num_rows_without_chat_template += u64::from(has_own_template);
            }
            Content::Ids => {}
        }
        Ok(())
    }

    pub(crate) fn count_row(
        &self,
        shape: Shape,
        columns: &Columns,
        encoder: &mut Encoder,
        counts: &mut SampleCounts,
    ) {
        for name in self.column_names.optional().filter(|name| columns.find(name).is_none()) {
            *counts.missing_columns.entry(name.to_owned()).or_default() += 1;
        }
        counts.add_row(shape, columns, encoder.take_losses());
    }

    /// Gives `texts` each text that the `samples` of a row were made from.
    pub(crate) fn visit_texts(
        &self,
        columns: &Columns,
        samples: &[Sample],
        texts: Option<Texts<'_>>,
    ) -> Result<()> {
        let Some(each) = texts else { return Ok(()) };
        columns.visit_used_texts(each);
        let is_used = |name| columns.find(name).is_some_and(|ids| columns.is_used(ids));
        if ["input_ids", "chosen_ids", "completion_ids"].into_iter().any(is_used) {
            for sample in samples {
                each(&self.tokenizer.decode(&sample.ids)?);
            }
        }
        Ok(())
    }

    pub(crate) fn rules(&self) -> Rules<'_> {
        Rules { ignored: &self.options.ignore_columns, trains_all: self.trains_all() }
    }

    fn trains_all(&self) -> bool {
        self.options.chat.train_on == TrainOn::All
    }

    /// Data for another task often lacks a reply. Reports the wrong task then, instead of `error`.
    fn root_cause(&self, error: Error, columns: &Columns, shape: Option<Shape>) -> Error {
        let are_columns_named =
            !self.options.columns.is_empty() || self.options.prompt_template.is_some();
        match check_task(self.options.task, columns, shape) {
            Err(task) if !are_columns_named => task,
            _ => error,
        }
    }

    fn read<'a>(&self, shape: Shape, columns: &Columns<'a>) -> Result<Content<'a>> {
        let names = &self.column_names;
        let completion = || columns.best_of(COMPLETION_COLUMNS).unwrap_or(COMPLETION_COLUMNS[0]);
        let is_text = |name| is_plain_text(columns.find(name));
        let mut text = PlainText::default();
        match shape {
            Shape::Tokenized => return Ok(Content::Ids),
            Shape::PromptCompletion
                if !names.makes_chat() && is_text("prompt") && is_text(completion()) =>
            {
                text.push_value(&columns.text("prompt")?);
                text.start_label();
                text.push_value(&columns.text(completion())?);
            }
            Shape::PromptTemplate => text = self.prompt_template.fill(columns)?,
            Shape::Text => text.push_value(&columns.text("text")?),
            Shape::NemoChat => {
                return Err(Error::usage("NeMo's chat format needs its dataset options")
                    .with_hint(r#"pass `--dataset-kwargs '{"chat": true}'`"#));
            }
            _ => {
                let (rules, task) = (self.rules(), self.options.task);
                return ChatRow { columns, names, rules, task }.read(shape).map(Content::Chat);
            }
        }
        Ok(Content::Text(text))
    }

    /// Refuses a row that would be trained without something that changes its meaning.
    pub(crate) fn check(
        &self,
        task: Task,
        shape: Shape,
        columns: &Columns,
        content: &Content,
    ) -> Result<()> {
        check_task(task, columns, Some(shape))?;
        let ignored = &self.options.ignore_columns;
        let unused = |is_chat| Unused { columns, names: &self.column_names, shape, is_chat, task };
        if (shape != Shape::Text || task != Task::Sft)
            && let Some((name, _)) = columns.used_texts().find(|(_, it)| is_printed_chat(it))
        {
            return Err(printed_by_python(name));
        }
        match content {
            Content::Chat(chat) => {
                let mut given = chat
                    .messages
                    .iter()
                    .filter(|it| matches!(role_name(it), "user" | "system"))
                    .map(text_of);
                given.try_for_each(|text| media::check_tags(&text, ignored))?;
                unused(true).check(&|value, test| copies::is_in_chat(value, chat, |_| true, test))
            }
            Content::Text(text) => {
                text.prompts().try_for_each(|prompt| media::check_tags(prompt, ignored))?;
                // The values of a row may be joined with nothing between them.
                let values = || text.values.iter().map(|range| &text.text[range.clone()]);
                unused(false).check(&|value, test| {
                    copies::is_within(value, &|part| {
                        test(&text.text, part) || values().any(|it| test(it, part))
                    })
                })
            }
            // The ids were made from the other columns.
            Content::Ids => Ok(()),
        }
    }

    fn encode_chat(
        &self,
        conversation: &Conversation,
        encoder: &mut Encoder,
        sample: &mut Sample,
        counts: &mut SampleCounts,
    ) -> Result<()> {
        let Sample { ids, trained, ends, .. } = sample;
        let mut is_printed_differently = false;
        let found = self.with_chat(conversation, counts, |chats, chat| {
            let apart = chats.encode(chat, encoder, ids, trained, ends)?;
            is_printed_differently = self.options.task != Task::Sft && ends.len() > 1;
            if !is_printed_differently {
                return Ok(apart);
            }
            // A preference loss needs each side as one sequence.
            ids.clear();
            trained.clear();
            let together = chats.encode_together(chat, encoder, ids, trained)?;
            match together.num_hidden_earlier_reasoning > apart.num_hidden_earlier_reasoning {
                true => Err(hidden_reasoning()),
                false => Ok(together),
            }
        })?;
        counts.chats += found;
        counts.num_chats += 1;
        counts.pairs.num_sides_printed_differently += u64::from(is_printed_differently);
        Ok(())
    }

    /// Calls `encode` on the chat, unless the template would skip a key that it depends on.
    pub(crate) fn with_chat(
        &self,
        conversation: &Conversation,
        counts: &mut SampleCounts,
        encode: impl FnOnce(&ChatEncoder, &Chat) -> Result<ChatCounts>,
    ) -> Result<ChatCounts> {
        let chat_encoder = self.chat_encoder()?;
        let unread = conversation.other_keys().filter(|(key, _)| !chat_encoder.mentions(key));
        let unread: Vec<_> = unread.collect();
        let is_needed =
            |(key, value): &&(&str, &Value)| NEEDED_MESSAGE_KEYS.contains(key) && !is_empty(value);
        if let Some((key, _)) = unread.iter().find(is_needed) {
            return Err(Error::bad_input(format!(
                "a message has `{key}`, which the chat template does not read"
            ))
            .with_hint(format!(
                "give a template that reads it with `--chat-template`, or pass \
                     `--ignore-columns {key}` to train without it"
            )));
        }
        let mut chat = conversation.as_chat();
        chat.tools =
            chat.tools.or(self.options.tools.as_ref().and_then(Value::as_array).map(Vec::as_slice));
        let found = encode(chat_encoder, &chat)?;
        unread.iter().for_each(|(key, _)| counts.add_unused_message_key(key));
        Ok(found)
    }
}

fn hidden_reasoning() -> Error {
    Error::bad_row("the chat template hides the reasoning of a scored reply once the chat goes on")
        .with_hint("pass `--turns together` to score that reply without it, as TRL does")
}

impl RowEncoder for SftEncoder {
    fn chat_encoder(&self) -> Result<&ChatEncoder> {
        let Self { tokenizer, options, .. } = self;
        let build = || {
            if !self.has_chat_template() {
                let name = tokenizer.name();
                let without = match options.task {
                    Task::Sft | Task::Feedback => {
                        "place the columns yourself, as in `--prompt-template 'Q: \
                         {question}\\nA: {answer}'`"
                    }
                    Task::Preference | Task::Prompts => "give plain text in the column `prompt`",
                };
                return Err(Error::unsupported(format!(
                    "the rows are chats, but `{name}` has no chat template"
                ))
                .with_hint(format!(
                    "give one with `--chat-template`, as a file, a tokenizer's folder or a Hub name; \
                     or {without}"
                )));
            }
            ChatEncoder::new(tokenizer, options.chat_template.as_deref(), &options.chat)
        };
        self.chat_encoder.get_or_init(build).as_ref().map_err(Error::clone)
    }

    fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        samples: &mut Vec<Sample>,
        counts: &mut SampleCounts,
        texts: Option<Texts<'_>>,
    ) -> Result<()> {
        let row = ParsedRow::new(row)?;
        let columns = Columns::new(&row, &self.options.ignore_columns);
        self.encode_columns(&columns, encoder, start_row(samples), counts)?;
        self.visit_texts(&columns, samples, texts)?;
        separate_replies(samples);
        Ok(())
    }
}

pub(crate) enum Content<'a> {
    Chat(Conversation<'a>),
    Text(PlainText),
    Ids,
}
