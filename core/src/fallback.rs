use crate::{Downstream, Error, Handler};

/// A second-best way to finish a message whose attempts or time have run out.
///
/// Fallbacks are called once each, in the order in which they were added, until one succeeds. The message then counts
/// as degraded, not as a success. If none does, it is dead-lettered with its first [cause](crate::Message::cause).
#[derive(Debug)]
#[must_use]
pub struct Fallback {
    pub(crate) handler: Handler,
    pub(crate) while_open: bool,
    pub(crate) downstream: Option<Downstream>,
}

impl Fallback {
    /// A fallback that calls this handler.
    pub fn new(handler: Handler) -> Self {
        Self { handler, while_open: false, downstream: None }
    }

    /// Also takes messages while the breaker is open, so that consumption goes on. Those that it fails wait for the
    /// handler as usual. A call that timed out just before may still have taken effect.
    pub fn while_open(self) -> Self {
        Self { while_open: true, ..self }
    }

    /// The bulkhead and breaker that its calls go through; while that is open, it is passed over. By default it has
    /// one of its own, with the handler's concurrency and timeout.
    pub fn downstream(self, downstream: Downstream) -> Self {
        Self { downstream: Some(downstream), ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.handler.validate()?;
        self.downstream.iter().try_for_each(Downstream::validate)
    }
}
