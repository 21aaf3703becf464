//! One call inside the transaction that marks its messages.

use std::collections::BTreeMap;
use std::future::Future;
use std::marker::PhantomData;
use std::time::Duration;

use super::batch::{self, CallBatch, share_out};
use super::decode::Decoder;
use super::guard::one_line;
use super::{Caller, Watch};
use crate::dedup::keeper::{Keeper, ask};
use crate::dedup::{Answer, CommitError, Inbox, Key, StoreError};
use crate::engine::Outcome;
use crate::{Failure, Message, Reason};

const STORE_DOWN: Outcome = Outcome::Unclaimed { is_store_down: true };

pub(super) struct Form<T, I, D, F> {
    pub inbox: I,
    pub decoder: D,
    pub handler: F,
    pub body: PhantomData<fn() -> T>,
}

impl<T, I: Clone, D: Clone, F: Clone> Clone for Form<T, I, D, F> {
    fn clone(&self) -> Self {
        Self { inbox: self.inbox.clone(), decoder: self.decoder.clone(), handler: self.handler.clone(), ..*self }
    }
}

impl From<StoreError> for CommitError {
    fn from(error: StoreError) -> Self {
        Self::Unknown(error)
    }
}

/// A transaction that has begun.
struct Begun<I: Inbox> {
    connection: I::Connection,
    transaction: I::Transaction,
    answers: Vec<Option<Answer>>,
    /// The keys that it has marked, by the place of their messages.
    marked: Vec<(usize, Key)>,
}

async fn begin<I: Inbox>(
    inbox: &I,
    keeper: &Keeper,
    keys: Vec<Option<Key>>,
    timeout: Duration,
) -> Result<Begun<I>, StoreError> {
    // The first message of each id speaks for it, and any other waits for that one.
    let firsts: BTreeMap<Key, usize> =
        keys.iter().enumerate().rev().filter_map(|(at, key)| Some(((*key)?, at))).collect();
    let mut answers: Vec<_> = keys.iter().map(|key| Some(key.map_or(Answer::Granted, |_| Answer::Busy))).collect();
    let (mut connection, keys) = (inbox.connect().await?, Vec::from_iter(firsts.keys().copied()));
    let (transaction, found) = ask(inbox.begin(&mut connection, &keys, keeper.dedup.ttl, timeout)).await?;
    let mut marked = Vec::new();
    for ((key, place), answer) in firsts.into_iter().zip(found) {
        marked.extend((answer == Answer::Granted).then_some((place, key)));
        answers[place] = Some(answer);
    }
    Ok(Begun { connection, transaction, answers, marked })
}

impl<T, I, D, F, Fut> CallBatch for Form<T, I, D, F>
where
    T: Send + 'static,
    I: Inbox,
    D: Decoder<T>,
    F: FnOnce(Vec<Message<T>>, I::Transaction) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    async fn call(self, caller: &mut Caller, watch: &mut impl Watch, mut messages: Vec<Message>) -> Vec<Outcome> {
        let (Self { inbox, decoder, handler, .. }, count, timeout) = (self, messages.len(), watch.timeout());
        let Some(keeper) = caller.keeper.clone() else { return vec![STORE_DOWN; count] };
        let begun = caller.guard.wait(watch, async {
            let keys = messages.iter().map(|message| keeper.key_of(message)).collect();
            begin(&inbox, &keeper, keys, timeout).await.inspect_err(|error| keeper.report(error))
        });
        let Begun { connection, transaction, answers, marked } = match begun.await {
            Ok(Ok(begun)) => begun,
            Ok(Err(_)) => return vec![STORE_DOWN; count],
            Err(outcome) => return share_out(vec![None; count], outcome),
        };
        let results: Vec<_> = messages.iter_mut().map(Message::expect_result).collect();
        let handler = |bodies| handler(bodies, transaction);
        let (mut outcomes, whole) = batch::call_granted(caller, watch, decoder, handler, messages, answers).await;
        let has_succeeded = |outcome: &Option<Outcome>| matches!(outcome, Some(Outcome::Succeeded));
        let whole = match whole {
            // Its statement may still be running, so the connection is dropped.
            Some(outcome @ (Outcome::Cancelled | Outcome::Failed { reason: Reason::Timeout, .. })) => outcome,
            None if outcomes.iter().any(has_succeeded) => {
                let (done, rest): (Vec<_>, Vec<_>) =
                    marked.into_iter().partition(|&(at, _)| has_succeeded(&outcomes[at]));
                let results = Vec::from_iter(done.into_iter().filter_map(|(at, key)| Some((key, results[at].take()?))));
                let unhandled = Vec::from_iter(rest.into_iter().map(|(_, key)| key));
                let failure = match caller.guard.wait(watch, ask(inbox.commit(connection, &results, &unhandled))).await
                {
                    Ok(Ok(())) => return outcomes.into_iter().flatten().collect(),
                    Ok(Err(CommitError::Refused(error))) => failed(&error, false),
                    Ok(Err(CommitError::Unknown(error))) => {
                        keeper.report(&error);
                        STORE_DOWN
                    }
                    Err(outcome) => outcome,
                };
                outcomes.iter_mut().for_each(|outcome| _ = outcome.take_if(|it| matches!(it, Outcome::Succeeded)));
                failure
            }
            whole => match caller.guard.wait(watch, ask(inbox.roll_back(connection))).await {
                // The message may be what ends its connections, so it is not free of blame while others succeed.
                Ok(Err(error)) => failed(&error, true),
                _ => whole.unwrap_or(Outcome::Cancelled),
            },
        };
        share_out(outcomes, whole)
    }
}

fn failed(error: &StoreError, unavailable: bool) -> Outcome {
    Outcome::Failed { reason: Reason::Exhausted, error: one_line(error), unavailable }
}
