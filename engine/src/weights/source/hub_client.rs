//! The requests that are made of the Hugging Face Hub.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::stream;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LOCATION, RANGE};
use reqwest::{Method, Response, StatusCode, Url};
use serde::{Deserialize, Serialize};

use super::network::{Network, Refusal, promptly, receive};
use super::{Reader, failure, hub};
use crate::io::backend::cloud::variable;
use crate::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const MAX_REDIRECTS: usize = 8;
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// With a redirect to a large file, the hub says what it will be.
const LINKED_SIZE: &str = "x-linked-size";
const LINKED_ETAG: &str = "x-linked-etag";

/// One file of a commit.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub size_bytes: u64,
    pub sha256: Option<String>,
}

/// The way to one model.
pub struct Client {
    pub endpoint: Url,
    pub is_offline: bool,
    id: String,
    token: Option<String>,
    http: reqwest::Client,
    network: Network,
}

pub struct HubFile {
    pub label: String,
    client: Arc<Client>,
    url: Url,
    size_bytes: u64,
    /// Where the hub last sent us. It limits requests, and its content network does not.
    shortcut: Mutex<Option<Url>>,
}

fn token() -> Option<String> {
    let path =
        || variable("HF_TOKEN_PATH").map(Into::into).or_else(|| Some(hub::home()?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(path()?).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// A signed URL is a credential, so the text has none.
fn broken(error: reqwest::Error) -> Refusal {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let root = causes.last().map(ToString::to_string).unwrap_or_default();
    Refusal::Passing(format!("the hub cannot be reached: {root}"))
}

fn refusal(status: StatusCode) -> Refusal {
    match status.as_u16() {
        401 | 403 | 404 => Refusal::Final(format!(
            "it is no local path, and the hub answered {status}: check the name and the revision, \
             and set HF_TOKEN if the model is private or gated"
        )),
        408 | 429 | 500.. => Refusal::Busy(format!("the hub answered {status}")),
        _ => Refusal::Final(format!("the hub answered {status}")),
    }
}

fn header(response: &Response, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

impl Client {
    pub fn new(id: &str, is_offline: bool) -> Result<Arc<Self>> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or(DEFAULT_ENDPOINT.into());
        let endpoint = Url::parse(&endpoint)
            .ok()
            .filter(|url| url.scheme().starts_with("http") && url.has_host());
        let endpoint =
            endpoint.ok_or_else(|| Error::Invalid("HF_ENDPOINT is not an http(s) URL".into()))?;
        crate::io::backend::choose_cryptography();
        // HTTP/2 would put every range on one connection.
        let builder = reqwest::Client::builder().http1_only();
        let builder = builder.user_agent(concat!("rewarm/", env!("CARGO_PKG_VERSION")));
        let http = builder.redirect(reqwest::redirect::Policy::none()).build();
        let (http, network) = (http.map_err(|cause| failure(id, cause))?, Network::start(id)?);
        Ok(Arc::new(Self { endpoint, is_offline, id: id.into(), token: token(), http, network }))
    }

    fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("it has a host").pop_if_empty().extend(parts);
        url
    }

    fn file_url(&self, commit: &str, name: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", commit]).chain(name.split('/')))
    }

    /// Follows redirects, and shows the token to the hub alone.
    async fn send(
        &self,
        method: Method,
        mut url: Url,
        range: Option<&str>,
    ) -> Result<Response, Refusal> {
        if self.is_offline {
            return Err(Refusal::Final("it is not cached, and HF_HUB_OFFLINE is set".into()));
        }
        for _ in 0..MAX_REDIRECTS {
            let mut request = self.http.request(method.clone(), url.clone());
            if let Some(token) =
                self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin())
            {
                request = request.bearer_auth(token);
            }
            if let Some(range) = range {
                request = request.header(RANGE, range);
            }
            let response = promptly(request.send()).await?.map_err(broken)?;
            let status = response.status();
            let is_described = method == Method::HEAD && header(&response, LINKED_SIZE).is_some();
            match header(&response, LOCATION).and_then(|location| url.join(location).ok()) {
                _ if status.is_success() || status.is_redirection() && is_described => {
                    return Ok(response);
                }
                Some(next) if status.is_redirection() => url = next,
                _ => return Err(refusal(status)),
            }
        }
        Err(Refusal::Final("the hub redirects without end".into()))
    }

    /// The commit that `revision` names now, and the names of its files.
    pub fn commit(&self, revision: &str) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        #[derive(Deserialize)]
        struct Answer {
            sha: String,
            siblings: Vec<Sibling>,
        }
        let url = self.url(
            ["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]),
        );
        let answer: Answer = self.network.insist(&self.id, async |_| {
            let (mut response, mut text) =
                (self.send(Method::GET, url.clone(), None).await?, vec![]);
            while text.len() < MAX_ANSWER_BYTES
                && let Some(chunk) = promptly(response.chunk()).await?.map_err(broken)?
            {
                text.extend_from_slice(&chunk);
            }
            let garbled = |cause| Refusal::Final(format!("the hub's answer is garbled: {cause}"));
            serde_json::from_slice(&text).map_err(garbled)
        })?;
        Ok((answer.sha, answer.siblings.into_iter().map(|file| file.rfilename).collect()))
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Entry> {
        self.network.insist(&format!("{}/{name}", self.id), async |_| {
            let response = self.send(Method::HEAD, self.file_url(commit, name), None).await?;
            let size = header(&response, LINKED_SIZE).or(header(&response, CONTENT_LENGTH));
            let size_bytes = size.and_then(|size| size.parse().ok());
            let size_bytes =
                size_bytes.ok_or(Refusal::Final("the hub gave no size for it".into()))?;
            // The hub tags a large file with its SHA-256. Other servers' tags mean nothing.
            let is_hub = response.url().origin() == self.endpoint.origin();
            let tag = header(&response, LINKED_ETAG).or(header(&response, ETAG)).filter(|_| is_hub);
            let tag = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"').to_owned());
            let sha256 = tag.filter(|tag| blake3::Hash::from_hex(tag).is_ok());
            Ok(Entry { name: name.into(), size_bytes, sha256 })
        })
    }
}

impl HubFile {
    pub fn new(client: &Arc<Client>, commit: &str, entry: &Entry) -> Self {
        Self {
            label: format!("{}/{}", client.id, entry.name),
            client: client.clone(),
            url: client.file_url(commit, &entry.name),
            size_bytes: entry.size_bytes,
            shortcut: Mutex::default(),
        }
    }

    async fn ask(&self, range: &str) -> Result<Response, Refusal> {
        let shortcut = self.shortcut.lock().clone().filter(|url| *url != self.url);
        // It expires after a while.
        if let Some(url) = shortcut
            && let Ok(response) = self.client.send(Method::GET, url, Some(range)).await
        {
            return Ok(response);
        }
        let response = self.client.send(Method::GET, self.url.clone(), Some(range)).await?;
        *self.shortcut.lock() = Some(response.url().clone());
        Ok(response)
    }
}

impl Reader for HubFile {
    fn read_unless(&self, abandoned: &AtomicBool, offset: u64, out: &mut [u8]) -> Result<()> {
        self.client.network.insist_unless(abandoned, &self.label, async |filled| {
            let (first, end) = (offset + *filled as u64, offset + out.len() as u64);
            if first == end {
                return Ok(());
            }
            let response = self.ask(&format!("bytes={first}-{}", end - 1)).await?;
            let is_asked = match header(&response, CONTENT_RANGE) {
                Some(range) => range == format!("bytes {first}-{}/{}", end - 1, self.size_bytes),
                None => (first, end) == (0, self.size_bytes),
            };
            if !is_asked {
                return Err(Refusal::Final("the server sent another range than was asked".into()));
            }
            let chunks = stream::try_unfold(response, async |mut response| {
                Ok(response.chunk().await.map_err(broken)?.map(|chunk| (chunk, response)))
            });
            receive(chunks, out, filled).await
        })
    }
}
