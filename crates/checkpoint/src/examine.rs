//! What a checkpoint holds, and whether it is sound.

use std::collections::BTreeMap;

use serde::Serialize;
use trainio_core::display::{counted, excerpt};
use trainio_core::{Progress, Result, Silent, Unit, parallel};
use trainio_store::Location;

use crate::formats::safetensors::Metadata;
use crate::run::is_damage;
use crate::tree::ties;
use crate::{Checkpoint, Dtype, Format, Node, Tensor, numbers, open};

/// One tensor of an [`Inspection`].
#[derive(Clone, Debug, Serialize)]
pub struct TensorInfo {
    /// The dotted name.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// The length of each axis.
    pub shape: Vec<u64>,
    /// The size of its elements.
    pub num_bytes: u64,
    /// An earlier tensor that is stored in the same place.
    pub tied_to: Option<String>,
}

/// The result of [`inspect`].
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// How it is stored.
    pub format: Format,
    /// The training step, if it says.
    pub step: Option<i64>,
    /// The number of tensors.
    pub num_tensors: usize,
    /// Their elements. Here and in the sizes, a tie counts once.
    pub num_elements: u64,
    /// Their size.
    pub num_bytes: u64,
    /// Their size in each type.
    pub bytes_by_dtype: BTreeMap<Dtype, u64>,
    /// Every tensor.
    pub tensors: Vec<TensorInfo>,
    /// Every other value, in a few words.
    pub values: Metadata,
    /// The strings in the header of safetensors.
    pub metadata: Metadata,
    /// The files that hold it.
    pub files: Vec<Location>,
    /// What was passed over, or chosen, on the way to it.
    pub notes: Vec<String>,
}

/// Lists a checkpoint without reading tensor data.
pub fn inspect(location: &Location) -> Result<Inspection> {
    Ok(list(&open(location)?))
}

pub(crate) fn list(checkpoint: &Checkpoint) -> Inspection {
    let (readable, others) = split(&checkpoint.root);
    let (mut num_elements, mut bytes_by_dtype) = (0, BTreeMap::new());
    let describe_tensor = |((name, tensor), tie): (&(String, Tensor), Option<&str>)| {
        if tie.is_none() {
            num_elements += tensor.region().volume();
            *bytes_by_dtype.entry(tensor.dtype()).or_default() += tensor.num_bytes();
        }
        let (dtype, shape, num_bytes) =
            (tensor.dtype(), tensor.shape().to_vec(), tensor.num_bytes());
        TensorInfo { name: name.clone(), dtype, shape, num_bytes, tied_to: tie.map(Into::into) }
    };
    let tensors: Vec<_> = readable.iter().zip(ties(&readable)).map(describe_tensor).collect();
    Inspection {
        format: checkpoint.format,
        step: checkpoint.step(),
        num_tensors: tensors.len(),
        num_elements,
        num_bytes: bytes_by_dtype.values().sum(),
        bytes_by_dtype,
        tensors,
        values: others.into_iter().map(|(name, value)| (name, describe(value).into())).collect(),
        metadata: checkpoint.metadata.clone(),
        files: checkpoint.files.clone(),
        notes: checkpoint.notes.clone(),
    }
}

type Named<T> = Vec<(String, T)>;

/// The tensors that can be read, and all else.
pub(crate) fn split(root: &Node) -> (Named<Tensor>, Named<&Node>) {
    let (mut tensors, mut others) = (Vec::new(), Vec::new());
    for (name, leaf) in root.leaves() {
        match leaf {
            Node::Tensor(tensor) => tensors.push((name, tensor.clone())),
            _ => others.push((name, leaf)),
        }
    }
    (tensors, others)
}

pub(crate) fn describe(value: &Node) -> String {
    match value {
        Node::Str(text) => format!("\"{}\"", excerpt(text)),
        Node::Bytes(bytes) => counted(bytes.len() as u64, "byte"),
        Node::BigInt(bytes) => format!("an integer of {}", counted(bytes.len() as u64, "byte")),
        Node::List(items) | Node::Tuple(items) if items.len() <= 4 => {
            excerpt(&format!("[{}]", items.iter().map(describe).collect::<Vec<_>>().join(", ")))
        }
        Node::List(items) | Node::Tuple(items) => format!("a list of {}", items.len()),
        Node::Dict(dict) => format!("a dict of {}", dict.entries.len()),
        Node::Record(class, _) => format!("an object of `{}`", excerpt(class)),
        Node::Unreadable(kind) => format!("a {kind} tensor, which trainio does not read"),
        _ => excerpt(&value.as_key()),
    }
}

/// A tensor that holds NaNs or infinities.
#[derive(Clone, Debug, Serialize)]
pub struct NonFinite {
    /// The dotted name.
    pub name: String,
    /// The number of NaNs.
    pub num_nan: u64,
    /// The number of infinities.
    pub num_infinite: u64,
}

/// The result of [`verify`].
#[derive(Clone, Debug, Serialize)]
pub struct Verification {
    /// Whether there is no fault, and no value that is not finite unless those are allowed.
    pub ok: bool,
    /// How it is stored.
    pub format: Format,
    /// The training step, if it says.
    pub step: Option<i64>,
    /// The tensors that were read. A tie counts once.
    pub num_tensors: usize,
    /// Those of them that a checksum covers.
    pub num_checksummed: usize,
    /// What is damaged or could not be checked.
    pub faults: Vec<String>,
    /// The tensors that hold NaNs or infinities.
    pub non_finite: Vec<NonFinite>,
    /// What was passed over, or chosen, on the way to it.
    pub notes: Vec<String>,
}

/// Reads all of a checkpoint, and checks its structure, its checksums and its values.
pub fn verify(
    location: &Location,
    allow_non_finite: bool,
    progress: &dyn Progress,
) -> Result<Verification> {
    let checkpoint = open(location)?;
    let (all, others) = split(&checkpoint.root);
    let tensors: Vec<_> =
        all.iter().zip(ties(&all)).filter(|it| it.1.is_none()).map(|it| it.0).collect();
    let (mut faults, notes): (Vec<_>, _) =
        checkpoint.notes.iter().cloned().partition(|note| note.starts_with("passed over"));
    let unreadable = others.iter().filter(|(_, value)| value.has_tensors());
    faults.extend(unreadable.map(|(name, value)| format!("`{name}` is {}", describe(value))));
    if let Some(step) = &checkpoint.run_step {
        match step.check_content((0, 1), progress) {
            Err(error) if is_damage(&error) => faults.push(error.message().into()),
            other => other?,
        }
    }

    progress.begin("checking", Some(tensors.iter().map(|it| it.1.num_bytes()).sum()), Unit::Bytes);
    let (mut num_checksummed, mut non_finite) = (0, Vec::new());
    let check = |(): &mut (), (name, tensor): &(String, Tensor)| Ok(check(name, tensor, progress));
    let tally = |outcome: Result<(bool, NonFinite)>| {
        match outcome {
            Ok((has_checksum, found)) => {
                num_checksummed += usize::from(has_checksum);
                non_finite.extend(Some(found).filter(|it| it.num_nan + it.num_infinite > 0));
            }
            Err(error) if is_damage(&error) => faults.push(error.message().into()),
            Err(error) => return Err(error),
        }
        Ok(())
    };
    let num_workers = parallel::num_workers(None)?;
    parallel::for_each_ordered(num_workers, tensors.iter().copied().map(Ok), || (), check, tally)?;
    Ok(Verification {
        ok: faults.is_empty() && (allow_non_finite || non_finite.is_empty()),
        format: checkpoint.format,
        step: checkpoint.step(),
        num_tensors: tensors.len(),
        num_checksummed,
        faults,
        non_finite,
        notes,
    })
}

fn check(name: &str, tensor: &Tensor, progress: &dyn Progress) -> Result<(bool, NonFinite)> {
    let mut found = NonFinite { name: name.into(), num_nan: 0, num_infinite: 0 };
    let mut read = || {
        tensor.stream(progress, |block| {
            let (num_nan, num_infinite) = numbers::count_non_finite(tensor.dtype(), block);
            found.num_nan += num_nan;
            found.num_infinite += num_infinite;
            Ok(())
        })?;
        let blobs = tensor.blobs()?;
        // Reading a view of a storage does not reach all the bytes that its checksum covers.
        for blob in blobs.iter().filter(|blob| blob.awaits_check()) {
            blob.stream(&Silent, |_| progress.advance(0))?;
        }
        let is_covered = blobs.iter().all(|blob| blob.has_checksum() || blob.len == 0);
        Ok(is_covered && blobs.iter().any(|blob| blob.has_checksum()))
    };
    let has_checksum =
        read().map_err(|error: trainio_core::Error| error.at(format!("`{name}`")))?;
    Ok((has_checksum, found))
}
