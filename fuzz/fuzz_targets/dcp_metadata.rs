//! The `.metadata` of a distributed checkpoint, beside sound data files.

#![no_main]

use std::collections::HashMap;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainio_checkpoint::run::{History, Metrics, Retention, Save, Share, step_folder, write_part};
use trainio_checkpoint::{inspect, verify};
use trainio_core::{Progress, Result, Silent};
use trainio_fuzz::{attempt, mutate, place, put, samples, start};

fuzz_target!(init: start("dcp_metadata", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::pickle, (data, size, max_size, seed))
});

/// Two ranks each hold half of the columns of `model.w`.
fn seeds() -> Result<Vec<Vec<u8>>> {
    let (save, state) = (Save::begin(&place("run"), 7, &Silent)?, samples::state()?);
    for rank in 0..2 {
        let share = Share { shape: vec![2, 6], offsets: vec![0, 3 * rank as u64] };
        let shares = HashMap::from([("model.w".to_owned(), share)]);
        let is_mine = |key: &str| rank == 0 || key == "model.w";
        write_part((save.folder(), rank), &state, &is_mine, &shares, &Silent)?;
    }
    save.commit(2, Metrics::new(), (&Retention::default(), &mut History::default()), &Silent)?;
    step_folder(&place("run"), 7).rename(&place("dcp"))?;
    // The manifest's hash would refuse every other index.
    place("dcp/trainio.json").remove()?;
    assert!(verify(&place("dcp"), false, &Silent)?.ok);
    Ok(vec![place("dcp/.metadata").read()?])
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    put("dcp/.metadata", bytes);
    inspect(&place("dcp"))?;
    verify(&place("dcp"), false, progress).map(drop)
}
