//! Size limits, and the errors for input that is too large or truncated.

use trainio_core::{Error, display};

/// The most bytes in one row of a text format, after decompression.
pub const MAX_ROW_BYTES: usize = 512 << 20;
/// The most columns in a table.
pub(crate) const MAX_COLUMNS: usize = 1 << 20;
/// The longest name of a column, which every row repeats.
pub(crate) const MAX_NAME_BYTES: usize = 64 << 10;

/// The sizes that a reader works with. Only tests change them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub batch_bytes: usize,
    pub max_row_bytes: usize,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { batch_bytes: 256 << 10, max_row_bytes: MAX_ROW_BYTES }
    }
}

impl Sizes {
    pub(crate) fn row_too_long(self) -> Error {
        let limit = display::grouped(self.max_row_bytes as u64);
        Error::bad_input(format!("the row is longer than the limit of {limit} bytes"))
            .with_hint("split it into several rows, and check that the file has line ends")
    }
}

/// The error for a file that ends inside a UTF-8 character. It may be truncated, or it may end with
/// an accented letter in another encoding, so the hint names both.
pub(crate) fn cut_off_character(what: &str) -> Error {
    cut_off(what).with_hint("copy or download it again, or name its encoding with `--encoding`")
}

/// The error for a file that ends inside `what`. It is not a bad row that could be skipped, because
/// any number of rows may be missing.
pub(crate) fn cut_off(what: &str) -> Error {
    Error::bad_input(format!("the file is cut off: it ends inside {what}"))
        .with_hint("copy or download it again")
}
