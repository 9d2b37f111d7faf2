//! Publishing a page, and what to do when its name is taken.

use serde::Serialize;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Staged, publish};

use crate::Subject;
use crate::page::SIGNATURE;

/// How a page is made.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// What decodes the samples, in place of the tokenizer recorded with the data.
    pub tokenizer: Option<String>,
    /// Whether another file at the output may be replaced.
    pub overwrite: bool,
}

/// What [`Subject::write_html`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The page.
    pub output: Location,
    /// Its size.
    pub num_bytes: u64,
    /// Whether this very page was there already.
    pub cached: bool,
    /// The damage that was met.
    pub faults: Vec<String>,
    /// What else the top of the page points out.
    pub warnings: Vec<String>,
}

impl Subject {
    /// Reads all of the subject, which was found at `path`, and writes its page to `output`.
    pub fn write_html(
        &self,
        path: &str,
        output: &Location,
        options: &Options,
        progress: &dyn Progress,
    ) -> Result<Report> {
        let mut staged = Staged::create_with_progress(output, progress)?;
        if options.overwrite {
            staged.overwrite();
        }
        let exists = output.try_exists()?;
        // This is known before the data is read, which may take minutes.
        if exists && !is_our_page(output)? {
            check_replaceable(output, path, options)?;
        }
        let page = self.page(path, options.tokenizer.as_deref(), progress)?;
        let html = page.render()?;
        let cached = exists && !options.overwrite;
        if !cached {
            staged.append(html.as_bytes())?;
            publish([staged])?;
        } else if output.read()? != html.as_bytes() {
            return Err(taken(output, "is another report"));
        }
        let (num_bytes, faults, warnings) = (html.len() as u64, page.faults, page.warnings);
        Ok(Report { output: output.clone(), num_bytes, cached, faults, warnings })
    }
}

fn is_our_page(file: &Location) -> Result<bool> {
    let source = file.open()?;
    let start = source.read_range(0..source.num_bytes().min(SIGNATURE.len() as u64))?;
    Ok(start == SIGNATURE.as_bytes())
}

/// The data may be any of many files, so `overwrite` reaches only what is named like a page.
fn check_replaceable(output: &Location, path: &str, options: &Options) -> Result<()> {
    let is_named_as_page = matches!(output.extension().as_deref(), Some("html" | "htm"));
    if !is_named_as_page || output.is_same_file(&Location::parse(path)?) {
        let message = format!("`{output}` exists and may be data, so no page replaces it");
        return Err(Error::new(ErrorKind::Exists, message)
            .with_hint("choose another output, with a name that ends in .html"));
    }
    if options.overwrite { Ok(()) } else { Err(taken(output, "is not a report of trainio's")) }
}

fn taken(output: &Location, reason: &str) -> Error {
    Error::new(ErrorKind::Exists, format!("`{output}` exists, and {reason}"))
        .with_hint("replace it with --overwrite, or choose another output")
}
