//! The loader over a source whose batches are their own sample numbers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use serde_json::json;
use trainio_core::{Error, Progress, Result, Sample};
use trainio_datasets::{Batch, Dataset, Field, Identity, Provenance, SourceSummary, Traits};
use trainio_store::Prefetch;

use crate::{Loader, LoaderOptions, Next, SamplerKind, Samples};

#[derive(Clone, Default)]
struct Numbers {
    len: u64,
    is_one_epoch: bool,
    num_built: Arc<AtomicU64>,
    /// Called with each sample, to fail or stall.
    hook: Option<Arc<dyn Fn(u64) -> Result<()> + Send + Sync>>,
}

impl Dataset for Numbers {
    fn num_samples(&self) -> u64 {
        self.len
    }

    fn traits(&self) -> Traits {
        Traits { is_one_epoch: self.is_one_epoch, ..Traits::default() }
    }

    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>> {
        self.num_built.fetch_add(1, SeqCst);
        if let Some(hook) = &self.hook {
            numbers.iter().try_for_each(|&number| hook(number))?;
        }
        Ok(numbers.iter().map(|&it| Sample { ids: vec![it as u32], ..Sample::default() }).collect())
    }

    /// Each sample takes just under a megabyte, and a padding sample has the number -1.
    fn collate(&self, samples: Vec<Sample>) -> Result<Batch> {
        let numbers = samples.iter().map(|it| if it.is_padding() { -1 } else { it.ids[0].into() });
        let ballast = Field::Bool(vec![false; samples.len() * ((1 << 20) - 8)], Vec::new());
        let fields = vec![("numbers", Field::I64(numbers.collect(), Vec::new())), ("", ballast)];
        Ok(Batch { fields, ..Batch::default() })
    }

    fn prefetch(&self, _: &[u64]) -> Prefetch {
        Prefetch::default()
    }

    fn provenance(&self, _: u64) -> Result<Provenance> {
        Ok(Provenance::default())
    }

    fn summary(&self, _: Range<u64>, _: u64, _: &dyn Progress) -> Result<Vec<SourceSummary>> {
        Ok(Vec::new())
    }

    fn identity(&self) -> Identity {
        Identity::from_iter([("name".to_owned(), json!("numbers"))])
    }
}

fn numbers(len: u64) -> Numbers {
    Numbers { len, ..Numbers::default() }
}

fn sizes(micro_batch_size: u64, global: u64) -> LoaderOptions {
    LoaderOptions { micro_batch_size, global_batch_size: Some(global), ..LoaderOptions::default() }
}

fn group(source: &Numbers, options: &LoaderOptions, dp_size: u64) -> Vec<Loader> {
    let place =
        |rank| LoaderOptions { dp_rank: Some(rank), dp_size: Some(dp_size), ..options.clone() };
    (0..dp_size).map(|rank| Loader::new(Arc::new(source.clone()), &place(rank)).unwrap()).collect()
}

fn one(loader: &mut Loader) -> Result<Samples> {
    loader.pass()?.next().expect("a batch").map(numbers_in)
}

fn numbers_in(batch: Batch) -> Samples {
    let Some(Field::I64(numbers, _)) = batch.get("numbers") else { panic!("no numbers") };
    numbers.iter().map(|&number| number.try_into().ok()).collect()
}

/// The sorted samples of the next step of all ranks.
fn step(group: &mut [Loader]) -> Samples {
    let count = group[0].sampler().num_micro_batches(group[0].cursor().consumed);
    let mut samples = Vec::new();
    for loader in group {
        (0..count).for_each(|_| samples.extend(one(loader).unwrap()));
    }
    samples.sort();
    samples
}

fn wait_until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(1));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn a_resized_run_has_the_steps_of_an_unbroken_one(
        layouts in prop::array::uniform2((1..3u64, 1..4u64, any::<bool>(), 0..3usize)),
        (num_steps, is_one_epoch, prefetch) in (0..9usize, any::<bool>(), 0..9usize),
    ) {
        let source = Numbers { is_one_epoch, ..numbers(if is_one_epoch { 50 } else { 999 }) };
        let options = LoaderOptions { rampup_batch_size: Some([12, 12, 100]), ..sizes(1, 36) };
        let [mut before, mut after] = layouts.map(|(micro_batch_size, dp_size, strided, workers)| {
            let sampler = if strided { SamplerKind::Batch } else { SamplerKind::Single };
            let (num_workers, prefetch) = (Some(workers), Some(prefetch));
            let options = LoaderOptions { micro_batch_size, sampler, num_workers, prefetch, ..options.clone() };
            group(&source, &options, dp_size)
        });
        let mut unbroken = group(&source, &options, 1);
        for _ in 0..num_steps {
            prop_assert_eq!(step(&mut before), step(&mut unbroken));
        }
        // Part of a step does not count.
        one(&mut before[0]).unwrap();
        let state = unbroken[0].state();
        prop_assert!(before.iter().all(|loader| loader.state() == state));
        after.iter_mut().for_each(|loader| loader.restore(&state.to_value().unwrap()).unwrap());
        for _ in 0..4 {
            prop_assert_eq!(step(&mut after), step(&mut unbroken));
        }
    }

    #[test]
    fn evaluation_gives_each_sample_once_in_equal_steps(
        len in 1..60u64, micro in 1..4u64, dp_size in 1..5u64, accumulation in 1..3u64,
    ) {
        let global = micro * dp_size * accumulation;
        let options = LoaderOptions { evaluation: Some(true), ..sizes(micro, global) };
        let mut seen = Vec::new();
        for mut loader in group(&numbers(len), &options, dp_size) {
            one(&mut loader).unwrap();
            let batches: Vec<_> = loader.pass().unwrap().map(|it| numbers_in(it.unwrap())).collect();
            prop_assert_eq!(batches.len() as u64, len.div_ceil(global) * accumulation);
            prop_assert_eq!(loader.len_of_pass(), Ok(batches.len() as u64));
            let has_enough = len >= batches.len() as u64 * dp_size;
            prop_assert!(!has_enough || batches.iter().all(|batch| batch[0].is_some()));
            seen.extend(batches.into_iter().flatten().flatten());
        }
        seen.sort();
        prop_assert_eq!(seen, Vec::from_iter(0..len));
    }
}

#[test]
fn each_epoch_is_a_new_shuffle_of_everything() {
    let source = Numbers { is_one_epoch: true, ..numbers(10) };
    let mut loader = Loader::new(Arc::new(source), &sizes(2, 4)).unwrap();
    let mut pass = || {
        loader.pass().unwrap().flat_map(|it| numbers_in(it.unwrap())).flatten().collect::<Vec<_>>()
    };
    let passes = [pass(), pass()];
    assert_eq!(passes.each_ref().map(Vec::len), [12, 8]);
    // Saved states point into this stream: changing it takes a new `SHUFFLE_VERSION`.
    assert_eq!(passes.concat(), [7, 6, 8, 1, 2, 5, 3, 9, 4, 0, 9, 7, 5, 3, 8, 1, 0, 4, 2, 6]);
}

#[test]
fn sizes_already_past_need_not_divide() {
    let options = LoaderOptions { rampup_batch_size: Some([4, 4, 40]), ..sizes(1, 12) };
    let mut loader = group(&numbers(100), &options, 3).remove(0);
    let error = loader.begin_pass().unwrap_err();
    assert!(error.message().starts_with("the global batch size 4, due at sample 0, is not"));
    loader.seek(44).unwrap();
    assert_eq!(loader.len_of_pass(), Ok(16));
}

#[test]
fn a_failed_batch_is_reported_in_its_turn_and_tried_again() {
    let num_failures = AtomicU64::new(0);
    let hook = move |sample| match sample == 5 && num_failures.fetch_add(1, SeqCst) == 0 {
        true => Err(Error::bad_input("flaky")),
        false => Ok(()),
    };
    let source = Numbers { hook: Some(Arc::new(hook)), ..numbers(8) };
    let mut loader = Loader::new(Arc::new(source), &sizes(2, 2)).unwrap();
    let outcomes: Vec<_> = loader.pass().unwrap().map(|batch| batch.is_ok()).collect();
    assert_eq!((outcomes, loader.state().consumed_samples), (vec![true, true, false], 4));
    assert_eq!(one(&mut loader), Ok(vec![Some(4), Some(5)]));
}

#[test]
#[should_panic = "a bug"]
fn a_panic_on_a_thread_reaches_the_caller() {
    let source = Numbers { hook: Some(Arc::new(|_| panic!("a bug"))), ..numbers(8) };
    let mut loader = Loader::new(Arc::new(source), &sizes(1, 1)).unwrap();
    loader.begin_pass().unwrap();
    while let Ok(Next::Pending) = loader.next(Duration::ZERO) {}
}

#[test]
fn threads_start_late_stay_within_memory_and_end_with_the_loader() {
    let source = numbers(1 << 20);
    let num_built = Arc::clone(&source.num_built);
    let mut loader = Loader::new(Arc::new(source), &sizes(64, 64)).unwrap();
    loader.begin_pass().unwrap();
    assert_eq!(num_built.load(SeqCst), 0);
    one(&mut loader).unwrap();
    wait_until(|| num_built.load(SeqCst) >= 5);
    assert_eq!(loader.state().consumed_samples, 64);
    drop(loader);
    wait_until(|| Arc::strong_count(&num_built) == 1);
    assert_eq!(num_built.load(SeqCst), 5, "the one taken, and 256 MB ahead");
}

#[test]
fn a_stalled_read_blocks_neither_the_caller_nor_a_drop() {
    let stall = |_| loop {
        std::thread::park();
    };
    let source = Numbers { hook: Some(Arc::new(stall)), ..numbers(1) };
    let num_built = Arc::clone(&source.num_built);
    let mut loader = Loader::new(Arc::new(source), &sizes(1, 1)).unwrap();
    loader.begin_pass().unwrap();
    assert!(matches!(loader.next(Duration::ZERO), Ok(Next::Pending)));
    wait_until(|| num_built.load(SeqCst) == 1);
    assert!(matches!(loader.next(Duration::from_millis(5)), Ok(Next::Pending)));
}
