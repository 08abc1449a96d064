//! A model's weights, and their digest. `rewarm.weights` makes tensors of them.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rewarm::Span;
use rewarm::weights::{self, Plan, Purpose, Source};

use crate::dlpack::Exporter;
use crate::error::{expected, invalid, raise};
use crate::store::{Store, to_python};

/// How soon a wait notices Ctrl-C.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `work`, which may wait for a server. At Ctrl-C it is left to end by itself.
fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> rewarm::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, outcome) = mpsc::channel();
    std::thread::Builder::new()
        .name("rewarm-weights".into())
        .spawn(move || sender.send(work()).is_ok())?;
    py.detach(move || {
        loop {
            match outcome.recv_timeout(SIGNAL_INTERVAL) {
                Ok(outcome) => return outcome.map_err(raise),
                Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())?,
                Err(RecvTimeoutError::Disconnected) => return Err(raise(rewarm::Error::Closed)),
            }
        }
    })
}

/// Asks for huge pages under host memory that weights are about to fill.
#[pyfunction]
pub fn prefer_huge_pages(address: usize, size_bytes: usize) {
    rewarm::io::prefer_huge_pages(Span { address, bytes: size_bytes });
}

/// Faults in writable host memory, which the caller keeps alive and may be filling. No byte changes.
#[pyfunction]
#[allow(unsafe_code)]
pub fn fault_in(py: Python<'_>, spans: Vec<(usize, usize)>) {
    // SAFETY: the caller vouches for the memory.
    let touch = |(address, bytes)| unsafe { rewarm::io::fault_in(Span { address, bytes }) };
    py.detach(|| spans.into_iter().for_each(touch));
}

/// A model's safetensors files, as they were when they were opened.
#[pyclass(frozen, module = "rewarm")]
pub struct Checkpoint {
    inner: weights::Checkpoint,
}

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Self> {
        Ok(Self { inner: py.detach(|| weights::Checkpoint::open(&paths)).map_err(raise)? })
    }

    /// A hash of the tensors, remembered in `memo_dir`. Fails if a file has changed since.
    fn digest(&self, py: Python<'_>, memo_dir: PathBuf) -> PyResult<String> {
        Ok(py.detach(|| self.inner.digest(&memo_dir)).map_err(raise)?.to_string())
    }
}

/// The version of a model that its source held when it was opened.
#[pyclass(frozen, module = "rewarm")]
pub struct Model {
    inner: weights::Model,
}

#[pymethods]
impl Model {
    #[new]
    #[pyo3(signature = (store, source, *, revision=None, prefers_consolidated=false))]
    fn new(
        store: &Bound<'_, Store>,
        source: &Bound<'_, PyAny>,
        revision: Option<String>,
        prefers_consolidated: bool,
    ) -> PyResult<Self> {
        let path = source.extract::<PathBuf>().ok();
        let location = path.and_then(|path| path.into_os_string().into_string().ok());
        let location =
            location.ok_or_else(|| expected("a source must be str or a path", source))?;
        let (py, store) = (store.py(), store.get().inner.clone());
        let source = Source { location, revision, prefers_consolidated };
        let opened =
            interruptibly(py, move || weights::Model::open(&store, &source, Purpose::Load));
        Ok(Self { inner: opened? })
    }

    /// The name, dtype, shape and size in bytes of each tensor.
    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        // Tuples of plain values drop out of the garbage collector's passes, and lists do not.
        let describe = |it: &weights::Tensor| {
            (&it.name, &it.dtype, PyTuple::new(py, &it.shape)?, it.size_bytes()).into_pyobject(py)
        };
        self.inner.tensors().iter().map(describe).collect()
    }

    /// The digest that `Checkpoint` gives, from hashes that loads have noted.
    fn digest(&self, py: Python<'_>) -> PyResult<String> {
        let model = self.inner.clone();
        Ok(interruptibly(py, move || model.digest())?.to_string())
    }

    /// Starts loading the tensors with these indexes.
    #[pyo3(signature = (tensors, *, gpu=None, stream=None, hashes=false))]
    fn begin(
        &self,
        py: Python<'_>,
        tensors: Vec<usize>,
        gpu: Option<u32>,
        stream: Option<usize>,
        hashes: bool,
    ) -> PyResult<Load> {
        let on_gpu = |gpu| Exporter::new(py, stream)?.stream(gpu).map(|stream| (gpu, stream));
        let plan = Plan { tensors, gpu: gpu.map(on_gpu).transpose()?, hashes };
        let inner = Some(py.detach(|| self.inner.begin(plan)).map_err(raise)?);
        Ok(Load { inner, held: VecDeque::new(), released: 0 })
    }
}

/// A load under way. It holds each destination until that is ready.
#[pyclass(module = "rewarm")]
pub struct Load {
    /// It comes first, so that it has stopped when the memory is let go.
    inner: Option<weights::Load>,
    held: VecDeque<Py<PyAny>>,
    released: usize,
}

impl Load {
    fn inner(&self) -> PyResult<&weights::Load> {
        self.inner.as_ref().ok_or_else(|| invalid("the load is closed"))
    }
}

#[pymethods]
impl Load {
    /// Gives the next tensor its destination: memory on the load's device that `owner` keeps alive.
    #[allow(unsafe_code)]
    fn supply(&mut self, owner: Py<PyAny>, address: usize, size_bytes: usize) -> PyResult<()> {
        if address == 0 && size_bytes > 0 {
            return Err(invalid("a destination has no memory of its own"));
        }
        // SAFETY: the owner is held until its tensor is ready or the load has stopped.
        unsafe { self.inner()?.supply(Span { address, bytes: size_bytes }) }.map_err(raise)?;
        self.held.push_back(owner);
        Ok(())
    }

    /// How many tensors need destinations before a wait for the first `count`.
    fn horizon(&self, count: usize) -> PyResult<usize> {
        Ok(self.inner()?.horizon(count))
    }

    /// Waits for the first `count` tensors.
    fn wait(&mut self, py: Python<'_>, count: usize) -> PyResult<()> {
        let load = self.inner()?;
        let mut is_ready = load.wait_for(count, Duration::ZERO);
        while !is_ready.map_err(raise)? {
            py.check_signals()?;
            is_ready = py.detach(|| load.wait_for(count, SIGNAL_INTERVAL));
        }
        let ready = count.saturating_sub(self.released).min(self.held.len());
        self.held.drain(..ready);
        self.released += ready;
        Ok(())
    }

    /// The bytes that have come from the cache, the remote tier and the source.
    fn traffic<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.inner()?.traffic())
    }

    /// Stops, and waits until nothing touches the destinations.
    fn close(&mut self, py: Python<'_>) {
        let load = self.inner.take();
        py.detach(|| drop(load));
        self.held.clear();
    }
}
