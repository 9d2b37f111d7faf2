//! Turns the quantised weights of a Hugging Face model back into floats, as they are read.
//!
//! Each scheme's module finds the tensors that make up a weight, and describes them as a
//! [`Weight`]: codes, with a scale for each tile. One lazy tensor then reads them all.

mod compressed_tensors;
mod config;
mod fp8;
mod kernel;
mod matrix;
mod mxfp4;
mod stored;
#[cfg(test)]
mod tests;
mod weight;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use self::compressed_tensors::CompressedTensors;
use self::fp8::Fp8;
use self::stored::Stored;
pub(crate) use self::stored::refuse_quantised;
use self::weight::Weight;
use crate::{Dtype, Tensor, cast};

/// How a model's weights are quantised, according to its `config.json`.
#[derive(Clone, Debug)]
pub struct Quantisation {
    scheme: Scheme,
    num_overflows: Arc<AtomicU64>,
}

#[derive(Clone, Debug)]
enum Scheme {
    Fp8(Fp8),
    Mxfp4,
    CompressedTensors(CompressedTensors),
}

/// What [`Quantisation::dequantize`] gives.
#[derive(Clone, Debug)]
pub struct Dequantized {
    /// Lazy tensors, with the names and shapes that the unquantised model's folder has.
    pub tensors: Vec<(String, Tensor)>,
    /// A sentence that tells the user what was done.
    pub note: String,
    /// The tensors that only a quantised model uses, such as the scales of activations.
    pub left_out: Vec<String>,
}

impl Quantisation {
    /// Reads `quantization_config`, at the top of `config` or in a part such as `text_config`.
    /// `None` if there is none. A scheme that cannot be dequantised is an error that names it.
    pub fn of(config: &Value) -> Result<Option<Self>> {
        let schemes = config::find(config).into_iter().map(Scheme::parse);
        let first = schemes.collect::<Result<Vec<_>>>()?.into_iter().next();
        Ok(first.map(|scheme| Self { scheme, num_overflows: Arc::default() }))
    }

    /// Counts in `num_overflows` the values that are too large for float16, as they are read.
    pub fn counting_overflows(self, num_overflows: &Arc<AtomicU64>) -> Self {
        Self { num_overflows: num_overflows.clone(), ..self }
    }

    /// Replaces each quantised weight and its scales with one lazy tensor, and takes the
    /// quantisation out of `config`. `tensors` are all the model's, under their stored names.
    ///
    /// A value is computed in float32 and rounded once to `to`, which by default is the config's
    /// dtype. As in a cast, a weight that the model runs in float32 gets that type. Tensors that
    /// were not quantised are untouched. It is an error if anything quantised is left over.
    pub fn dequantize(
        &self,
        tensors: Vec<(String, Tensor)>,
        config: &mut Value,
        to: Option<Dtype>,
    ) -> Result<Dequantized> {
        let to = to.unwrap_or_else(|| config::dtype(config, &tensors));
        if !to.is_wide_float() {
            return Err(Error::usage(format!("cannot dequantise to {to}"))
                .with_hint("choose bf16, fp16, fp32 or fp64"));
        }
        let (mut stored, mut kinds) = (Stored::new(&tensors), BTreeSet::new());
        let runs_in_float32 = cast::runs_in_float32(to, config, &tensors);
        let mut weights = Vec::with_capacity(tensors.len());
        for (name, codes) in &tensors {
            let at_name = |error: Error| error.at(format!("`{}`", excerpt(name)));
            let found = self.scheme.weight(name, codes, &mut stored).map_err(at_name)?;
            weights.push(match found {
                Some((new_name, weight)) => {
                    stored.refuse_clash(name, new_name)?;
                    kinds.insert(weight.codes.name());
                    let dtype = if runs_in_float32(new_name) { Dtype::F32 } else { to };
                    Some((new_name, weight.lazy(dtype, &self.num_overflows).map_err(at_name)?))
                }
                None => None,
            });
        }
        let (mut kept, mut left_out) = (Vec::new(), Vec::new());
        for ((name, tensor), weight) in tensors.iter().zip(weights) {
            match weight {
                Some((name, weight)) => kept.push((name.to_owned(), weight)),
                None if stored.is_taken(name) => {}
                None if stored.is_for_activations(name) => left_out.push(name.clone()),
                None => {
                    stored.refuse_leftover(name, tensor)?;
                    kept.push((name.clone(), tensor.clone()));
                }
            }
        }
        let note = match Vec::from_iter(kinds).join(", ") {
            none if none.is_empty() => {
                "the config names a quantisation, but no weight has it".into()
            }
            kinds => format!("the quantised weights ({kinds}) were dequantised to {to}"),
        };
        config::mend(config, to);
        Ok(Dequantized { tensors: kept, note, left_out })
    }
}

impl Scheme {
    fn parse(settings: &Value) -> Result<Self> {
        match config::method(settings)?.as_str() {
            "fp8" => Fp8::parse(settings, [128, 128]).map(Self::Fp8),
            "mxfp8" => Fp8::parse(settings, fp8::MX_TILE).map(Self::Fp8),
            "mxfp4" => Ok(Self::Mxfp4),
            "compressed-tensors" => CompressedTensors::parse(settings).map(Self::CompressedTensors),
            other => Err(config::unsupported_method(other)),
        }
    }

    /// If the tensor `name` holds a weight's codes, that weight and its unquantised name.
    fn weight<'a>(
        &self,
        name: &'a str,
        codes: &Tensor,
        stored: &mut Stored,
    ) -> Result<Option<(&'a str, Weight)>> {
        match self {
            Self::Fp8(scheme) => scheme.weight(name, codes, stored),
            Self::Mxfp4 => mxfp4::weight(name, codes, stored),
            Self::CompressedTensors(scheme) => scheme.weight(name, codes, stored),
        }
    }
}
