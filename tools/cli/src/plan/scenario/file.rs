//! A plan's TOML file. `docs/plan.md` says what each key means.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::input::{Amount, Bytes, Rate, Seconds, Share, from_text};
use crate::plan::traffic::{DateOrder, DecimalMark, Hours, Offset, Unit};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub title: Option<String>,
    pub sla: Sla,
    pub traffic: Traffic,
    pub prices: Prices,
    #[serde(default)]
    pub measurements: Measurements,
    #[serde(default)]
    pub replica: Replica,
    #[serde(default)]
    pub wake: Wake,
    #[serde(default)]
    pub cache: Cache,
    #[serde(default)]
    pub scaling: Scaling,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sla {
    pub first_token: Seconds,
    #[serde(deserialize_with = "from_text")]
    pub percentile: Percentile,
    #[serde(default)]
    pub output_tokens_per_second: Amount,
    #[serde(default)]
    pub concurrency: u32,
}

/// A share of requests, from a half to all.
pub struct Percentile(pub f64);

impl FromStr for Percentile {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percent = text.trim_start_matches(['p', 'P']).trim_end_matches(['%', ' ']).parse();
        let percent = percent.ok().filter(|percent: &f64| (50.0..=100.0).contains(percent));
        let help = || format!("{text} is not a percentile from 50 to 100: write it like 99.9");
        percent.map(|percent| Self(percent / 100.0)).ok_or_else(help)
    }
}

fn some_text<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    from_text(deserializer).map(Some)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Traffic {
    pub csv: Option<Spanned<PathBuf>>,
    pub trace: Option<Spanned<PathBuf>>,
    #[serde(default)]
    pub forecast: bool,
    pub column: Option<String>,
    #[serde(default, deserialize_with = "some_text")]
    pub unit: Option<Unit>,
    pub dates: Option<DateOrder>,
    pub decimal: Option<DecimalMark>,
    #[serde(default, deserialize_with = "some_text")]
    pub utc_offset: Option<Offset>,
    #[serde(default, deserialize_with = "some_text")]
    pub during: Option<Hours>,
    pub prompt_tokens: Option<Amount>,
    pub output_tokens: Option<Amount>,
    #[serde(default)]
    pub sweep: Vec<Share>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    pub currency: Option<String>,
    pub gpu_hour: Amount,
    pub reserved_gpu_hour: Option<Amount>,
    pub spot_gpu_hour: Option<Amount>,
    pub kwh: Option<Amount>,
    pub storage_gb_month: Option<Amount>,
    pub network_gb: Option<Amount>,
    pub support_gpu_hour: Option<Amount>,
    pub operations_year: Option<Amount>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measurements {
    pub files: Vec<Spanned<PathBuf>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replica {
    pub gpus: Option<NonZeroU16>,
    pub watts_per_gpu: Option<Amount>,
    pub weights: Option<Bytes>,
    pub concurrency: Option<NonZeroU16>,
    pub prefill_tokens_per_second: Option<Amount>,
    pub time_per_output_token: Option<Seconds>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wake {
    pub provision: Option<Seconds>,
    pub engine_start: Option<Seconds>,
    pub engine_start_with_rewarm: Option<Seconds>,
    pub source_rate: Option<Rate>,
    pub remote_rate: Option<Rate>,
    pub disk_rate: Option<Rate>,
    pub shared_bandwidth: Option<Rate>,
    pub keeps_disks: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cache {
    pub kv_per_token: Option<Bytes>,
    pub gpu_size: Option<Bytes>,
    pub store_size: Option<Bytes>,
    pub gpu_hit_rate: Option<Share>,
    pub store_hit_rate: Option<Share>,
    pub restore_rate: Option<Rate>,
    pub warm_up: Option<Seconds>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scaling {
    #[serde(default, deserialize_with = "some_text")]
    pub business_hours: Option<Hours>,
    pub prewarm: Option<Seconds>,
    pub scheduled_replicas: Option<u16>,
    pub cool_down: Option<Seconds>,
    pub base_replicas: Option<NonZeroU16>,
    pub max_replicas: Option<NonZeroU16>,
    pub spot_lifetime: Option<Seconds>,
}
