//! The command line of `vllm serve`: the user's own flags, with the plug-in added.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use rewarm::Settings;
use rewarm::weights::Source;
use serde_json::{Map, json};

use super::Options;
use super::arguments::Arguments;
use crate::flags::StoreFlags;

const CONNECTOR_FLAG: &str = "kv-transfer-config";
/// With this, vLLM sets up its own connector in place of any other.
const OFFLOADING_FLAG: &str = "kv-offloading-size";
/// With any of these, the user has chosen how the weights are loaded.
const LOADER_FLAGS: [&str; 6] = [
    "load-format",
    "model-loader-extra-config",
    "model-share-config",
    "download-dir",
    "ignore-patterns",
    "weight-transfer-config",
];
/// Unless this is set, vLLM kills its engine at once, with blocks still on their way to the disk.
const WORKER_TIMEOUT: &str = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS";

pub struct Launch {
    pub command: Command,
    /// The weights that vLLM will ask the store for, if that is known.
    pub weights: Option<Source>,
    /// What vLLM will call the model in its configuration.
    pub model: Option<String>,
}

pub fn find_vllm() -> anyhow::Result<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders).map(|it| it.join("vllm")).find(|it| it.is_file());
    found.context("there is no `vllm` on the PATH: install vLLM and rewarm in one environment")
}

fn connector_config(flags: &StoreFlags) -> anyhow::Result<String> {
    // A command line is public, and vLLM logs it, so a URL with a password goes by the environment.
    let mut extra: Map<_, _> = flags
        .given()
        .filter(|(name, _)| *name != "remote")
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    if !flags.dir.is_empty() {
        extra.insert("dir".into(), serde_json::to_value(&flags.dir).context("--dir")?);
    }
    let config = json!({
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": "rewarm.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    });
    Ok(config.to_string())
}

/// Has vLLM load the weights through the store.
fn load_weights(settings: &Settings, arguments: &mut Arguments) -> anyhow::Result<Option<Source>> {
    let is_ours = arguments.value("load-format").is_some_and(|format| format == "rewarm");
    let chosen = &LOADER_FLAGS[usize::from(is_ours)..];
    let hides_us = |names: String| !names.split(',').any(|name| name == "rewarm");
    if std::env::var("VLLM_PLUGINS").is_ok_and(hides_us)
        || chosen.iter().any(|flag| arguments.sets(flag))
    {
        return Ok(None);
    }
    let location = arguments.words[0].to_string_lossy().into_owned();
    let mut source =
        Source { location, revision: arguments.value("revision"), prefers_consolidated: true };
    if source.is_in_bucket() {
        // Given the URL itself, vLLM would insist on Run:ai's loader.
        let mut folder = source.copy_companions(&settings.dirs[0]);
        if folder.is_err() {
            let scratch = tempfile::TempDir::with_prefix("rewarm-")?;
            folder = source.copy_companions(scratch.path()).inspect(|_| _ = scratch.keep());
        }
        let folder = folder?;
        let extra = json!({"source": source.location, "source_of": folder.to_string_lossy()});
        arguments.words[0] = folder.into();
        arguments.replace("model-loader-extra-config", extra.to_string());
        if !arguments.sets("served-model-name") {
            arguments.replace("served-model-name", &source.location);
        }
    } else if ["s3://", "gs://", "az://"].iter().any(|scheme| arguments.mentions(scheme)) {
        // A bucket that is named some other way is left to vLLM, which refuses our format for it.
        return Ok(None);
    } else {
        source.location = arguments.model().unwrap_or_default();
    }
    if !is_ours {
        arguments.replace("load-format", "rewarm");
    }
    Ok(Some(source).filter(|source| !source.location.is_empty()))
}

pub fn prepare(
    options: &Options,
    settings: &Settings,
    mut arguments: Arguments,
) -> anyhow::Result<Launch> {
    let (flags, patience) = (&options.store, options.grace(&arguments) / 2);
    let patience_seconds = patience.max(Duration::from_secs(1)).as_secs().to_string();
    let weights = load_weights(settings, &mut arguments)?;
    // With no proxy, it is vLLM that has to finish the requests in flight.
    if options.keeper.is_none() && !arguments.sets("shutdown-timeout") {
        arguments.replace("shutdown-timeout", &patience_seconds);
    }
    let mut command = Command::new("vllm");
    command.arg("serve").args(&arguments.words);
    command.envs(flags.given().map(|(name, value)| (Settings::variable(name), value)));
    if std::env::var_os(WORKER_TIMEOUT).is_none() {
        command.env(WORKER_TIMEOUT, patience_seconds);
    }
    match [CONNECTOR_FLAG, OFFLOADING_FLAG].into_iter().find(|flag| arguments.sets(flag)) {
        None => _ = command.arg(format!("--{CONNECTOR_FLAG}")).arg(connector_config(flags)?),
        Some(flag) => {
            if !arguments.mentions("rewarm.vllm") {
                tracing::warn!(
                    "your --{flag} is kept, and it does not name rewarm.vllm: no KV is kept"
                );
            }
            if !flags.dir.is_empty() {
                command.env(
                    Settings::variable("dir"),
                    std::env::join_paths(&flags.dir).context("--dir")?,
                );
            }
        }
    }
    Ok(Launch { command, weights, model: arguments.model() })
}
