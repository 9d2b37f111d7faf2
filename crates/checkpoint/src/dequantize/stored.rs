//! Keeps track of which stored tensors belong to a weight, and judges those that belong to none.

use std::collections::HashMap;

use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use super::config::{unsupported, unsupported_method};
use crate::cast::module_and_leaf;
use crate::{Dtype, Tensor};

/// The endings of tensors that are part of a weight, each with the ending of that weight.
const PARTS: [(&str, &str); 8] = [
    ("_scale_inv", ""),
    ("qscale_weight", "weight"),
    ("weight_scale", "weight"),
    ("weight_global_scale", "weight"),
    ("weight_zero_point", "weight"),
    ("weight_shape", "weight"),
    ("_proj_scale", "_proj"),
    ("_proj_scales", "_proj"),
];
/// Endings that only other schemes use, each with the scheme's `quant_method`.
const OF_OTHER_SCHEMES: [(&str, &str); 5] = [
    ("weight_scale_2", "modelopt"),
    ("_quantizer._amax", "modelopt"),
    ("weight.absmax", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".W_q", "hqq"),
];
/// The endings of integer tensors that hold a weight's codes.
const CODES: [&str; 4] = ["weight", "_packed", "_blocks", "_proj"];

/// The tensors by name, each with whether a weight has taken it.
pub(super) struct Stored<'a>(HashMap<&'a str, (&'a Tensor, bool)>);

/// A tensor that a weight has taken, and its name.
#[derive(Clone)]
pub(super) struct Part {
    pub name: String,
    pub tensor: Tensor,
}

impl<'a> Stored<'a> {
    pub(super) fn new(tensors: &'a [(String, Tensor)]) -> Self {
        Self(tensors.iter().map(|(name, tensor)| (name.as_str(), (tensor, false))).collect())
    }

    pub(super) fn take(&mut self, name: String) -> Option<Part> {
        let (tensor, is_taken) = self.0.get_mut(name.as_str())?;
        *is_taken = true;
        Some(Part { name, tensor: tensor.clone() })
    }

    /// Takes a tensor that the weight cannot do without.
    pub(super) fn require(&mut self, name: String) -> Result<Part> {
        self.take(name.clone()).ok_or_else(|| missing(&name))
    }

    /// Takes the one tensor that has any of these names. The first name is the usual one.
    pub(super) fn require_one_of(&mut self, spellings: Vec<String>) -> Result<Part> {
        let usual = spellings[0].clone();
        let mut found: Vec<_> = spellings.into_iter().filter_map(|it| self.take(it)).collect();
        if found.len() > 1 {
            let both = names(found.iter().map(|it| &it.name));
            return Err(Error::bad_input(format!("it has more than one scale: {both}"))
                .with_hint("remove the one that does not belong to it"));
        }
        found.pop().ok_or_else(|| missing(&usual))
    }

    pub(super) fn is_taken(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|it| it.1)
    }

    /// Refuses a weight that is stored twice, as `weight_packed` and as `weight`.
    pub(super) fn refuse_clash(&self, name: &str, new_name: &str) -> Result<()> {
        if name == new_name || !self.0.contains_key(new_name) {
            return Ok(());
        }
        Err(Error::bad_input(format!("one weight is stored twice: {}", names([name, new_name])))
            .with_hint("check that the shards are all from the same save"))
    }

    /// Whether the tensor only serves to quantise a layer's inputs, its outputs or the KV cache.
    pub(super) fn is_for_activations(&self, name: &str) -> bool {
        let (module, leaf) = module_and_leaf(name);
        let endings = ["_global_scale", "_scale", "_zero_point"];
        match endings.iter().find_map(|it| leaf.strip_suffix(it)) {
            Some("input" | "output") => ["weight", "weight_packed"]
                .iter()
                .any(|weight| self.0.contains_key(format!("{module}.{weight}").as_str())),
            Some("q" | "k" | "v" | "kv" | "prob") => {
                module.contains("attn") || module.contains("attention")
            }
            Some(of) => of == "activation" || of.ends_with("_proj_activation"),
            None => leaf == "qscale_act",
        }
    }

    /// Refuses a tensor that no weight has taken, if it is quantised or is part of a weight.
    pub(super) fn refuse_leftover(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let (shown, dtype) = (excerpt(name), tensor.dtype());
        if let Some(error) = of_another_scheme(name) {
            return Err(error);
        }
        let weight = |(own, of): &(&str, &str)| Some(format!("{}{of}", name.strip_suffix(own)?));
        if let Some(weight) = PARTS.iter().find_map(weight) {
            let cause = match self.0.get(weight.as_str()) {
                Some((it, _)) if it.dtype().is_wide_float() => format!("is already {}", it.dtype()),
                Some((it, _)) => format!("is {} and has no use for it in this scheme", it.dtype()),
                None => "is missing".into(),
            };
            let weight = excerpt(&weight);
            return Err(Error::bad_input(format!(
                "`{shown}` belongs to `{weight}`, which {cause}"
            ))
            .with_hint("use the folder as its quantiser saved it, with compressed weights"));
        }
        if holds_codes(name, dtype) {
            return Err(Error::bad_input(format!(
                "`{shown}` is {dtype}, and the config's quantisation does not account for it"
            ))
            .with_hint("check that `config.json` and the weights are from the same save"));
        }
        Ok(())
    }
}

/// Refuses the tensors of a model whose config names no quantisation, if any of them is quantised.
pub(crate) fn refuse_quantised(tensors: &[(String, Tensor)]) -> Result<()> {
    if let Some(error) = tensors.iter().find_map(|it| of_another_scheme(&it.0)) {
        return Err(error);
    }
    let Some((name, tensor)) = tensors.iter().find(|it| holds_codes(&it.0, it.1.dtype())) else {
        return Ok(());
    };
    let (name, dtype) = (excerpt(name), tensor.dtype());
    Err(Error::bad_input(format!(
        "`{name}` is {dtype}, but no `quantization_config` says how it is quantised"
    ))
    .with_hint("put the model's own `config.json` beside its weights"))
}

fn of_another_scheme(name: &str) -> Option<Error> {
    let error = match OF_OTHER_SCHEMES.iter().find(|it| name.ends_with(it.0)) {
        Some((_, method)) => unsupported_method(method),
        None if name.ends_with(".qweight") => unsupported("GPTQ or AWQ"),
        None if name.ends_with("g_idx") => unsupported("reordered groups (`g_idx`)"),
        None => return None,
    };
    Some(error.at(format!("`{}`", excerpt(name))))
}

/// Whether the type is a float of 8 bits or fewer that holds weights. E8M0 holds only scales.
pub(super) fn is_float_code(dtype: Dtype) -> bool {
    dtype.name().starts_with("float") && !dtype.is_wide_float() && dtype != Dtype::E8M0
}

fn holds_codes(name: &str, dtype: Dtype) -> bool {
    let is_integer = dtype.name().contains("int") && dtype.size() < 8;
    is_float_code(dtype)
        || dtype == Dtype::E8M0
        || is_integer && CODES.iter().any(|it| name.ends_with(it))
}

pub(super) fn missing(name: &str) -> Error {
    Error::bad_input(format!("it is quantised, but `{}` is missing", excerpt(name)))
        .with_hint("copy or download the whole folder")
}
