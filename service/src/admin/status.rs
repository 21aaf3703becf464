//! `/status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use serde::Serialize;
use steadfast::{DownstreamStatus, Status};

use super::Fleet;
use super::json::Json;

#[derive(Serialize)]
pub(super) struct Snapshot {
    consumers: BTreeMap<String, Status>,
    downstreams: BTreeMap<String, DownstreamStatus>,
}

pub(super) async fn show(State(fleet): State<Arc<Fleet>>) -> Json<Snapshot> {
    Json(Snapshot {
        consumers: fleet.consumers.iter().map(|consumer| (consumer.name.clone(), consumer.monitor.status())).collect(),
        downstreams: fleet.downstreams.iter().map(|(name, downstream)| (name.clone(), downstream.status())).collect(),
    })
}
