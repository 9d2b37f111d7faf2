//! `trainio plan`.

use trainio_core::{Error, Progress, Result};

use crate::outcome::Outcome;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_args: Args, _progress: &dyn Progress) -> Result<Outcome> {
    Err(Error::unsupported("`trainio plan` is not built yet"))
}
