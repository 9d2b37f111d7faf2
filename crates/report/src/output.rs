//! Writes a page, and decides what to do if the output already exists.

use serde::Serialize;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Staged, publish};

use crate::Subject;
use crate::page::SIGNATURE;

/// How a page is made.
#[derive(Clone, Debug, Default)]
pub struct PageOptions {
    /// The tokenizer that decodes the samples, instead of the one recorded with the data.
    pub tokenizer: Option<String>,
    /// Whether another file at the output may be replaced.
    pub overwrite: bool,
}

/// What [`Subject::write_html`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Where the page was written.
    pub output: Location,
    /// Its size.
    pub num_bytes: u64,
    /// Whether an identical page already existed.
    pub cached: bool,
    /// The corruption found in the data.
    pub faults: Vec<String>,
    /// The other warnings at the top of the page.
    pub warnings: Vec<String>,
}

impl Subject {
    /// Reads all of the subject, which was found at `path`, and writes its page to `output`.
    pub fn write_html(
        &self,
        path: &str,
        output: &Location,
        options: &PageOptions,
        progress: &dyn Progress,
    ) -> Result<Report> {
        let mut staged = Staged::create_with_progress(output, progress)?;
        if options.overwrite {
            staged.overwrite();
        }
        let exists = output.try_exists()?;
        // Fail before reading the data, which may take minutes.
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
            return Err(exists_error(output, "is another report"));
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

/// The output could be one of the data's files, so `overwrite` replaces only `.html` and `.htm`.
fn check_replaceable(output: &Location, path: &str, options: &PageOptions) -> Result<()> {
    let is_named_as_page = matches!(output.extension().as_deref(), Some("html" | "htm"));
    if !is_named_as_page || output.is_same_file(&Location::parse(path)?) {
        let message = format!("`{output}` exists and may be data, so no page replaces it");
        return Err(Error::new(ErrorKind::Exists, message)
            .with_hint("choose another output, with a name that ends in .html"));
    }
    if options.overwrite {
        Ok(())
    } else {
        Err(exists_error(output, "is not a report of trainio's"))
    }
}

fn exists_error(output: &Location, reason: &str) -> Error {
    Error::new(ErrorKind::Exists, format!("`{output}` exists, and {reason}"))
        .with_hint("replace it with `--overwrite`, or choose another output")
}
