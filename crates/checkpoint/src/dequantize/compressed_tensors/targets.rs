//! Which group a module belongs to. A target is a module's name, a regex after `re:`, or a class.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use regex::Regex;
use serde_json::Value;

/// Groups are given by their numbers.
#[derive(Clone, Debug, Default)]
pub(super) struct Targets {
    by_name: HashMap<String, usize>,
    /// Sorted, because compressed-tensors takes the first that matches in that order.
    by_regex: BTreeMap<String, (Regex, usize)>,
    /// The groups that any module may belong to: those that name a class, and those whose regex
    /// needs Python's engine, as a look-ahead does.
    open: BTreeSet<usize>,
    has_unread_regex: bool,
}

impl Targets {
    pub(super) fn add(&mut self, group: usize, targets: &Value) {
        for target in targets.as_array().into_iter().flatten().filter_map(Value::as_str) {
            match target.strip_prefix("re:").map(|it| Regex::new(&format!("^(?:{it})"))) {
                Some(Ok(regex)) => _ = self.by_regex.insert(target.into(), (regex, group)),
                Some(Err(_)) => {
                    self.open.insert(group);
                    self.has_unread_regex = true;
                }
                None if target.starts_with(char::is_uppercase) => _ = self.open.insert(group),
                None => _ = self.by_name.insert(target.into(), group),
            }
        }
    }

    /// Lists of the groups that `module` may belong to, the likeliest list first.
    pub(super) fn candidates(&self, module: &str, num_groups: usize) -> Vec<Vec<usize>> {
        if num_groups == 1 {
            return vec![vec![0]];
        } else if let Some(&group) = self.by_name.get(module) {
            return vec![vec![group]];
        }
        let open = self.open.iter().copied();
        match self.by_regex.values().find(|it| it.0.is_match(module)) {
            Some(&(_, group)) if self.has_unread_regex => {
                vec![[group].into_iter().chain(open.filter(|it| *it != group)).collect()]
            }
            Some(&(_, group)) => vec![vec![group]],
            // Targets use the names of a loaded model, and transformers saves some under others.
            None => vec![open.collect(), (0..num_groups).collect()],
        }
    }
}
