//! Leaves out the values that `--exclude` names.

use trainio_core::display::{counted, excerpt, names};
use trainio_core::{Error, Result};

use crate::tree::{Named, join};
use crate::{Dict, Node, Tensor};

/// Whether the two agree in the components that both have. A `*` in the prefix stands for any one.
fn overlaps(prefix: &str, name: &str) -> bool {
    prefix.split('.').zip(name.split('.')).all(|(wanted, part)| wanted == part || wanted == "*")
}

fn covers(prefix: &str, name: &str) -> bool {
    overlaps(prefix, name) && prefix.split('.').count() <= name.split('.').count()
}

/// The prefixes of one conversion. Names change as it goes on, so each prefix applies at the first
/// stage at which it matches a name.
#[derive(Clone)]
pub(super) struct Exclusion<'a> {
    unmatched: Vec<&'a str>,
    matched: Vec<&'a str>,
    /// The values that were left out, under the names that they had then.
    pub removed: Vec<String>,
}

impl<'a> Exclusion<'a> {
    pub(super) fn new(prefixes: &'a [String]) -> Self {
        let unmatched = prefixes.iter().map(|it| it.trim_end_matches('.')).collect();
        Self { unmatched, matched: Vec::new(), removed: Vec::new() }
    }

    /// Prunes a tree, and keeps the nesting of the rest.
    pub(super) fn prune(&mut self, root: &mut Node) {
        let start = self.removed.len();
        if !self.unmatched.is_empty() {
            self.prune_below(root, "");
        }
        self.settle(start);
    }

    pub(super) fn filter(&mut self, tensors: &mut Named<Tensor>) {
        let start = self.removed.len();
        tensors.retain(|(name, _)| !self.takes(name));
        self.settle(start);
    }

    fn takes(&mut self, name: &str) -> bool {
        let is_taken = self.unmatched.iter().any(|prefix| covers(prefix, name));
        self.removed.extend(is_taken.then(|| name.to_owned()));
        is_taken
    }

    fn prune_below(&mut self, node: &mut Node, path: &str) {
        let mut stays = |key: &str, child: &mut Node| {
            let name = join(path, key);
            let is_taken = self.takes(&name);
            if !is_taken && self.unmatched.iter().any(|prefix| overlaps(prefix, &name)) {
                self.prune_below(child, &name);
            }
            !is_taken
        };
        match node {
            Node::Dict(dict) => dict.entries.retain_mut(|(key, child)| stays(&key.as_key(), child)),
            Node::List(items) | Node::Tuple(items) => {
                let kept = items.iter_mut().zip(0..).map(|(it, at)| stays(&at.to_string(), it));
                let kept: Vec<_> = kept.collect();
                // A list with a gap becomes a dict, so that the other items keep their names.
                if kept.contains(&false) {
                    let entries = (0..).map(Node::Int).zip(items.drain(..)).zip(kept);
                    let entries = entries.filter(|it| it.1).map(|it| it.0).collect();
                    *node = Node::Dict(Dict { entries, attributes: None });
                }
            }
            Node::Record(_, content) => self.prune_below(content, path),
            _ => {}
        }
    }

    /// Retires the prefixes that name something that was removed from `start` on.
    fn settle(&mut self, start: usize) {
        let removed = &self.removed[start..];
        let is_matched = |prefix: &mut &str| removed.iter().any(|name| overlaps(prefix, name));
        self.matched.extend(self.unmatched.extract_if(.., is_matched));
    }

    /// A note of what was left out. A prefix that matched nothing is an error.
    pub(super) fn finish(&self) -> Result<Option<String>> {
        if let Some(prefix) = self.unmatched.first() {
            return Err(Error::bad_input(format!(
                "`--exclude`: no name starts with `{}`",
                excerpt(prefix)
            ))
            .with_hint(
                "`trainio inspect` lists the names; leave off the part that `--select` takes",
            ));
        }
        let count = counted(self.removed.len() as u64, "value");
        Ok((!self.matched.is_empty())
            .then(|| format!("excluded {count}: {}", names(&self.matched))))
    }
}
