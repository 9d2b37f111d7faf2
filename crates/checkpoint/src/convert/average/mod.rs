//! A weighted mean of checkpoints of one model.
//!
//! Each input is planned as a conversion of its own, which gives all of them the same names. The
//! last input's conversion is then run, with lazy means in the place of its tensors.

mod align;
mod combine;
mod input;
mod megatron;
mod steps;
mod training_state;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, names};
use trainio_core::{Error, Progress, Result, changes};
use trainio_store::Location;

use self::align::align;
use self::combine::Combiner;
use self::input::{Input, Opened};
use super::job::kind_of_output;
use super::{ConvertOptions, ConvertReport, Job, Target, run};
use crate::stored_names::StoredNames;
use crate::tree::split_leaves;
use crate::{Node, Tensor};

/// The options of [`average`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AverageOptions {
    /// A weight for each input, in order. They need not add up to 1. By default all are equal.
    pub weights: Option<Vec<f64>>,
    /// Averages this many of the newest whole steps of the one source, oldest first.
    pub last: Option<usize>,
    /// How each input is read, and how the result is written.
    pub convert: ConvertOptions,
}

/// One input of an average.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AveragedInput {
    /// The file or folder.
    pub source: Location,
    /// Its training step, if it records one.
    pub step: Option<i64>,
    /// Its share of the result. The shares add up to 1.
    pub weight: f64,
}

/// What [`average`] wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AverageReport {
    /// What converting the last input would report.
    #[serde(flatten)]
    pub converted: ConvertReport,
    /// The inputs, in the order in which they were summed.
    pub inputs: Vec<AveragedInput>,
    /// The number of tensors that are means. The others are copied.
    pub num_averaged: usize,
    /// The counters and plain values that differ between the inputs, and are the last input's.
    pub from_last: Vec<String>,
}

/// Writes the weighted mean of checkpoints of one model, which may be in any formats.
///
/// Floats are summed in float32 and rounded once. Optimizer state is left out. Inputs that differ
/// in names, shapes or config are refused.
pub fn average(
    sources: &[Location],
    output: &Location,
    options: &AverageOptions,
    progress: &dyn Progress,
) -> Result<AverageReport> {
    let (weights, mut notes) = (weights_of(sources.len(), options)?, Vec::new());
    let opened = match options.last {
        Some(_) if sources[0].is_same_file(output) => return Err(holds_an_input(output)),
        Some(count) => steps::open_last(&sources[0], count, &mut notes)?,
        None => sources.iter().map(Opened::new).collect::<Result<_>>()?,
    };
    let weighted = opened.into_iter().zip(weights);
    let inputs = weighted.map(|(opened, weight)| Input::new(opened, weight, &options.convert));
    let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
    notes.extend(compare_settings(&inputs, options.convert.config.is_some())?);
    let options = prepare(&mut inputs, output, &options.convert);

    // The terms keep their stored types, so that each value is rounded only once.
    let mut trees = Vec::new();
    for input in &mut inputs {
        let dtype = input.is_quantised.then(|| "float32".into());
        trees.push(input.job(output, &ConvertOptions { dtype, ..options.clone() }, progress)?.root);
    }
    let last = inputs.len() - 1;
    let mut job = inputs[last].job(output, &options, progress)?;
    refuse_overwriting_an_input(&mut job, &inputs)?;
    let mut combiner = combine(&mut job, &inputs, &trees)?;
    combiner.from_last.extend(differing_values(&trees));
    if let Some(step) = inputs[last].megatron.as_ref().filter(|_| options.to == Some(Target::Dcp)) {
        step.imitate(&mut job)?;
        notes.push("the output is a Megatron step, which `trainio export` converts".into());
    }
    notes.extend(remarks(&mut job, &inputs, &combiner.from_last));
    job.notes.extend(notes);

    let mut converted = run(job, &options, progress)?;
    let num_overflows = combiner.counts.overflows.load(Ordering::Relaxed);
    if num_overflows > 0 {
        converted.num_overflows += num_overflows;
        let count = counted(num_overflows, "finite mean");
        converted.notes.push(format!("rounding made {count} infinite"));
    }
    let num_non_finite = combiner.counts.non_finite.load(Ordering::Relaxed);
    if num_non_finite > 0 {
        let count = counted(num_non_finite, "mean");
        converted.notes.push(format!(
            "NaN or infinity in an input spoiled {count}; `trainio verify` shows which input"
        ));
    }
    let total: f64 = inputs.iter().map(|input| input.weight).sum();
    let describe = |Input { opened, weight, .. }: &Input| AveragedInput {
        source: opened.location.clone(),
        step: opened.checkpoint.step(),
        weight: weight / total,
    };
    Ok(AverageReport {
        converted,
        inputs: inputs.iter().map(describe).collect(),
        num_averaged: combiner.num_averaged,
        from_last: combiner.from_last,
    })
}

/// The weight of each input. Without given weights it is endless.
fn weights_of(num_sources: usize, options: &AverageOptions) -> Result<impl Iterator<Item = f64>> {
    let count = options.last.unwrap_or(num_sources);
    if options.last.is_some() && num_sources != 1 {
        return Err(Error::usage("`--last` takes one source, the folder of a run"));
    } else if count < 2 {
        return Err(Error::usage("an average needs two checkpoints or more")
            .with_hint("name them all, or name a run's folder and pass `--last 2` or more"));
    }
    let given = options.weights.clone().unwrap_or_default();
    let total: f64 = given.iter().sum();
    let is_valid = given.iter().all(|weight| *weight >= 0.0) && total.is_normal();
    if options.weights.is_some() && given.len() != count {
        let numbers = counted(given.len() as u64, "number");
        return Err(Error::usage(format!("`--weights` has {numbers} for {count} checkpoints")));
    } else if options.weights.is_some() && !is_valid {
        return Err(Error::usage("`--weights` must be finite, not negative, and not all zero"));
    }
    Ok(given.into_iter().chain(std::iter::repeat(1.0)))
}

/// Refuses inputs whose configs differ. If the user has chosen the config, they are only noted.
fn compare_settings(inputs: &[Input], is_chosen: bool) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    for kind in 0..inputs[0].settings.len() {
        let mut known = inputs.iter().filter(|input| !input.settings[kind].is_empty());
        let Some(last) = known.next_back() else { continue };
        for input in known {
            let changed = changes(&input.settings[kind], &last.settings[kind]).join("; ");
            if changed.is_empty() {
                continue;
            }
            let is_of_model = kind == 0;
            if is_chosen && is_of_model {
                let [one, other] = [input, last].map(|it| &it.opened.location);
                notes.push(format!("the configs of `{one}` and `{other}` differ: {changed}"));
                continue;
            }
            let hint = match is_of_model {
                true => "if they are one model even so, choose the result's config with `--config`",
                false => "give checkpoints of one model",
            };
            let error = Error::bad_input(format!("their configs differ: {changed}"));
            return Err(input.against(last, error.with_hint(hint)));
        }
    }
    Ok(notes)
}

/// Lends a config to the inputs that have none, and returns the options of each conversion.
fn prepare(inputs: &mut [Input], output: &Location, options: &ConvertOptions) -> ConvertOptions {
    if let Some(lent) = inputs.iter().rev().find_map(Input::model_files) {
        for input in inputs.iter_mut().filter(|it| it.config.is_null() && it.megatron.is_none()) {
            input.opened.checkpoint.model_files = Some(lent.clone());
        }
    }
    let is_folder = kind_of_output(output, options).is_ok_and(|(_, is_folder)| is_folder);
    let is_step = inputs.iter().all(|input| input.megatron.is_some()) && is_folder;
    ConvertOptions {
        to: options.to.or(is_step.then_some(Target::Dcp)),
        dequantize: false,
        ..options.clone()
    }
}

fn refuse_overwriting_an_input(job: &mut Job, inputs: &[Input]) -> Result<()> {
    job.source.files = inputs.iter().flat_map(|it| it.opened.checkpoint.files.clone()).collect();
    let is_beside = job.source.files.iter().any(|file| file.parent().is_same_file(job.output));
    if is_beside || job.reads_any(&job.replaced_files()?) {
        return Err(holds_an_input(job.output));
    }
    Ok(())
}

fn holds_an_input(output: &Location) -> Error {
    Error::usage(format!("cannot write `{output}`, which holds an input"))
        .with_hint("write to another name")
}

/// Replaces the tensors of `job` with their means over `trees`.
fn combine<'a>(job: &mut Job, inputs: &'a [Input], trees: &[Node]) -> Result<Combiner<'a>> {
    let config = inputs.iter().rev().map(|input| &input.config).find(|it| !it.is_null());
    let stored_names = StoredNames::of(config.unwrap_or(&serde_json::Value::Null));
    let last = &inputs[inputs.len() - 1];
    let mut columns = Vec::new();
    for (input, tree) in inputs.iter().zip(trees) {
        let aligned = align(tree.tensors()?, &job.tensors, &stored_names).map_err(|error| {
            match input.megatron.is_some() == last.megatron.is_some() {
                true => error,
                false => error.with_hint("run `trainio export` on Megatron's steps first"),
            }
        });
        columns.push(aligned.map_err(|error| input.against(last, error))?);
    }
    let (mut combiner, mut means) = (Combiner::new(inputs), Vec::new());
    for (row, (name, like)) in job.tensors.iter().enumerate() {
        let terms = columns.iter().map(|column| column[row].clone()).collect();
        means.push(combiner.combine(name, terms, like)?);
    }
    if combiner.num_averaged == 0 {
        return Err(Error::bad_input("the inputs have no weights to average")
            .with_hint("`trainio inspect` lists their tensors"));
    }
    replace_tensors(&mut job.root, &mut means.into_iter());
    job.tensors = job.root.tensors()?;
    Ok(combiner)
}

/// Replaces the tensors of a tree, in the order of [`Node::tensors`].
fn replace_tensors(node: &mut Node, new: &mut impl Iterator<Item = Tensor>) {
    match node {
        Node::Tensor(tensor) => new.next().into_iter().for_each(|it| *tensor = it),
        Node::Dict(dict) => dict.entries.iter_mut().for_each(|it| replace_tensors(&mut it.1, new)),
        Node::List(items) | Node::Tuple(items) => {
            items.iter_mut().for_each(|item| replace_tensors(item, new));
        }
        Node::Record(_, content) => replace_tensors(content, new),
        _ => {}
    }
}

/// The plain values of the last tree that have another value in an earlier one.
fn differing_values(trees: &[Node]) -> BTreeSet<String> {
    let values = |tree| -> HashMap<String, String> {
        split_leaves(tree).1.into_iter().map(|(name, it)| (name, format!("{it:?}"))).collect()
    };
    let last = trees.last().map(values).unwrap_or_default();
    let differs = |(name, value): &(String, String)| last.get(name).is_some_and(|it| it != value);
    trees.iter().flat_map(values).filter(differs).map(|(name, _)| name).collect()
}

/// Adds what the other inputs left out to the report of `job`, and returns the notes on them.
fn remarks(job: &mut Job, inputs: &[Input], from_last: &[String]) -> Vec<String> {
    let mut notes = Vec::new();
    for Input { opened, .. } in &inputs[..inputs.len() - 1] {
        notes.extend(
            opened.checkpoint.notes.iter().map(|it| format!("`{}`: {it}", opened.location)),
        );
    }
    let mut left_out: BTreeSet<_> = inputs.iter().flat_map(|it| &it.opened.left_out).collect();
    job.unused.iter().for_each(|name| _ = left_out.remove(name));
    if !left_out.is_empty() {
        notes.push(format!("left out, because they are not weights: {}", names(&left_out)));
    }
    job.unused.extend(left_out.into_iter().cloned());
    if !from_last.is_empty() {
        notes.push(format!("not averaged, and as in the last input: {}", names(from_last)));
    }
    if job.tensors.iter().any(|(name, _)| name.contains("lora_A")) {
        notes.push(
            "an adapter's factors are averaged one by one, which is not the mean of their \
             products; for that, merge each adapter first"
                .into(),
        );
    }
    notes
}
