//! The commands that look at a store or tidy it. All are safe beside running processes.

use rewarm::{Listing, RemoteTally, Removed, Tally, TierStats};
use serde_json::json;

use crate::Outcome;
use crate::flags::Report;
use crate::output::{inert, print, progress, size, table};

pub fn ls(report: &Report) -> Outcome {
    let row = |listing: &Listing| {
        let name = listing.name.iter().map(|name| inert(name));
        let labels = listing.labels().map(|(key, value)| format!("  {key}: {value}"));
        let nearest = listing.nearest.iter().map(|nearest| format!("  {nearest}"));
        let facts = labels.chain(nearest).map(|line| inert(&line));
        let described: Vec<_> = name.chain(facts).collect();
        let Tally { blocks, bytes } = listing.held;
        [
            listing.id.clone(),
            blocks.to_string(),
            size(bytes),
            listing.remote.map_or("-".into(), |remote| size(remote.bytes)),
            described.join("\n"),
        ]
    };
    print(report.json, &report.open()?.namespaces()?, |listings| match &listings[..] {
        [] => "The store is empty.".into(),
        listings => table(["ID", "BLOCKS", "SIZE", "REMOTE", "NAME"], listings.iter().map(row)),
    })?;
    Ok(true)
}

pub fn stats(report: &Report) -> Outcome {
    let store = report.open()?;
    let stats = store.stats()?;
    let fill = |tier: TierStats| json!({"blocks": tier.blocks, "used_bytes": tier.used_bytes, "budget_bytes": tier.budget_bytes});
    let dirs: Vec<_> = store.dirs()?.iter().map(|dir| dir.display().to_string()).collect();
    let value = json!({"dirs": dirs, "dram": fill(stats.dram), "disk": fill(stats.disk)});
    let row = |(name, tier): (&str, TierStats)| {
        let budget =
            if tier.budget_bytes > 0 { size(tier.budget_bytes) } else { "not in use".into() };
        [name.into(), tier.blocks.to_string(), size(tier.used_bytes), budget]
    };
    let rows = [("dram", stats.dram), ("disk", stats.disk)].map(row);
    print(report.json, &value, |_| table(["TIER", "BLOCKS", "USED", "BUDGET"], rows))?;
    Ok(true)
}

pub fn verify(report: &Report) -> Outcome {
    let bar = progress("verifying {bar:30} {bytes}/{total_bytes}, {eta} left");
    let verdict = report.open()?.verify(|so_far| {
        bar.set_length(so_far.total.bytes);
        bar.set_position(so_far.checked.bytes);
    })?;
    drop(bar);
    print(report.json, &verdict, |verdict| {
        let found = match (verdict.damaged, verdict.damaged_packs) {
            (0, 0) => "all are sound".into(),
            (blocks, 0) => format!("removed {blocks} damaged"),
            (blocks, packs) => {
                format!("removed {blocks} damaged, and {packs} of the remote's packs")
            }
        };
        format!("Checked {}: {found}.", counted(verdict.checked))
    })?;
    Ok(verdict.damaged + verdict.damaged_packs == 0)
}

pub fn gc(report: &Report, remote_bytes: Option<u64>) -> Outcome {
    remove(report, "collecting", |store| store.gc(remote_bytes))
}

pub fn purge(report: &Report, namespace: Option<&str>) -> Outcome {
    remove(report, "erasing", |store| store.purge(namespace))
}

fn remove(
    report: &Report,
    doing: &str,
    work: impl FnOnce(&rewarm::Store) -> rewarm::Result<Removed>,
) -> Outcome {
    let bar = progress(&format!("{doing} {{spinner}} {{elapsed}}"));
    let removed = work(&report.open()?)?;
    drop(bar);
    let far = |RemoteTally { packs, bytes }| {
        format!(", and {packs} of the remote's packs ({})", size(bytes))
    };
    let far = removed.remote.map(far).unwrap_or_default();
    print(report.json, &json!({"removed": removed}), |_| {
        format!("Removed {}{far}.", counted(removed.local))
    })?;
    Ok(true)
}

fn counted(Tally { blocks, bytes }: Tally) -> String {
    format!("{blocks} block{} ({})", if blocks == 1 { "" } else { "s" }, size(bytes))
}
