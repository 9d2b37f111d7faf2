//! A progress bar on standard error, drawn only when that is a terminal.

use indicatif::{ProgressBar, ProgressStyle};
use trainio_core::display::printable;
use trainio_core::{Progress, Unit};

pub(crate) struct TerminalProgress(ProgressBar);

impl TerminalProgress {
    pub(crate) fn new() -> Self {
        Self(ProgressBar::no_length())
    }
}

impl Progress for TerminalProgress {
    fn begin(&self, stage: &str, total: Option<u64>, unit: Unit) {
        let template = match (total, unit) {
            (Some(_), Unit::Bytes) => {
                "{msg} [{bar:30}] {decimal_bytes}/{decimal_total_bytes} {eta}"
            }
            (Some(_), Unit::Items) => "{msg} [{bar:30}] {human_pos}/{human_len} {eta}",
            (None, Unit::Bytes) => "{msg} {decimal_bytes} {elapsed}",
            (None, Unit::Items) => "{msg} {elapsed}",
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            self.0.set_style(style.progress_chars("=> "));
        }
        self.0.update(|state| state.set_len(total.unwrap_or(0)));
        self.0.reset();
        self.0.set_message(printable(stage).into_owned());
    }

    fn add(&self, amount: u64) {
        self.0.inc(amount);
    }

    fn is_cancelled(&self) -> bool {
        crate::ray::is_stopping()
    }
}

impl Drop for TerminalProgress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
