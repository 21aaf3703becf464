use bytes::Bytes;
use http_body_util::Full;
use hyper::Request;
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue, USER_AGENT};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use steadfast::Message;

use super::Endpoint;

const ATTEMPT: HeaderName = HeaderName::from_static("steadfast-attempt");
const KEY: HeaderName = HeaderName::from_static("steadfast-key");
const ORIGIN: HeaderName = HeaderName::from_static("steadfast-origin");
const PARTITION: HeaderName = HeaderName::from_static("steadfast-origin-partition");
const OFFSET: HeaderName = HeaderName::from_static("steadfast-origin-offset");

const AGENT: HeaderValue = HeaderValue::from_static(concat!("steadfast/", env!("CARGO_PKG_VERSION")));
const JSON: HeaderValue = HeaderValue::from_static("application/json");
const BINARY: HeaderValue = HeaderValue::from_static("application/octet-stream");

/// Servers refuse headers past about 8 KiB. A longer key is left out, since a shortened one would name another.
const MAX_KEY_BYTES: usize = 1024;
const MAX_CONTENT_TYPE_BYTES: usize = 256;
/// Beside all that is not ASCII. `+` is here because form decoders read it as a space.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'+');

/// Lends the payload to the connection without a copy.
struct Payload(Message);

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self.0.payload()
    }
}

pub(super) fn build(endpoint: &Endpoint, message: Message) -> Result<Request<Full<Bytes>>, hyper::http::Error> {
    let origin = message.origin();
    let mut request = Request::post(&endpoint.uri)
        .header(USER_AGENT, AGENT)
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
    if let Some(authorization) = &endpoint.authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    request.body(Full::new(Bytes::from_owner(Payload(message))))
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
