//! `RUN.toml`, and the plan and the steps of the run that it describes.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value, json};
use trainio_core::{Progress, Result, Silent};
use trainio_datasets::BatchOptions;
use trainio_fuzz::mutate::{self, Dice};
use trainio_fuzz::{attempt, leads_outside, put, samples, start};
use trainio_loader::{RunFile, explain, plan};
use trainio_token_files::indexed::TokenType;
use trainio_token_files::packed::Layout;

fuzz_target!(init: start("run_file", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(change_option, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    samples::vocabulary();
    samples::tokens("a", TokenType::U16, 24)?;
    samples::tokens("b", TokenType::U16, 30)?;
    samples::packs("c.npy", Layout::Nemo)?;
    let blend = json!([30, "a", 70, "b"]);
    let runs = [
        json!({"paths": blend, "num_samples": [40, 4], "global_batch_size": 4,
            "rampup_batch_size": [2, 2, 8], "split": "2,1,0"}),
        json!({"paths": blend, "order": "megatron", "num_samples": 20, "sampler": "cyclic"}),
        json!({"paths": ["a", "b"], "order": "megatron", "sampler": "batch", "dp_size": 2}),
        json!({"num_samples": 30, "stages": [{"start": 9, "paths": blend}],
            "step_batch_size_schedule": "0:2 0.1K:4"}),
        json!({"kind": "bert", "tokenizer": "vocab.txt", "masking_probability": 0.2}),
        json!({"kind": "t5", "tokenizer": "vocab.txt", "order": "megatron", "num_samples": 9,
            "special_tokens": {"sentinels": [1, 4]}}),
    ];
    let mut runs = Vec::from(runs.map(|mut run| {
        let usual = json!({"kind": "gpt", "paths": "a", "seq_length": 8, "split": "1,0,0"});
        for (key, value) in usual.as_object().unwrap() {
            run.as_object_mut().unwrap().entry(key).or_insert(value.clone());
        }
        run
    }));
    runs.push(json!({"kind": "packed", "paths": {"train": "c.npy", "validation": ["*.npy"]}}));
    runs.push(json!({"kind": "packed", "paths": "c.npy", "max_num_samples": 9}));
    let seed = |mut run: Value| {
        run["micro_batch_size"] = 2.into();
        let text = toml::to_string(&run).unwrap().into_bytes();
        plan(&RunFile::read(&put("run.toml", &text))?, &Silent).map(|_| text)
    };
    runs.into_iter().map(seed).collect()
}

/// Changes one number of the run, or gives it another option.
fn change_option(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let mut run: Value = toml::from_slice(bytes).ok()?;
    let data = match run["kind"] == "packed" {
        true => json!(BatchOptions::default()),
        false => json!(trainio_datasets::PretrainingOptions::default()),
    };
    let table = dice.pick(&[data, json!(trainio_loader::LoaderOptions::default()), run.clone()])?;
    let key = dice.pick(&Vec::from_iter(table.as_object()?.keys()))?;
    let slot = &mut run[key];
    match slot.as_array_mut().filter(|items| !items.is_empty()) {
        Some(items) => {
            let at = dice.below(items.len());
            items[at] = dice.number().into();
        }
        None => *slot = dice.value(),
    }
    toml::to_string(&run).ok().map(String::into_bytes)
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    let text = String::from_utf8_lossy(bytes);
    let run: Value = toml::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    // A long run has a right to its tables. One that no machine could hold must be refused.
    // In Megatron's order one table grows with the tokens, as it has each document of each epoch.
    let length = run["seq_length"].as_u64().filter(|_| run["order"] == "megatron").unwrap_or(0);
    let is_long = |size: u64| {
        (1 << 14..1 << 40).contains(&size)
            || (1 << 28..1 << 40).contains(&size.saturating_mul(length))
    };
    let sizes = run["num_samples"].as_array().into_iter().flatten();
    let sizes = sizes.chain([&run["num_samples"], &run["max_num_samples"]]);
    let is_long = sizes.filter_map(Value::as_u64).any(is_long);
    if leads_outside(&run) || is_long || run.get("cache_dir").is_some() {
        return Ok(());
    }
    let run = RunFile::read(&put("run.toml", bytes))?;
    let last_step = plan(&run, progress)?.num_steps.saturating_sub(1);
    explain(&run, last_step, progress).map(drop)
}
