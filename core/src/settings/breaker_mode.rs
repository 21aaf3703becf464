use serde::{Deserialize, Serialize};

/// Whether a breaker decides for itself. [`Downstream::set_breaker_mode`](crate::Downstream::set_breaker_mode) changes
/// it while running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BreakerMode {
    /// It opens and closes by its triggers and probes.
    #[default]
    Normal,
    /// No call starts, not even a probe, and no message spends an attempt.
    ForcedOpen,
    /// It never opens and records nothing, so the plain errors of an outage spend attempts.
    Disabled,
    /// As disabled, but the [status](crate::DownstreamStatus) shows the rates and whether it would open.
    MetricsOnly,
}
