//! `trainio._native.chat`.

use pyo3::prelude::*;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use trainio_chat::{Chat, ChatCounts, ChatEncoder, ChatOptions, TrainOn, parse_json};
use trainio_core::{Error, Result};
use trainio_samples::Conversation;

use crate::bridge::{OrRaise, from_json_text, json_text, options_from, to_python};
use crate::tokenizer::PyTokenizer;

#[derive(Deserialize)]
struct OwnedChat {
    messages: Vec<Value>,
    tools: Option<Vec<Value>>,
    template_kwargs: Option<Map<String, Value>>,
}

impl OwnedChat {
    fn new(chat: &Bound<'_, PyAny>) -> PyResult<Self> {
        let text = json_text(chat)?;
        parse_json::<IgnoredAny>(&text).map_err(|it| Error::bad_row(it.to_string())).or_raise()?;
        from_json_text(&text)
    }

    /// The chat in the form that templates read, whatever layout its messages have.
    fn normalised(&self, train_on: TrainOn) -> Result<Conversation<'_>> {
        let Chat { messages, tools, template_kwargs } = self.borrowed();
        Conversation::new(messages, tools, template_kwargs, train_on)
    }

    fn borrowed(&self) -> Chat<'_> {
        let (tools, template_kwargs) = (self.tools.as_deref(), self.template_kwargs.as_ref());
        Chat { messages: &self.messages, tools, template_kwargs }
    }
}

#[pyclass(name = "ChatEncoder", module = "trainio._native.chat", frozen)]
struct PyChatEncoder {
    inner: ChatEncoder,
    tokenizer: trainio_tokenizer::Tokenizer,
    train_on: TrainOn,
}

impl PyChatEncoder {
    fn encode_whole(&self, chat: &OwnedChat, as_transformers: bool) -> Result<Value> {
        let (encoder, mut ids, mut mask) = (&mut self.tokenizer.encoder(), Vec::new(), Vec::new());
        let counts = if as_transformers {
            self.inner.encode_as_transformers(&chat.borrowed(), encoder, &mut ids, &mut mask)?;
            ChatCounts::default()
        } else {
            let chat = chat.normalised(self.train_on)?;
            self.inner.encode_together(&chat.as_chat(), encoder, &mut ids, &mut mask)?
        };
        self.describe_sample(&ids, &mask, counts)
    }

    fn encode_samples(&self, chat: &OwnedChat) -> Result<Vec<Value>> {
        let (mut ids, mut mask, mut bounds) = (Vec::new(), Vec::new(), vec![0]);
        let encoder = &mut self.tokenizer.encoder();
        let chat = chat.normalised(self.train_on)?;
        let counts =
            self.inner.encode(&chat.as_chat(), encoder, &mut ids, &mut mask, &mut bounds)?;
        let samples = bounds.windows(2).rev().map(|bounds| bounds[0]..bounds[1]);
        samples.map(|at| self.describe_sample(&ids[at.clone()], &mask[at], counts)).collect()
    }

    fn describe_sample(&self, ids: &[u32], mask: &[bool], counts: ChatCounts) -> Result<Value> {
        let mut rest = ids;
        let stretches = mask.chunk_by(|a, b| a == b).map(|flags| {
            let stretch = rest.split_off(..flags.len()).unwrap_or_default();
            Ok((self.tokenizer.decode(stretch)?, flags[0]))
        });
        let stretches = stretches.collect::<Result<Vec<_>>>()?;
        let notes = counts.notes();
        Ok(
            json!({"ids": ids, "mask": mask, "stretches": stretches, "counts": counts, "notes": notes}),
        )
    }
}

#[pymethods]
impl PyChatEncoder {
    #[new]
    fn new(
        py: Python<'_>,
        tokenizer: &PyTokenizer,
        template: Option<&str>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (tokenizer, options) = (tokenizer.inner.clone(), options_from::<ChatOptions>(options)?);
        let inner = py.detach(|| ChatEncoder::new(&tokenizer, template, &options)).or_raise()?;
        Ok(Self { inner, tokenizer, train_on: options.train_on })
    }

    fn render(&self, py: Python<'_>, chat: &Bound<'_, PyAny>) -> PyResult<String> {
        let chat = OwnedChat::new(chat)?;
        py.detach(|| self.inner.render(&chat.normalised(self.train_on)?.as_chat())).or_raise()
    }

    fn encode<'py>(
        &self,
        py: Python<'py>,
        chat: &Bound<'py, PyAny>,
        as_transformers: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let chat = OwnedChat::new(chat)?;
        to_python(py, &py.detach(|| self.encode_whole(&chat, as_transformers)).or_raise()?)
    }

    fn samples<'py>(
        &self,
        py: Python<'py>,
        chat: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let chat = OwnedChat::new(chat)?;
        to_python(py, &py.detach(|| self.encode_samples(&chat)).or_raise()?)
    }

    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.inner.describe())
    }
}

#[pyfunction]
fn read_template(py: Python<'_>, spec: &str) -> PyResult<String> {
    py.detach(|| trainio_chat::read_template(spec)).or_raise()
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(read_template, module)?)?;
    module.add_class::<PyChatEncoder>()
}
