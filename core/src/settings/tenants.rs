use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::Deserialize;

use super::check_range;
use crate::{Error, Message};

type Identify = dyn Fn(&Message) -> Option<Vec<u8>> + Send + Sync;

/// Who each message is for. Tenants take turns at the downstream, each within its own limits, and one with a backlog
/// holds up no other. Messages with no tenant count as one more.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { header = \"tenant\", concurrency = 4 }")]
pub struct Tenants {
    header: Option<String>,
    key: bool,
    #[serde(skip)]
    function: Option<Arc<Identify>>,
    concurrency: Option<usize>,
    rate: Option<f64>,
}

/// What each tenant may use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TenantLimits {
    pub concurrency: Option<usize>,
    pub rate: Option<f64>,
}

impl Tenants {
    /// The tenant is the value of this header.
    pub fn header(name: impl Into<String>) -> Self {
        Self { header: Some(name.into()), ..Self::default() }
    }

    /// The tenant is the message's key.
    pub fn key() -> Self {
        Self { key: true, ..Self::default() }
    }

    /// The tenant is what this function returns. It runs as messages arrive, so it must be quick, and must not
    /// use the consumer's [`Control`](crate::Control).
    pub fn by(identify: impl Fn(&Message) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self { function: Some(Arc::new(identify)), ..Self::default() }
    }

    /// The most messages of one tenant that run at once.
    #[must_use]
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency: Some(concurrency), ..self }
    }

    /// The most messages of one tenant that start per second.
    #[must_use]
    pub fn rate(self, per_second: f64) -> Self {
        Self { rate: Some(per_second), ..self }
    }

    pub(crate) fn of<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        match (&self.function, &self.header) {
            (Some(identify), _) => identify(message).map(Cow::Owned),
            (None, Some(name)) => message.header(name),
            (None, None) => message.key().map(Cow::Borrowed),
        }
    }

    pub(crate) fn limits(&self) -> TenantLimits {
        TenantLimits { concurrency: self.concurrency, rate: self.rate }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let has_header = self.header.as_ref().is_some_and(|name| !name.trim().is_empty());
        if self.function.is_none() && (has_header == self.key || has_header != self.header.is_some()) {
            return Err(Error::setting("tenants", "must have either a header, such as \"tenant\", or key = true"));
        }
        self.limits().validate()
    }
}

impl TenantLimits {
    pub fn validate(self) -> Result<(), Error> {
        self.concurrency.map_or(Ok(()), |most| check_range("tenants.concurrency", most, 1..=1_000_000))?;
        self.rate.map_or(Ok(()), |rate| check_range("tenants.rate", rate, 0.0001..=10_000_000.0))
    }
}

impl fmt::Debug for Tenants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tenants").field("header", &self.header).field("limits", &self.limits()).finish_non_exhaustive()
    }
}
