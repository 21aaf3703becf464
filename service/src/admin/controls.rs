//! What an operator can change in a running service.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use steadfast::{BreakerMode, Control, Downstream, DownstreamStatus, Error, Phase, Release};

use super::Fleet;
use super::json::{Json, Refusal};
use crate::text::text_and_base64;

const MOST_KEYS_LISTED: usize = 1000;

type Reply<T> = Result<Json<T>, Refusal>;

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct DownstreamChange {
    #[serde(deserialize_with = "given")]
    concurrency: Option<usize>,
    /// `null` lifts the limit.
    #[serde(deserialize_with = "given")]
    rate: Option<Option<f64>>,
    #[serde(deserialize_with = "given")]
    timeout: Option<humantime_serde::Serde<Duration>>,
    #[serde(deserialize_with = "given")]
    mode: Option<BreakerMode>,
}

/// Tells a `null` from a field that was left out.
fn given<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

impl DownstreamChange {
    fn set_limits(&self, downstream: &Downstream) -> Result<(), Error> {
        self.concurrency.map_or(Ok(()), |concurrency| downstream.set_concurrency(concurrency))?;
        self.rate.map_or(Ok(()), |rate| downstream.set_rate(rate))?;
        self.timeout.map_or(Ok(()), |timeout| downstream.set_timeout(*timeout))
    }
}

pub(super) async fn change_downstream(
    State(fleet): State<Arc<Fleet>>,
    Path(name): Path<String>,
    Json(change): Json<DownstreamChange>,
) -> Reply<DownstreamStatus> {
    let downstream = fleet.downstreams.get(&name).ok_or_else(|| unknown("downstream"))?;
    if change == DownstreamChange::default() {
        return Err(Refusal::bad_request("nothing to change; give `concurrency`, `rate`, `timeout` or `mode`"));
    }
    // First on a separate copy, so that one bad value changes nothing.
    let trial = downstream.clone().name(&name);
    change.set_limits(&trial).and_then(|()| change.set_limits(downstream)).map_err(Refusal::bad_request)?;
    change.mode.into_iter().for_each(|mode| downstream.set_breaker_mode(mode));
    let status = downstream.status();
    let DownstreamStatus { concurrency, rate, timeout, mode, .. } = status;
    tracing::info!(downstream = name, concurrency, rate, ?timeout, ?mode, "an operator changed the downstream");
    Ok(Json(status))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantLimits {
    #[serde(default, deserialize_with = "given")]
    concurrency: Option<Option<usize>>,
    #[serde(default, deserialize_with = "given")]
    rate: Option<Option<f64>>,
}

pub(super) async fn set_tenant_limits(
    State(fleet): State<Arc<Fleet>>,
    Path(consumer): Path<String>,
    Json(limits): Json<TenantLimits>,
) -> Reply<Value> {
    let control = running(&fleet, &consumer)?;
    // Both are replaced, so one that was forgotten would be lifted.
    let TenantLimits { concurrency: Some(concurrency), rate: Some(rate) } = limits else {
        return Err(Refusal::bad_request("a limit is missing; give both `concurrency` and `rate`, with null for none"));
    };
    control.set_tenant_limits(concurrency, rate).map_err(Refusal::bad_request)?;
    tracing::info!(consumer, concurrency, rate, "an operator changed the tenants' limits");
    Ok(Json(json!({ "concurrency": concurrency, "rate": rate })))
}

#[derive(Serialize)]
pub(super) struct HeldKeys {
    total: usize,
    held: Vec<Value>,
}

pub(super) async fn held_keys(State(fleet): State<Arc<Fleet>>, Path(consumer): Path<String>) -> Reply<HeldKeys> {
    let all = running(&fleet, &consumer)?.held_keys();
    let oldest = all.iter().take(MOST_KEYS_LISTED).map(|message| {
        // As `release` names a message with no key.
        let (key, key_base64) = text_and_base64(Some(message.key.as_deref().unwrap_or_default()));
        json!({ "key": key, "key_base64": key_base64, "origin": message.origin })
    });
    Ok(Json(HeldKeys { total: all.len(), held: oldest.collect() }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyRelease {
    key: Option<String>,
    key_base64: Option<String>,
    action: Release,
}

pub(super) async fn release(
    State(fleet): State<Arc<Fleet>>,
    Path(consumer): Path<String>,
    Json(KeyRelease { key, key_base64, action }): Json<KeyRelease>,
) -> Reply<Value> {
    let control = running(&fleet, &consumer)?;
    let key = match (key, key_base64) {
        (Some(text), None) => Ok(text.into_bytes()),
        (None, Some(encoded)) => {
            BASE64_STANDARD.decode(encoded).map_err(|_| "`key_base64` is not base64; copy it from the held keys")
        }
        _ => Err("the key must be named once; give either `key` or `key_base64`"),
    };
    let released = control.release(key.map_err(Refusal::bad_request)?, action);
    if released == 0 {
        let why = "this process does not hold that key; list its held keys, or ask the replica that has the message";
        return Err(Refusal::new(StatusCode::NOT_FOUND, why));
    }
    tracing::info!(consumer, ?action, released, "an operator released a held key");
    Ok(Json(json!({ "released": released })))
}

/// One that has not started has not read its held keys yet, and an empty list would mislead.
fn running<'a>(fleet: &'a Fleet, name: &str) -> Result<&'a Control, Refusal> {
    let consumer = fleet.consumers.iter().find(|consumer| consumer.name == name).ok_or_else(|| unknown("consumer"))?;
    if consumer.monitor.status().phase != Phase::Running {
        return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the consumer is starting or stopping; see /readyz"));
    }
    Ok(&consumer.control)
}

fn unknown(kind: &str) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, format!("there is no {kind} of that name; /status lists them"))
}
