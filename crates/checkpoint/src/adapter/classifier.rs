//! An adapter that brings a head for another task than the base's, as a reward model's does.

use std::collections::HashMap;

use serde_json::{Map, Value};
use trainio_core::display::{counted, names};
use trainio_core::{Error, Result};

use super::peft::Replacement;
use super::{Peft, vocabulary};
use crate::{Dtype, Tensor};

/// PEFT's `task_type`, and the end of the name of transformers' class for it.
const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];
/// The modules that have a row for each label.
const OUTPUTS: [&str; 5] =
    ["score", "classifier", "classifier.out_proj", "classification_head.out_proj", "qa_outputs"];
/// The modules of a new head.
const HEADS: [&str; 6] =
    ["score.", "classifier.", "classification_head.", "qa_outputs.", "pre_classifier.", "pooler."];
/// The heads of language models, which a classifier does not have.
const OLD_HEADS: [&str; 9] = [
    "lm_head.",
    "cls.",
    "decoder.weight",
    "decoder.bias",
    "lm_predictions.",
    "vocab_transform.",
    "vocab_layer_norm.",
    "vocab_projector.",
    "final_logits_bias",
];
/// The layer before a sequence classifier, in the model types whose base may lack it. PEFT does not
/// save it by default.
const POOLERS: [(&str, &str); 5] = [
    ("albert", "pooler"),
    ("bert", "pooler"),
    ("deberta", "pooler"),
    ("deberta-v2", "pooler"),
    ("distilbert", "pre_classifier"),
];
const MAX_LABELS: u64 = 1 << 24;

/// What changes in the model's list of tensors.
#[derive(Default)]
pub(super) struct NewHead {
    pub added: Vec<String>,
    pub removed: Vec<String>,
    pub notes: Vec<String>,
}

/// If the adapter has a classifier that the base lacks or has in another size, gives `model` a
/// place for it, and mends `config`.
pub(super) fn attach(
    adapter: &Peft,
    model: &mut HashMap<String, Tensor>,
    config: &mut Value,
) -> Result<NewHead> {
    let (settings, saved) = (&adapter.config, &adapter.replacements);
    let trained = settings.auto_mapping["base_model_class"].as_str().unwrap_or_default();
    let task = TASKS
        .iter()
        .find(|it| settings.task_type.as_deref() == Some(it.0) || trained.ends_with(it.1));
    let output = saved.iter().find(|it| {
        it.tensor.shape().len() == 2
            && it.name.strip_suffix(".weight").is_some_and(|it| OUTPUTS.contains(&it))
    });
    let (Some(&(task, ending)), Some(output)) = (task, output) else {
        return Ok(NewHead::default());
    };
    let num_labels = output.tensor.shape()[0];
    let has_task =
        vocabulary::is_architecture(config, &[ending]) || config["architectures"].is_null();
    if has_task && model.get(&output.name).is_some_and(|it| it.shape() == output.tensor.shape()) {
        return Ok(NewHead::default());
    }
    let hidden = config["text_config"]["hidden_size"].as_u64().or(config["hidden_size"].as_u64());
    if num_labels > MAX_LABELS
        || output.name == "score.weight" && is_other_width(output, hidden, config)
    {
        return Err(Error::bad_input(format!(
            "`{}` is {}, which does not fit",
            output.key, output.tensor
        ))
        .with_hint("check that this is the model that the adapter was trained on"));
    }
    let mut head = NewHead::default();
    let dtype = vocabulary::embedding(model).map_or(Dtype::F32, |it| model[&it].dtype());
    for new in saved {
        let is_missing_pooler =
            new.name.contains(".pooler.") && !has_module(model, "pooler", &head);
        if HEADS.iter().any(|it| new.name.starts_with(it)) || is_missing_pooler {
            let dtype = model.get(&new.name).map_or(dtype, Tensor::dtype);
            if model.insert(new.name.clone(), Tensor::zeros(dtype, new.tensor.shape())?).is_none() {
                head.added.push(new.name.clone());
            }
        }
    }
    let pooler = POOLERS.iter().find(|it| task == "SEQ_CLS" && config["model_type"] == it.0);
    if let Some((_, pooler)) = pooler.filter(|it| !has_module(model, it.1, &NewHead::default())) {
        return Err(Error::bad_input(format!(
            "its classifier was trained on a random `{pooler}`, which neither it nor the base holds"
        ))
        .with_hint(format!("train with `modules_to_save=[\"{pooler}\"]`")));
    }
    head.removed = model
        .keys()
        .filter(|name| OLD_HEADS.iter().any(|it| name.starts_with(it)))
        .cloned()
        .collect();
    head.removed.sort();
    model.retain(|name, _| !head.removed.contains(name));
    if !head.removed.is_empty() {
        head.notes.push(format!("the base's own head is left out: {}", names(&head.removed)));
    }
    if let Some(fields) = config.as_object_mut() {
        let class = mend(fields, ending, num_labels).unwrap_or_else(|| "a classifier".into());
        let labels = counted(num_labels, "label");
        head.notes
            .push(format!("the adapter brings a head, so the model is {class} with {labels}"));
    }
    Ok(head)
}

/// OPT projects its hidden state before the head.
fn is_other_width(output: &Replacement, hidden: Option<u64>, config: &Value) -> bool {
    config["word_embed_proj_dim"]
        .as_u64()
        .or(hidden)
        .is_some_and(|it| it != output.tensor.shape()[1])
}

/// Whether the model has a module of this name, apart from the tensors that `head` added.
fn has_module(model: &HashMap<String, Tensor>, module: &str, head: &NewHead) -> bool {
    model.keys().any(|name| name.split('.').any(|it| it == module) && !head.added.contains(name))
}

/// Sets the class and the labels, and returns the class. The names of the base's labels are not
/// those of the new head.
fn mend(config: &mut Map<String, Value>, ending: &str, num_labels: u64) -> Option<String> {
    let labels = || (0..num_labels).map(|id| (id, format!("LABEL_{id}")));
    config.retain(|key, _| !["num_labels", "_num_labels", "problem_type"].contains(&key.as_str()));
    config.insert("id2label".into(), labels().map(|(id, name)| (id.to_string(), name)).collect());
    config.insert("label2id".into(), labels().map(|(id, name)| (name, id)).collect());
    let old = config.get("architectures")?[0].as_str()?;
    let tasks = old.rmatch_indices("For").map(|it| it.0);
    let mut tasks = tasks.filter(|at| old[at + 3..].starts_with(char::is_uppercase));
    let end = tasks.next().or(old.rfind("LMHeadModel")).or(old.rfind("Model"))?;
    let class = format!("{}{ending}", &old[..end]);
    config.insert("architectures".into(), Value::from([class.as_str()]));
    Some(format!("`{class}`"))
}
