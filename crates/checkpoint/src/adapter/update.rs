//! The saved factors of one low-rank update, checked against the adapter's config.

use trainio_core::{Error, Result};

use super::config::Config;
use super::{LowRank, experts};
use crate::Tensor;

/// The key suffixes of one update, each with its index in [`Parts`].
const SUFFIXES: [(&str, usize); 7] = [
    (".lora_A.weight", 0),
    (".lora_embedding_A", 0),
    (".lora_B.weight", 1),
    (".lora_embedding_B", 1),
    (".lora_magnitude_vector", 2),
    (".lora_magnitude_vector.weight", 2),
    (".lora_B.bias", 3),
];

/// `A`, `B`, DoRA's magnitude and the bias, each with its key.
#[derive(Default)]
pub(super) struct Parts(pub [Option<(String, Tensor)>; 4]);

impl Parts {
    /// If `name` is that of a part, its module and its index.
    pub(super) fn split(name: &str) -> Option<(&str, usize)> {
        SUFFIXES.iter().find_map(|(end, at)| Some((name.strip_suffix(end)?, *at)))
    }

    /// The key of the first part, for error messages.
    pub(super) fn key(&self) -> &str {
        self.0.iter().flatten().next().map_or("", |it| &it.0)
    }

    pub(super) fn may_fit(&self, parameter: &Tensor) -> bool {
        let [Some((_, a)), Some((_, b)), ..] = self.0.clone() else { return false };
        let update = LowRank { a, b, scale: 1.0, magnitude: None };
        update.shape(false).is_some_and(|it| it == parameter.shape())
            || [false, true].into_iter().any(|it| experts::fits(&update, parameter, it))
    }
}

/// What an update applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Target {
    Linear,
    Embedding,
    /// A parameter with two axes in `target_parameters`, such as a router's weight.
    Matrix,
    /// A parameter with three axes in `target_parameters`.
    Experts,
}

#[derive(Clone)]
pub(super) struct Update {
    /// The stored name of its `lora_A` tensor, for error messages.
    pub key: String,
    pub low_rank: LowRank,
    pub bias: Option<Tensor>,
    pub target: Target,
    /// Whether the weight is stored as `[in, out]`. It is set once all updates are known.
    pub is_transposed: bool,
}

impl Update {
    /// The update of a module in `target_modules`.
    pub(super) fn of_module(module: &str, parts: &Parts, config: &Config) -> Result<Self> {
        let is_embedding = parts.key().ends_with("embedding_A");
        let target = if is_embedding { Target::Embedding } else { Target::Linear };
        let update = Self::new(module, parts, (target, 1), config)?;
        let is_tied_head = config.ensure_weight_tying && module.ends_with("lm_head");
        match config.excluding_field(module).filter(|_| !is_tied_head) {
            Some(field) => Err(disagrees(field, format!("PEFT would ignore `{}`", update.key))),
            None => Ok(update),
        }
    }

    /// The update of a parameter in `target_parameters`.
    pub(super) fn of_parameter(
        (name, parameter): (&str, &Tensor),
        parts: &Parts,
        config: &Config,
    ) -> Result<Self> {
        if config.use_dora || config.lora_bias {
            let field = if config.use_dora { "use_dora" } else { "lora_bias" };
            return Err(disagrees(field, format!("PEFT cannot use it on the parameter `{name}`")));
        }
        match *parameter.shape() {
            [num_experts, _, _] => Self::new(name, parts, (Target::Experts, num_experts), config),
            _ => Self::new(name, parts, (Target::Matrix, 1), config),
        }
    }

    /// `name` is what `rank_pattern` is matched with.
    fn new(
        name: &str,
        parts: &Parts,
        (target, num_experts): (Target, u64),
        config: &Config,
    ) -> Result<Self> {
        let [a, b, magnitude, bias] = parts.0.clone();
        let lacks = |what: &str| Error::bad_input(format!("`{name}` lacks its {what}"));
        let ((key, a), (_, b)) =
            (a.ok_or_else(|| lacks("`lora_A`"))?, b.ok_or_else(|| lacks("`lora_B`"))?);
        let (rank, scale) = config.rank_and_scale(name);
        if a.shape().len() != 2 || b.shape().len() != 2 {
            return Err(Error::unsupported(format!(
                "`{key}` is {a}, and only matrices are merged"
            ))
            .with_hint("merge adapters of convolutions with PEFT"));
        } else if Some(a.shape()[0]) != rank.checked_mul(num_experts) {
            let each = match target {
                Target::Experts => format!(" for each of {num_experts} experts"),
                _ => String::new(),
            };
            let cause = format!("`{key}` has rank {}, not {rank}{each}", a.shape()[0]);
            return Err(disagrees("r` or `rank_pattern", cause));
        }
        let optional = |field, is_on: bool, part: Option<(String, Tensor)>| match (is_on, part) {
            (true, None) => Err(disagrees(field, format!("`{name}` has no tensor for it"))),
            (false, Some((key, _))) => Err(disagrees(field, format!("PEFT would ignore `{key}`"))),
            (_, part) => Ok(part.map(|it| it.1)),
        };
        let magnitude = optional("use_dora", config.use_dora, magnitude)?;
        let bias = optional("lora_bias", config.lora_bias && target == Target::Linear, bias)?;
        let low_rank = LowRank { a, b, scale, magnitude };
        Ok(Self { key, low_rank, bias, target, is_transposed: false })
    }
}

pub(super) fn disagrees(field: &str, cause: String) -> Error {
    Error::bad_input(format!(
        "the adapter's config disagrees with its tensors in `{field}`: {cause}"
    ))
    .with_hint("the two files may be from different saves")
}
