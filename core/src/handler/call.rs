use std::future::Future;
use std::sync::Arc;

use tokio::time::Instant;

use super::dedup;
use super::guard::{Guard, Watch};
use crate::dedup::Answer;
use crate::dedup::keeper::Keeper;
use crate::engine::Outcome;
use crate::settings::Classifier;
use crate::{Failure, Message};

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
    pub(super) keeper: Option<Arc<Keeper>>,
}

impl Caller {
    pub fn new(keeper: Option<Arc<Keeper>>, classifier: Option<Classifier>) -> Self {
        Self { guard: Guard::new(classifier), keeper }
    }

    /// Calls the handler, unless the message's id has succeeded before.
    pub async fn call(
        &mut self,
        watch: &mut impl Watch,
        handler: impl Call,
        mut message: Message,
    ) -> Result<(), Outcome> {
        let Self { guard, keeper } = self;
        let Some(keeper) = keeper else {
            return guard.run(watch, message.deadline, async { handler.call(message).await }).await;
        };
        let (claim, answer) = guard
            .wait(watch, async {
                let Some(mut claim) = keeper.key_of(&message).map(|key| keeper.claim(key)) else {
                    return (None, Some(Answer::Granted));
                };
                let answer = claim.answer().await;
                (Some(claim), answer)
            })
            .await?;
        let (deadline, result) = (Instant::now() + watch.timeout(), message.expect_result());
        message.deadline = deadline;
        let calling = async {
            dedup::obey(&keeper.dedup, &message, answer).await?;
            handler.call(message).await
        };
        guard.run(watch, deadline, calling).await?;
        claim.into_iter().for_each(|claim| claim.complete(result.take()));
        Ok(())
    }
}
