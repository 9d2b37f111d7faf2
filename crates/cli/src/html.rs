//! `--html`, which `inspect` and `plan` share.

use indicatif::DecimalBytes;
use trainio_core::{Progress, Result};
use trainio_report::{Outcome, PageOptions, Subject, Summary};
use trainio_store::Location;

#[derive(clap::Args)]
#[group(id = "page")]
pub(crate) struct Args {
    /// Write the report as one web page, with charts, that needs no network
    #[arg(long, value_name = "FILE")]
    html: Option<Location>,

    /// Replace an existing page
    #[arg(long, requires = "html")]
    overwrite: bool,
}

/// The subject of an HTML report, and how to present it.
pub(crate) struct Request<'a> {
    pub path: &'a str,
    pub subject: &'a Subject,
    pub tokenizer: Option<String>,
    pub as_json: bool,
}

impl Args {
    /// Writes the page if one is wanted. It takes the place of the text of `inspect`, and
    /// adds the key `html` to the JSON.
    pub(crate) fn run(
        &self,
        Request { path, subject, tokenizer, as_json }: Request<'_>,
        progress: &dyn Progress,
    ) -> Result<Outcome> {
        let Some(output) = &self.html else { return subject.inspect(path, progress) };
        let options = PageOptions { tokenizer, overwrite: self.overwrite };
        let page = subject.write_html(path, output, &options, progress)?;

        let verb = if page.cached { "Up to date:" } else { "Wrote" };
        let mut summary =
            Summary::new(format!("{verb} {output} ({})", DecimalBytes(page.num_bytes)));
        for (label, lines) in [("fault", &page.faults), ("warning", &page.warnings)] {
            for line in lines {
                summary.field(label, line);
            }
        }
        let mut outcome = Outcome::new(&page, summary)?;
        outcome.is_success = page.faults.is_empty();
        if as_json {
            let html = std::mem::replace(&mut outcome.json, subject.inspect(path, progress)?.json);
            outcome.json["html"] = html;
        }
        Ok(outcome)
    }
}
