//! The separator, quoting and header position of a CSV or TSV file.

use serde::{Deserialize, Serialize};

/// How one file writes its table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Dialect {
    /// `None` if there is one column, whose cells may then hold any separator.
    pub separator: Option<u8>,
    /// Whether a space follows each separator.
    pub is_padded: bool,
    /// Whether a cell may start with a quote that is only text, as in most TSV files.
    pub has_bare_quotes: bool,
    /// The number of bytes before the header.
    pub header_offset: usize,
    /// The number of title rows, such as a caption or comments, above the header.
    pub num_title_rows: usize,
}
