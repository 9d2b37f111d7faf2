//! Converts checkpoint trees and tensors between Rust and Python.

use bytes::Bytes;
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use trainio_checkpoint::{Dict, Node, Region, Tensor, same_elements};
use trainio_core::{Error, Silent, parallel};

use crate::bridge::OrRaise;

const VALUES: &str = "trainio.checkpoint._values";
/// More threads than this do not copy from the page cache any faster.
const MAX_READERS: usize = 8;

#[pyclass(name = "Tensor", module = "trainio._native.checkpoint", frozen)]
pub struct PyTensor(pub(super) Tensor);

/// Memory that a Python object exports, and that it keeps in place until this is dropped.
struct Exported(PyBuffer<u8>);

impl Exported {
    fn new(buffer: PyBuffer<u8>, is_written: bool) -> PyResult<Self> {
        if !buffer.is_c_contiguous() || is_written && buffer.readonly() {
            return Err(Error::usage("the buffer must be contiguous, and writable to read into"))
                .or_raise();
        }
        Ok(Self(buffer))
    }
}

impl AsRef<[u8]> for Exported {
    fn as_ref(&self) -> &[u8] {
        if self.0.len_bytes() == 0 {
            return &[];
        }
        // SAFETY: the export keeps these contiguous bytes alive. The package passes snapshots, or
        // tensors that its caller is not changing during the call.
        unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), self.0.len_bytes()) }
    }
}

#[pymethods]
impl PyTensor {
    #[new]
    fn new(dtype: &str, shape: Vec<u64>, buffer: PyBuffer<u8>) -> PyResult<Self> {
        let bytes = Bytes::from_owner(Exported::new(buffer, false)?);
        Tensor::from_bytes(dtype.parse().or_raise()?, &shape, bytes).map(Self).or_raise()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn shape(&self) -> Vec<u64> {
        self.0.shape().to_vec()
    }

    #[getter]
    fn num_bytes(&self) -> u64 {
        self.0.num_bytes()
    }

    #[getter]
    fn identity(&self) -> usize {
        self.0.identity()
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.check()).or_raise()
    }

    fn slice(&self, offsets: Vec<u64>, sizes: Vec<u64>) -> PyResult<Self> {
        self.0.slice(&Region { offsets, sizes }).map(Self).or_raise()
    }

    fn blocks(&self, max_bytes: u64) -> Vec<(Vec<u64>, Vec<u64>)> {
        let blocks = self.0.region().blocks(max_bytes / self.0.dtype().size());
        blocks.map(|block| (block.offsets, block.sizes)).collect()
    }

    fn read_into(&self, py: Python<'_>, buffer: PyBuffer<u8>) -> PyResult<()> {
        let Exported(buffer) = &Exported::new(buffer, true)?;
        let out: &mut [u8] = match buffer.len_bytes() {
            0 => &mut [],
            // SAFETY: the export keeps these contiguous, writable bytes alive during the call, and
            // the package never passes the memory that this tensor is read from.
            len => unsafe { std::slice::from_raw_parts_mut(buffer.buf_ptr().cast(), len) },
        };
        let read = || {
            let num_workers = if out.len() < 1 << 20 { 1 } else { parallel::num_workers(None)? };
            self.0.read_parallel(&self.0.region(), out, num_workers.min(MAX_READERS))
        };
        py.detach(read).or_raise()
    }

    fn read_as_float32(&self, py: Python<'_>, buffer: PyBuffer<u8>) -> PyResult<()> {
        Self(self.0.widened().or_raise()?).read_into(py, buffer)
    }

    fn fingerprint(&self, py: Python<'_>) -> PyResult<String> {
        py.detach(|| self.0.fingerprint(&Silent)).map(String::from).or_raise()
    }

    fn equals(&self, py: Python<'_>, other: &Self) -> PyResult<bool> {
        py.detach(|| same_elements(&self.0, &other.0, &Silent)).or_raise()
    }
}

pub(super) fn to_object<'py>(py: Python<'py>, node: &Node) -> PyResult<Bound<'py, PyAny>> {
    let ours = |class| py.import(VALUES)?.getattr(class);
    let all =
        |items: &[Node]| items.iter().map(|it| to_object(py, it)).collect::<PyResult<Vec<_>>>();
    Ok(match node {
        Node::None => py.None().into_bound(py),
        Node::Bool(flag) => PyBool::new(py, *flag).to_owned().into_any(),
        Node::Int(number) => PyInt::new(py, *number).into_any(),
        Node::BigInt(bytes) => ours("int_from_bytes")?.call1((PyBytes::new(py, bytes),))?,
        Node::Float(number) => PyFloat::new(py, *number).into_any(),
        Node::Str(text) => PyString::new(py, text).into_any(),
        Node::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
        Node::List(items) => PyList::new(py, all(items)?)?.into_any(),
        Node::Tuple(items) => PyTuple::new(py, all(items)?)?.into_any(),
        Node::Dict(Dict { entries, attributes }) => {
            let pair =
                |(key, value): &(Node, Node)| Ok((to_object(py, key)?, to_object(py, value)?));
            let entries = entries.iter().map(pair).collect::<PyResult<Vec<_>>>()?;
            let state = to_object(py, attributes.as_deref().unwrap_or(&Node::None))?;
            ours("make_dict")?.call1((entries, attributes.is_some(), state))?
        }
        Node::Tensor(tensor) => ours("Tensor")?.call1((PyTensor(tensor.clone()),))?,
        Node::Name(name) => ours("Name")?.call1((name,))?,
        Node::Record(class, content) => ours("Record")?.call1((class, to_object(py, content)?))?,
        Node::Unreadable(kind) => ours("Record")?.call1((format!("{kind} tensor"), py.None()))?,
    })
}

/// The inverse of [`to_object`], for values that the package has already reduced to plain types.
pub(super) fn to_node(value: &Bound<'_, PyAny>) -> PyResult<Node> {
    let all = || value.try_iter()?.map(|item| to_node(&item?)).collect::<PyResult<Vec<_>>>();
    let ours = |class| value.py().import(VALUES)?.getattr(class);
    Ok(if value.is_none() {
        Node::None
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Node::Bool(flag.is_true())
    } else if value.is_instance_of::<PyInt>() {
        match value.extract() {
            Ok(number) => Node::Int(number),
            Err(_) => Node::BigInt(ours("int_to_bytes")?.call1((value,))?.extract()?),
        }
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Node::Float(number.value())
    } else if value.is_instance_of::<PyString>() {
        Node::Str(value.extract()?)
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        Node::Bytes(bytes.as_bytes().to_vec())
    } else if value.is_instance_of::<PyList>() {
        Node::List(all()?)
    } else if value.is_instance_of::<PyTuple>() {
        Node::Tuple(all()?)
    } else if let Ok(dict) = value.cast::<PyDict>() {
        let entries = dict.iter().map(|(key, value)| Ok((to_node(&key)?, to_node(&value)?)));
        // Of the dicts that get here, only an `OrderedDict` has attributes.
        let attributes = value.getattr("__dict__").ok().map(|it| to_node(&it)).transpose()?;
        Node::Dict(Dict {
            entries: entries.collect::<PyResult<_>>()?,
            attributes: attributes.map(Box::new),
        })
    } else if value.is_instance(&ours("Tensor")?)? {
        Node::Tensor(value.getattr("_native")?.cast::<PyTensor>()?.get().0.clone())
    } else if value.is_instance(&ours("Name")?)? {
        Node::Name(value.getattr("name")?.extract()?)
    } else {
        let content = to_node(&value.getattr("content")?)?;
        Node::Record(value.getattr("class_name")?.extract()?, content.into())
    })
}
