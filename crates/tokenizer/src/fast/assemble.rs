//! Recognises the pipelines that our engine covers, and puts their stages together.

use std::sync::Arc;

use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::{Split as Expression, SplitPattern};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};
use trainio_core::{Error, Result};

use super::Engine;
use super::added::AddedTokens;
use super::rewrite::{self, ByCharacter, ByGrapheme, MarkSpaces, MarkWords, Replace, Step, Steps};
use super::spell::{ByteBpe, CharBpe, Spell, Unigram, WordPiece};
use super::split::{Bert, Gpt2, Marks, Modern, Split, Whole};
use crate::definition::{Definition, Model, SPACE_MARK, SentencePiece};
use crate::patterns;

/// All that follows the normalizer.
struct Back {
    name: &'static str,
    preparation: [Steps; 2],
    split: Box<dyn Split>,
    spell: Box<dyn Spell>,
}

impl Engine {
    /// `None` if any stage is one that only the reference has.
    pub fn new(definition: &Arc<Definition>) -> Option<Self> {
        let normalizers: Vec<_> = definition.normalizer.iter().flat_map(normalizers).collect();
        let stages: Vec<_> = definition.pre_tokenizer.iter().flat_map(pre_tokenizers).collect();
        let normalizer = normalizers.iter().map(|it| step(it)).collect::<Option<_>>()?;
        if !definition.vocabulary.has_unique_ids() {
            return None;
        }
        let back = match (&definition.model, stages.as_slice()) {
            (Model::Bpe(model), _) if !model.prefix.is_empty() || !model.suffix.is_empty() => None,
            (Model::Bpe(model), [before @ .., PreTokenizerWrapper::ByteLevel(bytes)]) => {
                let space = || bytes.add_prefix_space.then(|| prefix(" ")).into_iter().collect();
                Some(Back {
                    name: "trainio byte-level BPE",
                    preparation: [space(), space()],
                    split: byte_level(before, bytes.use_regex, bytes.add_prefix_space)?,
                    spell: Box::new(ByteBpe::new(definition, model)?),
                })
            }
            (
                Model::WordPiece { prefix, max_chars, .. },
                [PreTokenizerWrapper::BertPreTokenizer(_)],
            ) => {
                let unknown = definition.unknown_id()?;
                Some(Back {
                    name: "trainio WordPiece",
                    preparation: Default::default(),
                    split: Box::new(Bert::new()),
                    spell: Box::new(WordPiece::new(
                        &definition.vocabulary,
                        unknown,
                        prefix,
                        *max_chars,
                    )),
                })
            }
            _ => {
                let (preparation, cuts) = marking(&stages, &normalizers)?;
                with_marks(definition, preparation, cuts)
            }
        };
        Self::join(definition, normalizer, back?)
    }

    /// The engine for a SentencePiece model, which the reference cannot run.
    pub fn of_sentencepiece(
        definition: &Arc<Definition>,
        settings: &SentencePiece,
    ) -> Result<Self> {
        let normalizer = Box::new(rewrite::SentencePiece::new(definition, settings)?);
        let back = with_marks(definition, Default::default(), false);
        back.and_then(|back| Self::join(definition, vec![normalizer], back))
            .ok_or_else(|| Error::unsupported("this kind of SentencePiece model is not supported"))
    }

    fn join(definition: &Definition, normalizer: Steps, back: Back) -> Option<Self> {
        let Back { name, preparation, split, spell } = back;
        let raw_tokens = AddedTokens::new(definition, false)?;
        let normalized_tokens = AddedTokens::new(definition, true)?;
        Some(Self { name, raw_tokens, normalizer, normalized_tokens, preparation, split, spell })
    }
}

fn normalizers(stage: &NormalizerWrapper) -> Vec<&NormalizerWrapper> {
    match stage {
        NormalizerWrapper::Sequence(all) => all.as_ref().iter().flat_map(normalizers).collect(),
        _ => vec![stage],
    }
}

fn pre_tokenizers(stage: &PreTokenizerWrapper) -> Vec<&PreTokenizerWrapper> {
    match stage {
        PreTokenizerWrapper::Sequence(all) => {
            all.as_ref().iter().flat_map(pre_tokenizers).collect()
        }
        _ => vec![stage],
    }
}

fn step(normalizer: &NormalizerWrapper) -> Option<Box<dyn Step>> {
    use NormalizerWrapper as N;
    Some(match normalizer {
        _ if marks_spaces(normalizer) => Box::new(MarkSpaces),
        N::NFC(_) | N::NFD(_) | N::NFKC(_) | N::NFKD(_) => Box::new(ByCharacter::new(normalizer)),
        N::Lowercase(_) | N::StripAccents(_) | N::Nmt(_) | N::BertNormalizer(_) => {
            Box::new(ByCharacter::new(normalizer))
        }
        N::Precompiled(rules) => Box::new(ByGrapheme::new(rules)),
        N::Prepend(it) => {
            Box::new(rewrite::Prepend { prefix: it.prepend.clone(), even_if_present: true })
        }
        N::StripNormalizer(it) => {
            Box::new(rewrite::Strip { left: it.strip_left, right: it.strip_right })
        }
        N::Replace(it) => match pattern_of(normalizer)? {
            SplitPattern::String(old) if !old.is_empty() => {
                Box::new(Replace::new(&old, &it.content))
            }
            SplitPattern::Regex(old) if old == " {2,}" => {
                Box::new(Replace::runs_of_spaces(&it.content))
            }
            _ => return None,
        },
        _ => return None,
    })
}

/// The reference keeps the pattern of a `Replace` private, but will write it out.
fn pattern_of(replace: &NormalizerWrapper) -> Option<SplitPattern> {
    serde_json::from_value(serde_json::to_value(replace).ok()?["pattern"].take()).ok()
}

fn marks_spaces(normalizer: &NormalizerWrapper) -> bool {
    matches!(normalizer, NormalizerWrapper::Replace(it) if it.content == SPACE_MARK)
        && pattern_of(normalizer) == Some(" ".into())
}

fn prefix(prefix: &str) -> Box<dyn Step> {
    Box::new(rewrite::Prepend { prefix: prefix.to_owned(), even_if_present: false })
}

/// How a pipeline cuts that ends with `ByteLevel`, given the stages before that.
fn byte_level(
    before: &[&PreTokenizerWrapper],
    cuts: bool,
    adds_space: bool,
) -> Option<Box<dyn Split>> {
    use PreTokenizerWrapper as P;
    Some(match (before, cuts, adds_space) {
        ([], true, _) => Box::new(Gpt2::new(false)),
        ([P::Digits(digits)], true, false) if digits.individual_digits => Box::new(Gpt2::new(true)),
        ([P::Split(split)], false, false) => match expression(split)? {
            patterns::GPT2 => Box::new(Gpt2::new(false)),
            other => Box::new(Modern::of(other)?),
        },
        _ => return None,
    })
}

/// The expression of a stage whose words are its matches, if those cover all text, as ours do.
fn expression(split: &Expression) -> Option<&str> {
    use SplitDelimiterBehavior::{Isolated, Removed};
    match (&split.pattern, split.behavior, split.invert) {
        (SplitPattern::Regex(it), Isolated, _) | (SplitPattern::Regex(it), Removed, true) => {
            Some(it)
        }
        _ => None,
    }
}

/// How a pipeline turns spaces into marks, and whether it then cuts before each.
fn marking(
    stages: &[&PreTokenizerWrapper],
    normalizers: &[&NormalizerWrapper],
) -> Option<([Steps; 2], bool)> {
    use PreTokenizerWrapper as P;
    let (before, metaspace) = match stages {
        [] => return Some(Default::default()),
        // Gemma cuts at spaces when none is left.
        [P::Split(split)] if split.pattern == " ".into() && !split.invert => {
            return normalizers.last().is_some_and(|it| marks_spaces(it)).then(Default::default);
        }
        [before @ .., P::Metaspace(it)] if SPACE_MARK.starts_with(it.get_replacement()) => {
            (before, it)
        }
        _ => return None,
    };
    let plain = || -> Steps { vec![Box::new(MarkSpaces)] };
    let prefixed = || -> Steps { vec![Box::new(MarkSpaces), prefix(SPACE_MARK)] };
    let preparation = match (before, metaspace.prepend_scheme) {
        ([], PrependScheme::Always) => [prefixed(), prefixed()],
        ([], PrependScheme::Never) => [plain(), plain()],
        // After a normalizer, what comes first depends on the reference's own offsets.
        ([], PrependScheme::First) if normalizers.is_empty() => [prefixed(), plain()],
        ([P::WhitespaceSplit(_)], PrependScheme::Always) if metaspace.split => {
            [(); 2].map(|()| -> Steps { vec![Box::new(MarkWords)] })
        }
        _ => return None,
    };
    Some((preparation, metaspace.split))
}

/// A model whose text has space marks. Without `cuts`, the model is meant to see whole texts.
fn with_marks(definition: &Arc<Definition>, preparation: [Steps; 2], cuts: bool) -> Option<Back> {
    let mut joins = cuts.then_some([false; 256]);
    let (name, spell): (_, Box<dyn Spell>) = match &definition.model {
        // Cutting would change how the scores are rounded, and so who wins a tie.
        Model::Unigram(model) => ("trainio Unigram", Box::new(Unigram::new(definition, model)?)),
        Model::Bpe(model) => {
            let spell = CharBpe::new(definition, model)?;
            joins = joins.or_else(|| spell.joins_mark(definition, model));
            ("trainio SentencePiece BPE", Box::new(spell))
        }
        _ => return None,
    };
    let split: Box<dyn Split> = match joins {
        Some(joins) => Box::new(Marks { joins }),
        None => Box::new(Whole),
    };
    Some(Back { name, preparation, split, spell })
}
