//! Load or recompute, and the watch behind KV events.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use rewarm::TierKind;
use rewarm::advice::{self, Advice, Prefill, Prompt, Shape, Strand, Timing};

use crate::error::raise;
use crate::keys::Keys;
use crate::namespace::Namespace;
use crate::store::Store;

type Object<'py> = Bound<'py, PyAny>;
type Tier = &'static str;

fn prefill((token_seconds, context_seconds): (f64, f64)) -> Prefill {
    Prefill { token_seconds, context_seconds }
}

/// A duration from Python, where a negative one is none.
pub fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// Decides between loading and recomputing, for one scheduler.
#[pyclass(frozen, module = "rewarm")]
pub struct Advisor(advice::Advisor);

#[pymethods]
impl Advisor {
    #[new]
    #[pyo3(signature = (store, *, always_load=false))]
    fn new(store: &Store, always_load: bool) -> PyResult<Self> {
        advice::Advisor::new(&store.inner, always_load).map(Self).map_err(raise)
    }

    /// Starts looking for a prompt's blocks, and fetching those that are worth it.
    #[pyo3(signature = (strands, tokens, prefill, *, reads_remote=true))]
    fn begin<'py>(
        &self,
        strands: Vec<(Bound<'py, Namespace>, Object<'py>, usize, Option<usize>)>,
        tokens: usize,
        prefill: (f64, f64),
        reads_remote: bool,
    ) -> PyResult<Restore> {
        let held = strands.iter().map(|(_, keys, ..)| Keys::new(keys));
        let held = held.collect::<PyResult<Vec<_>>>()?;
        let keys: Vec<_> = held.iter().map(Keys::slices).collect();
        let mut native = Vec::new();
        for (&(ref namespace, _, block_tokens, window_blocks), keys) in strands.iter().zip(&keys) {
            let shape = Shape { block_tokens, window_blocks };
            native.push(Strand { namespace: &namespace.get().inner, keys, shape });
        }
        let prefill = self::prefill(prefill);
        let prompt = Prompt { strands: &native, tokens, prefill, reads_remote };
        self.0.begin(&prompt).map(Restore).map_err(raise)
    }

    /// The stored bytes a second of each tier that has lately been measured.
    fn bytes_per_second(&self) -> PyResult<Vec<(Tier, f64)>> {
        let mut rates = Vec::new();
        for tier in [TierKind::Disk, TierKind::Remote] {
            let rate = self.0.bytes_per_second(tier).map_err(raise)?;
            rates.extend(rate.map(|rate| (tier.name(), rate)));
        }
        Ok(rates)
    }
}

/// One request's way to its blocks. Dropping it stops all that it started.
#[pyclass(frozen, module = "rewarm")]
pub struct Restore(advice::Restore);

#[pymethods]
impl Restore {
    /// Starts moving its blocks from disk to DRAM. False if there is no room yet.
    fn prefetch(&self) -> PyResult<bool> {
        self.0.prefetch().map_err(raise)
    }

    /// The furthest position to load, or `None` to wait and ask again.
    fn advise(&self, computed: usize, prefill: (f64, f64)) -> PyResult<Option<usize>> {
        Ok(match self.0.advise(computed, self::prefill(prefill)).map_err(raise)? {
            Advice::Wait => None,
            Advice::Load => Some(isize::MAX as usize),
            Advice::LoadUpTo(tokens) => Some(tokens),
        })
    }

    /// Stops fetching ahead. Returns the arguments of `Transfer.race`, if the load is to be raced.
    fn admit(&self, loads: bool) -> PyResult<Option<(f64, f64)>> {
        let rival = self.0.admit(loads).map_err(raise)?;
        Ok(rival.map(|rival| (rival.recompute_seconds, rival.patience_seconds)))
    }

    /// Takes note of the load's `Transfer.timing`.
    fn loaded(&self, timing: Option<(f64, f64, f64)>) -> PyResult<()> {
        let timing = timing.map(|(took, ago, share)| Timing {
            took: duration(took),
            ago: duration(ago),
            share,
        });
        self.0.loaded(timing).map_err(raise)
    }

    /// The tier that each key came from, before any fetching ahead.
    fn sources(&self, namespace: &Namespace, keys: &Object<'_>) -> PyResult<Vec<Option<Tier>>> {
        let tiers = self.0.sources(&namespace.inner, &Keys::new(keys)?.slices());
        Ok(tiers.map_err(raise)?.into_iter().map(|tier| tier.map(TierKind::name)).collect())
    }

    /// The stored tokens that were not advised, and the tier that was too slow for them.
    fn passed_over(&self) -> Option<(usize, Tier)> {
        self.0.passed_over().map(|(tokens, tier)| (tokens, tier.name()))
    }
}

/// The keys that a caller has announced as being in DRAM or on disk.
#[pyclass(frozen, module = "rewarm")]
pub struct Watch(Mutex<rewarm::Watch>);

impl Watch {
    fn with<T>(&self, call: impl FnOnce(&mut rewarm::Watch) -> rewarm::Result<T>) -> PyResult<T> {
        call(&mut self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())).map_err(raise)
    }
}

#[pymethods]
impl Watch {
    #[new]
    fn new(namespace: &Namespace) -> Self {
        Self(rewarm::Watch::new(namespace.inner.clone()).into())
    }

    /// The index and tier of each copy that is new to the watch, and whether all are on disk.
    fn arrivals(&self, keys: &Object<'_>) -> PyResult<(Vec<(usize, Tier)>, bool)> {
        let keys = Keys::new(keys)?;
        let (arrivals, is_on_disk) = self.with(|watch| watch.arrivals(&keys.slices()))?;
        Ok((arrivals.into_iter().map(|(at, tier)| (at, tier.name())).collect(), is_on_disk))
    }

    /// Checks the next `most_keys` keys, and returns each copy that has left its tier.
    fn departures(&self, most_keys: usize) -> PyResult<Vec<(Vec<u8>, Tier)>> {
        let departures = self.with(|watch| watch.departures(most_keys))?;
        Ok(departures.into_iter().map(|(key, tier)| (key, tier.name())).collect())
    }
}
