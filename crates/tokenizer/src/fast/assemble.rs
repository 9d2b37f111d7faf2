//! Recognises the pipelines that our engine covers, and puts their stages together.

use std::sync::Arc;

use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior};

use super::Engine;
use super::added::AddedTokens;
use super::rewrite::{ByCharacter, Prepend, Step};
use super::spell::ByteBpe;
use super::split::{Gpt2, Modern, Split};
use crate::definition::{Definition, Model};

type Steps = Vec<Box<dyn Step>>;

impl Engine {
    /// `None` if any stage is one that only the reference has.
    pub fn new(definition: &Arc<Definition>) -> Option<Self> {
        let Model::Bpe(model) = &definition.model else { return None };
        if !model.prefix.is_empty()
            || !model.suffix.is_empty()
            || !definition.vocabulary.has_unique_ids()
        {
            return None;
        }
        let stages: Vec<_> = definition.pre_tokenizer.iter().flat_map(pre_tokenizers).collect();
        let (split, adds_space) = byte_level(&stages)?;
        let space = || Box::new(Prepend { prefix: " ".into(), even_if_present: false }) as _;
        let mut normalizer = Steps::new();
        definition.normalizer.iter().try_for_each(|it| add_steps(it, &mut normalizer))?;
        Some(Self {
            name: "trainio byte-level BPE",
            raw_tokens: AddedTokens::new(definition, false)?,
            normalizer,
            normalized_tokens: AddedTokens::new(definition, true)?,
            preparation: [(); 2].map(|()| adds_space.then(space).into_iter().collect()),
            split,
            spell: Box::new(ByteBpe::new(definition, model)?),
        })
    }
}

fn pre_tokenizers(stage: &PreTokenizerWrapper) -> Vec<&PreTokenizerWrapper> {
    match stage {
        PreTokenizerWrapper::Sequence(stages) => {
            stages.as_ref().iter().flat_map(pre_tokenizers).collect()
        }
        _ => vec![stage],
    }
}

/// How a byte-level pipeline cuts, and whether it first puts a space before the text.
fn byte_level(stages: &[&PreTokenizerWrapper]) -> Option<(Box<dyn Split>, bool)> {
    use PreTokenizerWrapper::{ByteLevel, Digits, Split};
    let [before @ .., ByteLevel(bytes)] = stages else { return None };
    let split: Box<dyn super::Split> = match (before, bytes.use_regex, bytes.add_prefix_space) {
        ([], true, _) => Box::new(Gpt2::new(false)),
        ([Digits(digits)], true, false) if digits.individual_digits => Box::new(Gpt2::new(true)),
        ([Split(split)], false, false) => {
            // These patterns match all text, so keeping only the matches is the same as isolating.
            let keeps_matches = match split.behavior {
                SplitDelimiterBehavior::Isolated => true,
                SplitDelimiterBehavior::Removed => split.invert,
                _ => false,
            };
            match &split.pattern {
                SplitPattern::Regex(it) if keeps_matches && it == crate::patterns::GPT2 => {
                    Box::new(Gpt2::new(false))
                }
                SplitPattern::Regex(it) if keeps_matches => Box::new(Modern::of(it)?),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some((split, bytes.add_prefix_space))
}

fn add_steps(normalizer: &NormalizerWrapper, steps: &mut Steps) -> Option<()> {
    use NormalizerWrapper::*;
    let step: Box<dyn Step> = match normalizer {
        Sequence(all) => return all.as_ref().iter().try_for_each(|it| add_steps(it, steps)),
        NFC(_) | NFD(_) | NFKC(_) | NFKD(_) | Lowercase(_) | StripAccents(_) | Nmt(_)
        | BertNormalizer(_) => Box::new(ByCharacter::new(normalizer)),
        _ => return None,
    };
    steps.push(step);
    Some(())
}
