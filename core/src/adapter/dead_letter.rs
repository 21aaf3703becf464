use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Deserialize;

use crate::Origin;

/// Starts the name of each header that Steadfast adds. A dead letter keeps no others that start so.
pub const HEADER_PREFIX: &str = "steadfast-";

const FORMAT: &str = "1";

/// Why a message became a dead letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reason {
    /// It ran out of attempts, and the last returned an error.
    Exhausted,
    /// It ran out of attempts, and the last timed out.
    Timeout,
    /// It ran out of attempts, and the last panicked.
    Panic,
    /// The process died whenever it ran.
    Crash,
    /// The handler rejected it.
    Rejected,
    /// Its payload could not be decoded.
    Malformed,
    /// It was not finished within its [`max_age`](crate::Retry::max_age).
    Expired,
    /// No route takes it.
    Unrouted,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exhausted => "exhausted",
            Self::Timeout => "timeout",
            Self::Panic => "panic",
            Self::Crash => "crash",
            Self::Rejected => "rejected",
            Self::Malformed => "malformed",
            Self::Expired => "expired",
            Self::Unrouted => "unrouted",
        })
    }
}

/// What a dead letter records about its end.
#[derive(Clone, Debug)]
pub struct Cause {
    /// Why it ended.
    pub reason: Reason,
    /// The attempts that it spent.
    pub attempts: u32,
    /// The last error: one line of at most 1 KiB.
    pub error: String,
}

/// A dead letter to store.
#[derive(Clone, Debug)]
pub struct Letter {
    /// What it records.
    pub cause: Cause,
    /// One of the link's [`destinations`](super::Link::destinations), in place of the source's usual one.
    pub destination: Option<Arc<str>>,
    /// The original is not settled. It stays with the engine, which goes on to checkpoint it, and later to ack it.
    pub holds_key: bool,
}

impl Cause {
    /// The headers that dead letters carry on every broker.
    pub fn headers(&self, consumer: &str, origin: Origin<'_>) -> Vec<(&'static str, String)> {
        let mut headers = vec![
            ("steadfast-format", FORMAT.to_owned()),
            ("steadfast-consumer", consumer.to_owned()),
            ("steadfast-reason", self.reason.to_string()),
            ("steadfast-error", self.error.clone()),
            ("steadfast-attempts", self.attempts.to_string()),
            ("steadfast-failed-at", humantime::format_rfc3339_millis(SystemTime::now()).to_string()),
            ("steadfast-origin", origin.source.to_owned()),
        ];
        headers.extend(origin.partition.map(|partition| ("steadfast-origin-partition", partition.to_string())));
        headers.extend(origin.offset.map(|offset| ("steadfast-origin-offset", offset.to_string())));
        headers
    }
}
