//! Turns an `http` table, and a `batch` table beside it, into a handler.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use steadfast::{Batch, Handler, decode};

use super::{Mistake, schema};
use crate::{HttpHandler, StatusClass};

/// Returns the handler, and what it does in words.
pub(super) fn build(
    http: schema::Http,
    batch: Option<schema::Batch>,
    is_fallback: bool,
) -> Result<(Handler, String), Mistake> {
    let mut http = with_statuses(HttpHandler::new(&http.url)?, http)?;
    if is_fallback {
        http = http.for_fallback();
    }
    let words = format!("POST {http}");
    let Some(batch) = batch else { return Ok((Handler::raw(|message| http.post(message)), words)) };
    check_batch(&batch)?;
    if let Some(max_bytes) = batch.max_bytes {
        http = http.max_batch_bytes(max_bytes.0.try_into().unwrap_or(usize::MAX));
    }
    let handler = Handler::batch(decode::raw, Batch::new(batch.size, batch.wait), |all| http.post_batch(all));
    Ok((handler, format!("{words} in batches of {}", batch.size)))
}

fn with_statuses(mut handler: HttpHandler, table: schema::Http) -> Result<HttpHandler, Mistake> {
    let mut listed = BTreeMap::new();
    for (key, statuses, class) in [
        ("success", table.success, StatusClass::Success),
        ("retry", table.retry, StatusClass::Retry),
        ("unavailable", table.unavailable, StatusClass::Unavailable),
        ("reject", table.reject, StatusClass::Reject),
        ("malformed", table.malformed, StatusClass::Malformed),
        ("slow_down", table.slow_down, StatusClass::SlowDown),
        ("retry_after", table.retry_after, StatusClass::RetryAfter),
    ] {
        let mistake = |problem| Err(Mistake::new(&format!("http.{key}"), problem));
        for status in statuses {
            if !(200..=599).contains(&status) {
                return mistake(format!("lists {status}; use HTTP statuses from 200 to 599"));
            }
            if let Some(other) = listed.insert(status, key).filter(|&other| other != key) {
                return mistake(format!("lists {status}, as `{other}` does; keep it in one of them"));
            }
            handler = handler.treat(status, class);
        }
    }
    Ok(handler)
}

/// Tighter than the library's bounds, since a batch is encoded and its answer decoded on the runtime.
fn check_batch(batch: &schema::Batch) -> Result<(), Mistake> {
    if !(1..=10_000).contains(&batch.size) {
        Err(Mistake::new("batch.size", format!("is {}; use a value from 1 to 10000", batch.size)))
    } else if batch.wait > Duration::from_secs(60) {
        Err(Mistake::new("batch.wait", "is over a minute; use a duration such as \"50ms\""))
    } else if batch.max_bytes.is_some_and(|bytes| !(ByteSize::kib(1)..=ByteSize::mib(16)).contains(&bytes)) {
        Err(Mistake::new("batch.max_bytes", "is out of range; use a size from \"1KiB\" to \"16MiB\""))
    } else {
        Ok(())
    }
}
