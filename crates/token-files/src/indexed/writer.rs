//! Writing a token file in one pass and in constant memory.
//!
//! Tokens go straight into the staged `.bin`. The `.idx` starts with counts and holds its arrays
//! one after another, so each array is spilled to its own file and they are joined at the end. All
//! these files can be saved, so that another process can resume the write.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result, Silent, Unit, VERSION};
use trainio_store::{
    FileClaim, Hasher, Location, Mark, OpenFile, Staged, Versioned, publish_together,
};

use super::documents::check_same_type;
use super::layout::{Header, check_checksum};
use super::record::sample_hash;
use super::{Counts, Documents, FileNames, TokenFile, TokenRecord, TokenType, TokenizerRecord};

/// A multiple of every entry's size.
const BLOCK_BYTES: u64 = 256 << 10;

/// An exclusive lock on a prefix. The files under it cannot change while this is held.
pub struct WriterClaim {
    /// The tokens, lengths, document ends and modes.
    growing: [FileClaim; 4],
    /// The sidecar, and the sidecars of any files that the names are symlinks to.
    records: Vec<Staged>,
    idx: Staged,
}

/// A position of a [`TokenWriter`], from which it can be resumed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedWriter([Mark; 4]);

impl SavedWriter {
    /// The size of all that was saved.
    pub fn num_bytes(&self) -> u64 {
        self.0.iter().fold(0, |sum, mark| sum.saturating_add(mark.num_bytes))
    }
}

impl WriterClaim {
    /// Waits until no other job writes under `prefix`.
    pub fn new(prefix: &Location, progress: &dyn Progress) -> Result<Self> {
        let names = FileNames::new(prefix);
        let records = [names.record.clone()].into_iter().chain(names.linked_records()?);
        let claim = |suffix| Staged::claim(&prefix.with_suffix(suffix), progress);
        let bin = Staged::claim(&names.bin, progress)?;
        Ok(Self {
            growing: [bin, claim(".idx.lengths")?, claim(".idx.documents")?, claim(".idx.modes")?],
            records: records
                .map(|it| Staged::create_with_progress(&it, progress))
                .collect::<Result<_>>()?,
            // The index needs a claim too, because `finish` reads it back.
            idx: Staged::claim(&names.idx, progress)?.restart()?,
        })
    }

    /// Whether an earlier writer to this prefix was stopped before it cleaned up.
    pub fn has_leftovers(&self) -> bool {
        self.growing.iter().any(FileClaim::has_leftovers)
    }

    /// Whether all of `saved` is still there. If so, [`WriterClaim::resume`] goes on from it.
    pub fn check(&mut self, saved: &SavedWriter, progress: &dyn Progress) -> Result<bool> {
        for (claim, mark) in self.growing.iter_mut().zip(saved.0) {
            if !claim.check(mark, progress)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Resumes from the position that [`WriterClaim::check`] accepted.
    pub fn resume(self, token_type: TokenType) -> Result<TokenWriter> {
        self.into_writer(token_type, FileClaim::resume)
    }

    /// Starts an empty file, dropping whatever an earlier writer had saved.
    pub fn restart(self, token_type: TokenType) -> Result<TokenWriter> {
        self.into_writer(token_type, FileClaim::restart)
    }

    fn into_writer(
        self,
        token_type: TokenType,
        start: fn(FileClaim) -> Result<Staged>,
    ) -> Result<TokenWriter> {
        let Self { growing, mut records, mut idx } = self;
        let [bin, lengths, ends, modes] = growing.map(start);
        let (mut bin, mut lengths, mut document_ends, mut modes) = (bin?, lengths?, ends?, modes?);
        bin.sync_early();
        let others = [&mut lengths, &mut document_ends, &mut modes, &mut idx];
        others.into_iter().chain(&mut records).try_for_each(|it| it.take_mode_of(bin.target()))?;
        Ok(TokenWriter { token_type, bin, lengths, document_ends, modes, records, idx })
    }
}

/// A token file being written. Nothing is visible until it is finished and published.
pub struct TokenWriter {
    token_type: TokenType,
    bin: Staged,
    lengths: Staged,
    document_ends: Staged,
    modes: Staged,
    records: Vec<Staged>,
    idx: Staged,
}

impl TokenWriter {
    /// Starts an empty file under `prefix`, once no other job writes there.
    pub fn create(
        prefix: &Location,
        token_type: TokenType,
        progress: &dyn Progress,
    ) -> Result<Self> {
        WriterClaim::new(prefix, progress)?.restart(token_type)
    }

    /// Lets the result replace even files that appear while it is being written.
    pub fn overwrite(&mut self) {
        self.records.iter_mut().chain([&mut self.bin, &mut self.idx]).for_each(Staged::overwrite);
    }

    /// How much has been appended.
    pub fn counts(&self) -> Counts {
        Counts {
            num_documents: self.document_ends.num_bytes() / 8,
            num_sequences: self.lengths.num_bytes() / 4,
            num_tokens: self.bin.num_bytes() / self.token_type.num_bytes() as u64,
        }
    }

    /// Appends a batch, all of whose documents are closed.
    pub fn append(&mut self, batch: &Documents) -> Result<()> {
        check_same_type(batch.token_type, self.token_type)?;
        if batch.document_ends.last().copied().unwrap_or(0) != batch.lengths.len() as u64 {
            return Err(Error::usage("the last document of a batch is not closed"));
        }
        let first = self.counts().num_sequences;
        let ends = batch.document_ends.iter().flat_map(|end| (first + end).to_le_bytes());
        self.document_ends.append(&ends.collect::<Vec<_>>())?;
        self.lengths.append(batch.lengths.as_flattened())?;
        self.modes.append(&batch.modes)?;
        self.bin.append(&batch.bytes)
    }

    /// Appends all of `file`, checking its index and its checksums on the way. It advances
    /// `progress` by the bytes of the tokens.
    pub fn append_file(&mut self, file: &TokenFile, progress: &dyn Progress) -> Result<()> {
        let names = file.names();
        check_same_type(file.token_type(), self.token_type).map_err(|e| e.at(&names.prefix))?;
        let first = self.counts().num_sequences;
        for document in 0..file.num_documents() {
            let sequences = file.document(document)?;
            self.document_ends.append(&(first + sequences.end).to_le_bytes())?;
            sequences.into_iter().try_for_each(|sequence| file.token_range(sequence).map(drop))?;
            progress.advance(0)?;
        }
        self.lengths.append(file.index_arrays().lengths.as_flattened())?;
        self.modes.append(file.index_arrays().modes)?;

        let mut hasher = Hasher::new();
        let num_bytes = file.num_tokens() * self.token_type.num_bytes() as u64;
        // The file is read, not mapped, so that a terabyte of tokens does not become resident.
        for_each_block(&names.bin.open()?, num_bytes, |block| {
            hasher.update(block);
            self.bin.append(block)?;
            progress.advance(block.len() as u64)
        })?;
        let Some(record) = file.record() else { return Ok(()) };
        check_checksum(&names.bin, hasher.finish(), record.bin)?;
        check_checksum(&names.idx, names.idx.open()?.fingerprint(&Silent)?, record.idx)
    }

    /// Like [`TokenWriter::append_file`], for the documents for which `keep` has true. `file` must
    /// have no modalities.
    pub fn append_selected(
        &mut self,
        file: &TokenFile,
        keep: &[bool],
        progress: &dyn Progress,
    ) -> Result<()> {
        if keep.len() as u64 != file.num_documents() {
            return Err(
                Error::bad_input("its list of rows does not fit it").at(&file.names().prefix)
            );
        } else if !keep.contains(&false) {
            return self.append_file(file, progress);
        }
        file.check_checksums(progress)?;
        check_same_type(file.token_type(), self.token_type)?;
        let (bin, token_bytes) = (file.names().bin.open()?, self.token_type.num_bytes() as u64);
        let mut first = 0;
        for run in keep.chunk_by(PartialEq::eq) {
            let documents = first..first + run.len() as u64;
            first = documents.end;
            if !run[0] {
                continue;
            }
            let sequences = file.document(documents.start)?.start..file.document(first - 1)?.end;
            let num_before = self.counts().num_sequences;
            for document in documents {
                let end = num_before + file.document(document)?.end - sequences.start;
                self.document_ends.append(&end.to_le_bytes())?;
            }
            let lengths =
                &file.index_arrays().lengths[sequences.start as usize..sequences.end as usize];
            self.lengths.append(lengths.as_flattened())?;
            let tokens = file.token_range_of(sequences)?;
            let (start, end) = (tokens.start * token_bytes, tokens.end * token_bytes);
            for at in (start..end).step_by(BLOCK_BYTES as usize) {
                self.bin.append(&bin.read_range(at..end.min(at + BLOCK_BYTES))?)?;
                progress.advance(0)?;
            }
        }
        Ok(())
    }

    /// The current position. Another process can resume from it once a later save has finished.
    pub fn mark(&self) -> SavedWriter {
        SavedWriter([&self.bin, &self.lengths, &self.document_ends, &self.modes].map(Staged::mark))
    }

    /// Persists everything appended so far, so that it survives a failure or a kill.
    pub fn save(&mut self) -> Result<()> {
        let Self { bin, lengths, document_ends, modes, .. } = self;
        [bin, lengths, document_ends, modes].into_iter().try_for_each(|file| file.save().map(drop))
    }

    /// Deletes all that has been appended, even if it was saved.
    pub fn discard(self) {
        [self.bin, self.lengths, self.document_ends, self.modes]
            .into_iter()
            .for_each(Staged::discard);
    }

    /// Writes the index, and a sidecar with `tokenizer` and `job` in it.
    pub fn finish(
        mut self,
        tokenizer: Option<TokenizerRecord>,
        job: serde_json::Value,
        progress: &dyn Progress,
    ) -> Result<StagedTokenFile> {
        self.write_index(progress)?;
        let counts = self.counts();
        let Self { token_type, mut bin, lengths, document_ends, modes, mut records, mut idx } =
            self;
        let content = TokenRecord {
            trainio: VERSION.to_owned(),
            dtype: token_type,
            counts,
            bin: bin.mark(),
            idx: idx.mark(),
            sample: sample_hash(&bin.read_back()?, &idx.read_back()?)?,
            tokenizer,
            job,
        };
        let text = content.to_json()?;
        records.iter_mut().try_for_each(|record| record.append(text.as_bytes()))?;
        let files = [bin].into_iter().chain(records).chain([idx]).collect();
        let spills = [lengths, document_ends, modes];
        Ok(StagedTokenFile { record: content, files, spills })
    }

    fn write_index(&mut self, progress: &dyn Progress) -> Result<()> {
        let Counts { num_documents, num_sequences, .. } = self.counts();
        let Self { token_type, idx, lengths, document_ends, modes, .. } = self;
        let has_modes = modes.num_bytes() > 0;
        if has_modes && modes.num_bytes() != num_sequences {
            let message =
                format!("only {} of {num_sequences} sequences have a modality", modes.num_bytes());
            return Err(Error::bad_input(message).at(idx.target()));
        }
        let total = 3 * lengths.num_bytes() + document_ends.num_bytes() + modes.num_bytes();
        progress.begin("writing the index", Some(total + 8), Unit::Bytes);
        idx.append(
            &Header { token_type: *token_type, num_sequences, num_documents, has_modes }.to_bytes(),
        )?;

        let mut append = |bytes: &[u8]| idx.append(bytes).and(progress.advance(bytes.len() as u64));
        let (lengths, ends, modes) =
            (lengths.read_back()?, document_ends.read_back()?, modes.read_back()?);
        for_each_block(&lengths, lengths.num_bytes(), &mut append)?;
        let mut offsets = Offsets { next: 0, token_bytes: token_type.num_bytes() as i64 };
        for_each_block(&lengths, lengths.num_bytes(), |block| append(&offsets.of_lengths(block)?))?;
        append(&0_i64.to_le_bytes())?;
        for_each_block(&ends, ends.num_bytes(), &mut append)?;
        for_each_block(&modes, modes.num_bytes(), &mut append)
    }
}

/// A token file that is complete, but not yet visible.
pub struct StagedTokenFile {
    record: TokenRecord,
    files: Vec<Staged>,
    spills: [Staged; 3],
}

impl StagedTokenFile {
    /// Publishes the files, the `.idx` last, and returns their metadata.
    pub fn publish(self) -> Result<TokenRecord> {
        Ok(Self::publish_together(vec![self], None)?.remove(0))
    }

    /// Publishes several token files, so that a reader never finds a mix of old and new ones.
    /// `other` is a file that belongs with them.
    pub fn publish_together(all: Vec<Self>, other: Option<Staged>) -> Result<Vec<TokenRecord>> {
        let (sets, (records, spills)): (Vec<_>, (Vec<_>, Vec<_>)) =
            all.into_iter().map(|it| (it.files, (it.record, it.spills))).unzip();
        publish_together(other.map(|file| vec![file]).into_iter().chain(sets), None)?;
        spills.into_iter().flatten().for_each(Staged::discard);
        Ok(records)
    }
}

/// The running sum that turns lengths into byte offsets.
pub(super) struct Offsets {
    pub next: i64,
    pub token_bytes: i64,
}

impl Offsets {
    pub(super) fn of_lengths(&mut self, lengths: &[u8]) -> Result<Vec<u8>> {
        let mut offsets = Vec::with_capacity(2 * lengths.len());
        for length in lengths.as_chunks().0 {
            offsets.extend(self.next.to_le_bytes());
            let next =
                self.next.checked_add(i64::from(i32::from_le_bytes(*length)) * self.token_bytes);
            self.next = next.ok_or_else(|| Error::bad_input("the tokens take over 2^63 bytes"))?;
        }
        Ok(offsets)
    }
}

/// Calls `each` with the first `num_bytes` of `source`, in blocks that never split an entry.
pub(super) fn for_each_block(
    source: &OpenFile,
    num_bytes: u64,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = vec![0; BLOCK_BYTES.min(num_bytes) as usize];
    for start in (0..num_bytes).step_by(BLOCK_BYTES as usize) {
        let block = &mut buffer[..BLOCK_BYTES.min(num_bytes - start) as usize];
        source.read_into(start, block)?;
        each(block)?;
    }
    Ok(())
}
