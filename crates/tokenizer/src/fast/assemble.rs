//! Recognises the pipelines that our engine covers, and puts their stages together.

use std::sync::Arc;

use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::{Split as Expression, SplitPattern};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};
use trainio_core::{Error, Result};

use super::added::AddedTokens;
use super::models::{ByteBpe, CharBpe, Unigram, WordModel, WordPiece};
use super::rewrite::{self, ByCharacter, ByGrapheme, MarkSpaces, MarkWords, Replace, Step, Steps};
use super::split::{self, Bert, DeepSeek, Gpt2, Marks, Split, Whole};
use super::stages::Stages;
use super::{Engine, Splitter};
use crate::definition::{Definition, Model, SPACE_MARK, SentencePiece};
use crate::patterns;

/// The stages after the normalizer.
struct LaterStages {
    name: &'static str,
    preparation: [Steps; 2],
    splitter: Splitter,
    word_model: Box<dyn WordModel>,
}

impl Engine {
    /// `None` if any stage is one that only the reference has.
    pub(crate) fn new(definition: &Arc<Definition>) -> Option<Self> {
        let normalizers: Vec<_> = definition.normalizer.iter().flat_map(normalizers).collect();
        let stages: Vec<_> = definition.pre_tokenizer.iter().flat_map(pre_tokenizers).collect();
        let normalizer = normalizers.iter().map(|it| step(it)).collect::<Option<_>>()?;
        if !definition.vocabulary.has_unique_ids() {
            return None;
        }
        let later = match (&definition.model, stages.as_slice()) {
            (Model::Bpe(model), _) if !model.prefix.is_empty() || !model.suffix.is_empty() => None,
            (Model::Bpe(model), _) if stages.iter().any(|it| is_byte_level(it)) => {
                let (preparation, splitter) = byte_level(&stages, definition)?;
                let word_model = Box::new(ByteBpe::new(definition, model)?);
                Some(LaterStages {
                    name: "trainio byte-level BPE",
                    preparation,
                    splitter,
                    word_model,
                })
            }
            (
                Model::WordPiece { prefix, max_chars, .. },
                [PreTokenizerWrapper::BertPreTokenizer(_)],
            ) => {
                let unknown = definition.unknown_id()?;
                Some(LaterStages {
                    name: "trainio WordPiece",
                    preparation: Default::default(),
                    splitter: Splitter::Rule(Box::new(Bert::new())),
                    word_model: Box::new(WordPiece::new(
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
        Self::join(definition, normalizer, later?)
    }

    /// The engine for a SentencePiece model, which the reference cannot run.
    pub(crate) fn of_sentencepiece(
        definition: &Arc<Definition>,
        settings: &SentencePiece,
    ) -> Result<Self> {
        let normalizer = Box::new(rewrite::SentencePiece::new(definition, settings)?);
        let later = with_marks(definition, Default::default(), false);
        later
            .and_then(|later| Self::join(definition, vec![normalizer], later))
            .ok_or_else(|| Error::unsupported("this kind of SentencePiece model is not supported"))
    }

    fn join(definition: &Definition, normalizer: Steps, later: LaterStages) -> Option<Self> {
        let LaterStages { name, preparation, splitter, word_model } = later;
        let raw_tokens = AddedTokens::new(definition, false)?;
        let normalized_tokens = AddedTokens::new(definition, true)?;
        Some(Self {
            name,
            raw_tokens,
            normalizer,
            normalized_tokens,
            preparation,
            splitter,
            word_model,
            cache: Default::default(),
        })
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

/// The reference keeps the pattern of a `Replace` private, so it is read from the serialized form.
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

fn is_byte_level(stage: &PreTokenizerWrapper) -> bool {
    matches!(stage, PreTokenizerWrapper::ByteLevel(_))
}

/// For a pipeline with a `ByteLevel` stage, the edits that it makes to a text, and how it then
/// splits the text into words.
fn byte_level(
    stages: &[&PreTokenizerWrapper],
    definition: &Definition,
) -> Option<([Steps; 2], Splitter)> {
    use PreTokenizerWrapper as P;
    let by_reference = || {
        // `Metaspace` would insert `▁` among the characters that stand for bytes, or would need to
        // know where the whole text began.
        let writes_only_bytes = !stages.iter().any(|it| matches!(it, P::Metaspace(_)));
        let pre_tokenizer = definition.pre_tokenizer.clone().filter(|_| writes_only_bytes)?;
        Some((Default::default(), Splitter::Reference(pre_tokenizer)))
    };
    let [before @ .., P::ByteLevel(bytes)] = stages else { return by_reference() };
    // After other stages, the prefix space is added to each piece that they produce.
    if bytes.add_prefix_space && !before.is_empty() {
        return by_reference();
    }
    let rule: Option<Box<dyn Split>> = match (before, bytes.use_regex) {
        ([], true) => Some(Box::new(Gpt2::new(false))),
        ([], false) => Some(Box::new(Whole)),
        ([P::Digits(digits)], true) if digits.individual_digits => Some(Box::new(Gpt2::new(true))),
        ([P::Split(split)], false) => expression(split).and_then(split::of_expression),
        (_, false) if is_deepseek(before) => Some(Box::new(DeepSeek::new())),
        _ => None,
    };
    let Some(splitter) =
        rule.map(Splitter::Rule).or_else(|| Stages::new(stages).map(Splitter::Stages))
    else {
        return by_reference();
    };
    let space = || bytes.add_prefix_space.then(|| prefix(" ")).into_iter().collect();
    Some(([space(), space()], splitter))
}

fn is_deepseek(stages: &[&PreTokenizerWrapper]) -> bool {
    let expressions = stages.iter().map(|stage| match stage {
        PreTokenizerWrapper::Split(split) if split.behavior == SplitDelimiterBehavior::Isolated => {
            expression(split).map(patterns::with_escapes)
        }
        _ => None,
    });
    expressions.eq(patterns::DEEPSEEK.map(|it| Some(it.to_owned())))
}

/// The regular expression of a `Split` stage that yields its matches as words. That holds only if
/// the matches cover the whole text, as those of our known patterns do.
fn expression(split: &Expression) -> Option<&str> {
    use SplitDelimiterBehavior::{Isolated, Removed};
    match (&split.pattern, split.behavior, split.invert) {
        (SplitPattern::Regex(it), Isolated, _) | (SplitPattern::Regex(it), Removed, true) => {
            Some(it)
        }
        _ => None,
    }
}

/// The steps with which a pipeline replaces spaces by `▁`, and whether it splits before each `▁`.
fn marking(
    stages: &[&PreTokenizerWrapper],
    normalizers: &[&NormalizerWrapper],
) -> Option<([Steps; 2], bool)> {
    use PreTokenizerWrapper as P;
    let (before, metaspace) = match stages {
        [] => return Some(Default::default()),
        // Gemma splits at spaces after its normalizer has replaced them all, which has no effect.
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
        // After a normalizer, which piece counts as the first depends on the reference's offsets.
        ([], PrependScheme::First) if normalizers.is_empty() => [prefixed(), plain()],
        ([P::WhitespaceSplit(_)], PrependScheme::Always) if metaspace.split => {
            [(); 2].map(|()| -> Steps { vec![Box::new(MarkWords)] })
        }
        _ => return None,
    };
    Some((preparation, metaspace.split))
}

/// The stages for a model whose text has `▁` for spaces. If `cuts` is false, the pipeline gives the
/// model whole texts, so we may split them only where that cannot change the tokens.
fn with_marks(
    definition: &Arc<Definition>,
    preparation: [Steps; 2],
    cuts: bool,
) -> Option<LaterStages> {
    let mut joins = cuts.then_some([false; 256]);
    let (name, word_model): (_, Box<dyn WordModel>) = match &definition.model {
        // Splitting would change how the sums of scores are rounded, and so which path wins a tie.
        Model::Unigram(model) => ("trainio Unigram", Box::new(Unigram::new(definition, model)?)),
        Model::Bpe(model) => {
            let word_model = CharBpe::new(definition, model)?;
            joins = joins.or_else(|| word_model.joins_mark(definition, model));
            ("trainio SentencePiece BPE", Box::new(word_model))
        }
        _ => return None,
    };
    let split: Box<dyn Split> = match joins {
        Some(joins) => Box::new(Marks { joins }),
        None => Box::new(Whole),
    };
    Some(LaterStages { name, preparation, splitter: Splitter::Rule(split), word_model })
}
