//! The contract between the engine and a broker. Only authors of adapters need it.
//!
//! An adapter holds no policy. It turns what the broker sends into [`Event`]s and carries out [`Command`]s, both in
//! batches over a [`Link`].

mod dead_letter;
mod lease;
mod link;
mod parked;
mod retry_state;
#[cfg(feature = "tls")]
pub mod tls;

use std::future::Future;
use std::time::Duration;

pub use dead_letter::{Cause, HEADER_PREFIX, Letter, Reason};
pub use lease::Lease;
pub(crate) use link::EngineEnd;
pub use link::{Flow, Intake, Limits, Link};
pub use parked::{Lane, Parked, Receipt, Ticket};
pub use retry_state::RetryState;

use crate::dedup::IdPart;
pub use crate::engine::{Attempts, Id};
pub use crate::observe::Health;
use crate::{Error, Header, Order, Origin};

/// The longest that a message is made to wait. A stored due time further off than this is damaged, and is ignored.
pub const MAX_DELAY: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// How long an adapter has to finish after [`Command::Close`].
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// A broker that a [`Consumer`](crate::Consumer) can read.
pub trait Source: Send + 'static {
    /// The adapter's own form of a message.
    type Record: Record;

    /// Checks the settings without touching the network, and says how this source behaves.
    fn profile(&self, consumer: &str) -> Result<Profile, Error>;

    /// Checks, without touching the network, that dead letters could go to a topic or queue of this name. An error
    /// reads on from the setting's key: "is the source itself; name another topic".
    fn check_destination(&self, _consumer: &str, _name: &str) -> Result<(), String> {
        Ok(())
    }

    /// Checks that these parts can tell this source's messages apart. An error reads on from `dedup`.
    fn check_id(&self, _parts: &[IdPart]) -> Result<(), String> {
        Ok(())
    }

    /// Connects, and serves the link until [`Command::Close`], or until the source has ended and all of it is
    /// settled. It rides out an unreachable broker; an error ends
    /// the consumer. The future is dropped if closing takes too long.
    fn run(self, link: Link<Self::Record>) -> impl Future<Output = Result<(), Error>> + Send;
}

/// A message as its producer sent it.
pub trait Record: Send + Sync + 'static {
    /// The payload, or `None` if it is null.
    fn payload(&self) -> Option<&[u8]>;
    /// The key.
    fn key(&self) -> Option<&[u8]>;
    /// The headers. This is called only on demand.
    fn headers(&self) -> Vec<Header<'_>>;
    /// Where it was first read.
    fn origin(&self) -> Origin<'_>;
    /// The bytes of its key, payload and headers.
    fn size(&self) -> usize;
}

/// How a source behaves.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Where a failed message waits.
    pub waiting: WaitsIn,
    /// Whether each ack should wake the adapter. Otherwise it collects them when it next wakes.
    pub wake_on_ack: bool,
    /// Fixes the jitter, so that a run on virtual time can be replayed.
    pub seed: Option<u64>,
}

/// Where a failed message waits for its retry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitsIn {
    /// It stays in the engine and holds its key, while the adapter stores a [`Command::Checkpoint`].
    Engine,
    /// It goes back by [`Command::Requeue`]. If the link has an [`order`](Link::order), it stays in the engine after
    /// all, and is never parked.
    Broker {
        /// A message that has not started this long after its delivery is requeued too.
        max_hold: Duration,
    },
}

impl WaitsIn {
    pub(crate) fn default_order(self) -> Order {
        if self == Self::Engine { Order::Key } else { Order::None }
    }
}

/// Names one spell of ownership: a partition's assignment, or a channel. An adapter never reuses one.
pub type Epoch = u32;

/// What an adapter tells the engine.
#[derive(Debug)]
pub enum Event<T> {
    /// A message to handle. Those that share a key come in source order.
    Delivered(Delivery<T>),
    /// A message from a side queue, with the state that it was [set aside](Command::SetAside) with. Each side queue
    /// keeps a bounded number of its messages unsettled whatever the [`Flow`], apart from the others and the source.
    Returned(Delivery<T>),
    /// A message that waits in storage. It takes its place in the order as a delivery does, and no bytes of the flow.
    Found(Parked),
    /// The broker confirmed a [`Command::Checkpoint`]. One that is not stored, or is overtaken, needs no answer.
    Checkpointed(Receipt, Ticket),
    /// The answer to a [`Command::Load`].
    Loaded(Id, T, Attempts),
    /// The answer to a [`Command::Flush`].
    Flushed,
    /// The last owners of what is about to be delivered died, this many in a row. An adapter that says so must answer
    /// every checkpoint.
    Crashes(u32),
    /// The broker confirmed the copy asked for by a [`Command::Requeue`], [`Command::SetAside`] or
    /// [`Command::DeadLetter`].
    Stored(Id),
    /// These epochs are ending and deliver nothing more. The engine answers with [`Command::Released`].
    Revoked(Vec<Epoch>),
    /// These epochs have ended. Their handlers are cut off, and their results settle nothing.
    Lost(Vec<Epoch>),
}

/// A message with its retry state.
#[derive(Debug)]
pub struct Delivery<T> {
    /// The message.
    pub record: T,
    /// The spell of ownership in which it was read.
    pub epoch: Epoch,
    /// The state that was stored with it, if it comes from this consumer's own retry storage.
    pub waiting: Option<Waiting>,
}

/// The state of a message that waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waiting {
    /// Its failures so far.
    pub attempts: Attempts,
    /// How much longer it must wait.
    pub delay: Duration,
}

/// What the engine asks of an adapter. A copy that cannot be stored is tried until it is, or its epoch ends.
#[derive(Debug)]
pub enum Command<T> {
    /// The message is finished.
    Ack(T),
    /// Store the message with this state. It stays with the engine.
    Checkpoint(Receipt, T, Waiting),
    /// The engine has dropped this body, and keeps the ticket of its last checkpoint.
    Parked(T),
    /// Read a stored message back. If it is gone, end its epoch.
    Load(Id, Epoch, Ticket),
    /// Answer once storage reflects every checkpoint and ack so far.
    Flush,
    /// Stop reading this epoch, if that lets another deliver: too many of its messages cannot run.
    Pause(Epoch),
    /// Read it again.
    Resume(Epoch),
    /// The process has outlived the work that it took over, so the count of [`Event::Crashes`] starts again.
    Survived,
    /// Store a copy to be delivered after the delay, settle the original, and answer with [`Event::Stored`].
    Requeue(Id, T, Waiting),
    /// Store a copy at the end of the [side queue](Link::side_queues) with this number, settle the original, and answer
    /// with [`Event::Stored`].
    SetAside(Id, T, Attempts, usize),
    /// Store a dead letter, settle the original, and answer with [`Event::Stored`].
    DeadLetter(Id, T, Letter),
    /// The engine has let go of these revoked epochs.
    Released(Vec<Epoch>),
    /// The engine has let go of everything. Make the results durable and return from [`Source::run`].
    Close,
}
