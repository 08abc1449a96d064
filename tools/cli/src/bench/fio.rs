//! The limit of the first drive: direct I/O in 2 MiB pieces, with no checksum and no copy.

use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use super::results::{Sample, Task};
use super::{Job, Samples};

const PIECE_BYTES: usize = 2 << 20;

pub fn is_installed() -> bool {
    Command::new("fio").arg("--version").stdout(Stdio::null()).status().is_ok()
}

fn measure(job: &Job<'_>, direction: &str, jobs: usize) -> anyhow::Result<Sample> {
    let engine = if rewarm::machine::io_uring_refusal().is_none() { "io_uring" } else { "libaio" };
    let output = Command::new("fio")
        .current_dir(&job.dirs[0])
        // Buffers on huge pages, as the other sides have, make its requests far cheaper.
        .env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        .args([
            "--direct=1",
            "--iodepth=16",
            "--end_fsync=1",
            "--group_reporting",
            "--output-format=json",
        ])
        .arg(format!("--name=jobs{jobs}"))
        .arg(format!("--ioengine={engine}"))
        .arg(format!("--rw={direction}"))
        .arg(format!("--bs={PIECE_BYTES}"))
        .arg(format!("--numjobs={jobs}"))
        .arg(format!("--size={}", (job.bytes().len() / jobs).next_multiple_of(PIECE_BYTES)))
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let amount =
        report["jobs"][0][direction]["bw_bytes"].as_f64().context("its report has no rate")?;
    Ok(Sample { amount, seconds: 1.0, cpu_seconds: None, shrink: None })
}

/// The better of one job and two.
pub fn run(job: &Job<'_>) -> Samples {
    let both = |jobs| anyhow::Ok([measure(job, "write", jobs)?, measure(job, "read", jobs)?]);
    let better = |(one, two): (Sample, Sample)| if one.rate() > two.rate() { one } else { two };
    let best = both(1)?.into_iter().zip(both(2)?).map(better);
    Ok([Task::DiskStore, Task::DiskLoad].into_iter().zip(best).collect())
}
