//! AWS's shared files, which the S3 client does not read itself.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::{Certificate, ClientOptions, CredentialProvider};
use parking_lot::Mutex;
use serde::Deserialize;

use super::cloud::variable;

/// Temporary keys last at least 15 minutes, and helpers renew them 5 before their end.
const REFRESH: Duration = Duration::from_secs(120);
const HELPER_PATIENCE: Duration = Duration::from_secs(20);

/// One profile's settings, from both files.
struct Profile {
    name: String,
    values: BTreeMap<String, String>,
}

impl Profile {
    fn read(name: &str) -> Result<Self, String> {
        let in_config = if name == "default" { name.into() } else { format!("profile {name}") };
        let mut values = BTreeMap::new();
        for (setting, file, section) in [
            ("AWS_CONFIG_FILE", ".aws/config", &*in_config),
            ("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials", name),
        ] {
            let path = variable(setting)
                .map(PathBuf::from)
                .or(std::env::home_dir().map(|home| home.join(file)));
            let Some(path) = path.filter(|path| path.is_file()) else { continue };
            let verbatim = ini::ParseOption {
                enabled_quote: false,
                enabled_escape: false,
                ..Default::default()
            };
            let parsed = ini::Ini::load_from_file_opt(&path, verbatim);
            let parsed = parsed.map_err(|why| format!("cannot read {}: {why}", path.display()))?;
            let found = parsed.section_all(Some(section)).flat_map(|section| section.iter());
            values.extend(found.map(|(key, value)| (key.to_lowercase(), value.to_owned())));
        }
        Ok(Self { name: name.into(), values })
    }

    fn get(&self, key: &str) -> Option<String> {
        self.values.get(key).filter(|value| !value.is_empty()).cloned()
    }

    /// The program that prints its keys. Single sign-on and chained roles are left to AWS's own.
    fn helper(&self) -> Option<Command> {
        if ["sso_session", "sso_start_url", "role_arn", "login_session"]
            .iter()
            .any(|key| self.get(key).is_some())
        {
            let mut aws = Command::new("aws");
            aws.args([
                "configure",
                "export-credentials",
                "--format",
                "process",
                "--profile",
                &self.name,
            ]);
            return Some(aws);
        }
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(self.get("credential_process")?);
        Some(shell)
    }

    fn keys(&self) -> Result<AwsCredential, String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Printed {
            access_key_id: String,
            secret_access_key: String,
            session_token: Option<String>,
        }
        let failed =
            |why: &str| format!("the AWS profile {:?} gives no credentials: {why}", self.name);
        let Some(mut helper) = self.helper() else {
            let pair = self.get("aws_access_key_id").zip(self.get("aws_secret_access_key"));
            let (key_id, secret_key) = pair.ok_or_else(|| failed("a key is missing"))?;
            return Ok(AwsCredential { key_id, secret_key, token: self.get("aws_session_token") });
        };
        let output = run(&mut helper)
            .map_err(|why| failed(&format!("cannot run {:?}: {why}", helper.get_program())))?;
        let keys: Printed = serde_json::from_slice(&output.stdout)
            .map_err(|_| failed(&format!("its helper printed none ({})", output.status)))?;
        Ok(AwsCredential {
            key_id: keys.access_key_id,
            secret_key: keys.secret_access_key,
            token: keys.session_token,
        })
    }
}

/// Runs a helper, whose few lines fit its pipe, and kills it at a deadline.
fn run(helper: &mut Command) -> std::io::Result<Output> {
    let mut child =
        helper.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > HELPER_PATIENCE {
            child.kill().and_then(|()| child.wait())?;
            return Err(std::io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    child.wait_with_output()
}

type Dated = (Instant, Arc<AwsCredential>);

/// A profile's keys, read again now and then, so that rotated ones are picked up.
#[derive(Debug)]
struct Rotating {
    profile: String,
    cached: Arc<Mutex<Option<Dated>>>,
}

#[async_trait::async_trait]
impl CredentialProvider for Rotating {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let (profile, cached) = (self.profile.clone(), self.cached.clone());
        let fetch = move || {
            let mut cached = cached.lock();
            let old = cached.clone();
            if let Some((_, keys)) = old.as_ref().filter(|(at, _)| at.elapsed() < REFRESH) {
                return Ok(keys.clone());
            }
            // The old keys may well work until the next try.
            let read = Profile::read(&profile).and_then(|profile| profile.keys()).map(Arc::new);
            let keys = read.or_else(|why| old.map(|(_, keys)| keys).ok_or(why))?;
            Ok(cached.insert((Instant::now(), keys)).1.clone())
        };
        let keys: Result<_, String> = tokio::task::spawn_blocking(fetch).await?;
        keys.map_err(|why| object_store::Error::Generic { store: "S3", source: why.into() })
    }
}

/// The environment's settings, completed from the profile as AWS's own tools do.
pub fn builder(mut options: ClientOptions) -> Result<AmazonS3Builder, String> {
    let named = variable("AWS_PROFILE");
    let profile = Profile::read(named.as_deref().unwrap_or("default"))?;
    let mut builder = AmazonS3Builder::from_env();
    let has = |builder: &AmazonS3Builder, key| builder.get_config_value(&key).is_some();
    if named.is_some() && profile.values.is_empty() {
        return Err(format!("AWS_PROFILE names {:?}, which ~/.aws does not have", profile.name));
    }
    let mut inherited = vec![(Key::Region, "region"), (Key::Endpoint, "endpoint_url")];
    if !has(&builder, Key::AccessKeyId) && !has(&builder, Key::WebIdentityTokenFile) {
        if profile.get("web_identity_token_file").is_some() {
            inherited.extend([
                (Key::WebIdentityTokenFile, "web_identity_token_file"),
                (Key::RoleArn, "role_arn"),
            ]);
        } else if profile.helper().is_some() || profile.get("aws_access_key_id").is_some() {
            let keys = Rotating { profile: profile.name.clone(), cached: Arc::default() };
            builder = builder.with_credentials(Arc::new(keys));
        } else if metadata_is_off() {
            return Err("there are no AWS credentials: set AWS_ACCESS_KEY_ID or AWS_PROFILE".into());
        }
    }
    for (key, name) in inherited {
        if let Some(value) = profile.get(name).filter(|_| !has(&builder, key)) {
            builder = builder.with_config(key, value);
        }
    }
    if let Some(path) = variable("AWS_CA_BUNDLE").or(profile.get("ca_bundle")) {
        let unreadable =
            |why: &dyn std::fmt::Display| format!("cannot read the CA bundle {path}: {why}");
        let pem = std::fs::read(&path).map_err(|why| unreadable(&why))?;
        let certificates = Certificate::from_pem_bundle(&pem).map_err(|why| unreadable(&why))?;
        options = certificates.into_iter().fold(options, ClientOptions::with_root_certificate);
    }
    let endpoint = variable("AWS_ENDPOINT_URL_S3").or(builder.get_config_value(&Key::Endpoint));
    if endpoint.as_deref().is_some_and(|at| !url::Url::parse(at).is_ok_and(|at| at.has_host())) {
        return Err("the S3 endpoint must be a URL that starts with https:// or http://".into());
    }
    let is_plain = endpoint.is_some_and(|at| at.starts_with("http://"));
    // Hashing each upload for its signature would cost more than encoding it; TLS covers it, and
    // every reader checks it.
    Ok(builder.with_unsigned_payload(true).with_client_options(options.with_allow_http(is_plain)))
}

/// Whether the client would fall back to the instance's metadata address, which the user forbids.
fn metadata_is_off() -> bool {
    let is_true = |name| variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let in_container =
        ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"];
    is_true("AWS_EC2_METADATA_DISABLED")
        && !is_true("AWS_SKIP_SIGNATURE")
        && !in_container.iter().any(|name| variable(name).is_some())
}
