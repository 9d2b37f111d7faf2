//! Elements as numbers: casts with torch's rounding, and values for comparing and checking.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::Dtype;

/// Elements are converted this many at a time, so that the buffers stay in the L1 cache.
pub(crate) const BATCH: usize = 1024;

#[inline(always)]
fn each<const N: usize, T>(bytes: &[u8], out: &mut [T], convert: impl Fn([u8; N]) -> T) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &item)| *out = convert(item));
}

/// Converts at most [`BATCH`] elements of `dtype` to float32.
#[inline(always)]
pub(crate) fn widen(dtype: Dtype, bytes: &[u8], out: &mut [f32]) {
    match dtype {
        Dtype::F64 => each(bytes, out, |item| f64::from_le_bytes(item) as f32),
        Dtype::F32 => each(bytes, out, f32::from_le_bytes),
        Dtype::BF16 => each(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
        Dtype::F16 => {
            let halves = &mut [f16::ZERO; BATCH][..out.len()];
            each(bytes, halves, f16::from_le_bytes);
            halves.convert_to_f32_slice(out);
        }
        _ => {
            let mut values = Vec::new();
            decode(dtype, bytes, &mut values);
            out.iter_mut().zip(values).for_each(|(out, value)| *out = value as f32);
        }
    }
}

/// Converts at most [`BATCH`] float32 values to `dtype`.
#[inline(always)]
pub(crate) fn narrow(dtype: Dtype, values: &[f32], out: &mut [u8]) {
    #[inline(always)]
    fn put<const N: usize, T: Copy>(values: &[T], out: &mut [u8], bytes: impl Fn(T) -> [u8; N]) {
        out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &it)| *out = bytes(it));
    }
    match dtype {
        Dtype::F64 => put(values, out, |value| f64::from(value).to_le_bytes()),
        Dtype::F32 => put(values, out, f32::to_le_bytes),
        Dtype::BF16 => put(values, out, |value| to_bfloat16(value).to_le_bytes()),
        _ => {
            let halves = &mut [f16::ZERO; BATCH][..values.len()];
            halves.convert_from_f32_slice(values);
            put(halves, out, f16::to_le_bytes);
        }
    }
}

/// Rounds to the nearest bfloat16, and a tie to the even one. It has no branch, so loops vectorise.
#[inline(always)]
fn to_bfloat16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
}

/// Rounds to float32 with round-to-odd: an inexact value goes to the neighbour whose last bit is 1.
/// Rounding the result to 16 bits then equals rounding `value` directly, with no double rounding.
fn rounded_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if !value.is_finite() || f64::from(nearest) == value {
        return nearest;
    }
    let is_too_far = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(is_too_far)) | 1)
}

/// Casts to a float of 16 bits or more, and returns how many finite values became infinite.
pub(crate) fn cast(from: Dtype, input: &[u8], to: Dtype, output: &mut [u8]) -> u64 {
    let (from_size, to_size) = (from.size() as usize, to.size() as usize);
    let (mut values, mut num_overflows) = ([0.0; BATCH], 0);
    for (input, output) in input.chunks(BATCH * from_size).zip(output.chunks_mut(BATCH * to_size)) {
        let values = &mut values[..input.len() / from_size];
        match (from, to.size()) {
            (Dtype::F64, 2) => each(input, values, |it| rounded_to_odd(f64::from_le_bytes(it))),
            _ => widen(from, input, values),
        }
        narrow(to, values, output);
        if values.iter().fold(false, |any, value| any | (value.abs() > f16::MAX.to_f32_const())) {
            num_overflows += count_non_finite(to, output).1 - count_non_finite(from, input).1;
        }
    }
    num_overflows
}

/// The numbers of NaNs and of infinities.
pub(crate) fn count_non_finite(dtype: Dtype, bytes: &[u8]) -> (u64, u64) {
    if !dtype.name().contains("float") && !dtype.name().contains("complex") {
        return (0, 0);
    }
    let (mut values, mut counts) = (Vec::new(), (0, 0));
    for batch in bytes.chunks(BATCH * 16) {
        decode(dtype, batch, &mut values);
        if values.iter().fold(false, |any, value| any | !value.is_finite()) {
            counts.0 += values.iter().filter(|value| value.is_nan()).count() as u64;
            counts.1 += values.iter().filter(|value| value.is_infinite()).count() as u64;
        }
    }
    counts
}

/// How many of [`decode`]'s values one element gives.
pub(crate) fn values_per_element(dtype: Dtype) -> usize {
    1 + usize::from(dtype.name().contains("complex") || dtype == Dtype::F4_PAIR)
}

/// Replaces `out` with the values in `bytes`. A complex number gives two values, and raw types such
/// as `bits8` are read as unsigned integers.
pub(crate) fn decode(dtype: Dtype, bytes: &[u8], out: &mut Vec<f64>) {
    out.resize(bytes.len() / dtype.size() as usize * values_per_element(dtype), 0.0);
    match dtype.name() {
        "float64" | "complex128" => each(bytes, out, f64::from_le_bytes),
        "float32" | "complex64" => each(bytes, out, |it| f32::from_le_bytes(it).into()),
        "float16" | "complex32" => each(bytes, out, |it| f16::from_le_bytes(it).to_f64_const()),
        "bfloat16" | "bcomplex32" => {
            each(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high]).into());
        }
        "int64" => each(bytes, out, |it| i64::from_le_bytes(it) as f64),
        "int32" => each(bytes, out, |it| i32::from_le_bytes(it).into()),
        "int16" => each(bytes, out, |it| i16::from_le_bytes(it).into()),
        "int8" => each(bytes, out, |it| i8::from_le_bytes(it).into()),
        "uint64" => each(bytes, out, |it| u64::from_le_bytes(it) as f64),
        "uint32" => each(bytes, out, |it| u32::from_le_bytes(it).into()),
        "uint16" | "bits16" => each(bytes, out, |it| u16::from_le_bytes(it).into()),
        "float4_e2m1fn_x2" => {
            let pair =
                |[byte]: [u8; 1]| [byte & 15, byte >> 4].map(|it| decode_minifloat(it, 2, 1, 1));
            each(bytes, out.as_chunks_mut().0, pair);
        }
        name => {
            let table: [f64; 256] = std::array::from_fn(|byte| of_byte(name, byte as u8));
            each(bytes, out, |[byte]| table[usize::from(byte)]);
        }
    }
}

fn of_byte(dtype: &str, byte: u8) -> f64 {
    match (dtype, byte) {
        ("float8_e4m3fn", 0x7f | 0xff)
        | ("float8_e5m2", 0x7d..=0x7f | 0xfd..=0xff)
        | ("float8_e4m3fnuz" | "float8_e5m2fnuz", 0x80)
        | ("float8_e8m0fnu" | "float8_e5m3fnu", 0xff) => f64::NAN,
        ("float8_e5m2", 0x7c) => f64::INFINITY,
        ("float8_e5m2", 0xfc) => f64::NEG_INFINITY,
        ("float8_e4m3fn", _) => decode_minifloat(byte, 4, 3, 7),
        ("float8_e4m3fnuz", _) => decode_minifloat(byte, 4, 3, 8),
        ("float8_e5m2", _) => decode_minifloat(byte, 5, 2, 15),
        ("float8_e5m2fnuz", _) => decode_minifloat(byte, 5, 2, 16),
        ("float8_e5m3fnu", _) => decode_minifloat(byte, 5, 3, 15),
        ("float8_e8m0fnu", _) => power_of_two(i32::from(byte) - 127),
        _ => byte.into(),
    }
}

/// Decodes a float of at most 8 bits. From the top, it has a sign bit (unless the other fields use
/// all the bits), the exponent and the fraction.
fn decode_minifloat(bits: u8, exponent_bits: i32, fraction_bits: i32, bias: i32) -> f64 {
    let bits = i32::from(bits);
    let fraction = bits & ((1 << fraction_bits) - 1);
    let exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
    let significand = fraction + (i32::from(exponent > 0) << fraction_bits);
    let size = f64::from(significand) * power_of_two(exponent.max(1) - bias - fraction_bits);
    if bits >> (exponent_bits + fraction_bits) == 0 { size } else { -size }
}

pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}
