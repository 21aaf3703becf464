//! Small state machines: events and the time go in, decisions come out.

pub(crate) mod backlog;
pub(crate) mod backoff;
pub(crate) mod breaker;
pub(crate) mod budget;
pub(crate) mod capacity;
pub(crate) mod outages;
pub(crate) mod pace;
pub(crate) mod rate;
pub(crate) mod timeout;
pub(crate) mod window;
