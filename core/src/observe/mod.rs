//! What a consumer tells people: its status, events, logs and metrics.

mod events;
mod health;
pub(crate) mod log;
mod metrics;
mod monitor;
mod reporter;
mod status;

pub use events::{CallResult, Event, Events, MessageRef};
pub use health::Health;
pub use monitor::Monitor;
pub(crate) use reporter::Reporter;
pub use status::{BreakerState, Phase, RouteStatus, Stats, Status};
