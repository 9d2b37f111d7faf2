//! One template with its variables: chats in, tracked text out.

use std::collections::HashSet;

use jiff::civil::Date;
use serde_json::{Map, Value as Json};
use trainio_core::{Error, Result};

use crate::Chat;
use crate::conversation::{Content, Conversation, function_of, size};
use crate::input::{ArgumentsForm, ContentForm, Form, Input, ReasoningForm};
use crate::jinja::{self, Budget, Fault, FaultKind, Outcome, Program, Value};
use crate::omissions::{self, Losses, Printed, ShownReasoning};
use crate::origin::{Part, Source, Tracked};

/// Variables that the chat itself decides.
const RESERVED: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
/// How many of a template's variables are tried in the search for one that keeps reasoning.
const MAX_SWITCHES: usize = 128;
/// The values, besides true and false, with which such a variable is tried.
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

/// What a template needs from the chats that it is given.
#[derive(Clone, Copy, Default)]
pub(crate) struct Habits {
    pub arguments: ArgumentsForm,
    pub reasoning: ReasoningForm,
    pub shown: ShownReasoning,
    /// It takes `"tool_calls": []` for a call.
    pub misreads_empty_calls: bool,
    /// It leaves a call's turn open if the message has no `content`.
    pub needs_content_to_close: bool,
}

/// The first `len` messages of a chat, rendered in the form that loses least.
pub(crate) struct Rendered {
    pub text: Tracked,
    pub form: Form,
    pub len: usize,
    pub losses: Losses,
}

impl Rendered {
    /// Whether every message up to and including this one is printed whole.
    pub fn is_whole_through(&self, message: usize) -> bool {
        self.losses.first_incomplete.is_none_or(|first| first > message)
    }
}

/// The first reserved name among `variables`, as a message.
pub(crate) fn reserved_variable(variables: &Map<String, Json>) -> Option<String> {
    let name = RESERVED.into_iter().find(|&name| variables.contains_key(name))?;
    Some(format!("`{name}` cannot be set among the template's variables"))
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
    pub fn new(source: &str, variables: &Map<String, Json>, date: Date) -> Result<Self> {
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
    pub fn render(
        &self,
        chat: &Conversation,
        form: Form,
        len: usize,
        prompt: bool,
    ) -> Outcome<Tracked> {
        let budget = &Budget::for_input(chat.num_bytes + self.num_variable_bytes, len);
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
                    (json, _) => json.map(|it| Value::from_json(it, Source::default())).transpose(),
                }
            }
        };
        jinja::render(&self.program, variable, self.date, budget, chat.num_bytes + 256)
    }

    /// Renders the chat as it is written if that loses nothing, and else tries the other forms.
    pub fn render_best(
        &self,
        chat: &Conversation,
        len: usize,
        habits: Habits,
    ) -> Outcome<Rendered> {
        let mut best: Option<(u64, Rendered)> = None;
        let mut first_fault = None;
        for form in forms(chat, habits) {
            let text = match self.render(chat, form, len, false) {
                Ok(text) => text,
                Err(fault) if fault.kind() == FaultKind::Limit => return Err(fault),
                // transformers may render this form, so no other may stand in for it.
                Err(fault) if fault.kind() == FaultKind::Unsupported && best.is_none() => {
                    return Err(fault);
                }
                Err(fault) => {
                    first_fault.get_or_insert(fault);
                    continue;
                }
            };
            let printed = Printed::in_text(&text);
            let mut losses = omissions::find(chat, len, &printed, habits.shown);
            let counts = &mut losses.counts;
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
                best = Some((loss, Rendered { text, form, len, losses }));
            }
            if loss == 0 {
                break;
            }
        }
        let fault = || first_fault.unwrap_or_else(|| Fault::failed("it printed nothing"));
        best.map(|(_, rendered)| rendered).ok_or_else(fault)
    }

    /// A variable of the template with which it loses less reasoning than in `rendered`, as JSON.
    pub fn reasoning_switch(
        &self,
        chat: &Conversation,
        rendered: &Rendered,
        habits: Habits,
    ) -> Option<String> {
        let num_lost = |Rendered { losses, .. }: &Rendered| {
            losses.counts.num_omitted_reasoning + losses.counts.num_hidden_earlier_reasoning
        };
        let keeps_more = |(name, value): &(&str, &Json)| {
            let mut variables = chat.chat.template_kwargs.cloned().unwrap_or_default();
            variables.insert((*name).to_owned(), (*value).clone());
            let chat =
                Conversation::check(&Chat { template_kwargs: Some(&variables), ..chat.chat });
            let other = chat.ok().and_then(|it| self.render_best(&it, rendered.len, habits).ok());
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

    pub fn omission_error(
        &self,
        chat: &Conversation,
        rendered: &Rendered,
        habits: Habits,
    ) -> Error {
        let counts = rendered.losses.counts;
        let switch = (counts.num_omitted_reasoning > 0)
            .then(|| self.reasoning_switch(chat, rendered, habits))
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
fn forms(chat: &Conversation, habits: Habits) -> impl Iterator<Item = Form> {
    let calls = || chat.messages.iter().flat_map(|message| message.calls);
    let needs_change = |call: &Json| match habits.arguments {
        ArgumentsForm::AsWritten => false,
        ArgumentsForm::Object => function_of(call)["arguments"].is_string(),
        ArgumentsForm::Text => function_of(call)["arguments"].is_object(),
    };
    let arguments = if calls().any(needs_change) { habits.arguments } else { Default::default() };
    let has_reasoning = chat.messages.iter().any(|message| message.reasoning.is_some());
    let reasoning = if has_reasoning { habits.reasoning } else { Default::default() };
    let tools = chat.chat.tools.unwrap_or_default().iter();
    let is_bare = |json: &Json| json.get("function").and(json.get("type")).is_none();
    let can_wrap = tools.chain(calls()).any(is_bare);
    let has_empty_calls = habits.misreads_empty_calls
        && chat.messages.iter().any(|m| m.calls.is_empty() && m.fields.contains_key("tool_calls"));
    let lacks_content = habits.needs_content_to_close
        && chat.messages.iter().any(|message| matches!(message.content, Content::Absent));
    let contents = [ContentForm::AsWritten, ContentForm::Text, ContentForm::Parts];
    [false, true]
        .into_iter()
        .take(1 + usize::from(can_wrap))
        .flat_map(move |wraps_functions| {
            contents.map(|content| Form { content, arguments, reasoning, wraps_functions })
        })
        .filter(move |&form| !has_empty_calls || form != Form::default())
        .filter(move |form| !lacks_content || form.content != ContentForm::AsWritten)
}
