//! Jinja, evaluated as transformers evaluates it, over strings that know their origin.
//!
//! minijinja parses the template. Its evaluator is not used, because its strings cannot carry
//! origins and its values follow Rust's rules where a template expects Python's. What is not
//! implemented here is a [`Fault`], never a guess.

mod access;
mod arguments;
mod budget;
mod compile;
mod fault;
mod filters;
mod from_json;
mod functions;
mod interpolate;
mod loops;
mod machine;
mod methods;
mod operators;
mod predicates;
mod print;
mod program;
mod scopes;
mod sequences;
mod source;
mod strings;
#[cfg(test)]
mod tests;
mod value;

pub(crate) use budget::Budget;
pub(crate) use compile::compile;
pub(crate) use fault::{Fault, FaultKind, Outcome};
pub(crate) use machine::render;
pub(crate) use print::{JsonStyle, to_json};
pub(crate) use program::Program;
pub(crate) use strings::is_space;
pub(crate) use value::Value;
