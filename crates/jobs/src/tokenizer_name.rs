//! How a record names its tokenizer.

use trainio_core::Result;
use trainio_core::display::redacted;
use trainio_store::Location;

/// `name`, such that it also works from another folder, and without any credentials.
pub(crate) fn findable_anywhere(name: &str) -> Result<String> {
    Ok(match Location::parse(name) {
        Ok(location) if location.is_local() && location.exists() => {
            location.absolute()?.to_string()
        }
        _ => redacted(name).into_owned(),
    })
}
