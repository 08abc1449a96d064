//! The socket that vLLM's flags name, and the clients' connections to it.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::Proxy;
use super::stall::{Stall, Watched};
use super::tls::Tls;
use crate::serve::arguments::Arguments;

/// These two are vLLM's own.
const BACKLOG: u32 = 2048;
const MAX_HEADERS: usize = 256;
/// Accepting fails when descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For the last bytes of answers that vLLM has finished.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);

trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, String),
}

pub struct Connections {
    pub url: String,
    accepting: JoinHandle<()>,
    /// Each connection holds a receiver.
    closing: watch::Sender<()>,
}

fn bind_tcp(arguments: &Arguments) -> anyhow::Result<TcpListener> {
    let host = arguments.value("host").unwrap_or("0.0.0.0".into());
    let port = arguments.value("port").unwrap_or("8000".into());
    let port: u16 = port.trim().parse().with_context(|| format!("--port {port:?}"))?;
    let bind = || {
        // As in vLLM, only an IPv6 address means IPv6.
        let is_wanted = |it: &SocketAddr| it.is_ipv6() == host.parse::<Ipv6Addr>().is_ok();
        let address = (&*host, port).to_socket_addrs()?.find(is_wanted);
        let address = address.ok_or(ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() }?;
        socket.set_reuseaddr(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {host}, port {port}"))
}

fn bind_unix(path: &str) -> anyhow::Result<UnixListener> {
    let is_socket = std::fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    let connect = || std::os::unix::net::UnixStream::connect(path);
    if is_socket && connect().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        // A killed server left it.
        std::fs::remove_file(path).with_context(|| format!("cannot replace {path}"))?;
    }
    UnixListener::bind(path).with_context(|| format!("cannot listen on {path}"))
}

impl Listener {
    async fn accept(&self) -> std::io::Result<Box<dyn Stream>> {
        Ok(match self {
            Self::Unix(listener, _) => Box::new(listener.accept().await?.0),
            Self::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                Box::new(stream)
            }
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = std::fs::remove_file(path);
        }
    }
}

pub fn listen(proxy: &'static Proxy, arguments: &Arguments) -> anyhow::Result<Connections> {
    let mut tls = Tls::read(arguments)?;
    let (url, listener) = match arguments.value("uds") {
        Some(path) => (format!("unix:{path}"), Listener::Unix(bind_unix(&path)?, path)),
        None => {
            let (listener, scheme) =
                (bind_tcp(arguments)?, if tls.is_some() { "https" } else { "http" });
            (format!("{scheme}://{}", listener.local_addr()?), Listener::Tcp(listener))
        }
    };
    // A load balancer that reuses connections needs them to outlast its own idle timeout.
    let keep_alive =
        std::env::var("VLLM_HTTP_TIMEOUT_KEEP_ALIVE").ok().and_then(|it| it.parse::<u32>().ok());
    let keep_alive = Duration::from_secs(keep_alive.unwrap_or(0).into()).max(proxy.client_timeout);
    let (closing, closed) = watch::channel(());
    let accepting = tokio::spawn(async move {
        loop {
            let Ok(stream) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let stream = Box::new(Watched(stream, Stall::new(proxy.client_timeout)));
            let tls = tls.as_mut().map(Tls::current);
            tokio::spawn(attend(proxy, stream, tls, keep_alive, closed.clone()));
        }
    });
    Ok(Connections { url, accepting, closing })
}

async fn attend(
    proxy: &'static Proxy,
    mut stream: Box<dyn Stream>,
    tls: Option<TlsAcceptor>,
    keep_alive: Duration,
    mut closed: watch::Receiver<()>,
) {
    if let Some(tls) = tls {
        let Ok(Ok(secure)) = timeout(proxy.client_timeout, tls.accept(stream)).await else {
            return;
        };
        stream = Box::new(secure);
    }
    let service = service_fn(|request| async { Ok::<_, Infallible>(proxy.answer(request).await) });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(keep_alive).max_headers(MAX_HEADERS);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = closed.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

impl Connections {
    pub async fn close(self, deadline: Instant) {
        self.accepting.abort();
        let _ = self.accepting.await;
        self.closing.send_replace(());
        let _ =
            timeout_at(deadline.min(Instant::now() + CLOSE_PATIENCE), self.closing.closed()).await;
    }
}
