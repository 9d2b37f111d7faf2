//! Megatron's `.idx` beside a sound `.bin`, and the samples that each order draws from the two.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainio_core::{Progress, Result, Silent};
use trainio_datasets::{Dataset, Kind, Order, PretrainingOptions, build_datasets};
use trainio_fuzz::{attempt, mutate, place, put, samples, start};
use trainio_token_files::indexed::{TokenFile, TokenType, verify};

fuzz_target!(init: start("idx", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::number, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    samples::vocabulary();
    put("input.bin", &[5, 0].repeat(1024));
    let seed = |(token_type, num_documents): (TokenType, usize)| {
        samples::tokens("sample", token_type, num_documents)?;
        place("sample.idx").read()
    };
    put("input.idx", &seed((TokenType::U16, 9))?);
    (0..4).try_for_each(|choice| draw_samples(choice, &Silent))?;
    let usual = (1..12).map(|num_documents| (TokenType::U16, num_documents));
    usual.chain(TokenType::ALL.map(|token_type| (token_type, 2))).map(seed).collect()
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    put("input.idx", bytes);
    let (file, _faults) = TokenFile::open_damaged(&place("input"))?;
    for at in 0..file.num_sequences().min(32) {
        let _ = (file.sequence(at).map(|it| it.to_ids()), file.document_of(at), file.mode(at));
    }
    for at in 0..file.num_documents().min(32) {
        let _ = file.document(at).and_then(|sequences| file.token_range_of(sequences));
    }
    // One reader of the whole index for each input keeps the runs short.
    match bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>() % 5 {
        4 => verify(&file, Some(10), progress).map(drop),
        choice => draw_samples(choice, progress),
    }
}

fn draw_samples(choice: usize, progress: &dyn Progress) -> Result<()> {
    let kind = [Kind::Gpt, Kind::Bert][choice / 2];
    let options = PretrainingOptions {
        kind,
        order: [Order::Stable, Order::Megatron][choice % 2],
        paths: place("input").to_string().into(),
        tokenizer: (kind == Kind::Bert).then(|| place("vocab.txt").to_string()),
        seq_length: 8,
        split: Some("1,0,0".into()),
        num_samples: [Some(8), None, None],
        ..PretrainingOptions::default()
    };
    for dataset in build_datasets(&options, progress)?.iter().flatten() {
        let count = dataset.num_samples().min(8);
        let _ = dataset.summary(0..count, count, progress);
        (0..count).for_each(|at| drop((dataset.batch(&[Some(at)]), dataset.provenance(at))));
    }
    Ok(())
}
