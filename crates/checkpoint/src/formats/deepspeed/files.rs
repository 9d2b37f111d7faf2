//! The files of one DeepSpeed save, and the kinds of save that their names give away.

use std::collections::BTreeMap;

use trainio_core::{Error, Result};

use crate::folder::Folder;
use crate::formats::not_read;
use crate::formats::ranks::{missing_rank, number, other_save};

/// The model's state in stages 0 to 2, where every rank has all the weights.
pub(super) const WHOLE_MODEL: &str = "mp_rank_00_model_states.pt";
const MODEL: &str = "_mp_rank_00_model_states.pt";
const OPTIMIZER: &str = "_mp_rank_00_optim_states.pt";

pub(super) const EXPERTS: &str = "with expert parallelism (MoE)";
pub(super) const PIPELINE: &str = "with pipeline parallelism";
pub(super) const TENSOR_PARALLEL: &str = "with tensor parallelism";

pub(crate) fn is_file(name: &str) -> bool {
    name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt")
}

pub(super) fn refuse(folder: &Folder, kind: &str) -> Error {
    not_read(&folder.name(), &format!("a DeepSpeed checkpoint {kind}"))
        .with_hint("load it with DeepSpeed, and save the model's whole state dict")
}

/// Refuses the saves whose tensors cannot be placed without the model's code.
pub(super) fn refuse_by_names(folder: &Folder, listed: &[String]) -> Result<()> {
    let has = |test: fn(&str) -> bool| listed.iter().any(|name| is_file(name) && test(name));
    let kind = if has(|name| name.contains("expert_") || name.starts_with("expp_rank_")) {
        EXPERTS
    } else if has(|name| name.starts_with("layer_")) {
        PIPELINE
    } else if folder.try_subfolder("zero")?.is_some() {
        return Err(refuse(folder, "in the universal format")
            .with_hint("give the ZeRO checkpoint that `ds_to_universal` made it from"));
    } else if has(|name| name.contains("mp_rank_") && !name.contains("mp_rank_00_")) {
        TENSOR_PARALLEL
    } else if folder.try_subfolder("offloaded_tensors")?.is_some() {
        "with its weights offloaded to NVMe"
    } else {
        return Ok(());
    };
    Err(refuse(folder, kind))
}

/// The files of one kind, such as the optimizer's, by rank.
pub(super) struct RankFiles {
    prefix: &'static str,
    suffix: &'static str,
    found: BTreeMap<u64, String>,
}

impl RankFiles {
    fn find(listed: &[String], prefix: &'static str, suffix: &'static str) -> Self {
        let rank = |name: &String| number(name.strip_prefix(prefix)?.strip_suffix(suffix)?);
        let found = listed.iter().filter_map(|name| Some((rank(name)?, name.clone()))).collect();
        Self { prefix, suffix, found }
    }

    /// The model's state in stage 3.
    pub(super) fn of_model(listed: &[String]) -> Self {
        Self::find(listed, "zero_pp_rank_", MODEL)
    }

    pub(super) fn of_optimizer(folder: &Folder, listed: &[String]) -> Result<Self> {
        let [plain, bf16] =
            ["zero_pp_rank_", "bf16_zero_pp_rank_"].map(|it| Self::find(listed, it, OPTIMIZER));
        match (plain.found.values().next(), bf16.found.values().next()) {
            (Some(a), Some(b)) => {
                let cause = "only one was trained in bfloat16";
                Err(other_save(&folder.name_of(a), &folder.name_of(b), cause))
            }
            (None, Some(_)) => Ok(bf16),
            (_, None) => Ok(plain),
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.found.values().cloned().collect()
    }

    /// Fails unless there is one file for each of `num_ranks`, and no more.
    pub(super) fn check(&self, folder: &Folder, num_ranks: u64) -> Result<()> {
        if let Some(rank) = (0..num_ranks.max(1)).find(|rank| !self.found.contains_key(rank)) {
            return Err(missing_rank(folder, &format!("{}{rank}{}", self.prefix, self.suffix)));
        }
        let Some((_, extra)) = self.found.range(num_ranks..).next() else { return Ok(()) };
        let extra = folder.name_of(extra);
        Err(Error::bad_input(format!("`{extra}` is no file of a save with {num_ranks} partitions"))
            .with_hint("if an earlier save left it, move it out of the folder"))
    }
}
