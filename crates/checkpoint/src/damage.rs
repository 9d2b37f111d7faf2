//! Errors that mean that stored data is damaged.

use trainio_core::{Error, ErrorKind};

pub(crate) fn damaged(file: &str, cause: impl std::fmt::Display) -> Error {
    Error::bad_input(format!("`{file}` is cut off or damaged: {cause}"))
        .with_hint("copy or download it again")
}

/// Whether an error means that the stored data is damaged or missing. Other errors, such as a
/// failing disk or an unknown format version, are no reason to fall back to an older step.
pub fn is_damage(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::BadInput | ErrorKind::NotFound)
}
