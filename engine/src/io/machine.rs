//! What this machine offers the engine, within the limits of the process's cgroup.

use std::path::Path;

use super::uring::Ring;
use super::{Mapping, Owners};

/// The memory that this process may use: the machine's, or the least of its cgroups' limits.
pub fn memory_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = groups.lines().flat_map(|line| {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return Vec::new(),
        };
        let limit = |group: &Path| {
            let text = std::fs::read_to_string(Path::new(root).join(group).join(file)).ok()?;
            text.trim().parse().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit).collect()
    });
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
}

/// The budget of the DRAM tier when none is named. The rest is the inference engine's.
pub fn default_dram_bytes() -> u64 {
    memory_bytes() / 8
}

/// How many threads decode at once, and how many encode. The other cores serve the model.
pub fn worker_threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores / 2).clamp(2, 8).min(cores)
}

/// Why disk I/O falls back from io_uring to threads, if it does.
pub fn io_uring_refusal() -> Option<std::io::Error> {
    Ring::new(1).err()
}

/// Why the DRAM tier cannot have `bytes` of shared memory, if it cannot.
pub fn shared_memory_refusal(bytes: u64) -> Option<std::io::Error> {
    let owners = Owners { user: rustix::process::geteuid().as_raw(), group: None };
    Mapping::create_shared(libc::IPC_PRIVATE, bytes as usize, owners).err()
}
