//! The bytes of a stream that are read but not yet handed out.

use std::io::{self, Read};

use bytes::{Buf, Bytes, BytesMut};
use trainio_core::{Error, Result};
use trainio_store::Location;

const MAX_READ_BYTES: usize = 512 << 10;

/// A growing view of the front of a stream.
///
/// A failed read is held back until the bytes before it are used up. So the rows before the damage
/// come first, wherever batches happen to end.
pub(crate) struct Window {
    location: Location,
    reader: Box<dyn Read + Send>,
    bytes: BytesMut,
    end: Option<Result<()>>,
}

impl Window {
    pub(crate) fn new(location: &Location, reader: impl Read + Send + 'static) -> Self {
        let (location, reader) = (location.clone(), Box::new(reader));
        Self { location, reader, bytes: BytesMut::new(), end: None }
    }

    pub(crate) fn view(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether the stream has ended without an error, so that all that is left of it is in view.
    pub(crate) fn is_whole(&self) -> bool {
        matches!(self.end, Some(Ok(())))
    }

    /// The error that ended the stream, if one has.
    pub(crate) fn check(&self) -> Result<()> {
        self.end.clone().unwrap_or(Ok(()))
    }

    /// Reads until `num_bytes` are in view or the stream ends.
    pub(crate) fn fill(&mut self, num_bytes: usize) {
        let mut num_filled = self.bytes.len();
        while num_filled < num_bytes && self.end.is_none() {
            if num_filled == self.bytes.len() {
                self.bytes.resize(num_bytes.min(num_filled + MAX_READ_BYTES), 0);
            }
            match self.reader.read(&mut self.bytes[num_filled..]) {
                Ok(0) => self.end = Some(Ok(())),
                Ok(count) => num_filled += count,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => self.end = Some(Err(Error::io("read", &self.location, cause))),
            }
        }
        self.bytes.truncate(num_filled);
    }

    /// Grows the view by half, so that searching it again after each growth takes linear time in
    /// total.
    pub(crate) fn grow(&mut self) -> Result<()> {
        self.check()?;
        self.fill(self.bytes.len() + self.bytes.len() / 2 + 1);
        Ok(())
    }

    /// Hands out the first `num_bytes`, without copying them.
    pub(crate) fn take_front(&mut self, num_bytes: usize) -> Bytes {
        self.bytes.split_to(num_bytes).freeze()
    }
}

/// Lets a decoder read a stream whose first bytes have been looked at.
impl Read for Window {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.is_empty() && self.end.is_none() {
            return self.reader.read(buffer);
        }
        if self.bytes.is_empty() {
            self.check()?;
        }
        let count = buffer.len().min(self.bytes.len());
        self.bytes.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}
