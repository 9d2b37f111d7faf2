//! `trainio._native.token_file`.

use numpy::ndarray::ArrayView1;
use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use trainio_store::Location;
use trainio_token_files::indexed::{IndexArrays, TokenFile};

use crate::bridge::{OrRaise, to_python};

/// The memory maps of a token file, with bounds-checked lookups.
#[pyclass(frozen, module = "trainio._native.token_file")]
struct MappedTokens(TokenFile);

#[pymethods]
impl MappedTokens {
    #[new]
    fn new(py: Python<'_>, path: &str) -> PyResult<Self> {
        py.detach(|| TokenFile::open(&Location::parse(path)?.absolute()?)).map(Self).or_raise()
    }

    #[getter]
    fn prefix(&self) -> String {
        self.0.names().prefix.spelled()
    }

    #[getter]
    fn num_tokens(&self) -> u64 {
        self.0.num_tokens()
    }

    /// The bytes of a range of tokens, for a file that is not mapped.
    fn read(&self, py: Python<'_>, start: u64, end: u64) -> PyResult<Vec<u8>> {
        py.detach(|| self.0.with_tokens(start..end, |tokens| tokens.as_bytes().to_vec())).or_raise()
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.token_type().name()
    }

    /// The bytes of the tokens, lengths, offsets, document starts and modes.
    fn arrays(this: Bound<'_, Self>) -> Vec<Bound<'_, PyArray1<u8>>> {
        let file = &this.get().0;
        let IndexArrays { lengths, offsets, document_starts: starts, modes } = file.index_arrays();
        let tokens = file.all_tokens().as_bytes();
        let borrow = |bytes: &[u8]| {
            let (view, owner) = (ArrayView1::from(bytes), this.clone().into_any());
            // SAFETY: the array keeps `this` alive, which is frozen and keeps its maps in place.
            let array = unsafe { PyArray1::borrow_from_array(&view, owner) };
            array.readwrite().make_nonwriteable();
            array
        };
        [tokens, lengths.as_flattened(), offsets.as_flattened(), starts.as_flattened(), modes]
            .map(borrow)
            .into()
    }

    fn token_range(&self, sequence: u64) -> PyResult<(u64, u64)> {
        self.0.token_range(sequence).map(|range| (range.start, range.end)).or_raise()
    }

    fn document_token_range(&self, document: u64) -> PyResult<(u64, u64)> {
        let range =
            self.0.document(document).and_then(|sequences| self.0.token_range_of(sequences));
        range.map(|range| (range.start, range.end)).or_raise()
    }

    fn record<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.record())
    }

    fn fingerprint(&self, py: Python<'_>) -> String {
        py.detach(|| self.0.fingerprint().to_string())
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<MappedTokens>()
}
