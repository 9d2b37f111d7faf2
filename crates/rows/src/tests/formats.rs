//! Files that differ only in how they were saved give the same rows.

use super::*;
use crate::{Format, TextRows};

#[test]
fn every_layout_encoding_and_compression_gives_the_clean_rows() {
    let expected = text_rows(&["é\u{2028}一", "two 😀"]);
    let (a, b) = ("{\"text\": \"é\u{2028}一\"}", "{\"text\": \"two \\ud83d\\ude00\"}");
    let pretty = |row: &str| row.replace('{', "{\n  ").replace('}', "\n}");
    let layouts = [
        ("jsonl", format!("{a}\n{b}\n")),
        ("JSON", format!("\n{a}\n \t\n{b}")),
        ("jsonl", format!("{a}\n\u{feff}{b}\n")),
        ("jsonl", format!("{a}\u{feff}{b}\n\n")),
        ("jsonl", format!("{a}{b}")),
        ("txt", format!("{a}\n{b}\n")),
        ("jsonl", format!("{}\n\u{feff}{}\n", pretty(a), pretty(b))),
        ("jsonl", format!("{a}\n{}\n", pretty(b))),
        ("json", format!("[{a},{b}]")),
        ("jsonl", format!("[\n{a},\n{b}\n]\n")),
        ("json", format!("[{}]\n[{}]\n", pretty(a), pretty(b))),
        ("csv", "text\né\u{2028}一\n\"two 😀\"\n".to_owned()),
        ("txt", "é\u{2028}一\n \n\u{feff}two 😀".to_owned()),
    ];
    for (extension, layout) in layouts {
        for text in ["\n", "\r\n", "\r"].map(|end| layout.replace('\n', end)) {
            let marked = format!("\u{feff}{text}");
            let (front, back) = text.as_bytes().split_at(text.len() / 2);
            let mut stored = vec![
                text.clone().into_bytes(),
                marked.clone().into_bytes(),
                [gzip(front), gzip(""), gzip(back)].concat(),
                [zstd(front), zstd(back)].concat(),
                gzip(utf16(&marked, u16::to_le_bytes)),
            ];
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                stored.push(utf16(&marked, order));
            }
            for bytes in stored {
                assert_eq!(rows(&format!("a [1] #2.{extension}"), &bytes), expected, "{text:?}");
            }
        }
    }
}

#[test]
fn tables_are_read_as_spreadsheets_save_them() {
    let expected = [json!({"id": "007", "Text": "a, \"b\"\nc"}), json!({"id": "NA", "Text": " d"})];
    let clean = "id|Text\n007|\"a, \"\"b\"\"\nc\"\nNA| d\n";
    for separator in [",", ";", "\t", "|"] {
        let variants = [
            clean.to_owned(),
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            format!("sep=|\n{clean}"),
            format!("Report|\n|\n{clean}|\n\n"),
            format!("Report\n\n{clean}"),
            format!("# Exported: today\n# By: a, b\n{clean}"),
            clean.replace("id|Text", " id |Text "),
            clean.replace("Text\n", "Text|\n").replace("c\"\n", "c\"|\n"),
            clean.replace("\nNA", "\n\u{feff}id|Text\nNA"),
            clean.replace('|', "| "),
            clean.replace("id", "|id").replace("007", "0|007").replace("NA", "1|NA"),
        ];
        for text in variants.map(|text| text.replace('|', separator)) {
            for name in ["a.csv", "a.tsv", "a"] {
                assert_eq!(rows(name, &text), expected, "{name}: {text:?}");
            }
        }
    }
}

#[test]
fn bare_quotes_in_tsv_and_commas_in_a_lone_column_are_text() {
    let read = rows("a.tsv", "text\tn\n\"Hi,\" she said\t1\n\"open\t2\n\"x\" y\t3\n");
    let texts: Vec<_> = read.iter().map(|row| row["text"].as_str().unwrap()).collect();
    assert_eq!(texts, ["\"Hi,\" she said", "\"open", "\"x\" y"]);
    assert_eq!(rows("a.csv", "text\na, b\n\"\"\nc, d\n"), text_rows(&["a, b", "", "c, d"]));
}

#[test]
fn plain_text_is_cut_as_asked() {
    let cut = |text_rows| {
        let options = ReadOptions { text_rows, ..ReadOptions::default() };
        let read = read_with("a.txt", " \r\n = A = \r\n \r\nb\r\nc\r\n", &options);
        read.into_iter().map(Result::unwrap).collect::<Vec<_>>()
    };
    assert_eq!(cut(TextRows::Line), text_rows(&[" = A = ", "b", "c"]));
    assert_eq!(cut(TextRows::Paragraph), text_rows(&[" = A = ", "b\nc"]));
    assert_eq!(cut(TextRows::File), text_rows(&[" \n = A = \n \nb\nc\n"]));
}

#[test]
fn prose_that_resembles_another_format_is_text() {
    for first in ["[Verse 1]", "[1] Smith", "{{Infobox}}", "PAR1 is a receptor", "Yes, sir", "text"]
    {
        assert_eq!(rows("a.txt", format!("{first}\nNo, sir\n")), text_rows(&[first, "No, sir"]));
    }
    let forced = ReadOptions { input_format: Some(Format::Text), ..ReadOptions::default() };
    assert_eq!(read_with("a.json", "<html>", &forced), [Ok(json!({"text": "<html>"}))]);
}

#[test]
fn numbers_that_cannot_be_kept_are_noted_by_key() {
    let row =
        r#"{"a": NaN, "b": [-Infinity], "c": {"d": 100000000000000000000}, "e": 1.5, "f": null}"#;
    let (folder, mut inexact) = (Folder::new(), Vec::new());
    let input = folder.open("a.jsonl", row, &ReadOptions::default()).unwrap();
    let batch = input.batches().next().unwrap().unwrap();
    let row = batch.rows().next().unwrap().parse_noting_inexact(&mut inexact).unwrap();
    assert_eq!(json!(row), json!({"a": null, "b": [null], "c": {"d": 1e20}, "e": 1.5, "f": null}));
    assert_eq!(inexact, ["a", "b", "c"]);
}

#[test]
fn a_folder_gives_its_data_in_order_and_lists_the_rest() {
    let folder = Folder::new();
    for (name, text) in [("b/c.JSONL", "2"), ("a.json", "1"), ("part-00", "3"), ("state.json", "x")]
    {
        folder.write(name, json!({ "text": text }).to_string());
    }
    folder.write("README.md", "# Data");
    folder.write("empty.jsonl", "");
    for pattern in ["", "*", "**/*"] {
        let input = Input::open(&[folder.path(pattern)], &ReadOptions::default()).unwrap();
        let input: Input = serde_json::from_value(json!(input)).unwrap();
        let read: Vec<_> = outcomes(input.batches()).into_iter().map(|it| it.unwrap().1).collect();
        assert_eq!(read, text_rows(&["1", "2", "3"]));
        let passed_over: Vec<_> = input.passed_over().iter().map(|it| it.file_name()).collect();
        assert_eq!(passed_over, ["README.md", "state.json"]);
        assert!(input.notes()[0].contains("README.md") && input.notes()[1].contains("empty.jsonl"));
    }
}

#[test]
fn a_part_s_fingerprint_follows_its_own_bytes() {
    let fingerprints = |text: &str| {
        let folder = Folder::new();
        let input = folder.open("a.txt", text, &ReadOptions::default()).unwrap();
        let parts = input.parts(4).unwrap();
        parts
            .iter()
            .map(|part| input.part_fingerprint(part, &trainio_core::Silent).unwrap())
            .collect::<Vec<_>>()
    };
    let (old, new) = (fingerprints("one\ntwo\n"), fingerprints("one\ntoo\n"));
    assert!(old.len() == 2 && old[0] == new[0] && old[1] != new[1]);
}

#[test]
fn a_line_end_in_a_string_is_named_even_as_the_last_byte_in_view() {
    let mut framer = crate::json::Framer::default();
    let crate::framing::Found::Failure(error) = framer.next(b"{\"a\n", false) else { panic!() };
    assert!(error.message().contains("unescaped"), "{error}");
}
