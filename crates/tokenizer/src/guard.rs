//! Checks our engine against the reference whenever a tokenizer is loaded.
//!
//! The reference takes longer to build than many jobs take to run, so its model gets only the
//! tokens that the probe could use. Added tokens are left out on both sides.

use tokenizers::{Model as _, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use crate::definition::{Definition, Model, byte_token, normalize};
use crate::fast::Engine;
use crate::reference;

const PROBE: &str = "It's 12345, THEY'RE sure:\r\n\n  if (x_1/camelCase):\n\tdon't  \
    re\u{301}sume\u{301} Größe\u{a0}\x04中文 ";

/// Whether both engines give the same tokens for the probe.
pub(crate) fn agrees(engine: &Engine, definition: &Definition) -> bool {
    let Ok(ours) = engine.encode_plain(PROBE) else { return false };
    let ours = ours.iter().map(|&id| definition.vocabulary.token(id).unwrap_or_default());
    reference_tokens(definition).is_some_and(|theirs| ours.eq(theirs))
}

fn reference_tokens(definition: &Definition) -> Option<Vec<String>> {
    let mut words = match &definition.normalizer {
        Some(normalizer) => PreTokenizedString::from(normalize(normalizer, PROBE).ok()?),
        None => PreTokenizedString::from(PROBE),
    };
    definition.pre_tokenizer.iter().try_for_each(|it| it.pre_tokenize(&mut words)).ok()?;
    let words = words.get_splits(OffsetReferential::Normalized, OffsetType::Byte);
    let is_usable = usable(definition, words.iter().map(|word| word.0));
    let model = reference::model(definition, |id| is_usable[id as usize]).ok()?;
    let mut tokens = Vec::new();
    for (word, ..) in words {
        tokens.extend(model.tokenize(word).ok()?.iter().filter_map(|it| model.id_to_token(it.id)));
    }
    Some(tokens)
}

/// For each id, whether it can affect how `words` are tokenized.
fn usable<'a>(definition: &Definition, words: impl Iterator<Item = &'a str>) -> Vec<bool> {
    let vocabulary = &definition.vocabulary;
    let mut ids = Vec::from_iter(definition.unknown_id());
    for word in words {
        ids.extend(word.bytes().filter_map(|byte| vocabulary.id(&byte_token(byte))));
        for (start, _) in word.char_indices() {
            for part in (start + 1..=word.len()).filter_map(|end| word.get(start..end)) {
                ids.extend(vocabulary.id(part));
                if let Model::WordPiece { prefix, .. } = &definition.model {
                    ids.extend(vocabulary.id(&format!("{prefix}{part}")));
                }
            }
        }
    }
    if let Model::Unigram(model) = &definition.model {
        // The score of the unknown token is derived from the lowest score.
        let lowest = model.scores.iter().zip(0..).min_by(|a, b| a.0.total_cmp(b.0));
        ids.extend(lowest.map(|(_, id)| id));
    }
    let mut is_usable = vec![false; vocabulary.num_ids() as usize];
    ids.into_iter().for_each(|id| is_usable[id as usize] = true);
    is_usable
}
