//! Limits on the work of one render. They count steps and bytes, never time, so a chat is refused
//! on every machine or on none.

use std::cell::Cell;

use trainio_core::display::grouped;

use crate::{Fault, Outcome};

const BASE_STEPS: usize = 1_000_000;
const STEPS_PER_INPUT_BYTE: usize = 16;
/// Many templates loop over the whole chat again for each message. So each message, up to this
/// many, allows one more step for each byte of input.
const MAX_COUNTED_MESSAGES: usize = 256;
const MAX_STEPS: usize = 200_000_000;
const BYTES_PER_STEP: usize = 16;
const BASE_BYTES: usize = 8 << 20;
const BYTES_PER_INPUT_BYTE: usize = 16;
/// Keeps offsets within 32 bits, even just after two such texts are joined or one is escaped.
const MAX_BYTES: usize = 512 << 20;

/// The limits of one render: how many steps it may still take, and how large a value may grow.
pub struct Budget {
    steps_left: Cell<usize>,
    max_steps: usize,
    max_bytes: usize,
}

impl Budget {
    /// The limits for a chat with this many bytes and messages. A larger chat gets higher limits.
    pub fn for_input(num_bytes: usize, num_messages: usize) -> Self {
        let per_byte = STEPS_PER_INPUT_BYTE + num_messages.min(MAX_COUNTED_MESSAGES);
        let max_steps =
            BASE_STEPS.saturating_add(num_bytes.saturating_mul(per_byte)).min(MAX_STEPS);
        let max_bytes = BASE_BYTES.saturating_add(num_bytes.saturating_mul(BYTES_PER_INPUT_BYTE));
        Self { steps_left: Cell::new(max_steps), max_steps, max_bytes: max_bytes.min(MAX_BYTES) }
    }

    #[inline]
    pub(crate) fn steps(&self, count: usize) -> Outcome<()> {
        let left = self.steps_left.get().checked_sub(count).ok_or_else(|| self.out_of_steps())?;
        self.steps_left.set(left);
        Ok(())
    }

    pub(crate) fn steps_left(&self) -> usize {
        self.steps_left.get()
    }

    #[cold]
    fn out_of_steps(&self) -> Fault {
        Fault::limit(format_args!("{} steps", grouped(self.max_steps as u64)))
    }

    /// Charges for reading this many bytes.
    #[inline]
    pub(crate) fn read(&self, num_bytes: usize) -> Outcome<()> {
        self.steps(num_bytes / BYTES_PER_STEP)
    }

    /// Checks the size of one value, or of the output.
    #[inline]
    pub(crate) fn fits(&self, num_bytes: usize) -> Outcome<()> {
        if num_bytes > self.max_bytes {
            let limit = grouped(self.max_bytes as u64);
            return Err(Fault::limit(format_args!("{limit} bytes in one value")));
        }
        Ok(())
    }

    /// Charges for a new value of this size, before it is built.
    #[inline]
    pub(crate) fn build(&self, num_bytes: usize) -> Outcome<()> {
        self.fits(num_bytes)?;
        self.read(num_bytes)
    }

    /// Charges for a new list of this length, before it is built.
    pub(crate) fn build_list(&self, len: usize) -> Outcome<()> {
        self.build(len.saturating_mul(size_of::<super::Value>()))
    }
}
