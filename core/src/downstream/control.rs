//! Changing and reading a downstream while it is in use.

use std::time::Duration;

use super::{Downstream, DownstreamStatus, check_rate};
use crate::{BreakerMode, Error};

impl Downstream {
    /// Changes the concurrency, or its ceiling if it adapts. Calls above a lower limit run to their end.
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), Error> {
        self.check_concurrency(concurrency)?;
        self.shared().change(|gate, _| gate.set_concurrency(concurrency));
        Ok(())
    }

    /// Changes the most calls that start per second; `None` lifts the limit.
    pub fn set_rate(&self, per_second: Option<f64>) -> Result<(), Error> {
        check_rate(per_second)?;
        self.shared().change(|gate, now| gate.set_rate(now, per_second));
        Ok(())
    }

    /// Changes the timeout, or its ceiling if it adapts, for calls that start from now on.
    pub fn set_timeout(&self, timeout: Duration) -> Result<(), Error> {
        self.check_timeout(timeout)?;
        self.shared().change(|gate, _| gate.set_timeout(timeout));
        Ok(())
    }

    /// Changes the breaker's mode. It starts afresh: closed unless forced open, and with an empty window.
    pub fn set_breaker_mode(&self, mode: BreakerMode) {
        self.shared().change(|gate, now| gate.set_mode(now, mode));
    }

    /// Its state and limits now.
    pub fn status(&self) -> DownstreamStatus {
        self.shared().status()
    }
}
