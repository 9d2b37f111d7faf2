//! The page of a checkpoint.

use trainio_checkpoint::{
    Inspection, Measurement, OUTLIER_FACTOR, Statistics, TensorInfo, measure,
};
use trainio_core::display::{counted, excerpt, grouped};
use trainio_core::{Progress, Result};
use trainio_store::Location;

use crate::outcome::by_reason;
use crate::page::numbers::{bytes, compact, value_text};
use crate::page::table::Table;
use crate::page::tree::{Leaf, Tree};
use crate::page::{Block, Page, sentence};

const FLOAT16_MAX: f64 = 65_504.0;

/// A reason to look at a tensor.
#[derive(Clone, Copy)]
enum Flag {
    Nan,
    Infinite,
    Outliers,
    Huge,
    Zeros,
}

impl Flag {
    const ALL: [Self; 5] = [Self::Nan, Self::Infinite, Self::Outliers, Self::Huge, Self::Zeros];

    /// The flag's label, if it applies to `tensor`.
    fn of(self, tensor: &TensorInfo, found: &Statistics) -> Option<String> {
        let Statistics { num_nan, num_infinite, num_outliers, range, .. } = *found;
        // Quantized floats and integers mean nothing without their scales.
        let range = range.filter(|_| tensor.dtype.is_wide_float());
        let largest = range.map(|[least, greatest]| greatest.max(-least));
        match self {
            Self::Nan => (num_nan > 0).then(|| format!("{} NaN", grouped(num_nan))),
            Self::Infinite => {
                (num_infinite > 0).then(|| format!("{} infinite", grouped(num_infinite)))
            }
            // The moments of Adam span many orders of magnitude in any healthy run.
            Self::Outliers if tensor.name.contains("exp_avg") => None,
            Self::Outliers => {
                (range.is_some() && num_outliers > 0).then(|| counted(num_outliers, "outlier"))
            }
            Self::Huge => (largest? > FLOAT16_MAX).then(|| "huge".into()),
            // A bias or a counter often is zero.
            Self::Zeros if tensor.shape.len() < 2 || num_nan + num_infinite > 0 => None,
            Self::Zeros => (largest? == 0.0).then(|| "all zeros".into()),
        }
    }

    fn name_and_meaning(self) -> (&'static str, String) {
        match self {
            Self::Nan => ("NaN", "a value is not a number".into()),
            Self::Infinite => ("infinite", "a value is infinite".into()),
            Self::Outliers => {
                ("outlier", format!("a value is over {OUTLIER_FACTOR} times the 90th percentile"))
            }
            Self::Huge => ("huge", "a value is too large for float16".into()),
            Self::Zeros => ("all zeros", "a matrix holds only zeros".into()),
        }
    }
}

/// Prints integers in full while an `f64` holds them exactly, so step 123456 is not `1.2e5`.
fn range_text(tensor: &TensorInfo, range: [f64; 2]) -> String {
    let is_integer = tensor.dtype.name().contains("int");
    let [least, greatest] = range.map(|value| match is_integer && value.abs() < 1e15 {
        true => format!("{value:.0}"),
        false => value_text(value),
    });
    if range[0] == range[1] { least } else { format!("{least} to {greatest}") }
}

pub(super) fn page(location: &Location, progress: &dyn Progress) -> Result<Page> {
    let Measurement { inspection, statistics, faults, not_read } = measure(location, progress)?;
    let kind = format!("Checkpoint, {} format", inspection.format);
    let mut page = Page::new(kind, &location.to_string());
    page.faults.extend(faults.iter().map(|fault| sentence(fault)));
    let (mut leaves, mut num_with_flag) = (Vec::new(), [0; Flag::ALL.len()]);
    for (tensor, found) in inspection.all_tensors().zip(statistics) {
        let mut leaf = unread_leaf(tensor);
        match found {
            Some(Ok(found)) => {
                if let Some(range) = found.range {
                    (leaf.range, leaf.rms) = (range_text(tensor, range), value_text(found.rms));
                }
                for (flag, count) in Flag::ALL.into_iter().zip(&mut num_with_flag) {
                    leaf.flags.extend(flag.of(tensor, &found).inspect(|_| *count += 1));
                }
            }
            Some(Err(damage)) => {
                leaf.flags.push("damaged".into());
                page.faults.push(format!("`{}`: {}.", excerpt(&tensor.name), damage.message()));
            }
            None => {}
        }
        leaves.push(leaf);
    }
    add_figures(&mut page, &inspection, &leaves);
    let non_finite = [("NaNs", Flag::Nan), ("infinities", Flag::Infinite)];
    for (what, count) in non_finite.map(|(what, flag)| (what, num_with_flag[flag as usize])) {
        if count > 0 {
            page.warnings.push(format!("There are {what} in {}.", counted(count, "tensor")));
        }
    }
    page.warnings.extend(inspection.notes.iter().map(|note| sentence(note)));

    let rows = Flag::ALL.into_iter().zip(num_with_flag).map(|(flag, count)| {
        let (name, meaning) = flag.name_and_meaning();
        [name.into(), meaning, grouped(count)]
    });
    page.section("Flags").table(Table::new(["Flag", "Meaning", "Tensors"], 2, rows));
    let sizes: Vec<_> = inspection.bytes_by_dtype.iter().map(|(it, &size)| (it, size)).collect();
    page.section("Size by type").table(Table::of_parts("Type", "Bytes", &sizes));
    page.wide_section("Tensors").add(Block::Tree(Tree::new(&leaves)));
    if !inspection.other_files.is_empty() || !not_read.is_empty() {
        let rows = inspection.other_files.iter().map(|file| {
            let num_tensors = grouped(file.tensors.len() as u64);
            [file.name.clone(), file.kind.to_string(), num_tensors, bytes(file.num_bytes)]
        });
        let unread = by_reason(&not_read).into_iter().map(|it| format!("not read: {it}"));
        let table = Table::new(["File", "Kind", "Tensors", "Size"], 2, rows);
        page.wide_section("Other files").table(table).notes(unread.collect());
    }
    let mut values = inspection.values.clone();
    values.extend(inspection.other_files.iter().flat_map(|file| file.values.clone()));
    for (title, entries) in [("Other values", &values), ("Metadata", &inspection.metadata)] {
        if !entries.is_empty() {
            let entries =
                entries.iter().map(|(name, it)| (name.clone(), it.as_str().unwrap_or("").into()));
            page.wide_section(title).settings(entries);
        }
    }
    Ok(page)
}

fn unread_leaf(tensor: &TensorInfo) -> Leaf {
    let axes: Vec<_> = tensor.shape.iter().map(u64::to_string).collect();
    Leaf {
        name: tensor.name.clone(),
        dtype: tensor.dtype.name(),
        shape: if axes.is_empty() { "scalar".into() } else { axes.join(" × ") },
        num_bytes: if tensor.tied_to.is_some() { 0 } else { tensor.num_bytes },
        remark: tensor.tied_to.as_ref().map(|owner| format!("tied to {owner}")),
        ..Leaf::default()
    }
}

fn add_figures(page: &mut Page, inspection: &Inspection, leaves: &[Leaf]) {
    let Inspection { num_elements, num_bytes, .. } = *inspection;
    let num_tensors = leaves.len() as u64;
    let num_tied = inspection.all_tensors().filter(|tensor| tensor.tied_to.is_some()).count();
    page.figure("Tensors", grouped(num_tensors), format!("{} tied", grouped(num_tied as u64)));
    let scope = if leaves.len() > inspection.tensors.len() { " in the weights" } else { "" };
    page.figure("Elements", compact(num_elements), counted(num_elements, "element") + scope);
    let files = counted(inspection.files.len() as u64, "file");
    page.figure("Size", bytes(num_bytes), format!("in {files}"));
    if let Some(step) = inspection.step {
        page.figure("Step", step.to_string(), "of training");
    }
    let num_flagged = leaves.iter().filter(|leaf| !leaf.flags.is_empty()).count() as u64;
    page.figure("Flagged", grouped(num_flagged), format!("of {}", counted(num_tensors, "tensor")));
}
