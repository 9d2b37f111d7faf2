//! `inspect`, `show` and `verify` for a packed file.

use trainio_core::{Error, Progress, Result};

use crate::examine::{InspectArgs, ShowArgs, VerifyArgs};
use crate::outcome::Outcome;

pub fn inspect(_args: &InspectArgs, _progress: &dyn Progress) -> Result<Outcome> {
    Err(Error::unsupported("not built yet"))
}

pub fn show(_args: &ShowArgs) -> Result<Outcome> {
    Err(Error::unsupported("not built yet"))
}

pub fn verify(_args: &VerifyArgs, _progress: &dyn Progress) -> Result<Outcome> {
    Err(Error::unsupported("not built yet"))
}
