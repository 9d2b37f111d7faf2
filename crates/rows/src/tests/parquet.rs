//! Parquet's parts, projection and damage. Files from other writers are tested from Python.

use std::sync::Arc;

use ::parquet::arrow::ArrowWriter;
use ::parquet::file::properties::WriterProperties;
use arrow_array::builder::{ListBuilder, StringBuilder};
use arrow_array::{ArrayRef, Int32Array, RecordBatch, StringArray, StructArray};
use trainio_core::ErrorKind;

use super::*;
use crate::TextBuffer;

/// 50 rows in groups of 7.
fn sample() -> Vec<u8> {
    let texts = StringArray::from_iter_values((0..50).map(|n| format!("row {n}")));
    let evens = Int32Array::from_iter((0..50).map(|n| (n % 2 == 0).then_some(n)));
    let meta = StructArray::try_from(vec![("even", Arc::new(evens) as ArrayRef)]).unwrap();
    let mut tags = ListBuilder::new(StringBuilder::new());
    (0..50).for_each(|n| tags.append_value(vec![Some("t"); n % 3]));
    let columns: [(_, ArrayRef); 3] =
        [("Text", Arc::new(texts)), ("meta", Arc::new(meta)), ("tags", Arc::new(tags.finish()))];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(7)).build();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn nested_values_are_read_without_the_nulls_that_arrow_added() {
    let read = rows("a.bin", sample());
    assert_eq!(read[1], json!({"Text": "row 1", "meta": {}, "tags": ["t"]}));
    assert_eq!(read[2], json!({"Text": "row 2", "meta": {"even": 2}, "tags": ["t", "t"]}));
}

#[test]
fn parts_and_batches_of_any_size_give_the_rows_of_the_file() {
    let folder = Folder::new();
    let mut input = folder.open("a.parquet", sample(), &ReadOptions::default()).unwrap();
    let expected = outcomes(input.batches());
    assert!(expected[49].as_ref().unwrap().0.ends_with("a.parquet, row 50"));
    let parts = input.parts(1).unwrap();
    let hashes =
        parts.iter().map(|part| input.part_fingerprint(part, &trainio_core::Silent).unwrap());
    assert_eq!(hashes.collect::<std::collections::HashSet<_>>().len(), 8);
    for size in (1..2000).step_by(97) {
        input.sizes.batch_bytes = size;
        let parts = input.parts(size as u64).unwrap();
        assert_eq!(outcomes(input.batches_of(&parts)), expected);
        let sizes = input.batches_of(&parts).map(|batch| batch.unwrap().num_input_bytes());
        assert_eq!(Some(sizes.sum()), input.num_bytes());
    }
}

#[test]
fn only_named_columns_are_decoded_but_all_are_listed() {
    let options = ReadOptions { only_keys: Some(vec!["text".into()]), ..ReadOptions::default() };
    let folder = Folder::new();
    let batch = folder.open("a", sample(), &options).unwrap().batches().next().unwrap().unwrap();
    let raw = batch.rows().next().unwrap();
    assert_eq!(json!(raw.parse().unwrap()), json!({"Text": "row 0"}));
    let error = raw.visit_texts("body", &mut TextBuffer::default(), |_| Ok(())).unwrap_err();
    assert_eq!(error.message(), "there is no key `body`; found `Text`, `meta`, `tags`");
}

#[test]
fn invalid_utf8_loses_one_row() {
    let mut bytes = sample();
    let at = memchr::memmem::find(&bytes, b"row 3").unwrap();
    bytes[at] = 0xff;
    let read = read_with("a.parquet", bytes, &ReadOptions::default());
    assert_eq!(read[3].as_ref().unwrap_err().kind(), ErrorKind::BadRow);
    assert_eq!(read.iter().flatten().count(), 49);
}

#[test]
fn a_damaged_byte_never_panics_or_loses_rows_silently() {
    let clean = sample();
    for at in (4..clean.len()).step_by(5) {
        let mut bytes = clean.clone();
        bytes[at] ^= [0x01, 0x7f, 0xff][at % 3];
        let read = read_with("a.parquet", bytes, &ReadOptions::default());
        let has_failed =
            read.iter().any(|row| row.as_ref().is_err_and(|it| it.kind() != ErrorKind::BadRow));
        assert!(has_failed || read.len() == 50, "byte {at}");
    }
}
