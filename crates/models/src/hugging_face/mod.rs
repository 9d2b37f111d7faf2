//! The Hugging Face side of a conversion: a folder's tensors and its `config.json`.

pub(crate) mod config;
pub(crate) mod read;
pub(crate) mod spelling;
pub(crate) mod write;

use trainio_core::Error;
use trainio_core::display::names;

pub(crate) fn missing(name: &str) -> Error {
    Error::bad_input(format!("the config disagrees with the weights: there is no `{name}`"))
        .with_hint("check that the config is this model's own, and that the model has its head")
}

pub(crate) fn left_over<T: std::fmt::Display>(tensors: impl IntoIterator<Item = T>) -> Error {
    Error::bad_input(format!("the config has no place for the tensors {}", names(tensors)))
        .with_hint("check that the config is this model's own; no tensor is dropped unasked")
}
