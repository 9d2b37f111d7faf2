//! What a conversion does with a multi-token prediction (MTP) head.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use trainio_checkpoint::{CastRule, Dtype, Tensor};
use trainio_core::{Error, Progress, Result, choice};

use crate::family::Family;
use crate::files::read_object;
use crate::hugging_face::read::Folder;
use crate::hugging_face::spelling::INDEX;
use crate::model_source::ModelSource;
use crate::report::Remarks;
use crate::rule::Weights;
use crate::spec::Spec;
use crate::tower::{self, mtp};
use crate::{Framework, import};

/// What becomes of a model's multi-token prediction head.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mtp {
    /// It is converted, if the source has one.
    #[default]
    Keep,
    /// It is left out, and the report lists its tensors.
    Drop,
    /// An export takes the head of the model that `config` names.
    Copy,
}

choice!(Mtp);

/// Reads the head of `base` as the type `to`, checks that it fits `spec`, and adds its layers to `spec`.
pub(crate) fn copy_from(
    base: &ModelSource,
    (family, spec): (&'static Family, &mut Spec),
    to: Dtype,
    remarks: &mut Remarks,
    progress: &dyn Progress,
) -> Result<Weights> {
    const MAX_LAYERS: u64 = 64;
    let mut config = base.config(progress)?;
    spec.mtp_blocks = family.read_config(&config)?.mtp_blocks;
    let layers: Vec<_> = (0..MAX_LAYERS).map_while(|index| (family.mtp)(spec, index)).collect();
    let is_in_head = |name: &str| layers.iter().any(|layer| layer.has(name));
    let tensors = tensors_of(base, &is_in_head, progress)?;
    if tensors.is_empty() {
        return Err(Error::bad_input(format!("`{}` has no MTP head", base.name()?))
            .with_hint("pass `--config` with a model that has one, or leave `--mtp` out"));
    }
    let mut tensors = import::dequantize(tensors, &mut config, Some(to), remarks)?;
    let cast = CastRule::new(to, &config.into(), &tensors);
    for (name, tensor) in &mut tensors {
        *tensor = remarks.cast(tensor, Some(cast.dtype_of(name, tensor.dtype())))?;
    }
    // A head alone must not be taken for a model that was saved without its prefix.
    let whole_names = Family { base_prefix: "", ..*family };
    let mut folder = Folder::new(&whole_names, tensors, remarks)?;
    // The export repeats the trained embedding and output layer in place of the base's.
    folder.remove(|name| layers.iter().flat_map(|it| &it.copies).flatten().any(|it| it == name));
    spec.mtp_num_layers = folder.mtp_layers(spec).len() as u64;
    let mut rules = tower::rules(family, spec, Framework::Bridge.conventions(family));
    rules.retain(|rule| rule.place.levels.first().is_some_and(|it| it.name == mtp::KEYS));
    remarks.note(format!(
        "copied the MTP head from `{}`; it was not trained with these weights",
        base.name()?
    ));
    folder.take_all(rules, remarks)
}

/// The tensors that `is_wanted` accepts. Of a sharded Hub model, only their shards are downloaded.
fn tensors_of(
    base: &ModelSource,
    is_wanted: &dyn Fn(&str) -> bool,
    progress: &dyn Progress,
) -> Result<Vec<(String, Tensor)>> {
    let index = base.fetch_assets(progress)?.join(INDEX);
    let files = if matches!(base, ModelSource::Hub(..)) && index.try_exists()? {
        let index = read_object(&index)?;
        let entries = index.get("weight_map").and_then(|it| it.as_object()).into_iter().flatten();
        let wanted = entries.filter(|(name, _)| is_wanted(name));
        let shards: BTreeSet<_> = wanted.filter_map(|(_, shard)| shard.as_str()).collect();
        let folder = base.fetch(|name| shards.contains(name), progress)?;
        shards.iter().map(|shard| folder.join(shard)).collect()
    } else {
        vec![base.fetch_all(progress)?]
    };
    let mut tensors = Vec::new();
    for file in files {
        let all = trainio_checkpoint::open(&file)?.root.tensors()?;
        tensors.extend(all.into_iter().filter(|(name, _)| is_wanted(name)));
    }
    Ok(tensors)
}
