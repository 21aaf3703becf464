//! The forms that a handler can take, and one call of it, from the dedup claim to the outcome.

mod batch;
mod blocking;
mod call;
pub mod decode;
mod dedup;
mod guard;

use std::fmt;
use std::future::{Future, poll_fn};
use std::sync::Arc;

pub use batch::BatchResults;
pub(crate) use batch::CallBatch;
pub(crate) use call::{Call, Caller};
use decode::Decoder;
use futures_util::future::BoxFuture;
pub(crate) use guard::Watch;
use serde::de::DeserializeOwned;
use tower_service::Service;

use crate::runtime::{self, Pool};
use crate::settings::check_range;
use crate::{Batch, Error, Failure, Message};

/// The code that handles messages, in any of its forms, for a [`Consumer`](crate::Consumer), [`Route`](crate::Route)
/// or [`Fallback`](crate::Fallback).
///
/// The function is cloned for each call, so keep its state in an `Arc`. See [`decode`] for the decoders.
pub struct Handler {
    /// Makes a worker task. Only that is boxed, so a call costs no allocation.
    pub(crate) worker: Box<dyn Fn(Arc<Pool>) -> BoxFuture<'static, ()> + Send>,
    pub(crate) batch: Option<Batch>,
    pub(crate) threads: Option<usize>,
}

impl Handler {
    /// Handles each message undecoded; see [`Message::payload`].
    pub fn raw<F, Fut>(handler: F) -> Self
    where
        F: FnOnce(Message) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self {
            worker: Box::new(move |pool| Box::pin(runtime::work(pool, handler.clone()))),
            batch: None,
            threads: None,
        }
    }

    /// Handles each payload as [JSON](decode::json). One that does not decode is dead-lettered without a call.
    pub fn json<T, F, Fut>(handler: F) -> Self
    where
        T: DeserializeOwned + Send + 'static,
        F: FnOnce(Message<T>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self::raw(|message| async move {
            let body = decode::from_json(&message)?;
            handler(message.with_body(body)).await
        })
    }

    /// Handles what a decoder of your own makes of each message.
    pub fn decoded<T, F, Fut>(decoder: impl Decoder<T>, handler: F) -> Self
    where
        T: Send + 'static,
        F: FnOnce(Message<T>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self::raw(|message| async move { handler(decode::with(decoder, message).await?).await })
    }

    /// Runs a function that blocks, on at most `threads` of Tokio's blocking threads at once, up to 256.
    ///
    /// A thread cannot be stopped. One whose call has timed out runs on, and its retry waits for it. As many
    /// more threads are kept for those. When all are taken, the handler counts as unavailable.
    pub fn blocking<T, F>(decoder: impl Decoder<T>, threads: usize, handler: F) -> Self
    where
        T: Send + 'static,
        F: FnOnce(Message<T>) -> Result<(), Failure> + Clone + Send + 'static,
    {
        let pool = blocking::Threads::new(threads);
        Self { threads: Some(threads), ..Self::decoded(decoder, |message| pool.run(message, handler)) }
    }

    /// Calls a Tower service. Waiting for it to be ready is part of the call, under its timeout.
    ///
    /// Its error is a [`Failure`] or any other error. To carry a failure through middleware, use
    /// [`Failure::into_error`].
    pub fn service<T, S>(decoder: impl Decoder<T>, mut service: S) -> Self
    where
        T: Send + 'static,
        S: Service<Message<T>, Error: Into<Failure>, Future: Send> + Clone + Send + 'static,
    {
        Self::decoded(decoder, move |message| async move {
            poll_fn(|cx| service.poll_ready(cx).map_err(Into::into)).await?;
            service.call(message).await.map(drop).map_err(Into::into)
        })
    }

    /// Handles several messages in one call, which takes one of the downstream's slots.
    ///
    /// The handler returns `Ok(())` for all of them, or `Ok` with a result for each. `Err`, a panic or a timeout must
    /// mean that any of them may run again: the batch is then halved, free of charge, until the message that is to
    /// blame runs alone. With an [order](crate::Order), a batch has at most one message of each key.
    pub fn batch<T, F, Fut, R>(decoder: impl Decoder<T>, batch: Batch, handler: F) -> Self
    where
        T: Send + 'static,
        F: FnOnce(Vec<Message<T>>) -> Fut + Clone + Send + 'static,
        Fut: Future<Output = Result<R, Failure>> + Send + 'static,
        R: BatchResults,
    {
        let form = batch::Form::new(decoder, handler);
        let worker = move |pool| Box::pin(runtime::work_batches(pool, form.clone())) as BoxFuture<'static, ()>;
        Self { worker: Box::new(worker), batch: Some(batch), threads: None }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.threads.map_or(Ok(()), |threads| check_range("threads", threads, 1..=blocking::MOST_THREADS))?;
        self.batch.as_ref().map_or(Ok(()), Batch::validate)
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").field("batch", &self.batch).field("threads", &self.threads).finish_non_exhaustive()
    }
}
