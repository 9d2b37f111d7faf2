//! The method `compressed-tensors`, which llm-compressor writes. Its config has groups, each with a
//! way to quantise and the modules that it applies to.
//!
//! The stored tensors say which modules are quantised, so the `ignore` list is not needed: the
//! modules that it names are stored as floats, with no scales.

mod group;
mod targets;

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use self::group::{Group, Parts};
use self::targets::Targets;
use super::config::{invalid, is_set, unsupported};
use super::stored::{Stored, is_float_code};
use super::weight::Weight;
use crate::cast::module_and_leaf;
use crate::{Dtype, Tensor};

#[derive(Clone, Debug)]
pub(super) struct CompressedTensors {
    /// The groups that quantise weights. Others quantise only activations.
    groups: Vec<Group>,
    targets: Targets,
}

impl CompressedTensors {
    pub(super) fn parse(settings: &Value) -> Result<Self> {
        let sparsity = &settings["sparsity_config"];
        if is_set(sparsity) && sparsity["format"] != "dense" {
            let format = excerpt(sparsity["format"].as_str().unwrap_or("unknown"));
            return Err(unsupported(&format!("sparsity, in the format `{format}`")));
        } else if is_set(&settings["moe_sparsity_config"]) {
            return Err(unsupported("sparsity among its experts (`moe_sparsity_config`)"));
        } else if is_set(&settings["transform_config"]) {
            return Err(unsupported("transforms such as rotations (`transform_config`)"));
        }
        let (mut groups, mut targets) = (Vec::new(), Targets::default());
        let listed = &settings["config_groups"];
        if !listed.is_null() && !listed.is_object() {
            return Err(invalid("`config_groups` is not an object"));
        }
        for (name, group) in listed.as_object().into_iter().flatten() {
            let at_group = |error: Error| error.at(format!("the group `{}`", excerpt(name)));
            if let Some(parsed) =
                Group::parse(name, group, &settings["format"]).map_err(at_group)?
            {
                targets.add(groups.len(), &group["targets"]);
                groups.push(parsed);
            }
        }
        Ok(Self { groups, targets })
    }

    pub(super) fn weight<'a>(
        &self,
        name: &'a str,
        tensor: &Tensor,
        stored: &mut Stored,
    ) -> Result<Option<(&'a str, Weight)>> {
        let (name, is_packed) = name.strip_suffix("_packed").map_or((name, false), |it| (it, true));
        let is_narrow = is_float_code(tensor.dtype()) || tensor.dtype() == Dtype::I8;
        let is_weight = name.ends_with("weight") || name.ends_with("_proj");
        if !(is_weight && (is_packed || is_narrow)) || self.groups.is_empty() {
            return Ok(None);
        }
        let parts = Parts::take(name, tensor, is_packed, stored)?;
        Ok(Some((name, self.read_by_its_group(module_and_leaf(name).0, &parts)?)))
    }

    /// A checkpoint does not record its modules' classes, so several groups may be candidates. The
    /// shapes of the tensors then decide.
    fn read_by_its_group(&self, module: &str, parts: &Parts) -> Result<Weight> {
        let (mut of_zero_points, mut of_shapes, mut of_types) = (None, None, None);
        for candidates in self.targets.candidates(module, self.groups.len()) {
            let mut found = Vec::new();
            for group in candidates.into_iter().map(|it| &self.groups[it]) {
                let Some(codes) = or_note(group.codes(parts), &mut of_types) else { continue };
                let weight = or_note(group.weight(codes, parts), &mut of_shapes);
                let weight = weight.map(|it| group.add_zero_points(it, parts));
                let weight = weight.and_then(|it| or_note(it, &mut of_zero_points));
                found.extend(weight.map(|it| (&group.name, it)));
            }
            let layout = |it: &(_, Weight)| (it.1.codes, it.1.size, it.1.tile);
            if found.iter().any(|it| layout(it) != layout(&found[0])) {
                let groups = names(found.iter().map(|it| it.0));
                return Err(Error::bad_input(format!("it fits each of the groups {groups}"))
                    .with_hint(
                        "in `config.json`, add the module's name to its group's `targets`",
                    ));
            } else if let Some((_, weight)) = found.pop() {
                return Ok(weight);
            } else if of_zero_points.is_some() {
                break;
            }
        }
        // The group that came closest to fitting gives the most telling error.
        let error = of_zero_points.or(of_shapes).or(of_types);
        Err(error.unwrap_or_else(|| invalid("no group quantises weights")))
    }
}

/// The value. An error is kept in `first` instead, unless that already has one.
fn or_note<T>(result: Result<T>, first: &mut Option<Error>) -> Option<T> {
    result.map_err(|error| _ = first.get_or_insert(error)).ok()
}
