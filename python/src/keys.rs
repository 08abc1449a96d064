//! Keys, read where Python keeps them.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use crate::error::expected;

#[derive(Default)]
pub struct Keys<'py>(Vec<Bound<'py, PyBytes>>);

impl<'py> Keys<'py> {
    pub fn new(keys: &Bound<'py, PyAny>) -> PyResult<Self> {
        let refused = || expected("keys must be a list of bytes", keys);
        if keys.is_instance_of::<PyBytes>() || keys.is_instance_of::<PyString>() {
            return Err(refused());
        }
        let mut found = Vec::with_capacity(keys.len().unwrap_or(0));
        for key in keys.try_iter().map_err(|_| refused())? {
            found.push(key?.cast_into().or_else(|other| convert(&other.into_inner()))?);
        }
        Ok(Self(found))
    }

    pub fn slices(&self) -> Vec<&[u8]> {
        self.0.iter().map(|key| key.as_bytes()).collect()
    }
}

fn convert<'py>(key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    if !key.is_instance_of::<PyByteArray>() && !key.is_instance_of::<PyMemoryView>() {
        return Err(expected("each key must be bytes", key));
    }
    Ok(key.py().get_type::<PyBytes>().call1((key,))?.cast_into()?)
}
