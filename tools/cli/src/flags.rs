//! The flags that several commands share.

use std::path::PathBuf;

use clap::Args;
use rewarm::{Settings, Store};

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub struct StoreFlags {
    /// The store's directory; repeat it for several drives [default: ~/.cache/rewarm]
    #[arg(long, value_name = "PATH")]
    pub dir: Vec<PathBuf>,
    /// The budget of each GPU's memory [default: off]
    #[arg(long, value_name = "SIZE")]
    hbm: Option<String>,
    /// The budget of host memory, such as 4GiB; 0 turns it off [default: an eighth]
    #[arg(long, value_name = "SIZE")]
    dram: Option<String>,
    /// The budget of all drives together; 0 turns them off [default: leave 20% free]
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// The store that hosts share: an s3://, gs://, az://, file:// or redis:// URL
    #[arg(long, value_name = "URL")]
    remote: Option<String>,
    /// Erase blocks older than this, such as 12h [default: never]
    #[arg(long, alias = "max_age", value_name = "TIME")]
    max_age: Option<String>,
    /// The most KV to write to the drives a day, such as 2TB or 0.3dwpd [default under vLLM: 1dwpd]
    #[arg(long, alias = "daily_writes", value_name = "SIZE")]
    daily_writes: Option<String>,
}

impl StoreFlags {
    /// The settings that were given, but for `dir`, as they were typed.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let values =
            [&self.hbm, &self.dram, &self.disk, &self.remote, &self.max_age, &self.daily_writes];
        let named = Settings::NAMES[1..].iter().zip(values);
        named.filter_map(|(&name, value)| Some((name, value.as_deref()?)))
    }

    pub fn settings(&self) -> rewarm::Result<Settings> {
        let mut settings = Settings { dirs: self.dir.clone(), ..Settings::default() };
        self.given().try_for_each(|(name, value)| settings.set(name, value))?;
        settings.resolve()
    }
}

#[derive(Args)]
pub struct Report {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub store: StoreFlags,
}

impl Report {
    /// A job that tends the remote needs no store on its host, unless it names one.
    pub fn open(&self) -> anyhow::Result<Store> {
        let settings = self.store.settings()?;
        let store = Store::inspect(&settings)?;
        if store.dirs()?.is_empty() {
            let variable = std::env::var_os(Settings::variable("dir")).unwrap_or_default();
            let missing = format!("there is no store in {}", settings.dirs[0].display());
            let is_named = !self.store.dir.is_empty() || !variable.is_empty();
            anyhow::ensure!(!is_named, "{missing}: to reach only the remote, name no dir");
            tracing::warn!("{missing}, so only the remote is reached: --dir names another store");
        }
        Ok(store)
    }
}
