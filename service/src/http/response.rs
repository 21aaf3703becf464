use std::time::{Duration, SystemTime};

use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{HeaderValue, RETRY_AFTER};
use hyper::{Response, StatusCode};
use steadfast::Failure;

const EXCERPT_BYTES: usize = 512;
/// A body is read so that its connection can be used again. Past either bound a new connection is cheaper.
const MAX_BODY_BYTES: usize = 64 * 1024;
const MAX_BODY_WAIT: Duration = Duration::from_millis(250);
/// These retries spend no attempts, so a `Retry-After` of zero or in the past must not make a busy loop.
const MIN_RETRY_AFTER: Duration = Duration::from_secs(1);

/// The status alone decides: a body that is cut off or never ends changes nothing.
pub(super) async fn judge(response: Response<Incoming>) -> Result<(), Failure> {
    let (head, body) = response.into_parts();
    let excerpt = drain(body, if head.status.is_success() { 0 } else { EXCERPT_BYTES }).await;
    let error = |remedy| describe(head.status, remedy, &excerpt);
    Err(match head.status.as_u16() {
        200..=299 => return Ok(()),
        400 | 409 | 410 | 413 | 415 | 422 => Failure::reject(error("")),
        429 => Failure::retry_after(retry_after(head.headers.get(RETRY_AFTER), SystemTime::now())),
        300..=399 => Failure::unavailable(error(" (redirects are not followed; set `http.url` to the final URL)")),
        401 | 403 => Failure::unavailable(error(" (check the credentials in `http.url`)")),
        404 | 405 => Failure::unavailable(error(" (check that `http.url` names a path that takes POST)")),
        502..=504 => Failure::unavailable(error("")),
        _ => Failure::retry(error("")),
    })
}

/// Reads the body within bounds, and returns up to `keep` bytes of its start.
async fn drain(mut body: Incoming, keep: usize) -> Vec<u8> {
    let mut start = Vec::new();
    if body.is_end_stream() {
        return start;
    }
    let reading = async {
        let mut read = 0;
        while read <= MAX_BODY_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            let data = frame.into_data().unwrap_or_default();
            start.extend(data.iter().take(keep - start.len()));
            read += data.len();
        }
    };
    let _ = tokio::time::timeout(MAX_BODY_WAIT, reading).await;
    start
}

fn describe(status: StatusCode, remedy: &str, body: &[u8]) -> String {
    let name = status.canonical_reason().map(|name| format!(" {name}")).unwrap_or_default();
    let body = String::from_utf8_lossy(body);
    let words: Vec<_> = body.split(|c: char| c.is_whitespace() || c.is_control()).filter(|w| !w.is_empty()).collect();
    let colon = if words.is_empty() { "" } else { ": " };
    format!("HTTP {}{name}{remedy}{colon}{}", status.as_u16(), words.join(" "))
}

fn retry_after(header: Option<&HeaderValue>, now: SystemTime) -> Duration {
    let parse = |text: &str| match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok(),
    };
    header.and_then(|header| parse(header.to_str().ok()?)).unwrap_or_default().max(MIN_RETRY_AFTER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_takes_seconds_or_a_date_and_is_at_least_a_second() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2015 07:28:00 GMT").unwrap();
        for (header, millis) in [
            ("120", 120_000),
            ("2.5", 2500),
            ("Wed, 21 Oct 2015 07:28:30 GMT", 30_000),
            ("Wed, 21 Oct 2015 07:00:00 GMT", 1000),
            ("0", 1000),
            ("-5", 1000),
            ("NaN", 1000),
            ("1e99", 1000),
            ("soon", 1000),
        ] {
            assert_eq!(retry_after(Some(&HeaderValue::from_static(header)), now).as_millis(), millis, "{header}");
        }
        assert_eq!(retry_after(None, now), Duration::from_secs(1));
    }
}
