//! Makes a scenario of a plan's file: what is typed, or else measured, or else a default.

use anyhow::{Context, bail, ensure};

use super::file::{self, File};
use super::inputs::{Basis, Input, Inputs};
use super::measurements::Measurements;
use super::{MAX_REPLICAS, Prices, Replica, Scaling, Scenario, Sla, Stack};
use crate::input::trace::{self, Trace};
use crate::input::{self, Amount, Bytes, Document, Rate, Seconds, Share};
use crate::plan::traffic::{Request, Sheet, Traffic};

fn traffic(
    document: &Document<'_>,
    file: &file::Traffic,
    inputs: &mut Inputs,
) -> anyhow::Result<Traffic> {
    let during = inputs.typed("traffic.during", file.during.clone());
    let (path, traffic) = match (&file.csv, &file.trace) {
        (Some(path), None) => {
            let file::Traffic { unit, dates, decimal, utc_offset, .. } = *file;
            let sheet = Sheet { column: file.column.as_deref(), unit, dates, decimal, utc_offset };
            let rates = sheet.read(&document.beside(path.as_ref()))?;
            let prompt = inputs.typed("traffic.prompt_tokens", file.prompt_tokens);
            let output = inputs.typed("traffic.output_tokens", file.output_tokens);
            let lengths = prompt.zip(output).map(|(prompt, output)| (prompt.0, output.0));
            let cause = "a CSV needs `prompt_tokens` and `output_tokens` beside it, each 1 or more";
            let lengths = lengths.filter(|(prompt, output)| prompt.min(*output) >= 1.0);
            let lengths = lengths.ok_or_else(|| document.error(path.span().start, cause))?;
            (path, Traffic::from_rates(rates, lengths, during)?)
        }
        (None, Some(path)) => {
            let lengths = file.prompt_tokens.or(file.output_tokens);
            let cause = "a trace has its own lengths: remove `prompt_tokens` and `output_tokens`";
            ensure!(lengths.is_none(), document.error(path.span().start, cause));
            (path, Traffic::from_trace(trace(&document.beside(path.as_ref()))?, during)?)
        }
        _ => bail!("[traffic] needs either `csv` or `trace`"),
    };
    let requests = traffic.requests(0..traffic.hours, 1.0).count();
    ensure!(requests > 0, document.error(path.span().start, "this traffic has no requests"));
    let basis = if file.forecast { Basis::Assumed } else { Basis::Measured };
    let value = format!("{requests} requests in {} days", traffic.hours / 24);
    inputs.note("traffic", value, basis, &input::name(path.as_ref()));
    Ok(traffic)
}

fn trace(path: &std::path::Path) -> anyhow::Result<Vec<Request>> {
    let request = |request: trace::Request| {
        Some(Request {
            arrival_seconds: request.arrival_ms? / 1e3,
            prompt_tokens: request.input_tokens? as f64,
            output_tokens: request.output_tokens? as f64,
            novelty: 0.0,
        })
    };
    let requests: Option<_> = Trace::read(path)?.requests.into_iter().map(request).collect();
    let fields = "`timestamp`, `input_length` and `output_length`";
    requests.with_context(|| format!("every line of {} needs {fields}", input::name(path)))
}

/// The hit rates of the GPUs' own caches and of the store.
fn hit_rates(
    file: &file::Cache,
    found: &Measurements,
    inputs: &mut Inputs,
) -> anyhow::Result<[f64; 2]> {
    let mut rate = |name, typed: Option<Share>, size: Option<Bytes>, key: &str, lru| {
        let tokens = size.zip(file.kv_per_token).map(|(size, each)| size.0 / each.0.max(1.0));
        let usable = !found.has_replay() || typed.is_some() || tokens.is_some();
        ensure!(usable, "to read {name} from the replay, set cache.{key} and cache.kv_per_token");
        let rate = inputs.find(name, typed, found.hit_rate(tokens, lru), Share);
        Ok(rate.unwrap_or_else(|| inputs.or(name, None, Share(0.0))).0)
    };
    Ok([
        rate("cache.gpu_hit_rate", file.gpu_hit_rate, file.gpu_size, "gpu_size", true)?,
        rate("cache.store_hit_rate", file.store_hit_rate, file.store_size, "store_size", false)?,
    ])
}

fn replica(
    file: &File,
    found: &Measurements,
    gpu_hit_rate: f64,
    inputs: &mut Inputs,
) -> anyhow::Result<Replica> {
    let (replica, serve) = (&file.replica, "vllm bench serve");
    let count = |count: Option<std::num::NonZeroU16>| count.map(|it| Amount(it.get().into()));
    let prefill = inputs.need(
        "replica.prefill_tokens_per_second",
        replica.prefill_tokens_per_second,
        found.prefill_tokens_per_second(),
        Amount,
        serve,
    )?;
    ensure!(prefill.0 >= 1.0, "replica.prefill_tokens_per_second must be 1 or more");
    let has_watts = replica.watts_per_gpu.is_some() || file.prices.kwh.is_none_or(|it| it.0 == 0.0);
    ensure!(has_watts, "prices.kwh needs replica.watts_per_gpu");
    inputs.typed("cache.gpu_size", file.cache.gpu_size);
    Ok(Replica {
        kv_bytes_per_token: inputs
            .typed("cache.kv_per_token", file.cache.kv_per_token)
            .unwrap_or_default()
            .0,
        warm_up_seconds: inputs.or("cache.warm_up", file.cache.warm_up, Seconds(300.0)).0,
        prefill_token_seconds: 1.0 / prefill.0,
        output_token_seconds: inputs
            .need(
                "replica.time_per_output_token",
                replica.time_per_output_token,
                found.output_token_seconds(),
                Seconds,
                serve,
            )?
            .0,
        slots: inputs
            .need(
                "replica.concurrency",
                count(replica.concurrency),
                found.concurrency(),
                Amount,
                serve,
            )?
            .0 as usize,
        weights_bytes: inputs
            .need(
                "replica.weights",
                replica.weights,
                found.weights_bytes(),
                Bytes,
                "rewarm bench load",
            )?
            .0,
        gpus: inputs.or("replica.gpus", count(replica.gpus), Amount(1.0)).0,
        watts_per_gpu: inputs
            .typed("replica.watts_per_gpu", replica.watts_per_gpu)
            .unwrap_or_default()
            .0,
        provision_seconds: inputs.or("wake.provision", file.wake.provision, Seconds(0.0)).0,
        gpu_hit_rate,
    })
}

fn stacks(
    file: &File,
    found: &Measurements,
    [gpu_hits, store_hits]: [f64; 2],
    inputs: &mut Inputs,
) -> anyhow::Result<[Stack; 2]> {
    let (wake, cache, load) = (&file.wake, &file.cache, "rewarm bench load");
    let start = inputs.typed("wake.engine_start", wake.engine_start);
    let start =
        start.context("wake.engine_start is missing: set it to vLLM's start, less the weights")?;
    let source =
        inputs.need("wake.source_rate", wake.source_rate, found.source_rate(), Rate, load)?;
    let remote = inputs.find("wake.remote_rate", wake.remote_rate, found.remote_rate(), Rate);
    let remote = remote.unwrap_or_else(|| inputs.or("wake.remote_rate", None, source));
    let shared =
        inputs.or("wake.shared_bandwidth", wake.shared_bandwidth, Rate(source.0.max(remote.0)));
    let plain = Stack {
        rewarm: false,
        engine_start_seconds: start.0,
        own_rate: source.0,
        shared_rate: shared.0,
        disk_rate: None,
        hit_rate: gpu_hits,
        restore_rate: 0.0,
        store_bytes: 0.0,
    };
    let mut ours = Stack { rewarm: true, own_rate: remote.0, ..plain };
    ours.engine_start_seconds =
        inputs.or("wake.engine_start_with_rewarm", wake.engine_start_with_rewarm, start).0;
    if inputs.or("wake.keeps_disks", wake.keeps_disks, false) {
        ours.disk_rate =
            Some(inputs.need("wake.disk_rate", wake.disk_rate, found.disk_rate(), Rate, load)?.0);
    }
    if store_hits > 0.0 {
        let sized =
            [cache.kv_per_token, cache.store_size].iter().all(|it| it.is_some_and(|it| it.0 > 0.0));
        ensure!(sized, "a store with hits needs cache.kv_per_token and cache.store_size");
        ours.restore_rate = inputs
            .need(
                "cache.restore_rate",
                cache.restore_rate,
                found.restore_rate(),
                Rate,
                "rewarm bench kv",
            )?
            .0;
        ours.hit_rate = store_hits;
    }
    ours.store_bytes = inputs.typed("cache.store_size", cache.store_size).unwrap_or_default().0;
    Ok([plain, ours])
}

fn scaling(file: &file::Scaling, inputs: &mut Inputs) -> anyhow::Result<Scaling> {
    let weekdays = "Mon-Fri 08:00-20:00".parse().map_err(anyhow::Error::msg)?;
    let most = inputs.typed("scaling.max_replicas", file.max_replicas);
    Ok(Scaling {
        business_hours: inputs.or("scaling.business_hours", file.business_hours.clone(), weekdays),
        prewarm_seconds: inputs.typed("scaling.prewarm", file.prewarm).map(|time| time.0),
        scheduled_replicas: inputs
            .or("scaling.scheduled_replicas", file.scheduled_replicas, 0)
            .into(),
        cool_down_seconds: inputs.or("scaling.cool_down", file.cool_down, Seconds(300.0)).0,
        base_replicas: inputs
            .typed("scaling.base_replicas", file.base_replicas)
            .map(|it| it.get().into()),
        max_replicas: most.map_or(MAX_REPLICAS, |most| MAX_REPLICAS.min(most.get().into())),
        spot_lifetime_seconds: inputs
            .or("scaling.spot_lifetime", file.spot_lifetime, Seconds(43200.0))
            .0,
    })
}

fn prices(file: &file::Prices, inputs: &mut Inputs) -> Prices {
    inputs.typed("prices.gpu_hour", Some(file.gpu_hour));
    let [reserved_gpu_hour, spot_gpu_hour] = [
        inputs.typed("prices.reserved_gpu_hour", file.reserved_gpu_hour).map(|price| price.0),
        inputs.typed("prices.spot_gpu_hour", file.spot_gpu_hour).map(|price| price.0),
    ];
    let mut price = |name, typed| inputs.or(name, typed, Amount(0.0)).0;
    Prices {
        currency: file.currency.clone().unwrap_or("$".into()),
        gpu_hour: file.gpu_hour.0,
        reserved_gpu_hour,
        spot_gpu_hour,
        kwh: price("prices.kwh", file.kwh),
        storage_gb_month: price("prices.storage_gb_month", file.storage_gb_month),
        network_gb: price("prices.network_gb", file.network_gb),
        support_gpu_hour: price("prices.support_gpu_hour", file.support_gpu_hour),
        operations_year: price("prices.operations_year", file.operations_year),
    }
}

impl Scenario {
    pub fn read(document: &Document<'_>) -> anyhow::Result<(Self, Vec<Input>)> {
        let (file, mut inputs): (File, _) = (document.parse()?, Inputs::default());
        let mut found = Measurements::default();
        for path in &file.measurements.files {
            let read = found.read(&document.beside(path.as_ref()));
            read.map_err(|error| document.error(path.span().start, &format!("{error:#}")))?;
        }
        ensure!(file.traffic.sweep.len() <= 20, "traffic.sweep takes at most 20 shares");
        let hit_rates = hit_rates(&file.cache, &found, &mut inputs)?;
        let scenario = Self {
            title: file.title.clone().unwrap_or("Capacity plan".into()),
            sla: Sla {
                first_token_seconds: file.sla.first_token.0,
                percentile: file.sla.percentile.0,
                output_tokens_per_second: file.sla.output_tokens_per_second.0,
                concurrency: file.sla.concurrency,
            },
            replica: replica(&file, &found, hit_rates[0], &mut inputs)?,
            stacks: stacks(&file, &found, hit_rates, &mut inputs)?,
            scaling: scaling(&file.scaling, &mut inputs)?,
            prices: prices(&file.prices, &mut inputs),
            sweep: file.traffic.sweep.iter().map(|share| share.0).collect(),
            traffic: traffic(document, &file.traffic, &mut inputs)?,
        };
        let sections = ["traffic", "replica", "wake", "cache", "scaling", "prices"];
        inputs.0.sort_by_key(|input| sections.iter().position(|it| input.name.starts_with(it)));
        Ok((scenario, inputs.0))
    }
}
