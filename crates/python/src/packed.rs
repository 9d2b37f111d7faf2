//! `trainio._native.packed`: packed files as items and batches.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use trainio_core::Sample;
use trainio_datasets::{Dataset as _, Identity};

use crate::arrays::{Wrap, batch_to_python};
use crate::bridge::{OrRaise, from_python, options_from, run_job, to_python};
use crate::datasets::Dataset;

type Lists<'py> = Vec<PyReadonlyArray1<'py, i64>>;

#[pyclass(frozen, extends = Dataset, module = "trainio._native.packed")]
pub(crate) struct PackedDataset(trainio_datasets::PackedDataset);

impl PackedDataset {
    pub(crate) fn wrap(dataset: trainio_datasets::PackedDataset) -> PyClassInitializer<Self> {
        Dataset::base(dataset.clone()).add_subclass(Self(dataset))
    }

    /// Reads packs and passes them to `then`, all without the GIL.
    fn read<T: Send>(
        this: &Bound<'_, Self>,
        indices: &[i64],
        then: impl FnOnce(Vec<Sample>) -> trainio_core::Result<T> + Send,
    ) -> PyResult<T> {
        let (base, packs) = (this.as_super().get(), &this.get().0);
        let read = || {
            base.predict(indices.iter().map(|&index| index.try_into().ok()));
            then(packs.items(indices)?)
        };
        this.py().detach(read).or_raise()
    }
}

#[pymethods]
impl PackedDataset {
    #[new]
    fn new(
        paths: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (py, paths, options) = (options.py(), options_from(paths)?, options_from(options)?);
        run_job(py, |progress| {
            trainio_datasets::PackedDataset::open_paths(&paths, &options, progress)
        })
        .map(Self::wrap)
    }

    #[getter]
    fn options<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        trainio_store::with_spelled_locations(|| to_python(py, self.0.options()))
    }

    #[getter]
    fn style(&self) -> String {
        self.0.style().to_string()
    }

    #[getter]
    fn task(&self) -> String {
        self.0.task().to_string()
    }

    #[getter]
    fn pack_size(&self) -> Option<u32> {
        self.0.pack_size()
    }

    #[getter]
    fn item_keys(&self) -> Vec<&'static str> {
        self.0.item_keys()
    }

    #[getter]
    fn paths<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, self.0.absolute_paths())
    }

    #[getter]
    fn is_blend(&self) -> bool {
        self.0.is_blend()
    }

    #[getter]
    fn sources(&self) -> &[String] {
        self.0.source_names()
    }

    fn identity<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.identity())
    }

    fn resumed(&self, identity: &Bound<'_, PyAny>, num_consumed: u64) -> PyResult<Py<Self>> {
        let saved: Identity = from_python(identity)?;
        Py::new(identity.py(), Self::wrap(self.0.continuing(&saved, num_consumed).or_raise()?))
    }

    fn origin<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.0.provenance(number)).or_raise()?)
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

    fn announce(this: &Bound<'_, Self>, indices: Vec<i64>) {
        let base = this.as_super().get();
        this.py().detach(|| base.predict(indices.iter().map(|&index| index.try_into().ok())));
    }

    #[getter]
    fn is_remote(&self) -> bool {
        self.0.file().is_remote()
    }

    fn item<'py>(this: &Bound<'py, Self>, index: i64) -> PyResult<Bound<'py, PyDict>> {
        let (packs, item) = (&this.get().0, PyDict::new(this.py()));
        for (key, list) in Self::read(this, &[index], |mut items| packs.to_lists(items.remove(0)))?
        {
            item.set_item(key, PyArray1::from_vec(this.py(), list))?;
        }
        Ok(item)
    }

    fn batch<'py>(
        this: &Bound<'py, Self>,
        indices: Vec<i64>,
        wrap: Wrap<'_, 'py>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let packs = &this.get().0;
        batch_to_python(this.py(), Self::read(this, &indices, |items| packs.collate(items))?, wrap)
    }

    fn collate<'py>(
        &self,
        py: Python<'py>,
        items: Vec<Lists<'py>>,
        wrap: Wrap<'_, 'py>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let to_sample = |(number, lists): (usize, &Lists<'py>)| {
            let lists =
                lists.iter().map(PyReadonlyArray1::as_slice).collect::<Result<Vec<_>, _>>()?;
            let pack = self.0.item_of(&lists);
            pack.map_err(|error| error.at(format!("item {number} of the batch"))).or_raise()
        };
        let samples = items.iter().enumerate().map(to_sample).collect::<PyResult<_>>()?;
        batch_to_python(py, py.detach(|| self.0.collate(samples)).or_raise()?, wrap)
    }
}

#[pyfunction]
fn eos_id(py: Python<'_>, tokenizer: &str) -> PyResult<u32> {
    py.detach(|| trainio_datasets::eos_id_of(tokenizer)).or_raise()
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(eos_id, module)?)?;
    module.add_class::<PackedDataset>()
}
