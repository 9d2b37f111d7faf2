//! Compares the files beside two checkpoints' weights: by parsed content if possible, else by
//! bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};

use super::{Diff, DiffOptions, compare_tensors};
use crate::blob::Blob;
use crate::contents::{Content, Contents, Part};
use crate::damage::is_damage;
use crate::examine::describe;
use crate::tree::join;
use crate::{BLOCK_BYTES, Node, json};

/// The most differences to list per file. One changed token can shift every id in a vocabulary.
const MAX_VALUES: usize = 20;
/// A longer list, such as the state of a random generator, is reported as a single difference.
const MAX_ITEMS: usize = 16;

pub(super) fn compare(
    [a, b]: [&Contents; 2],
    options: &DiffOptions,
    report: &mut Diff,
    progress: &dyn Progress,
) -> Result<()> {
    let is_narrowed =
        options.weights_only || options.select_a.is_some() || options.select_b.is_some();
    // A file that only one side has is a difference only for training checkpoints. A model is the
    // same without a copy of its tokenizer, but a run is not the same without its optimizer.
    let needs_all = a.is_folder && b.is_folder && (a.is_training_save() || b.is_training_save());
    let mut pairs = BTreeMap::<_, [Option<&Part>; 2]>::new();
    let mut not_read = BTreeSet::from_iter([a, b].into_iter().flat_map(|it| it.not_read.clone()));
    for (side, contents) in [a, b].into_iter().enumerate() {
        contents
            .parts
            .iter()
            .for_each(|part| pairs.entry(&part.name).or_default()[side] = Some(part));
    }
    for (name, pair) in pairs {
        let mut skip = |reason: &str| _ = not_read.insert((name.clone(), reason.into()));
        // Transformers applies an adapter that lies beside the weights.
        let is_needed = needs_all || a.is_folder && b.is_folder && name == "adapter_config.json";
        match pair {
            _ if is_narrowed => skip("only the weights are compared"),
            [Some(a), Some(b)] => {
                let num_before = report.num_differences();
                compare_parts([a, b], (options, needs_all), report, progress)?;
                match report.num_differences() == num_before {
                    true => report.equal_files.push(name.clone()),
                    false => report.different_files.push(name.clone()),
                }
            }
            [Some(_), None] if is_needed => report.only_in_a.push(name.clone()),
            [None, Some(_)] if is_needed => report.only_in_b.push(name.clone()),
            [Some(_), None] => skip("only A has it"),
            [None, _] => skip("only B has it"),
        }
    }
    report.not_read.extend(not_read);
    Ok(())
}

fn compare_parts(
    [a, b]: [&Part; 2],
    (options, needs_all): (&DiffOptions, bool),
    report: &mut Diff,
    progress: &dyn Progress,
) -> Result<()> {
    match (&a.content, &b.content) {
        (Content::State(ours), Content::State(theirs)) => {
            // If a tensor is unreadable, the files are compared byte by byte instead.
            if let (Ok(mut of_a), Ok(mut of_b)) = (ours.tensors(), theirs.tensors()) {
                of_a.iter_mut().chain(&mut of_b).for_each(|(name, _)| *name = a.qualified(name));
                compare_tensors(&of_a, &of_b, options.tolerance, report, progress)?;
                compare_values(a, ours, theirs, report);
                return Ok(());
            }
        }
        (Content::Json(ours), Content::Json(theirs)) => {
            if have_same_bytes(ours, theirs, progress)? {
                return Ok(());
            }
            match json::read(ours).and_then(|ours| Ok([ours, json::read(theirs)?])) {
                Ok(mut values) => {
                    if ["config.json", "generation_config.json"].contains(&a.name.as_str()) {
                        drop_irrelevant_fields(&mut values, (a, options, needs_all), report);
                    }
                    let [ours, theirs] = values.map(json::to_node);
                    compare_values(a, &ours, &theirs, report);
                    return Ok(());
                }
                Err(error) if is_damage(&error) => report.notes.push(error.message().into()),
                Err(error) => return Err(error),
            }
        }
        _ => {}
    }
    for part in [a, b] {
        match &part.content {
            Content::Failed(error) if is_damage(error) => report.notes.push(error.message().into()),
            Content::Failed(error) => return Err(error.clone()),
            _ => {}
        }
    }
    let open = |part: &Part| match part.file.as_ref().map(|(folder, name)| folder.file(name)) {
        Some(Err(error)) if is_damage(&error) => Ok(None),
        other => other.transpose(),
    };
    let (ours, theirs) = match (open(a)?, open(b)?) {
        (Some(ours), Some(theirs)) if have_same_bytes(&ours, &theirs, progress)? => return Ok(()),
        (Some(ours), Some(theirs)) if ours.len == theirs.len => {
            (counted(ours.len, "byte"), "as many other bytes".into())
        }
        (Some(ours), Some(theirs)) => (counted(ours.len, "byte"), counted(theirs.len, "byte")),
        _ => {
            let state = |part: &Part| match &part.content {
                Content::Failed(_) | Content::Opaque(_) => "what cannot be read".into(),
                Content::State(root) if root.tensors().is_err() => "what cannot be read".into(),
                _ => counted(part.num_bytes, "byte"),
            };
            (state(a), state(b))
        }
    };
    report.different_values.push((a.name.clone(), ours, theirs));
    Ok(())
}

/// Removes from two configs the fields that do not describe the model, such as `_name_or_path`.
///
/// Programs differ in which defaults they write, so a setting that only one config has is listed as
/// unmatched and is not a difference. It does count as a difference if the same version of
/// transformers wrote both configs, or if they belong to a training run.
fn drop_irrelevant_fields(
    configs: &mut [serde_json::Value; 2],
    (part, options, needs_all): (&Part, &DiffOptions, bool),
    report: &mut Diff,
) {
    use serde_json::Value;
    fn walk(a: &mut Value, b: &mut Value, path: &str, drop: &mut dyn FnMut(&str, bool) -> bool) {
        let (Value::Object(a), Value::Object(b)) = (a, b) else { return };
        for key in BTreeSet::from_iter(a.keys().chain(b.keys()).cloned()) {
            let name = join(path, &key);
            if drop(&name, a.contains_key(&key) != b.contains_key(&key)) {
                a.shift_remove(&key);
                b.shift_remove(&key);
            } else if let (Some(a), Some(b)) = (a.get_mut(&key), b.get_mut(&key)) {
                walk(a, b, &name, drop);
            }
        }
    }
    let [a, b] = configs;
    let version = &a["transformers_version"];
    let needs_all = needs_all || version.is_string() && *version == b["transformers_version"];
    walk(a, b, "", &mut |name, is_unmatched| match name.rsplit('.').next() {
        Some("transformers_version" | "_name_or_path" | "_from_model_config") => true,
        Some("dtype" | "torch_dtype") if options.tolerance.is_some() => true,
        _ if is_unmatched && !needs_all => {
            report.unmatched_values.push(part.qualified(name));
            true
        }
        _ => false,
    });
}

fn have_same_bytes(a: &Blob, b: &Blob, progress: &dyn Progress) -> Result<bool> {
    if a.len != b.len {
        return Ok(false);
    }
    for start in (0..a.len).step_by(BLOCK_BYTES as usize) {
        let len = BLOCK_BYTES.min(a.len - start);
        progress.advance(0)?;
        if a.slice(start, len)?.head(len)? != b.slice(start, len)?.head(len)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn compare_values(part: &Part, a: &Node, b: &Node, report: &mut Diff) {
    let mut found = Vec::new();
    find_differences(Some(a), Some(b), "", &mut found);
    let num_more = found.len().saturating_sub(MAX_VALUES);
    let shown = |value: Option<&Node>| value.map_or("nothing".into(), describe);
    report.different_values.extend(found.into_iter().take(MAX_VALUES).map(|(name, a, b)| {
        (
            if name.is_empty() { part.name.clone() } else { part.qualified(&name) },
            shown(a),
            shown(b),
        )
    }));
    if num_more > 0 {
        report.notes.push(format!(
            "{} more values differ in `{}`",
            grouped(num_more as u64),
            part.name
        ));
    }
}

type Found<'a> = Vec<(String, Option<&'a Node>, Option<&'a Node>)>;

/// Collects the values that differ. Both files have the same format, so a different class or type,
/// or a missing key, counts as a difference.
fn find_differences<'a>(
    a: Option<&'a Node>,
    b: Option<&'a Node>,
    name: &str,
    found: &mut Found<'a>,
) {
    let is_same = match (a, b) {
        // Tensors are compared separately, by `compare_tensors`.
        (Some(Node::Tensor(_)) | None, Some(Node::Tensor(_)) | None) => true,
        (Some(Node::Record(ours, a)), Some(Node::Record(theirs, b))) if ours == theirs => {
            match ours.as_str() {
                "builtins.set" => members(a) == members(b),
                _ => return find_differences(Some(a), Some(b), name, found),
            }
        }
        (Some(Node::Int(whole)), Some(Node::Float(float)))
        | (Some(Node::Float(float)), Some(Node::Int(whole))) => *whole as f64 == *float,
        (Some(ours), Some(theirs)) if discriminant(ours) == discriminant(theirs) => match ours {
            Node::Dict(_) | Node::List(_) | Node::Tuple(_) => {
                let mut pairs = BTreeMap::<_, [Option<&Node>; 2]>::new();
                for (side, node) in [ours, theirs].into_iter().enumerate() {
                    for (key, child) in node.children() {
                        pairs.entry(key).or_default()[side] = Some(child);
                    }
                }
                let is_long = !matches!(ours, Node::Dict(_)) && pairs.len() > MAX_ITEMS;
                let num_before = found.len();
                for (key, [a, b]) in pairs {
                    find_differences(a, b, &join(name, &key), found);
                }
                !is_long || found.drain(num_before..).count() == 0
            }
            Node::Record(..) => false,
            _ => ours.as_key() == theirs.as_key(),
        },
        _ => false,
    };
    if !is_same {
        found.push((name.into(), a, b));
    }
}

/// The members of a set, sorted. Python pickles a set in hash order, which varies between
/// processes.
fn members(content: &Node) -> BTreeSet<String> {
    let lists = content.children().into_iter().flat_map(|(_, list)| list.children());
    lists.map(|(_, member)| member.as_key()).collect()
}
