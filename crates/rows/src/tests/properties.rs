//! What must hold for any content.

use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::*;
use crate::decode::SAMPLE_BYTES;
use crate::json::{Bounds, find_texts, parse_row};
use crate::{Format, TextBuffer, TextRows, keys};

const PIECES: &[&str] = &[
    "\n",
    "\n",
    "\r\n",
    "\r",
    " ",
    "\u{feff}",
    "{\"text\":\"a\"}",
    "{\"text\":\n\"é\"}",
    "[",
    "]",
    "{",
    "}",
    ",",
    ",",
    "\"",
    "\"\"",
    "\\",
    "\\u",
    "d800",
    "\\udc00",
    "word",
    "\t",
    ":",
    "1",
    "-",
    ".5",
    "e9",
    "null",
    "\"text\":\"b\",",
    "\"x\":1,\"x\":2,",
];

fn soup() -> impl Strategy<Value = String> {
    prop::collection::vec(select(PIECES), 0..60).prop_map(|pieces| pieces.concat())
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any_text().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        let members = prop::collection::vec(("[a-c\n]{0,2}", inner.clone()), 0..4);
        prop_oneof![
            prop::collection::vec(inner, 0..4).prop_map(Value::from),
            members.prop_map(Value::from_iter),
        ]
    })
}

fn any_text() -> impl Strategy<Value = String> {
    "([a-z ]{0,40}[\"\\\\\n\u{1}é一😀/]?){0,3}"
}

/// A row with texts, in one of three spellings, and often with one mistake put in.
fn nearly_valid_row() -> impl Strategy<Value = String> {
    let texts = prop_oneof![
        any_text().prop_map(Value::from),
        prop::collection::vec(any_text(), 0..3).prop_map(Value::from),
        any_value(),
    ];
    let mistake = prop::option::of((any::<Index>(), 0..2_usize, select(PIECES)));
    (any_value(), texts, any_value(), 0..3, mistake).prop_map(|(a, text, z, spelling, mistake)| {
        let row = json!({"a": a, "text": text, "z": z});
        let mut row = match spelling {
            0 => row.to_string(),
            1 => format!("{row:#}"),
            _ => row.to_string().replace('😀', "\\uD83D\\ude00").replace('一', "\\u4E00"),
        };
        if let Some((at, num_removed, piece)) = mistake {
            let at = row.floor_char_boundary(at.index(row.len()));
            row.replace_range(at..row.ceil_char_boundary(at + num_removed), piece);
        }
        row
    })
}

fn check_cuts(text: &str, options: &ReadOptions, batch_bytes: usize, first_view: Index) {
    // The first read ends somewhere in the text, and each later one soon after.
    let num_blank = SAMPLE_BYTES - first_view.index(text.len());
    let text = format!("{}\n{text}", " ".repeat(num_blank - 1));
    let folder = Folder::new();
    let mut input = folder.open("a", &text, options).unwrap();
    let expected = outcomes(input.batches());
    input.sizes.batch_bytes = batch_bytes;
    assert_eq!(outcomes(input.batches()), expected);
    if let Ok(batches) = input.batches().collect::<Result<Vec<_>>>() {
        assert_eq!(batches.iter().map(RowBatch::num_input_bytes).sum::<u64>(), text.len() as u64);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_parse_agrees_with_serde_json(row in nearly_valid_row()) {
        let mut inexact = Vec::new();
        let ours = parse_row(row.as_bytes(), Bounds::Certain, &mut inexact);
        match (ours, serde_json::from_str::<crate::Row>(&row)) {
            // As text, so that the order of keys counts. Python, too, reads `-0` as 0.
            (Ok(ours), Ok(theirs)) => {
                let [ours, theirs] = [ours, theirs].map(|row| json!(row).to_string());
                prop_assert!(ours == theirs || row.contains("-0"), "{ours} {theirs}");
            }
            (Ok(_), Err(_)) => prop_assert!(!inexact.is_empty()),
            (Err(error), Ok(_)) => prop_assert!(error.message().starts_with("duplicate key")),
            (Err(_), Err(_)) => {}
        }
    }

    #[test]
    fn the_fast_pass_finds_what_the_parse_finds(row in nearly_valid_row()) {
        let mut parsed = Vec::new();
        let outcome = parse_row(row.as_bytes(), Bounds::Certain, &mut Vec::new()).and_then(|row| {
            let mut keep = |text: &str| {
                parsed.push(text.to_owned());
                Ok(())
            };
            keys::visit_texts("text", keys::require_key(&row, "text")?, &mut keep)
        });
        match find_texts(row.as_bytes(), "text", &mut TextBuffer::default()) {
            Some(texts) => prop_assert_eq!(Ok(texts.map(String::from).collect()), outcome.map(|()| parsed)),
            // It may give up on a good row only for an escape in a key, or a repeated key.
            None => prop_assert!(outcome.is_err() || row.contains('\\') || row.matches("\"text\"").count() > 1),
        }
    }

    #[test]
    fn parts_of_any_size_give_the_rows_and_lines_of_the_file(
        text in soup(),
        format in select(&[Format::Jsonl, Format::Text][..]),
        text_rows in select(&[TextRows::Line, TextRows::Paragraph, TextRows::File][..]),
        target_bytes in 0..40_u64,
    ) {
        let (folder, text) = (Folder::new(), format!("{text}."));
        let options = ReadOptions { input_format: Some(format), text_rows, ..ReadOptions::default() };
        let input = folder.open("a", &text, &options).unwrap();
        let parts = input.parts(target_bytes).unwrap();
        prop_assert_eq!(parts.iter().map(|part| part.num_bytes).sum::<u64>(), text.len() as u64);
        // Backwards, so that no part can lean on one that was read before it.
        let mut read: Vec<_> = parts.chunks(1).rev().map(|part| outcomes(input.batches_of(part))).collect();
        read.reverse();
        prop_assert_eq!(read.concat(), outcomes(input.batches()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, failure_persistence: None, ..Default::default() })]

    #[test]
    fn batches_of_any_size_give_the_same_rows_and_errors(
        rows in prop::collection::vec(nearly_valid_row(), 0..4),
        text in soup(),
        format in select(&[Format::Jsonl, Format::Json, Format::Csv, Format::Tsv, Format::Text][..]),
        text_rows in select(&[TextRows::Line, TextRows::Paragraph][..]),
        batch_bytes in 1..50_usize,
        first_view in any::<Index>(),
    ) {
        let text = match format {
            Format::Json => format!("[{}]{text}{{}}", rows.join(",\r\n\u{feff}\r\n")),
            Format::Csv => format!("text,n\na,1\n{text}"),
            Format::Tsv => format!("text\tn\na\t1\n{text}"),
            _ => format!("{{}}\n{text}"),
        };
        let options = ReadOptions { input_format: Some(format), text_rows, ..ReadOptions::default() };
        check_cuts(&text, &options, batch_bytes, first_view);
    }
}
