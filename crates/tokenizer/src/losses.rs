//! Text that did not survive encoding.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use tokenizers::NormalizerWrapper;

use crate::char_table::CharTable;
use crate::definition::normalize;

/// Counts of text that cannot be had back from its ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Losses {
    /// Characters that the normalizer deletes, whitespace apart, or that the model has no token
    /// for and leaves out. For a byte-level model, the bytes that it leaves out.
    pub num_dropped_chars: u64,
    /// Unknown tokens that stand for other text. One that the text spells out is no loss.
    pub num_unknown_tokens: u64,
}

impl AddAssign for Losses {
    fn add_assign(&mut self, other: Self) {
        self.num_dropped_chars += other.num_dropped_chars;
        self.num_unknown_tokens += other.num_unknown_tokens;
    }
}

/// The characters that a normalizer deletes.
pub struct Deletions(CharTable<bool>);

impl Deletions {
    /// `None` for a normalizer that never deletes anything.
    pub fn of(normalizer: &NormalizerWrapper) -> Option<Self> {
        let normalizer = can_delete(normalizer).then(|| normalizer.clone())?;
        let apply = move |text: &str| Some(normalize(&normalizer, text).ok()?.get().to_owned());
        Some(Self::by(apply))
    }

    /// Finds out by running `normalize` on each character between two others.
    pub fn by(normalize: impl Fn(&str) -> Option<String> + Send + Sync + 'static) -> Self {
        let without = normalize("00");
        Self(CharTable::new(move |c| !c.is_whitespace() && normalize(&format!("0{c}0")) == without))
    }

    pub fn count(&self, text: &str) -> u64 {
        let ascii = self.0.ascii();
        let is_deleted = |&c: &char| *ascii.get(c as usize).unwrap_or_else(|| self.0.get(c));
        text.chars().filter(is_deleted).count() as u64
    }
}

fn can_delete(normalizer: &NormalizerWrapper) -> bool {
    use NormalizerWrapper::*;
    match normalizer {
        Sequence(steps) => steps.as_ref().iter().any(can_delete),
        Replace(replace) => replace.content.is_empty(),
        BertNormalizer(_) | StripAccents(_) | Nmt(_) | Precompiled(_) => true,
        _ => false,
    }
}
