//! What a consumer tells people: its status, logs and metrics.

mod health;
pub(crate) mod log;
mod metrics;
mod status;

pub use health::Health;
pub(crate) use metrics::Metrics;
pub use status::{BreakerState, Monitor, Phase, Stats, Status};
