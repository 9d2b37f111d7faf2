//! Instructions read from a stream, through a buffer that holds little more than one of them.

use std::io::Read;

use trainio_core::{Error, Result};

use crate::op::{DecodeError, decode, span_of_scalars};
use crate::{MAX_STREAMED_BYTES, Op, damaged};

const BLOCK_BYTES: u64 = 256 << 10;

/// Streams the instructions of a pickle.
pub struct OpReader<R> {
    input: R,
    num_bytes: u64,
    buffer: Vec<u8>,
    /// The offset of the buffer's first byte.
    buffer_offset: u64,
    position: usize,
}

impl<R: Read> OpReader<R> {
    /// Reads from `input`, which holds `num_bytes` more.
    pub fn new(input: R, num_bytes: u64) -> Self {
        Self { input, num_bytes, buffer: Vec::new(), buffer_offset: 0, position: 0 }
    }

    /// Where the next instruction starts.
    pub fn offset(&self) -> u64 {
        self.buffer_offset + self.position as u64
    }

    /// The next instruction. The end of the input is an error, since [`Op::Stop`] comes first.
    pub fn next_op(&mut self) -> Result<Op<'_>> {
        while let Err(DecodeError::Needs(length)) = decode(&self.buffer[self.position..]) {
            self.refill(length)?;
        }
        match decode(&self.buffer[self.position..]) {
            Ok((op, length)) => {
                self.position += length;
                Ok(op)
            }
            Err(DecodeError::Failed(error)) => Err(error),
            Err(DecodeError::Needs(_)) => unreachable!("the buffer was just filled"),
        }
    }

    /// Gives `visit` each instruction before [`Op::Stop`]. It is faster than [`Self::next_op`].
    pub(crate) fn for_each(mut self, mut visit: impl FnMut(Op<'_>) -> Result<()>) -> Result<()> {
        loop {
            match decode(&self.buffer[self.position..]) {
                Ok((Op::Stop, _)) => return Ok(()),
                Ok((op, length)) => {
                    self.position += length;
                    visit(op)?;
                }
                Err(DecodeError::Needs(length)) => self.refill(length)?,
                Err(DecodeError::Failed(error)) => return Err(error),
            }
        }
    }

    /// Passes over some or all of the numbers and booleans that come next, much faster than
    /// reading them.
    pub fn skip_scalars(&mut self) {
        self.position += span_of_scalars(&self.buffer[self.position..]);
    }

    fn refill(&mut self, length: u64) -> Result<()> {
        let offset = self.offset();
        let num_left = self.num_bytes - offset;
        if length > num_left {
            return Err(damaged("it ends in the middle"));
        }
        if length > MAX_STREAMED_BYTES {
            return Err(Error::unsupported(format!(
                "the pickle has a value of {length} bytes, and the limit is {MAX_STREAMED_BYTES}"
            )));
        }
        self.buffer.drain(..self.position);
        (self.buffer_offset, self.position) = (offset, 0);
        // Doubling keeps the search for the end of a long line linear.
        let num_held = self.buffer.len();
        let wanted = length.max(BLOCK_BYTES).max(2 * num_held as u64).min(num_left);
        self.buffer.resize(wanted as usize, 0);
        let read = self.input.read_exact(&mut self.buffer[num_held..]);
        read.map_err(|cause| Error::io("read", "the pickle", cause))
    }
}
