//! What to do about files that are already under an output's prefix.

use trainio_core::{Error, ErrorKind, Progress, Result, Unit};
use trainio_store::Location;
use trainio_token_files::indexed::{FileNames, TokenFile, TokenRecord};

/// The sidecar of the finished, intact result under `prefix`, or `None` if nothing is there.
///
/// `difference` says how a sidecar's job is not the present one. Any such file is an error.
/// `has_leftovers` says that a writer was killed there. The caller must hold the prefix.
pub(super) fn finished_result(
    prefix: &Location,
    has_leftovers: bool,
    progress: &dyn Progress,
    difference: impl FnOnce(&TokenRecord) -> Result<Option<String>>,
) -> Result<Option<TokenRecord>> {
    let names = FileNames::new(prefix);
    if !names.idx.try_exists()? {
        // In object storage, a kill can leave a lone `.bin`. Any other may be someone's data.
        let is_foreign = names.bin.try_exists()? && (prefix.is_local() || !has_leftovers);
        return if is_foreign { Err(Error::exists(&names.bin, "has no index")) } else { Ok(None) };
    }
    let damaged = |error: Error| match error.kind() {
        ErrorKind::Cancelled | ErrorKind::Io => error,
        _ => Error::exists(&names.idx, format_args!("is not intact: {}", error.message())),
    };
    let file = TokenFile::open(prefix).map_err(damaged)?;
    let record =
        file.record().ok_or_else(|| Error::exists(&names.idx, "is from another program"))?;
    if let Some(difference) = difference(record)? {
        return Err(Error::exists(&names.idx, difference));
    }
    let num_bytes = record.bin.num_bytes + record.idx.num_bytes;
    progress.begin("checking the existing output", Some(num_bytes), Unit::Bytes);
    file.check_checksums(progress).map_err(damaged)?;
    Ok(Some(record.clone()))
}
