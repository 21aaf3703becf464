use std::time::{Duration, SystemTime};

use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::{Body, Incoming};
use hyper::header::{HeaderValue, RETRY_AFTER};
use steadfast::Failure;

use super::statuses::{Answer, StatusClass, Statuses, describe};

pub(super) const EXCERPT_BYTES: usize = 512;
/// A body is read so that its connection can be used again. Past either bound a new connection is cheaper.
const MAX_BODY_BYTES: usize = 64 * 1024;
const MAX_BODY_WAIT: Duration = Duration::from_millis(250);

/// The status alone decides: a body that is cut off or never ends changes nothing.
pub(super) async fn judge(statuses: &Statuses, response: Response<Incoming>) -> Result<(), Failure> {
    let (head, body) = response.into_parts();
    let is_success = statuses.class(head.status) == StatusClass::Success;
    let excerpt = drain(body, if is_success { 0 } else { EXCERPT_BYTES }).await;
    let retry_after = retry_after(head.headers.get(RETRY_AFTER), SystemTime::now());
    statuses.judge(&Answer { status: head.status, retry_after, excerpt: &excerpt })
}

/// For calls that only pass or fail.
pub(super) async fn expect_success(response: Response<Incoming>) -> Result<(), Failure> {
    let (head, body) = response.into_parts();
    let excerpt = drain(body, EXCERPT_BYTES).await;
    if head.status.is_success() { Ok(()) } else { Err(Failure::retry(describe(head.status, "", &excerpt))) }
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

fn retry_after(header: Option<&HeaderValue>, now: SystemTime) -> Option<Duration> {
    let parse = |text: &str| match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok(),
    };
    parse(header?.to_str().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_takes_seconds_or_a_date_and_is_at_least_a_second() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2015 07:28:00 GMT").unwrap();
        let pause = |header: Option<&HeaderValue>| {
            let (status, retry_after) = (hyper::StatusCode::TOO_MANY_REQUESTS, retry_after(header, now));
            Statuses::default().judge(&Answer { status, retry_after, excerpt: &[] }).unwrap_err().to_string()
        };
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
            let expected = Failure::slow_down(Duration::from_millis(millis)).to_string();
            assert_eq!(pause(Some(&HeaderValue::from_static(header))), expected, "{header}");
        }
        assert_eq!(pause(None), "slow down for 1s");
    }
}
