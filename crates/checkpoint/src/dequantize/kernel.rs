//! The arithmetic of dequantising a row, in plain loops that the compiler vectorises.
//!
//! The tiles' scales are first spread out to one for each column. The loops then run along the
//! whole row, however narrow its tiles are.

use std::ops::Range;

use trainio_cpu::vectorized;

use crate::Dtype;
use crate::numbers::{self, BATCH};

/// How a weight's values are stored. Where a byte has two codes, its low half comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Codes {
    /// Floats of this 8-bit type.
    Float8(Dtype),
    /// E2M1 floats: 0, ½, 1, 1½, 2, 3, 4 and 6, with a sign.
    Float4,
    Signed8,
    /// Integers plus 128.
    Offset8,
    /// Integers plus 8.
    Offset4,
}

impl Codes {
    pub(super) fn bits(self) -> u64 {
        if matches!(self, Self::Float4 | Self::Offset4) { 4 } else { 8 }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Float8(_) => "FP8",
            Self::Float4 => "FP4",
            Self::Signed8 | Self::Offset8 => "INT8",
            Self::Offset4 => "INT4",
        }
    }

    /// What a decoded 1 stands for, which the scales must include. FP4 is decoded in halves, so
    /// that MXFP4's largest scale of 2^128 fits a float32.
    pub(super) fn unit(self) -> f64 {
        if self == Self::Float4 { 0.5 } else { 1.0 }
    }
}

/// Scales are spread this many columns at a time.
const LANES: usize = 16;

/// Dequantises the same columns of one row after another.
pub(super) struct Kernel {
    codes: Codes,
    to: Dtype,
    columns: Range<u64>,
    tile_width: u64,
    /// The number of codes in a row's bytes before the first column.
    num_skipped: usize,
    /// The value of each byte, for the 8-bit floats other than E4M3.
    table: Vec<f32>,
    scales: Vec<f32>,
    zero_points: Vec<f32>,
    /// A row's 4-bit codes, each in a byte.
    unpacked: Vec<[u8; 2]>,
    values: [f32; BATCH],
    pub num_overflows: u64,
}

impl Kernel {
    pub(super) fn new(
        codes: Codes,
        to: Dtype,
        columns: Range<u64>,
        tile_width: u64,
        num_skipped: usize,
    ) -> Self {
        let mut table = Vec::new();
        if let Codes::Float8(dtype) = codes
            && dtype != Dtype::E4M3
        {
            table.resize(256, 0.0);
            numbers::widen(dtype, &Vec::from_iter(0..=u8::MAX), &mut table);
        }
        let (scales, zero_points, unpacked) = Default::default();
        Self {
            codes,
            to,
            columns,
            tile_width,
            num_skipped,
            table,
            scales,
            zero_points,
            unpacked,
            values: [0.0; BATCH],
            num_overflows: 0,
        }
    }

    /// Sets the scale and zero point of each tile that the next rows cross. A NaN among them must
    /// have no payload.
    pub(super) fn set_tiles(&mut self, scales: &[f32], zero_points: Option<&[f32]>) {
        vectorized(
            #[inline(always)]
            || {
                spread(scales, &self.columns, self.tile_width, &mut self.scales);
                if let Some(points) = zero_points {
                    spread(points, &self.columns, self.tile_width, &mut self.zero_points);
                }
            },
        );
    }

    pub(super) fn row(&mut self, stored: &[u8], out: &mut [u8]) {
        vectorized(
            #[inline(always)]
            || self.row_inlined(stored, out),
        );
    }

    #[inline(always)]
    fn row_inlined(&mut self, stored: &[u8], out: &mut [u8]) {
        let mut stored = stored;
        if self.codes.bits() == 4 {
            self.unpacked.resize(stored.len(), [0; 2]);
            map(stored, &mut self.unpacked, |it| {
                ((u16::from(it) << 4 | u16::from(it)) & 0x0f0f).to_le_bytes()
            });
            stored = self.unpacked.as_flattened();
        }
        let width = self.to.size() as usize;
        for (out, start) in out.chunks_mut(BATCH * width).zip((0..).step_by(BATCH)) {
            let values = &mut self.values[..out.len() / width];
            decode(self.codes, &self.table, &stored[self.num_skipped + start..], values);
            if let Some(points) = self.zero_points.get(start..) {
                values.iter_mut().zip(points).for_each(|(value, point)| *value -= point);
            }
            let scales = &self.scales[start..];
            if self.to == Dtype::BF16 {
                let all = out.as_chunks_mut().0.iter_mut().zip(&*values).zip(scales);
                all.for_each(|((out, value), scale)| *out = to_bfloat16(value * scale));
                continue;
            }
            values.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
            numbers::narrow(self.to, values, out);
            if self.to == Dtype::F16 {
                // 65,520 is halfway from the largest float16 to the next power of two.
                let is_lost = |it: &f32| u32::from((it.abs() >= 65_520.0) & (it.abs() <= f32::MAX));
                self.num_overflows += u64::from(values.iter().map(is_lost).sum::<u32>());
            }
        }
    }
}

/// Gives each column the value of its tile. `out` has up to [`LANES`] more values, so that every
/// write has the same length.
#[inline(always)]
fn spread(of_tiles: &[f32], columns: &Range<u64>, tile_width: u64, out: &mut Vec<f32>) {
    let len = (columns.end - columns.start) as usize;
    out.resize(len + LANES, 0.0);
    let (mut start, mut end) = (0, (tile_width - columns.start % tile_width) as usize);
    for &value in of_tiles {
        while start < end.min(len) {
            out[start..start + LANES].copy_from_slice(&[value; LANES]);
            start += LANES;
        }
        (start, end) = (end, end + tile_width as usize);
    }
}

#[inline(always)]
fn map<T>(bytes: &[u8], out: &mut [T], convert: impl Fn(u8) -> T) {
    out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = convert(byte));
}

#[inline(always)]
fn decode(codes: Codes, table: &[f32], bytes: &[u8], out: &mut [f32]) {
    match codes {
        Codes::Float8(Dtype::E4M3) => map(bytes, out, |byte| {
            let nan = if byte & 0x7f == 0x7f { f32::NAN.to_bits() } else { 0 };
            f32::from_bits(minifloat::<4, 3, 7>(byte) | nan)
        }),
        Codes::Float8(_) => map(bytes, out, |byte| table[usize::from(byte)]),
        // A bias of 0 in place of E2M1's 1 doubles the value; see `Codes::unit`.
        Codes::Float4 => map(bytes, out, |code| f32::from_bits(minifloat::<2, 1, 0>(code))),
        Codes::Signed8 => map(bytes, out, |byte| f32::from(byte as i8)),
        Codes::Offset8 => map(bytes, out, |byte| f32::from(byte) - 128.0),
        Codes::Offset4 => map(bytes, out, |code| f32::from(code) - 8.0),
    }
}

/// The float32 bits of a small float that has a sign, and no infinity or NaN.
#[inline(always)]
fn minifloat<const EXPONENT_BITS: u32, const FRACTION_BITS: u32, const BIAS: u32>(code: u8) -> u32 {
    let (code, sign_bit) = (u32::from(code), EXPONENT_BITS + FRACTION_BITS);
    let fields = (code & ((1 << sign_bit) - 1)) << (23 - FRACTION_BITS);
    let as_normal = f32::from_bits(fields + ((127 - BIAS) << 23));
    // A subnormal has no leading 1 and the exponent of the smallest normal. This formula gives it
    // without a subnormal float32, which is slow, and gives too much for every other code.
    let as_subnormal = as_normal + as_normal - f32::from_bits((128 - BIAS) << 23);
    let size = if as_subnormal < as_normal { as_subnormal } else { as_normal };
    size.to_bits() | code >> sign_bit << 31
}

/// Rounds to nearest, with ties to even. A NaN stays one if its low 16 bits are zero.
#[inline(always)]
fn to_bfloat16(value: f32) -> [u8; 2] {
    let bits = value.to_bits();
    ((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes()
}
