//! How large things may be, and the errors for input that goes too far or stops too soon.

use trainio_core::{Error, display};

/// The most bytes in one row of a text format, after decompression.
pub const MAX_ROW_BYTES: usize = 512 << 20;
/// The most lists and objects inside one another, the row itself included.
pub const MAX_DEPTH: usize = 128;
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
    pub fn row_too_long(self) -> Error {
        let limit = display::grouped(self.max_row_bytes as u64);
        Error::bad_input(format!("the row is longer than the limit of {limit} bytes"))
            .with_hint("split it into several rows, and check that the file has line ends")
    }
}

/// The last byte starts a character of UTF-8, as an accented letter of another encoding seems to.
pub(crate) fn cut_off_character(what: &str) -> Error {
    cut_off(what).with_hint("copy or download it again, or name its encoding with `--encoding`")
}

/// The file stops inside `what`. Nobody can say how many rows are missing, so this is no bad row.
pub(crate) fn cut_off(what: &str) -> Error {
    Error::bad_input(format!("the file is cut off: it ends inside {what}"))
        .with_hint("copy or download it again")
}
