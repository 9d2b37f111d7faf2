//! Joins the nested structures of ranks that hold different parts of the state.

use std::collections::HashMap;

use trainio_core::{Error, Result};

use crate::Node;

/// Adds to `whole` what only `part` has. The leaves of both are flat keys.
pub(super) fn join(whole: &mut Node, part: Node) -> Result<()> {
    match (whole, part) {
        (Node::Dict(whole), Node::Dict(part)) => {
            let keys = whole.entries.iter().map(|(key, _)| key.as_key());
            let positions: HashMap<_, usize> = keys.zip(0..).collect();
            for (key, child) in part.entries {
                match positions.get(&key.as_key()) {
                    Some(&at) => join(&mut whole.entries[at].1, child)?,
                    None => whole.entries.push((key, child)),
                }
            }
        }
        (Node::List(whole), Node::List(mut part)) => {
            let further = part.split_off(whole.len().min(part.len()));
            whole.iter_mut().zip(part).try_for_each(|(whole, part)| join(whole, part))?;
            whole.extend(further);
        }
        (Node::Str(_), Node::Str(_)) => {}
        (Node::Str(key), _) => return Err(disagreement(key)),
        (_, part) => return Err(disagreement(&part.as_key())),
    }
    Ok(())
}

fn disagreement(key: &str) -> Error {
    Error::bad_input(format!("the ranks nest their state differently at `{key}`"))
        .with_hint("state that differs by design goes in `per_rank`")
}
