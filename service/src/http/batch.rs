//! Several messages as one JSON request, and the results in its answer.

use std::borrow::Cow;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use steadfast::{Failure, Header, Message};

use super::response::{self, EXCERPT_BYTES};
use super::statuses::{Answer, StatusClass, Statuses};
use super::{request, root_cause};
use crate::text::text_and_base64;

/// What nginx takes by default.
pub(super) const DEFAULT_MAX_BYTES: usize = 1 << 20;
const ANSWER_BYTES: usize = 1 << 20;
const ANSWER_BYTES_PER_MESSAGE: usize = 1 << 10;

#[derive(Serialize)]
struct Item<'a> {
    payload_base64: Option<String>,
    tombstone: bool,
    key: Option<&'a str>,
    key_base64: Option<String>,
    headers: Vec<ItemHeader<'a>>,
    origin: &'a str,
    partition: Option<i32>,
    offset: Option<i64>,
    attempt: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempts: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

#[derive(Serialize)]
struct ItemHeader<'a> {
    name: Cow<'a, str>,
    value: Option<&'a str>,
    value_base64: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object such as {\"status\": 200}")]
struct ItemResult {
    status: u16,
    #[serde(default)]
    error: Value,
    retry_after: Option<f64>,
}

/// Several messages that are too large together are rejected, which makes the engine halve the batch free of charge.
pub(super) fn encode(messages: &[Message], is_fallback: bool, max_bytes: usize) -> Result<Vec<u8>, Failure> {
    let mut json = vec![b'['];
    for (place, message) in messages.iter().enumerate() {
        if place > 0 {
            json.push(b',');
        }
        serde_json::to_writer(&mut json, &item(message, &message.headers(), is_fallback))?;
        if json.len() >= max_bytes && messages.len() > 1 {
            return Err(Failure::reject("the batch is larger than `batch.max_bytes`"));
        }
    }
    json.push(b']');
    Ok(json)
}

fn item<'a>(message: &'a Message, headers: &'a [Header<'a>], is_fallback: bool) -> Item<'a> {
    let headers = headers.iter().map(|header| {
        let (value, value_base64) = text_and_base64(header.value.as_deref());
        ItemHeader { name: String::from_utf8_lossy(header.name), value, value_base64 }
    });
    let (origin, (key, key_base64)) = (message.origin(), text_and_base64(message.key()));
    Item {
        payload_base64: (!message.is_tombstone()).then(|| BASE64_STANDARD.encode(message.payload())),
        tombstone: message.is_tombstone(),
        key,
        key_base64,
        headers: headers.collect(),
        origin: origin.source,
        partition: origin.partition,
        offset: origin.offset,
        attempt: message.attempt(),
        reason: request::reason(message, is_fallback),
        attempts: message.cause().map(|cause| cause.attempts),
        error: message.cause().map(|cause| &*cause.error),
    }
}

pub(super) async fn judge(
    statuses: &Statuses,
    response: Response<Incoming>,
    messages: usize,
) -> Result<Vec<Result<(), Failure>>, Failure> {
    let status = response.status();
    let all_succeeded = || (0..messages).map(|_| Ok(())).collect();
    if !status.is_success() || statuses.class(status) != StatusClass::Success {
        response::judge(statuses, response).await?;
        // Where 409 means "I have that already", it may be about one message, with the others left undone.
        if messages > 1 {
            return Err(Failure::reject(format!("HTTP {} is a success only for a message alone", status.as_u16())));
        }
        return Ok(all_succeeded());
    }
    let unreadable = |cause: &dyn std::fmt::Display| {
        let remedy = "answer 204 if all succeeded, or 207 with a JSON array of one {\"status\": 200} for each message";
        Failure::retry(format!("cannot read the HTTP {} answer to a batch; {remedy}: {cause}", status.as_u16()))
    };
    let body = Limited::new(response.into_body(), ANSWER_BYTES + messages * ANSWER_BYTES_PER_MESSAGE);
    let body = body.collect().await.map_err(|error| unreadable(&root_cause(&*error)))?.to_bytes();
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    // Frameworks answer 200 unless told otherwise, and to ignore the results would lose the messages that failed.
    if status != StatusCode::MULTI_STATUS && !body.trim_ascii_start().starts_with(b"[") {
        return Ok(all_succeeded());
    }
    let results: Vec<ItemResult> = serde_json::from_slice(body).map_err(|error| unreadable(&error))?;
    if results.len() != messages {
        return Err(unreadable(&format!("it has {} results for {messages} messages", results.len())));
    }
    Ok(results.into_iter().map(|result| judge_item(statuses, result)).collect())
}

fn judge_item(statuses: &Statuses, ItemResult { status, error, retry_after }: ItemResult) -> Result<(), Failure> {
    let status = StatusCode::from_u16(status)
        .map_err(|_| Failure::retry(format!("its result has the status {status}; give an HTTP status, such as 200")))?;
    let error = match error {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    };
    let retry_after = retry_after.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    statuses.judge(&Answer { status, retry_after, excerpt: &error.as_bytes()[..error.len().min(EXCERPT_BYTES)] })
}
