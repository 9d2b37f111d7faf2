//! `trainio._native.tokenizer`.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use trainio_tokenizer::{Encoder, Files, Tokenizer};

use crate::bridge::{OrRaise, from_python, to_python};

/// A loaded tokenizer. Other bindings may take one as an argument and clone `inner`.
#[pyclass(name = "Tokenizer", module = "trainio._native.tokenizer", frozen)]
pub struct PyTokenizer {
    pub inner: Tokenizer,
    /// Kept between calls for its cache.
    idle_encoder: Mutex<Option<Encoder>>,
}

impl PyTokenizer {
    /// Never waits for the lock, which another thread may have held when this process forked.
    fn with_encoder<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Encoder) -> trainio_core::Result<T> + Send,
    ) -> PyResult<T> {
        let run = || match self.idle_encoder.try_lock() {
            Ok(mut idle) => work(idle.get_or_insert_with(|| self.inner.encoder())),
            Err(_) => work(&mut self.inner.encoder()),
        };
        py.detach(run).or_raise()
    }
}

#[pymethods]
impl PyTokenizer {
    #[new]
    #[pyo3(signature = (name, contents, tiktoken=None))]
    fn new(
        py: Python<'_>,
        name: String,
        contents: BTreeMap<String, PyBackedBytes>,
        tiktoken: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (files, options) = (files(name, contents), tiktoken.map(from_python).transpose()?);
        let inner = py.detach(|| match &options {
            Some(options) => Tokenizer::from_tiktoken_files(&files, options),
            None => Tokenizer::from_files(&files),
        });
        Ok(Self { inner: inner.or_raise()?, idle_encoder: Mutex::default() })
    }

    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let tokenizer = &self.inner;
        let specials = tokenizer.special_tokens();
        let description = serde_json::json!({
            "engine": tokenizer.engine(),
            "fingerprint": tokenizer.fingerprint(),
            "vocab_size": tokenizer.vocab_size(),
            "special_tokens": tokenizer.template_variables(),
            "additional": specials.additional.iter().map(|it| &it.text).collect::<Vec<_>>(),
            "chat_templates": tokenizer.chat_templates(),
            "wrapping": tokenizer.wrapping(),
        });
        to_python(py, &description)
    }

    fn encode(&self, py: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        let mut ids = Vec::new();
        self.with_encoder(py, |encoder| encoder.encode(text, &mut ids))?;
        Ok(ids)
    }

    fn encode_with_ends(&self, py: Python<'_>, text: &str) -> PyResult<(Vec<u32>, Vec<u32>)> {
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        self.with_encoder(py, |encoder| encoder.encode_with_ends(text, &mut ids, &mut ends))?;
        Ok((ids, ends))
    }

    fn encode_with_plain_ranges(
        &self,
        py: Python<'_>,
        text: &str,
        plain: Vec<(usize, usize)>,
    ) -> PyResult<(Vec<u32>, Vec<u32>)> {
        let plain: Vec<_> = plain.into_iter().map(|(start, end)| start..end).collect();
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        self.with_encoder(py, |it| it.encode_with_plain_ranges(text, &plain, &mut ids, &mut ends))?;
        Ok((ids, ends))
    }

    fn losses<'py>(&self, py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyAny>> {
        let losses = self.with_encoder(py, |encoder| {
            encoder.take_losses();
            encoder.encode(text, &mut Vec::new())?;
            Ok(encoder.take_losses())
        })?;
        to_python(py, &losses)
    }

    fn decode(&self, py: Python<'_>, ids: Vec<u32>) -> PyResult<String> {
        py.detach(|| self.inner.decode(&ids)).or_raise()
    }

    fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_id(token)
    }

    fn token(&self, id: u32) -> Option<String> {
        self.inner.token(id)
    }
}

fn files(name: String, contents: BTreeMap<String, PyBackedBytes>) -> Files {
    let contents = contents.into_iter().map(|(file, bytes)| (file, bytes.to_vec())).collect();
    Files { name, contents }
}

#[pyfunction]
fn read_files(py: Python<'_>, spec: &str) -> PyResult<BTreeMap<String, Vec<u8>>> {
    Ok(py.detach(|| Files::read(spec)).or_raise()?.contents)
}

#[pyfunction]
fn save_to_cache(py: Python<'_>, contents: BTreeMap<String, PyBackedBytes>) -> PyResult<String> {
    let files = files(String::new(), contents);
    Ok(py.detach(|| files.save_to_cache()).or_raise()?.to_string())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyTokenizer>()?;
    module.add_function(wrap_pyfunction!(read_files, module)?)?;
    module.add_function(wrap_pyfunction!(save_to_cache, module)?)
}
