//! Two checkpoints compared by name, whatever their formats.

mod files;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result, Unit, parallel};
use trainio_store::Location;

use crate::contents::Contents;
use crate::examine::describe;
use crate::{BLOCK_BYTES, Node, Tensor, json, numbers};

/// The options of [`diff`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DiffOptions {
    /// Compares only this subtree of the first.
    pub select_a: Option<String>,
    /// Compares only this subtree of the second.
    pub select_b: Option<String>,
    /// The largest difference that still counts as equal. If it is set, dtypes may differ too.
    pub tolerance: Option<f64>,
    /// Leaves out the other files of a folder, such as the config and the optimizer.
    pub weights_only: bool,
}

/// Two tensors of one name that are not the same.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// The dotted name.
    pub name: String,
    /// The type and shape in the first checkpoint.
    pub a: String,
    /// The type and shape in the second.
    pub b: String,
    /// The number of elements that differ. `None` if the shapes differ.
    pub num_different: Option<u64>,
    /// The largest difference between finite values.
    pub max_difference: Option<f64>,
    /// The number of values that differ where at least one side is NaN or infinite.
    pub num_non_finite: u64,
}

/// The result of [`diff`].
#[derive(Clone, Debug, Default, Serialize)]
pub struct Diff {
    /// Whether both have the same tensors, and agree on the other values and files that both have.
    pub equal: bool,
    /// The tensors that both have and that count as equal.
    pub num_equal: usize,
    /// The largest difference between finite values, in any tensor.
    pub max_difference: f64,
    /// Tensors that only the first has, and the files of a training run that only it has.
    pub only_in_a: Vec<String>,
    /// Tensors that only the second has, and the files of a training run that only it has.
    pub only_in_b: Vec<String>,
    /// Tensors that differ.
    pub different: Vec<Difference>,
    /// Non-tensor values that differ, and files whose bytes differ, as `(name, first, second)`.
    pub different_values: Vec<(String, String, String)>,
    /// Non-tensor values that only one side has. They do not count as differences, because not
    /// every format can hold them.
    pub unmatched_values: Vec<String>,
    /// The files beside the weights that count as equal.
    pub equal_files: Vec<String>,
    /// The files beside the weights that differ. A tensor or value in one is named `FILE/NAME`.
    pub different_files: Vec<String>,
    /// The files that were not compared, each with the reason.
    pub not_read: Vec<(String, String)>,
    /// Notes from opening the two checkpoints and comparing their files.
    pub notes: Vec<String>,
}

impl Diff {
    fn num_differences(&self) -> usize {
        let Self { only_in_a, only_in_b, different, different_values, .. } = self;
        only_in_a.len() + only_in_b.len() + different.len() + different_values.len()
    }
}

/// Compares names, shapes, types and elements. Without a tolerance, equal means bit for bit.
pub fn diff(
    a: &Location,
    b: &Location,
    options: &DiffOptions,
    progress: &dyn Progress,
) -> Result<Diff> {
    if options.tolerance.is_some_and(|it| it.is_nan() || it < 0.0) {
        return Err(Error::usage("the tolerance must be zero or more"));
    }
    let side = |location: &Location, select: &Option<String>| -> Result<_> {
        let here = |error: Error| error.at(format!("`{location}`"));
        let mut contents = Contents::open(location)?;
        contents.weights = contents.weights.select(select.as_deref()).map_err(here)?;
        Ok((contents.weights.root.tensors().map_err(here)?, contents))
    };
    let ((ours, a), (theirs, b)) = (side(a, &options.select_a)?, side(b, &options.select_b)?);
    let notes = [&a.weights.notes[..], &b.weights.notes].concat();
    let mut report = Diff { notes, ..Diff::default() };
    compare_tensors(&ours, &theirs, options.tolerance, &mut report, progress)?;
    compare_values(&a.weights.root, &b.weights.root, &mut report);
    // The `format` key in a safetensors header only names the framework, so it is ignored.
    let [of_a, of_b] = [&a, &b].map(|side| {
        let strings = side.weights.metadata.iter().filter(|(key, _)| *key != "format");
        Node::dict(
            strings.map(|(key, it)| (format!("__metadata__.{key}"), json::to_node(it.clone()))),
        )
    });
    compare_values(&of_a, &of_b, &mut report);
    files::compare([&a, &b], options, &mut report, progress)?;
    report.equal = report.num_differences() == 0;
    Ok(report)
}

fn compare_tensors(
    ours: &[(String, Tensor)],
    theirs: &[(String, Tensor)],
    tolerance: Option<f64>,
    report: &mut Diff,
    progress: &dyn Progress,
) -> Result<()> {
    let mut unpaired: HashMap<_, _> = theirs.iter().map(|(name, tensor)| (name, tensor)).collect();
    let mut pairs = Vec::new();
    for (name, tensor) in ours {
        match unpaired.remove(name) {
            Some(other) => pairs.push((name, tensor, other)),
            None => report.only_in_a.push(name.clone()),
        }
    }
    let left_over = theirs.iter().map(|(name, _)| name).filter(|name| unpaired.contains_key(name));
    report.only_in_b.extend(left_over.cloned());

    progress.begin("comparing", Some(pairs.iter().map(|it| it.1.num_bytes()).sum()), Unit::Bytes);
    let work = |(): &mut (), (name, a, b): (&String, &Tensor, &Tensor)| {
        Ok((compare(name, a, b, progress)?, a.dtype() == b.dtype()))
    };
    let tally = |(found, is_same_type): (Difference, bool)| {
        report.max_difference = report.max_difference.max(found.max_difference.unwrap_or(0.0));
        let is_equal = match tolerance {
            Some(limit) => {
                found.num_non_finite == 0 && found.max_difference.is_some_and(|it| it <= limit)
            }
            None => is_same_type && found.num_different == Some(0),
        };
        if is_equal {
            report.num_equal += 1
        } else {
            report.different.push(found)
        }
        Ok(())
    };
    parallel::for_each_ordered(
        parallel::num_workers(None)?,
        pairs.into_iter().map(Ok),
        || (),
        work,
        tally,
    )
}

/// Whether two tensors are the same bit for bit.
pub fn same_elements(a: &Tensor, b: &Tensor, progress: &dyn Progress) -> Result<bool> {
    Ok(a.identity() == b.identity()
        || a.dtype() == b.dtype() && compare("", a, b, progress)?.num_different == Some(0))
}

fn compare(name: &str, a: &Tensor, b: &Tensor, progress: &dyn Progress) -> Result<Difference> {
    let (mut num_different, mut largest, mut num_non_finite) = (0, 0.0_f64, 0);
    let width = numbers::values_per_element(a.dtype());
    let is_comparable = a.shape() == b.shape() && width == numbers::values_per_element(b.dtype());
    let is_same_type = a.dtype() == b.dtype();
    let ([mut bytes_a, mut bytes_b], [mut values_a, mut values_b]) = Default::default();
    for block in a.region().blocks(BLOCK_BYTES / 4).filter(|_| is_comparable) {
        a.read_to(&block, &mut bytes_a)?;
        b.read_to(&block, &mut bytes_b)?;
        progress.advance(bytes_a.len() as u64)?;
        if is_same_type && bytes_a == bytes_b {
            continue;
        }
        numbers::decode(a.dtype(), &bytes_a, &mut values_a);
        numbers::decode(b.dtype(), &bytes_b, &mut values_b);
        let is_same = |(a, b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan();
        for (a, b) in values_a.iter().zip(&values_b).filter(|&pair| !is_same(pair)) {
            match a.is_finite() && b.is_finite() {
                true => largest = largest.max((a - b).abs()),
                false => num_non_finite += 1,
            }
        }
        if a.dtype().name().ends_with("int64") && is_same_type {
            let [a_bits, b_bits] = [&bytes_a, &bytes_b].map(|it| it.as_chunks().0.iter());
            let gaps = a_bits
                .zip(b_bits)
                .map(|(a, b)| i64::from_le_bytes(*a).abs_diff(i64::from_le_bytes(*b)));
            // Rounding to floats can hide a small gap between large integers.
            largest =
                gaps.filter(|gap| *gap < 1 << 32).fold(largest, |most, gap| most.max(gap as f64));
        }
        // Bytes are compared where possible, because as floats `0.0` equals `-0.0` and large
        // integers can round to the same value.
        num_different += if is_same_type {
            let size = a.dtype().size() as usize;
            bytes_a.chunks(size).zip(bytes_b.chunks(size)).filter(|(a, b)| a != b).count()
        } else {
            let elements = values_a.chunks(width).zip(values_b.chunks(width));
            elements.filter(|(a, b)| !a.iter().zip(*b).all(is_same)).count()
        };
    }
    Ok(Difference {
        name: name.into(),
        a: a.to_string(),
        b: b.to_string(),
        num_different: is_comparable.then_some(num_different as u64),
        max_difference: is_comparable.then_some(largest),
        num_non_finite,
    })
}

fn compare_values(a: &Node, b: &Node, report: &mut Diff) {
    let [ours, theirs] =
        [a, b].map(|root| root.leaves().into_iter().filter(|it| !it.1.has_tensors()));
    let mut theirs: std::collections::BTreeMap<_, _> = theirs.collect();
    for (name, a) in ours {
        match theirs.remove(&name) {
            Some(b) if is_same_value(a, b) => {}
            Some(b) => report.different_values.push((name, describe(a), describe(b))),
            None => report.unmatched_values.push(name),
        }
    }
    report.unmatched_values.extend(theirs.into_keys());
}

/// Compares only keys and contents, because formats store containers differently: a tuple may come
/// back as a list.
fn is_same_value(a: &Node, b: &Node) -> bool {
    let ([mut ours, mut theirs], is_plain) = ([a.children(), b.children()], |it: &Node| {
        !matches!(it, Node::Dict(_) | Node::List(_) | Node::Tuple(_))
    });
    match (a, b) {
        (Node::Record(_, content), other) | (other, Node::Record(_, content)) => {
            is_same_value(content, other)
        }
        _ if is_plain(a) || is_plain(b) => is_plain(a) == is_plain(b) && a.as_key() == b.as_key(),
        _ => {
            ours.sort_by(|a, b| a.0.cmp(&b.0));
            theirs.sort_by(|a, b| a.0.cmp(&b.0));
            ours.len() == theirs.len()
                && ours.iter().zip(&theirs).all(|(a, b)| a.0 == b.0 && is_same_value(a.1, b.1))
        }
    }
}
