use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep};

/// Long enough for the broker to send what it has, and for the acks of rescued messages to go out.
const QUIET: Duration = Duration::from_millis(100);
/// If copies cannot be stored, other messages must still run.
const LONGEST: Duration = Duration::from_secs(5);

/// The start of a session, in which no handler runs while often-redelivered messages are moved to safety.
///
/// A message that kills the process would otherwise do so first, each time, until the source's delivery limit had
/// discarded those prefetched beside it.
pub(crate) enum Probation {
    NotBegun,
    Running { quiet: Pin<Box<Sleep>>, limit: Instant },
    Over,
}

impl Probation {
    /// Call it when the source is subscribed.
    pub fn begin(&mut self) {
        if matches!(self, Self::NotBegun) {
            *self = Self::Running { quiet: Box::pin(tokio::time::sleep(QUIET)), limit: Instant::now() + LONGEST };
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::Over)
    }

    /// Says whether it has just ended.
    pub fn poll_end(&mut self, cx: &mut Context<'_>, rescuing: bool) -> bool {
        let Self::Running { quiet, limit } = self else { return false };
        if rescuing {
            quiet.as_mut().reset(*limit);
        } else if quiet.deadline() == *limit {
            quiet.as_mut().reset((Instant::now() + QUIET).min(*limit));
        }
        let ended = quiet.as_mut().poll(cx).is_ready();
        if ended {
            *self = Self::Over;
        }
        ended
    }
}
