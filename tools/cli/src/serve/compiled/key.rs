//! What compiled code depends on, beyond the configuration and sources that vLLM checks itself.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

/// How the server is reached, and by whom. Every other flag counts.
pub const HARMLESS_FLAGS: [&str; 16] = [
    "host",
    "port",
    "uds",
    "config",
    "api-key",
    "hf-token",
    "root-path",
    "served-model-name",
    "shutdown-timeout",
    "ssl-keyfile",
    "ssl-certfile",
    "ssl-ca-certs",
    "ssl-cert-reqs",
    "ssl-ciphers",
    "enable-ssl-refresh",
    "no-enable-ssl-refresh",
];
const VARIABLE_STARTS: [&str; 11] = [
    "VLLM_",
    "TORCH",
    "PYTORCH_",
    "TRITON_",
    "CUDA_",
    "FLASHINFER_",
    "DG_",
    "HIP_",
    "ROCM_",
    "CC",
    "CXX",
];
/// Addresses, keys and placement, among them all that Kubernetes makes up for a Service.
const HARMLESS_VARIABLE_PARTS: [&str; 6] =
    ["_IP", "_HOST", "_PORT", "_API_KEY", "_VISIBLE_DEVICES", "_LOGGING_"];
const SYSTEM_FILES: [&str; 3] =
    ["/etc/os-release", "/sys/module/nvidia/version", "/sys/module/amdgpu/version"];
/// On x86-64 and on Arm.
const PROCESSOR_FIELDS: [&str; 7] =
    ["vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features"];

/// The interpreter that runs `vllm`.
#[derive(serde::Deserialize)]
pub struct Python {
    version: String,
    path: Vec<PathBuf>,
}

impl Python {
    pub fn of_vllm() -> anyhow::Result<Self> {
        let script = crate::serve::launch::find_vllm()?.canonicalize()?;
        let mut first = String::new();
        let _ = BufReader::new(std::fs::File::open(&script)?.take(4096)).read_line(&mut first);
        let named = first
            .strip_prefix("#!")
            .unwrap_or("")
            .split_whitespace()
            .find(|it| it.contains("python"));
        // Where the path is too long for `#!`, installers write a shell script.
        let program = named.map_or(script.with_file_name("python"), PathBuf::from);
        let code = "import json, sys; print(json.dumps(dict(version=sys.version, path=sys.path)))";
        let output = Command::new(&program).args(["-P", "-c", code]).stdin(Stdio::null()).output();
        let failure = || format!("cannot ask vLLM's Python, {}", program.display());
        let output = output.with_context(failure)?;
        ensure!(output.status.success(), failure());
        let last = output.stdout.trim_ascii().rsplit(|&byte| byte == b'\n').next();
        serde_json::from_slice(last.unwrap_or_default()).with_context(failure)
    }

    /// `uv` installs none, and then each of vLLM's processes compiles thousands of modules.
    pub fn lacks_bytecode(&self) -> bool {
        let package = self.path.iter().map(|it| it.join("vllm")).find(|it| it.is_dir());
        package.is_some_and(|package| !package.join("__pycache__").exists())
    }
}

fn entries(folder: impl AsRef<Path>) -> BTreeSet<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn read(path: impl AsRef<Path>) -> Vec<u8> {
    std::fs::read(path).unwrap_or_default()
}

/// The models of this host's GPUs. Where there are several, it matters which are visible.
fn gpus() -> BTreeSet<Vec<u8>> {
    let is_gpu = |device: &PathBuf| {
        let class = read(device.join("class"));
        class.starts_with(b"0x03") || class.starts_with(b"0x12")
    };
    let devices = entries("/sys/bus/pci/devices").into_iter().filter(is_gpu);
    let mut models: BTreeSet<_> =
        devices.map(|it| [read(it.join("vendor")), read(it.join("device"))].concat()).collect();
    models.retain(|model| model.starts_with(b"0x10de") || model.starts_with(b"0x1002"));
    if models.len() > 1 {
        let visible =
            std::env::vars_os().filter(|it| it.0.as_bytes().ends_with(b"_VISIBLE_DEVICES"));
        models.extend(visible.map(|(name, value)| [name.as_bytes(), value.as_bytes()].concat()));
    }
    models
}

/// `home` counts because compilers write absolute paths into their caches.
pub fn of(flags: &[OsString], python: &Python, home: &Path) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_derive_key("rewarm compile cache key 1");
    let mut add =
        |bytes: &[u8]| _ = hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
    add(home.as_os_str().as_bytes());
    flags.iter().for_each(|word| add(word.as_bytes()));
    let counts = |(name, _): &(OsString, OsString)| {
        let name = name.to_string_lossy();
        let has_part = |part: &&str| {
            name.contains(&format!("{}_", part.trim_end_matches('_'))) || name.ends_with(part)
        };
        VARIABLE_STARTS.iter().any(|start| name.starts_with(start))
            && !HARMLESS_VARIABLE_PARTS.iter().any(has_part)
    };
    for (name, value) in std::env::vars_os().filter(counts).collect::<BTreeSet<_>>() {
        add(name.as_bytes());
        add(value.as_bytes());
    }
    add(python.version.as_bytes());
    // A package's RECORD holds the hash of each of its files.
    let is_package = |it: &PathBuf| it.extension().is_some_and(|end| end == "dist-info");
    for package in python.path.iter().flat_map(entries).filter(is_package) {
        add(package.as_os_str().as_bytes());
        add(&read(package.join("RECORD")));
    }
    SYSTEM_FILES.iter().for_each(|path| add(&read(path)));
    let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let is_listed =
        |line: &&str| PROCESSOR_FIELDS.contains(&line.split(':').next().unwrap_or("").trim());
    let kinds: BTreeSet<_> = processors.lines().filter(is_listed).collect();
    kinds.iter().for_each(|line| add(line.as_bytes()));
    gpus().iter().for_each(|model| add(model));
    hasher.finalize()
}
