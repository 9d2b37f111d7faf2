//! Datasets, run plans and checkpoints as text, JSON and self-contained web pages.
//!
//! A [`Subject`] is the kind of data at a path. Each kind has a module that describes it in blocks:
//! charts, tables, samples and a tree. One template turns those into HTML, so users' text is
//! escaped in one place. Every list and text is capped, so a page does not grow with the data. A
//! page holds no date, so the same data gives the same bytes.
//!
//! ```no_run
//! use trainio_report::{PageOptions, Subject};
//!
//! let (path, output) = ("train.parquet", "train.html".parse()?);
//! let subject = Subject::of(path)?;
//! let report = subject.write_html(path, &output, &PageOptions::default(), &trainio_core::Silent)?;
//! report.warnings.iter().for_each(|warning| println!("{warning}"));
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod decoder;
mod outcome;
mod output;
mod page;
mod subjects;
mod text;

pub use decoder::{Decoder, tokenizer_mismatch};
pub use outcome::{Outcome, Summary};
pub use output::{PageOptions, Report};
pub use subjects::Subject;
pub use text::{ShowOptions, describe_labels, show, sources_table};
