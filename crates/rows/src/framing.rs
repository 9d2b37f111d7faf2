//! The result of looking for the next row in JSON or in a table.

use trainio_core::Error;

/// What a framer found at the front of a stream whose rows can only be found sequentially.
pub(crate) enum Found {
    /// A row of `length` bytes. With its line end, it takes `end` bytes.
    Row {
        length: usize,
        end: usize,
    },
    /// This many bytes that belong to no row.
    Skip(usize),
    NeedMore,
    End,
    Failure(Error),
}
