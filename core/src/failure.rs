use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

type BoxError = Box<dyn StdError + Send + Sync>;

/// Why a handler did not finish a message, which decides what happens next.
///
/// | Made by | What happens | Spends an attempt |
/// |---|---|---|
/// | `?` on any error, or [`Failure::retry`] | retried with backoff | unless it is part of an outage |
/// | [`Failure::unavailable`] | retried with backoff | only while other calls succeed |
/// | [`Failure::retry_after`] | retried no sooner than the delay | no |
/// | [`Failure::slow_down`] | the same, and the downstream's other calls wait too | no |
/// | [`Failure::reject`], [`Failure::malformed`] | dead-lettered at once | |
///
/// A panic or a timeout counts as an error.
#[derive(Debug)]
pub struct Failure(pub(crate) Kind);

#[derive(Debug)]
pub(crate) enum Kind {
    Error(BoxError),
    Unavailable(BoxError),
    RetryAfter(Duration),
    SlowDown(Duration),
    Rejected(BoxError),
    Malformed(BoxError),
    Unrouted(&'static str),
    Skipped,
    Duplicate,
    Busy,
    StoreDown,
}

/// A failure on its way through code that passes on only errors.
#[derive(Debug)]
struct Carried(Failure);

impl Failure {
    /// The call failed and may work later. `?` does the same.
    pub fn retry(error: impl Into<BoxError>) -> Self {
        error.into().downcast::<Carried>().map_or_else(|error| Self(Kind::Error(error)), |carried| carried.0)
    }

    /// The downstream is down, and the message is not to blame. One such failure can open the breaker.
    pub fn unavailable(error: impl Into<BoxError>) -> Self {
        Self(Kind::Unavailable(error.into()))
    }

    /// Not yet: call again no sooner than `delay`, which is kept between 10 ms and 30 days.
    pub fn retry_after(delay: Duration) -> Self {
        Self(Kind::RetryAfter(delay))
    }

    /// The downstream asks for fewer calls, as by HTTP 429. None starts for `pause`, up to an hour, and no attempt
    /// is spent.
    pub fn slow_down(pause: Duration) -> Self {
        Self(Kind::SlowDown(pause))
    }

    /// The message can never succeed.
    pub fn reject(error: impl Into<BoxError>) -> Self {
        Self(Kind::Rejected(error.into()))
    }

    /// The payload can never be decoded.
    pub fn malformed(error: impl Into<BoxError>) -> Self {
        Self(Kind::Malformed(error.into()))
    }

    /// Boxes it as an error, for Tower middleware. `?` turns that back into the same failure.
    pub fn into_error(self) -> Box<dyn StdError + Send + Sync> {
        Box::new(Carried(self))
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::retry(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CAUSES: usize = 16;
        let error: &dyn StdError = match &self.0 {
            Kind::RetryAfter(delay) => return write!(f, "retry after {delay:?}"),
            Kind::SlowDown(pause) => return write!(f, "slow down for {pause:?}"),
            Kind::Unrouted(why) => return f.write_str(why),
            Kind::Skipped => return f.write_str("skipped"),
            Kind::Busy => return f.write_str("a duplicate is in progress"),
            Kind::StoreDown => return f.write_str("the dedup store is down"),
            Kind::Duplicate => return f.write_str("duplicate"),
            Kind::Error(error) | Kind::Unavailable(error) | Kind::Rejected(error) | Kind::Malformed(error) => &**error,
        };
        write!(f, "{error}")?;
        std::iter::successors(error.source(), |&cause| cause.source())
            .take(MAX_CAUSES)
            .try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for Carried {}
