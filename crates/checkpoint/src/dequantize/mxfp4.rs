//! The method `mxfp4`, as in GPT-OSS: blocks of 32 4-bit floats that share a power of two.

use trainio_core::{Error, Result};

use super::fp8::MX_TILE;
use super::kernel::Codes;
use super::stored::Stored;
use super::weight::{Weight, misfit};
use crate::{Dtype, Tensor};

/// `X_blocks` is `[experts, out, in / 32, 16]` bytes, and the unquantised `X` is
/// `[experts, in, out]`.
pub(super) fn weight<'a>(
    name: &'a str,
    blocks: &Tensor,
    stored: &mut Stored,
) -> Result<Option<(&'a str, Weight)>> {
    let Some(name) = name.strip_suffix("_blocks") else { return Ok(None) };
    let (Dtype::U8, &[num_experts, rows, num_blocks, 16]) = (blocks.dtype(), blocks.shape()) else {
        return Err(Error::bad_input(format!(
            "it is {blocks}, but MXFP4 calls for uint8 [experts, rows, blocks, 16]"
        ))
        .with_hint("use the folder as transformers saved it"));
    };
    let scales = stored.require(format!("{name}_scales"))?;
    if ![Dtype::U8, Dtype::E8M0].contains(&scales.tensor.dtype()) {
        return Err(misfit(&scales, "exponent bytes"));
    }
    let shape = [num_experts, rows, num_blocks * 32];
    let weight = Weight::new((Codes::Float4, blocks), &shape, &scales, &[MX_TILE])?;
    Ok(Some((name, weight.transposed())))
}
