//! Takes a batch to the nodes that have its keys, and follows their redirections.
//!
//! A single server gets one call of the script. A cluster takes only one slot's keys in a call, so each node gets a
//! pipeline with a call for each key. That spreads keys evenly, and lets each follow a slot that is being moved.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use redis::{Pipeline, ServerError, Value};
use steadfast::dedup::{Answer, MAX_BATCH, Request};

use super::fault::Fault;
use super::session::Session;
use super::url::Address;
use super::{Shared, record, slots};

/// Enough for a key that is redirected several times, and finds no script at each node.
const MOST_ROUNDS: usize = 8;

pub(super) struct Exchange<'a> {
    pub shared: &'a Shared,
    pub session: &'a Session,
    pub keys: &'a [String],
    pub requests: &'a [Request],
}

/// One run of the script.
struct Call {
    /// Its part of the batch.
    places: Range<usize>,
    /// Whether the node is importing the slot, and so must be told that we were sent.
    is_asking: bool,
    with_text: bool,
}

#[derive(Default)]
struct Round {
    calls: BTreeMap<Address, Vec<Call>>,
    /// A node that has gained a slot.
    new_owner: Option<Address>,
}

impl Round {
    fn add(&mut self, node: Address, call: Call) {
        self.calls.entry(node).or_default().push(call);
    }
}

impl Exchange<'_> {
    pub async fn run(&self) -> Result<Vec<Answer>, Fault> {
        let (mut answers, mut round) = (vec![Answer::Busy; self.keys.len()], Round::default());
        self.plan(0..self.keys.len(), &mut round);
        for _ in 0..MOST_ROUNDS {
            let calls = std::mem::take(&mut round.calls);
            let replies = join_all(calls.iter().map(|(node, calls)| self.send(node, calls))).await;
            for ((node, calls), replies) in calls.into_iter().zip(replies) {
                for (call, reply) in calls.into_iter().zip(replies?) {
                    match reply {
                        Value::ServerError(error) => self.follow(&node, call, &error, &mut round)?,
                        reply => self.read(&node, call.places, &reply, &mut answers)?,
                    }
                }
            }
            if let Some(node) = round.new_owner.take() {
                self.session.learn_layout(self.shared, &node).await?;
            }
            if round.calls.is_empty() {
                return Ok(answers);
            }
        }
        let text =
            "the Redis cluster's nodes keep redirecting to each other; check it with `redis-cli --cluster check`";
        Err(Fault { text: text.to_owned(), is_stale: false })
    }

    fn plan(&self, places: Range<usize>, round: &mut Round) {
        let size = if self.session.is_cluster() || self.shared.is_sharded.load(Relaxed) { 1 } else { MAX_BATCH };
        for first in places.clone().step_by(size) {
            let call = Call { places: first..places.end.min(first + size), is_asking: false, with_text: false };
            round.add(self.session.owner(&self.keys[first]), call);
        }
    }

    /// Gives a reply for each call.
    async fn send(&self, node: &Address, calls: &[Call]) -> Result<Vec<Value>, Fault> {
        let mut commands = Pipeline::with_capacity(calls.len());
        for Call { places, is_asking, with_text } in calls {
            if *is_asking {
                commands.cmd("ASKING");
            }
            commands.add_command(record::command(
                &self.keys[places.clone()],
                &self.requests[places.clone()],
                *with_text,
            ));
        }
        let mut replies = self.session.connection(self.shared, node).await?.ask_all(&commands).await?.into_iter();
        let reply = |call: &Call| {
            if call.is_asking
                && let Some(Value::ServerError(error)) = replies.next()
            {
                return Err(Fault::refusal(node, &error));
            }
            replies.next().ok_or_else(|| Fault::unintelligible(node))
        };
        calls.iter().map(reply).collect()
    }

    fn read(&self, node: &Address, places: Range<usize>, reply: &Value, answers: &mut [Answer]) -> Result<(), Fault> {
        let replies = reply.as_sequence().filter(|replies| replies.len() == places.len());
        for (place, reply) in places.zip(replies.ok_or_else(|| Fault::unintelligible(node))?) {
            answers[place] = record::answer(reply).ok_or_else(|| {
                let remedy = "upgrade if a later Steadfast wrote it, or else delete it or use another `prefix=`";
                Fault::new(
                    node,
                    format!("has an unknown value at {}, which was left as it is; {remedy}", self.keys[place]),
                )
            })?;
        }
        Ok(())
    }

    /// Puts a call that was refused into the next round, if it can succeed there.
    fn follow(&self, node: &Address, call: Call, error: &ServerError, round: &mut Round) -> Result<(), Fault> {
        match error.code() {
            "NOSCRIPT" if !call.with_text => round.add(node.clone(), Call { with_text: true, ..call }),
            "CROSSSLOT" if call.places.len() > 1 => {
                self.shared.is_sharded.store(true, Relaxed);
                self.plan(call.places, round);
            }
            code @ ("MOVED" | "ASK") if self.session.is_cluster() => {
                let target = error.details().and_then(|details| slots::redirection(details, node));
                let target = target.ok_or_else(|| Fault::unintelligible(node))?;
                if code == "MOVED" {
                    round.new_owner = Some(target.clone());
                }
                round.add(target, Call { is_asking: code == "ASK", ..call });
            }
            _ => return Err(Fault::refusal(node, error)),
        }
        Ok(())
    }
}
