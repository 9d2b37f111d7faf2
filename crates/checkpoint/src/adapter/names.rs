//! From the names of a model in memory to those of its checkpoint.
//!
//! The two may differ by the name of the model's body: published GPT-2 lacks `transformer.`, and an
//! adapter of `BertModel` lacks `bert.`. One such difference holds for a whole adapter.

use std::collections::{BTreeSet, HashMap};

use crate::Tensor;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefixes {
    /// What only the adapter's names start with.
    pub of_adapter: String,
    /// What only the checkpoint's do.
    pub of_base: String,
}

impl Prefixes {
    /// The difference with which the most of `wanted` are found, and none if that does as well.
    pub fn best(wanted: &[String], base: &HashMap<String, Tensor>) -> Self {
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
        // With two bodies that both fit, such as an encoder and a decoder, neither is a match.
        if let [only] = best[..] { only.clone() } else { Self::default() }
    }

    /// The checkpoint's name for the parameter `name`.
    pub fn find(&self, name: &str, base: &HashMap<String, Tensor>) -> Option<String> {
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
