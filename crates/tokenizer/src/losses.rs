//! Text that did not survive encoding.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use tokenizers::NormalizerWrapper;
use trainio_core::Result;

use crate::char_table::CharTable;
use crate::charsmap::Charsmap;
use crate::definition::{Definition, normalize};

/// Counts of text that cannot be recovered from its ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Losses {
    /// Characters that the normalizer deletes, other than whitespace, or that the model has no
    /// token for and leaves out. For a byte-level model, the bytes that it leaves out.
    pub num_dropped_chars: u64,
    /// Unknown tokens that stand for other text. A literal `<unk>` in the text is not counted.
    pub num_unknown_tokens: u64,
}

impl AddAssign for Losses {
    fn add_assign(&mut self, other: Self) {
        self.num_dropped_chars += other.num_dropped_chars;
        self.num_unknown_tokens += other.num_unknown_tokens;
    }
}

/// The characters that a normalizer deletes.
pub(crate) struct Deletions {
    table: CharTable<bool>,
    /// Whether no printable ASCII is among them.
    keeps_plain: bool,
}

impl Deletions {
    /// `None` for a tokenizer that never deletes anything.
    pub(crate) fn of(definition: &Definition) -> Result<Option<Self>> {
        if let Some(settings) = definition.sentencepiece.as_ref().filter(|it| !it.rules.is_empty())
        {
            let rules = Charsmap::new(&settings.rules)?;
            return Ok(Some(Self::by(move |c| {
                matches!(rules.longest(&c.to_string()), Some((_, "")))
            })));
        }
        Ok(definition.normalizer.as_ref().filter(|it| can_delete(it)).cloned().map(|normalizer| {
            let apply = move |text: &str| Some(normalize(&normalizer, text).ok()?.get().to_owned());
            let without = apply("00");
            Self::by(move |c| apply(&format!("0{c}0")) == without)
        }))
    }

    fn by(is_deleted: impl Fn(char) -> bool + Send + Sync + 'static) -> Self {
        let table = CharTable::new(move |c| !c.is_whitespace() && is_deleted(c));
        let keeps_plain = (0..128).all(|byte| !is_plain(byte) || !table.ascii()[byte as usize]);
        Self { table, keeps_plain }
    }

    pub(crate) fn count(&self, text: &str) -> u64 {
        let (mut count, mut at) = (0, 0);
        while at < text.len() {
            let end = text.ceil_char_boundary(at + 64);
            let part = &text[at..end];
            if !part.bytes().fold(self.keeps_plain, |all, byte| all & is_plain(byte)) {
                count += part.chars().filter(|&c| *self.table.get(c)).count();
            }
            at = end;
        }
        count as u64
    }
}

fn is_plain(byte: u8) -> bool {
    matches!(byte, b' '..=b'~' | b'\t'..=b'\r')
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
