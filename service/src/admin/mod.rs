//! The admin server: metrics, health and status for anyone who can reach it, and controls for this machine.

mod controls;
mod guard;
mod json;
mod readiness;
mod status;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, patch, post, put};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use steadfast::{Control, Downstream, Monitor};
use tokio::net::TcpListener;

use crate::ServiceError;
use crate::service::Member;

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) enum Listen {
    At(SocketAddr),
    On(std::net::TcpListener),
}

/// What the server shows and steers.
#[derive(Default)]
pub(crate) struct Fleet {
    consumers: Vec<Handles>,
    downstreams: BTreeMap<String, Downstream>,
}

struct Handles {
    name: String,
    monitor: Monitor,
    control: Control,
}

impl Fleet {
    pub fn new(members: &[Member], downstreams: BTreeMap<String, Downstream>) -> Self {
        let consumers = members.iter().map(|Member { name, runner }| Handles {
            name: name.clone(),
            monitor: runner.monitor(),
            control: runner.control(),
        });
        Self { consumers: consumers.collect(), downstreams }
    }
}

pub(crate) struct Admin {
    listener: TcpListener,
    address: SocketAddr,
    metrics: &'static PrometheusHandle,
    fleet: Fleet,
}

impl Admin {
    /// Must come before the consumers run: they register their metrics once, with the recorder that they find.
    pub async fn bind(listen: Listen, fleet: Fleet) -> Result<Self, ServiceError> {
        static RECORDER: OnceLock<Option<PrometheusHandle>> = OnceLock::new();
        let recorder = RECORDER.get_or_init(|| PrometheusBuilder::new().install_recorder().ok());
        let metrics = recorder.as_ref().ok_or(ServiceError::Recorder)?;
        let listener = match listen {
            Listen::At(address) => {
                TcpListener::bind(address).await.map_err(|error| ServiceError::Listen { address, error })?
            }
            Listen::On(socket) => socket
                .set_nonblocking(true)
                .and_then(|()| TcpListener::from_std(socket))
                .map_err(ServiceError::Socket)?,
        };
        let address = listener.local_addr().map_err(ServiceError::Socket)?;
        tracing::info!("serving /status, /metrics, /healthz and /readyz at http://{address}");
        Ok(Self { listener, address, metrics, fleet })
    }

    pub async fn serve(self) {
        let Self { listener, address, metrics, fleet } = self;
        let controls = Router::new()
            .route("/downstreams/{name}", patch(controls::change_downstream))
            .route("/consumers/{name}/tenants", put(controls::set_tenant_limits))
            .route("/consumers/{name}/held-keys", get(controls::held_keys))
            .route("/consumers/{name}/held-keys/release", post(controls::release))
            .route_layer(from_fn_with_state(address, guard::controls));
        let routes = Router::new()
            .route("/metrics", get(async || ([(CONTENT_TYPE, PROMETHEUS_TEXT)], metrics.render())))
            // A restart cures no outage, and a consumer's fatal error ends the process, so to answer is to be alive.
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness::show))
            .route("/status", get(status::show).route_layer(from_fn_with_state(address, guard::status)))
            .merge(controls)
            .fallback(async || (StatusCode::NOT_FOUND, "not found; try /status, /metrics, /healthz or /readyz\n"))
            .with_state(Arc::new(fleet));
        tokio::select! {
            _ = axum::serve(listener, routes) => {}
            () = upkeep(metrics) => {}
        }
    }
}

/// Without it, histograms that handlers record would grow until the next scrape.
async fn upkeep(metrics: &PrometheusHandle) {
    loop {
        tokio::time::sleep(UPKEEP_INTERVAL).await;
        metrics.run_upkeep();
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    /// The socket is on loopback all the same; the server is only told otherwise.
    #[tokio::test]
    async fn off_loopback_the_controls_are_refused_and_the_rest_is_served() {
        for told in ["0.0.0.0:9464", "[::]:9464", "192.0.2.7:9464"] {
            let admin = Admin::bind(Listen::At("127.0.0.1:0".parse().unwrap()), Fleet::default()).await.unwrap();
            let address = admin.address;
            tokio::spawn(Admin { address: told.parse().unwrap(), ..admin }.serve());
            let ask = async |request: &str, host: &str| {
                let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
                let request = format!("{request} HTTP/1.0\r\nhost: {host}\r\ncontent-type: application/json\r\n\r\n");
                stream.write_all(request.as_bytes()).await.unwrap();
                stream.read_to_string(&mut answer).await.unwrap();
                answer
            };
            for request in [
                "PATCH /downstreams/a",
                "PUT /consumers/a/tenants",
                "GET /consumers/a/held-keys",
                "POST /consumers/a/held-keys/release",
            ] {
                let answer = ask(request, "localhost").await;
                assert!(answer.starts_with("HTTP/1.0 403") && answer.contains("admin.listen"), "{answer}");
            }
            for request in ["GET /status", "GET /metrics", "GET /healthz", "GET /readyz"] {
                assert!(ask(request, "billing.test").await.starts_with("HTTP/1.0 200"), "{request}");
            }
        }
    }
}
