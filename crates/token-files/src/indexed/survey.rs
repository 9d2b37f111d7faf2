//! Full scans of a token file: statistics from its index, and a check of every byte.

use std::collections::BTreeMap;

use serde::Serialize;
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, Progress, Result, Unit};
use trainio_store::Hasher;

use super::layout::check_checksum;
use super::writer::for_each_block;
use super::{Counts, TokenFile, TokenType, Tokens};
use crate::{Histogram, Lengths};

/// Statistics from the index of a token file.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Survey {
    /// How a token is stored.
    pub dtype: TokenType,
    /// How much the file holds.
    #[serde(flatten)]
    pub counts: Counts,
    /// Documents with no token.
    pub num_empty_documents: u64,
    /// Documents of just one sequence, which BERT's sentence pairs cannot use.
    pub num_one_sequence_documents: u64,
    /// Tokens per document, if there is a document.
    pub document_lengths: Option<Lengths>,
    /// Tokens per sequence, if there is a sequence.
    pub sequence_lengths: Option<Lengths>,
    /// The number of sequences of each modality, if the file has any.
    pub modes: BTreeMap<i8, u64>,
    /// How often each length of a document occurs.
    #[serde(skip)]
    pub documents: Histogram,
    /// How often each length of a sequence occurs.
    #[serde(skip)]
    pub sequences: Histogram,
}

/// Walks the whole index, and fails at its first damaged entry.
pub fn survey(file: &TokenFile, progress: &dyn Progress) -> Result<Survey> {
    const STRIDE: u64 = 1 << 14;
    let counts = file.counts();
    progress.begin("reading the index", Some(counts.num_documents), Unit::Items);
    let (mut documents, mut sequences) = (Histogram::default(), Histogram::default());
    let mut num_one_sequence_documents = 0;
    for document in 0..counts.num_documents {
        let range = file.document(document)?;
        num_one_sequence_documents += u64::from(range.end - range.start == 1);
        let mut num_tokens = 0;
        for sequence in range {
            let length = file.sequence_length(sequence)?.into();
            sequences.add(length);
            num_tokens += length;
        }
        documents.add(num_tokens);
        if document % STRIDE == STRIDE - 1 {
            progress.advance(STRIDE)?;
        }
    }
    let mut modes = BTreeMap::new();
    for &mode in file.index_arrays().modes {
        *modes.entry(mode as i8).or_default() += 1;
    }
    Ok(Survey {
        dtype: file.token_type(),
        counts,
        num_empty_documents: documents.count_of(0),
        num_one_sequence_documents,
        document_lengths: documents.lengths(),
        sequence_lengths: sequences.lengths(),
        modes,
        documents,
        sequences,
    })
}

/// The result of checking every byte of a token file.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Verdict {
    /// The least and the greatest value, if there is a token.
    pub id_range: Option<[i64; 2]>,
    /// The vocabulary that the ids were checked against, if one was known.
    pub vocab_size: Option<u32>,
    /// Values that are negative, or not below `vocab_size`.
    pub num_ids_outside_vocabulary: u64,
    /// Whether there were checksums to compare.
    pub has_checksums: bool,
    /// The faults that were found.
    pub faults: Vec<Error>,
}

/// Checks every index entry, every id and the checksums.
pub fn verify(
    file: &TokenFile,
    vocab_size: Option<u32>,
    progress: &dyn Progress,
) -> Result<Verdict> {
    let names = file.names();
    let mut faults = Vec::new();
    match survey(file, progress) {
        Err(error) if error.kind() == trainio_core::ErrorKind::BadInput => faults.push(error),
        other => drop(other?),
    }

    let (bin, idx) = (names.bin.open()?, names.idx.open()?);
    progress.begin("reading the tokens", Some(bin.num_bytes() + idx.num_bytes()), Unit::Bytes);
    let mut hasher = Hasher::new();
    let mut ids = IdCheck::new(vocab_size);
    for_each_block(&bin, bin.num_bytes(), |block| {
        hasher.update(block);
        ids.add(Tokens::new(file.token_type(), block));
        progress.advance(block.len() as u64)
    })?;
    faults.extend(ids.fault(file));

    let indexed_bytes = file.num_tokens() * file.token_type().num_bytes() as u64;
    if bin.num_bytes() > indexed_bytes {
        let surplus = counted(bin.num_bytes() - indexed_bytes, "byte");
        let message = format!("`{}` has {surplus} beyond what its index covers", names.bin);
        faults.push(Error::bad_input(message).with_hint("the two may be from different runs"));
    }
    if let Some(record) = file.record() {
        faults.extend(check_checksum(&names.bin, hasher.finish(), record.bin).err());
        faults.extend(check_checksum(&names.idx, idx.fingerprint(progress)?, record.idx).err());
    }
    Ok(Verdict {
        id_range: (ids.num_seen > 0).then_some(ids.range),
        vocab_size,
        num_ids_outside_vocabulary: ids.num_outside,
        has_checksums: file.record().is_some(),
        faults,
    })
}

struct IdCheck {
    vocab_size: Option<u32>,
    num_seen: u64,
    range: [i64; 2],
    num_outside: u64,
    /// The position and value of the first id outside the vocabulary.
    first_outside: Option<(u64, i64)>,
}

impl IdCheck {
    fn new(vocab_size: Option<u32>) -> Self {
        let range = [i64::MAX, i64::MIN];
        Self { vocab_size, num_seen: 0, range, num_outside: 0, first_outside: None }
    }

    fn add(&mut self, tokens: Tokens<'_>) {
        let allowed = 0..self.vocab_size.map_or(i64::MAX, i64::from);
        let [mut least, mut greatest] = [i64::MAX, i64::MIN];
        tokens.for_each(|id| (least, greatest) = (least.min(id), greatest.max(id)));
        if !allowed.contains(&least) || !allowed.contains(&greatest) {
            let mut position = self.num_seen;
            tokens.for_each(|id| {
                if !allowed.contains(&id) {
                    self.num_outside += 1;
                    self.first_outside.get_or_insert((position, id));
                }
                position += 1;
            });
        }
        self.range = [self.range[0].min(least), self.range[1].max(greatest)];
        self.num_seen += tokens.len() as u64;
    }

    fn fault(&self, file: &TokenFile) -> Option<Error> {
        let (position, id) = self.first_outside?;
        let byte = position * file.token_type().num_bytes() as u64;
        let offsets = file.index_arrays().offsets;
        let after = offsets.partition_point(|offset| u64::from_le_bytes(*offset) <= byte) as u64;
        let place = match after.checked_sub(1).map(|sequence| file.document_of(sequence)) {
            Some(Ok(document)) => format!("in document {document}"),
            _ => format!("at byte {byte}"),
        };
        let vocabulary = match self.vocab_size {
            Some(size) => format!("the vocabulary of {}", grouped(size.into())),
            None => "any vocabulary".to_owned(),
        };
        let (bin, count) = (&file.names().bin, counted(self.num_outside, "id"));
        let message =
            format!("`{bin}` has {count} outside {vocabulary}; the first is {id}, {place}");
        Some(
            Error::bad_input(message)
                .with_hint("it was made with another tokenizer, or is damaged"),
        )
    }
}
