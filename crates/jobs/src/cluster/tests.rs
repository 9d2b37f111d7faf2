//! The driver against real workers, on a scheduler that loses, repeats and reorders at will.

use std::fs;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use serde_json::json;
use trainio_core::{Error, ErrorKind, Result, Silent};
use trainio_rows::OnBadRow;
use trainio_store::Location;

use super::{Cluster, Recipient, Worker, pack_on, tokenize_on};
use crate::RunOptions;
use crate::pack::{PackOptions, pack};
use crate::tokenize::{TokenizeOptions, TokenizeReport, tokenize};

const TOKENIZER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tokenizer");

/// Each step takes one of `choices`: which task is next, and whether its worker is lost.
#[derive(Default)]
struct Unruly {
    num_slots: usize,
    choices: Vec<u8>,
    fails_at_step: Option<usize>,
    num_steps: usize,
    job: Vec<u8>,
    waiting: Vec<(Recipient, String)>,
    workers: [Option<Worker>; 2],
}

impl Cluster for Unruly {
    fn num_slots(&mut self, _: usize) -> Result<usize> {
        Ok(self.num_slots.max(1))
    }

    fn start(&mut self, job: &[u8], _: usize) -> Result<()> {
        self.job = job.to_vec();
        Ok(())
    }

    fn send(&mut self, to: Recipient, task: &str) -> Result<()> {
        self.waiting.push((to, task.to_owned()));
        Ok(())
    }

    fn receive(&mut self, _: Duration) -> Result<Option<String>> {
        self.num_steps += 1;
        if self.fails_at_step == Some(self.num_steps) {
            return Err(Error::new(ErrorKind::Cluster, "the head is gone"));
        }
        let choice = usize::from(self.choices.pop().unwrap_or(0));
        let (to, task) = self.waiting.remove(choice % self.waiting.len());
        let worker = &mut self.workers[usize::from(to == Recipient::Merger)];
        let run = |worker: &mut Option<Worker>| {
            worker.get_or_insert_with(|| Worker::new(&self.job).unwrap()).run(&task, &Silent)
        };
        if choice >= 200 {
            // It has done the work, and dies before it can say so.
            run(worker)?;
            *worker = None;
        }
        run(worker).map(Some)
    }

    fn interrupt(&mut self) -> Result<()> {
        self.waiting.clear();
        Ok(())
    }
}

fn write_rows(folder: &Path, word: &str) -> Vec<String> {
    let row = |n: usize| match n {
        _ if n.is_multiple_of(97) => json!({"unknown": n}),
        ..590 => json!({"text": format!("row {n} {}", "yes ".repeat(n % 30)), "title": "a title"}),
        _ => json!({"text": word, "title": ""}),
    };
    let path = folder.join("rows.jsonl");
    fs::write(&path, (0..600).map(|n| format!("{}\n", row(n))).collect::<String>()).unwrap();
    vec![path.display().to_string()]
}

/// All that is in a folder, hidden or not.
fn content(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = Location::from(folder).list().unwrap();
    entries.iter().map(|file| (file.file_name(), file.read().unwrap())).collect()
}

fn run_tokenize(
    cluster: Option<&mut Unruly>,
    inputs: &[String],
    folder: &Path,
    run_options: &RunOptions,
) -> Result<TokenizeReport> {
    let mut options = TokenizeOptions {
        inputs: inputs.to_vec(),
        output: folder.join("out").into(),
        tokenizer: TOKENIZER.to_owned(),
        running: run_options.clone(),
        ..TokenizeOptions::default()
    };
    options.documents.json_keys.push("title".to_owned());
    options.reading.on_bad_row = OnBadRow::Skip;
    match cluster {
        Some(cluster) => tokenize_on(cluster, &options, &Silent),
        None => tokenize(&options, &Silent),
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(6))]

    #[test]
    fn no_order_or_loss_changes_the_tokens(
        choices in prop::collection::vec(any::<u8>(), 60),
        num_slots in 1_usize..4,
        shard in prop::option::of(Just("1/2".parse().unwrap())),
        overwrite: bool,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let (inputs, at) = (write_rows(folder.path(), "end"), |name| folder.path().join(name));
        let options = RunOptions { shard, overwrite, ..RunOptions::default() };
        let mut cluster = Unruly { num_slots, choices, ..Unruly::default() };

        let here = run_tokenize(None, &inputs, &at("here"), &options).unwrap();
        let spread = run_tokenize(Some(&mut cluster), &inputs, &at("spread"), &options).unwrap();

        assert_eq!((spread.totals, spread.notes), (here.totals, here.notes));
        assert_eq!(content(&at("spread")), content(&at("here")));
    }

    #[test]
    fn no_order_or_loss_changes_the_packs(
        choices in prop_oneof![Just(vec![255; 60]), prop::collection::vec(any::<u8>(), 60)],
    ) {
        let folder = tempfile::tempdir().unwrap();
        let (inputs, at) = (write_rows(folder.path(), "the end"), |name| folder.path().join(name));
        let options = |name| {
            let mut options = PackOptions {
                inputs: inputs.clone(),
                output: at(name).join("out.npy").into(),
                tokenizer: TOKENIZER.to_owned(),
                ..PackOptions::default()
            };
            (options.packing.pack_size, options.reading.on_bad_row) = (256, OnBadRow::Skip);
            options
        };
        let mut cluster = Unruly { num_slots: 2, choices, ..Unruly::default() };

        let here = pack(&options("here"), &Silent).unwrap();
        let spread = pack_on(&mut cluster, &options("spread"), &Silent).unwrap();

        assert_eq!(spread.totals, here.totals);
        assert_eq!(content(&at("spread")), content(&at("here")));
    }
}

#[test]
fn a_rerun_keeps_only_the_shards_that_are_intact_and_of_the_same_input() {
    let folder = tempfile::tempdir().unwrap();
    let (inputs, at) = (write_rows(folder.path(), "old"), |name| folder.path().join(name));
    let options = RunOptions::default();
    // The merger is never chosen while a shard waits, so all of them are made.
    let mut failing = Unruly { num_slots: 50, fails_at_step: Some(26), ..Unruly::default() };
    let error = run_tokenize(Some(&mut failing), &inputs, &at("spread"), &options).unwrap_err();
    assert!(error.hint().unwrap().contains(".out.shards"));

    let shards = Location::from(at("spread").join(".out.shards")).list().unwrap();
    let first = shards.iter().find(|file| file.file_name().ends_with("_text_document.bin"));
    let first = first.unwrap().to_string();
    let mut damaged = fs::read(&first).unwrap();
    damaged[9] ^= 1;
    fs::write(&first, damaged).unwrap();
    write_rows(folder.path(), "new");

    let mut smaller = Unruly::default();
    let spread = run_tokenize(Some(&mut smaller), &inputs, &at("spread"), &options).unwrap();
    let here = run_tokenize(None, &inputs, &at("here"), &options).unwrap();
    assert!((300..550).contains(&spread.num_resumed_rows), "{}", spread.num_resumed_rows);
    assert_eq!(spread.totals, here.totals);
    assert_eq!(content(&at("spread")), content(&at("here")));
}

#[test]
fn a_worker_refuses_the_job_of_another_version() {
    let error = Worker::new(b"0.0.1\n{}\n").err().unwrap();
    assert!(error.message().ends_with("but the driver has 0.0.1"));
}
