//! vLLM's `--ssl-*` flags. The proxy has to read requests, so it is the one that ends TLS.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail, ensure};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{CipherSuite, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::serve::arguments::Arguments;

/// The flags that vLLM must not apply too, each with the value that turns it off.
pub const FLAGS: [(&str, &str); 5] = [
    ("ssl-keyfile", "None"),
    ("ssl-certfile", "None"),
    ("ssl-ca-certs", "None"),
    ("ssl-ciphers", "None"),
    ("ssl-cert-reqs", "0"),
];
/// All of TLS 1.2's that rustls has, by their names in OpenSSL.
const CIPHERS: [(&str, CipherSuite); 6] = [
    ("ECDHE-ECDSA-AES128-GCM-SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-ECDSA-AES256-GCM-SHA384", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-ECDSA-CHACHA20-POLY1305", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("ECDHE-RSA-AES128-GCM-SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("ECDHE-RSA-AES256-GCM-SHA384", CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("ECDHE-RSA-CHACHA20-POLY1305", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];

pub struct Tls {
    arguments: Arguments,
    acceptor: TlsAcceptor,
    /// With `--enable-ssl-refresh`, the files and when they were last changed.
    watched: Vec<(String, Option<SystemTime>)>,
}

fn changed_at(path: &str) -> Option<SystemTime> {
    std::fs::metadata(path).and_then(|facts| facts.modified()).ok()
}

fn certificates(path: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = found.with_context(|| format!("cannot read certificates from {path}"))?;
    ensure!(!found.is_empty(), "{path} holds no PEM certificate");
    Ok(found)
}

fn provider(ciphers: Option<String>) -> anyhow::Result<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "the successor adds only post-quantum keys, and minutes to a build"
    )]
    let mut provider = ring::default_provider();
    let Some(ciphers) = ciphers else { return Ok(provider) };
    let is_named = |name: &str| ciphers.split([':', ',', ' ']).any(|it| it == name);
    if !CIPHERS.iter().any(|(name, _)| is_named(name)) {
        let names = CIPHERS.map(|(name, _)| name).join(", ");
        bail!("with --idle-timeout, --ssl-ciphers has to name some of {names}");
    }
    provider.cipher_suites.retain(|suite| {
        CIPHERS.iter().all(|&(name, known)| known != suite.suite() || is_named(name))
    });
    Ok(provider)
}

fn acceptor(arguments: &Arguments) -> anyhow::Result<TlsAcceptor> {
    let chain = arguments.value("ssl-certfile").context("TLS needs --ssl-certfile")?;
    let key = arguments.value("ssl-keyfile").unwrap_or(chain.clone());
    let provider = Arc::new(provider(arguments.value("ssl-ciphers"))?);
    let clients = match arguments.value("ssl-cert-reqs").as_deref().unwrap_or("0") {
        "0" => WebPkiClientVerifier::no_client_auth(),
        need @ ("1" | "2") => {
            let path =
                arguments.value("ssl-ca-certs").context("--ssl-cert-reqs needs --ssl-ca-certs")?;
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(&path)?);
            let verifier =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            if need == "1" { verifier.allow_unauthenticated() } else { verifier }.build()?
        }
        other => bail!("--ssl-cert-reqs is 0, 1 or 2, not {other:?}"),
    };
    std::fs::File::open(&key).with_context(|| format!("cannot read {key}"))?;
    // The parser's own message may quote the file.
    let secret = PrivateKeyDer::from_pem_file(&key).ok();
    let secret = secret.with_context(|| format!("{key} holds no unencrypted PEM private key"))?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_single_cert(certificates(&chain)?, secret)
        .with_context(|| format!("cannot use {chain} with {key}"))?;
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    Ok(Arc::new(config).into())
}

impl Tls {
    pub fn read(arguments: &Arguments) -> anyhow::Result<Option<Self>> {
        let files = FLAGS[..3].iter().filter_map(|(flag, _)| arguments.value(flag));
        let mut watched: Vec<_> = files.map(|path| (path.clone(), changed_at(&path))).collect();
        if ["ssl-certfile", "ssl-keyfile"].iter().all(|flag| arguments.value(flag).is_none()) {
            return Ok(None);
        }
        watched.retain(|_| arguments.is_on("enable-ssl-refresh"));
        Ok(Some(Self { acceptor: acceptor(arguments)?, arguments: arguments.clone(), watched }))
    }

    /// What accepts the next connection. Changed files that do not work leave the old ones in use.
    pub fn current(&mut self) -> TlsAcceptor {
        let mut has_changed = false;
        for (path, seen) in &mut self.watched {
            has_changed |= std::mem::replace(seen, changed_at(path)) != *seen;
        }
        match has_changed.then(|| acceptor(&self.arguments)) {
            Some(Ok(acceptor)) => self.acceptor = acceptor,
            Some(Err(error)) => tracing::warn!("the old certificate stays in use: {error:#}"),
            None => {}
        }
        self.acceptor.clone()
    }
}
