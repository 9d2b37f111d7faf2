//! The answer to a GET, in one form for object stores and web servers.

use std::ops::Range;

use bytes::Bytes;
use futures::stream::BoxStream;

use super::failure::Attempt;

/// The start of the answer to a GET.
pub(super) struct Answer {
    /// The size of the whole object, which a web server need not tell.
    pub num_bytes: Option<u64>,
    pub version: Option<String>,
    /// The byte range that the body holds. `None` if it is the whole object.
    pub range: Option<Range<u64>>,
    pub body: BoxStream<'static, Attempt<Bytes>>,
}
