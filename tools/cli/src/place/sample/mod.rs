//! Fingerprints of this host's GPUs, from the vendors' libraries, which are opened at run time.

#[allow(unsafe_code)]
mod amd_smi;
#[allow(unsafe_code)]
mod nvml;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use crate::input::Seconds;
use crate::output::{inert, table};

const PAUSE: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub struct Sample {
    #[serde(default)]
    seconds: f64,
    pub gpus: Vec<Fingerprint>,
}

/// A share is absent if the driver does not report it.
#[derive(Serialize, Deserialize)]
pub struct Fingerprint {
    pub index: usize,
    pub id: String,
    memory: Option<f64>,
    bandwidth: Option<f64>,
    compute: Option<f64>,
    link: Option<f64>,
    /// The mean of each of the driver's counters, as a share.
    #[serde(default, skip_deserializing)]
    counters: BTreeMap<&'static str, f64>,
}

/// One GPU's counters over time, each as a share of its whole.
#[derive(Default)]
struct Readings(BTreeMap<&'static str, Vec<f64>>);

impl Readings {
    fn add(&mut self, counter: &'static str, share: Option<f64>) {
        if let Some(share) = share.filter(|share| share.is_finite()) {
            self.0.entry(counter).or_default().push(share);
        }
    }

    fn fingerprint(&self, index: usize, id: String) -> Fingerprint {
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let counters: BTreeMap<_, _> = self.0.iter().map(|(&name, it)| (name, mean(it))).collect();
        let of = |name| counters.get(name).copied();
        let tidy = |share: f64| (share.clamp(0.0, 1.0) * 1e3).round() / 1e3;
        let memory = self.0.get("memory").into_iter().flatten().copied();
        let links = ["pcie", "pcie_in", "pcie_out", "nvlink_in", "nvlink_out"];
        Fingerprint {
            memory: memory.reduce(f64::max).map(tidy),
            bandwidth: of("dram_bandwidth").or(of("memory_busy")).map(tidy),
            compute: of("compute_active").or(of("gpu_busy")).map(tidy),
            link: links.into_iter().filter_map(of).reduce(f64::max).map(tidy),
            index,
            id,
            counters,
        }
    }
}

/// One vendor's GPUs, watched since it was opened.
trait Monitor {
    /// What `CUDA_VISIBLE_DEVICES` calls each GPU.
    fn ids(&self) -> Vec<String>;
    /// Reads the counters that describe the moment.
    fn poll(&self, gpu: usize, readings: &mut Readings);
    /// Reads those that describe all the time since the opening.
    fn conclude(&self, _gpu: usize, _readings: &mut Readings) {}
}

/// Declares a library's functions, all of which return a status, and a way to find them.
macro_rules! functions {
    ($($name:ident = $symbol:literal ($($argument:ty),*);)*) => {
        struct Api {
            $($name: Option<unsafe extern "C" fn($($argument),*) -> u32>,)*
        }

        impl Api {
            /// Opens the first of `paths` that is there. It stays loaded, as drivers expect.
            fn open(paths: &[&str]) -> anyhow::Result<Self> {
                // SAFETY: the vendors' libraries are made to be opened at any time.
                let open = |path: &&str| unsafe { libloading::Library::new(*path) }.ok();
                let Some(library) = paths.iter().find_map(open) else {
                    anyhow::bail!("{} is not installed", paths[0]);
                };
                let library = Box::leak(Box::new(library));
                // SAFETY: each signature is that of the vendor's header.
                unsafe { Ok(Self { $($name: library.get($symbol).ok().map(|symbol| *symbol)),* }) }
            }
        }
    };
}
use functions;

/// Calls a function of an `Api`: `Ok`, or its status, or `None` if this version lacks it.
macro_rules! call {
    ($function:expr $(, $argument:expr)*) => {
        match $function.map(|function| function($($argument),*)) {
            Some(0) => Ok(()),
            failure => Err(failure),
        }
    };
}
use call;

fn failed(function: &'static str) -> impl Fn(Option<u32>) -> anyhow::Error {
    move |status| match status {
        Some(status) => anyhow::anyhow!("{function} failed with status {status}"),
        None => anyhow::anyhow!("the library has no {function}"),
    }
}

fn open() -> anyhow::Result<Box<dyn Monitor>> {
    let nvidia = match nvml::Nvml::open() {
        Ok(monitor) => return Ok(Box::new(monitor)),
        Err(error) => error,
    };
    match amd_smi::AmdSmi::open() {
        Ok(monitor) => Ok(Box::new(monitor)),
        Err(amd) => bail!("there is no GPU to sample. NVML: {nvidia}. AMD SMI: {amd}"),
    }
}

/// Watches every GPU for `time`.
pub fn take(time: Seconds) -> anyhow::Result<Sample> {
    ensure!(time.0 >= 0.2, "--sample must be at least 200ms, or the drivers' counters do not move");
    let monitor = open()?;
    let (start, ids) = (Instant::now(), monitor.ids());
    let mut readings: Vec<_> = ids.iter().map(|_| Readings::default()).collect();
    while start.elapsed().as_secs_f64() < time.0 {
        readings.iter_mut().enumerate().for_each(|(gpu, readings)| monitor.poll(gpu, readings));
        std::thread::sleep(PAUSE);
    }
    let conclude = |(index, (id, mut readings))| {
        monitor.conclude(index, &mut readings);
        readings.fingerprint(index, id)
    };
    let gpus = ids.into_iter().zip(readings).enumerate().map(conclude).collect();
    Ok(Sample { seconds: start.elapsed().as_secs_f64(), gpus })
}

impl Fingerprint {
    pub fn shares(&self) -> [Option<f64>; 4] {
        [self.memory, self.bandwidth, self.compute, self.link]
    }
}

impl Sample {
    pub fn describe(&self) -> String {
        let rows = self.gpus.iter().map(|gpu| {
            let percent = |share: f64| format!("{:.1}%", share * 100.0);
            let [memory, bandwidth, compute, link] =
                gpu.shares().map(|share| share.map_or("unknown".into(), percent));
            [gpu.index.to_string(), memory, bandwidth, compute, link, inert(&gpu.id)]
        });
        table(["GPU", "MEMORY", "BANDWIDTH", "COMPUTE", "LINK", "ID"], rows)
    }
}
