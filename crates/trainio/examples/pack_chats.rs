//! Packs chats and reads the packs back, with the library alone:
//! `cargo run -p trainio --example pack_chats -- examples/chats.jsonl examples/tokenizer out/packs.parquet`.

use std::process::ExitCode;

use trainio::pack::{IGNORED_LABEL, PackOptions, PackedFile};
use trainio::{Result, Silent, pack};

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [chats, tokenizer, output] = arguments.as_slice() else {
        eprintln!("usage: pack_chats CHATS TOKENIZER OUTPUT");
        return 2.into();
    };
    match pack_and_read(chats, tokenizer, output) {
        Ok(lines) => {
            lines.iter().for_each(|line| println!("{line}"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Gives a line about each pack.
fn pack_and_read(chats: &str, tokenizer: &str, output: &str) -> Result<Vec<String>> {
    let mut options = PackOptions {
        inputs: vec![chats.to_owned()],
        output: output.parse()?,
        tokenizer: tokenizer.to_owned(),
        ..PackOptions::default()
    };
    options.packing.pack_size = 512;
    let report = pack(&options, &Silent)?;
    report.notes.iter().for_each(|note| eprintln!("note: {note}"));

    let file = PackedFile::open(output)?;
    let describe = |number| {
        let pack = file.pack(number)?;
        let (num_samples, num_tokens) = (pack.num_samples(), pack.ids().len());
        let num_trained = pack.labels().filter(|&label| label != IGNORED_LABEL).count();
        Ok(format!("{num_samples} chats, {num_tokens} tokens, {num_trained} trained"))
    };
    (0..file.num_packs()).map(describe).collect()
}

#[test]
fn every_example_chat_is_read_back() {
    let example = |name| format!("{}/../../examples/{name}", env!("CARGO_MANIFEST_DIR"));
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("packs.parquet").display().to_string();
    let lines = pack_and_read(&example("chats.jsonl"), &example("tokenizer"), &output).unwrap();
    let num_chats = |line: &String| line.split(' ').next().unwrap().parse::<usize>().unwrap();
    assert_eq!(lines.iter().map(num_chats).sum::<usize>(), 12);
}
