//! What a checkpoint holds, and whether it is sound.

mod verify;

use std::collections::BTreeMap;

use serde::Serialize;
use trainio_core::Result;
use trainio_core::display::{counted, excerpt};
use trainio_store::Location;

pub(crate) use self::verify::check_files;
pub use self::verify::{NonFinite, Verification, verify};
use crate::contents::{Content, Contents, Part};
use crate::formats::safetensors::Metadata;
use crate::tree::{Named, split_leaves, ties};
use crate::{Dtype, FileKind, Format, Node, Tensor};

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
    /// The name of an earlier tensor that shares this one's storage.
    pub tied_to: Option<String>,
}

/// A file beside the weights, such as a config or an optimizer. Shards under one index count as
/// one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OtherFile {
    /// Its path below the checkpoint's folder.
    pub name: String,
    /// What it is.
    pub kind: FileKind,
    /// Its size. For shards, the size of their tensors.
    pub num_bytes: u64,
    /// Its tensors, each named `FILE/NAME`.
    pub tensors: Vec<TensorInfo>,
    /// Short descriptions of its non-tensor values, also named `FILE/NAME`. Empty for a JSON file.
    pub values: Metadata,
    /// Why it could not be opened.
    pub fault: Option<String>,
}

/// The result of [`inspect`]. Its counts are those of the weights, without the other files.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    /// How it is stored.
    pub format: Format,
    /// The training step, if the checkpoint records one.
    pub step: Option<i64>,
    /// The number of tensors.
    pub num_tensors: usize,
    /// The total number of elements. Tied tensors count once, here and in the sizes below.
    pub num_elements: u64,
    /// The total size of the tensors.
    pub num_bytes: u64,
    /// The total size of the tensors of each dtype.
    pub bytes_by_dtype: BTreeMap<Dtype, u64>,
    /// Every tensor.
    pub tensors: Vec<TensorInfo>,
    /// A short description of every non-tensor value.
    pub values: Metadata,
    /// The strings in the header of safetensors.
    pub metadata: Metadata,
    /// The files that hold it.
    pub files: Vec<Location>,
    /// The other files in its folder.
    pub other_files: Vec<OtherFile>,
    /// The entries of that folder that were not looked into, each with the reason.
    pub not_read: Vec<(String, String)>,
    /// Notes from opening it, such as a damaged step that was skipped.
    pub notes: Vec<String>,
}

impl Inspection {
    /// The tensors of the weights, and then those of each other file.
    pub fn all_tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.tensors.iter().chain(self.other_files.iter().flat_map(|file| &file.tensors))
    }
}

/// Lists a checkpoint and the other files in its folder, without reading tensor data.
pub fn inspect(location: &Location) -> Result<Inspection> {
    Ok(list(&Contents::open(location)?))
}

pub(crate) fn list(contents: &Contents) -> Inspection {
    let checkpoint = &contents.weights;
    let (readable, others) = split_leaves(&checkpoint.root);
    let (tensors, mut num_elements, mut bytes_by_dtype) =
        (describe_all(&readable), 0, BTreeMap::new());
    for tensor in tensors.iter().filter(|it| it.tied_to.is_none()) {
        num_elements += tensor.num_bytes / tensor.dtype.size();
        *bytes_by_dtype.entry(tensor.dtype).or_default() += tensor.num_bytes;
    }
    let other_file = |part: &Part| {
        let (tensors, others) = split_part(part);
        OtherFile {
            name: part.name.clone(),
            kind: part.kind(),
            num_bytes: part.num_bytes,
            tensors: describe_all(&tensors),
            values: describe_values(others),
            fault: if let Content::Failed(it) = &part.content {
                Some(it.message().into())
            } else {
                None
            },
        }
    };
    Inspection {
        format: checkpoint.format,
        step: checkpoint.step(),
        num_tensors: tensors.len(),
        num_elements,
        num_bytes: bytes_by_dtype.values().sum(),
        bytes_by_dtype,
        tensors,
        values: describe_values(others),
        metadata: checkpoint.metadata.clone(),
        files: checkpoint.files.clone(),
        other_files: contents.parts.iter().map(other_file).collect(),
        not_read: contents.not_read.clone(),
        notes: checkpoint.notes.clone(),
    }
}

fn describe_all(tensors: &[(String, Tensor)]) -> Vec<TensorInfo> {
    let describe = |((name, tensor), tie): (&(String, Tensor), Option<&str>)| TensorInfo {
        name: name.clone(),
        dtype: tensor.dtype(),
        shape: tensor.shape().to_vec(),
        num_bytes: tensor.num_bytes(),
        tied_to: tie.map(Into::into),
    };
    tensors.iter().zip(ties(tensors)).map(describe).collect()
}

fn describe_values(values: Named<&Node>) -> Metadata {
    values.into_iter().map(|(name, value)| (name, describe(value).into())).collect()
}

/// [`split_leaves`] for a file beside the weights, with the file's name before each name.
fn split_part(part: &Part) -> (Named<Tensor>, Named<&Node>) {
    let Content::State(root) = &part.content else { return Default::default() };
    let (mut tensors, mut others) = split_leaves(root);
    let names = tensors.iter_mut().map(|it| &mut it.0).chain(others.iter_mut().map(|it| &mut it.0));
    names.for_each(|name| *name = part.qualified(name));
    (tensors, others)
}

/// The readable tensors of the weights and then of each other file, as [`list`] orders them.
pub(crate) fn all_tensors(contents: &Contents) -> Named<Tensor> {
    let of_parts = contents.parts.iter().flat_map(|part| split_part(part).0);
    split_leaves(&contents.weights.root).0.into_iter().chain(of_parts).collect()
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
