//! One call with several messages.

use std::future::Future;
use std::marker::PhantomData;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::decode::{self, Decoder};
use super::dedup::{self, Claim};
use super::guard::outcome_of;
use super::{Caller, Watch};
use crate::engine::Outcome;
use crate::{Failure, Message};

/// What a [batch handler](super::Handler::batch) returns in `Ok`: `()` if every message succeeded, or a `Vec` with a
/// result for each message, in the order given.
pub trait BatchResults: 'static {
    /// The results of a batch of this many.
    fn for_each_of(self, messages: usize) -> Vec<Result<(), Failure>>;
}

impl BatchResults for () {
    fn for_each_of(self, messages: usize) -> Vec<Result<(), Failure>> {
        (0..messages).map(|_| Ok(())).collect()
    }
}

impl BatchResults for Vec<Result<(), Failure>> {
    fn for_each_of(self, _: usize) -> Self {
        self
    }
}

/// A handler of undecoded batches. It is cloned for each call.
pub(crate) trait CallBatch: Clone + Send + 'static {
    /// Each message has a place in the batch. `report` gets the result for a place as soon as it is known.
    fn call(
        self,
        messages: Vec<(usize, Message)>,
        report: impl FnMut(usize, Result<(), Failure>) + Send,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

pub(super) struct Form<T, D, F> {
    decoder: D,
    handler: F,
    body: PhantomData<fn() -> T>,
}

impl<T, D, F> Form<T, D, F> {
    pub fn new(decoder: D, handler: F) -> Self {
        Self { decoder, handler, body: PhantomData }
    }
}

impl<T, D: Clone, F: Clone> Clone for Form<T, D, F> {
    fn clone(&self) -> Self {
        Self::new(self.decoder.clone(), self.handler.clone())
    }
}

impl<T, D, F, Fut, R> CallBatch for Form<T, D, F>
where
    T: Send + 'static,
    D: Decoder<T>,
    F: FnOnce(Vec<Message<T>>) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<R, Failure>> + Send,
    R: BatchResults,
{
    async fn call(
        self,
        messages: Vec<(usize, Message)>,
        mut report: impl FnMut(usize, Result<(), Failure>) + Send,
    ) -> Result<(), Failure> {
        let Self { decoder, handler, .. } = self;
        let (mut places, mut bodies) = (Vec::with_capacity(messages.len()), Vec::with_capacity(messages.len()));
        // One at a time, so that a decoder which asks a registry asks it once.
        for (place, message) in messages {
            match decode::with(decoder.clone(), message).await {
                Ok(body) => {
                    places.push(place);
                    bodies.push(body);
                }
                Err(failure) => report(place, Err(failure)),
            }
        }
        if places.is_empty() {
            return Ok(());
        }
        let results = handler(bodies).await?.for_each_of(places.len());
        if results.len() != places.len() {
            let (results, messages) = (results.len(), places.len());
            let error = format!("the handler gave {results} results for {messages} messages; return one for each");
            return Err(Failure::retry(error));
        }
        places.into_iter().zip(results).for_each(|(place, result)| report(place, result));
        Ok(())
    }
}

impl Caller {
    /// Returns an outcome for each message.
    pub async fn call_batch(
        &mut self,
        watch: &mut impl Watch,
        handler: impl CallBatch,
        messages: Vec<Message>,
    ) -> Vec<Outcome> {
        let Self { guard, consumer, dedup } = self;
        let (classifier, timeout) = (guard.classifier.clone(), watch.timeout());
        let judge = |result: Result<(), Failure>| match result {
            Ok(()) => Outcome::Succeeded,
            Err(failure) => outcome_of(failure, classifier.as_ref()),
        };
        let (mut outcomes, mut claims) = (vec![None; messages.len()], Vec::new());
        if let Some(dedup) = dedup {
            let taking = async {
                let taken = join_all(messages.iter().map(|message| Claim::take(dedup, consumer, message, timeout)));
                for (place, claim) in taken.await.into_iter().enumerate() {
                    match claim {
                        Ok(claim) => claims.extend(claim.map(|claim| (place, claim))),
                        Err(failure) => outcomes[place] = Some(judge(Err(failure))),
                    }
                }
                Ok(())
            };
            if let Err(outcome) = guard.run(watch, Instant::now() + timeout, taking).await {
                return share_out(outcomes, dedup::blame_store(outcome));
            }
        }
        let deadline = Instant::now() + timeout;
        let mut messages: Vec<_> = messages.into_iter().enumerate().filter(|(at, _)| outcomes[*at].is_none()).collect();
        messages.iter_mut().for_each(|(_, message)| message.deadline = deadline);
        let calling = handler.call(messages, |place, result| outcomes[place] = Some(judge(result)));
        let whole = guard.run(watch, deadline, calling).await.err();
        let outcomes = share_out(outcomes, whole.unwrap_or(Outcome::Cancelled));
        if !claims.is_empty() {
            let ends = claims.into_iter().map(|(at, claim)| claim.end(matches!(outcomes[at], Outcome::Succeeded)));
            dedup::end_claims(guard, watch, consumer, join_all(ends)).await;
        }
        outcomes
    }
}

/// Gives the outcome of the whole call to the messages that have none of their own. It blames none of several.
fn share_out(outcomes: Vec<Option<Outcome>>, whole: Outcome) -> Vec<Outcome> {
    let several = outcomes.iter().filter(|outcome| outcome.is_none()).count() > 1;
    let whole = match whole {
        Outcome::Failed { unavailable, error, .. } if several => Outcome::Split { error, refused: false, unavailable },
        Outcome::Refused { error, .. } if several => Outcome::Split { error, refused: true, unavailable: false },
        whole => whole,
    };
    outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|| whole.clone())).collect()
}
