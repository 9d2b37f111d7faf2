//! Streams a tensor that is costly to compute: worker threads compute blocks while the caller
//! writes.
//!
//! Several callers may stream at once, such as the writers of a folder's data files. They divide
//! the cores between them, so threads and memory do not multiply: two writers on two cores each
//! compute their own blocks, and one writer gets two workers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use trainio_core::{Result, interrupt, parallel};

use super::Tensor;

/// More workers than this would compute faster than one caller can write.
const MAX_WORKERS_PER_STREAM: usize = 8;
/// Each worker has two blocks, so this bounds memory on a machine of any size.
const MAX_WORKERS: usize = 48;

static LOAD: Load = Load::new();

/// The streams that are running, and their workers.
struct Load {
    num_streams: AtomicUsize,
    num_workers: AtomicUsize,
}

/// One stream's part of a [`Load`], which it gives back when it is dropped.
struct Allotment<'a> {
    load: &'a Load,
    num_workers: usize,
}

impl Load {
    const fn new() -> Self {
        Self { num_streams: AtomicUsize::new(0), num_workers: AtomicUsize::new(0) }
    }

    fn allot(&self, num_cores: usize) -> Allotment<'_> {
        let share = num_cores / (self.num_streams.fetch_add(1, Relaxed) + 1);
        let wanted = if share > 1 { share.min(MAX_WORKERS_PER_STREAM) } else { 0 };
        let granted = |taken: usize| wanted.min(MAX_WORKERS - taken);
        let taken = self.num_workers.update(Relaxed, Relaxed, |taken| taken + granted(taken));
        Allotment { load: self, num_workers: granted(taken) }
    }
}

impl Drop for Allotment<'_> {
    fn drop(&mut self) {
        self.load.num_streams.fetch_sub(1, Relaxed);
        self.load.num_workers.fetch_sub(self.num_workers, Relaxed);
    }
}

pub(super) fn stream(tensor: &Tensor, sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let allotment = LOAD.allot(parallel::num_workers(None)?);
    stream_with(tensor, allotment.num_workers, sink)
}

/// Of `n` workers, each computes every `n`th block. The caller computes those that have no worker.
fn stream_with(
    tensor: &Tensor,
    num_workers: usize,
    mut sink: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let blocks = || tensor.blocks(&tensor.region());
    let num_workers = blocks().take(num_workers).count();
    thread::scope(|scope| {
        let start = |number| {
            let ((give, filled), (give_back, emptied)) = (mpsc::channel(), mpsc::channel());
            let check = interrupt::current();
            let work = move || {
                interrupt::watch(check);
                let own = blocks().skip(number).step_by(num_workers);
                for (block, mut buffer) in own.zip([vec![], vec![]].into_iter().chain(emptied)) {
                    if give.send(tensor.read_to(&block, &mut buffer).map(|()| buffer)).is_err() {
                        break;
                    }
                }
            };
            thread::Builder::new().spawn_scoped(scope, work).ok().map(|_| (filled, give_back))
        };
        let workers: Vec<_> = (0..num_workers).map(start).collect();
        let (mut turns, mut buffer) = (workers.iter().cycle(), Vec::new());
        for block in blocks() {
            let Some(Some((filled, give_back))) = turns.next() else {
                tensor.read_to(&block, &mut buffer)?;
                sink(&buffer)?;
                continue;
            };
            // A worker ends early only by a panic, which the scope passes on.
            let Ok(computed) = filled.recv() else { break };
            let computed = computed?;
            sink(&computed)?;
            // The worker has ended if this was one of its last two blocks.
            let _ = give_back.send(computed);
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::{Arc, Mutex};

    use trainio_core::Error;

    use super::*;
    use crate::blob::Blob;
    use crate::tensor::Elements;
    use crate::{BLOCK_BYTES, Dtype, Region};

    const ROW_BYTES: u64 = BLOCK_BYTES / 2;

    /// A computed matrix whose rows hold their own number.
    #[derive(Clone, Default)]
    struct Numbered {
        threads: Arc<Mutex<HashSet<thread::ThreadId>>>,
        num_rows_read: Arc<AtomicUsize>,
        bad_row: Option<u64>,
    }

    impl Numbered {
        fn tensor(&self, num_rows: u64) -> Result<Tensor> {
            Tensor::new(Dtype::U8, &[num_rows, ROW_BYTES], self.clone())
        }
    }

    impl Elements for Numbered {
        fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
            self.threads.lock().unwrap().insert(thread::current().id());
            for (out, row) in out.chunks_mut(ROW_BYTES as usize).zip(region.offsets[0]..) {
                if self.bad_row == Some(row) {
                    return Err(Error::bad_input("a bad row"));
                }
                self.num_rows_read.fetch_add(1, Relaxed);
                out.fill(row as u8);
            }
            Ok(())
        }

        fn blobs(&self, _: &mut Vec<Blob>) -> Result<()> {
            Ok(())
        }

        fn is_computed(&self) -> bool {
            true
        }
    }

    #[test]
    fn streams_divide_the_cores_and_give_them_back() {
        let load = Load::new();
        let allot = |num_cores, num_streams| {
            let all: Vec<_> = (0..num_streams).map(|_| load.allot(num_cores)).collect();
            all.iter().map(|it| it.num_workers).collect::<Vec<_>>()
        };
        assert_eq!(allot(1, 1), [0]);
        assert_eq!(allot(2, 2), [2, 0]);
        assert_eq!(allot(64, 1), [MAX_WORKERS_PER_STREAM]);
        assert_eq!(allot(64, 16).iter().sum::<usize>(), MAX_WORKERS);
        assert_eq!(allot(8, 3), [8, 4, 2]);
    }

    #[test]
    fn a_rearranged_tensor_is_computed_in_order_on_every_worker_and_not_far_ahead() -> Result<()> {
        for num_workers in [0, 2, 8] {
            let source = Numbered::default();
            let joined = Tensor::concat(0, [source.tensor(20)?, source.tensor(12)?])?;
            let reversed = joined.select_rows((0..32).rev().collect())?;
            let tensor = Tensor::stack([joined, reversed])?;
            assert!(tensor.is_computed());
            let mut rows = Vec::new();
            stream_with(&tensor, num_workers, |block| {
                rows.extend(block.iter().step_by(ROW_BYTES as usize).copied());
                assert!(source.num_rows_read.load(Relaxed) <= rows.len() + 4 * num_workers);
                Ok(())
            })?;
            let forwards = (0..20).chain(0..12);
            assert_eq!(rows, forwards.clone().chain(forwards.rev()).collect::<Vec<u8>>());
            assert_eq!(source.threads.lock().unwrap().len(), num_workers.max(1));
        }
        Ok(())
    }

    #[test]
    fn a_failure_on_either_side_ends_the_stream() -> Result<()> {
        let bad = Numbered { bad_row: Some(9), ..Numbered::default() }.tensor(64)?;
        assert_eq!(stream_with(&bad, 3, |_| Ok(())), Err(Error::bad_input("a bad row")));
        let full = || Err(Error::usage("the disk is full"));
        assert_eq!(stream_with(&Numbered::default().tensor(64)?, 3, |_| full()), full());
        Ok(())
    }
}
