use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use serde::Deserialize;

use crate::settings::TenantLimits;
use crate::{Error, MessageRef};

/// What becomes of a dead letter that [holds its key](crate::DeadLetters::hold_keys), when the key is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    /// It runs again with fresh attempts, before the later messages of its key. Its dead letter stays where it is.
    Retry,
    /// The later messages of its key run without it.
    Skip,
}

/// Steers a running consumer from anywhere. It acts on this process alone, and does nothing before or after the run.
/// A downstream's limits are changed through its [`Downstream`](crate::Downstream).
#[derive(Clone, Default)]
pub struct Control(pub(super) Arc<OnceLock<Weak<dyn Steer>>>);

pub(super) trait Steer: Send + Sync {
    fn held_keys(&self) -> Vec<MessageRef>;
    fn release(&self, key: &[u8], release: Release) -> usize;
    fn set_tenant_limits(&self, limits: TenantLimits) -> bool;
}

impl Control {
    fn driver(&self) -> Option<Arc<dyn Steer>> {
        self.0.get()?.upgrade()
    }

    /// The dead letters that hold their keys, oldest first.
    pub fn held_keys(&self) -> Vec<MessageRef> {
        self.driver().map(|driver| driver.held_keys()).unwrap_or_default()
    }

    /// Releases this key wherever it is held, and says how many dead letters held it. A message with no key, which can
    /// hold a whole partition, is named by the empty key.
    pub fn release(&self, key: impl AsRef<[u8]>, release: Release) -> usize {
        self.driver().map_or(0, |driver| driver.release(key.as_ref(), release))
    }

    /// Replaces the concurrency and the rate per second of each [tenant](crate::Tenants), on every route.
    pub fn set_tenant_limits(&self, concurrency: Option<usize>, rate: Option<f64>) -> Result<(), Error> {
        let limits = TenantLimits { concurrency, rate };
        limits.validate()?;
        let is_set = self.driver().is_some_and(|driver| driver.set_tenant_limits(limits));
        let problem = "is not set, or the consumer is not running; only limits that it started with can be changed";
        if is_set { Ok(()) } else { Err(Error::setting("tenants", problem)) }
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").finish_non_exhaustive()
    }
}
