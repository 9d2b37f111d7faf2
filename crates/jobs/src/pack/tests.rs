use std::fs;

use serde_json::json;
use trainio_core::{Column, Sample, Silent};
use trainio_rows::BatchPosition;
use trainio_store::{Location, Staged};
use trainio_token_files::packed::SHARD_MAGIC;

use super::shard::ShardFile;
use super::spill::{SpillBlock, read_sample, read_table};
use super::*;
use crate::Shard;
use crate::account::ledger::{Entry, for_each_block};

const TOKENIZER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tokenizer");

fn new_spill(folder: &tempfile::TempDir) -> Staged {
    let mut staged = Staged::create(&folder.path().join("spill").into()).unwrap();
    staged.append(SHARD_MAGIC).map(|()| staged).unwrap()
}

/// The samples in a spill, each with the file and the line of its row.
fn spilled_samples(mut staged: Staged) -> Vec<(Sample, usize, u64)> {
    let (spill, mut found) = (staged.read_back().unwrap(), Vec::new());
    for_each_block(&spill, SHARD_MAGIC.len() as u64, |block| {
        let places =
            block.rows().flat_map(|(entry, place, _)| vec![place; entry.num_samples as usize]);
        for (place, spilled) in places.zip(read_table(&spill, &block)?) {
            let mut sample = Sample::default();
            read_sample(&spill, (spilled.start, spilled.num_words), &mut Vec::new(), &mut sample)?;
            found.push((sample, place.file(), place.line()));
        }
        Ok(())
    })
    .unwrap();
    found
}

#[test]
fn a_sample_keeps_its_sequences_and_columns_in_the_spill() {
    let mut pair = Sample { ends: vec![2, 5], ..Sample::default() };
    pair.extend(&[7, 8, 9], false);
    pair.extend(&[10, 11], true);
    pair.set("is_desirable", Column::Flag(true));
    let (folder, mut block) = (tempfile::tempdir().unwrap(), SpillBlock::default());
    block.push(&pair, 0..5, 2, |length| length);
    block.push(&pair, 1..4, 1, |length| length);
    block.rows.push(Entry { line: 1 << 39, num_samples: 2, ..Entry::default() }, None);
    let mut staged = new_spill(&folder);
    block.write(BatchPosition { file: 3, part_start: 0, num_lines: 9 }, &mut staged).unwrap();

    let [(whole, 3, line), (cut, ..)] = &spilled_samples(staged)[..] else {
        panic!("two samples of file 3 were written")
    };
    assert_eq!((whole, *line), (&pair, 1 << 39));
    assert_eq!((&cut.ids[..], &cut.ends[..]), (&[8, 9, 10][..], &[1, 3][..]));
}

#[test]
fn samples_know_their_file_and_line_whichever_shard_read_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let is_blank = |line: &u64| line.is_multiple_of(7);
    let row = |line| match is_blank(&line) {
        true => "\r\n".to_owned(),
        false => format!("{}\r\n", json!({"text": format!("row {line} {}", "yes ".repeat(9))})),
    };
    let inputs = ["a.jsonl", "b.jsonl"].map(path);
    inputs.iter().for_each(|it| fs::write(it, (1..=900).map(row).collect::<String>()).unwrap());

    let mut staged = new_spill(&folder);
    for index in 0..5 {
        let mut options = PackOptions {
            inputs: inputs.iter().map(|it| it.display().to_string()).collect(),
            output: Location::from(path(&format!("{index}.parquet"))),
            tokenizer: TOKENIZER.to_owned(),
            ..PackOptions::default()
        };
        (options.packing.pack_size, options.running.shard) = (128, Shard::new(index, 5).ok());
        pack(&options, &Silent).unwrap();
        let file = options.output.open().unwrap();
        ShardFile::read(&file).unwrap().copy(&file, &Silent, |it| staged.append(it)).unwrap();
    }

    let found = spilled_samples(staged).into_iter().map(|(_, file, line)| (file, line));
    let lines = |file| (1..=900).filter(|line| !is_blank(line)).map(move |line| (file, line));
    assert!(found.eq(lines(0).chain(lines(1))));
}
