//! `trainio._native.packing`.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use trainio_packing::{Algorithm, plan_packs_cancellable};

use crate::bridge::{OrRaise, run_job};

type Array<'py> = Bound<'py, PyArray1<u32>>;

/// Gives the plan's indices, offsets and lower bound. Nothing may write to `lengths` meanwhile.
#[pyfunction]
fn plan_packs<'py>(
    py: Python<'py>,
    lengths: PyReadonlyArray1<'py, u32>,
    pack_size: u32,
    algorithm: &str,
    seed: u64,
) -> PyResult<(Array<'py>, Array<'py>, u64)> {
    let algorithm: Algorithm = algorithm.parse().or_raise()?;
    let lengths = lengths.as_slice()?;
    let plan = run_job(py, |progress| {
        plan_packs_cancellable(lengths, pack_size, algorithm, seed, progress)
    })?;
    Ok((plan.indices.into_pyarray(py), plan.offsets.into_pyarray(py), plan.lower_bound))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(plan_packs, module)?)
}
