//! Documents in memory, already in the form in which they are stored.

use trainio_core::{Error, Result};

use super::{Counts, TokenType, Tokens};

/// A batch for a [`TokenWriter`](super::TokenWriter). Ids are checked and converted to the stored
/// type as they are added, so many threads can do that while the writer only copies.
#[derive(Clone, Debug)]
pub struct Documents {
    pub(super) token_type: TokenType,
    pub(super) bytes: Vec<u8>,
    pub(super) lengths: Vec<[u8; 4]>,
    pub(super) modes: Vec<u8>,
    /// The number of sequences in this batch up to the end of each document.
    pub(super) document_ends: Vec<u64>,
}

/// The size of a [`Documents`] at one point, to which it can be truncated.
#[derive(Clone, Copy, Debug)]
pub struct Extent([usize; 4]);

impl Documents {
    /// An empty batch.
    pub fn new(token_type: TokenType) -> Self {
        Self::with_capacity(token_type, 0)
    }

    /// An empty batch with room for `num_tokens`.
    pub fn with_capacity(token_type: TokenType, num_tokens: usize) -> Self {
        let bytes = Vec::with_capacity(num_tokens * token_type.num_bytes());
        Self { token_type, bytes, lengths: vec![], modes: vec![], document_ends: vec![] }
    }

    /// Adds a sequence to the open document. An id that the type cannot hold is an error.
    pub fn push_ids(&mut self, ids: &[u32]) -> Result<()> {
        let length = stored_length(ids.len())?;
        self.token_type.encode(ids, &mut self.bytes)?;
        self.lengths.push(length);
        Ok(())
    }

    /// Adds a sequence of values of this batch's type, which need not be ids.
    pub fn push_tokens(&mut self, tokens: Tokens<'_>) -> Result<()> {
        check_same_type(tokens.token_type(), self.token_type)?;
        self.lengths.push(stored_length(tokens.len())?);
        self.bytes.extend_from_slice(tokens.as_bytes());
        Ok(())
    }

    /// Sets the modality of the next sequence that lacks one. A file needs one for all or for none.
    pub fn push_mode(&mut self, mode: i8) {
        self.modes.push(mode as u8);
    }

    /// Closes the open document, which may be empty.
    pub fn end_document(&mut self) {
        self.document_ends.push(self.lengths.len() as u64);
    }

    /// How much the batch holds.
    pub fn counts(&self) -> Counts {
        Counts {
            num_documents: self.document_ends.len() as u64,
            num_sequences: self.lengths.len() as u64,
            num_tokens: Tokens::new(self.token_type, &self.bytes).len() as u64,
        }
    }

    /// The number of closed documents that have no sequence.
    pub fn num_empty_documents(&self) -> u64 {
        let starts = std::iter::once(&0).chain(&self.document_ends);
        starts.zip(&self.document_ends).filter(|(start, end)| start == end).count() as u64
    }

    /// The present state, for [`Documents::truncate`].
    pub fn extent(&self) -> Extent {
        Extent([self.bytes.len(), self.lengths.len(), self.modes.len(), self.document_ends.len()])
    }

    /// Whether a token was added since `extent` was taken.
    pub fn has_tokens_after(&self, Extent([bytes, ..]): Extent) -> bool {
        self.bytes.len() > bytes
    }

    /// The documents for which `keep` has true. They must have no modalities.
    pub fn selected(&self, keep: &[bool]) -> Self {
        let (mut kept, mut first, mut start) = (Self::new(self.token_type), 0, 0);
        for (&end, &is_kept) in self.document_ends.iter().zip(keep) {
            let lengths = &self.lengths[first..end as usize];
            let num_tokens: usize = lengths.iter().map(|&it| u32::from_le_bytes(it) as usize).sum();
            let bytes = &self.bytes[start..][..num_tokens * self.token_type.num_bytes()];
            if is_kept {
                kept.lengths.extend(lengths);
                kept.bytes.extend(bytes);
                kept.end_document();
            }
            (first, start) = (end as usize, start + bytes.len());
        }
        kept
    }

    /// Removes everything that was added since `extent` was taken.
    pub fn truncate(&mut self, Extent([bytes, lengths, modes, documents]): Extent) {
        self.bytes.truncate(bytes);
        self.lengths.truncate(lengths);
        self.modes.truncate(modes);
        self.document_ends.truncate(documents);
    }
}

fn stored_length(num_tokens: usize) -> Result<[u8; 4]> {
    i32::try_from(num_tokens).map(i32::to_le_bytes).map_err(|_| {
        let message = format!("a sequence has {num_tokens} tokens, and at most {} fit", i32::MAX);
        Error::bad_row(message).with_hint("cut the text into several")
    })
}

pub(super) fn check_same_type(found: TokenType, expected: TokenType) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::bad_input(format!("cannot put `{found}` tokens among `{expected}` ones")))
}
