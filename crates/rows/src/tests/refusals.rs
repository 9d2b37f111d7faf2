//! Bad input is named, and costs no more rows than it must.

use trainio_core::ErrorKind::{BadInput, BadRow, Unsupported};

use super::*;
use crate::MAX_DEPTH;

const GOOD: &str = "{\"text\": \"a\"}\n";

#[test]
fn a_broken_line_loses_only_itself_wherever_it_is() {
    let deep = format!("{{\"a\": {}{}}}", "[".repeat(MAX_DEPTH), "]".repeat(MAX_DEPTH));
    let broken: [(&[u8], &str); 11] = [
        (b"{\"text\": \"open", "expected a closing quote"),
        (b"{\"text\": [", "expected a value"),
        (b"{", "expected a key"),
        (b"{'text': 1}", "column 2"),
        (b"oops", "found `oops`"),
        (b"[1, 2]", "is a list"),
        (b"{\"x\": \"\\ud800\"}", "lone surrogate `\\ud800`"),
        (b"{\"x\": \"caf\xe9\"}", "invalid UTF-8: byte 0xe9"),
        (b"{\"x\": 1, \"\\u0078\": 2}", "duplicate key `x`"),
        (b"{\"x\": 1} 2", "expected nothing more"),
        (deep.as_bytes(), "limit of 128"),
    ];
    for ((line, cause), name) in broken.iter().flat_map(|it| [(it, "a.jsonl"), (it, "a")]) {
        for at in 0..3 {
            let (before, after) = (GOOD.repeat(at), GOOD.repeat(2 - at));
            let bytes = [before.as_bytes(), line, b"\n", after.as_bytes()].concat();
            let mut read = read_with(name, bytes, &ReadOptions::default());
            let error = read.remove(at).unwrap_err();
            assert!(error.message().contains(&format!("{name}:{}: ", at + 1)), "{error}");
            assert!(error.kind() == BadRow && error.message().contains(cause), "{error}");
            assert_eq!(read, vec![Ok(json!({"text": "a"})); 2]);
        }
    }
}

#[test]
fn a_file_cut_anywhere_inside_a_row_or_archive_cannot_be_skipped() {
    let row = "{\"text\": \"é}\\ud83d\\ude00\", \"m\": {\"n\": -1.5e3}, \"t\": true}";
    let lines = format!("{GOOD}{row}");
    let files = [
        ("a.jsonl", lines.clone().into_bytes(), GOOD.len() + 1),
        ("a.json", format!("[{GOOD},{row}]").into_bytes(), 1),
        ("a.csv", b"n,text\n1,\"a\nb\"".to_vec(), 10),
        ("a.csv", b"n,m,text\n1,2,".to_vec(), 10),
        ("a.jsonl.gz", gzip(&lines), 2),
        ("a.jsonl.zst", zstd(&lines), 4),
    ];
    for (name, bytes, shortest) in files {
        for length in shortest..bytes.len() {
            let error = first_error(name, &bytes[..length]);
            assert!(
                error.kind() == BadInput && error.message().contains("cut off"),
                "{length}: {error}"
            );
        }
    }
}

#[test]
fn what_is_not_data_is_named() {
    let cases: [(&str, &[u8], _, &str); 19] = [
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid", BadInput, "Git LFS"),
        ("a.txt", b"\n<!DOCTYPE html><html>", BadInput, "HTML page"),
        ("a.jsonl", b"", BadInput, "empty"),
        ("a.txt", b"\xef\xbb\xbf \r\n", BadInput, "empty"),
        ("a.json", b"[ ]\n", BadInput, "empty"),
        ("a.csv", b"a,b\n", BadInput, "empty"),
        ("a.jsonl", b"\xfd7zXZ\0\0", Unsupported, "xz"),
        ("a.jsonl", b"BZh91AY&SY", Unsupported, "bz2"),
        ("a.csv", b"PK\x03\x04", Unsupported, "zip"),
        ("a.csv", b"PK\x03\x04 xl/workbook.xml", BadInput, "cannot read the workbook"),
        ("a", b"ARROW1\0\0", BadInput, "ends inside its Arrow data"),
        ("a", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", Unsupported, "NUL bytes"),
        ("a.parquet", b"PAR1\x15\0\x15\x10\x15\x10", BadInput, "cut off"),
        ("a.csv", b"a,a\n1,2\n", BadInput, "two columns named `a`"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", BadRow, "a.csv:3: the row has 3 cells"),
        ("a.csv", b"a,b\n1,\"x\n2,\"y\"\n", BadInput, "a.csv:2: text follows the closing quote"),
        (
            "a.json",
            b"[{\"a\": 1}, {\"a\": \"x\"y\"}, {\"a\": \"\"\"}]",
            BadInput,
            ":1, row 2: invalid",
        ),
        ("a.txt", b"{'text': 'a'}\n", BadRow, "invalid JSON"),
        ("a", b"```json\n[\n {\n  \"a\": 1\n }\n]\n```\n", BadInput, "invalid JSON"),
    ];
    for (name, bytes, kind, cause) in cases {
        let error = first_error(name, bytes);
        assert!(error.kind() == kind && error.message().contains(cause), "{cause}: {error}");
    }
}

#[test]
fn a_lone_surrogate_in_utf16_loses_one_row() {
    let halves =
        ["\u{feff}{\"text\": \"", &format!("\"}}\n{GOOD}")].map(|it| utf16(it, u16::to_le_bytes));
    let read = read_with("a.jsonl", halves.join(&[0x00, 0xd8][..]), &ReadOptions::default());
    assert_eq!(read[0].as_ref().unwrap_err().kind(), BadRow);
    assert_eq!(read[1..], [Ok(json!({"text": "a"}))]);
}

#[test]
fn a_row_over_the_limit_stops_the_job_at_its_line() {
    let long = "x".repeat(100_000);
    let files = [
        ("a.jsonl", format!("{GOOD}{{\"text\": \"{long}\"}}\n{GOOD}")),
        ("a.json", format!("[{GOOD},{{\"text\": \"{long}\"}}]")),
        ("a.csv", format!("text\n\"{long}\"\n")),
        ("a.txt", format!("a\n{long}")),
    ];
    for ((name, text), batch_bytes) in files.iter().flat_map(|it| [(it, 50), (it, 1 << 20)]) {
        let folder = Folder::new();
        let mut input = folder.open(name, text, &ReadOptions::default()).unwrap();
        input.sizes = crate::limits::Sizes { batch_bytes, max_row_bytes: 1000 };
        let error = outcomes(input.batches()).into_iter().find_map(Result::err).unwrap();
        assert_eq!(error.kind(), BadInput);
        assert!(error.message().ends_with(":2: the row is longer than the limit of 1,000 bytes"));
    }
}
