//! Maps an adapter's parameter names to the names in the base model's checkpoint.
//!
//! The two may differ by the backbone's prefix: the published GPT-2 checkpoint lacks
//! `transformer.`, and an adapter of `BertModel` lacks `bert.`. The same prefix applies to all of
//! an adapter's names. An adapter of a language model also fits inside a multimodal model.

use std::collections::{BTreeSet, HashMap};

use crate::Tensor;
use crate::stored_names::StoredNames;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Prefixes {
    /// The prefix that only the adapter's names have.
    pub of_adapter: String,
    /// The prefix that only the checkpoint's names have.
    pub of_base: String,
}

impl Prefixes {
    /// The prefix that finds the most of `wanted` in `base`. In a tie, no prefix is used.
    pub(super) fn best(
        wanted: &BTreeSet<String>,
        base: &HashMap<String, Tensor>,
        spelling: &StoredNames,
    ) -> Self {
        let body = |name: &String| Some(format!("{}.", name.split_once('.')?.0));
        let mut choices = BTreeSet::from([Self::default()]);
        choices.extend(
            wanted.iter().filter_map(body).map(|it| Self { of_adapter: it, ..Self::default() }),
        );
        choices
            .extend(base.keys().filter_map(body).map(|it| Self { of_base: it, ..Self::default() }));
        let tower = |name: &String| {
            Some(format!("model.{}.", name.strip_prefix("model.")?.split_once('.')?.0))
        };
        choices.extend(
            base.keys().filter_map(tower).map(|it| Self { of_base: it, ..Self::default() }),
        );
        choices
            .insert(Self { of_adapter: "model.".into(), of_base: "model.language_model.".into() });
        let num_missing = |it: &Self| {
            wanted.iter().filter(|name| it.find(name, base, spelling).is_none()).count()
        };
        let fewest = choices.iter().map(num_missing).min();
        let best: Vec<_> = choices.iter().filter(|it| Some(num_missing(it)) == fewest).collect();
        // If two prefixes fit equally well, such as `encoder.` and `decoder.`, neither is chosen.
        if let [only] = best[..] { only.clone() } else { Self::default() }
    }

    /// The base's name for the parameter `name`.
    pub(super) fn find(
        &self,
        name: &str,
        base: &HashMap<String, Tensor>,
        spelling: &StoredNames,
    ) -> Option<String> {
        let moved =
            name.strip_prefix(&self.of_adapter).map(|rest| format!("{}{rest}", self.of_base));
        let spellings = |name: String| {
            let old = name.replace("LayerNorm.weight", "LayerNorm.gamma");
            // BERT's head has one bias under two names, and stores it once.
            let old = old.replace("predictions.decoder.bias", "predictions.bias");
            [name, old.replace("LayerNorm.bias", "LayerNorm.beta")]
        };
        moved
            .into_iter()
            .chain([name.to_owned()])
            // An adapter from before transformers 5 has the stored names.
            .chain(std::iter::once_with(|| spelling.memory_name(name)))
            .flat_map(spellings)
            .find(|it| base.contains_key(it))
    }
}
