//! Streams a tensor that is costly to compute: worker threads compute blocks while the caller
//! writes.

use std::sync::{Mutex, PoisonError, mpsc};
use std::{panic, thread};

use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, ErrorKind, Result};

use super::Tensor;

/// Each worker has a few blocks in flight, so more workers would cost memory and gain little.
const MAX_WORKERS: usize = 6;

pub(super) fn stream(tensor: &Tensor, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let (num_workers, spare) = (num_workers(None)?.min(MAX_WORKERS), Mutex::new(Vec::new()));
    let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
    let (sender, receiver) = mpsc::sync_channel(2);
    thread::scope(|scope| {
        let workers = scope.spawn(move || {
            let read = |(): &mut (), block| {
                let mut buffer = spare().pop().unwrap_or_default();
                tensor.read_to(&block, &mut buffer).map(|()| buffer)
            };
            let stopped = |_| Error::new(ErrorKind::Cancelled, "the reader has stopped");
            let blocks = tensor.blocks(&tensor.region()).map(Ok);
            for_each_ordered(
                num_workers,
                blocks,
                || (),
                read,
                |it| sender.send(it).map_err(stopped),
            )
        });
        let written = receiver
            .into_iter()
            .try_for_each(|buffer: Vec<u8>| sink(&buffer).map(|()| spare().push(buffer)));
        written.and(workers.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}
