//! One call of the user's handler, from the dedup claim to the outcome.

mod dedup;
mod guard;

use std::future::Future;

pub(crate) use dedup::call_once;
pub(crate) use guard::{Guard, Watch};
use serde::de::DeserializeOwned;

use crate::failure::Kind;
use crate::{Failure, Message};

/// A handler of undecoded messages. It is cloned for each call.
pub(crate) trait Handler: Clone + Send + 'static {
    fn call(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<F, Fut> Handler for F
where
    F: FnOnce(Message) -> Fut + Clone + Send + 'static,
    Fut: Future<Output = Result<(), Failure>> + Send,
{
    fn call(self, message: Message) -> impl Future<Output = Result<(), Failure>> + Send {
        self(message)
    }
}

pub(crate) fn decode_json<T: DeserializeOwned>(message: Message) -> Result<Message<T>, Failure> {
    match serde_json::from_slice(message.payload()) {
        Ok(body) => Ok(message.with_body(body)),
        Err(error) => Err(Failure(Kind::Malformed(error.into()))),
    }
}
