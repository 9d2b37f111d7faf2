//! The transpose of a matrix.
//!
//! A column is slow to read from storage, so many are read together and kept in memory as a panel
//! of rows of the transpose. A panel is freed once reads add up to its size. Reads may never do
//! that, so it is also freed when the thread that loaded it ends or has loaded a few more.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use trainio_core::{Error, Result, Silent};

use super::region::copy;
use super::{Elements, Region, Tensor};
use crate::blob::Blob;

const MAX_PANEL_BYTES: u64 = 48 << 20;
/// Enough to interleave the rows of a query, a key and a value matrix.
const MAX_PANELS_PER_THREAD: usize = 3;

thread_local! {
    /// The panels that this thread has loaded, the oldest first.
    static LOADED: RefCell<VecDeque<Claim>> = const { RefCell::new(VecDeque::new()) };
}

impl Tensor {
    /// The transpose of a matrix. Transposing twice gives the matrix itself.
    pub fn transposed(&self) -> Result<Self> {
        self.transposed_in_panels(MAX_PANEL_BYTES)
    }

    pub(super) fn transposed_in_panels(&self, max_panel_bytes: u64) -> Result<Self> {
        let &[rows, columns] = self.shape() else {
            return Err(Error::bad_input(format!("{self} is not a matrix")));
        };
        if let Some(transposed) = self.kind::<Transposed>() {
            return Ok(transposed.source.clone());
        }
        let panel_rows = max_panel_bytes / (rows * self.dtype.size()).max(1);
        let transposed = Transposed { source: self.clone(), panel_rows, panels: Mutex::default() };
        Self::new(self.dtype, &[columns, rows], transposed)
    }
}

struct Transposed {
    source: Tensor,
    /// Zero if a single row is too large for a panel.
    panel_rows: u64,
    /// The panels by their first row.
    panels: Mutex<BTreeMap<u64, Arc<Panel>>>,
}

#[derive(Default)]
struct Panel {
    /// Makes other readers wait for the one that loads the panel.
    turn: Mutex<()>,
    /// The elements, and the number of bytes left to read before they are freed.
    held: Mutex<Option<(Arc<Vec<u8>>, u64)>>,
}

/// Frees a panel when it is dropped.
struct Claim(Weak<Panel>);

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(panel) = self.0.upgrade() {
            *lock(&panel.held) = None;
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Transposed {
    /// The elements of the panel at `place`, of which the caller takes `num_taken` bytes.
    fn panel(&self, place: &Region, num_taken: u64) -> Result<Arc<Vec<u8>>> {
        let panel = lock(&self.panels).entry(place.offsets[0]).or_default().clone();
        let _turn = lock(&panel.turn);
        let mut held = lock(&panel.held);
        if let Some((bytes, num_left)) = held.take() {
            *held = (num_left > num_taken).then(|| (bytes.clone(), num_left - num_taken));
            return Ok(bytes);
        }
        drop(held);
        let claim = Arc::downgrade(&panel);
        LOADED.with_borrow_mut(|loaded| {
            loaded.retain(|it| !it.0.ptr_eq(&claim));
            loaded.drain(..(loaded.len() + 1).saturating_sub(MAX_PANELS_PER_THREAD));
        });
        let num_bytes = place.volume() * self.source.dtype.size();
        let mut bytes = vec![0; num_bytes as usize];
        self.read_from_source(place, &mut bytes)?;
        let bytes = Arc::new(bytes);
        *lock(&panel.held) = Some((bytes.clone(), num_bytes - num_taken));
        LOADED.with_borrow_mut(|loaded| loaded.push_back(Claim(claim)));
        Ok(bytes)
    }

    fn read_from_source(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let swapped = |axes: &[u64]| vec![axes[1], axes[0]];
        let wanted = Region { offsets: swapped(&region.offsets), sizes: swapped(&region.sizes) };
        let (part, width) = (self.source.slice(&wanted)?, self.source.dtype.size() as usize);
        let (num_rows, num_columns) = (wanted.sizes[0] as usize, wanted.sizes[1] as usize);
        let kernel = match width {
            1 => transpose::<1>,
            2 => transpose::<2>,
            4 => transpose::<4>,
            8 => transpose::<8>,
            _ => transpose::<16>,
        };
        let mut position = 0;
        part.stream(&Silent, |mut block| {
            // A block may start or end within a row.
            while !block.is_empty() {
                let (row, column) = (position / num_columns, position % num_columns);
                let len = (num_columns - column).min(block.len() / width);
                let count = if len == num_columns { block.len() / width / len } else { 1 };
                let (rows, rest) = block.split_at(count * len * width);
                kernel(rows, len, &mut out[(column * num_rows + row) * width..], num_rows);
                (block, position) = (rest, position + count * len);
            }
            Ok(())
        })
    }
}

/// Writes each column of `from`, whose rows have `len` elements, to a row of `to`, whose rows are
/// `stride` elements apart.
fn transpose<const N: usize>(from: &[u8], len: usize, to: &mut [u8], stride: usize) {
    // Rows whose length is a power of two evict each other from the cache, so each square is
    // copied to a buffer before its columns are read.
    const SIDE: usize = 32;
    let (from, to) = (from.as_chunks::<N>().0, to.as_chunks_mut::<N>().0);
    let (num_rows, mut square) = (from.len() / len, [[[0; N]; SIDE]; SIDE]);
    for left in (0..len).step_by(SIDE) {
        for top in (0..num_rows).step_by(SIDE) {
            let (width, height) = (SIDE.min(len - left), SIDE.min(num_rows - top));
            for (line, row) in square[..height].iter_mut().zip(top..) {
                line[..width].copy_from_slice(&from[row * len + left..][..width]);
            }
            for column in 0..width {
                let to = &mut to[(left + column) * stride + top..][..height];
                to.iter_mut().zip(&square).for_each(|(element, line)| *element = line[column]);
            }
        }
    }
}

impl Elements for Transposed {
    fn read(&self, region: &Region, mut out: &mut [u8]) -> Result<()> {
        if self.panel_rows == 0 {
            return self.read_from_source(region, out);
        }
        let (width, row_len) = (self.source.dtype.size(), self.source.shape[0]);
        let first = region.offsets[0] - region.offsets[0] % self.panel_rows;
        for top in (first..region.end(0)).step_by(self.panel_rows as usize) {
            let num_rows = self.panel_rows.min(self.source.shape[1] - top);
            let place = Region { offsets: vec![top, 0], sizes: vec![num_rows, row_len] };
            let Some(shared) = place.intersection(region) else { continue };
            let (head, tail) = out.split_at_mut((shared.volume() * width) as usize);
            if shared == place {
                self.read_from_source(&place, head)?;
            } else {
                let (panel, strides) = (self.panel(&place, head.len() as u64)?, [row_len, 1]);
                let from = &panel[(shared.within(&place).start(&strides) * width) as usize..];
                copy(
                    &shared.sizes,
                    width as usize,
                    (from, &strides),
                    (head, &[shared.sizes[1], 1]),
                );
            }
            out = tail;
        }
        Ok(())
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        self.source.elements.blobs(found)
    }

    fn is_buffered(&self) -> bool {
        self.panel_rows > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    fn num_held(matrices: &[Tensor]) -> usize {
        let in_one = |it: &Transposed| {
            lock(&it.panels).values().filter(|panel| lock(&panel.held).is_some()).count()
        };
        matrices.iter().filter_map(Tensor::kind).map(in_one).sum()
    }

    #[test]
    fn partial_reads_keep_a_few_panels_for_each_thread() -> Result<()> {
        let matrix = |_| Tensor::zeros(Dtype::F32, &[8, 8])?.transposed();
        let matrices = (0..50).map(matrix).collect::<Result<Vec<_>>>()?;
        let read = |rows: [u64; 4]| {
            matrices.iter().try_for_each(|it| it.select_rows(rows.into())?.values().map(drop))
        };
        std::thread::scope(|scope| scope.spawn(|| read([0, 2, 4, 6])).join().unwrap())?;
        assert_eq!(num_held(&matrices), 0);
        read([0, 2, 4, 6])?;
        assert_eq!(num_held(&matrices), MAX_PANELS_PER_THREAD);
        matrices[49].select_rows([1, 3, 5, 7].into())?.values()?;
        assert_eq!(num_held(&matrices[49..]), 0);
        Ok(())
    }
}
