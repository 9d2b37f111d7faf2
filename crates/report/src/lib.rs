//! Datasets, run plans and checkpoints as text, JSON and self-contained web pages.
//!
//! A [`Subject`] is what a path holds. For a page, its module describes it in a few kinds of
//! block: charts, tables, samples and a tree. One template turns those into HTML, so there is one
//! place where users' text is escaped. Every list and every text has a limit, so the size of a page
//! does not follow the size of the data. A page holds no date: the same data gives the same bytes.
//!
//! ```no_run
//! use trainio_report::{Options, Subject};
//!
//! let (path, output) = ("train.parquet", "train.html".parse()?);
//! let subject = Subject::of(path)?;
//! let report = subject.write_html(path, &output, &Options::default(), &trainio_core::Silent)?;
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
pub use output::{Options, Report};
pub use subjects::Subject;
