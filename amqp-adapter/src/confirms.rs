//! Publishes on one channel, and works out what became of each message.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::protocol::AMQPSoftError;
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation, Connection};

use crate::connection::within;
use crate::fault::{Fault, channel_refusal};

/// A broker that has not announced an alarm, and confirms nothing for this long, is taken to be stuck.
const STALL: Duration = Duration::from_secs(30);

/// A message as it is published.
pub(crate) struct Letter<'a> {
    /// With none, the routing key names a queue.
    pub exchange: Option<&'a ShortString>,
    pub routing_key: &'a ShortString,
    pub properties: BasicProperties,
    pub body: Cow<'a, [u8]>,
}

/// What became of a copy. Only `Stored` lets its original go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Stored,
    /// It reached no queue.
    Returned,
    /// A queue would not take it.
    Nacked,
    /// The broker closed the channel, for this reason.
    Refused(String),
    /// It was not sent, because the broker would close the connection over its headers.
    TooLarge,
    /// It was not sent, because it would reach every queue that its original did.
    WouldLoop,
    /// It may have been stored, or not.
    Unknown,
}

/// A channel in confirm mode, which is opened again when the broker has closed it.
#[derive(Default)]
pub(crate) struct Confirms(Option<Channel>);

type Batch<'a, 'b> = [(Letter<'a>, &'b mut Outcome)];

impl Confirms {
    /// Publishes in order, and sets each outcome. An error means that the connection is of no more use.
    pub async fn send(&mut self, connection: &Connection, batch: &mut Batch<'_, '_>) -> Result<(), Fault> {
        if batch.is_empty() {
            return Ok(());
        }
        self.send_together(connection, batch).await?;
        // Alone, a message gets a clear answer, so one bad message cannot keep the others from ever being settled.
        for alone in batch.chunks_mut(1).filter(|alone| *alone[0].1 == Outcome::Unknown) {
            self.send_together(connection, alone).await?;
        }
        Ok(())
    }

    async fn send_together(&mut self, connection: &Connection, batch: &mut Batch<'_, '_>) -> Result<(), Fault> {
        let channel = within(STALL, self.channel(connection)).await?;
        let letters: Vec<_> = batch.iter().map(|(letter, _)| letter).collect();
        let outcomes = match publish(connection, &channel, &letters).await? {
            Ok(confirmations) => judge(&letters, &confirmations),
            Err(error) => {
                let Some((kind, why)) = channel_refusal(&error) else { return Err(error.into()) };
                // Its size, or a permission on its routing key, can be the fault of one message.
                let is_about_one = kind == AMQPSoftError::PRECONDITIONFAILED || why.contains("access to topic");
                let refused = Outcome::Refused(Fault::from(error).text);
                vec![if is_about_one && letters.len() > 1 { Outcome::Unknown } else { refused }; letters.len()]
            }
        };
        batch.iter_mut().zip(outcomes).for_each(|((_, slot), outcome)| **slot = outcome);
        Ok(())
    }

    async fn channel(&mut self, connection: &Connection) -> Result<Channel, Fault> {
        if let Some(channel) = self.0.as_ref().filter(|channel| channel.status().connected()) {
            return Ok(channel.clone());
        }
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok(self.0.insert(channel).clone())
    }
}

/// Gives every confirmation, or else the error that best says why not.
async fn publish(
    connection: &Connection,
    channel: &Channel,
    letters: &[&Letter<'_>],
) -> Result<lapin::Result<Vec<Confirmation>>, Fault> {
    let mandatory = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
    let mut pending = FuturesOrdered::new();
    for &Letter { exchange, routing_key, properties, body } in letters {
        let (exchange, routing_key) = (exchange.cloned().unwrap_or_default(), (*routing_key).clone());
        pending.push_back(async move {
            channel.basic_publish(exchange, routing_key, mandatory, body, properties.clone()).await?.await
        });
    }
    let mut confirmations = Vec::with_capacity(letters.len());
    let mut was_blocked = false;
    loop {
        match tokio::time::timeout(STALL, pending.next()).await {
            Ok(Some(Ok(confirmation))) => confirmations.push(confirmation),
            Ok(Some(Err(error))) => return Ok(Err(error)),
            Ok(None) => return Ok(Ok(confirmations)),
            // An alarm is waited out: sending again would only pile up duplicates behind it.
            Err(_) if connection.status().blocked() => was_blocked = true,
            Err(_) if std::mem::take(&mut was_blocked) => {}
            Err(_) => {
                return Err(Fault::passing(format!(
                    "the broker confirmed nothing for {STALL:?}; check that a majority of its nodes is up"
                )));
            }
        }
    }
}

/// A returned message is acked too, and lapin may attach its return to another message's confirm. So returns are
/// matched by what they hold, and never by where they are found.
fn judge(letters: &[&Letter<'_>], confirmations: &[Confirmation]) -> Vec<Outcome> {
    let returns = confirmations.iter().filter_map(|confirmation| match confirmation {
        Confirmation::Ack(returned) | Confirmation::Nack(returned) => returned.as_ref(),
        Confirmation::NotRequested => None,
    });
    let returned: Vec<_> = returns.map(|it| (it.delivery.routing_key.as_str(), &it.delivery.data[..])).collect();
    let sent: Vec<_> = letters.iter().map(|letter| (letter.routing_key.as_str(), &*letter.body)).collect();
    let answer = |confirmation: &Confirmation| if confirmation.is_ack() { Outcome::Stored } else { Outcome::Nacked };
    let mut outcomes: Vec<_> = confirmations.iter().map(answer).collect();
    if !returned.is_empty() {
        mark_returned(&sent, &returned, &mut outcomes);
    }
    outcomes
}

fn mark_returned<T: Eq + std::hash::Hash>(sent: &[T], returned: &[T], outcomes: &mut [Outcome]) {
    let mut counts = HashMap::<&T, (usize, usize)>::new();
    sent.iter().for_each(|message| counts.entry(message).or_default().0 += 1);
    returned.iter().for_each(|message| counts.entry(message).or_default().1 += 1);
    let has_stray = counts.values().any(|(sent, returned)| returned > sent);
    for (message, outcome) in sent.iter().zip(outcomes) {
        match counts.get(message) {
            Some((_, 0)) if !has_stray => {}
            Some((sent, returned)) if sent == returned => *outcome = Outcome::Returned,
            // Some of several that look alike came back, or one that looks like none.
            _ => *outcome = Outcome::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use lapin::message::{BasicReturnMessage, Delivery};

    use super::Outcome::{Returned, Stored, Unknown};
    use super::*;

    #[test]
    fn a_return_on_the_wrong_confirm_counts_against_the_right_message() {
        let (healthy, gone) = ("healthy".into(), "gone".into());
        let letter =
            |routing_key| Letter { exchange: None, routing_key, properties: Default::default(), body: b"1".into() };
        let delivery = Delivery::mock(0, "".into(), "gone".into(), false, b"1".into());
        let returned = BasicReturnMessage { delivery, reply_code: 312, reply_text: "NO_ROUTE".into() };
        let confirmations = [Confirmation::Ack(Some(returned)), Confirmation::Ack(None)];
        assert_eq!(judge(&[&letter(&healthy), &letter(&gone)], &confirmations), [Stored, Returned]);
    }

    #[test]
    fn a_message_that_may_be_the_returned_one_is_never_taken_as_stored() {
        for (returned, expected) in [
            ("a", [Returned, Stored, Stored]),
            ("bb", [Stored, Returned, Returned]),
            ("b", [Stored, Unknown, Unknown]),
            ("z", [Unknown, Unknown, Unknown]),
        ] {
            let mut outcomes = [Stored, Stored, Stored];
            mark_returned(b"abb", returned.as_bytes(), &mut outcomes);
            assert_eq!(outcomes, expected, "{returned}");
        }
    }
}
