//! Finds each tensor of the last input in the others, which may spell their names differently.

use std::collections::{HashMap, HashSet};

use trainio_core::display::{counted, names};
use trainio_core::{Error, Result, Silent};

use crate::stored_names::StoredNames;
use crate::tree::Named;
use crate::{Tensor, match_names, same_elements};

/// The tensors of `other` in the order of `last`. Any other difference in names than of wrappers,
/// ties and transformers' spellings is an error, and so is a difference in shapes.
pub(super) fn align(
    other: Named<Tensor>,
    last: &[(String, Tensor)],
    stored_names: &StoredNames,
) -> Result<Vec<Tensor>> {
    let wanted: Vec<String> = last.iter().map(|(name, _)| name.clone()).collect();
    let other = unwrapped(other, &wanted)?;
    let fault = match pair(&other, last) {
        Ok(paired) => return Ok(paired),
        Err(fault) => fault,
    };
    let in_memory = stored_names.to_memory(other)?;
    pair(&in_memory, last)
        .or_else(|_| pair(&stored_names.to_stored(in_memory)?, last))
        .map_err(|_| fault)
}

fn unwrapped(mut tensors: Named<Tensor>, wanted: &[String]) -> Result<Named<Tensor>> {
    let own: Vec<String> = tensors.iter().map(|(name, _)| name.clone()).collect();
    for (tensor, found) in tensors.iter_mut().zip(match_names(&own, wanted)?) {
        found.into_iter().for_each(|at| tensor.0.clone_from(&wanted[at]));
    }
    for (name, found) in wanted.iter().zip(match_names(wanted, &own)?) {
        found.into_iter().for_each(|at| tensors[at].0.clone_from(name));
    }
    Ok(tensors)
}

fn pair(other: &[(String, Tensor)], last: &[(String, Tensor)]) -> Result<Vec<Tensor>> {
    let by_name: HashMap<&str, &Tensor> = other.iter().map(|it| (it.0.as_str(), &it.1)).collect();
    let in_last: HashSet<&str> = last.iter().map(|it| it.0.as_str()).collect();
    let (mut paired, mut missing, mut extra) = (Vec::new(), Vec::new(), Vec::new());
    let shared_by_last = Shared::new(last, |name| by_name.contains_key(name));
    for (name, tensor) in last {
        let found = match by_name.contains_key(name.as_str()) {
            true => Some(name.as_str()),
            false => shared_by_last.twin_of(name, tensor)?,
        };
        match found.map(|name| by_name[name]) {
            Some(found) if found.shape() == tensor.shape() => paired.push(found.clone()),
            Some(found) => {
                let (shape, wanted) = (found.shape(), tensor.shape());
                let message = format!("`{name}` has the shapes {shape:?} and {wanted:?}");
                return Err(Error::bad_input(message).with_hint("give checkpoints of one model"));
            }
            None => missing.push(name),
        }
    }
    let shared_by_other = Shared::new(other, |name| in_last.contains(name));
    for (name, tensor) in other.iter().filter(|it| !in_last.contains(it.0.as_str())) {
        if shared_by_other.twin_of(name, tensor)?.is_none() {
            extra.push(name);
        }
    }
    let only = |(which, found): (&str, Vec<&String>)| {
        let count = counted(found.len() as u64, "tensor");
        (!found.is_empty()).then(|| format!("only the {which} has {count}: {}", names(found)))
    };
    let faults: Vec<_> =
        [("first", extra), ("second", missing)].into_iter().filter_map(only).collect();
    if faults.is_empty() {
        return Ok(paired);
    }
    Err(Error::bad_input(faults.join("; "))
        .with_hint("give checkpoints of one model, or choose its part with `--select`"))
}

/// The tensors of one input whose names the other input has too.
struct Shared<'a> {
    by_identity: HashMap<usize, &'a str>,
    tensors: Vec<&'a (String, Tensor)>,
}

impl<'a> Shared<'a> {
    fn new(all: &'a [(String, Tensor)], is_shared: impl Fn(&str) -> bool) -> Self {
        let tensors: Vec<_> = all.iter().filter(|(name, _)| is_shared(name)).collect();
        let by_identity = tensors.iter().map(|it| (it.1.identity(), it.0.as_str())).collect();
        Self { by_identity, tensors }
    }

    /// The name of the tensor that this one is tied to. A format without ties has a tied output
    /// layer as a copy of the embedding.
    fn twin_of(&self, name: &str, tensor: &Tensor) -> Result<Option<&'a str>> {
        if let Some(tied) = self.by_identity.get(&tensor.identity()) {
            return Ok(Some(tied));
        } else if name.ends_with("lm_head.weight") {
            for (name, alike) in self.tensors.iter().filter(|it| it.1.shape() == tensor.shape()) {
                if same_elements(tensor, alike, &Silent)? {
                    return Ok(Some(name));
                }
            }
        }
        Ok(None)
    }
}
