//! `trainio._native.packed`: packed files as items and batches.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use trainio_corpus::packed::{self, Array, Batch, BatchOptions, Field, Format, Pack, PackedFile};
use trainio_tokenizer::Tokenizer;

use crate::arrays::{Wrap, adopt};
use crate::bridge::{OrRaise, from_python, run_job, to_python};

type Lists<'py> = [PyReadonlyArray1<'py, i64>; 3];

#[pyclass(frozen, module = "trainio._native.packed")]
pub struct PackedDataset(pub packed::PackedDataset);

#[pymethods]
impl PackedDataset {
    #[new]
    fn new(py: Python<'_>, paths: Vec<String>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options: BatchOptions = from_python(options)?;
        run_job(py, |progress| {
            let file = PackedFile::open_with_progress(&paths, progress)?;
            packed::PackedDataset::new(file, &options).map(Self)
        })
    }

    fn __len__(&self) -> usize {
        self.0.num_items() as usize
    }

    #[getter]
    fn style(&self) -> String {
        self.0.style().to_string()
    }

    #[getter]
    fn pack_size(&self) -> Option<u32> {
        self.0.pack_size()
    }

    #[getter]
    fn item_keys(&self) -> [&'static str; 3] {
        self.0.style().item_keys()
    }

    #[getter]
    fn files(&self) -> Vec<String> {
        self.0.file().files().map(trainio_store::Location::spelled).collect()
    }

    #[getter]
    fn fingerprint(&self) -> String {
        self.0.file().fingerprint().to_string()
    }

    #[getter]
    fn record<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.file().record())
    }

    fn check_apart(&self, held_out: &Self) -> PyResult<()> {
        self.0.file().check_apart(held_out.0.file()).or_raise()
    }

    fn item<'py>(&self, py: Python<'py>, index: i64) -> PyResult<Bound<'py, PyDict>> {
        let pack = py.detach(|| self.0.item(index)).or_raise()?;
        let ids = widen(pack.ids().iter().copied());
        let lists = match self.0.style() {
            Format::Hf => [ids, widen(pack.labels()), widen(pack.sample_lengths())],
            _ => [ids, widen(pack.shifted_mask()), widen(pack.boundaries().iter().copied())],
        };
        // A collator other than ours keeps the samples apart only by these.
        let positions =
            (self.0.style() == Format::Hf).then(|| ("position_ids", widen(pack.positions())));
        let item = PyDict::new(py);
        for (key, list) in self.item_keys().into_iter().zip(lists).chain(positions) {
            item.set_item(key, PyArray1::from_vec(py, list))?;
        }
        Ok(item)
    }

    fn batch<'py>(&self, py: Python<'py>, indices: Vec<i64>) -> PyResult<Bound<'py, PyDict>> {
        batch_to_dict(py, py.detach(|| self.0.batch(&indices)).or_raise()?, None)
    }

    fn collate<'py>(
        &self,
        py: Python<'py>,
        items: Vec<Lists<'py>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let to_pack = |(number, [ids, marks, offsets]): (usize, &Lists<'py>)| {
            let lists = [ids.as_slice()?, marks.as_slice()?, offsets.as_slice()?];
            let pack = Pack::from_item(self.0.style(), lists);
            pack.map_err(|error| error.at(format!("item {number} of the batch"))).or_raise()
        };
        let packs = items.iter().enumerate().map(to_pack).collect::<PyResult<Vec<_>>>()?;
        batch_to_dict(py, py.detach(|| self.0.collate(&packs)).or_raise()?, None)
    }
}

fn widen(values: impl Iterator<Item = impl Into<i64>>) -> Vec<i64> {
    values.map(Into::into).collect()
}

/// Hands a batch to Python. The arrays keep their memory.
pub fn batch_to_dict<'py>(
    py: Python<'py>,
    batch: Batch,
    wrap: Wrap<'_, 'py>,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (key, field) in batch {
        let value = match field {
            Field::I64(Array { values, shape }) => adopt(py, values, &shape, wrap),
            Field::I32(Array { values, shape }) => adopt(py, values, &shape, wrap),
            Field::Bool(Array { values, shape }) => adopt(py, values, &shape, wrap),
            Field::Int(value) => value.into_bound_py_any(py),
            Field::List(values) => values.into_bound_py_any(py),
            Field::Flag(value) => value.into_bound_py_any(py),
            Field::None => Ok(py.None().into_bound(py)),
        };
        dict.set_item(key, value?)?;
    }
    Ok(dict)
}

#[pyfunction]
fn eos_id(py: Python<'_>, tokenizer: &str) -> PyResult<Option<u32>> {
    let tokenizer = py.detach(|| Tokenizer::load(tokenizer)).or_raise()?;
    Ok(tokenizer.special_tokens().eos.as_ref().map(|eos| eos.id))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(eos_id, module)?)?;
    module.add_class::<PackedDataset>()
}
