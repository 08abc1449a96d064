//! The settings of vLLM's HTTP server that the proxy has to apply while vLLM is stopped.

use anyhow::{Context, bail};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderValue};

use crate::serve::arguments::Arguments;

/// With these, requests reach vLLM by other ways than its one HTTP socket.
const REFUSED: [&str; 3] = ["headless", "grpc", "data-parallel-multi-port-external-lb"];
/// With this, vLLM has requests that no connection waits for. Only its metrics show them.
const RESPONSES: &str = "VLLM_ENABLE_RESPONSES_API_STORE";

pub struct Frontend {
    keys: Vec<String>,
    root_path: String,
    pub model: String,
    pub served_names: Vec<String>,
    pub cors: Cors,
}

pub struct Cors {
    pub origins: Vec<String>,
    pub methods: Vec<String>,
    pub headers: Vec<String>,
    pub allows_credentials: bool,
}

impl Frontend {
    pub fn read(arguments: &Arguments) -> anyhow::Result<Self> {
        let refused = REFUSED.into_iter().find(|flag| arguments.is_on(flag));
        if let Some(flag) = refused.or(arguments.value("grpc-port").map(|_| "grpc-port")) {
            bail!("--idle-timeout cannot see the requests of --{flag}: leave out one of the two");
        }
        if arguments.value("nnodes").is_some_and(|count| count != "1") {
            bail!("--idle-timeout cannot start vLLM on other hosts: leave it out, or --nnodes");
        }
        let has_background = std::env::var(RESPONSES).is_ok_and(|it| it.trim() == "1");
        if has_background && arguments.is_on("disable-log-stats") {
            bail!(
                "--disable-log-stats hides {RESPONSES}'s background responses from --idle-timeout, \
                 which would cut them off: leave out one of the three"
            );
        }
        let model = arguments.model().context("name a model: rewarm serve MODEL [vLLM's flags]")?;
        let from_environment = || std::env::var("VLLM_API_KEY").ok().filter(|key| !key.is_empty());
        let json_list = |flag, default: &str| {
            serde_json::from_str(&arguments.value(flag).unwrap_or(default.into()))
                .with_context(|| format!("--{flag} takes a JSON list of strings"))
        };
        Ok(Self {
            keys: arguments.list("api-key").unwrap_or_else(|| Vec::from_iter(from_environment())),
            root_path: arguments.value("root-path").unwrap_or_default(),
            served_names: arguments.list("served-model-name").unwrap_or(vec![model.clone()]),
            model,
            cors: Cors {
                origins: json_list("allowed-origins", "[]")?,
                methods: json_list("allowed-methods", r#"["*"]"#)?,
                headers: json_list("allowed-headers", r#"["*"]"#)?,
                allows_credentials: arguments.is_on("allow-credentials"),
            },
        })
    }

    /// Whether a request has one of the keys, or needs none. Hashes compare in constant time.
    pub fn admits(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(AUTHORIZATION).and_then(|it| it.as_bytes().split_at_checked(7));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        let given = given.map(|(_, key)| blake3::hash(key));
        let matches = |key: &&String| given == Some(blake3::hash(key.as_bytes()));
        self.keys.is_empty() || self.keys.iter().filter(matches).count() > 0
    }

    /// What the proxy's own requests show to vLLM.
    pub fn authorization(&self) -> Option<HeaderValue> {
        self.keys.iter().find_map(|key| format!("Bearer {key}").try_into().ok())
    }

    /// The path that vLLM would route by, which it takes with or without `--root-path`.
    pub fn route<'a>(&self, path: &'a str) -> &'a str {
        let inner = path.strip_prefix(self.root_path.trim_end_matches('/'));
        inner
            .filter(|it| it.is_empty() || it.starts_with('/'))
            .unwrap_or(path)
            .trim_end_matches('/')
    }
}
