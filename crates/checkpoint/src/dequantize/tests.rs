//! `tests/checkpoint/test_dequantize.py` compares whole tensors with the real dequantisers. These
//! tests cover what it cannot reach: any region of a lazy tensor, and the bytes that a read takes.

use std::sync::atomic::Ordering;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::blob::Blob;
use crate::tensor::Elements;
use crate::{Region, numbers};

/// Bytes that take every value, with no short period.
fn noise(dtype: Dtype, shape: &[u64]) -> Tensor {
    let len = Region::whole(shape).volume() * dtype.size();
    let bytes = (1..=len).map(|it| ((it * it).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8);
    Tensor::from_bytes(dtype, shape, Vec::from_iter(bytes)).unwrap()
}

fn scales(shape: &[u64]) -> Tensor {
    let values = (1..=Region::whole(shape).volume()).map(|it| it as f64 / 37.0);
    Tensor::from_values(Dtype::F32, shape, &Vec::from_iter(values)).unwrap()
}

fn sizes(shape: &[u8]) -> Tensor {
    let bytes = Vec::from_iter(shape.iter().flat_map(|&it| [it, 0, 0, 0]));
    Tensor::from_bytes(Dtype::I32, &[shape.len() as u64], bytes).unwrap()
}

fn block_fp8(tile: [u64; 2]) -> Value {
    json!({"quant_method": "fp8", "weight_block_size": tile})
}

fn compressed(weights: Value) -> Value {
    let group = json!({"targets": ["Linear"], "weights": weights});
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}})
}

fn only_weight(settings: Value, to: Dtype, tensors: &[(&str, Tensor)]) -> Result<Tensor> {
    let mut config = json!({"quantization_config": settings});
    let tensors = Vec::from_iter(tensors.iter().map(|it| (format!("up.{}", it.0), it.1.clone())));
    let mut done =
        Quantisation::of(&config)?.unwrap().dequantize(tensors, &mut config, Some(to))?;
    assert_eq!((done.tensors.len(), config), (1, json!({})));
    Ok(done.tensors.remove(0).1)
}

fn bytes_of(tensor: &Tensor, region: &Region) -> Vec<u8> {
    let mut bytes = Vec::new();
    tensor.read_to(region, &mut bytes).unwrap();
    bytes
}

/// A weight of each layout, with partial tiles and padded rows where the layout allows them.
fn weights(to: Dtype) -> Result<Vec<Tensor>> {
    let fp8 = |shape: &[u64], grid: &[u64]| {
        let parts = [("weight", noise(Dtype::E4M3, shape)), ("weight_scale_inv", scales(grid))];
        only_weight(block_fp8([8, 24]), to, &parts)
    };
    let integers = |bits: u64, group_size: i64, num_groups| {
        let parts = [
            ("weight_packed", noise(Dtype::I32, &[19, (45 * bits).div_ceil(32)])),
            ("weight_scale", scales(&[19, num_groups])),
            ("weight_zero_point", noise(Dtype::I32, &[(19 * bits).div_ceil(32), num_groups])),
            ("weight_shape", sizes(&[19, 45])),
        ];
        let weights = json!({"num_bits": bits, "group_size": group_size, "symmetric": false});
        only_weight(compressed(weights), to, &parts)
    };
    let mxfp4 = [
        ("proj_blocks", noise(Dtype::U8, &[2, 9, 3, 16])),
        ("proj_scales", noise(Dtype::U8, &[2, 9, 3])),
    ];
    let nvfp4 = [
        ("weight_packed", noise(Dtype::U8, &[7, 24])),
        ("weight_scale", noise(Dtype::E4M3, &[7, 3])),
        ("weight_global_scale", scales(&[1])),
    ];
    let fp4 = json!({"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16});
    Ok(vec![
        fp8(&[19, 50], &[3, 3])?,
        fp8(&[9, 2100], &[2, 88])?,
        fp8(&[19, 50], &[])?,
        fp8(&[3, 19, 50], &[3, 3, 3])?,
        fp8(&[3, 19, 50], &[3])?,
        integers(4, 15, 3)?,
        integers(4, -1, 1)?,
        integers(8, 9, 5)?,
        only_weight(json!({"quant_method": "mxfp4"}), to, &mxfp4)?,
        only_weight(compressed(fp4), to, &nvfp4)?,
    ])
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn any_region_is_that_part_of_the_whole(
        to in prop::sample::select(vec![Dtype::BF16, Dtype::F16, Dtype::F32]),
        picks in prop::array::uniform3((0..10_000_u64, 0..10_000_u64)),
    ) {
        for weight in weights(to).unwrap() {
            let whole = bytes_of(&weight, &weight.region());
            let whole = Tensor::from_bytes(to, weight.shape(), whole).unwrap();
            let axis = |(&len, (start, size))| (start % len, 1 + size % (len - start % len));
            let axes = weight.shape().iter().zip(picks).map(axis);
            let (offsets, sizes) = axes.unzip::<u64, u64, _, _>();
            let region = Region { offsets, sizes };
            prop_assert_eq!(bytes_of(&weight, &region), bytes_of(&whole, &region), "{}", weight);
        }
    }
}

#[test]
fn every_fp8_code_has_its_value_and_a_nan_scale_stays_nan() -> Result<()> {
    let bytes = Vec::from_iter((0..=u8::MAX).cycle().take(512));
    let scale = [1_f32.to_le_bytes(), [0xff; 4]].concat();
    let scale = Tensor::from_bytes(Dtype::F32, &[2, 1], scale)?;
    for dtype in Dtype::all().filter(|it| stored::is_float_code(*it) && *it != Dtype::F4_PAIR) {
        let codes = Tensor::from_bytes(dtype, &[2, 256], bytes.clone())?;
        let parts = [("weight", codes), ("weight_scale_inv", scale.clone())];
        let found = only_weight(block_fp8([1, 256]), Dtype::BF16, &parts)?.values()?;
        let mut expected = Vec::new();
        numbers::decode(dtype, &bytes[..256], &mut expected);
        expected.extend([f64::NAN; 256]);
        assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{dtype}");
    }
    Ok(())
}

/// A tensor that counts the bytes that are read from it.
struct Counted(Tensor, Arc<AtomicU64>);

impl Elements for Counted {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.1.fetch_add(out.len() as u64, Ordering::Relaxed);
        self.0.read(region, out)
    }

    fn blobs(&self, _: &mut Vec<Blob>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_read_takes_only_the_codes_and_scales_of_its_region() -> Result<()> {
    let num_read = Arc::<AtomicU64>::default();
    let counted =
        |it: Tensor| Tensor::new(it.dtype(), it.shape(), Counted(it.clone(), num_read.clone()));
    let bytes_for = |tensor: Tensor| tensor.values().map(|_| num_read.swap(0, Ordering::Relaxed));

    let codes = counted(noise(Dtype::E4M3, &[4, 40, 64]))?;
    let parts = [("weight", codes), ("weight_scale_inv", counted(scales(&[4, 3, 4]))?)];
    let expert = only_weight(block_fp8([16, 16]), Dtype::BF16, &parts)?.at(2)?;
    assert_eq!(bytes_for(expert.narrow(0, 15, 2)?.narrow(1, 20, 5)?)?, 2 * 5 + 2 * 4);

    // An import transposes GPT-OSS's experts back, and so reads their rows as they are stored.
    let blocks = counted(noise(Dtype::U8, &[4, 40, 3, 16]))?;
    let parts = [("proj_blocks", blocks), ("proj_scales", counted(noise(Dtype::U8, &[4, 40, 3]))?)];
    let experts = only_weight(json!({"quant_method": "mxfp4"}), Dtype::BF16, &parts)?;
    assert_eq!(experts.shape(), [4, 96, 40]);
    assert_eq!(bytes_for(experts.at(1)?.transposed()?.narrow(0, 7, 2)?)?, 2 * 3 * 17);
    Ok(())
}

#[test]
fn a_shape_that_is_no_weight_is_an_error() {
    for shape in [&[][..], &[5], &[0, 4], &[0, 4, 4], &[1, 1, 4, 4], &[1 << 30, 1, 1]] {
        let codes = Tensor::zeros(Dtype::E4M3, shape).unwrap();
        let parts = [("weight", codes), ("weight_scale_inv", scales(&[]))];
        let error = only_weight(block_fp8([u64::MAX, 1]), Dtype::BF16, &parts).unwrap_err();
        assert!(error.message().contains("neither a matrix nor a stack"), "{error}");
    }
}
