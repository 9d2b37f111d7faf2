//! Matches saved tensor names with a model's names, when wrappers such as DDP have changed them.

use std::collections::{BTreeMap, HashMap, HashSet};

use trainio_core::{Error, Result};

/// What DDP, `torch.compile`, activation checkpointing and FSDP call the model that they wrap.
pub(crate) const WRAPPERS: [&str; 4] =
    ["module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];

/// For each name in `saved`, the index of its match in `wanted`. Wrapper names are removed as whole
/// components, and only if that gives a wanted name: `module.fc.weight` matches `fc.weight`.
pub fn match_names(saved: &[String], wanted: &[String]) -> Result<Vec<Option<usize>>> {
    let exact: HashMap<&str, usize> = wanted.iter().map(String::as_str).zip(0..).collect();
    let mut by_unwrapped_name: HashMap<Vec<&str>, Vec<usize>> = HashMap::new();
    for (index, name) in wanted.iter().enumerate() {
        by_unwrapped_name.entry(without_wrappers(name)).or_default().push(index);
    }
    let find = |name: &str| {
        exact.get(name).copied().or_else(|| {
            let alike = by_unwrapped_name.get(&without_wrappers(name))?.iter().copied();
            let shortened = alike.filter(|&index| is_subsequence(&wanted[index], name));
            shortened.max_by_key(|&index| wanted[index].len())
        })
    };

    // A wrapper around the whole model is resolved first. Otherwise `module.weight`, the `weight`
    // of a wrapped model, could be matched with a child that is really named `module`.
    let num_found = |found: &[Option<usize>]| found.iter().flatten().collect::<HashSet<_>>().len();
    let mut names: Vec<&str> = saved.iter().map(String::as_str).collect();
    let mut best: Vec<_> = names.iter().map(|name| find(name)).collect();
    while let Some(inner) = without_common_wrapper(&names) {
        let found: Vec<_> = inner.iter().map(|name| find(name)).collect();
        if num_found(&found) > num_found(&best) {
            best = found;
        }
        names = inner;
    }

    let mut owners = HashMap::new();
    for (name, index) in saved.iter().zip(&best).filter_map(|(name, it)| Some((name, (*it)?))) {
        if let Some(other) = owners.insert(index, name) {
            let target = &wanted[index];
            return Err(Error::bad_input(format!("both `{other}` and `{name}` match `{target}`"))
                .with_hint("select the subtree that holds the model"));
        }
    }
    Ok(best)
}

/// The prefix under which most of `wanted` are found among `saved`.
pub fn best_prefix<'a>(saved: &'a [String], wanted: &[String]) -> Option<&'a str> {
    let wanted: HashSet<&str> = wanted.iter().map(String::as_str).collect();
    let mut counts = BTreeMap::new();
    for name in saved {
        for (at, _) in name.match_indices('.').filter(|&(at, _)| wanted.contains(&name[at + 1..])) {
            *counts.entry(&name[..at]).or_insert(0) += 1;
        }
    }
    counts.into_iter().rev().max_by_key(|&(_, count)| count).map(|(prefix, _)| prefix)
}

fn without_wrappers(name: &str) -> Vec<&str> {
    name.split('.').filter(|part| !WRAPPERS.contains(part)).collect()
}

fn is_subsequence(short: &str, long: &str) -> bool {
    let mut parts = long.split('.');
    short.split('.').all(|wanted| parts.any(|part| part == wanted))
}

fn without_common_wrapper<'a>(names: &[&'a str]) -> Option<Vec<&'a str>> {
    let (wrapper, _) = names.first()?.split_once('.').filter(|it| WRAPPERS.contains(&it.0))?;
    names.iter().map(|name| name.strip_prefix(wrapper)?.strip_prefix('.')).collect()
}
