//! Builds an export's `config.json`.

use serde_json::Value;
use trainio_checkpoint::Dtype;

use crate::family::{FAMILIES, Family, TEXT_CONFIG, text_config};
use crate::files::SmallFiles;
use crate::own_code;
use crate::settings::{Object, is_same, object};
use crate::spec::Spec;
use crate::tower::vision;

/// Keys of the original config that are not true of the export.
const OUTDATED: [&str; 7] = [
    "transformers_version",
    "_name_or_path",
    "quantization_config",
    "compression_config",
    "auto_map",
    "dtype",
    "torch_dtype",
];

/// The family's keys, plus the keys of the original config that do not describe the architecture.
pub(crate) fn write(
    (family, spec): (&Family, &Spec),
    dtype: Dtype,
    original: Option<Object>,
    token_ids: Object,
    files: &SmallFiles,
) -> Object {
    let mut config = family.write_config(spec);
    if let Some(original) = &original {
        let respelled = |text: &Object| with_original_values(&text_config(original), text, family);
        match config.get_mut(TEXT_CONFIG) {
            Some(Value::Object(text)) => *text = respelled(text),
            _ => config = respelled(&config),
        }
    }
    // transformers 4 reads only `torch_dtype`, so both keys are written.
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.name().into())));

    let is_flat = original.as_ref().is_some_and(|it| !it.contains_key(TEXT_CONFIG));
    let original = original.unwrap_or_default();
    let earlier = original.get("model_type").and_then(Value::as_str).and_then(Family::named);
    // A NeMo run may turn any of NeMo's families into another, so none keeps another's keys.
    let in_nemo = || FAMILIES.into_iter().filter(|it| it.nemo.and(family.nemo).is_some());
    let is_other = |key: &str| {
        ![TEXT_CONFIG, vision::CONFIG].contains(&key)
            && !family.replaces_key(key)
            && !earlier.is_some_and(|it| it.name != family.name && it.covers_key(key))
            && !in_nemo().any(|it| it.covers_key(key))
    };
    let is_token = |value: &Value| value.as_u64().is_none_or(|id| id < spec.vocab_size);
    let token_ids =
        token_ids.into_iter().map(|(key, id)| (key, if is_token(&id) { id } else { Value::Null }));
    let add_others = |text: &mut Object| {
        add_missing(text, &text_config(&original), is_other);
        token_ids.for_each(|(key, id)| _ = text.entry(key).or_insert(id));
    };
    if let Some(Value::Object(text)) = config.get_mut(TEXT_CONFIG) {
        add_others(text);
        add_missing(&mut config, &original, is_other);
    } else {
        add_others(&mut config);
    }
    if let Some(Value::Object(tower)) = config.get_mut(vision::CONFIG) {
        let others = object(original.get(vision::CONFIG).cloned().unwrap_or_default());
        add_missing(tower, &others, |key| key != "rope_parameters");
    }
    // Releases of transformers from before `text_config` read only the original's form.
    if let Some(text) = is_flat.then(|| config.shift_remove(TEXT_CONFIG)).flatten() {
        add_missing(&mut config, &object(text), |_| true);
    }
    // Releases that lack the family load it with the code that it was published with.
    let has_code = own_code::named_in(&original).iter().all(|name| files.0.contains_key(name));
    if has_code
        && !family.published_code.is_empty()
        && earlier.is_some_and(|it| it.name == family.name)
    {
        config.extend(original.get("auto_map").map(|it| ("auto_map".into(), it.clone())));
    }
    config
}

fn add_missing(config: &mut Object, original: &Object, is_kept: impl Fn(&str) -> bool) {
    for (key, value) in original {
        if is_kept(key) && !OUTDATED.contains(&key.as_str()) {
            config.entry(key).or_insert_with(|| value.clone());
        }
    }
}

/// Returns `config` with the values from `original`, if both describe the same model. This keeps
/// the original form of a setting that has several: GPT-2's `n_inner` may be null or four times the
/// hidden size.
fn with_original_values(original: &Object, config: &Object, family: &Family) -> Object {
    let mut respelled = config.clone();
    for (key, value) in respelled.iter_mut().filter(|(key, _)| family.covers_key(key)) {
        if let Some(own) = original.get(key) {
            *value = own.clone();
        }
    }
    let read =
        |it: &Object| family.read_text_config(it).ok().map(|spec| Value::from(spec.fields()));
    let is_alike =
        |other: &Object| read(config).zip(read(other)).is_some_and(|(a, b)| is_same(&a, &b));
    if is_alike(original) && is_alike(&respelled) { respelled } else { config.clone() }
}
