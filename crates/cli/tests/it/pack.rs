use insta::assert_snapshot;

use crate::Terminal;

const PACK: &str = "pack --tokenizer tokenizer --pack-size 512";

#[test]
fn a_job_and_its_reruns() {
    let mut terminal = Terminal::new();
    terminal
        .run(&format!("{PACK} chats.jsonl -o out.parquet"))
        .run(&format!("{PACK} chats.jsonl -o out.parquet"))
        .run(&format!("{PACK} chats.jsonl -o out.parquet --seed 1"))
        .write("other.jsonl", r#"{"text": "Other words."}"#)
        .run(&format!("{PACK} other.jsonl -o out.parquet --json"));
    assert_snapshot!(terminal.transcript());
}

#[test]
fn wrong_usage() {
    let mut terminal = Terminal::new();
    terminal.write("texts.jsonl", r#"{"text": "Words."}"#);
    for options in [
        "-o out.txt",
        "-o out.npy --format hf",
        "-o out.npy --overflow trunc",
        "-o out.npy --pad-multiple 48",
        "-o out.npy --max-length 600",
        "-o out.npy --valid-fraction 1 --valid-output valid.npy",
        "-o out.npy --valid-fraction 0.1 --valid-output out.npy",
        "-o out.npy --metadata texts.jsonl",
        "-o out.npy --prompt-template {text",
        "-o out.npy --date tomorrow",
        "-o out.npy --workers 0",
    ] {
        terminal.run(&format!("{PACK} texts.jsonl {options}"));
    }
    assert_snapshot!(terminal.transcript());
}

#[test]
fn bad_input() {
    let mut terminal = Terminal::new();
    terminal
        .write("empty.jsonl", "")
        .write("broken.jsonl", "{\"text\": \"one\"}\n{\"text\": two}\n")
        .write("columns.csv", "title,\u{1b}[31mbody\na,b\n")
        .write("no-reply.jsonl", r#"{"messages": [{"role": "user", "content": "Anyone?"}]}"#);
    for input in ["missing.jsonl", "empty.jsonl", "broken.jsonl", "columns.csv", "no-reply.jsonl"] {
        terminal.run(&format!("{PACK} {input} -o out.npy"));
    }
    terminal
        .run(&format!("{PACK} chats.jsonl -o out.npy --max-length 100"))
        .run("pack chats.jsonl --tokenizer ./nowhere --pack-size 512 -o out.npy");
    assert_snapshot!(terminal.transcript());
}
