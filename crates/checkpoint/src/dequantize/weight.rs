//! A quantised weight as it is stored, whatever the scheme: codes, and a scale for each tile.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use super::kernel::Codes;
use super::matrix::{Matrix, ZeroPoints};
use super::stored::Part;
use crate::{Dtype, Tensor};

/// A tile that spans all rows or all columns has this size on that axis.
pub(super) const ALL: u64 = u64::MAX;
/// Each expert becomes a tensor of its own, so a stack must not claim any number of them.
const MAX_EXPERTS: u64 = 1 << 16;

/// A matrix, or a stack of experts' matrices. Each value is
/// `(code - zero point) × (scale ÷ divisor)`.
pub(super) struct Weight {
    pub codes: Codes,
    stored: Tensor,
    num_experts: Option<u64>,
    /// The rows and columns of one matrix, and of one tile.
    pub size: [u64; 2],
    pub tile: [u64; 2],
    scales: Tensor,
    zero_points: Option<ZeroPoints>,
    divisor: Option<Tensor>,
    is_transposed: bool,
}

impl Weight {
    /// `shape` is that of the values in `stored`. The first of `tiles` that `scales` fits is used.
    pub(super) fn new(
        (codes, stored): (Codes, &Tensor),
        shape: &[u64],
        scales: &Part,
        tiles: &[[u64; 2]],
    ) -> Result<Self> {
        let (num_experts, size) = match *shape {
            _ if shape.contains(&0) => return Err(not_a_matrix(stored)),
            [rows, columns] => (None, [rows, columns]),
            [count, rows, columns] if count <= MAX_EXPERTS => (Some(count), [rows, columns]),
            _ => return Err(not_a_matrix(stored)),
        };
        let dtype = scales.tensor.dtype();
        if !dtype.is_wide_float() && ![Dtype::U8, Dtype::E8M0, Dtype::E4M3].contains(&dtype) {
            return Err(misfit(scales, "floats or exponent bytes"));
        }
        let tile = tiles.iter().find(|it| fits(&scales.tensor, num_experts, grid(size, **it)));
        let tile = tile.ok_or_else(|| {
            let expected = Vec::from_iter(num_experts.into_iter().chain(grid(size, tiles[0])));
            misfit(scales, &format!("the shape {expected:?} for a weight of {shape:?}"))
        })?;
        Ok(Self {
            codes,
            stored: stored.clone(),
            num_experts,
            size,
            tile: [tile[0].min(size[0]), tile[1].min(size[1])],
            scales: scales.tensor.clone(),
            zero_points: None,
            divisor: None,
            is_transposed: false,
        })
    }

    /// Adds a zero point for each tile. In int32 they are packed like the codes, but along rows.
    pub(super) fn with_zero_points(self, part: &Part) -> Result<Self> {
        let (tensor, [mut rows, columns]) = (part.tensor.clone(), grid(self.size, self.tile));
        let bits_per_point = match (tensor.dtype(), self.codes) {
            (Dtype::I32, Codes::Offset4 | Codes::Offset8) => Some(self.codes.bits()),
            (dtype, _) if [Dtype::I8, Dtype::E4M3].contains(&dtype) => None,
            (dtype, _) if dtype.is_wide_float() => None,
            _ => return Err(misfit(part, "zero points of the weight's type")),
        };
        rows = bits_per_point.map_or(rows, |bits| rows.div_ceil(32 / bits));
        if !fits(&tensor, self.num_experts, [rows, columns]) {
            return Err(misfit(part, &format!("the shape {:?}", [rows, columns])));
        }
        Ok(Self { zero_points: Some(ZeroPoints { tensor, bits_per_point }), ..self })
    }

    /// Adds the number that all scales of a matrix are divided by.
    pub(super) fn with_divisor(self, part: &Part) -> Result<Self> {
        match part.tensor.dtype().is_wide_float() && fits(&part.tensor, self.num_experts, [1, 1]) {
            true => Ok(Self { divisor: Some(part.tensor.clone()), ..self }),
            false => Err(misfit(part, "one float")),
        }
    }

    /// Marks that the unquantised model stores each matrix transposed.
    pub(super) fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    pub(super) fn lazy(&self, to: Dtype, num_overflows: &Arc<AtomicU64>) -> Result<Tensor> {
        let matrix = |expert: Option<u64>| {
            let own = |tensor: &Tensor| match expert {
                Some(expert) if tensor.region().volume() > 1 => tensor.at(expert),
                _ => Ok(tensor.clone()),
            };
            let zero_points = self
                .zero_points
                .as_ref()
                .map(|it| own(&it.tensor).map(|tensor| ZeroPoints { tensor, ..*it }));
            let matrix = Matrix {
                codes: self.codes,
                stored: expert.map_or_else(|| Ok(self.stored.clone()), |it| self.stored.at(it))?,
                tile: self.tile,
                scales: own(&self.scales)?,
                zero_points: zero_points.transpose()?,
                divisor: self.divisor.as_ref().map(own).transpose()?,
                to,
                num_overflows: num_overflows.clone(),
            };
            let matrix = Tensor::new(to, &self.size, matrix)?;
            if self.is_transposed { matrix.transposed() } else { Ok(matrix) }
        };
        match self.num_experts {
            Some(count) => {
                Tensor::stack((0..count).map(Some).map(matrix).collect::<Result<Vec<_>>>()?)
            }
            None => matrix(None),
        }
    }
}

/// The shape of the values in `stored`, if its last axis is packed with codes and has no padding.
pub(super) fn unpacked_shape(codes: Codes, stored: &Tensor) -> Vec<u64> {
    let mut shape = stored.shape().to_vec();
    if let Some(columns) = shape.last_mut() {
        *columns *= stored.dtype().size() * 8 / codes.bits();
    }
    shape
}

/// The number of tiles along each axis. The last tile may be partial.
fn grid(size: [u64; 2], tile: [u64; 2]) -> [u64; 2] {
    [size[0].div_ceil(tile[0]), size[1].div_ceil(tile[1])]
}

/// Whether `tensor` has a value for each tile. It may lack trailing axes of length one, and all
/// experts may share a single value.
fn fits(tensor: &Tensor, num_experts: Option<u64>, grid: [u64; 2]) -> bool {
    let expected = Vec::from_iter(num_experts.into_iter().chain(grid));
    let is_single = grid == [1, 1] && tensor.region().volume() == 1;
    is_single
        || expected.strip_prefix(tensor.shape()).is_some_and(|rest| rest.iter().all(|&it| it == 1))
}

pub(super) fn misfit(part: &Part, expected: &str) -> Error {
    let (name, found) = (excerpt(&part.name), &part.tensor);
    Error::bad_input(format!("`{name}` is {found}, but the config calls for {expected}"))
        .with_hint("check that `config.json` and the weights are from the same save")
}

fn not_a_matrix(stored: &Tensor) -> Error {
    Error::unsupported(format!("it is {stored}, which is neither a matrix nor a stack of experts"))
        .with_hint("dequantise the model with the program that quantised it")
}
