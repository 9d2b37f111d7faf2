//! Tests through files, as a caller reads them.

mod formats;
mod parquet;
mod properties;
mod refusals;

use std::io::Write;

use serde_json::{Value, json};
use tempfile::TempDir;
use trainio_core::{Error, Result};

use crate::{Input, ReadOptions, RowBatch};

/// A row with its place, or an error with the place in its message.
type Outcome = Result<(String, Value)>;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
        self.path(name)
    }

    fn open(&self, name: &str, bytes: impl AsRef<[u8]>, options: &ReadOptions) -> Result<Input> {
        Input::open(&[self.write(name, bytes)], options)
    }
}

fn outcomes(batches: impl Iterator<Item = Result<RowBatch>>) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    for batch in batches {
        match batch {
            Err(error) => outcomes.push(Err(error)),
            Ok(batch) => outcomes.extend(batch.rows().map(|raw| match raw.parse() {
                Ok(row) => Ok((raw.place().to_string(), Value::Object(row))),
                Err(error) => Err(error.at(raw.place())),
            })),
        }
    }
    outcomes
}

fn read_with(name: &str, bytes: impl AsRef<[u8]>, options: &ReadOptions) -> Vec<Result<Value>> {
    let folder = Folder::new();
    match folder.open(name, bytes, options) {
        Ok(input) => outcomes(input.batches()).into_iter().map(|it| Ok(it?.1)).collect(),
        Err(error) => vec![Err(error)],
    }
}

fn rows(name: &str, bytes: impl AsRef<[u8]>) -> Vec<Value> {
    let read = read_with(name, bytes, &ReadOptions::default());
    read.into_iter().map(|row| row.unwrap_or_else(|error| panic!("{error}"))).collect()
}

fn first_error(name: &str, bytes: impl AsRef<[u8]>) -> Error {
    let read = read_with(name, bytes, &ReadOptions::default());
    read.into_iter().find_map(Result::err).unwrap_or_else(|| panic!("{name} was read"))
}

fn text_rows(texts: &[&str]) -> Vec<Value> {
    texts.iter().map(|text| json!({ "text": text })).collect()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}
