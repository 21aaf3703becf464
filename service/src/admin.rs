//! `/metrics`, `/healthz` and `/readyz`.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use steadfast::{BreakerState, Monitor, Phase, Status};
use tokio::net::TcpListener;

use crate::ServiceError;
use crate::text::printable;

const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Admin {
    listener: TcpListener,
    metrics: &'static PrometheusHandle,
    consumers: Arc<[(String, Monitor)]>,
}

impl Admin {
    /// Must come before the consumers run: they register their metrics once, with the recorder that they find.
    pub async fn bind(address: SocketAddr, consumers: Arc<[(String, Monitor)]>) -> Result<Self, ServiceError> {
        static RECORDER: OnceLock<Option<PrometheusHandle>> = OnceLock::new();
        let recorder = RECORDER.get_or_init(|| PrometheusBuilder::new().install_recorder().ok());
        let metrics = recorder.as_ref().ok_or(ServiceError::Recorder)?;
        let listener = TcpListener::bind(address).await.map_err(|error| ServiceError::Listen { address, error })?;
        let address = listener.local_addr().unwrap_or(address);
        tracing::info!("serving /metrics, /healthz and /readyz at http://{address}");
        Ok(Self { listener, metrics, consumers })
    }

    pub async fn serve(self) {
        let Self { listener, metrics, consumers } = self;
        let routes = Router::new()
            .route("/metrics", get(async || ([(CONTENT_TYPE, PROMETHEUS_TEXT)], metrics.render())))
            // A restart cures no outage, and a consumer's fatal error ends the process, so to answer is to be alive.
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(async move || readiness(&consumers)))
            .fallback(async || (StatusCode::NOT_FOUND, "not found; try /metrics, /healthz or /readyz\n"));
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

fn readiness(consumers: &[(String, Monitor)]) -> (StatusCode, String) {
    let mut lines = String::new();
    for (name, monitor) in consumers {
        for reason in reasons_not_ready(monitor.status()) {
            lines += &printable(&format!("{name}: {reason}"));
            lines.push('\n');
        }
    }
    if lines.is_empty() { (StatusCode::OK, "ready\n".into()) } else { (StatusCode::SERVICE_UNAVAILABLE, lines) }
}

fn reasons_not_ready(status: Status) -> impl Iterator<Item = String> {
    let phase = match status.phase {
        Phase::Starting => Some("starting"),
        Phase::Running => None,
        Phase::Stopping => Some("stopping"),
        Phase::Stopped => Some("stopped"),
    };
    // With nothing to probe with it is waiting for a message, perhaps long after the outage has ended.
    let awaits_probe = status.breaker == BreakerState::HalfOpen && status.stats.buffered == 0;
    let breaker = (status.breaker != BreakerState::Closed && !awaits_probe)
        .then_some("paused, because the downstream's breaker is open");
    let problems = status.problems.into_iter().map(|(subject, problem)| format!("{subject}: {problem}"));
    phase.into_iter().chain(breaker).map(str::to_owned).chain(problems)
}
