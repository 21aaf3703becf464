//! Small state machines: events and the time go in, decisions come out.

pub(crate) mod backlog;
pub(crate) mod backoff;
pub(crate) mod breaker;
pub(crate) mod budget;
pub(crate) mod outages;
pub(crate) mod rate;
mod streak;
mod tolerance;
