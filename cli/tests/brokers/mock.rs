//! An HTTP service whose answers the payloads script: `a 500 200` is answered with 500, and from then on with 200.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::post;
use parking_lot::{Mutex, MutexGuard};
use tokio::net::TcpListener;

#[derive(Default)]
pub struct Calls {
    /// Answers every call with 503, and records none.
    pub down: bool,
    /// Keeps the answers back once this many calls have come.
    pub hold_after: Option<usize>,
    pub payloads: Vec<String>,
}

pub struct Mock {
    pub url: String,
    calls: Arc<Mutex<Calls>>,
}

impl Mock {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self { url: format!("http://{}/orders", listener.local_addr().unwrap()), calls: Arc::default() };
        let routes = Router::new().route("/orders", post(answer)).with_state(mock.calls.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        mock
    }

    pub fn calls(&self) -> MutexGuard<'_, Calls> {
        self.calls.lock()
    }
}

async fn answer(State(calls): State<Arc<Mutex<Calls>>>, payload: String) -> impl IntoResponse {
    let (status, earlier_calls) = {
        let mut calls = calls.lock();
        if calls.down {
            return (StatusCode::SERVICE_UNAVAILABLE, "down");
        }
        let repeats = calls.payloads.iter().filter(|earlier| **earlier == payload).count();
        let status = payload.split(' ').skip(1).take(repeats + 1).last().unwrap().parse().unwrap();
        calls.payloads.push(payload);
        (status, calls.payloads.len() - 1)
    };
    while calls.lock().hold_after.is_some_and(|free| earlier_calls >= free) {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    (status, "as scripted")
}
