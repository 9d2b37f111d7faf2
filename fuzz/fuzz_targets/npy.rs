//! NeMo's packed `.npy`, with our index at its end or without, and batches of its packs.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainio_core::{Progress, Result};
use trainio_datasets::{BatchOptions, BatchStyle, Dataset, PackedDataset};
use trainio_fuzz::{attempt, mutate, put, samples, start};
use trainio_token_files::packed::{Layout, PackedFile};

fuzz_target!(init: start("npy", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::pickle, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    let ours = samples::packs("sample.npy", Layout::Nemo)?.read()?;
    // With another name on its index, the file is scanned as NeMo's own are.
    let mut foreign = ours.clone();
    foreign[ours.len() - 3] = b'0';
    assert_eq!(PackedFile::open(&put("input.npy", &foreign).to_string())?.num_packs(), 3);
    Ok(vec![ours, foreign])
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    let path = put("input.npy", bytes).to_string();
    PackedFile::open(&path)?.verify(Some(10), progress)?;
    for style in [BatchStyle::Nemo, BatchStyle::Bridge, BatchStyle::Hf].map(Some) {
        let options =
            BatchOptions { style, pack_size: Some(8), eos_id: Some(9), ..Default::default() };
        let _ = PackedDataset::open(&[&path], &options, progress)?.batch(&[Some(0), None]);
    }
    Ok(())
}
