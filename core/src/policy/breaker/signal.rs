use std::time::Duration;

/// What one call says about the downstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    Success,
    /// Counts if the call was started as a voter.
    Failure,
    /// A failure with too few other messages in hand to make a run.
    LoneFailure,
    /// Counts whether or not it was started as a voter.
    Unavailable,
    /// The downstream asks that no call start for this long.
    SlowDown(Duration),
    Neutral,
}

impl Signal {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failure | Self::LoneFailure | Self::Unavailable)
    }

    /// Whether the call showed the downstream to work or to fail.
    pub fn is_telling(self) -> bool {
        self == Self::Success || self.is_failure()
    }
}

/// Which call the breaker would let through now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Admits {
    Any,
    /// One call, with a message that has never failed.
    Canary,
    /// One call, with the message most likely to succeed.
    Probe,
    Nothing,
}
