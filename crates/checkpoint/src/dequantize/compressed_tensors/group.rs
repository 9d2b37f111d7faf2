//! One of compressed-tensors' `config_groups`, and how it stores a weight.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::dequantize::config::{self, invalid, is_set, unsupported};
use crate::dequantize::kernel::Codes;
use crate::dequantize::stored::{Part, Stored, is_float_code, missing};
use crate::dequantize::weight::{ALL, Weight, misfit, unpacked_shape};
use crate::{Dtype, Tensor};

/// In each of these formats, the names and types of the tensors say how the codes are stored.
const FORMATS: [&str; 9] = [
    "dense",
    "mixed-precision",
    "naive-quantized",
    "int-quantized",
    "float-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
];

#[derive(Clone, Debug)]
pub(super) struct Group {
    pub name: String,
    is_float: bool,
    bits: u64,
    is_symmetric: bool,
    tile: [u64; 2],
    has_global_scale: bool,
}

/// The stored tensors of one weight.
pub(super) struct Parts<'a> {
    name: &'a str,
    codes: &'a Tensor,
    is_packed: bool,
    scales: Part,
    zero_points: Option<Part>,
    global_scale: Option<Part>,
    shape: Option<Part>,
}

impl<'a> Parts<'a> {
    pub(super) fn take(
        name: &'a str,
        codes: &'a Tensor,
        is_packed: bool,
        stored: &mut Stored,
    ) -> Result<Self> {
        let scales = stored.require(format!("{name}_scale"))?;
        let [zero_points, global_scale, shape] =
            ["zero_point", "global_scale", "shape"].map(|it| stored.take(format!("{name}_{it}")));
        Ok(Self { name, codes, is_packed, scales, zero_points, global_scale, shape })
    }

    /// The shape in `weight_shape`. The codes alone do not give it, since their rows are padded.
    fn recorded_shape(&self, codes: Codes) -> Result<Vec<u64>> {
        let part = self.shape.as_ref().ok_or_else(|| missing(&format!("{}_shape", self.name)))?;
        let stored = self.codes.shape();
        if part.tensor.shape() != [stored.len() as u64]
            || !part.tensor.dtype().name().contains("int")
        {
            return Err(misfit(part, &format!("{} integers", stored.len())));
        }
        let shape = Vec::from_iter(part.tensor.values()?.into_iter().map(|it| it as u64));
        let mut packed = shape.clone();
        packed.last_mut().into_iter().for_each(|it| *it = it.div_ceil(32 / codes.bits()));
        if packed != stored {
            let (name, kind) = (excerpt(&part.name), codes.name());
            return Err(Error::bad_input(format!(
                "it has the shape {stored:?}, but `{name}` is {shape:?}, which in {kind} packs \
                 into {packed:?}"
            ))
            .with_hint("check that `config.json` and the weights are from the same save"));
        }
        Ok(shape)
    }
}

impl Group {
    /// `None` if the group leaves weights alone. `format` is that of the whole model.
    pub(super) fn parse(name: &str, group: &Value, format: &Value) -> Result<Option<Self>> {
        let weights = &group["weights"];
        if !group.is_object() || !weights.is_object() && !weights.is_null() {
            return Err(invalid("it does not spell out its `weights`"));
        } else if weights.is_null() {
            return Ok(None);
        }
        let format = group["format"].as_str().or(format.as_str()).unwrap_or(FORMATS[0]);
        if !FORMATS.contains(&format) {
            return Err(unsupported(&format!("the format `{}`", excerpt(format))));
        }
        let word = |key: &str| weights[key].as_str().map(str::to_lowercase);
        // Ordering by `weight` only steers the calibration, and leaves the columns in place.
        if is_set(&weights["actorder"])
            && !matches!(word("actorder").as_deref(), Some("weight" | "static"))
        {
            return Err(unsupported("reordered groups (`actorder`, `g_idx`)"));
        }
        let bits = match &weights["num_bits"] {
            Value::Null => 8,
            bits => bits.as_u64().ok_or_else(|| invalid("`num_bits` is not an integer"))?,
        };
        let is_float = match (word("type").as_deref().unwrap_or("int"), bits) {
            (kind @ ("int" | "float"), 4 | 8) => kind == "float",
            (kind, _) => {
                return Err(unsupported(&format!("{bits}-bit codes of type `{}`", excerpt(kind))));
            }
        };
        let is_symmetric = match weights["symmetric"] {
            Value::Null => true,
            Value::Bool(flag) => flag,
            _ => return Err(invalid("`symmetric` is neither true nor false")),
        };
        let (strategy, group_size) = (word("strategy"), weights["group_size"].as_i64());
        let tile = match (strategy.as_deref(), group_size) {
            (Some("tensor"), _) | (None, None) => [ALL, ALL],
            (Some("channel"), _) | (None, Some(-1)) => [1, ALL],
            (Some("block"), _) => config::tile(weights, "block_structure")?,
            (Some("group" | "tensor_group") | None, Some(size @ 1..)) => [1, size as u64],
            (Some("group" | "tensor_group") | None, _) => {
                return Err(invalid("`group_size` is not a positive integer"));
            }
            (Some(other), _) => {
                return Err(unsupported(&format!("the strategy `{}`", excerpt(other))));
            }
        };
        let has_global_scale = strategy.as_deref() == Some("tensor_group");
        Ok(Some(Self { name: name.into(), is_float, bits, is_symmetric, tile, has_global_scale }))
    }

    /// How the codes are stored. Fails if this group would have stored them in another type.
    pub(super) fn codes(&self, parts: &Parts) -> Result<Codes> {
        let stored = parts.codes;
        Ok(match (self.is_float, self.bits, parts.is_packed, stored.dtype()) {
            (false, 4, true, Dtype::I32) => Codes::Offset4,
            (false, 8, true, Dtype::I32) => Codes::Offset8,
            (false, _, false, Dtype::I8) => Codes::Signed8,
            (true, 4, true, Dtype::U8 | Dtype::F4_PAIR) => Codes::Float4,
            (true, 8, false, dtype) if is_float_code(dtype) && dtype != Dtype::F4_PAIR => {
                Codes::Float8(dtype)
            }
            _ => {
                let (group, bits) = (excerpt(&self.name), self.bits);
                let kind = if self.is_float { "floats" } else { "integers" };
                return Err(Error::bad_input(format!(
                    "it is {stored}, but the group `{group}` has {bits}-bit {kind}"
                ))
                .with_hint("check that `config.json` and the weights are from the same save"));
            }
        })
    }

    /// The weight without its zero points. Fails if this group would have stored other shapes.
    pub(super) fn weight(&self, codes: Codes, parts: &Parts) -> Result<Weight> {
        let stored = parts.codes;
        let shape = match codes {
            Codes::Offset4 | Codes::Offset8 => parts.recorded_shape(codes)?,
            _ => unpacked_shape(codes, stored),
        };
        let weight = Weight::new((codes, stored), &shape, &parts.scales, &[self.tile])?;
        match (&parts.global_scale, self.has_global_scale) {
            (Some(part), true) => weight.with_divisor(part),
            (Some(part), false) => Err(misfit(part, "no global scale")),
            (None, true) => Err(missing(&format!("{}_global_scale", parts.name))),
            (None, false) => Ok(weight),
        }
    }

    /// Early versions also stored the zero points of symmetric weights, and loaders apply them.
    pub(super) fn add_zero_points(&self, weight: Weight, parts: &Parts) -> Result<Weight> {
        match &parts.zero_points {
            Some(_) if weight.codes == Codes::Float4 => Err(unsupported("zero points in FP4")),
            Some(part) => weight.with_zero_points(part),
            None if self.is_symmetric => Ok(weight),
            None => Err(missing(&format!("{}_zero_point", parts.name))),
        }
    }
}
