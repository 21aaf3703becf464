//! Turning a payload into the body that a handler sees.
//!
//! A decoder is any async function from a [`Message`] to a body or a [`Failure`]. It runs under the call's timeout, so
//! it can ask a schema registry, and say that the registry is [unavailable](Failure::unavailable) or the payload
//! [malformed](Failure::malformed).

use std::future::Future;

use serde::de::DeserializeOwned;

use crate::{Failure, Message};

/// An async function, or a closure that can be cloned, which decodes a message.
pub trait Decoder<T>: Clone + Send + 'static {
    /// Decodes one message.
    fn decode(self, message: Message) -> impl Future<Output = Result<T, Failure>> + Send;
}

impl<T, F, Fut> Decoder<T> for F
where
    F: FnOnce(Message) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<T, Failure>> + Send,
{
    fn decode(self, message: Message) -> impl Future<Output = Result<T, Failure>> + Send {
        self(message)
    }
}

/// Decodes JSON. A Kafka tombstone reads as `null`, so it is `None` to a handler of `Message<Option<T>>`.
pub async fn json<T: DeserializeOwned>(message: Message) -> Result<T, Failure> {
    from_json(&message)
}

/// Decodes nothing; see [`Message::payload`].
pub async fn raw(_: Message) -> Result<(), Failure> {
    Ok(())
}

pub(super) fn from_json<T: DeserializeOwned>(message: &Message) -> Result<T, Failure> {
    if !message.is_tombstone() {
        return serde_json::from_slice(message.payload()).map_err(Failure::malformed);
    }
    serde_json::from_value(serde_json::Value::Null).map_err(|_| {
        Failure::malformed("the record is a tombstone; handle `Message<Option<T>>`, or give tombstones a route")
    })
}

pub(super) async fn with<T>(decoder: impl Decoder<T>, message: Message) -> Result<Message<T>, Failure> {
    let body = decoder.decode(message.clone()).await?;
    Ok(message.with_body(body))
}
