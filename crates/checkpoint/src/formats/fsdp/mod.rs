//! A sharded state dict that each rank saved with `torch.save`, as verl and Accelerate do.

mod join;
pub(crate) mod share;

use std::collections::HashSet;

use trainio_core::{Error, Result};

use self::join::Joined;
use super::ranks::{check_same, missing_rank, number, other_save, parse_all, parse_each};
use super::weights_file::{open_shares, open_weights};
use crate::blob::Blob;
use crate::folder::Folder;
use crate::{Checkpoint, Format, Node};

/// The name of a rank's file, in parts.
struct RankName<'a> {
    /// What comes before the rank, and after it.
    around: (&'a str, &'a str),
    rank: u64,
    world_size: Option<u64>,
}

impl<'a> RankName<'a> {
    /// Parses verl's `model_world_size_8_rank_3.pt` and Accelerate's
    /// `pytorch_model_fsdp_0_rank3.bin`.
    fn parse(name: &'a str) -> Option<Self> {
        let (stem, extension) = name.split_at(name.rfind('.')?);
        let start = stem.trim_end_matches(|c: char| c.is_ascii_digit());
        let world_size = match (start, extension) {
            ("pytorch_model_fsdp_rank" | "pytorch_model_fsdp_0_rank", ".bin") => None,
            (_, ".pt") => {
                Some(number(start.strip_prefix("model_world_size_")?.strip_suffix("_rank_")?)?)
            }
            _ => return None,
        };
        Some(Self { around: (start, extension), rank: number(&stem[start.len()..])?, world_size })
    }

    fn of_rank(&self, rank: u64) -> String {
        format!("{}{rank}{}", self.around.0, self.around.1)
    }
}

pub(crate) fn is_rank_file(name: &str) -> bool {
    RankName::parse(name).is_some()
}

/// Joins the files of all ranks. `listed` are the names in the folder.
pub(crate) fn read(folder: &Folder, listed: &[String]) -> Result<Checkpoint> {
    let found: Vec<_> = listed.iter().filter_map(|name| RankName::parse(name)).collect();
    let Some(last) = found.iter().max_by_key(|it| it.rank) else {
        return Err(Error::usage(format!("`{}` has no rank's file", folder.name())));
    };
    let full_name = |it: &RankName| folder.name_of(&it.of_rank(it.rank));
    let num_ranks = last.world_size.unwrap_or(last.rank.saturating_add(1));
    if let Some(odd) = found.iter().find(|it| it.around != last.around) {
        let cause = "their names give different numbers of ranks";
        return Err(other_save(&full_name(odd), &full_name(last), cause));
    } else if last.rank >= num_ranks {
        let message = format!("`{}` is no file of a job with {num_ranks} ranks", full_name(last));
        return Err(Error::bad_input(message).with_hint("move it out of the folder"));
    }
    let listed: HashSet<_> = listed.iter().collect();
    let name = |rank| match last.of_rank(rank) {
        name if listed.contains(&name) => Ok(name),
        name => Err(missing_rank(folder, &name)),
    };
    let names = (0..num_ranks).map(name).collect::<Result<Vec<_>>>()?;
    check_schedulers(folder, &names, &listed)?;

    let files: Vec<_> = names.iter().map(|name| folder.name_of(name)).collect();
    let mut joined = Joined::new(&files);
    parse_each(folder, &names, open_shares, |rank, (root, shares)| {
        if root.children().iter().any(|(name, _)| name.ends_with("_flat_param")) {
            return Err(super::not_read(
                &files[rank],
                "FSDP's local state dict of flat parameters",
            )
            .with_hint("load it with FSDP, and save it as `SHARDED_STATE_DICT`"));
        }
        joined.add(rank, root, shares)
    })?;
    if last.world_size.is_none() && joined.min_ranks > num_ranks {
        return Err(missing_rank(folder, &last.of_rank(num_ranks)));
    }
    let partly_read = joined.replicas.iter().map(|&rank| files[rank].clone()).collect();
    let root = joined.finish(&folder.name())?;
    let mut checkpoint = Checkpoint { partly_read, ..Checkpoint::new(Format::Fsdp, root) };
    names.iter().for_each(|name| checkpoint.add_file(folder, name));
    Ok(checkpoint)
}

/// The weights' files do not record the step, but verl saves each rank's scheduler beside them.
/// Such a file that cannot be read is left for `verify` to report, since the weights do not need it.
fn check_schedulers(folder: &Folder, names: &[String], listed: &HashSet<&String>) -> Result<()> {
    let twin = |name: &String| Some(format!("extra_state_{}", name.strip_prefix("model_")?));
    let twins: Vec<_> = names.iter().filter_map(twin).filter(|it| listed.contains(it)).collect();
    let step =
        |file: &Blob| match open_weights(file).ok()?.root.get("lr_scheduler")?.get("last_epoch")? {
            Node::Int(step) => Some((file.name.clone(), *step)),
            _ => None,
        };
    let steps = parse_all(folder, &twins, |file| Ok(step(file)))?;
    check_same("the scheduler's step", steps.iter().flatten().map(|(file, step)| (&**file, step)))
}
