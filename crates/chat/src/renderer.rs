//! One template with its variables: chats in, tracked text out.

use std::collections::HashSet;

use jiff::civil::Date;
use serde_json::{Map, Value as Json};
use trainio_core::{Error, Result};
use trainio_jinja::origin::{ChatPlace, Part, Tracked};
use trainio_jinja::{
    self as jinja, Budget, Fault, FaultKind, Outcome, Program, Recording, Reuse, Value,
};

use crate::Chat;
use crate::conversation::{Content, Conversation, size};
use crate::input::{ArgumentsForm, ContentForm, Form, Input, ReasoningForm};
use crate::omissions::{self, Omissions, ShownReasoning};
use crate::options::RESERVED;
use crate::printed::Printed;
use crate::render_cache::{FirstRender, RenderCache};

/// How many of a template's variables are tried in the search for one that keeps reasoning.
const MAX_SWITCHES: usize = 128;
/// The strings that each such variable is set to in that search, besides true and false.
const SWITCH_WORDS: [&str; 7] = ["thinking", "think", "on", "enabled", "always", "all", "high"];

pub(crate) struct Renderer {
    pub program: Program,
    /// Every name in the template's source.
    pub words: HashSet<String>,
    /// The value given for each of the program's globals.
    variables: Vec<Option<Json>>,
    num_variable_bytes: usize,
    date: Date,
}

/// How a template expects a chat to be laid out, and which reasoning it prints.
#[derive(Clone, Copy, Default)]
pub(crate) struct Quirks {
    pub arguments: ArgumentsForm,
    pub reasoning: ReasoningForm,
    pub shown: ShownReasoning,
    /// Whether the template mistakes `"tool_calls": []` for a call.
    pub misreads_empty_calls: bool,
    /// Whether the template fails to close a tool call's turn if the message has no `content`.
    pub needs_content_to_close: bool,
}

/// The first `len` messages of a chat, rendered in the form with the fewest omissions.
pub(crate) struct Rendered {
    pub text: Tracked,
    pub form: Form,
    pub len: usize,
    pub omitted: Omissions,
}

impl Rendered {
    /// Whether every message up to and including this one is printed whole.
    pub(crate) fn is_whole_through(&self, message: usize) -> bool {
        self.omitted.first_incomplete.is_none_or(|first| first > message)
    }
}

pub(crate) fn render_error(fault: Fault) -> Error {
    match fault.kind() {
        FaultKind::Failed => {
            Error::bad_row(format!("the chat template rejects this chat: {fault}"))
                .with_hint("change the chat, or give another template with `--chat-template`")
        }
        FaultKind::Limit => Error::bad_row(format!("the chat template was stopped: {fault}"))
            .with_hint("look for a runaway loop or macro in the template, or split the chat"),
        FaultKind::Unsupported => Error::unsupported(format!("in the chat template, {fault}"))
            .with_hint("give a template without it with `--chat-template`"),
    }
}

impl Renderer {
    pub(crate) fn new(source: &str, variables: &Map<String, Json>, date: Date) -> Result<Self> {
        let program = jinja::compile(source).map_err(|fault| match fault.kind() {
            FaultKind::Unsupported => render_error(fault),
            _ => Error::bad_input(format!("cannot read the chat template: {fault}"))
                .with_hint("correct it, or give another with `--chat-template`"),
        })?;
        let variables: Vec<_> =
            program.global_names().map(|name| variables.get(name).cloned()).collect();
        let num_variable_bytes = variables.iter().flatten().map(size).sum();
        let words = source.split(|c: char| !c.is_alphanumeric() && c != '_');
        let words = words.map(str::to_owned).collect();
        Ok(Self { program, words, variables, num_variable_bytes, date })
    }

    /// Renders the first `len` messages, with or without the generation prompt.
    pub(crate) fn render(
        &self,
        chat: &Conversation,
        form: Form,
        len: usize,
        prompt: bool,
    ) -> Outcome<Tracked> {
        self.render_with(None, chat, form, len, prompt)
    }

    /// [`Self::render`] with a cache. A `cache` must be used for only one chat.
    pub(crate) fn render_with<'a>(
        &'a self,
        cache: Option<&mut RenderCache<'a>>,
        chat: &Conversation<'a>,
        form: Form,
        len: usize,
        prompt: bool,
    ) -> Outcome<Tracked> {
        let budget = &Budget::for_input(chat.num_bytes + self.num_variable_bytes, len);
        let (Self { program, date, .. }, capacity) =
            (self, chat.num_bytes + chat.num_bytes / 8 + 256);
        let mut firsts = cache.iter().flat_map(|cache| &cache.0);
        if let Some(first) = firsts.find(|first| first.form == form && first.len >= len) {
            let global = |number, name: &str| first.global(number, name, len, prompt);
            let reuse = Reuse::Replay(&first.recording);
            return jinja::render(program, global, *date, budget, capacity, reuse);
        }
        let input = Input { form, budget };
        let variable = |number: usize, name: &str| match name {
            "messages" => {
                let messages = chat.messages[..len].iter().enumerate();
                let messages = messages.map(|(i, message)| input.message(i, message));
                Value::list(messages.collect::<Outcome<_>>()?).map(Some)
            }
            "tools" => chat.chat.tools.map_or(Ok(Value::None), |all| input.tools(all)).map(Some),
            "add_generation_prompt" => Ok(Some(Value::Bool(prompt))),
            _ => {
                let own = chat.chat.template_kwargs.and_then(|variables| variables.get(name));
                match (own.or(self.variables[number].as_ref()), name) {
                    (Some(json), "documents") => input.documents(json).map(Some),
                    (None, "documents") => Ok(Some(Value::None)),
                    (json, _) => {
                        json.map(|it| Value::from_json(it, ChatPlace::default())).transpose()
                    }
                }
            }
        };
        let Some(cache) = cache else {
            return jinja::render(program, variable, *date, budget, capacity, Reuse::Nothing);
        };
        let (mut globals, mut recording) = (Vec::new(), Recording::default());
        let keep =
            |number, name: &str| variable(number, name).inspect(|it| globals.push(it.clone()));
        let reuse = Reuse::Record(&mut recording);
        let text = jinja::render(program, keep, *date, budget, capacity, reuse)?;
        cache.0.push(FirstRender { form, len, globals, recording });
        Ok(text)
    }

    /// Renders the chat as it is written if that loses nothing, and else tries the other forms.
    pub(crate) fn render_best(
        &self,
        chat: &Conversation,
        len: usize,
        quirks: Quirks,
    ) -> Outcome<Rendered> {
        self.render_best_with(None, chat, len, quirks)
    }

    /// [`Self::render_best`] with a cache. A `cache` must be used for only one chat.
    pub(crate) fn render_best_with<'a>(
        &'a self,
        mut cache: Option<&mut RenderCache<'a>>,
        chat: &Conversation<'a>,
        len: usize,
        quirks: Quirks,
    ) -> Outcome<Rendered> {
        let mut best: Option<(u64, Rendered)> = None;
        let mut first_fault = None;
        for form in forms(chat, quirks) {
            let text = match self.render_with(cache.as_deref_mut(), chat, form, len, false) {
                Ok(text) => text,
                Err(fault) if fault.kind() == FaultKind::Limit => return Err(fault),
                // transformers may succeed with this form, so another form's text could differ from
                // what it prints.
                Err(fault) if fault.kind() == FaultKind::Unsupported && best.is_none() => {
                    return Err(fault);
                }
                Err(fault) => {
                    first_fault.get_or_insert(fault);
                    continue;
                }
            };
            let printed = Printed::in_text(&text);
            let mut omitted = omissions::find(chat, len, &printed, quirks.shown);
            let counts = &mut omitted.counts;
            counts.num_reshaped = (form != Form::default()).into();
            for (name, value) in chat.chat.template_kwargs.into_iter().flatten() {
                let is_unread = !value.is_null() && !self.program.mentions(name);
                match name.as_str() {
                    "documents" => {}
                    "enable_thinking" => counts.num_omitted_thinking_switches = is_unread.into(),
                    _ => counts.num_with_unread_variables |= u64::from(is_unread),
                }
            }
            let loss = counts.num_omissions() + u64::from(printed.has_any(Part::Wrapper));
            if best.as_ref().is_none_or(|(least, _)| loss < *least) {
                best = Some((loss, Rendered { text, form, len, omitted }));
            }
            if loss == 0 {
                break;
            }
        }
        let fault = || first_fault.unwrap_or_else(|| Fault::failed("it printed nothing"));
        best.map(|(_, rendered)| rendered).ok_or_else(fault)
    }

    /// A variable setting with which the template keeps more reasoning than in `rendered`, as a
    /// JSON object.
    pub(crate) fn reasoning_switch(
        &self,
        chat: &Conversation,
        rendered: &Rendered,
        quirks: Quirks,
    ) -> Option<String> {
        let num_lost = |Rendered { omitted, .. }: &Rendered| {
            omitted.counts.num_omitted_reasoning + omitted.counts.num_hidden_earlier_reasoning
        };
        let keeps_more = |(name, value): &(&str, &Json)| {
            let mut variables = chat.chat.template_kwargs.cloned().unwrap_or_default();
            variables.insert((*name).to_owned(), (*value).clone());
            let chat =
                Conversation::check(&Chat { template_kwargs: Some(&variables), ..chat.chat });
            let other = chat.ok().and_then(|it| self.render_best(&it, rendered.len, quirks).ok());
            other.is_some_and(|other| num_lost(&other) < num_lost(rendered))
        };
        let names = self.program.global_names().filter(|name| !RESERVED.contains(name));
        let words = SWITCH_WORDS.into_iter().filter(|word| self.words.contains(*word));
        let values: Vec<Json> =
            [true.into(), false.into()].into_iter().chain(words.map(Json::from)).collect();
        let mut settings =
            names.take(MAX_SWITCHES).flat_map(|name| values.iter().map(move |it| (name, it)));
        let (name, value) = (num_lost(rendered) > 0).then(|| settings.find(keeps_more))??;
        Some(format!("{{{}: {value}}}", Json::from(name)))
    }

    pub(crate) fn omission_error(
        &self,
        chat: &Conversation,
        rendered: &Rendered,
        quirks: Quirks,
    ) -> Error {
        let counts = rendered.omitted.counts;
        let switch = (counts.num_omitted_reasoning > 0)
            .then(|| self.reasoning_switch(chat, rendered, quirks))
            .flatten();
        let remedy = match switch {
            Some(switch) => format!("pass `--template-kwargs '{switch}'` to keep the reasoning"),
            None => "give a template that prints them with `--chat-template`".to_owned(),
        };
        Error::unsupported(format!("the chat template leaves out {}", counts.describe_omissions()))
            .with_hint(format!("{remedy}, or pass `--accept-omissions` to train without them"))
    }
}

/// The forms worth trying, the least changed first.
fn forms(chat: &Conversation, quirks: Quirks) -> impl Iterator<Item = Form> {
    let needs_change = match quirks.arguments {
        ArgumentsForm::AsWritten => false,
        ArgumentsForm::Object => chat.has_text_arguments,
        ArgumentsForm::Text => chat.has_object_arguments,
    };
    let arguments = if needs_change { quirks.arguments } else { Default::default() };
    let has_reasoning = chat.messages.iter().any(|message| message.reasoning.is_some());
    let reasoning = if has_reasoning { quirks.reasoning } else { Default::default() };
    let has_empty_calls = quirks.misreads_empty_calls
        && chat.messages.iter().any(|m| m.calls.is_empty() && m.fields.contains_key("tool_calls"));
    let lacks_content = quirks.needs_content_to_close
        && chat.messages.iter().any(|message| matches!(message.content, Content::Absent));
    let contents = [ContentForm::AsWritten, ContentForm::Text, ContentForm::Parts];
    [false, true]
        .into_iter()
        .take(1 + usize::from(chat.has_bare_functions))
        .flat_map(move |wraps_functions| {
            contents.map(|content| Form { content, arguments, reasoning, wraps_functions })
        })
        .filter(move |&form| !has_empty_calls || form != Form::default())
        .filter(move |form| !lacks_content || form.content != ContentForm::AsWritten)
}
