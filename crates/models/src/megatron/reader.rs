//! Opens the tensors of one saved step, in whichever of Megatron's two formats it has.

use trainio_checkpoint::{self as checkpoint, Format, Node};
use trainio_core::{Error, Result};
use trainio_store::Location;

use super::legacy;
use super::stored::{Stored, has_content, note_training_state};
use crate::report::Remarks;

const TRAINING_STATE: [&str; 4] = ["optimizer", "chained_", "rng_state", "rerun_state_machine"];

/// Opens a `torch_dist` folder, or one of `mp_rank_*` folders.
pub(crate) fn open(folder: &Location, remarks: &mut Remarks) -> Result<Stored> {
    if folder.join("modelopt_state").try_exists()? {
        return Err(Error::unsupported(format!(
            "`{folder}` has ModelOpt state, so the model is quantised, pruned or distilled"
        ))
        .with_hint("export it with ModelOpt, or export the model that it was made from"));
    } else if !folder.join(".metadata").try_exists()? {
        let opened = checkpoint::open(folder)?;
        return match opened.format {
            Format::MegatronLegacy => legacy::read(&opened, remarks),
            other => Err(Error::unsupported(format!(
                "`{folder}` is a {other} checkpoint, and not one of NeMo 2, Bridge or Megatron"
            ))
            .with_hint("`trainio convert` changes a format and keeps the names")),
        };
    } else if !folder.join("metadata.json").try_exists()? {
        return Err(Error::bad_input(format!(
            "`{folder}` is an unfinished save, or not in `torch_dist` format: it has no \
                 `metadata.json`, which Megatron writes last"
        ))
        .with_hint("wait for the save to end, or choose an earlier one with `--step`"));
    }

    let (mut training, mut fp8) = (Vec::new(), Vec::new());
    let opened = checkpoint::open_torch_dist(folder, &mut |key| {
        let is_training = TRAINING_STATE.iter().any(|prefix| key.starts_with(prefix));
        training.extend(is_training.then(|| key.to_owned()));
        !is_training
    })?;
    let mut stored = Stored::with_common(&opened.root);
    stored.step = opened.step();
    for (key, node) in opened.root.children() {
        match node {
            _ if key.contains("_extra_state") => fp8.extend(has_content(node).then_some(key)),
            Node::Tensor(tensor) => stored.add(&key, vec![tensor.clone()])?,
            _ if node.has_tensors() => training.push(key),
            _ => {}
        }
    }
    note_training_state(remarks, training, fp8);
    Ok(stored)
}
