//! The shards of a source, numbered consecutively as if they had been merged.

use std::ops::Range;

use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Hasher};
use trainio_token_files::indexed::{TokenFile, TokenizerRecord, Tokens};

use crate::{DocumentSpan, LeftOut};

/// How many documents or sequences a long loop handles between checks for cancellation.
pub(crate) const STEPS_PER_CHECK: u64 = 1 << 16;

pub(crate) const EMPTY_DOCUMENTS: &str = "empty documents";

pub(crate) struct Corpus {
    shards: Vec<TokenFile>,
    // Each of these has the start of every shard, then the total.
    first_documents: Vec<u64>,
    first_sequences: Vec<u64>,
    first_tokens: Vec<u64>,
    fingerprint: Fingerprint,
}

/// One document, as the `.idx` file describes it.
pub(crate) struct Document<'a> {
    pub first_sequence: u64,
    lengths: &'a [[u8; 4]],
}

impl Document<'_> {
    /// The lengths of its sequences, which [`Corpus::check`] has validated.
    #[inline]
    pub(crate) fn lengths(&self) -> impl ExactSizeIterator<Item = u32> + Clone {
        self.lengths.iter().map(|length| u32::from_le_bytes(*length))
    }

    pub(crate) fn num_tokens(&self) -> u64 {
        self.lengths().map(u64::from).sum()
    }
}

impl Corpus {
    pub(crate) fn new(shards: Vec<TokenFile>) -> Self {
        let starts = |count: fn(&TokenFile) -> u64| {
            let mut starts = vec![0];
            shards.iter().for_each(|shard| starts.push(starts[starts.len() - 1] + count(shard)));
            starts
        };
        let mut hasher = Hasher::new();
        shards.iter().for_each(|shard| hasher.update(&shard.fingerprint().0.to_le_bytes()));
        Self {
            first_documents: starts(TokenFile::num_documents),
            first_sequences: starts(TokenFile::num_sequences),
            first_tokens: starts(TokenFile::num_tokens),
            fingerprint: hasher.finish(),
            shards,
        }
    }

    pub(crate) fn shards(&self) -> &[TokenFile] {
        &self.shards
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub(crate) fn num_documents(&self) -> u64 {
        self.first_documents[self.shards.len()]
    }

    pub(crate) fn num_sequences(&self) -> u64 {
        self.first_sequences[self.shards.len()]
    }

    /// Each shard that records its tokenizer, with that metadata.
    pub(crate) fn tokenizer_records(&self) -> impl Iterator<Item = (&TokenFile, &TokenizerRecord)> {
        self.shards.iter().filter_map(|shard| Some((shard, shard.record()?.tokenizer.as_ref()?)))
    }

    /// The shard that holds an item, and its index there. One past the end is in the last shard.
    #[inline]
    fn find(&self, starts: &[u64], item: u64) -> (usize, u64) {
        let shard = starts[1..self.shards.len()].partition_point(|&start| start <= item);
        (shard, item - starts[shard])
    }

    /// The first sequence of a document, or the total for one past the last.
    pub(crate) fn first_sequence(&self, document: u64) -> Result<u64> {
        if document == self.num_documents() {
            return Ok(self.num_sequences());
        }
        let (shard, document) = self.find(&self.first_documents, document);
        Ok(self.first_sequences[shard] + self.shards[shard].document(document)?.start)
    }

    /// The document that holds a sequence, or the total for one past the last.
    pub(crate) fn document_of(&self, sequence: u64) -> Result<u64> {
        if sequence == self.num_sequences() {
            return Ok(self.num_documents());
        }
        let (shard, sequence) = self.find(&self.first_sequences, sequence);
        Ok(self.first_documents[shard] + self.shards[shard].document_of(sequence)?)
    }

    /// The token range of consecutive sequences, which may cross shards.
    pub(crate) fn tokens_of(&self, sequences: &Range<u64>) -> Result<Range<u64>> {
        let start = |sequence| match sequence == self.num_sequences() {
            true => Ok(self.first_tokens[self.shards.len()]),
            false => self.sequence_tokens(sequence).map(|tokens| tokens.start),
        };
        Ok(start(sequences.start)?..start(sequences.end)?)
    }

    #[inline]
    pub(crate) fn sequence_tokens(&self, sequence: u64) -> Result<Range<u64>> {
        let (shard, sequence) = self.find(&self.first_sequences, sequence);
        Ok(shift(self.shards[shard].token_range(sequence)?, self.first_tokens[shard]))
    }

    #[inline]
    pub(crate) fn document_tokens(&self, document: u64) -> Result<Range<u64>> {
        let (shard, document) = self.find(&self.first_documents, document);
        let file = &self.shards[shard];
        Ok(shift(file.token_range_of(file.document(document)?)?, self.first_tokens[shard]))
    }

    /// The length of a sequence that [`Corpus::check`] has validated.
    #[inline]
    pub(crate) fn sequence_length(&self, sequence: u64) -> u32 {
        let (shard, sequence) = self.find(&self.first_sequences, sequence);
        u32::from_le_bytes(self.shards[shard].index_arrays().lengths[sequence as usize])
    }

    /// Consecutive sequences of one document, which [`Corpus::check`] has validated.
    #[inline]
    pub(crate) fn part_of_document(&self, sequences: Range<u64>) -> Document<'_> {
        let (shard, start) = self.find(&self.first_sequences, sequences.start);
        let lengths = &self.shards[shard].index_arrays().lengths[start as usize..];
        let count = (sequences.end - sequences.start) as usize;
        Document { first_sequence: sequences.start, lengths: &lengths[..count] }
    }

    /// Prefetches into the CPU cache the lengths a little ahead of `sequence`.
    #[inline]
    pub(crate) fn warm_lengths_after(&self, sequence: u64) {
        const DISTANCE: usize = 512;
        let (shard, at) = self.find(&self.first_sequences, sequence);
        let lengths = self.shards[shard].index_arrays().lengths;
        trainio_cpu::prefetch(lengths.as_ptr().wrapping_add(at as usize + DISTANCE));
    }

    /// Counts the empty documents among `documents`.
    pub(crate) fn count_empty(
        &self,
        documents: &Range<u64>,
        progress: &dyn Progress,
    ) -> Result<Vec<LeftOut>> {
        let mut empty = LeftOut::new(EMPTY_DOCUMENTS);
        self.for_each_document(documents, progress, |document| {
            empty.num_documents += u64::from(document.lengths().all(|length| length == 0));
            Ok(())
        })?;
        Ok(Vec::from_iter(Some(empty).filter(LeftOut::is_something)))
    }

    /// Checks that the lengths and offsets of `sequences` agree.
    pub(crate) fn check(&self, sequences: &Range<u64>, progress: &dyn Progress) -> Result<()> {
        for (shard, local) in overlaps(&self.first_sequences, sequences) {
            for sequence in local {
                self.shards[shard].token_range(sequence)?;
                if sequence % STEPS_PER_CHECK == 0 {
                    progress.advance(0)?;
                }
            }
        }
        Ok(())
    }

    /// The lengths of scattered documents that [`Corpus::check`] and [`Corpus::count_empty`] have
    /// validated. Each pass is short and reads one array, so that its cache misses overlap.
    pub(crate) fn document_lengths(&self, documents: &[u64]) -> Vec<u64> {
        let sequences = |&document: &u64| {
            let (shard, at) = self.find(&self.first_documents, document);
            let starts = self.shards[shard].index_arrays().document_starts;
            (&self.shards[shard], [at, at + 1].map(|at| u64::from_le_bytes(starts[at as usize])))
        };
        let length = |(file, edges): (&TokenFile, [u64; 2])| {
            let shift = file.token_type().num_bytes().trailing_zeros();
            let [start, end] = edges.map(|at| match file.index_arrays().offsets.get(at as usize) {
                Some(offset) => u64::from_le_bytes(*offset) >> shift,
                None => file.num_tokens(),
            });
            end - start
        };
        let edges: Vec<_> = documents.iter().map(sequences).collect();
        edges.iter().copied().map(length).collect()
    }

    #[cold]
    pub(crate) fn damaged_since_indexing(&self, document: u64) -> Error {
        let (shard, document) = self.find(&self.first_documents, document);
        Error::bad_input(format!(
            "document {document} no longer has the length it was indexed with"
        ))
        .at(&self.shards[shard].names().idx)
        .with_hint("the file is damaged; copy or write it again")
    }

    /// Visits documents in file order.
    #[inline]
    pub(crate) fn for_each_document(
        &self,
        documents: &Range<u64>,
        progress: &dyn Progress,
        mut each: impl FnMut(Document<'_>) -> Result<()>,
    ) -> Result<()> {
        for (shard, local) in overlaps(&self.first_documents, documents) {
            let file = &self.shards[shard];
            let lengths = file.index_arrays().lengths;
            progress.advance(0)?;
            for document in local {
                let Range { start, end } = file.document(document)?;
                each(Document {
                    first_sequence: self.first_sequences[shard] + start,
                    lengths: &lengths[start as usize..end as usize],
                })?;
                if document % STEPS_PER_CHECK == 0 {
                    progress.advance(0)?;
                }
            }
        }
        Ok(())
    }

    /// Calls `visit` with a range of tokens, which must lie in one shard.
    #[inline]
    pub(crate) fn read(&self, tokens: &Range<u64>, visit: impl FnOnce(Tokens<'_>)) -> Result<()> {
        let (shard, start) = self.find(&self.first_tokens, tokens.start);
        self.shards[shard].with_tokens(start..start + (tokens.end - tokens.start), visit)
    }

    /// Prefetches into the CPU cache a range of tokens in one shard, ahead of [`Corpus::read`].
    #[inline]
    pub(crate) fn warm(&self, tokens: &Range<u64>) {
        let (shard, start) = self.find(&self.first_tokens, tokens.start);
        let within = start as usize..(start + (tokens.end - tokens.start)) as usize;
        if let Some(tokens) = self.shards[shard].all_tokens().get(within) {
            tokens.warm();
        }
    }

    /// Whether the tokens are in an object store. A source never mixes local and remote shards.
    pub(crate) fn is_remote(&self) -> bool {
        self.shards.first().is_some_and(|shard| !shard.names().bin.is_local())
    }

    /// The file and byte range that hold a range of tokens in one remote shard.
    pub(crate) fn remote_bytes(
        &self,
        tokens: &Range<u64>,
    ) -> Option<(&trainio_store::OpenFile, Range<u64>)> {
        let (shard, start) = self.find(&self.first_tokens, tokens.start);
        self.shards[shard].remote_bytes(&(start..start + (tokens.end - tokens.start)))
    }

    /// The file, document and ids of a range of tokens in one document.
    pub(crate) fn describe(&self, tokens: &Range<u64>) -> Result<DocumentSpan> {
        let (shard, start) = self.find(&self.first_tokens, tokens.start);
        let (file, end) = (&self.shards[shard], start + (tokens.end - tokens.start));
        let start_bytes = start * file.token_type().num_bytes() as u64;
        let later_offsets = file.index_arrays().offsets.get(1..).unwrap_or_default();
        let sequence = later_offsets.partition_point(|at| u64::from_le_bytes(*at) <= start_bytes);
        let document = file.document_of(sequence as u64)?;
        let first = file.token_range_of(file.document(document)?)?.start;
        Ok(DocumentSpan {
            prefix: file.names().prefix.to_string(),
            document,
            tokens: start.saturating_sub(first)..end.saturating_sub(first),
            ids: file.with_tokens(start..end, |tokens| tokens.to_ids())??,
            row: None,
        })
    }
}

fn shift(range: Range<u64>, by: u64) -> Range<u64> {
    range.start + by..range.end + by
}

/// Each shard that overlaps `items`, with the overlap in that shard's own indices.
fn overlaps(starts: &[u64], items: &Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
    let local = |edges: &[u64]| {
        let clamp = |item: u64| item.clamp(edges[0], edges[1]) - edges[0];
        clamp(items.start)..clamp(items.end)
    };
    starts.windows(2).map(local).enumerate().filter(|(_, local)| !local.is_empty())
}
