//! Decodes stored token ids to text.

use std::ops::Range;

use trainio_core::Result;
use trainio_jobs::tokenize::Vocabulary;
use trainio_token_files::indexed::TokenizerRecord;
use trainio_token_files::packed::PackedRecord;
use trainio_tokenizer::Tokenizer;

/// The tokenizer for decoding some data, if one is available, and a note for the user.
pub struct Decoder {
    tokenizer: Option<Tokenizer>,
    note: Option<String>,
}

impl Decoder {
    /// Loads the `given` tokenizer, or else the recorded one. Only the former must load.
    pub fn for_packs(given: Option<&str>, record: Option<&PackedRecord>) -> Result<Self> {
        let tokenizer = match (given, record) {
            (Some(name), _) => Tokenizer::load(name)?,
            (None, Some(record)) => match Tokenizer::load(&record.tokenizer_name) {
                Ok(tokenizer) => tokenizer,
                Err(error) => return Ok(Self::without(error.message())),
            },
            (None, None) => return Ok(Self::without("no tokenizer is recorded with these packs")),
        };
        let mismatch = tokenizer_mismatch(&tokenizer, record);
        Ok(Self::with(tokenizer, mismatch))
    }

    /// Like [`Decoder::for_packs`], for a token file.
    pub(crate) fn for_tokens(
        given: Option<&str>,
        record: Option<&TokenizerRecord>,
    ) -> Result<Self> {
        Ok(match (given, record) {
            (Some(name), _) => {
                let tokenizer = Tokenizer::load(name)?;
                let other = record.filter(|record| record.fingerprint != tokenizer.fingerprint());
                let mismatch = other.map(|it| format!("the tokens were made with `{}`", it.name));
                Self::with(tokenizer, mismatch)
            }
            (None, Some(record)) => match Vocabulary::from_record(record) {
                Ok(Vocabulary::Tokenizer(tokenizer)) => Self::with(tokenizer, None),
                Ok(Vocabulary::Numbers(_)) => Self { tokenizer: None, note: None },
                Err(error) => Self::without(error.message()),
            },
            (None, None) => Self::without("no tokenizer is recorded with these tokens"),
        })
    }

    pub(crate) fn with(tokenizer: Tokenizer, mismatch: Option<String>) -> Self {
        let note = mismatch.map(|cause| format!("The text may be wrong: {cause}."));
        Self { tokenizer: Some(tokenizer), note }
    }

    fn without(cause: &str) -> Self {
        let note = format!("Ids are shown: {cause}. Pass `--tokenizer` for text.");
        Self { tokenizer: None, note: Some(note) }
    }

    /// Why there is no text, or why it may be wrong.
    pub fn note(&self) -> Option<&str> {
        self.note.as_deref()
    }

    /// The text of `ids[span]`, if there is a tokenizer.
    pub fn decode(&self, ids: &[u32], span: Range<usize>) -> Result<Option<String>> {
        const CONTEXT_TOKENS: usize = 8;
        let Some(tokenizer) = &self.tokenizer else { return Ok(None) };
        // Some decoders drop a space at the start of their input, so a span is decoded in context.
        let from = span.start.saturating_sub(CONTEXT_TOKENS);
        let before = tokenizer.decode(&ids[from..span.start])?;
        match tokenizer.decode(&ids[from..span.end])?.strip_prefix(&before) {
            Some(text) => Ok(Some(text.to_owned())),
            None => tokenizer.decode(&ids[span]).map(Some),
        }
    }

    pub(crate) fn vocab_size(&self) -> Option<u32> {
        self.tokenizer.as_ref().map(Tokenizer::vocab_size)
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.is_special(id))
    }
}

/// How `tokenizer` differs from the one that made some packs, if it does.
pub fn tokenizer_mismatch(tokenizer: &Tokenizer, record: Option<&PackedRecord>) -> Option<String> {
    let record = record.filter(|record| record.tokenizer_fingerprint != tokenizer.fingerprint())?;
    let (name, recorded) = (tokenizer.name(), &record.tokenizer_name);
    Some(format!("`{name}` differs from `{recorded}` as it was when these packs were made"))
}
