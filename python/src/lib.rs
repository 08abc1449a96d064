//! The `rewarm._native` module. It translates arguments, and holds no logic of its own.

mod advice;
mod blocks;
mod dlpack;
mod error;
mod fragments;
mod keys;
mod memory;
mod namespace;
mod store;
mod transfer;
mod weights;

use pyo3::prelude::*;

/// Runs the `rewarm` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| rewarm_cli::run(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    rewarm::log_to_stderr();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("SETTINGS", pyo3::types::PyTuple::new(module.py(), rewarm::Settings::NAMES)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_class::<advice::Advisor>()?;
    module.add_class::<advice::Restore>()?;
    module.add_class::<advice::Watch>()?;
    module.add_function(wrap_pyfunction!(weights::fault_in, module)?)?;
    module.add_function(wrap_pyfunction!(weights::prefer_huge_pages, module)?)?;
    module.add_class::<fragments::Fragments>()?;
    module.add_class::<namespace::Namespace>()?;
    module.add_class::<store::Store>()?;
    module.add_class::<weights::Checkpoint>()?;
    module.add_class::<weights::Load>()?;
    module.add_class::<weights::Model>()?;
    module.add_class::<transfer::Transfer>()
}
