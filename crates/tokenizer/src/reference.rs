//! The `tokenizers` crate as an engine, for pipelines that ours does not cover.

use std::cell::Cell;
use std::ops::Range;

use tokenizers::models::{bpe, unigram, wordlevel, wordpiece};
use tokenizers::normalizer::Range::Normalized;
use tokenizers::{
    Model as _, ModelWrapper, NormalizedString, Normalizer, OffsetReferential, OffsetType,
    PreTokenizedString, PreTokenizer, Split, Token,
};
use trainio_core::{Error, Result};

use crate::Losses;
use crate::definition::{Definition, Model, cannot_encode};
use crate::fast::{AddedTokens, Part};
use crate::plain::overlaps;

pub(crate) struct Reference {
    tokenizer: tokenizers::Tokenizer,
    unknown_id: Option<u32>,
    /// The added tokens that are found before and after normalizing, for texts with plain ranges.
    added: Option<(AddedTokens, AddedTokens)>,
}

impl Reference {
    pub(crate) fn new(definition: &Definition) -> Result<Self> {
        let build = || -> tokenizers::Result<_> {
            let mut tokenizer = tokenizers::Tokenizer::new(model(definition, |_| true)?);
            tokenizer.with_normalizer(definition.normalizer.clone())?;
            tokenizer.with_pre_tokenizer(definition.pre_tokenizer.clone());
            tokenizer.add_tokens(definition.added.values().map(|added| added.token.clone()))?;
            tokenizer.set_encode_special_tokens(definition.splits_special_tokens);
            Ok(tokenizer)
        };
        let tokenizer = build().map_err(|cause| Error::bad_input(cause.to_string()))?;
        let added = AddedTokens::new(definition, false).zip(AddedTokens::new(definition, true));
        Ok(Self { tokenizer, unknown_id: definition.unknown_id(), added })
    }

    /// Runs the stages one by one, because a finished encoding does not show what was lost.
    pub(crate) fn encode(
        &self,
        text: &str,
        plain: &[Range<usize>],
        ids: &mut Vec<u32>,
        ends: Option<&mut Vec<u32>>,
        on_added: impl FnMut(u32),
    ) -> Result<Losses> {
        let tokenizer = &self.tokenizer;
        let added = tokenizer.get_added_vocabulary();
        let mut words = match plain {
            [] => added.extract_and_normalize(tokenizer.get_normalizer(), text),
            _ => self.extract_outside(text, plain).map_err(cannot_encode)?,
        };
        let parts = words.get_splits(OffsetReferential::Normalized, OffsetType::Byte);
        parts.iter().flat_map(|part| part.2.iter().flatten()).map(|it| it.id).for_each(on_added);
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words).map_err(cannot_encode)?;
        }
        let losses = Cell::default();
        words.tokenize(|word| self.encode_word(word, &losses)).map_err(cannot_encode)?;
        let Some(ends) = ends else {
            let words = words.get_splits(OffsetReferential::Normalized, OffsetType::Byte);
            ids.extend(words.iter().flat_map(|word| word.2.iter().flatten()).map(|token| token.id));
            return Ok(losses.get());
        };
        let encoding = words.into_encoding(None, 0, OffsetType::Byte).map_err(cannot_encode)?;
        ids.extend(encoding.get_ids());
        let first = ends.len();
        ends.extend(encoding.get_offsets().iter().map(|&(_, end)| end as u32));
        // The reference gives a whole character to each token that holds a part of it.
        let mut limit = u32::MAX;
        for (end, &(start, _)) in ends[first..].iter_mut().zip(encoding.get_offsets()).rev() {
            *end = limit.min(*end);
            limit = end.saturating_sub(1).max(start as u32).min(*end);
        }
        Ok(losses.get())
    }

    /// The reference's `extract_and_normalize`, except that it finds no token in `plain`.
    fn extract_outside(
        &self,
        text: &str,
        plain: &[Range<usize>],
    ) -> tokenizers::Result<PreTokenizedString> {
        let (raw, normalized) = self.added.as_ref().ok_or("two added tokens have the same text")?;
        let mut words = PreTokenizedString::from(text);
        words.split(|_, part| split_at_tokens(raw, &part, plain))?;
        words.split(|_, mut part| {
            self.tokenizer.get_normalizer().iter().try_for_each(|it| it.normalize(&mut part))?;
            split_at_tokens(normalized, &part, plain)
        })?;
        Ok(words)
    }

    fn encode_word(
        &self,
        word: &NormalizedString,
        total: &Cell<Losses>,
    ) -> tokenizers::Result<Vec<Token>> {
        let (word, model) = (word.get(), self.tokenizer.get_model());
        let tokens = model.tokenize(word)?;
        let mut losses = total.get();
        let unknown = tokens.iter().filter(|token| Some(token.id) == self.unknown_id);
        losses.num_unknown_tokens += unknown.count() as u64;
        let num_missing_bytes = word.len().saturating_sub(tokens.last().map_or(0, |t| t.offsets.1));
        if num_missing_bytes > 0 {
            let is_missing = |c: &char| model.token_to_id(c.encode_utf8(&mut [0; 4])).is_none();
            let num_chars = word.chars().filter(is_missing).count();
            losses.num_dropped_chars += num_chars.clamp(1, num_missing_bytes) as u64;
        }
        total.set(losses);
        Ok(tokens)
    }
}

fn split_at_tokens(
    tokens: &AddedTokens,
    text: &NormalizedString,
    plain: &[Range<usize>],
) -> tokenizers::Result<Vec<Split>> {
    let offset = text.offsets_original().0;
    let is_plain = |found| {
        let original = text.convert_offsets(Normalized(found));
        original.is_some_and(|it| overlaps(plain, offset + it.start..offset + it.end))
    };
    let (mut parts, mut done) = (Vec::new(), 0);
    tokens.split(text.get(), is_plain, |part| {
        let (range, id) = match part {
            Part::Text(range) => (range, None),
            Part::Token { id, end } => (done.min(end)..end, Some(id)),
        };
        done = range.end;
        let token = id.map(|id| vec![Token::new(id, String::new(), (0, range.len()))]);
        parts.push(text.slice(Normalized(range)).map(|slice| Split::from((slice, token))));
    });
    Ok(parts.into_iter().collect::<Option<_>>().ok_or("an added token splits a character")?)
}

/// The reference's model, with only the tokens that are wanted.
pub(crate) fn model(
    definition: &Definition,
    is_wanted: impl Fn(u32) -> bool,
) -> tokenizers::Result<ModelWrapper> {
    let vocabulary = &definition.vocabulary;
    let entries = || vocabulary.entries().filter(|&(_, id)| is_wanted(id));
    let ids = || -> bpe::Vocab { entries().map(|(token, id)| (token.to_owned(), id)).collect() };
    let token = |id| vocabulary.token(id).unwrap_or_default().to_owned();
    Ok(match &definition.model {
        Model::Bpe(model) => {
            let merges = model
                .merges
                .iter()
                .filter(|m| [m.merged, m.left, m.right].into_iter().all(&is_wanted));
            let merges = merges.map(|m| (token(m.left), token(m.right))).collect();
            let mut builder = bpe::BPE::builder()
                .vocab_and_merges(ids(), merges)
                .continuing_subword_prefix(model.prefix.clone())
                .end_of_word_suffix(model.suffix.clone())
                .fuse_unk(model.fuse_unknown)
                .byte_fallback(model.byte_fallback)
                .ignore_merges(model.ignore_merges);
            if let Some(unknown) = &model.unknown {
                builder = builder.unk_token(unknown.clone());
            }
            builder.build()?.into()
        }
        Model::Unigram(model) => {
            let pieces =
                entries().map(|(token, id)| (token.into(), model.scores[id as usize])).collect();
            let unknown = entries().position(|(_, id)| Some(id) == model.unknown);
            unigram::Unigram::from(pieces, unknown, model.byte_fallback)?.into()
        }
        Model::WordPiece { unknown, prefix, max_chars } => wordpiece::WordPiece::builder()
            .vocab(ids())
            .unk_token(unknown.clone())
            .continuing_subword_prefix(prefix.clone())
            .max_input_chars_per_word(*max_chars)
            .build()?
            .into(),
        Model::WordLevel { unknown } => {
            wordlevel::WordLevel::builder().vocab(ids()).unk_token(unknown.clone()).build()?.into()
        }
    })
}
