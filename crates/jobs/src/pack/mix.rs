//! The sources of a mix, as a mix file or a program gives them.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::{excerpt, redacted};
use trainio_core::options::{Table, from_table, take, to_table};
use trainio_core::{Error, Result};
use trainio_rows::ReadOptions;
use trainio_samples::SampleOptions;
use trainio_store::{Location, within_folder};

use super::PackOptions;

/// All sources are for one task and go through one template, so these cannot differ between them.
const SHARED_OPTIONS: [&str; 3] = ["task", "chat_template", "date"];
/// The options that choose among the parts of an input, and that some sources have no use for.
const SELECTIONS: [&str; 3] = ["split", "subset", "sheet"];

/// How much of each source is used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Mixing")]
pub struct MixOptions {
    /// Read the sources in this file instead of INPUT, each with its share, repeat or rows
    #[arg(long, value_name = "MIX.toml")]
    pub mix: Option<Location>,

    /// Draw or repeat rows until the training file has this many trained tokens
    #[arg(long, value_name = "N")]
    pub trained_tokens: Option<u64>,

    /// The sources, in place of a mix file.
    #[arg(skip)]
    pub sources: Vec<Source>,
}

/// One source of a mix. It has at most one of `share`, `repeat` and `rows`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    /// What reports call it. The default is its path.
    pub name: Option<String>,
    /// Its files, globs, folders or Hub data sets.
    pub path: Vec<String>,
    /// Its share of the trained tokens, up to 1.
    pub share: Option<f64>,
    /// How many times its rows are used, such as 2 or 0.5.
    pub repeat: Option<f64>,
    /// How many of its rows are used.
    pub rows: Option<u64>,
    /// The options for reading, rows and chats that it sets for itself, such as `split`.
    #[serde(flatten)]
    pub options: Table,
}

/// How much of a source is wanted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Amount {
    /// All of it, or what the other sources leave of the total.
    #[default]
    Rest,
    Share(f64),
    Repeat(f64),
    Rows(u64),
}

/// A source with its options worked out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SourceSettings {
    pub name: String,
    pub amount: Amount,
    pub reading: ReadOptions,
    pub samples: SampleOptions,
}

impl PackOptions {
    /// These options with the sources of the mix file in `sources`, and a name for each.
    pub(crate) fn with_mix_read(&self) -> Result<Self> {
        let (mut options, MixOptions { mix, sources, .. }) = (self.clone(), &self.mixing);
        let given = [!self.inputs.is_empty(), mix.is_some(), !sources.is_empty()];
        if given.into_iter().filter(|&is_given| is_given).count() > 1 {
            return Err(Error::usage("give either inputs or `--mix`, not both")
                .with_hint("add the inputs to the mix as sources"));
        }
        if let Some(file) = options.mixing.mix.take() {
            let text = file.read_text()?;
            options.mixing.sources = parse(&text, &file.parent()).map_err(|it| it.at(&file))?;
        }
        options.mixing.sources.iter_mut().for_each(Source::name_by_path);
        Ok(options)
    }
}

fn parse(text: &str, folder: &Location) -> Result<Vec<Source>> {
    const LAYOUT: &str = "give each source under a line `[[sources]]`, with its `path`";
    let mut table: Table =
        toml::from_str(text).map_err(|cause| Error::usage(cause.to_string().trim_end()))?;
    let tables: Option<Vec<Table>> =
        take(&mut table, "sources").map_err(|it| it.with_hint(LAYOUT))?;
    if let Some(key) = table.keys().next() {
        return Err(Error::usage(format!("the key `{}` is unknown", excerpt(key))).with_hint(format!(
            "{LAYOUT}; options for the whole job, such as `--trained-tokens`, are not in this file"
        )));
    }
    let tables = tables.filter(|tables| !tables.is_empty());
    let tables = tables.ok_or_else(|| Error::usage("it names no source").with_hint(LAYOUT))?;
    let read = |(table, number)| {
        Source::read(table, folder).map_err(|it| it.at(format!("source {number}")))
    };
    tables.into_iter().zip(1..).map(read).collect()
}

impl Source {
    /// Reads a table of a mix file. Relative paths start in `folder`.
    fn read(mut table: Table, folder: &Location) -> Result<Self> {
        for key in ["path", "ignore_columns"] {
            if let Some(one @ Value::String(_)) = table.get_mut(key) {
                *one = json!([one]);
            }
        }
        if let Some(Value::String(path)) = table.get_mut("tools") {
            *path = folder.join(&*path).spelled();
        }
        let mut source = Self {
            name: take(&mut table, "name")?,
            path: take(&mut table, "path")?.unwrap_or_default(),
            share: take(&mut table, "share")?,
            repeat: take(&mut table, "repeat")?,
            rows: take(&mut table, "rows")?,
            options: table,
        };
        source.name_by_path();
        let is_here = folder.is_local() && matches!(&*folder.to_string(), "" | ".");
        for path in
            source.path.iter_mut().filter(|it| !is_here && *it != "-" && !it.starts_with("hf://"))
        {
            *path = within_folder(folder, path, Location::exists)?;
        }
        Ok(source)
    }

    fn name_by_path(&mut self) {
        let paths = || Vec::from_iter(self.path.iter().map(|path| redacted(path))).join(" + ");
        self.name = self.name.take().or_else(|| Some(paths()));
    }

    fn amount(&self) -> Result<Amount> {
        let wrong = |key: &str, range: &str| Err(Error::usage(format!("`{key}` must be {range}")));
        match (self.share, self.repeat, self.rows) {
            (None, None, None) => Ok(Amount::Rest),
            (Some(share), None, None) if share > 0.0 && share <= 1.0 => Ok(Amount::Share(share)),
            (Some(_), None, None) => wrong("share", "above 0 and at most 1, such as 0.3 for 30%"),
            (None, Some(times), None) if times > 0.0 => Ok(Amount::Repeat(times)),
            (None, Some(_), None) => wrong("repeat", "above 0"),
            (None, None, Some(rows @ 1..)) => Ok(Amount::Rows(rows)),
            (None, None, Some(_)) => wrong("rows", "at least 1"),
            _ => Err(Error::usage("it has more than one of `share`, `repeat` and `rows`")
                .with_hint("keep one of them")),
        }
    }

    /// Its own options over those of the `job`, whose template has been read into `template`.
    fn settings(&self, job: &PackOptions, template: &Option<String>) -> Result<SourceSettings> {
        let (mut reading, mut samples) = (to_table(&job.reading), to_table(&job.samples));
        samples.retain(|key, _| !SHARED_OPTIONS.contains(&key.as_str()));
        for (key, value) in &self.options {
            let Some(known) = reading.get_mut(key).or(samples.get_mut(key)) else {
                let own = Vec::from_iter(reading.keys().chain(samples.keys()).map(String::as_str));
                return Err(Error::usage(format!("the key `{}` is unknown", excerpt(key)))
                    .with_hint(format!(
                        "a source has name, path, share, repeat, rows, {}",
                        own.join(", ")
                    )));
            };
            known.clone_from(value);
        }
        if self.path.is_empty() {
            return Err(Error::usage("it has no `path`"));
        }
        let inherited = SELECTIONS.into_iter().filter(|key| !self.options.contains_key(*key));
        let reading = ReadOptions {
            given: job.reading.given.clone(),
            optional_selections: inherited.collect(),
            ..from_table(reading)?
        };
        let mut samples = from_table::<SampleOptions>(samples)?.with_files_read()?;
        (samples.chat_template, samples.chat.date) =
            (template.clone(), job.samples.chat.date.clone());
        samples.task = job.samples.task;
        let name = self.name.clone().unwrap_or_default();
        Ok(SourceSettings { name, amount: self.amount()?, reading, samples })
    }
}

/// Checks the sources of `job`. `template` is the text of its chat template.
pub(super) fn settings_of(
    job: &PackOptions,
    template: &Option<String>,
) -> Result<Vec<SourceSettings>> {
    let (mut all, mut names) = (Vec::new(), HashSet::new());
    for (source, number) in job.mixing.sources.iter().zip(1..) {
        let name = source.name.as_deref().unwrap_or_default();
        let place = if name.is_empty() { format!("source {number}") } else { place_of(name) };
        all.push(source.settings(job, template).map_err(|error| error.at(&place))?);
        if name.trim().is_empty() {
            return Err(Error::usage(format!("source {number} has an empty name")));
        } else if !names.insert(redacted(name)) {
            return Err(Error::usage(format!("two sources are called `{}`", excerpt(name)))
                .with_hint("give each its own `name`"));
        }
    }
    Ok(all)
}

/// How a message names a source.
pub(super) fn place_of(name: &str) -> String {
    format!("the source `{name}`")
}
