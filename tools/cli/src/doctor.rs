//! `rewarm doctor`: what this machine offers, what is falling back, and how to fix it.

use std::path::Path;

use rewarm::codec::Simd;
use rewarm::device::{FastPath, Gpu};
use rewarm::io::{Directory, Os, System};
use rewarm::{Settings, Store, machine};
use serde::Serialize;

use crate::Outcome;
use crate::flags::Report;
use crate::output::{print, size, table};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// It works, more slowly or with less room.
    Fallback,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    status: Status,
    found: String,
    fix: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Findings {
    checks: Vec<Finding>,
}

impl Findings {
    fn add(&mut self, subject: &str, found: impl ToString, fault: Option<(Status, &'static str)>) {
        let (status, fix) = fault.map_or((Status::Ok, None), |(status, fix)| (status, Some(fix)));
        self.checks.push(Finding {
            subject: subject.into(),
            status,
            found: found.to_string(),
            fix,
        });
    }

    fn ok(&mut self, subject: &str, found: impl ToString) {
        self.add(subject, found, None);
    }

    fn fallback(&mut self, subject: &str, found: impl ToString, fix: &'static str) {
        self.add(subject, found, Some((Status::Fallback, fix)));
    }

    fn problem(&mut self, subject: &str, found: impl ToString, fix: &'static str) {
        self.add(subject, found, Some((Status::Problem, fix)));
    }

    fn processor(&mut self) {
        let (simd, threads) = (Simd::active().name(), machine::worker_threads());
        self.ok("codec", format!("{simd}, on up to {threads} threads each way"));
        match machine::io_uring_refusal() {
            None => self.ok("io_uring", "in use"),
            Some(why) => self.fallback(
                "io_uring",
                format!("refused ({why}), so threads do the I/O"),
                "allow the io_uring calls in the container's seccomp profile",
            ),
        }
    }

    fn memory(&mut self, settings: &Settings) {
        let (budget, limit) =
            (settings.dram.unwrap_or_else(machine::default_dram_bytes), machine::memory_bytes());
        let found = format!("{} of the {} that this process may use", size(budget), size(limit));
        match machine::shared_memory_refusal(budget) {
            _ if budget == 0 => self.ok("dram", "off"),
            _ if budget > limit => self.problem("dram", found, "lower dram"),
            None => self.ok("dram", found),
            Some(why) => self.fallback(
                "dram",
                format!("shared memory is refused ({why})"),
                "allow System V shared memory, and raise kernel.shmmax and kernel.shmall",
            ),
        }
    }

    /// Makes nothing: a directory that is missing is judged by the nearest one above it.
    fn drive(&mut self, path: &Path, settings: &Settings) {
        let subject = "dir";
        let path = std::path::absolute(path).unwrap_or(path.into());
        let nearest = path.ancestors().find(|above| above.exists()).unwrap_or(&path);
        let directory = match Os.directory(nearest, true) {
            Ok(directory) => directory,
            Err(why) => {
                let found = format!("{}: {why}", nearest.display());
                return self.problem(
                    subject,
                    found,
                    "name a directory that this user can write to",
                );
            }
        };
        let alone = Settings { dirs: vec![path.clone()], ..settings.clone() };
        let used_bytes = Store::inspect(&alone).and_then(|store| {
            Ok(Some(store.stats()?.disk.used_bytes)
                .filter(|_| store.dirs().is_ok_and(|it| !it.is_empty())))
        });
        let is_absent = |cause: &std::io::Error| cause.kind() == std::io::ErrorKind::NotFound;
        let vacant = format!("{} has no store yet", path.display());
        match used_bytes {
            Ok(Some(bytes)) => {
                self.ok(subject, format!("{} holds {}", path.display(), size(bytes)))
            }
            Ok(None) => self.ok(subject, vacant),
            Err(rewarm::Error::Io { cause, .. }) if is_absent(&cause) => self.ok(subject, vacant),
            // The remote's own check names what is wrong with it.
            Err(rewarm::Error::Invalid(_)) if settings.remote.is_some() => {}
            Err(why) => self.problem(subject, why, "use another directory"),
        }
        self.file_system(
            &*directory,
            settings.disk.map(|bytes| bytes / settings.dirs.len() as u64),
        );
    }

    fn file_system(&mut self, directory: &dyn Directory, budget_bytes: Option<u64>) {
        const LOCAL: &str = "put dir on a local NVMe drive, with ext4 or XFS";
        let abilities = directory.abilities();
        if abilities.network {
            self.problem(
                "  file system",
                "on a network, where only one host may use a store",
                LOCAL,
            );
        }
        match abilities.direct_io {
            true => self.ok("  direct I/O", "in use"),
            false => {
                self.fallback("  direct I/O", "off, so blocks pass through the page cache", LOCAL)
            }
        }
        match abilities.hole_punching {
            true => self.ok("  hole punching", "in use"),
            false => self.fallback("  hole punching", "refused, so whole files are evicted", LOCAL),
        }
        let Ok(room) = directory.room() else { return };
        let found = format!("{} of {} free", size(room.free_bytes), size(room.total_bytes));
        match budget_bytes {
            None if room.spare_bytes() <= 0 => self.fallback(
                "  space",
                found,
                "free some space, or set disk: by default 20% stays free",
            ),
            Some(bytes) if bytes > room.total_bytes => self.problem("  space", found, "lower disk"),
            _ => self.ok("  space", found),
        }
    }

    fn remote(&mut self, settings: &Settings) {
        let check = |store: Store| store.check_remote().and_then(|()| store.stats());
        match settings.remote.as_ref().map(|_| Store::inspect(settings).and_then(check)) {
            None => self.ok("remote", "off"),
            Some(Ok(stats)) => self.ok("remote", stats.remote.unwrap_or_default().url + " answers"),
            Some(Err(why)) => {
                self.problem("remote", why, "until it works, the local tiers serve alone")
            }
        }
    }

    fn gpus(&mut self, settings: &Settings) {
        let count = Gpu::count().inspect_err(|why| self.ok("gpu", format!("none: {why}")));
        for ordinal in 0..count.unwrap_or(0) {
            let subject = format!("gpu {ordinal}");
            let report = match Gpu::open(ordinal) {
                Ok(gpu) => {
                    settings.dirs.iter().for_each(|dir| _ = gpu.direct_reads(dir));
                    gpu.report()
                }
                Err(why) => {
                    self.problem(&subject, why, "check the driver, and the GPU's free memory");
                    continue;
                }
            };
            let node = report.numa_node.map(|node| format!(", on NUMA node {node}"));
            self.ok(&subject, report.name + &node.unwrap_or_default());
            let why = if report.batch_copy { "in use" } else { "one call a copy" };
            let batch = FastPath { in_use: report.batch_copy, why: why.into() };
            for (subject, path, fix) in [
                ("  kernels", report.kernels, "update the driver; on AMD, install hipRTC"),
                ("  batched copies", batch, "update to CUDA 12.8 or ROCm 7.1"),
                (
                    "  direct reads",
                    report.direct_reads,
                    "optional: set up GPUDirect Storage or hipFile",
                ),
            ] {
                self.add(subject, path.why, (!path.in_use).then_some((Status::Fallback, fix)));
            }
        }
    }
}

pub fn run(report: &Report) -> Outcome {
    let settings = report.store.settings()?;
    let mut findings = Findings::default();
    findings.processor();
    findings.memory(&settings);
    settings.dirs.iter().for_each(|dir| findings.drive(dir, &settings));
    findings.remote(&settings);
    findings.gpus(&settings);
    let row = |finding: &Finding| {
        let status = match finding.status {
            Status::Ok => "ok",
            Status::Fallback => "fallback",
            Status::Problem => "PROBLEM",
        };
        let fix = finding.fix.map(|fix| format!("\nfix: {fix}")).unwrap_or_default();
        [finding.subject.clone(), status.into(), finding.found.clone() + &fix]
    };
    let text = table(["CHECK", "STATUS", "FOUND"], findings.checks.iter().map(row));
    findings.checks.iter_mut().for_each(|finding| finding.subject = finding.subject.trim().into());
    print(report.json, &findings, |_| text)?;
    Ok(findings.checks.iter().all(|finding| finding.status != Status::Problem))
}
