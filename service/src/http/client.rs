use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::{ClientConfig, RootCertStore};

/// Well under the default timeout of a call, so that a host that drops packets counts as unavailable.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Node, uvicorn and Apache close idle connections after 5 s, and a request that races with that is lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub(super) type Client = legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

pub(super) fn build(uses_tls: bool) -> Result<Client, String> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector =
        HttpsConnectorBuilder::new().with_tls_config(tls(uses_tls)?).https_or_http().enable_http1().wrap_connector(tcp);
    Ok(legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .build(connector))
}

fn tls(load_roots: bool) -> Result<ClientConfig, String> {
    // Named, because rustls panics over its default in a program that has two providers.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the AMQP client uses it too")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .map_err(|error| format!("cannot be used, because TLS could not be set up: {error}"))?;
    // Plain HTTP must work in an image that has no certificates.
    let builder = if load_roots {
        builder.with_native_roots().map_err(|_| {
            "is https, but no root certificates were found; install ca-certificates, or set SSL_CERT_FILE to a PEM file"
        })?
    } else {
        builder.with_root_certificates(RootCertStore::empty())
    };
    Ok(builder.with_no_client_auth())
}
