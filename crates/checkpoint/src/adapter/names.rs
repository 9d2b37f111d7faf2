//! Maps an adapter's parameter names to the names in the base model's checkpoint.
//!
//! The two may differ by the backbone's prefix: the published GPT-2 checkpoint lacks
//! `transformer.`, and an adapter of `BertModel` lacks `bert.`. The same prefix applies to all of
//! an adapter's names.

use std::collections::{BTreeSet, HashMap};

use crate::Tensor;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Prefixes {
    /// The prefix that only the adapter's names have.
    pub of_adapter: String,
    /// The prefix that only the checkpoint's names have.
    pub of_base: String,
}

impl Prefixes {
    /// The prefix that finds the most of `wanted` in `base`. In a tie, no prefix is used.
    pub(super) fn best(wanted: &[String], base: &HashMap<String, Tensor>) -> Self {
        let body = |name: &String| Some(format!("{}.", name.split_once('.')?.0));
        let mut choices = BTreeSet::from([Self::default()]);
        choices.extend(
            wanted.iter().filter_map(body).map(|it| Self { of_adapter: it, ..Self::default() }),
        );
        choices
            .extend(base.keys().filter_map(body).map(|it| Self { of_base: it, ..Self::default() }));
        let num_missing =
            |it: &Self| wanted.iter().filter(|name| it.find(name, base).is_none()).count();
        let fewest = choices.iter().map(num_missing).min();
        let best: Vec<_> = choices.iter().filter(|it| Some(num_missing(it)) == fewest).collect();
        // If two prefixes fit equally well, such as `encoder.` and `decoder.`, neither is chosen.
        if let [only] = best[..] { only.clone() } else { Self::default() }
    }

    /// The checkpoint's name for the parameter `name`.
    pub(super) fn find(&self, name: &str, base: &HashMap<String, Tensor>) -> Option<String> {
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
            .flat_map(spellings)
            .find(|it| base.contains_key(it))
    }
}
