//! NVIDIA's counters. A test runs this against a library that is compiled with `nvml.h`.

use std::ffi::CStr;
use std::time::Instant;

use super::{Monitor, Readings, call, failed, functions};

/// `nvmlDevice_t` or `nvmlGpmSample_t`.
type Handle = usize;

const PCIE_COUNTERS: [(&str, u32); 2] = [("pcie_out", 0), ("pcie_in", 1)];
/// One lane's bytes a second each way, by generation.
const LANE_RATES: [f64; 6] = [0.25e9, 0.5e9, 0.985e9, 1.969e9, 3.938e9, 7.563e9];
const FIELD_NVLINK_COMMON_MBPS: u32 = 90;
const FIELD_NVLINK_COUNT: u32 = 91;
const FIELD_NVLINK_MBPS: u32 = 164;
const FIELDS_NVLINK_KIB: [(&str, u32); 2] = [("nvlink_out", 138), ("nvlink_in", 139)];
const ALL_LINKS: u32 = u32::MAX;
/// `NVML_GPM_METRIC_GRAPHICS_UTIL` and `NVML_GPM_METRIC_DRAM_BW_UTIL`, which Hopper introduced.
const METRICS: [(&str, u32); 2] = [("compute_active", 1), ("dram_bandwidth", 10)];

/// `nvmlFieldValue_t`.
#[derive(Default)]
#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    times: [i64; 2],
    kind: u32,
    status: u32,
    value: [u8; 8],
}

/// `nvmlGpmMetric_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Metric {
    id: u32,
    status: u32,
    value: f64,
    names: [usize; 3],
}

/// `nvmlGpmMetricsGet_t`, whose array grows with each release: it has 477 places in CUDA 13.5.
#[repr(C)]
struct Metrics {
    version: u32,
    count: u32,
    samples: [Handle; 2],
    metrics: [Metric; 2048],
}

functions! {
    init = "nvmlInit_v2" ();
    shut_down = "nvmlShutdown" ();
    count = "nvmlDeviceGetCount_v2" (*mut u32);
    device = "nvmlDeviceGetHandleByIndex_v2" (u32, *mut Handle);
    uuid = "nvmlDeviceGetUUID" (Handle, *mut u8, u32);
    memory = "nvmlDeviceGetMemoryInfo" (Handle, *mut [u64; 3]);
    utilization = "nvmlDeviceGetUtilizationRates" (Handle, *mut [u32; 2]);
    pcie_generation = "nvmlDeviceGetMaxPcieLinkGeneration" (Handle, *mut u32);
    pcie_width = "nvmlDeviceGetMaxPcieLinkWidth" (Handle, *mut u32);
    pcie_throughput = "nvmlDeviceGetPcieThroughput" (Handle, u32, *mut u32);
    fields = "nvmlDeviceGetFieldValues" (Handle, i32, *mut Field);
    allocate_sample = "nvmlGpmSampleAlloc" (*mut Handle);
    free_sample = "nvmlGpmSampleFree" (Handle);
    take_sample = "nvmlGpmSampleGet" (Handle, Handle);
    metrics = "nvmlGpmMetricsGet" (*mut Metrics);
}

struct Gpu {
    handle: Handle,
    uuid: Option<String>,
    pcie_rate: Option<f64>,
    opened: Instant,
    first_nvlink_kib: [Option<f64>; 2],
    first_sample: Option<Handle>,
}

pub struct Nvml {
    api: Api,
    gpus: Vec<Gpu>,
}

impl Nvml {
    pub fn open() -> anyhow::Result<Self> {
        let api = Api::open(&["libnvidia-ml.so.1"])?;
        // SAFETY: it takes no arguments.
        unsafe { call!(api.init) }.map_err(failed("nvmlInit"))?;
        let (mut nvml, mut count) = (Self { api, gpus: Vec::new() }, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(nvml.api.count, &mut count) }.map_err(failed("nvmlDeviceGetCount"))?;
        anyhow::ensure!(count > 0, "it lists no GPU");
        for index in 0..count {
            let mut handle = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(nvml.api.device, index, &mut handle) }
                .map_err(failed("nvmlDeviceGetHandleByIndex"))?;
            nvml.gpus.push(Gpu {
                handle,
                uuid: nvml.uuid(handle),
                pcie_rate: nvml.pcie_rate(handle),
                opened: Instant::now(),
                first_nvlink_kib: FIELDS_NVLINK_KIB.map(|it| nvml.field(handle, it.1, ALL_LINKS)),
                first_sample: nvml.sample(handle),
            });
        }
        Ok(nvml)
    }

    fn uuid(&self, gpu: Handle) -> Option<String> {
        let mut text = [0; 96];
        // SAFETY: the handle is NVML's, and the length is the buffer's.
        unsafe { call!(self.api.uuid, gpu, text.as_mut_ptr(), text.len() as u32) }.ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.into())
    }

    /// By the link's best state, since an idle one slows down.
    fn pcie_rate(&self, gpu: Handle) -> Option<f64> {
        let (mut generation, mut width) = (0, 0);
        // SAFETY: the handle is NVML's, and the pointers are to locals.
        unsafe {
            call!(self.api.pcie_generation, gpu, &mut generation).ok()?;
            call!(self.api.pcie_width, gpu, &mut width).ok()?;
        }
        Some(LANE_RATES.get((generation as usize).checked_sub(1)?)? * f64::from(width))
    }

    fn field(&self, gpu: Handle, id: u32, scope: u32) -> Option<f64> {
        let mut field = Field { id, scope, ..Field::default() };
        // SAFETY: the handle is NVML's, and the pointer is to one field.
        unsafe { call!(self.api.fields, gpu, 1, &mut field) }.ok()?;
        match (field.status, field.kind) {
            (0, 1) => Some(u32::from_ne_bytes(*field.value.first_chunk()?).into()),
            (0, 2 | 3) => Some(u64::from_ne_bytes(field.value) as f64),
            _ => None,
        }
    }

    fn nvlink_rate(&self, gpu: Handle) -> Option<f64> {
        let each = self.field(gpu, FIELD_NVLINK_COMMON_MBPS, 0).filter(|&rate| rate > 0.0);
        let each = each.or_else(|| self.field(gpu, FIELD_NVLINK_MBPS, 0))?;
        Some(each * 1e6 * self.field(gpu, FIELD_NVLINK_COUNT, 0)?)
    }

    fn sample(&self, gpu: Handle) -> Option<Handle> {
        let mut sample = 0;
        // SAFETY: the handles are NVML's, and a sample that is freed is not returned.
        unsafe {
            call!(self.api.allocate_sample, &mut sample).ok()?;
            let taken = call!(self.api.take_sample, gpu, sample);
            taken.inspect_err(|_| _ = call!(self.api.free_sample, sample)).ok()?;
        }
        Some(sample)
    }

    fn metrics(&self, gpu: &Gpu) -> Option<[Metric; 2]> {
        let samples = [gpu.first_sample?, self.sample(gpu.handle)?];
        let mut request =
            Metrics { version: 1, count: 2, samples, metrics: [Metric::default(); _] };
        request.metrics.iter_mut().zip(METRICS).for_each(|(metric, (_, id))| metric.id = id);
        // SAFETY: the samples are NVML's, and the second is not used again.
        unsafe {
            let outcome = call!(self.api.metrics, &mut request);
            let _ = call!(self.api.free_sample, samples[1]);
            outcome.ok()?;
        }
        request.metrics.first_chunk().copied()
    }
}

impl Monitor for Nvml {
    fn ids(&self) -> Vec<String> {
        let id = |(index, gpu): (usize, &Gpu)| gpu.uuid.clone().unwrap_or(index.to_string());
        self.gpus.iter().enumerate().map(id).collect()
    }

    fn poll(&self, gpu: usize, readings: &mut Readings) {
        let Gpu { handle, pcie_rate, .. } = self.gpus[gpu];
        let (mut memory, mut busy, mut kib) = ([0; 3], [0; 2], 0);
        // SAFETY: the handle is NVML's, and the pointers are to locals of the structs' layouts.
        unsafe {
            if call!(self.api.memory, handle, &mut memory).is_ok() {
                let [total, _free, used] = memory;
                readings.add("memory", Some(used as f64 / total as f64));
            }
            if call!(self.api.utilization, handle, &mut busy).is_ok() {
                readings.add("gpu_busy", Some(f64::from(busy[0]) / 100.0));
                readings.add("memory_busy", Some(f64::from(busy[1]) / 100.0));
            }
            for (name, counter) in PCIE_COUNTERS {
                if call!(self.api.pcie_throughput, handle, counter, &mut kib).is_ok() {
                    readings.add(name, pcie_rate.map(|rate| f64::from(kib) * 1024.0 / rate));
                }
            }
        }
    }

    fn conclude(&self, gpu: usize, readings: &mut Readings) {
        let gpu = &self.gpus[gpu];
        let most_bytes =
            self.nvlink_rate(gpu.handle).map(|it| it * gpu.opened.elapsed().as_secs_f64());
        for ((name, id), first) in FIELDS_NVLINK_KIB.into_iter().zip(gpu.first_nvlink_kib) {
            let share =
                || Some((self.field(gpu.handle, id, ALL_LINKS)? - first?) * 1024.0 / most_bytes?);
            readings.add(name, share());
        }
        for (metric, (name, _)) in self.metrics(gpu).into_iter().flatten().zip(METRICS) {
            readings.add(name, (metric.status == 0).then_some(metric.value / 100.0));
        }
    }
}

impl Drop for Nvml {
    fn drop(&mut self) {
        // SAFETY: each sample is NVML's and is freed once, and NVML is not called after this.
        unsafe {
            for sample in self.gpus.iter().filter_map(|gpu| gpu.first_sample) {
                let _ = call!(self.api.free_sample, sample);
            }
            let _ = call!(self.api.shut_down);
        }
    }
}
