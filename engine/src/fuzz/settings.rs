//! Settings as text. An input is `name=value`. Nothing is opened, and nothing is sent.

use crate::io::backend;
use crate::{Dtype, Settings, parse_size};

const PASSWORD: &str = "hunter2";

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "dir=~/cache",
        "hbm=4GiB",
        "dram= 1.5 gb",
        "disk=4294967296",
        "max_age=1h 30min",
        "max_age=5400.5",
        "daily_writes=0.3 DWPD",
        "daily_writes=2TB/day",
        "remote=s3://bucket/a%20prefix",
        "remote=file:///mnt/shared",
        "remote=rediss://user:hunter2@[::1]:6379/2",
        "dtype=torch.float8_e4m3fn",
    ];
    seeds.map(Vec::from).into()
}

pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Some((name, value)) = text.split_once('=') else { return false };
    if name == "dtype" {
        let same = |dtype: &Dtype| assert_eq!(dtype.to_string().parse().ok(), Some(*dtype));
        return value.parse().inspect(same).is_ok();
    }
    let mut settings = Settings::default();
    let resolved = settings.set(name, value).and_then(|()| settings.resolve());
    if let Some(bytes) = settings.hbm.or(settings.dram).or(settings.disk) {
        assert!(bytes < 1 << 62 && parse_size(&bytes.to_string()).is_ok());
    }
    match settings.remote.as_deref().map(backend::parse) {
        Some(Ok(url))
            if url.password() == Some(PASSWORD) && value.matches(PASSWORD).count() == 1 =>
        {
            assert!(!backend::public(&url).contains(&format!(":{PASSWORD}@")));
        }
        Some(Err(error)) => assert!(!error.to_string().contains(PASSWORD)),
        _ => {}
    }
    resolved.is_ok()
}
