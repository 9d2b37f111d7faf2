//! The frameworks that a model is imported for, and which models each can hold.

use serde::{Deserialize, Serialize};
use trainio_checkpoint::Dtype;
use trainio_core::{Result, choice};

use crate::family::Family;
use crate::megatron::args;
use crate::rule::{Conventions, Numbering};
use crate::spec::Spec;
use crate::{bridge, nemo};

/// A framework to import for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Framework {
    /// A NeMo 2 folder, with `weights/` and `context/`.
    #[default]
    Nemo,
    /// A Megatron-Bridge folder, with `iter_0000000/`.
    Bridge,
    /// A Megatron-LM folder, with `release/`.
    Megatron,
}

choice!(Framework);

impl Framework {
    /// How the framework stores this family's tensors.
    pub(crate) fn conventions(self, family: &Family) -> Conventions {
        let numbering = match family.bridge.numbering {
            // Megatron-LM builds a `HybridModel` only for blocks that do not come in pairs.
            Numbering::Blocks if self != Self::Bridge && !family.tensors.numbers_blocks => {
                Numbering::Layers
            }
            numbering => numbering,
        };
        let zero_centered_gamma = family.tensors.zero_centered_gamma;
        Conventions { rotary_interleaved: false, zero_centered_gamma, numbering }
    }

    /// Fails unless the framework can hold the model. The error names the frameworks that can.
    pub(crate) fn check_holds(self, family: &Family, spec: &Spec) -> Result<()> {
        self.describe(family, spec).map_err(|error| {
            let all = [Self::Bridge, Self::Megatron, Self::Nemo];
            let others = all.into_iter().filter(|other| other.describe(family, spec).is_ok());
            let flags: Vec<_> = others.map(|other| format!("`--to {other}`")).collect();
            if !flags.is_empty() {
                return error.with_hint(format!("import it with {}", flags.join(" or ")));
            }
            // No framework can, and Bridge comes closest, so its reason says what is wrong.
            match self == Self::Nemo && family.nemo.is_none() {
                true => Self::Bridge.describe(family, spec).err().unwrap_or(error),
                false => error,
            }
        })
    }

    fn describe(self, family: &Family, spec: &Spec) -> Result<()> {
        match self {
            Self::Nemo => nemo::describe(family, spec, Dtype::F32).map(drop),
            Self::Bridge => bridge::describe(family, spec, Dtype::F32, None).map(drop),
            Self::Megatron => args::write(spec, self.conventions(family), Dtype::F32).map(drop),
        }
    }
}
