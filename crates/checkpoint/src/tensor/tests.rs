//! Rearranged tensors hold the right elements, and read no more of their sources than they need.

use super::*;

fn counting(shape: &[u64]) -> Result<Tensor> {
    let values: Vec<f64> = (0..Region::whole(shape).volume()).map(|it| it as f64).collect();
    Tensor::from_values(Dtype::F32, shape, &values)
}

/// Zeros that count how they are read.
#[derive(Clone, Default)]
struct Tally {
    num_reads: Arc<AtomicU64>,
    num_bytes: Arc<AtomicU64>,
}

impl Tally {
    fn tensor(&self, shape: &[u64]) -> Result<Tensor> {
        Tensor::new(Dtype::BF16, shape, self.clone())
    }

    /// The number of reads and of bytes that streaming `tensor` takes.
    fn cost(&self, tensor: &Tensor) -> Result<(u64, u64)> {
        tensor.stream(&trainio_core::Silent, |_| Ok(()))?;
        Ok((self.num_reads.swap(0, Ordering::Relaxed), self.num_bytes.swap(0, Ordering::Relaxed)))
    }
}

impl Elements for Tally {
    fn read(&self, _: &Region, out: &mut [u8]) -> Result<()> {
        self.num_reads.fetch_add(1, Ordering::Relaxed);
        self.num_bytes.fetch_add(out.len() as u64, Ordering::Relaxed);
        out.fill(0);
        Ok(())
    }

    fn blobs(&self, _: &mut Vec<Blob>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn any_box_of_a_transposed_matrix_has_the_mirrored_elements() -> Result<()> {
    let matrix = counting(&[70, 45])?;
    for max_panel_bytes in [0, 280, 2000, 1 << 20] {
        let transposed = matrix.transposed_in_panels(max_panel_bytes)?;
        for (rows, columns) in [(3..43, 1..67), (0..45, 0..70), (44..45, 69..70)] {
            let part = transposed.narrow(0, rows.start, rows.end - rows.start)?;
            let part = part.narrow(1, columns.start, columns.end - columns.start)?;
            let expected = rows.flat_map(|row| columns.clone().map(move |it| it * 45 + row));
            assert_eq!(part.values()?, expected.map(|it| it as f64).collect::<Vec<_>>());
        }
        assert_eq!(transposed.transposed()?.identity(), matrix.identity());
    }
    Ok(())
}

#[test]
fn a_matrix_whose_rows_straddle_blocks_is_transposed() -> Result<()> {
    let len = BLOCK_BYTES / 4 + 7;
    let expected = (0..len).flat_map(|column| (0..3).map(move |row| (row * len + column) as f64));
    assert!(counting(&[3, len])?.transposed()?.values()?.into_iter().eq(expected));
    Ok(())
}

#[test]
fn stacking_and_indexing_undo_each_other() -> Result<()> {
    let (whole, zeros) = (counting(&[4, 2])?, Tensor::zeros(Dtype::F32, &[1, 2])?);
    let parts = [
        counting(&[2, 2])?,
        whole.narrow(0, 2, 2)?,
        Tensor::concat(0, [zeros, whole.narrow(0, 1, 1)?])?,
    ];
    let stack = Tensor::stack(parts.clone())?;
    assert_eq!(stack.values()?, [0, 1, 2, 3, 4, 5, 6, 7, 0, 0, 2, 3].map(f64::from));
    let nested = Tensor::stack([stack.clone(), stack.clone()])?;
    for (part, index) in parts.iter().zip(0..) {
        assert_eq!(stack.at(index)?.identity(), part.identity());
        assert_eq!(nested.at(1)?.at(index)?.identity(), part.identity());
        assert_eq!(Tensor::stack([part.clone()])?.at(0)?.identity(), part.identity());
    }
    assert_eq!(stack.at(1)?.at(1)?.at(0)?.values()?, [6.0]);
    assert!(stack.at(3).is_err() && whole.at(0)?.at(0)?.at(0).is_err());
    assert!(Tensor::stack([]).is_err());
    assert!(Tensor::stack([counting(&[2, 2])?, counting(&[2, 3])?]).is_err());
    assert!(Tensor::concat(0, [counting(&[2, 2])?, counting(&[2, 3])?]).is_err());
    Ok(())
}

#[test]
fn any_box_of_many_shuffled_chunks_has_its_elements_and_only_its_blobs() -> Result<()> {
    let whole = counting(&[20, 30, 4])?;
    let chunk = |number: u64| {
        let number = number * 7 % 1200;
        let offsets = vec![number / 60, number / 2 % 30, number % 2 * 2];
        let part = whole.slice(&Region { offsets: offsets.clone(), sizes: vec![1, 1, 2] })?;
        Ok((offsets, part))
    };
    let chunks = (0..1200).map(chunk).collect::<Result<_>>()?;
    let tiled = Tensor::tiled(Dtype::F32, whole.shape(), chunks)?;
    for (offsets, sizes, num_chunks) in
        [([0, 0, 0], [20, 30, 4], 1200), ([3, 29, 1], [17, 1, 2], 34), ([19, 7, 3], [1, 1, 1], 1)]
    {
        let region = Region { offsets: offsets.into(), sizes: sizes.into() };
        assert_eq!(tiled.slice(&region)?.values()?, whole.slice(&region)?.values()?);
        assert_eq!(tiled.slice(&region)?.blobs()?.len(), num_chunks);
    }
    assert_eq!(tiled.at(4)?.at(5)?.blobs()?.len(), 2);
    Ok(())
}

#[test]
fn selected_rows_come_in_the_order_given() -> Result<()> {
    let orders: [&[u64]; 6] =
        [&[], &[2, 3, 4], &[0, 2, 4, 6, 1, 3, 5], &[6, 5, 0], &[1, 2, 3, 2, 2], &[0, 4, 1, 5, 2]];
    // The widths make gaps that are read through, gaps that are skipped, and rows beyond a block.
    for width in [1, 3000, 40_000, BLOCK_BYTES / 8 + 1] {
        let source = counting(&[7, 2, width])?;
        for rows in orders {
            let expected = rows.iter().map(|&row| source.narrow(0, row, 1));
            let expected = expected.chain([source.narrow(0, 0, 0)]).collect::<Result<Vec<_>>>()?;
            let (expected, found) =
                (Tensor::concat(0, expected)?, source.select_rows(rows.into())?);
            assert_eq!(found.shape(), expected.shape());
            assert!(found.values()? == expected.values()?);
            let corner = |it: &Tensor| {
                it.narrow(0, it.shape[0] / 2, it.shape[0] / 2)?.narrow(1, 1, 1)?.values()
            };
            assert!(corner(&found)? == corner(&expected)?);
        }
    }
    assert_eq!(counting(&[4])?.select_rows([3, 0].into())?.values()?, [3.0, 0.0]);
    assert!(counting(&[4])?.select_rows([0, 4].into()).is_err());
    assert!(counting(&[])?.select_rows([0].into()).is_err());
    Ok(())
}

#[test]
fn alternating_rows_of_a_transposed_expert_take_one_pass_in_either_direction() -> Result<()> {
    let (tally, (hidden, rows)) = (Tally::default(), (720, 5760));
    let size = hidden * rows * 2;
    let apart: Arc<[u64]> = (0..rows).step_by(2).chain((1..rows).step_by(2)).collect();
    let together: Arc<[u64]> = (0..rows).map(|it| it / 2 + it % 2 * rows / 2).collect();

    let stored = tally.tensor(&[4, hidden, rows])?;
    let imported = stored.at(2)?.transposed()?.select_rows(apart.clone())?;
    let expert = tally.tensor(&[rows, hidden])?;
    let exported = Tensor::stack([expert.select_rows(together)?.transposed()?])?;
    for (tensor, num_passes) in [(imported, 1), (exported, 1), (expert.select_rows(apart)?, 2)] {
        let (num_reads, num_bytes) = tally.cost(&tensor)?;
        assert!(num_reads < 32 && num_bytes <= num_passes * size, "{num_reads}, {num_bytes}");
    }
    Ok(())
}

#[test]
fn an_overflow_is_counted_once_when_rows_are_dealt_out_after_a_cast() -> Result<()> {
    let num_overflows = Arc::default();
    let source = Tensor::from_values(Dtype::F32, &[1, 4], &[1.0, 1e9, 1e9, 2.0])?;
    let cast = source.cast(Dtype::F16, &num_overflows)?.at(0)?;
    assert_eq!(cast.select_rows([0, 2].into())?.values()?, [1.0, f64::INFINITY]);
    assert_eq!(cast.select_rows([1, 3].into())?.values()?, [f64::INFINITY, 2.0]);
    assert_eq!(num_overflows.load(Ordering::Relaxed), 2);
    Ok(())
}
