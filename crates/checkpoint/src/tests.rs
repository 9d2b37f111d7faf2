use proptest::prelude::*;
use trainio_core::Silent;

use crate::blob::Blob;
use crate::{Dtype, Region, Tensor, best_prefix, match_names, parse_size};

/// Every index of a box, in row-major order.
fn indexes(region: &Region) -> Vec<Vec<u64>> {
    (0..region.sizes.len()).fold(vec![Vec::new()], |heads, axis| {
        let places = region.offsets[axis]..region.end(axis);
        heads.iter().flat_map(|head| places.clone().map(|it| [head, &[it][..]].concat())).collect()
    })
}

/// A view of a storage in which each element is its own position.
fn view(shape: &[u64], offset: u64, strides: &[u64]) -> Tensor {
    let last = offset + shape.iter().zip(strides).map(|(n, step)| n * step).sum::<u64>();
    let bytes: Vec<u8> = (0..=last as u32).flat_map(u32::to_le_bytes).collect();
    let dtype = "uint32".parse().unwrap();
    Tensor::view(dtype, shape, Blob::memory(bytes.into()), offset, strides.to_vec()).unwrap()
}

prop_compose! {
    /// An axis: its size, its stride, and two places on it.
    fn axis()(size in 1..7_u64)(
        size in Just(size),
        stride in prop_oneof![0..4_u64, 0..3000_u64],
        a in 0..=size,
        b in 0..=size,
    ) -> [u64; 4] {
        [size, stride, a.min(b), a.max(b)]
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_box_of_any_view_or_tiling_has_the_right_elements(
        axes in prop::collection::vec(axis(), 0..4),
        offset in 0..9_u64,
        max_elements in 1..40_u64,
    ) {
        let column = |at: usize| axes.iter().map(|axis| axis[at]).collect::<Vec<_>>();
        let (shape, strides) = (column(0), column(1));
        let region = Region { offsets: column(2), sizes: axes.iter().map(|it| it[3] - it[2]).collect() };
        let position = |index: &Vec<u64>| index.iter().zip(&strides).map(|(i, step)| i * step).sum::<u64>();
        let expected: Vec<f64> = indexes(&region).iter().map(|it| (offset + position(it)) as f64).collect();

        let whole = view(&shape, offset, &strides);
        prop_assert_eq!(&whole.slice(&region).unwrap().values().unwrap(), &expected);
        let blocks: Vec<_> = region.blocks(max_elements).collect();
        prop_assert!(blocks.iter().all(|block| block.volume() <= max_elements));
        prop_assert_eq!(blocks.iter().flat_map(indexes).collect::<Vec<_>>(), indexes(&region));

        // Blocks of the transpose are tiles that cut across rows.
        let flipped = |it: &[u64]| it.iter().rev().copied().collect::<Vec<_>>();
        let tiles = Region::whole(&flipped(&shape)).blocks(max_elements).map(|block| {
            let tile = Region { offsets: flipped(&block.offsets), sizes: flipped(&block.sizes) };
            (tile.offsets.clone(), whole.slice(&tile).unwrap())
        });
        let tiled = Tensor::tiled(whole.dtype(), &shape, tiles.collect()).unwrap();
        prop_assert_eq!(tiled.slice(&region).unwrap().values().unwrap(), expected);
    }

    #[test]
    fn a_wrong_checksum_fails_the_read_that_completes_the_blob(
        order in Just((0..8_u64).collect::<Vec<_>>()).prop_shuffle(),
        is_right in any::<bool>(),
    ) {
        let bytes: Vec<u8> = (0..80).collect();
        let crc = crc32fast::hash(&bytes) ^ u32::from(!is_right);
        let blob = Blob::memory(bytes.into()).checked(crc);
        blob.read_into(12, &mut [0; 3]).unwrap();
        let passed: Vec<_> = order.iter().map(|it| blob.read_into(it * 10, &mut [0; 10]).is_ok()).collect();
        prop_assert_eq!(passed, [&[true; 7][..], &[is_right]].concat());
        prop_assert_eq!(blob.stream(&Silent, |_| Ok(())).is_ok(), is_right);
    }
}

#[test]
fn chunks_must_cover_a_tensor_exactly_once() {
    let fault = |boxes: &[[u64; 4]]| {
        let chunks = boxes.iter().map(|it| (it[..2].to_vec(), view(&it[2..], 0, &[0, 0])));
        let tiled = Tensor::tiled("uint32".parse().unwrap(), &[4, 4], chunks.collect());
        tiled.err().map(|error| error.message().to_owned()).unwrap_or_default()
    };
    assert_eq!(fault(&[[0, 0, 4, 1], [0, 1, 1, 3], [1, 1, 3, 3], [2, 2, 0, 1]]), "");
    assert!(fault(&[[0, 0, 2, 4]]).starts_with("its chunks leave gaps"));
    assert!(fault(&[[0, 0, 3, 4], [2, 0, 2, 4]]).starts_with("its chunks overlap:"));
    assert!(fault(&[[0, 0, 2, 4], [0, 0, 4, 2]]).starts_with("its chunks overlap and leave gaps"));
    assert!(fault(&[[0, 0, 2, 4], [3, 0, 2, 4]]).contains("lies outside"));
}

#[test]
fn a_view_stays_within_its_storage() {
    let fits = |shape: &[u64], offset, strides: &[u64]| {
        let storage = Blob::memory(vec![0; 24].into());
        Tensor::view(Dtype::F32, shape, storage, offset, strides.to_vec()).is_ok()
    };
    assert!(fits(&[2, 3], 0, &[1, 2]) && fits(&[0, 9], 99, &[9, 1]) && fits(&[1], 5, &[u64::MAX]));
    assert!(
        !fits(&[2, 3], 1, &[3, 1]) && !fits(&[3], 0, &[u64::MAX / 2 + 1]) && !fits(&[2], 0, &[])
    );
    assert!(!fits(&[1 << 40, 1 << 40], 0, &[0, 0]));
}

fn words(text: &str) -> Vec<String> {
    text.split(' ').map(Into::into).collect()
}

#[test]
fn wrappers_go_only_as_whole_components_and_only_to_match() {
    let found = |saved, wanted| match_names(&words(saved), &words(wanted)).unwrap();
    assert_eq!(found("module.conv_module.w module.x", "conv_module.w conv_w"), [Some(0), None]);
    assert_eq!(found("w module.w", "module.w w"), [Some(1), Some(0)]);
    assert_eq!(found("module.w module.module.w", "w module.w"), [Some(0), Some(1)]);
    assert_eq!(found("_orig_mod.module.a._orig_mod.w", "a.w"), [Some(0)]);
    assert_eq!(found("w", "module.w"), [None]);
    let clash = match_names(&words("w module.w"), &words("w")).unwrap_err();
    assert_eq!(clash.message(), "both `w` and `module.w` match `w`");
    assert_eq!(
        best_prefix(&words("ema.b state.net.a.w state.net.b"), &words("a.w b")),
        Some("state.net")
    );
}

#[test]
fn sizes_are_decimal_unless_they_say_otherwise() {
    let sizes = ["5GB", "1.5 kb", "2MiB", "300", "7M"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [5_000_000_000, 1500, 2 << 20, 300, 7_000_000]);
    assert!(["", "0", "-1GB", "5XB", "GB", "nan"].iter().all(|text| parse_size(text).is_err()));
}
