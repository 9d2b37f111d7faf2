//! What a page is made of, and how it becomes HTML.
//!
//! Blocks hold plain text and never markup. The template escapes all of it, and the page's content
//! security policy admits one style sheet and one script, by their hashes, and nothing else.

pub(crate) mod chart;
mod lengths;
pub(crate) mod numbers;
pub(crate) mod sample;
pub(crate) mod table;
pub(crate) mod tree;
mod visible;

use base64::prelude::{BASE64_STANDARD, Engine};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value, context, escape_formatter};
use serde::Serialize;
use sha2::{Digest, Sha256};
use trainio_core::display::grouped;
use trainio_core::{Error, Result, VERSION};

use self::chart::Chart;
use self::sample::Sample;
use self::table::Table;
use self::tree::Tree;

/// The start of every page that trainio writes.
pub(crate) const SIGNATURE: &str = "<!DOCTYPE html>\n<!-- trainio report -->\n";
const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("search.js");
const MAX_SENTENCES: usize = 20;

#[derive(Serialize)]
pub(crate) struct Page {
    kind: String,
    title: String,
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
    figures: Vec<Figure>,
    sections: Vec<Section>,
}

/// A headline number.
#[derive(Serialize)]
struct Figure {
    label: &'static str,
    value: String,
    detail: String,
}

#[derive(Serialize)]
pub(crate) struct Section {
    title: String,
    is_wide: bool,
    blocks: Vec<Block>,
}

#[derive(Serialize)]
#[serde(tag = "kind", content = "content", rename_all = "snake_case")]
pub(crate) enum Block {
    Text(String),
    Chart(Box<Chart>),
    Table(Table),
    /// Short labelled values, side by side.
    Strip(Vec<(&'static str, String)>),
    /// Names and their values, one below the other.
    Settings(Vec<(String, String)>),
    Samples {
        samples: Vec<Sample>,
        has_mask: bool,
    },
    Tree(Tree),
}

impl Page {
    pub(crate) fn new(kind: impl Into<String>, path: &str) -> Self {
        let (faults, warnings, figures, sections) = Default::default();
        Self { kind: kind.into(), title: path.into(), faults, warnings, figures, sections }
    }

    pub(crate) fn figure(&mut self, label: &'static str, value: String, detail: impl Into<String>) {
        self.figures.push(Figure { label, value, detail: detail.into() });
    }

    /// Starts a section that shares its row with another.
    pub(crate) fn section(&mut self, title: &str) -> &mut Section {
        self.sections.push_mut(Section { title: title.into(), is_wide: false, blocks: Vec::new() })
    }

    pub(crate) fn wide_section(&mut self, title: &str) -> &mut Section {
        let section = self.section(title);
        section.is_wide = true;
        section
    }

    /// Truncates the lists of faults and warnings to a readable length.
    pub(crate) fn finished(self) -> Self {
        Self { faults: first_few(self.faults), warnings: first_few(self.warnings), ..self }
    }

    pub(crate) fn render(&self) -> Result<String> {
        let hash = |text: &str| BASE64_STANDARD.encode(Sha256::digest(text));
        let (style, script) = (hash(STYLE), hash(SCRIPT));
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; \
             base-uri 'none'; form-action 'none'"
        );
        let [policy, style, script] =
            [policy, STYLE.into(), SCRIPT.into()].map(Value::from_safe_string);
        let page = Value::from(Serde(self));
        let values = context! { page, version => VERSION, policy, style, script };
        let html = environment().and_then(|it| it.render_named_str("page.html", TEMPLATE, values));
        let html =
            html.map_err(|cause| Error::bad_input(format!("cannot write the page: {cause}")))?;
        Ok(format!("{SIGNATURE}{}\n", html.trim()))
    }
}

impl Section {
    pub(crate) fn add(&mut self, block: Block) -> &mut Self {
        self.blocks.push(block);
        self
    }

    pub(crate) fn text(&mut self, text: impl Into<String>) -> &mut Self {
        self.add(Block::Text(text.into()))
    }

    pub(crate) fn chart(&mut self, chart: Chart) -> &mut Self {
        self.add(Block::Chart(chart.into()))
    }

    pub(crate) fn table(&mut self, table: Table) -> &mut Self {
        self.add(Block::Table(table))
    }

    pub(crate) fn notes(&mut self, notes: Vec<String>) -> &mut Self {
        self.blocks.extend(first_few(notes).iter().map(|note| Block::Text(sentence(note))));
        self
    }

    pub(crate) fn settings(
        &mut self,
        settings: impl IntoIterator<Item = (String, String)>,
    ) -> &mut Self {
        const MAX_SETTINGS: usize = 200;
        let mut settings = settings.into_iter();
        self.add(Block::Settings(settings.by_ref().take(MAX_SETTINGS).collect()));
        match settings.count() {
            0 => self,
            more => self.text(format!("And {} more.", grouped(more as u64))),
        }
    }
}

/// Turns a lower-case terminal note into a sentence, with a capital and a full stop.
pub(crate) fn sentence(note: &str) -> String {
    let mut text = format!("{}.", note.trim_end_matches('.'));
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

fn first_few(mut sentences: Vec<String>) -> Vec<String> {
    if sentences.len() > MAX_SENTENCES {
        let more = sentences.drain(MAX_SENTENCES..).count();
        sentences.push(format!("And {} more.", grouped(more as u64)));
    }
    sentences
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.set_formatter(|output, state, value| match value.as_str() {
        Some(text) if !value.is_safe() => {
            escape_formatter(output, state, &visible::label(text).into())
        }
        _ => escape_formatter(output, state, value),
    });
    environment.add_filter("marked", |text: &str| Value::from_safe_string(visible::marked(text)));
    environment.add_filter("grouped", grouped);
    Ok(environment)
}
