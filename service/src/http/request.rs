use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http_body_util::Full;
use humantime_serde::re::humantime::format_rfc3339_millis;
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue, USER_AGENT};
use hyper::http::request::Builder;
use hyper::{Method, Request};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use steadfast::Message;

use super::Endpoint;

const ATTEMPT: HeaderName = HeaderName::from_static("steadfast-attempt");
const KEY: HeaderName = HeaderName::from_static("steadfast-key");
const ORIGIN: HeaderName = HeaderName::from_static("steadfast-origin");
const PARTITION: HeaderName = HeaderName::from_static("steadfast-origin-partition");
const OFFSET: HeaderName = HeaderName::from_static("steadfast-origin-offset");
const TOMBSTONE: HeaderName = HeaderName::from_static("steadfast-tombstone");
const DEADLINE: HeaderName = HeaderName::from_static("steadfast-deadline");
const TIMEOUT: HeaderName = HeaderName::from_static("steadfast-timeout-ms");
const BATCH_SIZE: HeaderName = HeaderName::from_static("steadfast-batch-size");
const REASON: HeaderName = HeaderName::from_static("steadfast-reason");
const ERROR: HeaderName = HeaderName::from_static("steadfast-error");
const ATTEMPTS: HeaderName = HeaderName::from_static("steadfast-attempts");

const AGENT: HeaderValue = HeaderValue::from_static(concat!("steadfast/", env!("CARGO_PKG_VERSION")));
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const BINARY: HeaderValue = HeaderValue::from_static("application/octet-stream");

/// Servers refuse headers past about 8 KiB. A longer key is left out, since a shortened one would name another.
const MAX_KEY_BYTES: usize = 1024;
const MAX_CONTENT_TYPE_BYTES: usize = 256;
/// Beside all that is not ASCII. `+` is here because form decoders read it as a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'+');
const ESCAPED_IN_PROSE: &AsciiSet = &ESCAPED.remove(b' ');

pub(super) type Built = Result<Request<Full<Bytes>>, hyper::http::Error>;

/// Lends the payload to the connection without a copy.
struct Payload(Message);

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self.0.payload()
    }
}

pub(super) fn health_check(endpoint: &Endpoint) -> Built {
    start(Method::GET, endpoint).body(Full::default())
}

pub(super) fn batch(endpoint: &Endpoint, size: usize, time_left: Duration, json: Vec<u8>) -> Built {
    post(endpoint, time_left).header(CONTENT_TYPE, JSON).header(BATCH_SIZE, size).body(json.into())
}

pub(super) fn single(endpoint: &Endpoint, message: Message, is_fallback: bool) -> Built {
    let origin = message.origin();
    let mut request = post(endpoint, message.time_left())
        .header(CONTENT_TYPE, declared_type(&message).unwrap_or_else(|| guessed_type(message.payload())))
        // hyper sends no length for an empty body, which some servers answer with 411.
        .header(CONTENT_LENGTH, message.payload().len())
        .header(ATTEMPT, message.attempt())
        .header(ORIGIN, escape(origin.source.as_bytes()));
    if let Some(partition) = origin.partition {
        request = request.header(PARTITION, partition);
    }
    if let Some(offset) = origin.offset {
        request = request.header(OFFSET, offset);
    }
    if let Some(key) = message.key().filter(|key| key.len() <= MAX_KEY_BYTES) {
        request = request.header(KEY, escape(key));
    }
    if message.is_tombstone() {
        request = request.header(TOMBSTONE, "true");
    }
    if let Some(reason) = reason(&message, is_fallback) {
        request = request.header(REASON, reason);
    }
    if let Some(cause) = message.cause() {
        let error = percent_encode(cause.error.trim().as_bytes(), ESCAPED_IN_PROSE).to_string();
        request = request.header(ATTEMPTS, cause.attempts).header(ERROR, error);
    }
    request.body(Full::new(Bytes::from_owner(Payload(message))))
}

/// Why a message has come to a fallback or a hook.
pub(super) fn reason(message: &Message, is_fallback: bool) -> Option<String> {
    message.cause().map(|cause| cause.reason.to_string()).or_else(|| is_fallback.then(|| "breaker_open".to_owned()))
}

fn start(method: Method, endpoint: &Endpoint) -> Builder {
    let request = Request::builder().method(method).uri(&endpoint.uri).header(USER_AGENT, AGENT);
    endpoint.authorization.iter().fold(request, |request, value| request.header(AUTHORIZATION, value))
}

/// The deadline comes in two forms: one survives a wait in the service's queue, the other a clock that is off.
fn post(endpoint: &Endpoint, time_left: Duration) -> Builder {
    // The formatter panics on a clock that is set before 1970.
    let deadline = (SystemTime::now() + time_left).max(SystemTime::UNIX_EPOCH);
    start(Method::POST, endpoint)
        .header(DEADLINE, format_rfc3339_millis(deadline).to_string())
        .header(TIMEOUT, u64::try_from(time_left.as_millis()).unwrap_or(u64::MAX))
}

fn escape(bytes: &[u8]) -> String {
    percent_encode(bytes, ESCAPED).collect()
}

fn declared_type(message: &Message) -> Option<HeaderValue> {
    let header = message.headers().into_iter().rfind(|header| header.name.eq_ignore_ascii_case(b"content-type"))?;
    let value = header.value?;
    let value = value.trim_ascii();
    let is_token = |part: &[u8]| {
        !part.is_empty() && part.iter().all(|byte| byte.is_ascii_alphanumeric() || b"!#$&^_.+-".contains(byte))
    };
    let mut parts = value.split(|&byte| byte == b';').next()?.trim_ascii().split(|&byte| byte == b'/');
    let is_media_type = is_token(parts.next()?) && is_token(parts.next()?) && parts.next().is_none();
    if !is_media_type || !value.is_ascii() || value.len() > MAX_CONTENT_TYPE_BYTES {
        return None;
    }
    HeaderValue::from_bytes(value).ok()
}

/// Few Kafka producers declare a type, and most frameworks answer undeclared JSON with 415, which dead-letters it.
fn guessed_type(payload: &[u8]) -> HeaderValue {
    match payload.trim_ascii() {
        [b'{', .., b'}'] | [b'[', .., b']'] => JSON,
        _ => BINARY,
    }
}
