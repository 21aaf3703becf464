use std::collections::BTreeMap;
use std::time::Duration;

use hyper::StatusCode;
use steadfast::Failure;

/// Such retries spend no attempts, so a `Retry-After` of zero or in the past must not make a busy loop.
const MIN_PAUSE: Duration = Duration::from_secs(1);

/// What an HTTP status means for a message; see [`HttpHandler::treat`](super::HttpHandler::treat).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StatusClass {
    /// It is done.
    Success,
    /// [`Failure::retry`].
    Retry,
    /// [`Failure::unavailable`].
    Unavailable,
    /// [`Failure::reject`].
    Reject,
    /// [`Failure::malformed`].
    Malformed,
    /// [`Failure::slow_down`], by `Retry-After` and at least 1 s.
    SlowDown,
    /// [`Failure::retry_after`], by `Retry-After` and at least 1 s.
    RetryAfter,
}

/// What a service said about one message, or about a whole batch.
pub(super) struct Answer<'a> {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub excerpt: &'a [u8],
}

/// The usual meaning of each status, with the user's exceptions.
#[derive(Clone, Default)]
pub(super) struct Statuses(pub BTreeMap<u16, StatusClass>);

impl Statuses {
    pub fn class(&self, status: StatusCode) -> StatusClass {
        self.0.get(&status.as_u16()).copied().unwrap_or(match status.as_u16() {
            200..=299 => StatusClass::Success,
            400 | 409 | 410 | 413 | 415 | 422 => StatusClass::Reject,
            429 => StatusClass::SlowDown,
            // Even with `Retry-After`: a slow-down would keep the outage from the breaker, fallbacks and health.
            300..=399 | 401 | 403 | 404 | 405 | 502..=504 => StatusClass::Unavailable,
            _ => StatusClass::Retry,
        })
    }

    pub fn judge(&self, answer: &Answer<'_>) -> Result<(), Failure> {
        // A status that the user has given a meaning is no sign of a wrong URL.
        let remedy = if self.0.contains_key(&answer.status.as_u16()) { "" } else { remedy(answer.status) };
        let error = || describe(answer.status, remedy, answer.excerpt);
        let pause = answer.retry_after.unwrap_or_default().max(MIN_PAUSE);
        Err(match self.class(answer.status) {
            StatusClass::Success => return Ok(()),
            StatusClass::Retry => Failure::retry(error()),
            StatusClass::Unavailable => Failure::unavailable(error()),
            StatusClass::Reject => Failure::reject(error()),
            StatusClass::Malformed => Failure::malformed(error()),
            StatusClass::SlowDown => Failure::slow_down(pause),
            StatusClass::RetryAfter => Failure::retry_after(pause),
        })
    }
}

fn remedy(status: StatusCode) -> &'static str {
    match status.as_u16() {
        300..=399 => " (redirects are not followed; set `http.url` to the final URL)",
        401 | 403 => " (check the credentials in `http.url`)",
        404 | 405 => " (check that `http.url` names a path that takes POST)",
        _ => "",
    }
}

pub(super) fn describe(status: StatusCode, remedy: &str, body: &[u8]) -> String {
    let name = status.canonical_reason().map(|name| format!(" {name}")).unwrap_or_default();
    let body = String::from_utf8_lossy(body);
    let words: Vec<_> = body.split(|c: char| c.is_whitespace() || c.is_control()).filter(|w| !w.is_empty()).collect();
    let colon = if words.is_empty() { "" } else { ": " };
    format!("HTTP {}{name}{remedy}{colon}{}", status.as_u16(), words.join(" "))
}
