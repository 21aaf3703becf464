//! One call with several messages.

use std::future::Future;
use std::marker::PhantomData;

use tokio::time::Instant;

use super::decode::{self, Decoder};
use super::dedup;
use super::guard::outcome_of;
use super::{Caller, Watch};
use crate::dedup::Answer;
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
    /// Returns an outcome for each message.
    fn call(
        self,
        caller: &mut Caller,
        watch: &mut impl Watch,
        messages: Vec<Message>,
    ) -> impl Future<Output = Vec<Outcome>> + Send;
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
    async fn call(self, caller: &mut Caller, watch: &mut impl Watch, mut messages: Vec<Message>) -> Vec<Outcome> {
        let (Self { decoder, handler, .. }, keeper) = (self, caller.keeper.clone());
        let (mut answers, mut claims) = (vec![Some(Answer::Granted); messages.len()], Vec::new());
        if let Some(keeper) = &keeper {
            let claiming = async {
                for (place, message) in messages.iter_mut().enumerate() {
                    claims
                        .extend(keeper.key_of(message).map(|key| (place, keeper.claim(key), message.expect_result())));
                }
                for (place, claim, _) in &mut claims {
                    answers[*place] = claim.answer().await;
                }
            };
            if let Err(outcome) = caller.guard.wait(watch, claiming).await {
                return share_out(vec![None; messages.len()], outcome);
            }
        }
        let (outcomes, whole) = call_granted(caller, watch, decoder, handler, messages, answers).await;
        for (_, claim, result) in
            claims.into_iter().filter(|(at, ..)| matches!(outcomes[*at], Some(Outcome::Succeeded)))
        {
            claim.complete(result.take());
        }
        share_out(outcomes, whole.unwrap_or(Outcome::Cancelled))
    }
}

/// Decodes and handles, under the timeout, the messages whose ids were granted. Returns the outcomes that messages
/// have of their own, and that of the whole call if it failed.
pub(super) async fn call_granted<T, Fut: Future<Output = Result<impl BatchResults, Failure>>>(
    Caller { guard, keeper }: &mut Caller,
    watch: &mut impl Watch,
    decoder: impl Decoder<T>,
    handler: impl FnOnce(Vec<Message<T>>) -> Fut,
    messages: Vec<Message>,
    answers: Vec<Option<Answer>>,
) -> (Vec<Option<Outcome>>, Option<Outcome>) {
    let (classifier, deadline) = (guard.classifier.clone(), Instant::now() + watch.timeout());
    let judge = |failure| outcome_of(failure, classifier.as_ref());
    let mut outcomes = vec![None; messages.len()];
    let own = &mut outcomes;
    let calling = async move {
        let (mut places, mut bodies) = (Vec::with_capacity(messages.len()), Vec::with_capacity(messages.len()));
        // One at a time, so that a decoder which asks a registry asks it once.
        for (place, (mut message, answer)) in messages.into_iter().zip(answers).enumerate() {
            message.deadline = deadline;
            let (decoder, keeper) = (decoder.clone(), keeper.as_deref());
            let body = async move {
                if let Some(keeper) = keeper {
                    dedup::obey(&keeper.dedup, &message, answer).await?;
                }
                decode::with(decoder, message).await
            };
            match body.await {
                Ok(body) => {
                    places.push(place);
                    bodies.push(body);
                }
                Err(failure) => own[place] = Some(judge(failure)),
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
        for (place, result) in places.into_iter().zip(results) {
            own[place] = Some(result.map_or_else(judge, |()| Outcome::Succeeded));
        }
        Ok(())
    };
    let whole = guard.run(watch, deadline, calling).await.err();
    (outcomes, whole)
}

/// Gives the outcome of the whole call to the messages that have none of their own. It blames none of several.
pub(super) fn share_out(outcomes: Vec<Option<Outcome>>, whole: Outcome) -> Vec<Outcome> {
    let several = outcomes.iter().filter(|outcome| outcome.is_none()).count() > 1;
    let whole = match whole {
        Outcome::Failed { unavailable, error, .. } if several => Outcome::Split { error, refused: false, unavailable },
        Outcome::Refused { error, .. } if several => Outcome::Split { error, refused: true, unavailable: false },
        whole => whole,
    };
    outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|| whole.clone())).collect()
}
