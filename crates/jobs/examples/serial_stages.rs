//! Times the stages of `tokenize` that run on one thread at a time, and prints their seconds as
//! JSON: `cargo run --release --example serial_stages -- FILE TOKENIZER OUTPUT_PREFIX`.

use std::time::Instant;

use serde_json::json;
use trainio_core::{Error, Result, Silent};
use trainio_rows::{Input, ReadOptions, TextBuffer};
use trainio_store::Location;
use trainio_token_files::indexed::{Documents, TokenType, TokenWriter};
use trainio_tokenizer::Tokenizer;

fn timed<T>(total: &mut f64, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *total += started.elapsed().as_secs_f64();
    result
}

fn main() -> Result<()> {
    let [file, tokenizer, output] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err(Error::usage("give a file with a `text` column, a tokenizer and a prefix"));
    };
    let [mut hashing, mut reading, mut encoding, mut writing, mut finishing] = [0.0; 5];
    let input = Input::open(std::slice::from_ref(file), &ReadOptions::default())?;
    timed(&mut hashing, || input.fingerprint(0, &Silent))?;

    let mut encoder = Tokenizer::load(tokenizer)?.encoder();
    let output = Location::from(std::path::PathBuf::from(output));
    let mut writer = TokenWriter::create(&output, TokenType::I32, &Silent)?;
    let (mut batches, mut buffer, mut ids) = (input.batches(), TextBuffer::default(), Vec::new());
    while let Some(batch) = timed(&mut reading, || batches.next()).transpose()? {
        let mut documents = Documents::new(TokenType::I32);
        timed(&mut encoding, || {
            batch.rows().try_for_each(|row| {
                ids.clear();
                row.visit_texts("text", &mut buffer, |text| encoder.encode(text, &mut ids))?;
                documents.push_ids(&ids).map(|()| documents.end_document())
            })
        })?;
        timed(&mut writing, || writer.append(&documents))?;
    }
    timed(&mut finishing, || writer.finish(None, json!({}), &Silent)?.publish())?;
    let seconds = json!({
        "hashing": hashing, "reading": reading, "encoding": encoding,
        "writing": writing, "finishing": finishing,
    });
    println!("{seconds}");
    Ok(())
}
