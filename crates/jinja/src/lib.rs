//! Jinja, evaluated as transformers evaluates it, over strings that know their origin.
//!
//! [`compile()`] turns a template's source into a [`Program`], which threads can share. [`render`]
//! runs a program: it asks the caller for a [`Value`] for each global variable, and charges its
//! work to a [`Budget`], so that a runaway template stops.
//!
//! Each string in a value is a [`Text`](origin::Text), which the caller labels with the part of the
//! chat that it came from, a [`ChatPlace`](origin::ChatPlace). The labels survive every string
//! operation. The output is a [`Tracked`](origin::Tracked) string, whose [`Run`](origin::Run)s give
//! the origin of each byte. `trainio-chat` builds its loss masks from them.
//!
//! A long chat is rendered many times, each time with fewer messages. With [`Reuse`], the first
//! render fills a [`Recording`], and later ones copy the loop iterations that have not changed.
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
pub mod origin;
mod predicates;
mod print;
mod program;
mod replay;
#[cfg(test)]
mod replay_tests;
mod scopes;
mod sequences;
mod shortcuts;
mod source;
mod strings;
#[cfg(test)]
mod tests;
mod value;

pub use budget::Budget;
pub use compile::compile;
pub use fault::{Fault, FaultKind, Outcome};
pub use machine::{Reuse, render};
pub use print::{JsonStyle, to_json};
pub use program::Program;
pub use replay::Recording;
pub use strings::is_space;
pub use value::Value;
