use std::fs;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use trainio_core::Silent;

use super::*;

fn through_json<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

#[test]
fn shards_run_apart_merge_to_the_bytes_of_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let row = |n: usize| match n % 100 {
        0 => json!({"unknown": n}),
        _ => json!({"question": format!("{n}?"), "answer": "yes ".repeat(n % 70), "id": n}),
    };
    fs::write(path("rows.jsonl"), (0..1000).map(|n| format!("{}\n", row(n))).collect::<String>())
        .unwrap();
    let options = |output| Options {
        inputs: vec![path("rows.jsonl")],
        output: path(output),
        tokenizer: concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tokenizer").to_owned(),
        pack_size: 128,
        overflow: Overflow::Split,
        on_bad_row: trainio_rows::OnBadRow::Skip,
        ..Options::default()
    };
    let whole = pack(&options("whole.parquet"), &Silent).unwrap();

    let (plan, tokenizer) = plan(&options("sharded.parquet"), &Silent).unwrap();
    let plan = through_json(&plan);
    let run_part = |part| {
        let mut tokens = Scratch::beside(&plan.outputs.train).unwrap();
        let shard = run_shard(&plan, &tokenizer, &[through_json(part)], &mut tokens, 1, &Silent);
        (through_json(&shard.unwrap()), tokens.into_source().unwrap())
    };
    let parts = plan.input.parts(10_000).unwrap();
    assert!(parts.len() > 5);
    let claim = Claim::new(&plan, &Silent).unwrap();
    let totals = merge(&plan, &tokenizer, parts.iter().map(run_part).collect(), claim, 2, &Silent);

    assert_eq!(totals.unwrap(), whole.totals);
    assert_eq!(
        fs::read(path("sharded.parquet")).unwrap(),
        fs::read(path("whole.parquet")).unwrap()
    );
}
