//! AMD's counters, declared as in `amd_smi/amdsmi.h` of ROCm 6.2 to 7.0.

use std::ptr::null_mut;

use super::{Monitor, Readings, call, failed, functions};

/// `amdsmi_socket_handle` or `amdsmi_processor_handle`.
type Handle = usize;

const INIT_AMD_GPUS: u64 = 2;
const MEMORY_VRAM: u32 = 0;

/// `amdsmi_engine_usage_t`. A GPU that lacks a counter reports far more than 100.
#[derive(Default)]
#[repr(C)]
struct Activity {
    graphics_percent: u32,
    memory_percent: u32,
    rest: [u32; 14],
}

/// `amdsmi_pcie_info_t`, with room to spare at its end.
#[repr(C)]
struct Pcie {
    max_width: u16,
    max_megatransfers: u32,
    rest_of_static: [u64; 11],
    width: u16,
    megatransfers: u32,
    /// All ones where the GPU does not count them.
    megabits: u32,
    rest: [u64; 128],
}

functions! {
    init = "amdsmi_init" (u64);
    shut_down = "amdsmi_shut_down" ();
    sockets = "amdsmi_get_socket_handles" (*mut u32, *mut Handle);
    processors = "amdsmi_get_processor_handles" (Handle, *mut u32, *mut Handle);
    memory_total = "amdsmi_get_gpu_memory_total" (Handle, u32, *mut u64);
    memory_used = "amdsmi_get_gpu_memory_usage" (Handle, u32, *mut u64);
    activity = "amdsmi_get_gpu_activity" (Handle, *mut Activity);
    pcie = "amdsmi_get_pcie_info" (Handle, *mut Pcie);
}

pub struct AmdSmi {
    api: Api,
    gpus: Vec<Handle>,
}

/// Asks `list` for a count, and then for that many handles.
fn handles(
    list: impl Fn(*mut u32, *mut Handle) -> Result<(), Option<u32>>,
) -> Result<Vec<Handle>, Option<u32>> {
    let mut count = 0;
    list(&mut count, null_mut())?;
    let mut handles = vec![0; count as usize];
    list(&mut count, handles.as_mut_ptr())?;
    handles.truncate(count as usize);
    Ok(handles)
}

impl AmdSmi {
    pub fn open() -> anyhow::Result<Self> {
        let rocm = std::env::var("ROCM_PATH").unwrap_or("/opt/rocm".into());
        let api = Api::open(&["libamd_smi.so", &format!("{rocm}/lib/libamd_smi.so")])?;
        // SAFETY: it takes only flags.
        unsafe { call!(api.init, INIT_AMD_GPUS) }.map_err(failed("amdsmi_init"))?;
        let mut smi = Self { api, gpus: Vec::new() };
        // SAFETY: `handles` passes no array, or one of `count` places.
        let sockets = handles(|count, out| unsafe { call!(smi.api.sockets, count, out) });
        for socket in sockets.map_err(failed("amdsmi_get_socket_handles"))? {
            // SAFETY: as above, and the socket is the library's.
            let gpus =
                handles(|count, out| unsafe { call!(smi.api.processors, socket, count, out) });
            smi.gpus.extend(gpus.map_err(failed("amdsmi_get_processor_handles"))?);
        }
        anyhow::ensure!(!smi.gpus.is_empty(), "it lists no GPU");
        Ok(smi)
    }
}

impl Monitor for AmdSmi {
    fn ids(&self) -> Vec<String> {
        (0..self.gpus.len()).map(|index| index.to_string()).collect()
    }

    fn poll(&self, gpu: usize, readings: &mut Readings) {
        let (gpu, mut total, mut used, mut activity) = (self.gpus[gpu], 0, 0, Activity::default());
        let share = |percent: u32| (percent <= 100).then_some(f64::from(percent) / 100.0);
        // SAFETY: the handle is the library's, the pointers are to locals of the structs' layouts,
        // and `Pcie` holds only integers.
        unsafe {
            if call!(self.api.memory_total, gpu, MEMORY_VRAM, &mut total).is_ok()
                && call!(self.api.memory_used, gpu, MEMORY_VRAM, &mut used).is_ok()
            {
                readings.add("memory", Some(used as f64 / total as f64));
            }
            if call!(self.api.activity, gpu, &mut activity).is_ok() {
                readings.add("gpu_busy", share(activity.graphics_percent));
                readings.add("memory_busy", share(activity.memory_percent));
            }
            let mut pcie: Pcie = std::mem::zeroed();
            if call!(self.api.pcie, gpu, &mut pcie).is_ok() && pcie.megabits != u32::MAX {
                let most = f64::from(pcie.max_width) * f64::from(pcie.max_megatransfers);
                readings.add("pcie", Some(f64::from(pcie.megabits) / most));
            }
        }
    }
}

impl Drop for AmdSmi {
    fn drop(&mut self) {
        // SAFETY: the library is not called after this.
        let _ = unsafe { call!(self.api.shut_down) };
    }
}
