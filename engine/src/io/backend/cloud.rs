//! Clients for S3, GCS and Azure, set up as each cloud's own tools are, and their errors in words.

use std::sync::Arc;
use std::time::Duration;

use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{BackoffConfig, ObjectStore, RetryConfig};
use url::Url;

use crate::{Error, Result};

/// A variable that is set and not empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The client's own default is ten tries over three minutes, which no request can wait for.
fn retries() -> RetryConfig {
    let (init_backoff, max_backoff) = (Duration::from_millis(50), Duration::from_millis(400));
    let backoff = BackoffConfig { init_backoff, max_backoff, base: 2.0 };
    RetryConfig { backoff, max_retries: 2, retry_timeout: Duration::from_secs(10) }
}

/// The store that an `s3://`, `gs://` or `az://` URL names, and the path within it. It has no
/// overall timeout: callers bound the time between bytes.
pub fn open(url: &str) -> Result<(Arc<dyn ObjectStore>, Path)> {
    super::choose_cryptography();
    let url = super::parse(url)?;
    let invalid = |why: String| Error::Invalid(format!("{}: {why}", super::public(&url)));
    let options = object_store::ClientOptions::new().with_timeout_disabled();
    let bucket = url.host_str().unwrap_or_default();
    let store = match url.scheme() {
        "s3" => {
            let builder = super::aws::builder(options).map_err(invalid)?;
            builder
                .with_bucket_name(bucket)
                .with_retry(retries())
                .build()
                .map(|s3| Arc::new(s3) as _)
        }
        "gs" => {
            let builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
            // Its endpoint is https unless the credentials or `GOOGLE_BASE_URL` name another.
            builder
                .with_client_options(options.with_allow_http(true))
                .with_retry(retries())
                .build()
                .map(|gcs| Arc::new(gcs) as _)
        }
        "az" => azure(options)
            .with_container_name(bucket)
            .with_retry(retries())
            .build()
            .map(|az| Arc::new(az) as _),
        other => return Err(invalid(format!("{other}:// is not an object store"))),
    };
    let path = Path::from_url_path(url.path()).map_err(|why| invalid(why.to_string()))?;
    Ok((store.map_err(|why| invalid(why.to_string()))?, path))
}

/// Adds the variables of Azure's command line to those that the client reads itself.
fn azure(options: object_store::ClientOptions) -> MicrosoftAzureBuilder {
    let mut builder = MicrosoftAzureBuilder::from_env();
    let connection = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let field = |name| {
        connection.split(';').find_map(|field| field.trim().strip_prefix(name)).map(str::to_owned)
    };
    for (key, value) in [
        (AzureConfigKey::AccountName, field("AccountName=").or(variable("AZURE_STORAGE_ACCOUNT"))),
        (AzureConfigKey::AccessKey, field("AccountKey=").or(variable("AZURE_STORAGE_KEY"))),
        (AzureConfigKey::SasKey, field("SharedAccessSignature=")),
        (AzureConfigKey::Endpoint, field("BlobEndpoint=")),
    ] {
        if let Some(value) = value {
            builder = builder.with_config(key, value);
        }
    }
    let is_plain = builder
        .get_config_value(&AzureConfigKey::Endpoint)
        .is_some_and(|at| at.starts_with("http://"));
    builder.with_client_options(options.with_allow_http(is_plain))
}

/// The code in a service's answer, such as `NoSuchBucket`.
pub(super) fn code(error: &object_store::Error) -> Option<String> {
    let text = error.to_string();
    let code = text.split_once("<Code>")?.1.split_once('<')?.0;
    (code.len() < 64 && code.bytes().all(|byte| byte.is_ascii_alphanumeric())).then(|| code.into())
}

/// The status of a service's answer, such as `503 Service Unavailable`.
pub fn status(error: &object_store::Error) -> Option<String> {
    error.to_string().split_once("status code: ")?.1.split(':').next().map(Into::into)
}

/// What went wrong, and what to check. The answer's body and the request's URL are left out, since
/// services echo tokens in the one and Azure signs the other.
pub fn explain(url: &str, error: &object_store::Error) -> String {
    let (text, status) = (error.to_string(), status(error));
    let (code, bucket) = (code(error), url.split('/').nth(2).unwrap_or_default());
    let advice = match code.as_deref().unwrap_or_default() {
        "NoSuchBucket" | "ContainerNotFound" => format!("the bucket {bucket:?} does not exist"),
        "InvalidAccessKeyId" => "the access key is not known: check the credentials".into(),
        "SignatureDoesNotMatch" | "AuthenticationFailed" => {
            "the secret key is wrong: check the credentials".into()
        }
        "ExpiredToken" | "InvalidToken" => "the credentials have expired".into(),
        "AuthorizationHeaderMalformed"
        | "PermanentRedirect"
        | "IllegalLocationConstraintException" => WRONG_REGION.into(),
        "SlowDown" | "ServerBusy" => "the service is throttling".into(),
        _ if text.contains("incorrectly configured region") => WRONG_REGION.into(),
        _ => match error {
            object_store::Error::NotFound { .. } => "it does not exist".into(),
            object_store::Error::PermissionDenied { .. }
            | object_store::Error::Unauthenticated { .. } => {
                "access is denied: check the credentials and what they may do".into()
            }
            _ if status.is_some() => "the service refused the request".into(),
            _ => unreachable_because(&text, error),
        },
    };
    let details: Vec<_> = status.into_iter().chain(code).collect();
    if details.is_empty() { advice } else { format!("{advice} ({})", details.join(", ")) }
}

const WRONG_REGION: &str = "the bucket is in another region: set AWS_REGION";

fn unreachable_because(text: &str, error: &object_store::Error) -> String {
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let root = causes.last().map(ToString::to_string).unwrap_or_default();
    let root = root.split(['?', '\n']).next().unwrap_or_default();
    match text.split(' ').find_map(|word| Url::parse(word).ok().filter(|url| url.has_host())) {
        Some(endpoint) => format!(
            "the endpoint {} does not answer: {root}",
            endpoint.origin().ascii_serialization()
        ),
        None => root.into(),
    }
}
