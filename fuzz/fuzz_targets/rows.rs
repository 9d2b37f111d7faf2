//! Finding the format of a file of rows, and reading it. An input's first byte chooses the file's
//! name and the options, and the rest is the file.

#![no_main]

use std::io::Write;

use libfuzzer_sys::fuzz_target;
use serde_json::{Value, json};
use trainio_core::{ErrorKind, Result};
use trainio_fuzz::{attempt, put, start};
use trainio_rows::{Input, RawRow, ReadOptions, Row, RowBatch, TextBuffer, TextRows};

const NAMES: [&str; 8] = ["a", "a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt", "a.gz", "b"];
const UNITS: [TextRows; 4] = [TextRows::Line, TextRows::Line, TextRows::Paragraph, TextRows::File];
const ENCODINGS: [Option<&str>; 8] =
    [None, None, None, Some("utf-8"), Some("utf-16be"), Some("gb18030"), Some("iso-2022-jp"), None];
/// With this first byte or a higher one, the file is repeated until it outgrows the sniffed sample.
const REPEATED: u8 = 252;
const MAX_ROWS: usize = 100;

fuzz_target!(init: start("rows", seeds), |bytes: &[u8]| attempt(|_| read(bytes)));

fn seeds() -> Result<Vec<Vec<u8>>> {
    let row = json!({"text": ["é \"b\"\n", "c"], "n": [-1.5e3, null, {"id": true}]});
    let lines = format!("{row}\n{{\"text\": \"\\ud83d\\ude00\", \"x\": NaN}}\r\n");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(lines.as_bytes()).unwrap();
    let files = [
        lines.clone().into_bytes(),
        format!("{:#}", json!([row, row])).into_bytes(),
        b"# title\nid,text\n1,\"a \"\"b\"\"\nc\"\n2,d\n".to_vec(),
        b"\xef\xbb\xbfid\ttext\r\n1\t\"a\" b\r\n".to_vec(),
        b"sep=;\nid; text\n1; a\n".to_vec(),
        b"One line.\nAnother, too.\n\nA paragraph.\n".to_vec(),
        format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        gzip.finish().unwrap(),
        zstd::encode_all(lines.as_bytes(), 1).unwrap(),
    ];
    Ok(files.iter().flat_map(|file| [0, REPEATED].map(|it| [&[it], &file[..]].concat())).collect())
}

fn read(bytes: &[u8]) -> Result<()> {
    let Some((&choice, content)) = bytes.split_first() else { return Ok(()) };
    let times = if choice >= REPEATED { 17_000 / content.len().max(1) + 1 } else { 1 };
    let name = NAMES[usize::from(if choice >= REPEATED { choice - REPEATED } else { choice % 8 })];
    let (content, text_rows) = (content.repeat(times), UNITS[usize::from(choice / 8 % 4)]);
    let encoding = ENCODINGS[usize::from(choice / 32)].map(str::to_owned);
    let options = ReadOptions { text_rows, encoding, ..ReadOptions::default() };
    let input = Input::open(&[put(name, &content).to_string()], &options)?;
    input.notes();

    let (whole, parts) = (rows(input.batches()), input.parts(content.len() as u64 / 2 + 1)?);
    if parts.len() > 1 {
        assert_eq!(whole, rows(input.batches_of(&parts)), "cuts change no row");
    }
    Ok(())
}

/// The first rows or their faults, each with its line, up to the first fault that ends a job.
fn rows(batches: impl Iterator<Item = Result<RowBatch>>) -> Vec<(String, Result<Row>)> {
    let mut found = Vec::new();
    for batch in batches {
        let batch = match batch {
            Ok(batch) => batch,
            Err(error) => return [found, vec![(String::new(), Err(error))]].concat(),
        };
        for raw in batch.rows() {
            let row = raw.parse();
            check_texts(&raw, &row);
            let is_fatal = row.as_ref().is_err_and(|error| error.kind() != ErrorKind::BadRow);
            found.push((if found.len() < 8 { raw.place().to_string() } else { "".into() }, row));
            if is_fatal || found.len() == MAX_ROWS {
                return found;
            }
        }
    }
    found
}

/// The pass that builds no tree must give what the full parse does.
fn check_texts(raw: &RawRow<'_>, row: &Result<Row>) {
    let mut texts = Vec::new();
    let visited = raw.visit_texts("text", &mut TextBuffer::default(), |text| {
        texts.push(Value::from(text));
        Ok(())
    });
    match row.as_ref().map(|row| row.get("text")) {
        Err(_) => assert!(visited.is_err()),
        Ok(Some(text @ Value::String(_))) => assert_eq!(texts, std::slice::from_ref(text)),
        Ok(Some(Value::Array(all))) if visited.is_ok() => assert_eq!(texts, *all),
        Ok(_) => {}
    }
}
