//! Plain values that builders set and config files fill.

mod adaptive;
mod batch;
mod breaker;
mod breaker_mode;
mod buffer;
mod dead_letters;
mod jitter;
mod order;
mod retry;
mod tenants;

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::time::Duration;

pub use adaptive::{AdaptiveConcurrency, AdaptiveTimeout};
pub use batch::Batch;
pub use breaker::Breaker;
pub use breaker_mode::BreakerMode;
pub use buffer::Buffer;
pub use dead_letters::DeadLetters;
pub(crate) use dead_letters::Hook;
pub use jitter::Jitter;
pub use order::Order;
pub(crate) use retry::{BudgetSettings, Classifier, Growth};
pub use retry::{ErrorClass, Retry};
pub(crate) use tenants::TenantLimits;
pub use tenants::Tenants;

use crate::Error;
use crate::adapter::MAX_DELAY;

pub(crate) fn check_range<T: PartialOrd + Debug>(key: &str, value: T, range: RangeInclusive<T>) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::setting(key, format!("is {value:?}; use a value from {:?} to {:?}", range.start(), range.end())))
}

pub(crate) fn check_duration(key: &str, value: Duration) -> Result<(), Error> {
    if (Duration::from_millis(1)..=MAX_DELAY).contains(&value) {
        return Ok(());
    }
    Err(Error::setting(key, format!("is {}; use a duration from 1ms to 30days", humantime::format_duration(value))))
}

pub(crate) fn check_name(key: &str, name: &str) -> Result<(), Error> {
    if name.is_empty() || name.len() > 200 || name.contains(char::is_control) {
        return Err(Error::setting(key, "must be 1 to 200 bytes of printable text, such as \"billing\""));
    }
    Ok(())
}

/// A cap that was left out grows to fit the first wait; one that was given must not be below it.
fn check_cap(key: &str, cap: Option<Duration>, first: Duration) -> Result<(), Error> {
    let Some(cap) = cap else { return Ok(()) };
    if cap < first {
        let first = humantime::format_duration(first);
        return Err(Error::setting(key, format!("is shorter than a wait that it caps; use {first} or more")));
    }
    check_duration(key, cap)
}
