//! Identifies a stream of samples, so that a run can resume only on the stream that it began with.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

/// Named JSON values that decide a stream. They hold no path, so moved data still resumes.
pub type Identity = serde_json::Map<String, Value>;

pub(crate) const RESTORE: &str =
    "restore the saved value, or start the data afresh without the saved state";

/// Fails on the first field that differs, and reports both values.
pub fn check_same(saved: &Identity, own: &Identity) -> Result<()> {
    for field in own.keys().chain(saved.keys()) {
        let [before, now] = [saved, own].map(|side| side.get(field).unwrap_or(&Value::Null));
        if before != now {
            let name = format!("`{}`", excerpt(field));
            return Err(changed(&name, before, now).with_hint(hint_for(field)));
        }
    }
    Ok(())
}

fn hint_for(field: &str) -> &'static str {
    match field {
        "dp_size" | "num_samples_per_epoch" => {
            "the cyclic sampler ties samples to ranks; only `single` and `batch` survive a resize"
        }
        "num_samples" => "restore it: in Megatron's order every sample depends on the run's length",
        "order_version" => "resume with the version of trainio that saved the state",
        "vocabulary" => "give the tokenizer that the run began with",
        "part" => "give each split the state that was saved from it",
        _ => RESTORE,
    }
}

pub(crate) fn changed(field: &str, before: &Value, now: &Value) -> Error {
    let show = |value: &Value| match value {
        Value::Null => "unset".to_owned(),
        Value::String(text) => excerpt(text),
        _ => excerpt(&value.to_string()),
    };
    let (before, now) = (show(before), show(now));
    Error::bad_input(format!("cannot resume: {field} was {before} when saved, and is {now} now"))
}
