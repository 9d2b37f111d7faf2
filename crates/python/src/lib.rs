//! The extension module `trainio._native`.
//!
//! A binding converts its arguments, releases the GIL, makes one library call and wraps the
//! result. Each Rust module is one Python submodule, with a stub of the same name.

mod arrays;
mod backend;
mod bridge;
mod cache;
mod chat;
mod checkpoint;
mod cluster;
mod datasets;
mod hub;
mod keywords;
mod loader;
mod models;
mod pack;
mod packed;
mod packing;
mod report;
mod rows;
mod storage;
mod token_file;
mod tokenize;
mod tokenizer;

use std::ffi::OsString;

use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

const SUBMODULES: &[(&str, Register)] = &[
    ("backend", backend::register),
    ("cache", cache::register),
    ("chat", chat::register),
    ("checkpoint", checkpoint::register),
    ("cluster", cluster::register),
    ("models", models::register),
    ("datasets", datasets::register),
    ("hub", hub::register),
    ("loader", loader::register),
    ("pack", pack::register),
    ("packed", packed::register),
    ("packing", packing::register),
    ("report", report::register),
    ("storage", storage::register),
    ("token_file", token_file::register),
    ("tokenize", tokenize::register),
    ("tokenizer", tokenizer::register),
];

#[pyfunction]
fn run_cli(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| trainio_cli::run_with_ray(args, &cluster::Ray))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    // The extension has its own copy of Rust's runtime, so this hook reaches no other module.
    trainio_cli::hide_caught_panics();
    bridge::watch_signals();
    module.add("__version__", trainio_core::VERSION)?;
    module.add_function(wrap_pyfunction!(run_cli, module)?)?;
    let known_modules = py.import("sys")?.getattr("modules")?;
    for (name, register) in SUBMODULES {
        let full_name = format!("trainio._native.{name}");
        let submodule = PyModule::new(py, &full_name)?;
        register(&submodule)?;
        module.setattr(name, &submodule)?;
        // An extension is not a package, so `import` finds its submodules only through this entry.
        known_modules.set_item(full_name, submodule)?;
    }
    Ok(())
}
