use std::future::Future;
use std::sync::Arc;

use tokio::time::Instant;

use super::dedup::{self, Claim};
use super::guard::{Guard, Watch};
use crate::engine::Outcome;
use crate::settings::Classifier;
use crate::{Dedup, Failure, Message};

/// A handler of undecoded messages. It is cloned for each call.
pub(crate) trait Call: Clone + Send + 'static {
    fn call(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<F, Fut> Call for F
where
    F: FnOnce(Message) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    fn call(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send {
        self(message)
    }
}

/// What a worker makes its calls with.
pub(crate) struct Caller {
    pub(super) guard: Guard,
    pub(super) consumer: Arc<str>,
    pub(super) dedup: Option<Dedup>,
}

impl Caller {
    pub fn new(consumer: Arc<str>, dedup: Option<Dedup>, classifier: Option<Classifier>) -> Self {
        Self { guard: Guard::new(classifier), consumer, dedup }
    }

    /// Calls the handler, unless the message's id has succeeded before.
    pub async fn call(
        &mut self,
        watch: &mut impl Watch,
        handler: impl Call,
        mut message: Message,
    ) -> Result<(), Outcome> {
        let Self { guard, consumer, dedup } = self;
        let Some(dedup) = dedup else {
            return guard.run(watch, message.deadline, async { handler.call(message).await }).await;
        };
        let timeout = watch.timeout();
        let claim = guard.run(watch, message.deadline, Claim::take(dedup, consumer, &message, timeout)).await;
        let claim = claim.map_err(dedup::blame_store)?;
        message.deadline = Instant::now() + timeout;
        let result = guard.run(watch, message.deadline, async { handler.call(message).await }).await;
        if let Some(claim) = claim {
            dedup::end_claims(guard, watch, consumer, claim.end(result.is_ok())).await;
        }
        result
    }
}
