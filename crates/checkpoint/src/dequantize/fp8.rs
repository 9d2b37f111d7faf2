//! The method `fp8`: 8-bit floats with a scale for each tile, as in DeepSeek-V3 and Qwen3, or with
//! one scale for a whole matrix, as in Mistral's models.

use serde_json::Value;
use trainio_core::Result;

use super::config;
use super::kernel::Codes;
use super::stored::{Stored, is_float_code};
use super::weight::{ALL, Weight, unpacked_shape};
use crate::{Dtype, Tensor};

/// The tile of the microscaling formats, MXFP4 and MXFP8.
pub(super) const MX_TILE: [u64; 2] = [1, 32];

#[derive(Clone, Debug)]
pub(super) struct Fp8 {
    /// The tiles that a weight may have. The first is the one that the config names.
    tiles: Vec<[u64; 2]>,
}

impl Fp8 {
    pub(super) fn parse(settings: &Value, default_tile: [u64; 2]) -> Result<Self> {
        const KEY: &str = "weight_block_size";
        // The tile is never inferred from the number of scales: 192 rows with 2 scales are tiles of
        // 128 and 64 rows, not of 96.
        let tiles = match settings.get(KEY) {
            None => vec![default_tile, [ALL, ALL], [1, ALL]],
            Some(Value::Null) => vec![[ALL, ALL], [1, ALL]],
            Some(_) => vec![config::tile(settings, KEY)?, [ALL, ALL]],
        };
        Ok(Self { tiles })
    }

    pub(super) fn weight<'a>(
        &self,
        name: &'a str,
        tensor: &Tensor,
        stored: &mut Stored,
    ) -> Result<Option<(&'a str, Weight)>> {
        let is_weight = name.ends_with("weight") || name.ends_with("_proj");
        let (codes, mut tiles) = match tensor.dtype() {
            // DeepSeek-V4's experts are MXFP4, in a model that is otherwise FP8.
            Dtype::I8 | Dtype::F4_PAIR if is_weight => (Codes::Float4, vec![MX_TILE]),
            dtype if is_float_code(dtype) && dtype != Dtype::F4_PAIR && !is_scale(name) => {
                (Codes::Float8(dtype), self.tiles.clone())
            }
            _ => return Ok(None),
        };
        // Despite its name, `scale_inv` multiplies, like the others.
        let mut spellings = vec![format!("{name}_scale_inv"), format!("{name}_scale")];
        if let Some(module) = name.strip_suffix(".weight") {
            spellings.extend([format!("{module}.scale"), format!("{module}.qscale_weight")]);
        }
        let (scales, shape) = (stored.require_one_of(spellings)?, unpacked_shape(codes, tensor));
        // Where one tile would span both, transformers gives the gate and the up projection of
        // stacked experts a scale each.
        if let [_, rows, _] = shape[..]
            && name.ends_with("gate_up_proj")
            && rows <= tiles[0][0]
            && rows % 2 == 0
        {
            tiles.push([rows / 2, tiles[0][1]]);
        }
        Ok(Some((name, Weight::new((codes, tensor), &shape, &scales, &tiles)?)))
    }
}

fn is_scale(name: &str) -> bool {
    ["scale", "scale_inv", "qscale_weight"].iter().any(|it| name.ends_with(it))
}
